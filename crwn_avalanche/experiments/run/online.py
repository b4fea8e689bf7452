"""An online run: the stream as small batches, of which none says where a task ends."""

from collections.abc import Iterator
from typing import Any

import torch
from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from avalanche.training.storage_policy import ExperienceBalancedBuffer, ReservoirSamplingBuffer

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.scenario import settle_scenario
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.avalanche.datasets import as_avalanche
from crwn_avalanche.avalanche.strategies.online import check_online
from crwn_avalanche.experiments.run.confusion import ConfusionCounter, accuracy_of

# By the name of a strategy or of its plugin: what it does when a task ends.
_AT_A_BOUNDARY = {
    **dict.fromkeys(("EWC", "SynapticIntelligence", "MAS", "RWalk"), "anchors the weights"),
    **dict.fromkeys(("LwF", "ICaRL"), "copies the model that it distils"),
    **dict.fromkeys(("GEM", "AGEM"), "sets a memory aside"),
    **dict.fromkeys(("CWRStar", "IL2M"), "corrects its head"),
    **dict.fromkeys(("Cumulative", "FromScratchTraining", "GDumb", "MTL"), "trains on all that it has kept"),
}


def prepare_online(strategy: Any, benchmark: Any, scenario: str | None) -> None:
    """Refuse a method that needs to know the tasks, and tell the model what no single batch does."""
    model, first = strategy.model, benchmark.train_stream[0]
    check_online(model)
    if model.needs_task_labels or model.router is not None:
        raise NotApplicable(
            f"{type(model).__name__} cannot learn online: it keeps a state for each task, so it must be told which "
            "task each example has"
        )
    for part in (strategy, *strategy.plugins):
        names = [cls.__name__.removesuffix("Plugin") for cls in type(part).__mro__]
        does = next((_AT_A_BOUNDARY[name] for name in names if name in _AT_A_BOUNDARY), None)
        if does or getattr(part, "needs_boundaries", False):
            raise NotApplicable(
                f"{type(part).__name__} cannot learn online: it {does or 'acts'} when a task ends, and an online "
                "stream does not say when that is"
            )
        # Equal room for each batch would leave none for any, once there are more batches than places.
        if isinstance(buffer := getattr(part, "storage_policy", None), ExperienceBalancedBuffer):
            part.storage_policy = ReservoirSamplingBuffer(buffer.max_size)
    settle_scenario(model, first, scenario)
    if model.catalog.scenario == "task" or (
        not isinstance(benchmark, Benchmark) and any(benchmark.data.labels)
    ):
        raise NotApplicable(
            "an online stream gives no task labels, but this one has them: use the scenario class or domain"
        )
    describe_data(model, first, learning=False)
    if isinstance(benchmark, Benchmark):
        model.catalog.by_name, model.catalog.common_names = True, benchmark.class_names


def batches_of_task(
    benchmark: Any, position: int, size: int, seed: int, before: int, skip: int
) -> Iterator[Any]:
    """Yield one task's examples, shuffled, as the pieces of a stream of unknown length.

    Args:
        before: The examples of the earlier tasks.
        skip: How many of this task's have been learned already.
    """
    whole, data = benchmark.train_stream[position], benchmark.data
    dataset = whole.dataset
    if isinstance(benchmark, Benchmark):
        dataset = as_avalanche(data.train[position], ConstantSequence(0, len(dataset)), data.augmentation)
    order = torch.randperm(len(dataset), generator=generator(seed, "online", position)).tolist()
    for start in range(skip, len(order), size):
        rows = order[start : start + size]
        piece = OnlineCLExperience(
            dataset=dataset.subset(rows), origin_experience=None, is_first_subexp=not before + start
        )
        piece.origin_stream, piece.current_experience, piece.task_labels = (
            whole.origin_stream,
            before + start,
            [0],
        )
        # For the accuracy matrix, under the name that Avalanche's streams without boundaries use.
        piece.n_samples_from_each_exp = [0] * position + [len(rows)]
        yield piece


def accuracy_on(strategy: Any, tests: Any, classes: set[int]) -> float | None:
    """Return the accuracy on the test examples of these classes. The strategy's metrics hear nothing of it."""
    (metrics,), counter = strategy.evaluator.metrics, ConfusionCounter()
    stream, metrics.stream = metrics.stream, None
    strategy.plugins.append(counter)
    try:
        strategy.eval(tests)
    finally:
        metrics.stream = stream
        strategy.plugins.remove(counter)
    return accuracy_of(counter.result([])["counts"], classes)
