"""One update of a model in memory, from reading the data to the estimate of its accuracy."""

import collections
import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.images import natural_key, plain_name
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, read_examples, unlearned
from crwn_avalanche.serving.new_examples import add_examples
from crwn_avalanche.serving.new_task import add_task
from crwn_avalanche.training.snapshot import Snapshot, changing_tensors

_HELD_OUT = 0.2
_BATCH = 128


@dataclasses.dataclass(frozen=True)
class Update:
    """What ``learn`` added.

    Attributes:
        images: For each class, how many new images it got.
        new_classes: Those of them that the model did not know.
        skipped: Images that it had learned before, or that were there twice.
        accuracy: On held-out images, from 0 to 1. None if there were too few to hold any out.
        task: The name of the new task, if one was added.
        tested: How many of the given images the accuracy rests on. With 0, it is a closed-form model's own
            estimate, over all its classes.
    """

    images: dict[str, int]
    new_classes: list[str]
    skipped: int
    accuracy: float | None
    task: str | None = None
    tested: int = 0


def update_model(
    model: ContinualModel, source: Any, task: str | None, recipe: Recipe, options: Mapping[str, Any]
) -> Update:
    """Teach the model the data of ``source``. If anything fails, the model stays as it was."""
    task = None if task is None else plain_name(task)
    _check_learns(model, task)
    matcher = ClassMatcher(model, options.get("class_names"), options.get("check_names", True))
    given, test = read_examples(model, source, matcher, task, options)
    examples = unlearned(given, matcher)
    if not examples:
        return Update({}, [], len(given), None)
    counts = collections.Counter(sorted((each.name for each in examples), key=natural_key))
    skipped, digests = len(given) - len(examples), {each.digest for each in examples}
    test = [each for each in test if not each.known_as and each.digest not in digests]
    tasks_before, label, estimate = len(model.tasks), None, None
    with _undone_on_failure(model), evaluating(model):
        if isinstance(model, ClosedFormModel):
            several = len({each.task for each in given}) > 1
            estimate = add_examples(model, examples, matcher, task is not None or several)
        else:
            examples, test = (examples, test) if test else _split(examples, model.seed)
            label = add_task(model, str(task), examples, matcher, recipe)
        accuracy = _accuracy(model, test, label) if test else estimate
    new_task = model.catalog.name(model.task_labels[-1]) if len(model.tasks) > tasks_before else None
    new_classes = [name for name in counts if name not in matcher.learned]
    return Update(dict(counts), new_classes, skipped, accuracy, new_task, len(test))


def _check_learns(model: ContinualModel, task: str | None) -> None:
    name = type(model).__name__
    if task is not None and not task.strip():
        raise CRWNError("the name of a task cannot be empty")
    if isinstance(model, ClosedFormModel):
        return
    if not (model.independent_tasks and model.needs_task_labels):
        raise NotApplicable(
            f"{name} shares its weights, so learning without the old data would make it forget"
        )
    if task is None:
        raise NotApplicable(f"{name} learns new images as a new task: name it with --task")
    if task in map(model.catalog.name, model.task_labels):
        raise CRWNError(
            f"the model cannot get a new task called {task!r}: choose a name that it does not have"
        )


@contextlib.contextmanager
def _undone_on_failure(model: ContinualModel) -> Iterator[None]:
    snapshot, undrawn = Snapshot(model), copy.deepcopy(model.encoder) if model.awaits_filters else None
    snapshot.keep(changing_tensors(model, []))
    try:
        yield
    except BaseException:
        snapshot.restore()
        if undrawn is not None:
            model.encoder = undrawn
        raise


def _split(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Hold out a fifth of each class. No two of the examples are copies of each other."""
    rows_of: dict[str, list[int]] = {}
    for row in torch.randperm(len(examples), generator=generator(seed, "held out")).tolist():
        rows_of.setdefault(examples[row].name, []).append(row)
    # Each class keeps an example, and gives one if it has two.
    held = {row for rows in rows_of.values() for row in rows[1:][: max(round(_HELD_OUT * len(rows)), 1)]}
    kept = [each for row, each in enumerate(examples) if row not in held]
    return kept, [examples[row] for row in sorted(held)]


def _accuracy(model: ContinualModel, examples: Sequence[Example], label: int | None) -> float:
    """Return the share of examples that ``predict`` would get right, given the task with this label."""
    names, absent, right = model.catalog.class_names(label), model.catalog.absent(label), 0
    for start in range(0, len(examples), _BATCH):
        batch = examples[start : start + _BATCH]
        x = torch.stack([each.x for each in batch]).to(model.device)
        best = model.classify(model.encode(x), label).cpu().masked_fill(absent, -math.inf).argmax(1)
        right += sum(names[output] == each.name for output, each in zip(best.tolist(), batch, strict=True))
    return right / len(examples)
