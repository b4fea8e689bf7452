"""Modules that keep a separate state for every task label."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError

_TASK_KEY = re.compile(r"(?:router\.)?tasks\.(-?\d+)\.")


def task_of_key(key: str) -> int | None:
    """The task that a key of a model's ``state_dict`` belongs to, or None if it is shared."""
    match = _TASK_KEY.match(key)
    return int(match[1]) if match else None


def task_key(label: Any) -> str:
    try:
        return str(operator.index(label))
    except TypeError:
        raise CRWNError(f"a task label must be a whole number, not {label!r}") from None


class TaskState(nn.Module):
    """What one task owns. Values that are an ``nn.Parameter`` are trained; other tensors are fixed."""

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


class Tasks(nn.ModuleDict):
    """The states by task label, of which torch's walks over modules and parameters can be shown only some.

    Each call of ``train``, ``eval``, ``parameters`` or ``zero_grad`` otherwise takes longer with every task.
    Look-ups and ``state_dict`` always have them all.
    """

    _shown: list[str] | None = None

    @contextmanager
    def showing(self, labels: Iterable[int] | None) -> Iterator[None]:
        """For a while, show these tasks, or with None all."""
        before, self._shown = self._shown, None if labels is None else [*map(task_key, labels)]
        try:
            yield
        finally:
            self._shown = before

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if self._shown is None:
            return super().named_children()
        return ((key, self[key]) for key in self._shown if key in self)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if self._shown is None:
            yield from super().named_modules(memo, prefix, remove_duplicate)
            return
        yield prefix, self
        for key, task in self.named_children():
            yield from task.named_modules(memo, f"{prefix}.{key}" if prefix else key, remove_duplicate)


class TaskModule(nn.Module):
    """Holds ``tasks``, and grows the ones that a ``state_dict`` brings when it is loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks = Tasks()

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
