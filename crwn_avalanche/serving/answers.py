"""What a model answers to a batch of inputs: the task, the classes' probabilities, and whether it knows them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.models.abilities import InfersTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.serving.examples import Example, inputs_of

BATCH = 64


@dataclasses.dataclass(frozen=True)
class Answer:
    """The answer to one input.

    Attributes:
        logits: ``(outputs,)``, with minus infinity for those that may not answer.
        probabilities: The same outputs'.
        names: The same outputs'.
        score: What the threshold for unknown inputs applies to.
    """

    logits: Tensor
    probabilities: Tensor
    names: list[str]
    score: float
    task: str | None
    task_from: str | None
    unknown: bool | None

    @property
    def best(self) -> str:
        return self.names[int(self.logits.argmax())]


def task_label(model: ContinualModel, task: str | int | None) -> int | None:
    """Return the label of the task with this name or label, or None if the model can answer without one."""
    if model.needs_task_labels and not model.tasks:
        raise CRWNError("the model has learned no task yet")
    if isinstance(model, ClosedFormModel) and not model.counts.any():
        raise CRWNError("the model has learned no class yet")
    if task is None and not finds_task(model):
        raise CRWNError(
            f"the model has {len(model.tasks)} tasks and no router to tell them apart: name one with --task (in "
            "Python, task=), or train with --strategy.router true. "
            f"The tasks include {', '.join(repr(model.catalog.name(each)) for each in model.task_labels[:10])}."
        )
    return None if task is None else model.catalog.find(task)


def finds_task(model: ContinualModel) -> bool:
    """Return whether the model can answer without being told the task."""
    routed = model.router is not None and len(model.router.tasks) > 0
    return routed or not model.needs_task_labels or len(model.tasks) == 1 or isinstance(model, InfersTask)


def answer(
    model: ContinualModel, x: Tensor, label: int | None, threshold: float | None = None
) -> list[Answer]:
    """Return the answer to each input, given the task with this label or none."""
    x, catalog = x.to(model.device), model.catalog
    unknown: Sequence[bool | None] = [None] * len(x)
    labels: Sequence[int | None]
    logits = source = None
    if label is not None:
        labels, source = [label] * len(x), "given"
    elif model.router is not None and model.router.tasks:
        route = model.router.route(model, x)
        labels, source, unknown = route.tasks.tolist(), "router", route.unknown.tolist()
        if catalog.shares_classes:  # otherwise the tasks' probabilities cannot be mixed
            logits = model(x).cpu().masked_fill(catalog.absent(None), -math.inf)
    elif not model.needs_task_labels:
        labels = [None] * len(x)
    elif len(model.tasks) == 1:
        labels, source = model.task_labels * len(x), "only"
    else:
        assert isinstance(model, InfersTask)
        labels, source = model.infer_task(x, per_image=True).tolist(), "inferred"
    names = {each: catalog.class_names(each) for each in set(labels)}
    if logits is None:
        absent = {each: catalog.absent(each) for each in names}
        logits = model.classify(model.encode(x), torch.tensor(labels) if model.needs_task_labels else None)
        logits = logits.cpu().masked_fill(torch.stack([absent[each] for each in labels]), -math.inf)
    logits = logits.float()
    if isinstance(model, ClosedFormModel):
        logits = logits.masked_fill(model.counts.cpu() == 0, -math.inf)
    probabilities = catalog.probabilities(logits)
    calibration = None if source == "router" else catalog.calibration  # a router's logits are no scores
    scores = (logits if calibration else probabilities).amax(1)
    if threshold is not None:
        unknown = (scores < threshold).tolist()
    elif calibration:
        unknown = calibration.is_unknown(logits).tolist()
    return [
        Answer(row, shares, names[each], score, None if each is None else catalog.name(each), source, flag)
        for row, shares, each, score, flag in zip(
            logits, probabilities, labels, scores.tolist(), unknown, strict=True
        )
    ]


def answers_to(
    model: ContinualModel, examples: Sequence[Example], label: int | None, threshold: float | None = None
) -> Iterator[Answer]:
    for start in range(0, len(examples), BATCH):
        yield from answer(model, inputs_of(examples[start : start + BATCH]), label, threshold)


def share_right(model: ContinualModel, examples: Sequence[Example], label: int | None) -> float:
    """Return the share of examples that ``predict`` would get right, given the task with this label."""
    pairs = zip(answers_to(model, examples, label), examples, strict=True)
    return sum(given.best == example.name for given, example in pairs) / len(examples)
