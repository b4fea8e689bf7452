"""What the sections of a config name, and the arguments that they give it."""

import dataclasses
import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche._utils.registry import registered, with_former_values
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.benchmarks.foreign import ForeignBenchmark
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.data.download import cache_folder
from crwn_avalanche.data.options import BACKBONE_SIDE
from crwn_avalanche.experiments.config.arguments import checked, parameters_of
from crwn_avalanche.experiments.config.config import SECTIONS, Config
from crwn_avalanche.experiments.config.own_code import code_digest
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe

# isort: split
import avalanche.training.plugins
import avalanche.training.supervised
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate

_BASES = {"strategy": SupervisedTemplate, "model": ContinualModel, "plugin": BasePlugin}
_AVALANCHES = {"strategy": avalanche.training.supervised, "plugin": avalanche.training.plugins}
# Arguments that come from elsewhere in the config, so that a section cannot contradict them.
_SUPPLIED = {
    "strategy": set(parameters_of(ContinualStrategy)) - {"router", "eval_mb_size", "plugins"},
    "model": {"input_shape", "num_classes", "seed"},
    "data": {"dataset_root", "seed", "download", "scenario"},
    "plugin": set(),
}
_PLAIN = bool | int | float | str | None


def choices(section: str) -> dict[str, Any]:
    """The registry's names, and Avalanche's strategies or plugins."""
    theirs = vars(_AVALANCHES[section]) if section in _AVALANCHES else {}
    ours = {} if section == "plugin" else registered("benchmark" if section == "data" else section)
    return {name: value for name, value in theirs.items() if _fits(section, value)} | ours


def complete(config: Config, stored: Config | None = None) -> Config:
    """The config with its sections checked and every default written out, so that no later default matters.

    Args:
        stored: The config of the run to continue. What that lacks has, by default, its former value.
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
    if model.get("backbone") and "max_size" in data and "max_size" not in config.data:
        data["max_size"] = BACKBONE_SIDE
    recipe = checked(config.recipe, parameters_of(Recipe), "recipe.", config.folder)
    if stored:
        recipe = former_values(Recipe, stored.recipe) | recipe
    return dataclasses.replace(config, strategy=strategy, model=model, data=data, recipe=recipe)


def complete_section(config: Config, section: str, default: str, stored: Config | None) -> dict[str, Any]:
    given = {"name": default, **getattr(config, section)}
    return _completed(section, section, given, config, getattr(stored, section, {}))


def _plugin(entry: Any, number: int, config: Config) -> dict[str, Any]:
    given, where = {"name": entry} if isinstance(entry, str) else entry, f"strategy.plugins[{number}]"
    if not isinstance(given, dict) or "name" not in given:
        raise CRWNError(f"{where} must have a name, as in {{name: ReplayPlugin, mem_size: 200}}")
    return _completed("plugin", where, given, config, {})


def _completed(
    section: str, where: str, given: dict[str, Any], config: Config, stored: dict[str, Any]
) -> dict[str, Any]:
    name = str(given["name"])
    target = _find(section, name, config.folder, where)
    parameters, supplied = dict(parameters_of(target)), _SUPPLIED[section]
    if section == "strategy":
        inherited = ["eval_mb_size", "plugins", *["router"] * issubclass(target, ContinualStrategy)]
        parameters |= {key: parameters_of(ContinualStrategy)[key] for key in inherited}
    if section == "data" and "." in name:  # another library's seed or root may mean something else than ours
        supplied = supplied - given.keys()
    parameters = {key: p for key, p in parameters.items() if key not in supplied}
    dropped = [key for key in given if key not in parameters and f"{where}.{key}" in config.leftovers]
    given = {key: value for key, value in given.items() if key not in ("name", *dropped)}
    values = {key: p.default for key, p in parameters.items() if isinstance(p.default, _PLAIN)}
    if stored.get("name") == name:
        values |= {key: value for key, value in former_values(target, stored).items() if key in values}
    given = checked(given, parameters, f"{where}.", config.folder, name)
    values |= given | (target.dependent_defaults(given) if section == "model" else {})
    for key, parameter in parameters.items():
        if key not in values and parameter.default is inspect.Parameter.empty:
            raise CRWNError(f"{where}.{key} is missing, and has no default")
    return {"name": name, **values}


def former_values(target: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """For each argument that a stored section lacks, the value that gives the behaviour it had then."""
    former = with_former_values(target, {}, parameters_of(target))
    return {key: value for key, value in former.items() if key not in stored and isinstance(value, _PLAIN)}


def former_keys(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """``former_values`` by dotted key, for all sections of a complete config and a ``stored`` flat one."""
    found: dict[str, Any] = {}
    for section in SECTIONS:
        target = Recipe if section == "recipe" else named(section, getattr(config, section))[0]
        found |= {f"{section}.{key}": value for key, value in former_values(target, {}).items()}
    return {key: value for key, value in found.items() if key not in stored}


def named(section: str, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class or function of a complete section, and its arguments."""
    arguments = dict(values)
    return _find(section, arguments.pop("name"), Path.cwd(), section), arguments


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


