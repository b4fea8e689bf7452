"""Checking a config's values against the parameters they are meant for."""

import collections.abc
import functools
import operator
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.experiments.config.signatures import Parameter
from crwn_avalanche.experiments.config.yaml_file import parse_yaml

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
    list: "a list",
    dict: "lines of `key: value`",
}
_PATH_OR_NAME = ("backbone", "network", "source")


class Flag(str):
    """A value from the command line: as a path, it is relative to the working folder."""


class Location(str):
    """A path made absolute. If it was given as a relative one, it is stored so and moves with its project."""

    movable = False


def checked(
    values: Mapping[str, Any], parameters: Mapping[str, Parameter], prefix: str, folder: Path, owner: str = ""
) -> dict[str, Any]:
    """Return ``values`` in the types of ``owner``'s parameters, with paths made absolute from ``folder``."""
    result = {}
    for key, value in values.items():
        if key not in parameters:
            advice = suggest(key, parameters) if parameters else "It takes no keys."
            if ":" in str(key):
                advice = "Put a space after the colon."
            raise CRWNError(f"unknown key {prefix}{key}{owner and f' for {owner}'}. {advice}")
        hint = parameters[key].annotation
        members = (
            typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
        )
        if Path in members and type(value) in (str, Flag) and value != "null":
            result[key] = _located(key, value, Path.cwd() if isinstance(value, Flag) else folder)
        else:
            result[key] = _typed(f"{prefix}{key}", value, members)
        if (
            type(result[key]) is int and abs(result[key]) >= 2**63 and key != "seed"
        ):  # torch's seeds are unsigned
            raise CRWNError(f"{prefix}{key} must be at most {2**63 - 1} in size, not {value}")
    return result


def _located(key: str, text: str, base: Path) -> str:
    path = Location(os.path.normpath(base.resolve() / user_path(text)))
    path.movable = not user_path(text).is_absolute()
    is_name = key in _PATH_OR_NAME and path.movable and not (text.startswith(".") or Path(path).exists())
    return str(text) if is_name else path


def _writable(hint: Any) -> Any:
    """Return the form in which a YAML file could give this type, if there is one."""
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (list, tuple, collections.abc.Sequence):
        return list[inner[0]] if inner and inner[0] in (int, float, str) else list  # type: ignore[valid-type]
    if origin in (dict, collections.abc.Mapping):
        return dict
    if origin is typing.Literal:
        return type(inner[0])
    return str if hint is Path else hint if hint in _WORDS else None


def _typed(name: str, value: Any, members: collections.abc.Sequence) -> Any:
    kinds = [kind for kind in dict.fromkeys(map(_writable, members)) if kind is not None]
    if type(value) in kinds or isinstance(value, Location):
        return value
    if set(kinds) <= {type(None)}:
        return parse_yaml(str(value), name) if isinstance(value, Flag) else value
    if isinstance(value, str) and kinds in ([str], [str, type(None)]):
        return None if value == "null" and len(kinds) > 1 else str(value)
    kinds.sort(key=lambda kind: kind is str)  # text is the last reading to try
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=functools.reduce(operator.or_, kinds))
    try:
        if value is None:  # which jsonargparse allows for every type
            raise ValueError
        return parser.parse_object({"value": str(value) if isinstance(value, Flag) else value}).value
    except (ArgumentError, TypeError, ValueError):
        wanted = " or ".join(_WORDS[typing.get_origin(kind) or kind] for kind in kinds)
        raise CRWNError(f"{name} must be {wanted}, not {value!r:.80}") from None
