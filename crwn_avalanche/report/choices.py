"""Choosing the tasks, classes and examples of a figure, so that its cost does not grow with the stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.analysis import NotApplicable, Reconstruction, inspection, reconstruct
from crwn_avalanche.analysis.reconstruction import require_projection
from crwn_avalanche.models.base import ContinualModel

_PAPER_TASKS, _PAPER_CLASSES = ("0°", "40°", "90°"), ("3", "1")
_LARGEST_PROJECTION = 2**25  # FlyNet 40d on MNIST fits; the next size up takes many seconds to invert


def at_random(labels: Sequence[int], count: int) -> list[int]:
    """Draw some labels. Evenly spaced tasks would leave out all near neighbours, and flatter the separation."""
    kept = torch.randperm(len(labels), generator=generator(0, "tasks"))[:count]
    return [labels[place] for place in sorted(kept.tolist())]


def spread(items: Sequence[int], count: int) -> list[int]:
    return [items[place] for place in np.linspace(0, len(items), min(count, len(items)), False, dtype=int)]


def examples_per_task(model: ContinualModel, tasks: int, total: int) -> int:
    """Return each task's part of ``total``, or of less for a model whose features are expensive."""
    if model.costly_encoding:
        total = min(total, 720 if model.backbone is None else 216)
    return min(total // tasks, 500)


def check_invertible(model: ContinualModel) -> None:
    require_projection(model)
    size = getattr(model, "units", 0) * model.in_features
    if size > _LARGEST_PROJECTION:
        raise NotApplicable(
            f"inverting a projection of {size:,} numbers takes too long to do unasked. Call "
            "crwn_avalanche.analysis.reconstruct on the model"
        )


def some_reconstructions(
    model: ContinualModel, data: Any, labels: Sequence[int], count: int
) -> Reconstruction:
    """Reconstruct up to ``count`` tasks spread over the stream, and the paper's three angles if it has them."""
    names = dict(zip(labels, inspection.task_names(model, labels), strict=True))
    kept = {*spread(labels, count), *(label for label in labels if names[label] in _PAPER_TASKS)}
    return reconstruct(model, data, tasks=[label for label in labels if label in kept], examples=1000)


def close_up(model: ContinualModel, result: Reconstruction) -> tuple[list[int], dict[int, str]]:
    """Choose three rows of ``result`` and two classes: the paper's, if the data has them."""
    rows = spread(range(len(result.names)), 3)
    if set(_PAPER_TASKS) <= set(result.names):
        rows = [result.names.index(name) for name in _PAPER_TASKS]
    classes = named_classes(model, result, rows)
    paper = {target: name for name in _PAPER_CLASSES for target in classes if classes[target] == name}
    return rows, paper if len(paper) == 2 else dict(list(classes.items())[:2])


def named_classes(model: ContinualModel, result: Reconstruction, rows: Sequence[int]) -> dict[int, str]:
    """Return up to ten classes that occur in these rows of ``result``."""
    names = model.catalog.class_names(None)
    targets = list(range(model.num_classes))
    if result.class_means is not None:
        targets = [target for target in targets if np.isfinite(result.class_means[rows, target]).any()]
    return {target: str(names[target]) for target in targets[:10]}
