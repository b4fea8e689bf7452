"""One update of a model in memory, from reading the data to the estimate of its accuracy."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.data.images import natural_key, plain_name
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.closed_form.centroid_net import as_centroid_net
from crwn_avalanche.models.estimate import FEWEST, Estimate
from crwn_avalanche.serving.answers import share_right
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, read_examples, unlearned
from crwn_avalanche.serving.folder import Edit
from crwn_avalanche.serving.new_examples import add_examples
from crwn_avalanche.serving.new_task import add_task


@dataclasses.dataclass(frozen=True)
class Update:
    """What ``learn`` added.

    Attributes:
        images: For each class, how many new images it got.
        new_classes: Those of them that the model did not know.
        skipped: Images that it had learned before, or that were there twice.
        accuracy: On held-out images, from 0 to 1. None if there were too few to hold any out.
        task: The name of the new task, if one was added.
        tested: How many images the accuracy rests on that were not learned. With 0, a closed-form model held
            some out for the estimate alone.
        estimate: The accuracy with its interval. None if it rests on fewer than ten images.
        relabelled: How many of the ``images`` it had learned under another label.
        removed_classes: The classes that these left without an image.
        created: Whether the model is new.
    """

    images: dict[str, int]
    new_classes: list[str]
    skipped: int
    accuracy: float | None = None
    task: str | None = None
    tested: int = 0
    estimate: Estimate | None = None
    relabelled: int = 0
    removed_classes: list[str] = dataclasses.field(default_factory=list)
    created: bool = False


def update_model(
    edit: Edit, source: Any, task: str | None, options: Mapping[str, Any], *, relabel: bool, dry_run: bool
) -> Update:
    """Teach the model the data of ``source``."""
    model, task = edit.model, None if task is None else plain_name(task)
    _check_learns(model, task)
    if relabel:
        as_centroid_net(model, "change an image's label")
    matcher = ClassMatcher(model, options.get("class_names"), options.get("check_names", True))
    given, test = read_examples(model, source, matcher, task, options)
    if not given:
        raise CRWNError("the data has only test or validation examples, which are never learned")
    examples = unlearned(given, matcher, relabel)
    counts = collections.Counter(sorted((each.name for each in examples), key=natural_key))
    update = Update(
        images=dict(counts),
        new_classes=[name for name in counts if name not in matcher.learned],
        skipped=len(given) - len(examples),
        relabelled=sum(bool(each.known_as) for each in examples),
        removed_classes=_emptied(model, examples, matcher),
        created=edit.is_new,
    )
    if dry_run or not examples:
        return update
    digests = {each.digest for each in examples}
    test = list(
        {each.digest: each for each in test if not each.known_as and each.digest not in digests}.values()
    )
    tasks_before = len(model.tasks)
    if isinstance(model, ClosedFormModel):
        tasks_are_given = task is not None or len({each.task for each in given}) > 1
        test = [each for each in test if each.name in counts or each.name in matcher.learned]
        own = add_examples(model, examples, matcher, tasks_are_given, estimates=len(test) < FEWEST)
        tested = Estimate(share_right(model, test, None), len(test), len(test)) if test else None
    else:
        test = [each for each in test if each.name in counts]
        own, tested = None, add_task(model, str(task), examples, test, matcher, edit.recipe)
    found = [each for each in (tested, own) if each is not None]
    return dataclasses.replace(
        update,
        accuracy=found[0].accuracy if found else None,
        task=model.catalog.name(model.task_labels[-1]) if len(model.tasks) > tasks_before else None,
        tested=tested.examples if tested else 0,
        estimate=next((each for each in found if each.examples >= FEWEST), None),
    )


def _emptied(model: ContinualModel, examples: Sequence[Example], matcher: ClassMatcher) -> list[str]:
    """Return the classes all of whose images these examples give another label."""
    leaving = collections.Counter(label for each in examples for label in each.known_as)
    names = {
        matcher.names[label]
        for label, count in leaving.items()
        if count == (model.image_digests.labels == label).sum()
    }
    return sorted(names - {each.name for each in examples}, key=natural_key)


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
