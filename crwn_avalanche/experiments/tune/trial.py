"""Planning a search and running its trials. Nothing here evaluates on test data, or writes a file."""

import dataclasses
import time
from collections.abc import Collection
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.arguments import Location
from crwn_avalanche.experiments.config.config import SECTIONS, Config, value_of
from crwn_avalanche.experiments.config.names import named
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.config.signatures import parameters_of
from crwn_avalanche.experiments.config.space import Space
from crwn_avalanche.experiments.run import build
from crwn_avalanche.experiments.run.experiment import Experiment
from crwn_avalanche.experiments.tune.spaces import space_of

_VALIDATION_SIZE = 0.1


@dataclasses.dataclass
class Plan:
    """What is known of a search once its data and its model are built.

    Attributes:
        own: The config's own value for each key of the space.
        experiment: As ``Search`` stores it.
        code: As ``Search`` stores it.
        data: What the trials are scored on, in words.
    """

    space: Space
    own: dict[str, Any]
    experiment: dict[str, Any]
    code: dict[str, str]
    data: str


def for_trials(config: Config, tasks: int | None) -> Config:
    """Return the config on validation data and on one device, with at most so many ``tasks``."""
    data, given = complete(config).data, config.data
    if "validation_size" in parameters_of(named("data", data)[0]) and not data.get("validation_size"):
        given = {**given, "validation_size": _VALIDATION_SIZE}  # data that has such a split keeps its own
    return dataclasses.replace(
        config,
        data=given,
        split="valid",
        tasks=min(filter(None, (tasks, config.tasks)), default=None),
        devices=config.devices[:1] if isinstance(config.devices, list) else 1,
        num_nodes=1,
    )


def plan(config: Config, held: Collection[str]) -> Plan:
    """Build the config's data and model, and describe its search, without the keys that are ``held``."""
    run = Experiment(config)
    space, data = space_of(config, run.config, held), run.benchmark.data
    experiment = {
        key: _without_paths(value)
        for key, value in run.config.flat().items()
        if key.split(".")[0] in (*SECTIONS, "seed", "scenario", "precision")
    }
    experiment |= {"tasks": run.tasks, "the data's fingerprint": data.fingerprints[run.tasks - 1]}
    examples = sum(map(len, data.valid or ()))
    return Plan(
        space,
        {key: value_of(run.config, key) for key in space},
        experiment,
        run.code,
        f"{examples:,} validation examples of {data.name}",
    )


def _without_paths(value: Any) -> Any:
    """Hide a path, since a project may move and its data is known by its fingerprint."""
    return "a path" if isinstance(value, Location) else value


def run_trial(config: Config, bars: dict[int, float], measure: str, code: dict[str, str]) -> dict[str, Any]:
    """Learn the stream until the accuracy falls below its bar, and return the fields of ``Trial`` that result.

    ``measure`` and ``code`` are those of the search.
    """
    start, run = time.perf_counter(), Experiment(config)
    if edited := [name for name, digest in code.items() if run.code.get(name, digest) != digest]:
        raise CRWNError(f"the code of {', '.join(edited)} is not what the search began with")
    strategy = build.build_strategy(run.config, run.model)
    (metrics,) = strategy.evaluator.metrics
    stops = [run.tasks] if getattr(strategy, "joint", False) else range(1, run.tasks + 1)
    scores, state = [], "complete"
    for learned in stops:
        strategy.train(run.benchmark.train_stream[learned - 1])
        if learned in checks(run.tasks):
            strategy.eval(run.benchmark.streams["valid"][:learned])
            by_task = measure == "mean_unless_class" and run.model.catalog.effective_scenario != "class"
            if (score := metrics.result()["mean_accuracy" if by_task else "final_accuracy"]) is None:
                raise CRWNError("the validation data does not cover every task")
            scores.append([learned, score])
            if score < bars.get(learned, 0):
                state = "pruned"
                break
    return {"state": state, "scores": scores, "seconds": round(time.perf_counter() - start, 2)}


def checks(tasks: int) -> set[int]:
    """Return the numbers of tasks after which a trial is scored: all, a half, a quarter and an eighth, at least two.

    One task cannot show forgetting, and halving keeps the cost of evaluation linear in the tasks.
    """
    return {tasks, *(max(tasks // part, min(2, tasks)) for part in (2, 4, 8))}
