"""Modules that keep a separate state for every task label."""

import operator
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError

_TASK_KEY = re.compile(r"(?:router\.)?tasks\.(-?\d+)\.")


def task_of_key(key: str) -> int | None:
    """Return the task that a key of a model's ``state_dict`` belongs to, or None if it is shared."""
    match = _TASK_KEY.match(key)
    return int(match[1]) if match else None


def task_key(label: Any) -> str:
    try:
        return str(operator.index(label))
    except TypeError:
        raise CRWNError(f"a task label must be a whole number, not {label!r}") from None


class TaskState(nn.Module):
    """The tensors of one task. Values that are an ``nn.Parameter`` are trained; other tensors are fixed."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def __getattr__(self, name: str) -> Any:  # so that type checkers accept any tensor's name
        return super().__getattr__(name)

    def __getitem__(self, name: str) -> Tensor:
        return getattr(self, name)


class TaskModule(nn.Module):
    """Holds ``tasks``, and grows the ones that a ``state_dict`` brings when it is loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks = nn.ModuleDict()

    @property
    def task_labels(self) -> list[int]:
        """The known tasks, in the order in which they arrived."""
        return [int(key) for key in self.tasks]

    def has_task(self, label: int) -> bool:
        return task_key(label) in self.tasks

    def task(self, label: int) -> Any:
        if not self.has_task(label):
            raise CRWNError(f"task {label} has not been learned. Known tasks: {self.task_labels}")
        return self.tasks[task_key(label)]

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        """Make ``tasks[label]`` exist with the tensors that ``stored`` is about to fill."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        stored: dict[int, dict[str, Tensor]] = {}
        start = f"{prefix}tasks."
        for key, tensor in state_dict.items():
            if key.startswith(start):
                label, _, name = key.removeprefix(start).partition(".")
                stored.setdefault(int(label), {})[name] = tensor
        for number, tensors in stored.items():
            self._prepare_task(number, tensors)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
