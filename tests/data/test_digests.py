"""An image's digest, and how the ``ClosedForm`` strategy comes by it."""

from unittest import mock

import pytest
import torch
from networks import convolutional
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche.data.digests import KnownImages, image_digests
from crwn_avalanche.data.preprocessing import Preprocessing

LEVELS = torch.randint(256, (12, 3, 8, 8), generator=torch.Generator().manual_seed(0))
PREPROCESSING = Preprocessing((3, 8, 8), (0.1307,), (0.3081,))
X = PREPROCESSING.normalise(LEVELS / 255)


def test_a_digest_ignores_rounding_and_normalisation_but_not_one_level():
    digests = image_digests(X, PREPROCESSING)
    by_reciprocals = (LEVELS * (1 / torch.tensor(255.0)) - 0.1307) * (
        1 / torch.tensor(0.3081)
    )  # as CUDA divides
    assert not torch.equal(by_reciprocals, X)
    assert torch.equal(image_digests(by_reciprocals, PREPROCESSING), digests)
    other = Preprocessing((3, 8, 8), (0.5, 0.4, 0.3), (0.2,))
    assert torch.equal(image_digests(other.normalise(LEVELS / 255), other), digests)
    changed = LEVELS / 255
    changed[:, 0, 0, 0] += 1 / 65535
    assert not (image_digests(PREPROCESSING.normalise(changed), PREPROCESSING) == digests).any()


def test_known_images_keep_each_pair_of_image_and_label_once():
    rows, labels = [0, 1, 1, 0], torch.tensor([4, 2, 3, 4])
    known = KnownImages().extended(image_digests(X[rows], PREPROCESSING), labels)
    known = known.extended(image_digests(X[2:3], None), torch.tensor([0]))
    assert len(known) == 4
    assert known.labels_of(X[:4], PREPROCESSING) == [{4}, {2, 3}, {0}, set()]


@pytest.mark.parametrize("backbone", [False, True])
@pytest.mark.parametrize("augment", [None, lambda image: image * torch.rand(())])
def test_the_strategy_knows_streamed_images_after_one_decoding(tmp_path, backbone, augment):
    for number, levels in enumerate(LEVELS):
        (folder := tmp_path / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(levels.permute(1, 2, 0).byte().numpy()).save(folder / f"{number}.png")
    (tmp_path / "test/a").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "test/a/black.png")
    benchmark = crwn.FolderTasks(tmp_path, memory_mb=0, augment=augment)
    model = crwn.NCM((3, 8, 8), 2, backbone=convolutional() if backbone else None)
    with mock.patch.object(Image, "open", side_effect=Image.open) as opened:
        crwn.ClosedForm(model=model, evaluator=None).train(benchmark.train_stream)
    if not (backbone and augment):  # there the strategy first reads a batch twice, to see whether it varies
        assert opened.call_count == 12
    assert model.image_digests.labels_of(X, PREPROCESSING) == [{0}, {1}] * 6
