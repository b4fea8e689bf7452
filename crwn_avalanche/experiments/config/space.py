"""Reading the search space that a config gives under ``search``. Needs no torch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.experiments.config.yaml_file import parse_yaml

_SECTIONS = ("recipe", "model", "strategy")
_FORMS = "a list of choices, or a range such as {low: 0.001, high: 0.1, log: true}"


@dataclasses.dataclass(frozen=True)
class Range:
    """A range of numbers, which are whole if both ends are ints. With ``log``, each decade counts alike."""

    low: float
    high: float
    log: bool = False

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def __contains__(self, value: object) -> bool:
        return _is_number(value) and self.low <= value <= self.high  # type: ignore[operator]

    def at(self, share: float) -> float:
        """Return the value that lies this share of the way from ``low`` to ``high``."""
        if self.log:
            return self.rounded(self.low * (self.high / self.low) ** share)
        return self.rounded(self.low + share * (self.high - self.low))

    def share_of(self, value: float) -> float:
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def rounded(self, value: float) -> float:
        """Round to digits that a person would type: three, or more where the range is narrow."""
        if self.whole:
            return round(value)
        digits = 3 + max(0, int(math.log10(max(-self.low, self.high) / (self.high - self.low))))
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)


Space = dict[str, Range | list[Any]]


def dotted(search: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys, so that ``recipe: {lr: ...}`` becomes ``recipe.lr: ...``."""
    flat: dict[str, Any] = {}
    for key, given in search.items():
        name = f"{prefix}{key}"
        is_group = (
            isinstance(given, dict) and given and all(isinstance(v, dict | list) for v in given.values())
        )
        for inner, value in (dotted(given, f"{name}.") if is_group else {name: given}).items():
            if inner in flat:
                raise CRWNError(f"search.{inner} is given twice")
            flat[inner] = value
    return flat


def read_space(search: Mapping[str, Any]) -> Space:
    """Parse a space and check its form. Whether a method takes these keys is known only once it is built."""
    return {key: _dimension(key, given) for key, given in dotted(search).items()}


def plain_space(space: Space) -> dict[str, Any]:
    """Return a space as the JSON values that ``read_space`` takes."""
    return {key: dataclasses.asdict(d) if isinstance(d, Range) else d for key, d in space.items()}


def _dimension(key: str, given: Any) -> Range | list[Any]:
    where, (section, _, rest) = f"search.{key}", key.partition(".")
    if section == "data":
        raise CRWNError(f"{where} would change the data that trials are scored on: use crwn compare --sweep")
    if section not in _SECTIONS or not rest:
        raise CRWNError(
            f"{where} must be a key of recipe, model or strategy, such as recipe.lr, followed by {_FORMS}"
        )
    if rest == "name":
        raise CRWNError(f"{where} would change the method: give each method a config, and use crwn compare")
    if isinstance(given, list) and given:
        if any(isinstance(choice, float) and not math.isfinite(choice) for choice in given):
            raise CRWNError(f"{where} must have finite numbers, not {given!r:.80}")
        return [choice for place, choice in enumerate(given) if choice not in given[:place]]
    if not isinstance(given, dict):
        raise CRWNError(f"{where} must be {_FORMS}, not {given!r:.80}")
    for name in given:
        if name not in ("low", "high", "log"):
            advice = (
                "Put a space after the colon." if ":" in str(name) else suggest(name, ("low", "high", "log"))
            )
            raise CRWNError(f"unknown key {where}.{name}. {advice}")
    # Quoted values count as they do everywhere else in a config.
    given = {name: parse_yaml(v, where) if isinstance(v, str) else v for name, v in given.items()}
    for name in ("low", "high"):
        if not _is_number(given.get(name)):
            raise CRWNError(f"{where}.{name} must be a finite number, not {given.get(name)!r:.80}")
    found = Range(**given)
    if not isinstance(found.log, bool):
        raise CRWNError(f"{where}.log must be true or false, not {found.log!r:.80}")
    if found.low >= found.high:
        raise CRWNError(f"{where} must have low below high, but has {found.low} and {found.high}")
    if found.log and found.low <= 0:
        raise CRWNError(f"{where}.low must be above 0 where log is true, not {found.low}")
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
