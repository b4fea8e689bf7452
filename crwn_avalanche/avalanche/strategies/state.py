"""Saving a strategy between tasks, and resuming it.

Optimisers start afresh on every task and random numbers are seeded task by task, so neither has a state
to keep beyond the learning rates. Only between the pieces of an online stream is there more.
"""

import copy
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche._utils.errors import CRWNError, differences, warn
from crwn_avalanche._utils.registry import with_former_values
from crwn_avalanche.avalanche.plugins import cannot_resume, is_observer, keeps_examples
from crwn_avalanche.avalanche.saved_datasets import (
    dataset_to_tensors,
    draws_at_random,
    tensors_to_dataset,
)
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.routing.router import Router
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.model import describe_model, restore_model, store_model
from crwn_avalanche.storage.objects import Codec

if TYPE_CHECKING:
    from crwn_avalanche.avalanche.strategies.base import ContinualStrategy


def save_strategy(strategy: "ContinualStrategy", checkpoint: Checkpoint, extra: Any = None) -> None:
    """``extra`` is any JSON value, which ``resume_strategy`` gives back."""
    codec = codec_for(strategy, checkpoint)
    try:
        document = {
            "model": store_model(strategy.model, checkpoint),
            "settings": _settings(strategy),
            "state": {name: codec.encode(value, name) for name, value in state_of(strategy).items()},
            "extend_tasks": strategy.extend_tasks,
            "extra": extra,
        }
        checkpoint.commit({**document, "not_saved": _summarised(codec.lost)})
    except OSError as error:
        raise CRWNError(
            f"could not save to {checkpoint.folder}: {error.strerror or error}. The last good checkpoint is kept."
        ) from None
    _warn("could not be saved", codec.lost)


def resume_strategy(strategy: "ContinualStrategy", checkpoint: Checkpoint) -> Any:
    document = upgraded(checkpoint.read())
    if "state" not in document:
        raise CRWNError(f"{checkpoint.folder} holds a model alone: give load(folder) to a new strategy")
    if lost := [path for path in document["not_saved"] if "(a dataset" in path]:
        raise CRWNError(
            f"{checkpoint.folder} cannot be resumed, since it lacks examples to replay: {lost[0]}"
        )
    then, now = document["settings"], _settings(strategy)
    if changed := differences(_comparable(then, now, strategy), _comparable(now, then, strategy)):
        raise CRWNError(f"{checkpoint.folder} was saved with other settings: {'; '.join(changed)}")
    restore_model(strategy.model, document["model"], checkpoint)
    strategy._unfinished = {}
    strategy.extend_tasks |= document["extend_tasks"]
    codec, current = codec_for(strategy, checkpoint), state_of(strategy)
    state = {
        name: codec.decode(stored, current.get(name), name, strategy.device)
        for name, stored in document["state"].items()
    }
    strategy.__dict__.update(state["strategy"])
    for key, plain in state.get("unfinished", {}).items():
        strategy._unfinished[key] = OnlineTask.from_plain(plain)
    for group, rate in zip(strategy.optimizer.param_groups, state["rates"], strict=False):
        group["lr"] = rate
    _warn("was not restored", [*document["not_saved"], *codec.lost])
    return document["extra"]


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Bring a checkpoint of an earlier release up to date. Those let other data go on with a task."""
    return {"extend_tasks": True, **document}


def why_not_resumable(strategy: "ContinualStrategy", experience: Any) -> str | None:
    """What can be told before training. State that turns out to be unsaveable later is named by each save."""
    if reason := next(filter(None, map(cannot_resume, (strategy, *strategy.plugins))), None):
        return reason
    if any(map(keeps_examples, (strategy, *strategy.plugins))) and draws_at_random(experience.dataset):
        return "it replays examples with random transforms, which a checkpoint cannot hold"
    return None


def _comparable(
    settings: dict[str, Any], other: dict[str, Any], strategy: "ContinualStrategy"
) -> dict[str, Any]:
    """Every argument that only the ``other`` settings have is added, with the value of the old behaviour."""
    model: dict[str, Any] = {**settings["model"], "network": None}  # a stored model brings its own
    arguments = with_former_values(type(strategy.model), model["arguments"], other["model"]["arguments"])
    # A backbone's folder may have moved, and its weights are in the checkpoint.
    model["arguments"] = {**arguments, "backbone": Path(str(arguments.get("backbone"))).name}
    if model["router"] and other["model"]["router"]:
        model["router"] = with_former_values(Router, model["router"], other["model"]["router"])
    return {
        **settings,
        "model": model,
        "recipe": with_former_values(Recipe, settings["recipe"], other["recipe"]),
    }


def _plugins(strategy: "ContinualStrategy") -> dict[str, Any]:
    named: dict[str, Any] = {}
    for plugin in strategy.plugins:
        if not is_observer(plugin):
            name = type(plugin).__name__
            named[f"{name} {len(named)}" if name in named else name] = plugin
    return named


def state_of(strategy: "ContinualStrategy") -> dict[str, Any]:
    left_out = {*strategy._built_in, *strategy.not_saved}
    added = {name: value for name, value in vars(strategy).items() if name not in left_out}
    unfinished = {key: task.to_plain() for key, task in strategy._unfinished.items()}
    return {
        **_plugins(strategy),
        **({"unfinished": unfinished} if unfinished else {}),
        "strategy": added,  # what a subclass keeps
        "visits": strategy._visits,
        "rates": [float(group["lr"]) for group in strategy.optimizer.param_groups],
    }


def _settings(strategy: "ContinualStrategy") -> dict[str, Any]:
    budget = {
        "steps": strategy.train_steps,
        "epochs": None if strategy.train_steps else strategy.train_epochs,
    }
    return {
        "model": describe_model(strategy.model),
        "recipe": {**dataclasses.asdict(strategy.recipe), **budget, "batch_size": strategy.train_mb_size},
        "optimizer": type(strategy.optimizer).__name__,
        "seed": strategy.seed,
        "plugins": list(_plugins(strategy)),
        "metrics": [type(metric).__name__ for metric in strategy.evaluator.metrics],
    }


def codec_for(strategy: "ContinualStrategy", checkpoint: Any) -> Codec:
    def model_copy(state: dict[str, Any]) -> ContinualModel:
        model = copy.deepcopy(strategy.model)
        for label in set(model.task_labels) - set(state["tasks"]):
            model._drop_task(label)
        model.metadata = copy.deepcopy(strategy.model.metadata)
        model.load_state_dict(state["weights"])
        return model

    users = {type(part).__module__ for part in (strategy, *strategy.plugins, *strategy.evaluator.metrics)}
    return Codec(
        checkpoint,
        outside={
            "the strategy": strategy,
            "the model": strategy.model,
            "the optimizer": strategy.optimizer,
            "the loggers": strategy.evaluator.loggers,
        },
        modules={"avalanche", "crwn_avalanche", *users},
        rebuilt=(BaseLogger, SummaryWriter),
        converters={
            "dataset": (AvalancheDataset, dataset_to_tensors, tensors_to_dataset),
            "model": (
                type(strategy.model),
                lambda model: {"tasks": model.task_labels, "weights": model.state_dict()},
                model_copy,
            ),
        },
    )


def _summarised(paths: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\[\d+\]", "[…]", path) for path in paths))


def _warn(what: str, paths: list[str]) -> None:
    if paths:
        warn(f"This state {what}: {'; '.join(_summarised(paths))}", stacklevel=4)
