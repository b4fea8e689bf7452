"""Read task labels, names, representations and class weights from a model, for the analyses."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.models.abilities import OneLayer, Represents, WeighsUnits
from crwn_avalanche.models.base import ContinualModel


def continual(model: nn.Module) -> ContinualModel:
    if not isinstance(model, ContinualModel):
        raise NotApplicable(f"{type(model).__name__} is not a ContinualModel, so its tasks cannot be read")
    return model


def chosen_tasks(
    model: ContinualModel, tasks: Sequence[int] | None, with_data: Collection[int] | None = None
) -> list[int]:
    """Validate and return the requested task labels; by default all that the model knows and there is data for."""
    if tasks is None:
        known = model.task_labels if model.needs_task_labels or with_data is None else list(with_data)
        labels = [label for label in known if with_data is None or label in with_data]
        if not labels:
            raise NotApplicable("the model has learned no task" + (" of this data" if known else ""))
        return labels
    if isinstance(tasks, str) or not isinstance(tasks, Collection) or not len(tasks):
        raise CRWNError(f"tasks must be a list of task labels, not {tasks!r}")
    for label in tasks:
        task_of(model, label)
    labels = [int(label) for label in tasks]
    if len(set(labels)) < len(labels):
        raise CRWNError(f"tasks names a task twice: {labels}")
    if with_data is not None and (missing := [label for label in labels if label not in with_data]):
        raise CRWNError(f"the data has no task {missing[0]}. It has: {list(with_data)}")
    return labels


def task_names(model: ContinualModel, labels: Sequence[int], names: Sequence[str] | None = None) -> list[str]:
    if names is None:
        tasks = (model.catalog[label] for label in labels)
        return [f"task {task.label}" if task.name is None else str(task.name) for task in tasks]
    if isinstance(names, str) or len(names) != len(labels):
        raise CRWNError(f"names must be a list of {len(labels)} names, one for each task")
    return [str(name) for name in names]


def task_of(model: Any, label: int) -> Any:
    return model.task(label) if model.needs_task_labels else None


def _context(model: ContinualModel, label: int) -> Tensor | int:
    return model.task_vector(label) if model.needs_task_labels else 1


def require(model: ContinualModel, ability: type, what: str) -> None:
    if not isinstance(model, ability) and not (isinstance(model, OneLayer) and hasattr(model, "readout")):
        raise NotApplicable(f"{type(model).__name__} has no {what}")


def represent(model: Any, features: Tensor, labels: list[int], sizes: list[int]) -> Tensor:
    """Return the read-out's inputs ``(batch, n)``: ``c_t ⊙ σ(Cx)``, or the result of the model's ``represent``.

    The first ``sizes[0]`` rows belong to the task ``labels[0]``, and so on.
    """
    if isinstance(model, Represents):
        parts = zip(features.split(sizes), labels, strict=True)
        return torch.cat([model.represent(part, task_of(model, label)) for part, label in parts])
    parts = zip(model.hidden(features).contiguous().split(sizes), labels, strict=True)
    return torch.cat([part * _context(model, label) for part, label in parts])


def class_weights(model: Any, label: int) -> Tensor:
    """Return the weight of each unit in each logit, ``(classes, units)``: ``R ⊙ c_t``, or the model's own."""
    if isinstance(model, WeighsUnits):
        return model.class_weights(task_of(model, label))
    return model.readout * _context(model, label)
