"""Scoring a model on labelled data, and fitting its confidence to that data."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.labelled import check_reading_options
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.calibration import FEWEST_TO_FLAG, calibrate
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.estimate import Estimate
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.serving.answers import Answer, answers_to, finds_task, task_label
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, distinct, read_examples
from crwn_avalanche.serving.folder import ModelOrFolder, editing, opened
from crwn_avalanche.serving.predict import check_threshold

Answered = list[tuple[Example, Answer]]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's results on labelled data. Shares run from 0 to 1, and are None where no example has one.

    Attributes:
        accuracy: On the examples that the model has not learned, and whose classes it has.
        interval: The accuracy's 95% interval.
        examples: How many those are. Copies count once.
        flagged: The share of them that the model calls unknown.
        per_class: By name, each class's ``accuracy``, ``examples`` and ``flagged``.
        learned: How many examples the model had learned. They count only in ``training_accuracy``.
        training_accuracy: On those.
        other_classes: The same as ``per_class`` for the classes that the model does not have.
    """

    accuracy: float | None
    interval: tuple[float, float] | None
    examples: int
    flagged: float | None
    per_class: dict[str, dict[str, Any]]
    learned: int
    training_accuracy: float | None
    other_classes: dict[str, dict[str, Any]]


def evaluate(
    model: ModelOrFolder,
    images: Any,
    *,
    task: str | int | None = None,
    threshold: float | None = None,
    calibrate: bool = False,
    out: str | Path | None = None,
    dry_run: bool = False,
    accelerator: str | None = None,
    **options: Any,
) -> Evaluation:
    """Score a model on labelled images or vectors. Of data with splits, the test and validation examples count.

    Args:
        model: A trained model, or its folder.
        images: Data in any layout that ``learn`` reads.
        task: As for ``predict``. Data with several tasks names them itself.
        threshold: As for ``predict``.
        calibrate: Also fit a closed-form model's confidence and its threshold to this data, as an update. The
            results are those of before.
        out: Where the calibrated model of a run goes.
        dry_run: Check that it can be calibrated, and store nothing.
        accelerator: As for ``learn``.
        **options: How to read the data, as for ``learn``.
    """
    check_reading_options(options)
    check_threshold(threshold)
    if calibrate and task is not None:
        raise CRWNError("a calibration holds for all of a model's classes: leave out --task")
    if out is not None and not calibrate:
        raise CRWNError("out is where a calibrated model goes, so it needs --calibrate")
    with contextlib.ExitStack() as stack:
        if calibrate:
            model = stack.enter_context(
                editing(model, "calibrate", out=out, dry_run=dry_run, accelerator=accelerator)
            ).model
            _check_calibrates(model)
        else:
            stack.enter_context(evaluating(model := opened(model, accelerator)))
        answered = _answered(model, images, task, threshold, options)
        learned = [pair for pair in answered if pair[0].known_as]
        new = [pair for pair in answered if not pair[0].known_as]
        # An image that goes to the wrong task is a mistake, though that task lacks its class.
        labels: list[int | None] = [*model.task_labels] or [None]
        classes = {name for label in labels for name in model.catalog.classes_of(label)}
        if isinstance(model, ClosedFormModel):
            classes &= ClassMatcher(model, None, False).learned
        known, others = (
            [pair for pair in new if (pair[0].name in classes) == wanted] for wanted in (True, False)
        )
        if calibrate:
            _calibrate(model, known)
    overall = _summary(known)
    return Evaluation(
        **overall,
        interval=Estimate(overall["accuracy"], len(known), len(known)).interval if known else None,
        per_class=_by_class(known),
        learned=len(learned),
        training_accuracy=_summary(learned)["accuracy"],
        other_classes=_by_class(others),
    )


def _answered(
    model: ContinualModel,
    images: Any,
    task: str | int | None,
    threshold: float | None,
    options: dict[str, Any],
) -> Answered:
    name = None if task is None else model.catalog.name(model.catalog.find(task))
    matcher = ClassMatcher(model, options.get("class_names"), options.get("check_names", True))
    train, test = read_examples(model, images, matcher, name, options)
    by_task = collections.defaultdict(list)
    for example in test or train:
        by_task[example.task].append(example)
    named_by_data = task is None and len(by_task) > 1 and (model.takes_task_labels or not finds_task(model))
    if not named_by_data:
        by_task = collections.defaultdict(list, {"": test or train})
    answered: Answered = []
    for own, examples in by_task.items():
        label, examples = task_label(model, own if named_by_data else task), distinct(examples)
        answered += zip(examples, answers_to(model, examples, label, threshold), strict=True)
    return answered


def _summary(answered: Answered) -> dict[str, Any]:
    def share(values: Sequence[bool | None]) -> float | None:
        return None if not values or None in values else sum(map(bool, values)) / len(values)

    return {
        "accuracy": share([given.best == example.name for example, given in answered]),
        "examples": len(answered),
        "flagged": share([given.unknown for _, given in answered]),
    }


def _by_class(answered: Answered) -> dict[str, dict[str, Any]]:
    by_name = collections.defaultdict(list)
    for pair in answered:
        by_name[pair[0].name].append(pair)
    return {name: _summary(by_name[name]) for name in sorted(by_name, key=natural_key)}


def _check_calibrates(model: ContinualModel) -> None:
    if not isinstance(model, ClosedFormModel) or model.router is not None:
        raise NotApplicable(
            f"{type(model).__name__} cannot be calibrated: only a closed-form model without a router has one "
            "scale of scores for all its classes"
        )
    if model.counts.count_nonzero() < 2:
        raise CRWNError("a model needs two classes to be calibrated")


def _calibrate(model: Any, answered: Answered) -> None:
    answered = [pair for pair in answered if pair[1].logits[pair[1].names.index(pair[0].name)].isfinite()]
    if len(answered) < FEWEST_TO_FLAG:
        raise CRWNError(
            f"calibrating needs {FEWEST_TO_FLAG} images of the model's classes that it has not learned, but the "
            f"data has {len(answered)}"
        )
    logits = torch.stack([given.logits for _, given in answered])
    labels = torch.tensor([given.names.index(example.name) for example, given in answered])
    fitted = calibrate(logits.clamp_min(-1e9), labels, model.knee)
    model.catalog.calibration = dataclasses.replace(fitted, external=True)
