"""Transforms of the training images: fresh in each epoch, repeatable, and nowhere else."""

import pytest
import torch
from networks import styles

from crwn_avalanche import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.benchmarks.loading import examples_of, merged
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.data.batches import AugmentedBatches

JITTER = {"name": "ColorJitter", "brightness": [0.5, 0.9]}


def epoch(loader):
    return torch.cat([batch[0] for batch in loader])


def test_each_epoch_and_example_has_its_own_draw_which_the_seed_decides():
    dataset = styles(augment=lambda x: torch.rand(()).expand_as(x)).train_stream[0].dataset
    state, loader, again = (
        torch.get_rng_state(),
        batches_of(dataset, 5, seed=1),
        batches_of(dataset, 5, seed=1),
    )
    first, second = epoch(loader), epoch(loader)
    other = epoch(batches_of(dataset, 5, seed=2))
    assert len(torch.cat([first, second, other]).unique()) == 3 * 24
    again.batch_sampler.set_epoch(1)
    assert torch.equal(epoch(again), second) and torch.equal(torch.get_rng_state(), state)


def test_the_fast_loader_gives_what_avalanche_reads_one_by_one():
    dataset = merged(styles(augment=JITTER).train_stream[:2]).dataset.subset([40, 3, 7, 30])
    loader = batches_of(dataset, 4)
    assert isinstance(loader, AugmentedBatches)
    with seeded(0):
        (fast,) = loader
    with seeded(0):
        slow = dataset.collate_fn([dataset[i] for i in range(4)])
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(fast, slow, strict=True))


def test_a_transform_sees_pixels_and_only_in_training():
    plain, benchmark = (styles(augment=augment, validation_size=0.2) for augment in (None, lambda x: 1 - x))
    data = plain.data.train[0]
    expected = data.preprocessing.normalise(1 - data.values(torch.arange(len(data))))
    torch.testing.assert_close(epoch(batches_of(benchmark.train_stream[0].dataset, 8)), expected)
    for part in (
        lambda b: b.test_stream[0].dataset.train(),
        lambda b: b.valid_stream[0].dataset,
        lambda b: examples_of(b.train_stream[0], 0),  # what a router is fitted to
    ):
        assert torch.equal(*(epoch(batches_of(part(each), 8)) for each in (plain, benchmark)))


def test_a_crop_is_stretched_back_to_the_input_shape():
    dataset = styles(augment={"name": "RandomCrop", "size": 5}).train_stream[0].dataset
    assert epoch(batches_of(dataset, 8, seed=0)).shape == (24, 3, 8, 8)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ("RandomHorizontalFlop", "Did you mean 'RandomHorizontalFlip'"),
        ({"name": "RandomCrop"}, "cannot make the transform RandomCrop"),
        ({"name": "RandomCrop", "size": 9}, r"the augmentation failed.* shape \(3, 8, 8\)"),
        (str, "must return a tensor"),
    ],
)
def test_a_bad_transform_is_named(augment, message):
    with pytest.raises(CRWNError, match=message):
        epoch(batches_of(styles(augment=augment).train_stream[0].dataset, 8))
