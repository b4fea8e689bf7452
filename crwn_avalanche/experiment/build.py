"""From a config to the benchmark, model and strategy that it names."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import crwn_avalanche
from crwn_avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.download import cache_folder
from crwn_avalanche.errors import CRWNError, suggest
from crwn_avalanche.experiment.arguments import checked, parameters_of, with_defaults
from crwn_avalanche.experiment.config import Config
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.recipes import Recipe
from crwn_avalanche.seeding import seeded, using_threads
from crwn_avalanche.strategies.adopted import build_adopted
from crwn_avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.strategies.metrics import TaskMetrics

# isort: split
import avalanche.training.supervised as avalanche_strategies
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate

_HARDWARE = ("accelerator", "devices", "num_nodes", "precision", "parallel", "threads")
# Arguments that come from elsewhere in the config, so that a section cannot contradict them.
_SUPPLIED = {
    "strategy": set(parameters_of(ContinualStrategy.__init__)) - {"router", "eval_mb_size"},
    "model": {"input_shape", "num_classes", "seed"},
    "data": {"dataset_root", "seed", "download"},
}


def complete(config: Config) -> Config:
    """The config with its sections checked, and every default written out."""
    strategy = _section(config, "strategy", "CRWN")
    default_model: Any = getattr(_find("strategy", strategy["name"]), "default_model", None)
    shared = default_model is None or strategy.get("joint")
    model = _section(config, "model", "MLP" if shared else default_model.__name__)
    data = _section(config, "data", "RotationMNIST")
    if model.get("backbone") and "max_size" in data and "max_size" not in config.data:
        data["max_size"] = 224  # what pretrained backbones were made for
    recipe = checked(config.recipe, parameters_of(Recipe), "recipe.", config.folder)
    return dataclasses.replace(config, strategy=strategy, model=model, data=data, recipe=recipe)


def build_benchmark(config: Config, *, download: bool = True) -> Benchmark:
    build, arguments = _named("data", config.data)
    supplied = {"dataset_root": config.data_root, "seed": config.seed}
    supplied["download"] = download and config.data_root is None
    if not download and config.data_root is None and not config.data.get("sample"):
        supplied["dataset_root"] = cache_folder()
    benchmark = build(**arguments, **{k: v for k, v in supplied.items() if k in parameters_of(build)})
    if not isinstance(benchmark, Benchmark):
        raise CRWNError(
            f"data.name must give one of this package's benchmarks, not a {type(benchmark).__name__}"
        )
    if config.split == "valid" and benchmark.data.valid is None:
        raise CRWNError(
            "split is valid, but no data is held out: set data.validation_size, to 0.1 for example"
        )
    if config.tasks and config.tasks > benchmark.n_experiences:
        more = " Set data.n_experiences for more." if "n_experiences" in arguments else ""
        raise CRWNError(f"tasks is {config.tasks}, but the data has {benchmark.n_experiences}.{more}")
    return Benchmark(benchmark.data.first(config.tasks)) if config.tasks else benchmark


def build_model(config: Config, benchmark: Benchmark) -> ContinualModel:
    build, arguments = _named("model", config.model)
    with seeded(config.seed), using_threads(config.threads):
        return build(
            input_shape=benchmark.input_shape, num_classes=benchmark.n_classes, seed=config.seed, **arguments
        )


def with_recipe(config: Config, model: ContinualModel) -> Config:
    """The recipe's defaults are the model's, so they are known only once that is built."""
    return dataclasses.replace(
        config, recipe=dataclasses.asdict(model.default_recipe.replace(**config.recipe))
    )


def build_strategy(config: Config, model: ContinualModel) -> Any:
    """With ``TaskMetrics`` as its one metric. With several devices, this starts the other processes."""
    cls, arguments = _named("strategy", config.strategy)
    recipe = Recipe(**config.recipe)
    evaluator = EvaluationPlugin(TaskMetrics(config.split), loggers=[])
    ours = {"recipe": recipe, "seed": config.seed, **{name: getattr(config, name) for name in _HARDWARE}}
    if issubclass(cls, ContinualStrategy):
        return cls(model=model, evaluator=evaluator, **ours, **arguments)
    ours["eval_mb_size"] = arguments.pop("eval_mb_size")
    return build_adopted(cls, arguments, model=model, evaluator=evaluator, **ours)


def _named(section: str, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return _find(section, values["name"]), {key: value for key, value in values.items() if key != "name"}


def _section(config: Config, section: str, default: str) -> dict[str, Any]:
    values = {"name": default, **getattr(config, section)}
    target, given = _named(section, values)
    parameters = parameters_of(target) if section == "data" else parameters_of(target.__init__)
    if section == "strategy":
        inherited = parameters_of(ContinualStrategy.__init__)
        parameters = {**parameters, "eval_mb_size": inherited["eval_mb_size"]}
        if issubclass(target, ContinualStrategy):
            parameters["router"] = inherited["router"]
    parameters = {name: p for name, p in parameters.items() if name not in _SUPPLIED[section]}
    arguments = checked(given, parameters, f"{section}.", config.folder, str(values["name"]))
    return {"name": str(values["name"]), **with_defaults(arguments, parameters, f"{section}.")}


def _is_subclass(base: type) -> Callable[[Any], bool]:
    return lambda value: inspect.isclass(value) and issubclass(value, base) and value is not base


_FITS: dict[str, Callable[[Any], bool]] = {
    "strategy": _is_subclass(SupervisedTemplate),
    "model": _is_subclass(ContinualModel),
    "data": lambda value: inspect.isfunction(value) and value.__annotations__.get("return") is Benchmark,
}


def _find(section: str, name: object) -> Any:
    """A public name of this package, one of Avalanche's strategies, or ``module.Name``."""
    module, _, attribute = str(name).rpartition(".")
    if module:
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, TypeError) as error:
            raise CRWNError(f"{section}.name is {name!r}, which cannot be imported: {error}") from None
        if not (callable(found) if section == "data" else _FITS[section](found)):
            wanted = {"strategy": "SupervisedTemplate", "model": "ContinualModel", "data": "function"}[
                section
            ]
            raise CRWNError(f"{section}.name is {name!r}, which is not a {wanted}")
        return found
    homes = (crwn_avalanche, avalanche_strategies)
    for home in homes:
        if _FITS[section](getattr(home, attribute, None)):
            return getattr(home, attribute)
    choices = [key for home in homes for key in dir(home) if _FITS[section](getattr(home, key))]
    advice = suggest(name, [key for key in choices if key != "DatasetTasks"])  # that takes Python objects
    if section == "data":
        advice += " A folder of images is given as data: {name: FolderTasks, path: ...}."
    raise CRWNError(f"{section}.name cannot be {name!r}. {advice}")
