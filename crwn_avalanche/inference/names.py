"""What a model's tasks and classes are called. A model that was told no names uses the numbers."""

import re
import unicodedata

import torch
from torch import Tensor

from crwn_avalanche.errors import CRWNError, suggest
from crwn_avalanche.models.base import ContinualModel


def task_name(model: ContinualModel, label: int) -> str:
    return model.metadata.get("task_names", {}).get(str(label), str(label))


def find_task(model: ContinualModel, task: str | int) -> int:
    """The label of a learned task. Text is a name first, and a label only if no task has that name."""
    if not isinstance(task, str):
        model.task(task)
        return int(task)
    names = {task_name(model, label): label for label in model.task_labels}
    task = unicodedata.normalize("NFC", task)
    if task in names:
        return names[task]
    if task in model.metadata.get("task_names", {}).values():
        raise CRWNError(f"the task {task!r} has not been learned yet")
    if re.fullmatch(r"-?[0-9]+", task) and model.has_task(int(task)):
        return int(task)
    raise CRWNError(f"the model has no task with the name or label {task!r}. {suggest(task, names)}")


def class_names(model: ContinualModel, label: int | None) -> list[str]:
    """A name for each output. A task that came from another model may have brought its own."""
    own = model.metadata.get("task_class_names", {}).get(str(label))
    names = own or model.metadata.get("class_names", [])
    return [*names, *map(str, range(len(names), model.num_classes))]


def shares_classes(model: ContinualModel) -> bool:
    """Whether each output means the same class in every task."""
    return len({tuple(class_names(model, label)) for label in model.task_labels}) <= 1


def absent_classes(model: ContinualModel, label: int | None) -> Tensor:
    """True for each output that the task (with None, every learned task) had no examples of."""
    known = model.metadata.get("task_classes", {})
    labels = model.task_labels if label is None else [label]
    absent = torch.full((model.num_classes,), bool(labels))
    for each in labels:
        absent[known.get(str(each), slice(None))] = False
    return absent