def build_benchmark(config: Config, *, download: bool = True) -> Benchmark | ForeignBenchmark:
    name, (build, arguments) = config.data["name"], named("data", config.data)
    parameters = parameters_of(build)
    supplied = {"dataset_root": config.data_root, "seed": config.seed}
    supplied["download"] = download and config.data_root is None
    if not download and config.data_root is None and not config.data.get("sample"):
        supplied["dataset_root"] = cache_folder()
    is_avalanches = name.startswith("avalanche.")
    if config.scenario and not is_avalanches:  # CORe50's scenarios, for one, are other ones
        supplied["scenario"] = config.scenario
    refusals = (TypeError, ValueError, AssertionError, RuntimeError, OSError) if is_avalanches else ()
    try:
        with seeded(config.seed):
            benchmark = build(**{k: v for k, v in supplied.items() if k in parameters} | arguments)
    except refusals as error:
        raise CRWNError(f"{name} failed ({type(error).__name__}: {error})") from None
    if not isinstance(benchmark, Benchmark):
        benchmark = ForeignBenchmark(benchmark, name, config.tasks)
    elif config.tasks:
        benchmark = Benchmark(benchmark.data.first(config.tasks))
    if config.split == "valid" and benchmark.data.valid is None:
        advice = (
            "set data.validation_size, to 0.1 for example"
            if "validation_size" in parameters
            else f"{name} gives no valid_stream. Name a function that adds one, or one of our benchmarks"
        )
        raise CRWNError(f"split is valid, but no data is held out: {advice}")
    if config.tasks and config.tasks > benchmark.n_experiences:
        more = " Set data.n_experiences for more." if "n_experiences" in arguments else ""
        raise CRWNError(f"tasks is {config.tasks}, but the data has {benchmark.n_experiences}.{more}")
    for split in ("train", config.split):
        for task, examples in zip(benchmark.task_names, getattr(benchmark.data, split), strict=True):
            if not len(examples):
                raise CRWNError(
                    f"the task {task!r} has no examples: the {split} data has none of its classes"
                )
    return benchmark


def _fits(section: str, value: Any) -> bool:
    base = _BASES.get(section)
    return (
        inspect.isclass(value) and issubclass(value, base) and value is not base if base else callable(value)
    )


def _find(section: str, name: str, folder: Path, where: str) -> Any:
    """One of the ``choices``, or ``module.Name``, whose module may lie in ``folder`` or the working folder."""
    module, _, attribute = name.rpartition(".")
    if not module:
        if name in choices(section):
            return choices(section)[name]
        advice = " A folder of images is given as data: {name: FolderTasks, path: ...}." * (section == "data")
        raise CRWNError(f"{where}.name cannot be {name!r}. {suggest(name, choices(section))}{advice}")
    try:
        top = module.split(".")[0]
        for place in (str(folder), str(Path.cwd())):
            is_known = top in sys.modules or importlib.util.find_spec(top)
            if not is_known and importlib.machinery.PathFinder.find_spec(top, [place]):
                sys.path.append(place)
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise CRWNError(f"{where}.name is {name!r}, which cannot be imported: {error}") from None
    if not _fits(section, found):
        wanted = _BASES[section].__name__ if section in _BASES else "function"
        raise CRWNError(f"{where}.name is {name!r}, which is not a {wanted}")
    code_digest(module, found)  # which is cached, and must be of the code that was just imported
    return found
