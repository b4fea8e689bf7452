import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from crwn_avalanche import CRWNError, RotationMNIST, TransformTasks

X = torch.rand(20, 1, 6, 6, generator=torch.Generator().manual_seed(0))
BASE = (X, torch.arange(20) % 2)


def tasks(transforms, base=BASE, **options):
    return TransformTasks(base, transforms, mean=0, std=1, **options).data


def everything(task):
    return task.inputs(torch.arange(len(task)))


def test_each_transform_is_a_task_over_the_same_split():
    data = tasks(
        [None, v2.RandomHorizontalFlip(p=1), lambda x: x.neg_().add_(1), lambda x: x.numpy()[:, ::-1]]
    )
    assert data.task_names == ["original", "RandomHorizontalFlip", "lambda-2", "lambda-3"]
    for split in (data.train, data.test):
        original, mirrored, inverted, upturned = map(everything, split)
        assert torch.equal(mirrored, original.flip(3))
        assert torch.equal(inverted, 1 - original)
        assert torch.equal(upturned, original.flip(2))


def test_a_config_names_torchvision_transforms():
    spelled = tasks({"turned": [{"name": "RandomRotation", "degrees": 90}, "RandomVerticalFlip"]})
    built = tasks({"turned": v2.Compose([v2.RandomRotation(90), v2.RandomVerticalFlip()])})
    assert torch.equal(everything(spelled.train[0]), everything(built.train[0]))
    assert spelled.fingerprint == built.fingerprint != tasks({"turned": v2.RandomRotation(45)}).fingerprint


def test_each_example_keeps_a_draw_of_its_own():
    noise = {"noise": torch.rand_like}
    kept, streamed = everything(tasks(noise).train[0]), tasks(noise, memory_mb=0).train[0]
    assert len(kept.unique(dim=0)) == 16
    assert torch.equal(streamed.inputs(torch.tensor([9, 3, 9])), kept[[9, 3, 9]])
    assert not torch.equal(everything(tasks(noise, seed=1).train[0]), kept)


def test_results_of_another_size_or_type_are_brought_back():
    data = tasks(
        [None, v2.Resize(12), v2.ToPILImage(), v2.ToDtype(torch.uint8, scale=True)],
        test=BASE,
        duplicates="keep",
    )
    assert everything(data.train[1]).shape == X.shape
    for task in data.train[2:]:
        assert torch.allclose(everything(task), X, atol=1 / 255)


def test_the_base_may_be_a_folder_a_file_or_mnist(tmp_path, tiny_root):
    pixels = (X[:, 0] * 255).byte().numpy()
    np.savez(tmp_path / "base.npz", x=pixels, y=BASE[1])
    for number, image in enumerate(pixels):
        (tmp_path / "base" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "base" / str(number % 2) / f"{number}.png")
    file, folder = (tasks(["RandomInvert"], tmp_path / name) for name in ("base.npz", "base"))
    assert torch.equal(everything(file.train[0]), everything(folder.train[0]))
    built_in = RotationMNIST(1, dataset_root=tiny_root).data
    assert torch.equal(
        everything(TransformTasks(tiny_root, [None]).data.test[0]), everything(built_in.test[0])
    )


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([], "must be a list"),
        (["RandomRotate"], "Did you mean 'RandomRotation'"),
        (["RandomRotation"], "degrees"),
        ({"mine": lambda image: image.rotate(3)}, "'mine' failed.*float tensor"),
        ({"mine": lambda x: None}, "'mine' must return a tensor"),
        ({"mine": lambda x: x / 0}, "'mine' holds NaN"),
        ({"mine": torch.flatten}, r"'mine' has shape \(36,\)"),
    ],
)
def test_a_bad_transform_is_named(transforms, message):
    with pytest.raises(CRWNError, match=message):
        tasks(transforms)
