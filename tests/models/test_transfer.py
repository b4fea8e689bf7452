"""New tasks from blends of known contexts."""

import copy

import pytest
import torch
from support import same_state

from crwn_avalanche import CRWN, BlendPlugin, CRWNError, FlyNet, MTLNet, RotationMNIST, add_blend, fit_blend


@pytest.fixture(scope="module")
def benchmark():
    return RotationMNIST(angles=[0, 30, 180, 15], sample=True)


def strategy_for(model, steps, *plugins):
    return CRWN(model=model, train_steps=steps, plugins=plugins, evaluator=None)


@pytest.fixture(scope="module")
def known(benchmark):
    strategy = strategy_for(FlyNet(encoder="local", expansion=2), 60)
    strategy.train(benchmark.train_stream[:3])
    return strategy.model


@pytest.fixture
def model(known):
    return copy.deepcopy(known)


def examples(task, count):
    return task.inputs(torch.arange(count)), task.targets[:count]


def accuracy(model, label, benchmark):
    x, y = examples(benchmark.data.test[3], 1000)
    return (model(x, label).argmax(1) == y).float().mean()


def test_a_blend_gives_the_blend_of_the_logits():
    model, x = FlyNet(20), torch.randn(4, 20, generator=torch.Generator())
    for label in (0, 1):
        model.add_task(label)  # with a random α each
    add_blend(model, 7, {0: 0.25, 1: -2})
    torch.testing.assert_close(model(x, 7), 0.25 * model(x, 0) - 2 * model(x, 1))


def test_the_mean_of_two_neighbours_beats_both(model, benchmark):
    add_blend(model, 3, {0: 0.5, 1: 0.5})
    assert accuracy(model, 3, benchmark) > max(accuracy(model, label, benchmark) for label in (0, 1))


def test_ten_examples_find_the_neighbours(model, known, benchmark):
    with torch.inference_mode():
        weights = fit_blend(model, *examples(benchmark.data.train[3], 10))
    assert same_state(model, known)
    assert sum(weights.values()) == pytest.approx(1) and weights[2] < 0.1
    add_blend(model, 3, weights)
    assert accuracy(model, 3, benchmark) > 0.8
    assert fit_blend(model, *examples(benchmark.data.train[3], 10), tasks=[2]) == {2: 1}


def test_training_from_a_blend_is_ahead_and_disturbs_nothing(model, known, benchmark):
    cold = copy.deepcopy(known)
    strategy_for(cold, 3).train(benchmark.train_stream[3])
    strategy_for(model, 3, BlendPlugin()).train(benchmark.train_stream[3])
    assert accuracy(model, 3, benchmark) > accuracy(cold, 3, benchmark) + 0.1
    assert all(same_state(model.task_state(label), known.task_state(label)) for label in range(3))


def test_the_plugin_leaves_a_returning_task_alone(model, known, benchmark):
    plain = copy.deepcopy(known)
    strategy_for(plain, 2).train(benchmark.train_stream[1])
    strategy_for(model, 2, BlendPlugin()).train(benchmark.train_stream[1])
    assert same_state(model, plain)


def test_the_plugin_resumes(benchmark, tmp_path):
    whole, second = (strategy_for(FlyNet(encoder="local", expansion=1), 3, BlendPlugin()) for _ in range(2))
    whole.train(benchmark.train_stream[:2])
    whole.save(tmp_path)
    second.resume(tmp_path)
    for strategy in (whole, second):
        strategy.train(benchmark.train_stream[3])
    assert same_state(whole.model, second.model)


X, Y = torch.zeros(2, 1, 28, 28), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: add_blend(model, 1, {0: 1}), "exists already"),
        (lambda model: add_blend(model, 5, {4: 1}), "task 4 has not been learned"),
        (lambda model: add_blend(model, 5, {}), "at least one"),
        (lambda model: add_blend(model, 5, {0: float("nan")}), "finite"),
        (lambda model: add_blend(MTLNet(width=4), 5, {0: 1}), "FlyNet"),
        (lambda model: fit_blend(model, X, Y[:1]), "as many labels"),
        (lambda model: fit_blend(model, X, Y + 9), "label 10"),
        (lambda model: fit_blend(model, X / 0, Y), "NaN"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(model, known, call, message):
    with pytest.raises(CRWNError, match=message):
        call(model)
    assert same_state(model, known)
