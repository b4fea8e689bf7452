"""Benchmarks that cut any one source into tasks: by class, by rotation or by permutation."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.assembly import build_stream
from crwn_avalanche.data.options import Options, takes_options
from crwn_avalanche.data.sources import SplitsByTask, read_source
from crwn_avalanche.data.sources.named import name_of
from crwn_avalanche.data.splitters import Splitter
from crwn_avalanche.data.splitters.classes import by_class
from crwn_avalanche.data.splitters.draws import Draws
from crwn_avalanche.data.splitters.permutation import permuted
from crwn_avalanche.data.splitters.rotation import angles_of, rotated


@register("benchmark")
@takes_options()
def SplitClasses(
    source: Path | str | Any,
    n_experiences: int | None = None,
    *,
    class_order: Sequence[int | str] | None = None,
    order_seed: int | str | None = None,
    first_task: int | None = None,
    increment: int | None = None,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
    shots: int | None = None,
    imbalance: float | None = None,
    shuffle_ranks: bool = False,
    blurry: float | None = None,
    disjoint: float = 0.5,
    draw_seed: int | str = "seed",
    return_task_id: bool | None = None,
    options: Options,
) -> Benchmark:
    """Split a data set by class, so that its classes arrive a few at a time under their own numbers.

    Args:
        source: The name of a torchvision data set, such as ``CIFAR100``; the path of a folder of classes, of
            an ``.npz`` file or of a manifest; a torch dataset; or a tuple ``(inputs, labels)``.
        n_experiences: How many tasks. Not needed for a file that gives each example's task.
        class_order: All classes, by number or by name, in the order in which they arrive.
        order_seed: In place of that, ``numpy.random.RandomState(order_seed).permutation``. The word ``seed``
            stands for ``seed``, so that runs with several seeds average over orders.
        first_task: How many classes the first task has. The others share the rest.
        increment: How many classes each of the others has, in place of ``n_experiences``.
        train_per_class: Keep at most so many training examples of each class, drawn at random.
        test_per_class: The same for the test examples, which are the same for every seed.
        shots: Few-shot: each class after the first task keeps so many training examples.
        imbalance: Long-tailed: the training examples fall exponentially along the class order, down to this share
            of the largest class. The test examples all stay.
        shuffle_ranks: Let them fall along another, random order.
        blurry: Blurry: the tasks get random numbers of classes, and this share of the training examples of the
            classes that are not disjoint moves to other tasks. The scenario is then ``class``.
        disjoint: The share of the classes that lie in one task each.
        draw_seed: Decides these draws. By default the word ``seed``, as for ``order_seed``.
        return_task_id: By default, tasks have labels unless the scenario is ``class`` or ``domain``.

    Examples:
        >>> x, y = torch.rand(40, 3, 8, 8), torch.arange(40) % 4
        >>> benchmark = crwn.SplitClasses((x, y), 2, class_order=[3, 1, 0, 2], scenario="class")
        >>> [experience.classes_in_this_experience for experience in benchmark.train_stream]
        [[1, 3], [0, 2]]
    """
    draws = Draws(
        train_per_class=train_per_class,
        test_per_class=test_per_class,
        shots=shots,
        imbalance=imbalance,
        shuffle_ranks=shuffle_ranks,
        blurry=blurry,
        disjoint=disjoint,
        draw_seed=draw_seed,
    )
    if blurry is not None:
        if options.scenario not in (None, "class"):
            raise CRWNError(f"a blurry stream has the scenario class, not {options.scenario}")
        options = dataclasses.replace(options, scenario="class")
    if return_task_id and options.scenario in ("class", "domain"):
        raise CRWNError(
            f"the scenario {options.scenario} has no task labels, but return_task_id asks for them"
        )
    options = dataclasses.replace(options, return_task_id=return_task_id in (None, True))
    tasks, splitter = read_source(source, options), None
    ordering: dict[str, Any] = {
        "class_order": class_order,
        "order_seed": order_seed,
        "first_task": first_task,
        "increment": increment,
    }
    if len(tasks) == 1:
        splitter = partial(by_class, n_experiences=n_experiences, named=3, draws=draws, **ordering)
    elif (
        not _is_split_into(n_experiences, tasks)
        or any(value is not None for value in ordering.values())
        or draws != Draws()
    ):
        raise CRWNError(
            f"{source} already has the tasks {list(tasks)}. To use them, leave out n_experiences, "
            f"{', '.join(ordering)} and the keys that draw examples; "
            "to split one of them by class, choose it with task_order."
        )
    # Files are decoded when their task is first used, so that training starts at once.
    lazy = isinstance(source, Path | str)
    return Benchmark(build_stream(f"Split {name_of(source)}", tasks, options, splitter, lazy=lazy))


@register("benchmark")
@takes_options()
def RotatedTasks(
    source: Path | str | Any,
    n_experiences: int | None = None,
    *,
    step: float = 10.0,
    angles: Sequence[float] | None = None,
    options: Options,
) -> Benchmark:
    """Make a task for each rotation of any images, as ``RotationMNIST`` does.

    Args:
        source: As for ``SplitClasses``.
        n_experiences: How many tasks: by default one full turn.
        step: The degrees from one task to the next, counter-clockwise.
        angles: The angle of each task, in place of ``step``.
    """
    return _cut("Rotated", source, options, partial(rotated, angles=angles_of(n_experiences, step, angles)))


@register("benchmark")
@takes_options()
def PermutedTasks(source: Path | str | Any, n_experiences: int = 10, *, options: Options) -> Benchmark:
    """Make a task for each permutation of any images or vectors, as ``PermutedMNIST`` does.

    Args:
        source: As for ``SplitClasses``.
        n_experiences: How many tasks.
    """
    return _cut("Permuted", source, options, partial(permuted, n_experiences=n_experiences))


def _is_split_into(count: int | None, tasks: SplitsByTask) -> bool:
    """Return whether the source's own tasks are the split that was asked for. Four domains are not."""
    classes = [set(subset.labels.tolist()) for splits in tasks.values() if (subset := splits.get("train"))]
    return count is None or (count == len(tasks) and sum(map(len, classes)) == len(set().union(*classes)))


def _cut(how: str, source: Any, options: Options, splitter: Splitter) -> Benchmark:
    return Benchmark(
        build_stream(f"{how} {name_of(source)}", read_source(source, options), options, splitter)
    )
