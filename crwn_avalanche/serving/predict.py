"""Classifying image files with a trained model."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import counted
from crwn_avalanche.data.images import find_files, read_images
from crwn_avalanche.models.abilities import InfersTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.phases import evaluating

_BATCH = 64


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The predicted class of one file.

    Attributes:
        confidence: The probability of the class, among the classes of the task.
        task: The task's name, or None for a model that treats all tasks alike.
        task_from: ``given``; ``only`` if the model has one task; ``router``; ``inferred`` by the model's own
            method; or None.
        unknown: Whether the image is unlike every task, says a router, or every class, says a closed-form
            model. None where neither was asked.
    """

    file: str
    class_name: str
    confidence: float
    task: str | None
    task_from: str | None
    unknown: bool | None


class UnreadableImages(CRWNError):
    """Some of the files given to ``predict`` could not be read. All others were classified.

    Attributes:
        problems: For each such file, a sentence that names it and the cause.
        predictions: Those of the other files, in order.
    """

    def __init__(self, problems: dict[str, str], predictions: list[Prediction]) -> None:
        super().__init__(problems, predictions)
        self.problems, self.predictions = problems, predictions

    def __str__(self) -> str:
        first, *others = self.problems.values()
        return f"{first} (and {counted(len(others), 'more file')})" if others else first


def predict(
    model: ContinualModel, images: Path | str | Sequence[Path | str], task: str | int | None = None
) -> list[Prediction]:
    """Classify image files, or all the images under folders, with the preprocessing of the model's data.

    Args:
        model: A trained model.
        images: A file, a folder, or a list of them.
        task: A name or a label. A model with several tasks needs it, unless it can tell an image's task itself.

    Raises:
        UnreadableImages: If a file is missing or damaged. The error holds the other files' predictions.
    """
    preprocessing = model.catalog.inputs
    if not preprocessing.takes_images:
        raise CRWNError(
            "the model does not say how an image file becomes its input: it learned from features, from "
            "values that were normalised already, or from a benchmark of another library. Call it on "
            "tensors, or set model.metadata['preprocessing'] to the shape, mean and std of its images."
        )
    if model.needs_task_labels and not model.tasks:
        raise CRWNError("the model has learned no task yet")
    label = None if task is None else model.catalog.find(task)
    if label is None and not _finds_task(model):
        raise CRWNError(
            f"the model has {len(model.tasks)} tasks and no router to tell them apart: name one with --task (in "
            "Python, task=), or train with --strategy.router true. "
            f"The tasks include {', '.join(repr(model.catalog.name(each)) for each in model.task_labels[:10])}."
        )
    files = _files(images)
    predictions: list[Prediction] = []
    problems: dict[str, str] = {}
    with evaluating(model):
        for start in range(0, len(files), _BATCH):
            names, pixels = [], []
            for file in files[start : start + _BATCH]:
                try:
                    pixels.append(read_images([file], preprocessing.shape))
                    names.append(str(file))
                except CRWNError as error:
                    problems[str(file)] = str(error)
            if pixels:
                answers = _answers(model, preprocessing.normalise(torch.cat(pixels)).to(model.device), label)
                predictions += [
                    Prediction(name, *answer) for name, answer in zip(names, answers, strict=True)
                ]
    if problems:
        raise UnreadableImages(problems, predictions)
    return predictions


def _finds_task(model: ContinualModel) -> bool:
    """Return whether the model can answer without being told the task."""
    routed = model.router is not None and len(model.router.tasks) > 0
    return routed or not model.needs_task_labels or len(model.tasks) == 1 or isinstance(model, InfersTask)


def _files(images: Any) -> list[Path]:
    if not isinstance(images, Iterable) or isinstance(images, str | Tensor):
        images = [images]
    images = list(images)
    if others := [type(image).__name__ for image in images if not isinstance(image, os.PathLike | str)]:
        raise CRWNError(
            f"predict takes the paths of files or folders, not a {others[0]}. For tensors, call "
            "model(x, task_label)."
        )
    files = []
    for path in (user_path(image) for image in images):
        found = find_files(path, strict=False) if path.is_dir() else [path]
        if not found:
            raise CRWNError(f"there are no images in {path}")
        files += found
    return files


def _answers(
    model: ContinualModel, x: Tensor, label: int | None
) -> Iterator[tuple[str, float, Any, Any, Any]]:
    """Yield the fields of a ``Prediction`` after its file, for each input."""
    unknown: list[Any] = [None] * len(x)
    labels: list[Any]
    logits = source = None
    if label is not None:
        labels, source = [label] * len(x), "given"
    elif model.router is not None and model.router.tasks:
        route = model.router.route(model, x)
        labels, source, unknown = route.tasks.tolist(), "router", route.unknown.tolist()
        if model.catalog.shares_classes:  # otherwise the tasks' probabilities cannot be mixed
            logits = model(x).cpu().masked_fill(model.catalog.absent(None), -math.inf)
    elif not model.needs_task_labels:
        labels = [None] * len(x)
    elif len(model.tasks) == 1:
        labels, source = model.task_labels * len(x), "only"
    else:
        assert isinstance(model, InfersTask)
        labels, source = model.infer_task(x, per_image=True).tolist(), "inferred"
    if logits is None:
        logits = model.classify(
            model.encode(x), torch.tensor(labels) if model.needs_task_labels else None
        ).cpu()
        logits = logits.masked_fill(torch.stack([model.catalog.absent(each) for each in labels]), -math.inf)
    if (calibration := model.catalog.calibration) and source != "router":  # a router's logits are no scores
        unknown = calibration.is_unknown(logits).tolist()
    confidences, classes = model.catalog.probabilities(logits.float()).max(1)
    for each, best, confidence, flag in zip(
        labels, classes.tolist(), confidences.tolist(), unknown, strict=True
    ):
        task = None if each is None else model.catalog.name(each)
        yield model.catalog.class_names(each)[best], confidence, task, source, flag
