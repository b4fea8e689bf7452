"""Checking a config's values against the parameters they are meant for."""

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from crwn_avalanche.errors import CRWNError, suggest

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
    list: "a list",
    dict: "lines of `key: value`",
}


class Flag(str):
    """A value from the command line: as a path, it is relative to the working folder."""


def parameters_of(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # annotations that exist only for type checkers
        signature = inspect.signature(function)
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {name: p for name, p in signature.parameters.items() if p.kind in named and name != "self"}


def checked(
    values: Mapping[str, Any],
    parameters: Mapping[str, inspect.Parameter],
    prefix: str,
    folder: Path,
    owner: str = "",
) -> dict[str, Any]:
    """``values`` in the types of ``owner``'s parameters, with paths made absolute from ``folder``."""
    result = {}
    for key, value in values.items():
        if key not in parameters:
            advice = suggest(key, parameters) if parameters else "It takes no keys."
            if ":" in str(key):
                advice = "Put a space after the colon."
            raise CRWNError(f"unknown key {prefix}{key}{owner and f' for {owner}'}. {advice}")
        members = _members(parameters[key].annotation)
        if Path in members and isinstance(value, str) and value != "null":
            base = Path.cwd() if isinstance(value, Flag) else folder
            result[key] = str((base / Path(value).expanduser()).resolve())
        else:
            result[key] = _typed(f"{prefix}{key}", value, members)
    return result


def with_defaults(
    values: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter], prefix: str
) -> dict[str, Any]:
    """Every value spelled out, so that a stored config does not depend on later defaults."""
    complete = {}
    for name, parameter in parameters.items():
        if name in values:
            complete[name] = values[name]
        elif parameter.default is parameter.empty:
            raise CRWNError(f"{prefix}{name} is missing, and has no default")
        elif isinstance(parameter.default, bool | int | float | str | None):
            complete[name] = parameter.default
    return complete


def _members(hint: Any) -> tuple:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _writable(hint: Any) -> Any:
    """The form in which a YAML file could give this type, if there is one."""
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (list, tuple, collections.abc.Sequence):
        return list[inner[0]] if inner and inner[0] in (int, float, str) else list  # type: ignore[valid-type]
    if origin in (dict, collections.abc.Mapping):
        return dict
    if origin is typing.Literal:
        return type(inner[0])
    return str if hint is Path else hint if hint in _WORDS else None


def _typed(name: str, value: Any, members: tuple) -> Any:
    kinds = [kind for kind in dict.fromkeys(map(_writable, members)) if kind is not None]
    if float in kinds and int not in kinds and type(value) is int:
        return float(value)
    if type(value) in kinds and not isinstance(value, Flag):
        return _parsed_flags(value) if isinstance(value, dict) and not name.isidentifier() else value
    if isinstance(value, str) and kinds in ([str], [str, type(None)]):
        return None if value == "null" and len(kinds) > 1 else str(value)
    kinds.sort(key=lambda kind: kind is str)  # text is the last reading to try
    try:
        if value is None and kinds:
            raise ValueError
        return _parse(value, functools.reduce(operator.or_, kinds) if set(kinds) - {type(None)} else Any)
    except (ArgumentError, TypeError, ValueError):
        wanted = " or ".join(_WORDS[typing.get_origin(kind) or kind] for kind in kinds)
        raise CRWNError(f"{name} must be {wanted}, not {value!r:.80}") from None


def _parse(value: Any, hint: Any) -> Any:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=hint)
    return parser.parse_object({"value": str(value) if isinstance(value, Flag) else value}).as_dict()["value"]


def _parsed_flags(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parsed_flags(item) for key, item in value.items()}
    return _parse(value, Any) if isinstance(value, Flag) else value
