"""The package's exceptions and warning, and validation of common arguments."""

import contextlib
import difflib
import json
import logging
import math
import numbers
import warnings
from collections.abc import Collection, Iterator
from typing import Any


class CRWNError(ValueError):
    """An error that the user can fix. The command line prints it without a traceback."""


class NotApplicable(CRWNError):
    """The operation does not apply to this model, which has nothing for it to work on."""


class CRWNWarning(UserWarning):
    """The class of all this package's warnings, so that they can be filtered together."""


def warn(message: str, stacklevel: int = 2) -> None:
    """Issue a ``CRWNWarning``. ``stacklevel`` counts from the caller, as in ``warnings.warn``."""
    warnings.warn(message, CRWNWarning, stacklevel=stacklevel + 1)


@contextlib.contextmanager
def without_logs(level: int) -> Iterator[None]:
    """Suppress log records at this level or below."""
    before = logging.root.manager.disable
    logging.disable(max(before, level))
    try:
        yield
    finally:
        logging.disable(before)


def check_int(name: str, value: object, minimum: int = 1, *, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise CRWNError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    if int(value) > maximum:
        raise CRWNError(f"{name} must be at most {maximum}, not {value!r}")


def check_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """Require a finite number above zero (or at it, with ``zero``) and under ``below``."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        bounds = ("at least 0" if zero else "above 0") + (f" and below {below}" if below < math.inf else "")
        raise CRWNError(f"{name} must be a finite number {bounds}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise CRWNError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def suggest(word: object, choices: Collection[str]) -> str:
    """Return a sentence that suggests the closest choice, or lists all of them."""
    spelled = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), list(spelled), n=1, cutoff=0.7)
    return f"Did you mean {spelled[close[0]]!r}?" if close else f"Choose from: {', '.join(choices)}."


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Describe each value that differs between two trees of JSON values."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = {**old, **new}
        return [
            d for key in keys for d in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
        ]
    same = json.loads(json.dumps(old)) == json.loads(json.dumps(new))
    return [] if same else [f"{name} was {old!r} and is now {new!r}"]
