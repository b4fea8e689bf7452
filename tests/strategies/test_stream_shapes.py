"""Experiences that are not one task each, and evaluation in the middle of them."""

import dataclasses

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_from_datasets,
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
    ni_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.scenarios.supervised import new_instances_benchmark
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EarlyStoppingPlugin
from support import blobs, evaluator, learn
from torch.utils.data import TensorDataset

from crwn_avalanche import CRWN, MLP, CRWNError, FlyNet, ICaRL, ICaRLNet, Recipe
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.models.recipe import RULED_OUT

pytestmark = pytest.mark.filterwarnings("error:This state")

RECIPE = Recipe(optimizer="adam", lr=0.02, epochs=2, batch_size=16)
Y = torch.arange(90) % 6
X = torch.eye(6, 12)[Y] + 0.5 * torch.randn(90, 12, generator=torch.Generator().manual_seed(0))


def build(model=None, **options):
    return CRWN(
        **{"model": model or MLP(12, 6, width=8), "recipe": RECIPE, "evaluator": evaluator(), **options}
    )


def data(*classes):
    rows = torch.isin(Y, torch.tensor(classes or range(6)))
    targets = DataAttribute(Y[rows].tolist(), "targets")
    return AvalancheDataset([TensorDataset(X[rows], Y[rows])], data_attributes=[targets])


def accuracy(model, *classes):
    rows = torch.isin(Y, torch.tensor(classes or range(6)))
    return pytest.approx(float((model(X[rows]).argmax(1) == Y[rows]).double().mean()))


def relabelled(positions, labels):
    """Experiences of ``blobs`` in this order, under these task labels."""
    stream = blobs().data
    picked = {name: [getattr(stream, name)[i] for i in positions] for name in ("train", "test", "task_names")}
    return Benchmark(dataclasses.replace(stream, **picked, task_labels=labels))


@pytest.mark.parametrize(
    "make",
    [
        lambda: new_instances_benchmark(data(), data(), 3, seed=0),
        lambda: ni_benchmark(TensorDataset(X, Y), TensorDataset(X, Y), 3, seed=0),
    ],
)
def test_new_instances_share_one_test_set(make):
    benchmark, strategy, scores = make(), build(), []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
        scores.append(accuracy(strategy.model).expected)
    result = strategy.evaluator.metrics[0].result()
    assert result["mean_accuracy"] == result["final_accuracy"] == pytest.approx(scores[2])
    assert result["average_incremental_accuracy"] == pytest.approx(sum(scores) / 3)
    assert result["forgetting"] == pytest.approx((scores[0] + scores[1]) / 2 - scores[2])
    assert strategy.scenario == "domain"


@pytest.mark.parametrize("tests", [[()], [(0, 1, 2), (3, 4, 5)]])
def test_a_task_is_tested_on_its_classes_and_every_example_counts_once(tests, tmp_path):
    classes = [(0, 1), (1, 2, 3), (4,)]
    benchmark = benchmark_from_datasets(train=[data(*c) for c in classes], test=[data(*c) for c in tests])
    first, strategy = build(), build()
    learn(first, benchmark, stop=2)
    first.save(tmp_path)
    result = learn(strategy, benchmark, strategy.resume(tmp_path))
    assert result["accuracy_matrix"][-1] == [accuracy(strategy.model, *c) for c in classes]
    assert result["final_accuracy"] == accuracy(strategy.model, 0, 1, 2, 3, 4)
    assert result == learn(build(), benchmark) and strategy.scenario == "class"


def test_a_slice_of_the_test_stream_is_not_taken_for_a_shared_test_set():
    benchmark, strategy = nc_benchmark(*[TensorDataset(X, Y)] * 2, 3, False, shuffle=False), build()
    strategy.train(benchmark.train_stream[:2])
    strategy.eval(benchmark.test_stream[1:2])
    assert strategy.evaluator.metrics[0].result()["accuracy_matrix"][1] == [
        None,
        accuracy(strategy.model, 2, 3),
    ]


def test_a_task_that_returns_is_one_task_to_the_scenario():
    strategy = build()
    result = learn(strategy, relabelled([0, 1, 0], [0, 1, 0]))
    assert strategy.scenario == "task" and not strategy.model.catalog.heads
    assert strategy.model.task_labels == [0, 1] and None not in (
        result["forgetting"],
        result["final_accuracy"],
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_experiences_that_share_a_label_add_up_their_classes(order):
    benchmark, strategy = relabelled([0, 1, 2], [0, 0, 1]), build(FlyNet(12, 6))
    strategy.train([benchmark.train_stream[position] for position in order])
    assert [strategy.model.catalog[label].classes for label in (0, 1)] == [[0, 1, 2, 3], [4, 5]]


def by_class():
    return class_incremental_benchmark(
        {"train": data(), "test": data()}, num_experiences=3, class_order=[*range(6)]
    )


@pytest.mark.parametrize(
    ("make", "model", "scenario"),
    [
        (by_class, MLP, "class"),
        (lambda: benchmark_with_validation_stream(by_class(), 0.2), MLP, "class"),
        (lambda: task_incremental_benchmark(by_class(), reset_task_labels=True), FlyNet, "task"),
    ],
)
def test_streams_that_do_not_know_their_benchmark_have_a_scenario_too(make, model, scenario):
    strategy = build(model(12, 6))
    assert learn(strategy, make())["forgetting"] is not None and strategy.scenario == scenario


@pytest.mark.parametrize("asked", ["task", None])
def test_the_scenario_binds_such_a_stream(asked):
    strategy = build(scenario=asked)
    strategy.train(task_incremental_benchmark(by_class(), reset_task_labels=True).train_stream)
    assert (strategy.model(X, 1) > RULED_OUT).all(0).tolist() == [False, False, True, True, False, False]
    with pytest.raises(CRWNError, match="no task labels"):
        build(scenario="task").train(by_class().train_stream)


def stopping():
    plugin = EarlyStoppingPlugin(1, "test_stream", "Top1_Acc_Exp")
    metrics = evaluator(accuracy_metrics(experience=True))
    return build(eval_every=1, train_epochs=30, plugins=[plugin], evaluator=metrics)


def naive():
    model = SimpleMLP(6, 12, hidden_size=8)
    options = {"train_mb_size": 16, "eval_mb_size": 16, "train_epochs": 2, "eval_every": 1}
    return Naive(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), evaluator=evaluator(), **options
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(eval_every=0),
        lambda: build(eval_every=1),
        lambda: build(eval_every=2),
        lambda: build(eval_every=2, train_steps=8),
        lambda: build(eval_every=2, peval_mode="iteration"),
        lambda: ICaRL(model=ICaRLNet(12, 6, width=8), recipe=RECIPE, eval_every=1, evaluator=evaluator()),
        stopping,
        naive,
    ],
)
def test_periodic_evaluation_gives_each_task_one_row_of_the_final_model(make):
    benchmark, strategy = blobs(return_task_id=False), make()
    strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    during = strategy.evaluator.metrics[0].result()
    assert strategy.evaluator.get_all_metrics()["accuracy/mean"][0] == [1, 2, 3]
    strategy.eval(benchmark.test_stream)
    assert strategy.evaluator.metrics[0].result() == during and None not in during.values()
