"""Checking the sections of a config against what they name, and writing out their defaults."""

import dataclasses
import inspect
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import defaults_of
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.experiments.config.arguments import checked
from crwn_avalanche.experiments.config.config import SECTIONS, Config
from crwn_avalanche.experiments.config.names import find, is_plain_network, named
from crwn_avalanche.experiments.config.own_code import code_digest
from crwn_avalanche.experiments.config.signatures import parameters_of
from crwn_avalanche.features.backbones import input_side
from crwn_avalanche.features.backbones.untrained import FROM_DATA, is_untrained
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.storage.migrations import FORMAT_VERSION

# Keys of the section `strategy` that need not be in the signature of its class.
_OF_ANY_STRATEGY, _OF_OUR_STRATEGIES = ("eval_mb_size", "plugins"), ("router", "extend_tasks")
# Arguments that come from elsewhere in the config, so that a section cannot contradict them.
_SUPPLIED = {
    "strategy": set(parameters_of(ContinualStrategy)) - {*_OF_ANY_STRATEGY, *_OF_OUR_STRATEGIES},
    "model": {"input_shape", "num_classes", "seed"},
    "data": {"dataset_root", "seed", "download", "scenario"},
    "plugin": set(),
}
_PLAIN = bool | int | float | str | None


def complete(config: Config, stored: Config | None = None) -> Config:
    """Return the config with its sections checked and every default written out, so that no later default matters.

    Args:
        stored: The config of the run to continue. It keeps the defaults that it began with.
    """
    strategy = complete_section(config, "strategy", "CRWN", stored)
    if strategy["plugins"]:
        strategy["plugins"] = [
            _plugin(entry, number, config) for number, entry in enumerate(strategy["plugins"])
        ]
    default_model: Any = getattr(named("strategy", strategy)[0], "default_model", None)
    shared = default_model is None or strategy.get("joint")
    model = complete_section(config, "model", "MLP" if shared else default_model.__name__, stored)
    data = complete_section(config, "data", "RotationMNIST", stored)
    if "min_size" in data:
        data |= _image_sizes(model, data, config.data, stored)
    recipe = checked(config.recipe, parameters_of(Recipe), "recipe.", config.folder)
    sections: dict[str, Any] = {"strategy": strategy, "model": model, "data": data, "recipe": recipe}
    kept = stored.kept_defaults if stored else {}
    return dataclasses.replace(config, **sections, format_version=FORMAT_VERSION, kept_defaults=kept)


def _image_sizes(
    model: dict[str, Any], data: dict[str, Any], given: dict[str, Any], stored: Config | None
) -> dict[str, Any]:
    """Return the defaults that keep photographs as large as the model's pretrained network wants them."""
    if stored and "max_size" in stored.data:
        return {key: stored.data.get(key) for key in ("min_size", "max_size") if key not in given}
    if data["size"] is not None or data["min_size"] is not None:
        return {}
    if model.get("backbone") and not is_untrained(model["backbone"]):
        return {
            "min_size": input_side(model["backbone"], model.get("backbone_size"), model.get("backbone_crop"))
        }
    if model.get("network"):
        return {"min_size": input_side(model["network"], model.get("network_size"), crop=False)}
    return {}


def complete_section(config: Config, section: str, default: str, stored: Config | None) -> dict[str, Any]:
    given = {"name": default, **getattr(config, section)}
    return _completed(section, section, given, config, stored)


def _plugin(entry: Any, number: int, config: Config) -> dict[str, Any]:
    given, where = {"name": entry} if isinstance(entry, str) else entry, f"strategy.plugins[{number}]"
    if not isinstance(given, dict) or "name" not in given:
        raise CRWNError(f"{where} must have a name, as in {{name: ReplayPlugin, mem_size: 200}}")
    return _completed("plugin", where, given, config, None)


def _completed(
    section: str, where: str, given: dict[str, Any], config: Config, stored: Config | None
) -> dict[str, Any]:
    name = str(given["name"])
    target = find(section, name, config.folder, where)
    parameters, supplied = dict(parameters_of(target)), _SUPPLIED[section]
    if section == "strategy":
        inherited = _OF_ANY_STRATEGY + (_OF_OUR_STRATEGIES if issubclass(target, ContinualStrategy) else ())
        parameters |= {key: parameters_of(ContinualStrategy)[key] for key in inherited}
    is_plain = section == "model" and is_plain_network(target)
    supplied = set(FROM_DATA) if is_plain else supplied
    if section == "data" and "." in name:  # another library's seed or root may mean something else than ours
        supplied = supplied - given.keys()
    parameters = {key: p for key, p in parameters.items() if key not in supplied}
    dropped = [key for key in given if key not in parameters and f"{where}.{key}" in config.leftovers]
    given = {key: value for key, value in given.items() if key not in ("name", *dropped)}
    values = {key: p.default for key, p in parameters.items() if isinstance(p.default, _PLAIN)}
    given = checked(given, parameters, f"{where}.", config.folder, name)
    dependent = target.dependent_defaults(given) if section == "model" and not is_plain else {}
    if stored and (before := getattr(stored, section)).get("name") == name:
        # A run goes on with the defaults that it began with.
        values = {key: stored.kept_defaults.get(f"{section}.{key}", value) for key, value in values.items()}
        dependent = {key: before.get(key, values.get(key)) for key in dependent}
    values |= given | dependent
    for key, parameter in parameters.items():
        if key not in values and parameter.default is inspect.Parameter.empty:
            raise CRWNError(f"{where}.{key} is missing, and has no default")
    return {"name": name, **values}


def default_keys(config: Config) -> dict[str, Any]:
    """Return the defaults of a complete config's sections by dotted key. A stored config may lack newer keys."""
    found: dict[str, Any] = {}
    for section in SECTIONS:
        target = Recipe if section == "recipe" else named(section, getattr(config, section))[0]
        defaults = defaults_of(target).items()
        found |= {f"{section}.{key}": value for key, value in defaults if isinstance(value, _PLAIN)}
    return found


def own_code(config: Config) -> dict[str, str]:
    """Return a digest of the code behind each of the user's own classes and functions in a complete config."""
    parts = [(section, getattr(config, section)) for section in ("strategy", "model", "data")]
    parts += [("plugin", plugin) for plugin in config.strategy["plugins"] or ()]
    digests = {
        values["name"]: code_digest(module, named(section, values)[0])
        for section, values in parts
        if (module := values["name"].rpartition(".")[0])
    }
    return {name: digest for name, digest in digests.items() if digest}
