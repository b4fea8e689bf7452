"""Batches that are sliced out of nested subsets and concatenations."""

import torch
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from hypothesis import given, settings
from hypothesis import strategies as st

from crwn_avalanche.avalanche import datasets
from crwn_avalanche.data.batches import Batches
from crwn_avalanche.data.tasks import TensorTask


def numbered(start, size):
    values = torch.arange(start, start + size)
    return datasets.as_avalanche(TensorTask(values[:, None].float(), values), [0] * size)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_they_hold_the_examples_that_avalanche_gives(data):
    made = [numbered(0, 5), numbered(10, 7)]
    for _ in range(6):
        one, other = (made[data.draw(st.integers(0, len(made) - 1))] for _ in range(2))
        rows = data.draw(st.lists(st.integers(0, len(one) + len(other) - 1), min_size=1, max_size=9))
        made += [one.concat(other), one.concat(other).subset(rows)]
    for dataset in made:
        batches = datasets.batches_of(dataset, len(dataset))
        x, y, _ = next(iter(batches))
        assert isinstance(batches, Batches)
        assert x[:, 0].tolist() == y.tolist() == [int(dataset[row][1]) for row in range(len(dataset))]


def test_a_reservoir_costs_its_own_size_and_not_that_of_the_stream(monkeypatch):
    reservoir, first, second = ReservoirSamplingBuffer(8), numbered(0, 1000), numbered(1000, 1000)
    for start in range(0, 40, 4):
        rows = list(range(start, start + 4))
        reservoir.update_from_dataset(first.subset(rows).concat(second.subset(rows)))
        reservoir.update_from_dataset(second.subset(rows))
    sizes, convert = [], datasets._as_tensor
    monkeypatch.setattr(datasets, "_as_tensor", lambda values: sizes.append(len(values)) or convert(values))
    assert datasets._sliceable(reservoir.buffer).targets.tolist() == list(reservoir.buffer.targets)
    assert max(sizes) == 8
