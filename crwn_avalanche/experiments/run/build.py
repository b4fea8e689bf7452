"""From a complete config to the model and the strategy that it names."""

import dataclasses
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded, using_threads
from crwn_avalanche.avalanche.benchmarks.foreign import ForeignBenchmark
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.avalanche.seam.plugins import without_loggers
from crwn_avalanche.avalanche.strategies.adopted import build_adopted
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategies.metrics import TaskMetrics
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.config.sections import named
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe

# isort: split
from avalanche.training.plugins import EvaluationPlugin

_HARDWARE = ("accelerator", "devices", "num_nodes", "precision", "parallel", "threads")


def build_model(config: Config, benchmark: Benchmark | ForeignBenchmark) -> ContinualModel:
    build, arguments = named("model", config.model)
    with seeded(config.seed), using_threads(config.threads):
        return build(
            input_shape=benchmark.input_shape, num_classes=benchmark.n_classes, seed=config.seed, **arguments
        )


def with_recipe(config: Config, model: ContinualModel) -> Config:
    """The recipe's defaults are the model's, so they are known only once that is built."""
    return dataclasses.replace(
        config, recipe=dataclasses.asdict(model.default_recipe.replace(**config.recipe))
    )


@without_loggers()
def build_strategy(config: Config, model: ContinualModel) -> Any:
    """With ``TaskMetrics`` as its one metric. With several devices, this starts the other processes."""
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
