"""Finding the parameters of a class or function. This is the only file that uses jsonargparse's private code.

jsonargparse follows ``**kwargs`` through the source to the constructors that receive them, which Avalanche's
strategies and users' methods need. Its public parser uses this too, but drops the parameters whose types it
cannot parse. pyproject.toml bounds its version, and tests/experiments/test_config.py checks the behaviour.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NotRequired

from jsonargparse._parameter_resolvers import get_signature_parameters


class Parameter(NamedTuple):
    """A type and a default. Either may be ``inspect.Parameter.empty``, and a default that is unknown is ``...``."""

    annotation: Any
    default: Any


@functools.cache  # jsonargparse reads and parses the source to find them
def parameters_of(target: Callable) -> Mapping[str, Parameter]:
    """Return the parameters by name, with those that are passed on as ``**kwargs`` or declared with ``Unpack``."""
    parameters = {}
    for found in get_signature_parameters(target):
        parameter = Parameter(found.annotation, found.default)
        if typing.get_origin(found.annotation) is NotRequired:  # a TypedDict has no defaults of its own
            parameter = Parameter(
                typing.get_args(found.annotation)[0], _inherited_default(target, found.name)
            )
        parameters[found.name] = parameter
    return types.MappingProxyType(parameters)


def _inherited_default(target: Callable, name: str) -> Any:
    parents = (inspect.signature(base.__init__).parameters for base in getattr(target, "__mro__", ()))
    defaults = (named[name].default for named in parents if name in named)
    return next((value for value in defaults if value is not inspect.Parameter.empty), ...)
