"""Settle the scenario: whether a model gets task labels at test time, and among which classes it chooses."""

import dataclasses
import weakref
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_choice
from crwn_avalanche.avalanche.benchmarks.loading import classes_by_task
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.avalanche.streams import unsliced
from crwn_avalanche.data.options import SCENARIOS
from crwn_avalanche.data.tasks import classes_of
from crwn_avalanche.models.base import ContinualModel


@dataclasses.dataclass(frozen=True)
class _Outline:
    """Whether a benchmark's experiences have task labels, differ in their classes, and share any."""

    labelled: bool
    differ: bool
    overlap: bool


_UNKNOWN = _Outline(labelled=True, differ=False, overlap=False)
_OUTLINES: weakref.WeakKeyDictionary[Any, _Outline] = weakref.WeakKeyDictionary()


def settle_scenario(
    model: ContinualModel, experience: Any, asked: str | None = None, infers: bool = False
) -> None:
    """Bind a model to its benchmark's scenario, or to the one ``asked`` for. Once it has learned, it keeps its own.

    Args:
        infers: Whether the strategy finds the task by itself, as a router does.
    """
    catalog, benchmark = model.catalog, getattr(experience.origin_stream, "benchmark", None)
    own = benchmark.data.scenario if isinstance(benchmark, Benchmark) else None
    for other in (own, catalog.scenario if model.tasks else None):
        if asked and other and asked != other:
            holder = "the benchmark has" if other is own else "the model has learned in"
            raise CRWNError(f"the scenario is {asked}, but {holder} the scenario {other}")
        asked = asked or own
    outline, infers = _outline(benchmark, experience.origin_stream), infers or model.router is not None
    if outline is _UNKNOWN and model.tasks and catalog.effective_scenario and (catalog.scenario or not asked):
        return
    if not model.tasks or (asked and not catalog.scenario):
        catalog.scenario, catalog.heads = None, False
        if asked:
            _check(model, asked, outline, infers)
        elif outline.labelled and outline.differ:
            catalog.scenario = "class" if infers else "task"
        catalog.scenario = asked or catalog.scenario
        if catalog.scenario == "task" and outline.overlap and not model.needs_task_labels:
            catalog.heads = model.can_have_heads
    given = model.needs_task_labels and outline.labelled and not infers
    catalog.effective_scenario = catalog.scenario or (
        "task" if given else "class" if outline.differ else "domain"
    )


def _check(model: ContinualModel, scenario: str, outline: _Outline, infers: bool) -> None:
    check_choice("scenario", scenario, SCENARIOS)
    name, reason = type(model).__name__, None
    if scenario == "task":
        if not outline.labelled:
            reason = "the benchmark has no task labels. Give it some, with return_task_id: true"
        elif infers:
            reason = "it gives the task label, so there is no task to infer. Drop the router or infer_task"
        elif outline.overlap and model.tasks and not model.needs_task_labels:
            reason = f"these tasks share classes, and this {name} has learned without a head for each"
        elif outline.overlap and not (model.needs_task_labels or model.can_have_heads):
            reason = f"these tasks share classes, and {name} cannot have a head for each. Use domain"
    elif model.needs_task_labels and not infers:
        reason = f"it withholds the task label, which {name} needs. Add a router (strategy.router: true), or use task"
    elif scenario == "class" and outline.overlap and not outline.differ:
        reason = "all tasks have the same classes. Use domain"
    elif scenario == "domain" and outline.differ and not outline.overlap:
        reason = "no two tasks share an output. Use class"
    if reason:
        raise NotApplicable(f"the scenario {scenario} makes no sense here: {reason}.")


def _outline(benchmark: Any, stream: Any) -> _Outline:
    """Return a benchmark's outline. It is unknown for a lazy stream, and for a test stream without a benchmark."""
    key = stream if benchmark is None else benchmark
    if key not in _OUTLINES:
        train = unsliced(getattr(benchmark, "train_stream", stream if stream.name == "train" else None))
        if train is None or (benchmark is None and not all(hasattr(e.dataset, "targets") for e in train)):
            return _UNKNOWN
        _OUTLINES[key] = _outline_of(_tasks(benchmark, train), benchmark)
    return _OUTLINES[key]


def _tasks(benchmark: Any, stream: Any) -> list[tuple[int, frozenset[int]]]:
    """Return each task's label and classes. Where there are labels, experiences that share one are one task."""
    if isinstance(benchmark, Benchmark):
        data = benchmark.data  # a blurry stream's classes belong to the tasks that test them
        parts = list(
            zip(data.labels, classes_of(data.train if data.class_order is None else data.test), strict=True)
        )
    else:
        parts = [(t, frozenset(classes)) for part in stream for t, classes in classes_by_task(part).items()]
    joined: dict[int, frozenset[int]] = {}
    for label, classes in parts:
        joined[label] = joined.get(label, frozenset()) | classes
    return list(joined.items()) if len(joined) > 1 else parts


def _outline_of(tasks: list[tuple[int, frozenset[int]]], benchmark: Any) -> _Outline:
    labels, classes = zip(*tasks, strict=True)
    if len(tasks) > 1:
        every = frozenset().union(*classes)
        return _Outline(len(set(labels)) > 1, len(set(classes)) > 1, sum(map(len, classes)) > len(every))
    if not isinstance(benchmark, Benchmark):
        return _UNKNOWN
    # A stream that was cut to one task must begin as the whole one would.
    data, differ = benchmark.data, len(classes[0]) < benchmark.n_classes
    labelled = data.task_labels is None or data.scenario == "task"
    return _Outline(labelled, differ, overlap=not differ and data.scenario != "class")
