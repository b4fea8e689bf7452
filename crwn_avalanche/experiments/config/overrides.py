"""Applying flags to the values that a config file gave. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.experiments.config.arguments import Flag
from crwn_avalanche.experiments.config.space import dotted
from crwn_avalanche.experiments.config.yaml_file import parse_yaml

SECTIONS = ("strategy", "model", "data", "recipe")
SCENARIOS = ("task", "domain", "class")
# Two ways to say one thing: a flag for either replaces what the file says.
_RIVALS = (
    ("recipe.steps", "recipe.epochs"),
    ("recipe.first_task_steps", "recipe.first_task_epochs"),
    ("data.class_order", "data.order_seed"),
    ("data.n_experiences", "data.increment"),
)


def rivals_of(key: str) -> tuple[str, ...]:
    """Return the dotted keys that set the same thing as this one, itself included, if there are others."""
    return next((pair for pair in _RIVALS if key in pair), ())


def leftover_keys(values: dict[str, Any], overrides: Mapping[str, str]) -> tuple[str, ...]:
    """Return the dotted keys that the file meant for a class which a flag has replaced."""
    found, renamed = [], {}
    for section in ("strategy", "model", "data"):
        given = values[section] if isinstance(values[section], dict) else {}
        name = overrides.get(section, overrides.get(f"{section}.name", given.get("name")))
        renamed[section] = name != given.get("name")
        # A model that is not named is the strategy's own.
        if renamed[section] or (section == "model" and name is None and renamed["strategy"]):
            found += [f"{section}.{key}" for key in given]
    return tuple(key for key in found if not any(f"{flag}.".startswith(f"{key}.") for flag in overrides))


def lift_scenario(values: dict[str, Any]) -> None:
    """Move ``data.scenario`` to ``scenario``, unless an imported function has a meaning of its own for it."""
    data = values["data"]
    if not isinstance(data, dict) or data.get("scenario") is None:
        return
    if data["scenario"] in SCENARIOS or "." not in str(data.get("name")):
        spellings = [value for value in (data.pop("scenario"), values.get("scenario")) if value is not None]
        values["scenario"], *other = [value for value in spellings if isinstance(value, Flag)] or spellings
        if other and other[0] != values["scenario"]:
            raise CRWNError(
                f"scenario is {other[0]}, but data.scenario is {values['scenario']}: give only one"
            )


def override(values: dict[str, Any], key: str, text: Flag) -> None:
    """Set a dotted key in ``values`` to the text of a flag."""
    if key.startswith("search."):
        given = dotted(values["search"]) if isinstance(values["search"], dict) else {}
        values["search"] = given | {key.removeprefix("search."): parse_yaml(str(text), key)}
        return
    if key == "search":
        values["search"] = parse_yaml(str(text), key) or {}
        return
    *parents, last = f"{key}.name".split(".") if key in SECTIONS and key != "recipe" else key.split(".")
    if parents and parents[0] not in SECTIONS:
        raise CRWNError(f"unknown key {key}. {suggest(parents[0], SECTIONS)}")
    if parents or key == "scenario":  # the published figure belongs to the experiment as it was
        values.update(published=None, published_deviation=None)
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    for rival in rivals_of(key):
        if not isinstance(values.get(other := rival.split(".")[1]), Flag):
            values.pop(other, None)
    values[last] = parse_yaml(str(text), key) if len(parents) > 1 else text  # no parameter tells its type
