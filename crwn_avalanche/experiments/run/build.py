"""Building the benchmark, the model and the strategy that a complete config names."""

import dataclasses
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import cache_folder
from crwn_avalanche._utils.seeding import seeded, using_threads
from crwn_avalanche.avalanche.benchmarks.foreign import ForeignBenchmark
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.avalanche.plugins import without_loggers
from crwn_avalanche.avalanche.strategies.adopted import build_adopted
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategies.metrics import TaskMetrics
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.config.names import is_plain_network, named
from crwn_avalanche.experiments.config.signatures import parameters_of
from crwn_avalanche.features.backbones.untrained import module_for
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.recipe import Recipe

# isort: split
from avalanche.training.plugins import EvaluationPlugin

_HARDWARE = ("accelerator", "devices", "num_nodes", "precision", "parallel", "threads")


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


def build_untrained_model(config: Config, benchmark: Benchmark | ForeignBenchmark) -> ContinualModel:
    build, arguments = named("model", config.model)
    with seeded(config.seed), using_threads(config.threads):
        if is_plain_network(build):
            module = module_for(build, benchmark.input_shape, benchmark.n_classes, **arguments)
            build, arguments = SharedNet, {"backbone": module}
        return build(
            input_shape=benchmark.input_shape, num_classes=benchmark.n_classes, seed=config.seed, **arguments
        )


def with_recipe(config: Config, model: ContinualModel) -> Config:
    """Return the config with its recipe written out, whose defaults are known only once the model is built."""
    recipe = model.default_recipe.replace(epochs=1, batch_size=10) if config.online else model.default_recipe
    recipe = recipe.replace(**config.recipe)
    if config.online and isinstance(
        model, ClosedFormModel
    ):  # which takes no steps, whatever a protocol allows
        recipe = recipe.replace(epochs=1)
    elif config.online and (recipe.steps or recipe.first_task_steps or recipe.first_task_epochs):
        raise CRWNError("an online run has no budget for a task: give recipe.epochs, the steps on each batch")
    return dataclasses.replace(config, recipe=dataclasses.asdict(recipe))


@without_loggers()
def build_strategy(config: Config, model: ContinualModel) -> Any:
    """Build the strategy, with ``TaskMetrics`` as its metric. With several devices this starts the other processes."""
    cls, arguments = named("strategy", config.strategy)
    recipe = Recipe(**config.recipe)
    evaluator = EvaluationPlugin(TaskMetrics(config.split), loggers=[])
    ours = {"recipe": recipe, "seed": config.seed, **{name: getattr(config, name) for name in _HARDWARE}}
    if config.scenario:
        ours["scenario"] = config.scenario
    if plugins := arguments.pop("plugins"):
        ours["plugins"] = [_build_plugin(values) for values in plugins]
    if issubclass(cls, ContinualStrategy):
        return cls(model=model, evaluator=evaluator, **ours, **arguments)
    ours["eval_mb_size"] = arguments.pop("eval_mb_size")
    return build_adopted(cls, arguments, model=model, evaluator=evaluator, **ours)


def _build_plugin(values: dict[str, Any]) -> Any:
    cls, arguments = named("plugin", values)
    try:
        return cls(**arguments)
    except (TypeError, ValueError, AssertionError, AttributeError) as error:
        raise CRWNError(f"{values['name']} refused its arguments ({type(error).__name__}: {error})") from None
