"""Class-incremental learning in closed form."""

import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks.classic import SplitMNIST
from avalanche.core import SupervisedPlugin
from support import evaluator, learn, same_state

from crwn_avalanche import CRWN, ClosedForm, ClosedFormNet, CRWNError, FlyNet, SplitDigits, load


def strategy_for(encoder="local", classes=10, units=600, **options):
    model = ClosedFormNet(num_classes=classes, units=units, encoder=encoder, ridge=30.0, balance=0.0)
    return ClosedForm(model=model, evaluator=evaluator(), **options)


def everything(tasks):
    x = torch.cat([task.inputs(torch.arange(len(task))) for task in tasks])
    return x, torch.cat([task.targets for task in tasks])


@pytest.fixture(scope="module")
def benchmark(tiny_root):
    return SplitDigits(dataset_root=tiny_root)


@pytest.mark.parametrize("encoder", ["paper", "local", "pooled", "gaussian"])
@pytest.mark.parametrize("order", [None, [7, 2, 9, 0, 4, 1, 8, 3, 6, 5]])
def test_any_order_gives_the_joint_least_squares_solution(few_root, encoder, order):
    benchmark = SplitDigits(dataset_root=few_root, class_order=order)
    strategy = strategy_for(encoder, units=100)
    strategy.train(benchmark.train_stream)
    model, (x, y) = strategy.model, everything(benchmark.data.train)
    rows = torch.cat([model.hidden(model.encode(x)).double(), model.ridge**0.5 * torch.eye(100).double()])
    joint = torch.linalg.lstsq(rows, F.pad(F.one_hot(y).double(), (0, 0, 0, 100))).solution.T
    assert (model.readout - joint).norm() < 1e-5 * joint.norm()


def test_classes_may_exceed_what_was_planned(benchmark, tmp_path):
    planned, grown, resumed = strategy_for(), strategy_for(classes=2), strategy_for(classes=2)
    expected = learn(planned, benchmark)
    learn(grown, benchmark, stop=2)
    assert grown.model.num_classes == 4  # evaluating on all ten added none
    grown.save(tmp_path)
    assert learn(resumed, benchmark, resumed.resume(tmp_path)) == expected
    resumed.save(tmp_path)
    assert expected["mean_accuracy"] > 0.85 and same_state(load(tmp_path), planned.model)


def test_a_class_never_seen_is_never_predicted():
    model, x = (
        ClosedFormNet(5, encoder="gaussian", units=50, ridge=1e-3),
        torch.randn(999, 5, generator=torch.Generator()),
    )
    assert not model(x).any()
    model.partial_fit(x[:40], torch.tensor([3, 12] * 20))
    assert model(x * 9).argmax(1).unique().tolist() == [3, 12]


def test_the_state_stops_growing_with_the_data_and_keeps_its_digits(benchmark):
    model, (x, y) = ClosedFormNet(units=600, sample_size=50), everything(benchmark.data.train)
    model.partial_fit(x[:50], y[:50])
    before = model.stored_bytes(None)
    model.partial_fit(x[50:], y[50:])
    assert model.float().stored_bytes(None) == before and not model.costly_encoding


def test_avalanches_split_mnist_works_with_or_without_task_labels(tiny_root):
    streams = (SplitMNIST(5, seed=1, return_task_id=given, dataset_root=tiny_root) for given in (False, True))
    first, second = strategy_for(), strategy_for()
    results = [learn(s, stream)["mean_accuracy"] for s, stream in zip((first, second), streams, strict=True)]
    # The read-out ignores the labels. Given them, it is tested among each task's classes, as every method is.
    assert torch.equal(first.model.readout, second.model.readout) and 0.85 < results[0] < results[1]
    assert (first.scenario, second.scenario) == ("class", "task")


class SpoilSecondBatch(SupervisedPlugin):
    def before_forward(self, strategy, **kwargs):
        if strategy.clock.train_epoch_iterations == 1:
            strategy.mbatch[0] = strategy.mb_x * torch.nan


def test_an_experience_that_fails_leaves_no_trace(benchmark):
    strategy = strategy_for(train_mb_size=16)
    strategy.train(benchmark.train_stream[0])
    before = copy.deepcopy(strategy.model)
    strategy.plugins.append(SpoilSecondBatch())
    with pytest.raises(CRWNError, match="NaN"):
        strategy.train(benchmark.train_stream[1])
    assert same_state(strategy.model, before)


def test_a_gram_matrix_too_large_is_refused_before_the_encoder_is_drawn(monkeypatch):
    monkeypatch.setattr("crwn_avalanche.models.encoded.make_encoder", None)
    with pytest.raises(CRWNError, match="Gram matrix of 784,000 units"):
        ClosedFormNet(expansion=1000)


def test_misuse_is_named(benchmark):
    with pytest.raises(CRWNError, match="one pass"):
        strategy_for(train_epochs=2)
    with pytest.raises(CRWNError, match="trains a ClosedFormModel, which FlyNet is not"):
        ClosedForm(model=FlyNet(expansion=1))
    with pytest.raises(CRWNError, match="use the ClosedForm strategy"):
        CRWN(model=strategy_for().model, evaluator=None).train(benchmark.train_stream[0])
    with pytest.raises(CRWNError, match="label -1"):
        strategy_for().model.partial_fit(torch.zeros(1, 784), torch.tensor([-1]))
