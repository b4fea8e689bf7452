"""The state of plugins and metrics as JSON and tensors, without pickling.

Restoring fills the objects that the user has built again. Functions and loggers are part of how those are
built, so they stay as they are. Whatever else cannot be written down is listed in ``lost``.
"""

import collections
import enum
import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche.storage.checkpoint import Checkpoint

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_CONSTANTS = {
    "torch.zeros": torch.zeros,
    "torch.ones": torch.ones,
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
}
_ABSENT = object()


class Unsaveable(Exception):
    """Raised by a converter, with the reason."""


class Codec:
    """Writes or reads one tree of objects.

    Args:
        outside: Objects that are saved elsewhere and only referred to, by name.
        modules: The modules and packages whose classes may be saved attribute by attribute.
        rebuilt: Types that hold no state worth saving.
        converters: By name, a type with functions to plain values and back.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        outside: Mapping[str, object],
        modules: Collection[str],
        rebuilt: tuple[type, ...],
        converters: Mapping[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]],
    ) -> None:
        self.checkpoint, self.converters = checkpoint, converters
        self.modules = tuple(f"{module}." for module in modules)
        self.rebuilt = (*rebuilt, type, enum.Enum, PurePath, functools.partial)
        self.objects = dict(outside)
        self.paths = {id(value): path for path, value in outside.items()}
        self.lost: list[str] = []

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$": "float", "value": repr(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self.paths:
            return {"$": "same", "value": self.paths[id(value)]}
        if type(value) is list:
            return [self.encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
        try:
            kind, content = self._tagged(value, path)
        except Unsaveable as reason:
            self.lost.append(f"{path} ({reason})")
            kind, content = "kept", None
        return {"$": kind, "value": content}

    def _tagged(self, value: Any, path: str) -> tuple[str, Any]:
        for name, (cls, to_plain, _) in self.converters.items():
            if isinstance(value, cls):
                return name, self.encode(to_plain(value), path)
        if isinstance(value, Tensor):
            if value.numel() <= 16:  # a history of scalars would otherwise be a file each
                return "numbers", self.encode([value.tolist(), value.dtype, value.is_cpu], path)
            return "tensor", [self.checkpoint.put(path, {"value": value}), value.is_cpu]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return "array", self.encode(torch.from_numpy(value.copy()), path)
        if isinstance(value, torch.Generator):
            return "generator", self.encode(value.get_state(), path)
        if isinstance(value, torch.device):
            return "device", value.type == "cpu"
        if isinstance(value, collections.deque):
            return "deque", self.encode([list(value), value.maxlen], path)
        if type(value) in (tuple, torch.Size) or isinstance(value, set | frozenset):
            kind = next(name for name, cls in _SEQUENCES.items() if isinstance(value, cls))
            return kind, self.encode(list(value), path)
        if isinstance(value, dict):
            keys = [json.dumps(self.encode(key, path)) for key in value]
            items = [self.encode(item, f"{path}[{key!r}]") for key, item in value.items()]
            return "dict", dict(zip(keys, items, strict=True))
        if constant := next((name for name, known in _CONSTANTS.items() if known is value), None):
            return "constant", constant
        if isinstance(value, self.rebuilt) or inspect.isroutine(value):
            return "kept", None
        return self._tagged_object(value, path)

    def _tagged_object(self, value: Any, path: str) -> tuple[str, Any]:
        cls = type(value)
        has_methods = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
        if not has_methods and not (self._allowed(cls.__module__) and hasattr(value, "__dict__")):
            raise Unsaveable(f"a {cls.__name__}")
        self.paths[id(value)], self.objects[path] = path, value
        if has_methods:
            return "state_dict", self.encode(value.state_dict(), path)
        fields = {name: self.encode(field, f"{path}.{name}") for name, field in vars(value).items()}
        return "object", {"module": cls.__module__, "class": cls.__qualname__, "fields": fields}

    def decode(self, stored: Any, current: Any, path: str, device: torch.device) -> Any:
        """Return the stored value, reusing ``current`` where that is the object to fill."""
        decode = functools.partial(self.decode, device=device)
        if isinstance(stored, list):
            old = list(current) if isinstance(current, list | tuple) else []
            old += [_ABSENT] * (len(stored) - len(old))
            items = [decode(item, old[i], f"{path}[{i}]") for i, item in enumerate(stored)]
            if not isinstance(current, list):
                return items
            current[:] = items  # others may hold this very list
            return current
        if not isinstance(stored, dict):
            return stored
        kind, content = stored["$"], stored["value"]
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](decode(content, current if isinstance(current, tuple) else None, path))
        if kind == "dict":
            target = current if isinstance(current, dict) else {}
            keys = [decode(json.loads(key), None, path) for key in content]
            values = [
                decode(item, target.get(key, _ABSENT), f"{path}[{key!r}]")
                for key, item in zip(keys, content.values(), strict=True)
            ]
            target.clear()
            target.update(dict(zip(keys, values, strict=True)))
            return target
        if kind in ("kept", "state_dict", "object"):
            return self._decode_object(kind, content, current, path, device)
        plain = decode(content, None, path)
        if kind in self.converters:
            return self.converters[kind][2](plain)
        builders: dict[str, Callable[[], Any]] = {
            "float": lambda: float(plain),
            "same": lambda: self.objects[plain],
            "numbers": lambda: torch.tensor(plain[0], dtype=plain[1], device="cpu" if plain[2] else device),
            "tensor": lambda: self.checkpoint.get(plain[0])["value"].to("cpu" if plain[1] else device),
            "array": lambda: plain.numpy(),
            "generator": lambda: torch.Generator().set_state(plain),
            "device": lambda: torch.device("cpu") if plain else device,
            "deque": lambda: collections.deque(*plain),
            "constant": lambda: _CONSTANTS[plain],
        }
        return builders[kind]()

    def _decode_object(self, kind: str, content: Any, current: Any, path: str, device: torch.device) -> Any:
        if kind == "object" and type(current).__qualname__ != content["class"]:
            module = sys.modules.get(content["module"]) if self._allowed(content["module"]) else None
            cls = getattr(module, content["class"], None)
            current = (
                object.__new__(cls) if inspect.isclass(cls) and self._allowed(cls.__module__) else _ABSENT
            )
        if current is _ABSENT or (kind == "state_dict" and not hasattr(current, "load_state_dict")):
            self.lost.append(f"{path} (there is no such object to fill)")
            current = self.objects[path] = None
            return None
        self.objects[path] = current
        if kind == "state_dict":
            current.load_state_dict(self.decode(content, None, path, device))
        elif kind == "object":
            for name, field in content["fields"].items():
                vars(current)[name] = self.decode(
                    field, vars(current).get(name, _ABSENT), f"{path}.{name}", device
                )
        return current

    def _allowed(self, module: str) -> bool:
        return f"{module}.".startswith(self.modules)
