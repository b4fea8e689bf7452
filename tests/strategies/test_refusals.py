"""Training that is refused or broken off leaves the model as it was."""

import copy

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.benchmarks.utils.data_attribute import TaskLabels
from avalanche.core import SupervisedPlugin
from support import adopted, blobs, evaluator, same_state
from torch import nn
from torch.utils.data import TensorDataset

import crwn_avalanche as crwn
from crwn_avalanche import CRWN, CRWNError, Recipe


class Normalised(crwn.MLP):
    def __init__(self):
        super().__init__(12, 6, width=8)
        self.norm = nn.BatchNorm1d(12)

    def forward_task(self, features, task):
        return super().forward_task(self.norm(features), task)


MODELS = {
    "psp": lambda: crwn.PSPNet(12, 6, width=8),
    "flynet": lambda: crwn.FlyNet(12, 6),
    "supsup": lambda: crwn.SupSupNet(12, 6, width=8),
    "batch statistics": Normalised,
}


def spoiled(label, fault):
    """Only the last batch is bad."""
    x, y = torch.randn(32, 12, generator=torch.Generator().manual_seed(0)), torch.arange(32) % 2
    x[-1], y[-1] = (torch.nan, 0) if fault == "NaN" else (0, 6)
    dataset = AvalancheDataset([TensorDataset(x, y)], data_attributes=[TaskLabels([label] * 32)])
    return benchmark_from_datasets(train=[dataset]).train_stream[0]


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(("label", "fault"), [(0, "NaN"), (1, "NaN"), (0, "out of range")])
@pytest.mark.parametrize("name", MODELS)
def test_bad_input_leaves_the_model_as_it_was(monkeypatch, name, label, fault, deferred):
    monkeypatch.setattr("crwn_avalanche.models.guard._immediate", lambda tensor: not deferred)  # as on a GPU
    benchmark, recipe = blobs(), Recipe(epochs=1, batch_size=8)
    strategy = CRWN(model=MODELS[name](), recipe=recipe, router=fault != "NaN", evaluator=evaluator())
    strategy.extend_tasks = True
    strategy.train(benchmark.train_stream[0])
    before = copy.deepcopy(strategy.model)
    with pytest.raises(CRWNError, match=fault):
        strategy.train(spoiled(label, fault), shuffle=False)
    assert same_state(strategy.model, before) and strategy.model.metadata == before.metadata
    assert "accuracy/mean" in strategy.eval(benchmark.test_stream)


def test_a_last_step_that_ruins_the_weights_is_undone():
    class Ruin(SupervisedPlugin):
        def after_backward(self, strategy, **kwargs):
            strategy.model.weights.layer0.grad.fill_(torch.nan)

    strategy = CRWN(model=crwn.MLP(12, 6, width=8), train_steps=1, plugins=[Ruin()], evaluator=None)
    before = copy.deepcopy(strategy.model)
    with pytest.raises(CRWNError, match="a weight NaN"):
        strategy.train(blobs().train_stream[0])
    assert same_state(strategy.model, before)


class StopsOnce(SupervisedPlugin):
    """Breaks off the second experience after its last epoch."""

    calls = 0

    def after_training_epoch(self, strategy, **kwargs):
        self.calls += 1
        if self.calls == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "make",
    [
        lambda: crwn.ClosedForm(model=crwn.ClosedFormNet(12, 2, encoder="blocks", units=20), evaluator=None),
        lambda: crwn.ClosedForm(model=crwn.FeCAM(12, 2), evaluator=None),
        lambda: adopted("Cumulative", Recipe(epochs=1, batch_size=8)),
    ],
)
def test_an_experience_that_was_broken_off_counts_once_when_it_comes_again(make):
    broken, unbroken, stream = make(), make(), blobs().train_stream
    broken.plugins.append(StopsOnce())
    broken.train(stream[0])
    before = copy.deepcopy(broken.model)
    with pytest.raises(KeyboardInterrupt):
        broken.train(stream[1])
    assert same_state(broken.model, before) and broken.model.num_classes == before.num_classes
    broken.train(stream[1])
    unbroken.train(stream[:2])
    assert same_state(broken.model, unbroken.model)
