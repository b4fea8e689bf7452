"""Classifying images or vectors with a trained model."""

import dataclasses
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.text import counted
from crwn_avalanche.data.images import in_threads
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.serving.answers import BATCH, Answer, answer, task_label
from crwn_avalanche.serving.folder import ModelOrFolder, opened
from crwn_avalanche.serving.inputs import Input, inputs_in


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The predicted class of one input.

    Attributes:
        file: Its path, or else its position, as in ``input 2``.
        confidence: The probability of the class, among the classes of the task.
        task: The task's name, or None for a model that treats all tasks alike.
        task_from: ``given``; ``only`` if the model has one task; ``router``; ``inferred`` by the model's own
            method; or None.
        unknown: Whether the image is unlike every task, says a router, or every class, says a closed-form
            model. None where neither was asked.
        score: What a ``threshold`` is compared with: a calibrated model's best score, or else the confidence.
        top: The likeliest classes with their probabilities, the best first.
    """

    file: str
    class_name: str
    confidence: float
    task: str | None
    task_from: str | None
    unknown: bool | None
    score: float
    top: list[tuple[str, float]]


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
    model: ModelOrFolder,
    images: Any,
    task: str | int | None = None,
    *,
    top: int = 1,
    threshold: float | None = None,
    accelerator: str | None = None,
) -> list[Prediction]:
    """Classify images or vectors, with the preprocessing of the model's data.

    Args:
        model: A trained model, or its folder.
        images: A file, a folder, a PIL image, a file's bytes, an array or an ``.npz`` file; or a list of them.
            An array is one input or a batch. Its pixels are bytes, or floats from 0 to 1, with colours as RGB.
        task: A name or a label. A model with several tasks needs it, unless it can tell an image's task itself.
        top: How many of the likeliest classes each prediction lists.
        threshold: An input whose ``score`` is below this is unknown. By default the model's own.
        accelerator: As for ``learn``.

    Raises:
        UnreadableImages: If a file is missing or damaged. The error holds the other files' predictions.
    """
    check_int("top", top)
    check_threshold(threshold)
    model = opened(model, accelerator)
    preprocessing = model.catalog.inputs
    inputs, label = inputs_in(images, preprocessing), task_label(model, task)
    predictions: list[Prediction] = []
    problems: dict[str, str] = {}

    def read(each: Input) -> Tensor | None:
        try:
            return each.read()
        except CRWNError as error:
            problems[each.name] = str(error)
            return None

    with evaluating(model):
        for start in range(0, len(inputs), BATCH):
            batch = inputs[start : start + BATCH]
            pairs = zip(batch, in_threads(read, batch), strict=True)
            if readable := [(each.name, values) for each, values in pairs if values is not None]:
                names, values = zip(*readable, strict=True)
                answers = answer(model, preprocessing.normalise(torch.stack(values)), label, threshold)
                predictions += [_prediction(*pair, top) for pair in zip(names, answers, strict=True)]
    if problems:
        in_order = {each.name: problems[each.name] for each in inputs if each.name in problems}
        raise UnreadableImages(in_order, predictions)
    return predictions


def check_threshold(threshold: object) -> None:
    if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
        raise CRWNError(f"threshold must be a number, not {threshold!r}")


def _prediction(name: str, given: Answer, top: int) -> Prediction:
    outputs = given.logits.argsort(descending=True, stable=True)[:top].tolist()
    outputs = outputs[:1] + [output for output in outputs[1:] if given.logits[output] > -math.inf]
    ranked = [(given.names[output], float(given.probabilities[output])) for output in outputs]
    return Prediction(name, *ranked[0], given.task, given.task_from, given.unknown, given.score, ranked)
