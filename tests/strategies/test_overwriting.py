"""Other data under a learned task's label, and other preprocessing than the model's, are refused."""

import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from support import blobs, same_state
from torch.utils.data import TensorDataset

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, DatasetTasks

X = torch.randint(256, (2, 40, 1, 6, 6), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
Y = torch.arange(40) % 4


def stream(x=X[0], y=Y, **options):
    return DatasetTasks([(x, y)], **options).train_stream


def train(model, experiences, **options):
    crwn.CRWN(model=model, train_steps=2, evaluator=None, **options).train(experiences)
    return model


def refused(model, action, match):
    state, metadata = copy.deepcopy((model.state_dict(), model.metadata))
    with pytest.raises(CRWNError, match=match):
        action()
    assert same_state(model, state) and model.metadata == metadata


@pytest.mark.parametrize("other", [(X[1], Y), (X[0], (Y + 1) % 4), (X[0].flip(3), Y), (X[0, :36], Y[:36])])
@pytest.mark.parametrize("router", [False, True])
def test_other_data_is_refused_by_a_loaded_model(other, router, tmp_path):
    crwn.save(train(crwn.FlyNet((1, 6, 6), 4), stream(), router=router), tmp_path)
    model = crwn.load(tmp_path)
    refused(model, lambda: train(model, stream(*other)), "learned task 0 .* from other data")
    refused(model, lambda: train(model, split_online_stream(stream(*other), 8)), "from other data")


def test_a_shared_network_keeps_the_classes_of_its_tasks():
    model = train(crwn.MLP(12, 6, width=4), blobs().train_stream)
    other = DatasetTasks([(torch.randn(40, 12), Y)]).train_stream
    refused(model, lambda: train(model, other), "from other data")


def test_a_task_goes_on_with_its_own_data_and_on_request_with_more():
    model = train(crwn.FlyNet((1, 6, 6), 4), stream())
    for experiences, options in [
        (stream(), {}),
        (stream(X[0] / 255 * (1 - 1e-6)), {}),  # as another processor might round it
        (split_online_stream(stream(), 8), {}),
        (stream(X[1]), {"extend_tasks": True}),
        (stream(X[1]), {}),
        (stream(), {}),
    ]:
        before = model.task_vector(0)
        assert not torch.equal(train(model, experiences, **options).task_vector(0), before)
    assert len(model.catalog[0].signatures) == 2


def test_a_removed_task_frees_its_label():
    model = train(crwn.FlyNet((1, 6, 6), 4), stream())
    model.remove_task(0)
    assert same_state(train(model, stream(X[1])), train(crwn.FlyNet((1, 6, 6), 4), stream(X[1])))


def test_a_stream_without_task_labels_does_not_overwrite_its_first_task():
    data = TensorDataset(X[0] / 255, Y)
    data.targets = Y.tolist()
    first, second = nc_benchmark(data, data, 2, task_labels=False, seed=0).train_stream
    model = train(crwn.FlyNet((1, 6, 6), 4), first)
    refused(model, lambda: train(model, second), "return_task_id=True")
    assert train(model, second, extend_tasks=True).task_labels == [0]


@pytest.mark.parametrize("name", ["FlyNet", "MLP", "SLDA"])
def test_other_preprocessing_is_refused_in_training_and_in_a_test(name):
    model = getattr(crwn, name)((1, 6, 6), 4)
    strategy = (crwn.ClosedForm if name == "SLDA" else crwn.CRWN)(model=model, train_epochs=1, evaluator=None)
    ours, other = (
        DatasetTasks([(X[0], Y), (X[1], Y)], **options) for options in ({}, {"mean": 0.5, "std": 0.5})
    )
    strategy.eval(other.test_stream)  # an untrained model is bound to none
    strategy.train(ours.train_stream[0])
    refused(
        model, lambda: strategy.train(other.train_stream[1]), r"mean \[0.5\].*learned from.*mean \[0.1307\]"
    )
    refused(model, lambda: strategy.eval(other.test_stream), r"mean \[0.5\]")


def test_inputs_that_are_normalised_already_leave_the_preprocessing_alone():
    model = train(crwn.MLP((1, 6, 6), 4, width=4), stream())
    known = model.catalog.preprocessing
    assert train(model, stream(known.normalise(X[1] / 255))).catalog.preprocessing == known
