"""Search spaces: the config's own, checked against the method, or else the method's default."""

from collections.abc import Collection, Iterator
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.config import Config, value_of, with_values
from crwn_avalanche.experiments.config.sections import complete, named
from crwn_avalanche.experiments.config.space import Range, Space, read_space
from crwn_avalanche.models.closed_form.aper import APER
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.recipe import Recipe

_RATE_FACTOR = 300
# By class and argument: a range, or the factor by which the config's value may be too high or too low. Sizes,
# buffers and budgets are left alone: more is always better there, and a comparison must hold them equal.
_SETTINGS: dict[str, dict[str, Range | int]] = {
    "EWC": {"ewc_lambda": 1000},
    "RWalk": {"ewc_lambda": 1000},
    "SynapticIntelligence": {"si_lambda": 100},
    "MAS": {"lambda_reg": 100},
    "LwF": {"alpha": 10, "temperature": 3},
    "DER": {"alpha": 10, "beta": 10},
    "GSH": {"readout_penalty": 100, "hash_penalty": 100},
    "TGSH": {"hash_penalty": 100},
    "CentroidNet": {"ridge": 30},
    "ClosedFormNet": {"ridge": 1000, "balance": Range(0.0, 1.0)},
    "RanPAC": {"ridge": Range(0.1, 1e8, log=True)},
    "SLDA": {"shrinkage": Range(1e-4, 0.99, log=True)},
    "FeCAM": {"shrinkage": 100},
}


def space_of(config: Config, completed: Config, held: Collection[str]) -> Space:
    """Return the space to search, without the keys that are ``held`` at the config's values.

    Args:
        completed: ``config`` with its defaults written out.
    """
    if not config.search:
        return {key: values for key, values in _default_space(completed) if key not in held}
    space = {key: values for key, values in read_space(config.search).items() if key not in held}
    return {key: _fitted(config, key, values, value_of(completed, key)) for key, values in space.items()}


def _default_space(config: Config) -> Iterator[tuple[str, Range]]:
    bases = getattr(named("model", config.model)[0], "__mro__", ())
    if ClosedFormModel not in bases or APER in bases or config.model.get("adapt"):
        rates = {"lr": Recipe.lr, "head_lr": None, "first_task_lr": None} | config.recipe
        for name in ("lr", "head_lr", "first_task_lr"):
            if rate := rates[name]:
                yield f"recipe.{name}", _around(rate, _RATE_FACTOR)
    parts = [("strategy", "strategy", config.strategy), ("model", "model", config.model)]
    parts += [("plugin", f"strategy.plugins.{i}", p) for i, p in enumerate(config.strategy["plugins"] or ())]
    for section, where, values in parts:
        cls, arguments = named(section, values)
        names = (base.__name__.removesuffix("Plugin") for base in getattr(cls, "__mro__", ()))
        for name, span in next((_SETTINGS[name] for name in names if name in _SETTINGS), {}).items():
            own = arguments.get(name)
            if isinstance(span, Range) and name in arguments:
                yield f"{where}.{name}", span
            elif isinstance(span, int) and isinstance(own, int | float) and own > 0:
                yield f"{where}.{name}", _around(own, span)


def _around(value: float, factor: int) -> Range:
    return Range(float(f"{value / factor:.3g}"), float(f"{value * factor:.3g}"), log=True)


def _fitted(config: Config, key: str, values: Range | list[Any], own: Any) -> Range | list[Any]:
    """Check a key's values against the method. Whole bounds mean whole numbers only if the key takes no others."""

    def taken(value: Any) -> Any:
        try:
            completed = complete(with_values(config, {key: value}))
            if key.startswith("recipe."):
                Recipe().replace(**{key.removeprefix("recipe."): value_of(completed, key)})
        except CRWNError as error:
            raise CRWNError(f"search.{key}: {error}") from None
        return value_of(completed, key)

    if not isinstance(values, Range):
        for choice in values:
            taken(choice)
        return values
    ends = taken(values.low), taken(values.high)
    if not isinstance(own, float) and all(type(end) is int for end in ends):
        return Range(*ends, values.log)
    return Range(float(values.low), float(values.high), values.log)
