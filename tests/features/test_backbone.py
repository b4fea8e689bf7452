import sys

import pytest
import torch
import torch.nn.functional as F
from support import evaluator
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, FlyNet

RESNET = "timm/resnet18.a1_in1k"
X = torch.rand(20, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def small_network():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout())


def test_a_backbone_stays_frozen_and_sees_each_image_once():
    benchmark = crwn.DatasetTasks((X, torch.arange(20) % 2))
    network, seen = small_network(), []
    model = FlyNet(benchmark.input_shape, 2, backbone=network)
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    network.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    strategy = crwn.CRWN(model=model, train_epochs=3, train_mb_size=4, evaluator=None)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    strategy.eval(benchmark.test_stream)
    assert sum(count for count in seen if count != 2) == 20  # two fixed inputs tell whether it was edited
    assert all(torch.equal(tensor, before[key]) for key, tensor in network.state_dict().items())


def test_loading_needs_a_module_of_the_same_architecture(tmp_path):
    model = FlyNet((1, 8, 8), backbone=small_network())
    model.add_task(0)
    crwn.save(model, tmp_path)
    assert torch.equal(crwn.load(tmp_path, backbone=small_network())(X), model(X))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (nn.Conv2d(3, 2, 3), r"cannot take inputs of shape \(1, 8, 8\)"),
        (nn.MaxPool2d(2, return_indices=True), "must return one tensor"),
        (torch.relu, "must be an nn.Module"),
    ],
)
def test_a_module_that_does_not_fit(backbone, message):
    with pytest.raises(CRWNError, match=message):
        FlyNet((1, 8, 8), backbone=backbone)


def test_a_missing_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(CRWNError, match=r"pip install timm"):
        FlyNet(backbone=RESNET)


def test_names_and_inputs_that_timm_cannot_serve():
    pytest.importorskip("timm")
    with pytest.raises(CRWNError, match="no model called 'resnet19'"):
        FlyNet(backbone="resnet19")
    with pytest.raises(CRWNError, match="grey or RGB images"):
        FlyNet(784, backbone=RESNET)


def test_resnet_gets_images_as_it_was_trained_on_them_and_loads_offline(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    try:
        reference = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except Exception as error:
        pytest.skip(f"{RESNET} cannot be fetched: {error}")
    model = FlyNet((1, 8, 8), backbone=RESNET, backbone_precision="float32")
    model.metadata["preprocessing"] = {"shape": [1, 8, 8], "mean": [0.1307], "std": [0.3081]}
    model.add_task(0)
    x = (X[:2] - 0.1307) / 0.3081
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    # Its config asks for a bicubic enlargement to 224 / 0.95, and the centre of that.
    enlarged = F.interpolate(X[:2], 235, mode="bicubic", antialias=True).clamp(0, 1)
    expected = reference((enlarged[..., 6:230, 6:230] - mean) / std)
    assert torch.allclose(model.encode(x), expected, atol=1e-4)

    crwn.save(model, tmp_path)
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("fetched weights")
    )
    assert torch.equal(crwn.load(tmp_path)(x), model(x))


def test_features_from_before_a_resume_are_not_used_after_it(tmp_path):
    benchmark = crwn.DatasetTasks((X, torch.arange(20) % 2))
    first, second = (
        crwn.CRWN(model=FlyNet((1, 8, 8), 2, backbone=small_network()), train_steps=2, evaluator=evaluator())
        for _ in range(2)
    )
    first.train(benchmark.train_stream)
    first.save(tmp_path)
    second.eval(benchmark.test_stream)
    second.resume(tmp_path)
    assert second.eval(benchmark.test_stream)["loss/eval"] == first.eval(benchmark.test_stream)["loss/eval"]
