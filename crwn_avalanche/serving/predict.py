"""Classes for image files, from a trained model."""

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
from crwn_avalanche.data.images import find_files, read_images
from crwn_avalanche.models.abilities import InfersTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.phases import evaluating

_BATCH = 64


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a model makes of one file.

    Attributes:
        confidence: The probability of the class, among the classes of the task.
        task: The task's name, or None for a model that treats all tasks alike.
        task_from: ``given``; ``only`` if the model has one task; ``router``; ``inferred`` by the model's own
            method; ``guessed`` from which task is most sure of its answer; or None.
        unknown: Whether the image is unlike every task, says a router, or every class, says a closed-form
            model. None where neither was asked.
    """

    file: str
    class_name: str
    confidence: float
    task: str | None
    task_from: str | None
    unknown: bool | None


def predict(
    model: ContinualModel, images: Path | str | Sequence[Path | str], task: str | int | None = None
) -> list[Prediction]:
    """Classify image files, or all the images under folders, with the preprocessing of the model's data.

    Args:
        model: A trained model.
        images: A file, a folder, or a list of them.
        task: A name or a label. Without it a task is chosen for each image: see ``Prediction.task_from``.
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
    files = _files(images)
    predictions = []
    with evaluating(model):
        for start in range(0, len(files), _BATCH):
            batch = files[start : start + _BATCH]
            pixels = read_images(batch, preprocessing.shape)
            answers = _answers(model, preprocessing.normalise(pixels).to(model.device), label)
            predictions += [
                Prediction(str(file), *answer) for file, answer in zip(batch, answers, strict=True)
            ]
    return predictions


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
        found = find_files(path) if path.is_dir() else [path]
        if not found:
            raise CRWNError(f"there are no images in {path}")
        files += found
    return files


def _answers(
    model: ContinualModel, x: Tensor, label: int | None
) -> Iterator[tuple[str, float, Any, Any, Any]]:
    """The fields of a ``Prediction`` after its file, for each input."""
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
    elif isinstance(model, InfersTask):
        labels, source = model.infer_task(x, per_image=True).tolist(), "inferred"
    else:
        labels, source = _surest_tasks(model, x), "guessed"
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


def _surest_tasks(model: ContinualModel, x: Tensor) -> list[int]:
    """For each input, the task whose output has the lowest entropy."""
    features = model.encode(x)
    entropies = [
        torch.special.entr(model.classify(features, each).softmax(1)).sum(1) for each in model.task_labels
    ]
    return [model.task_labels[position] for position in torch.stack(entropies).argmin(0).tolist()]
