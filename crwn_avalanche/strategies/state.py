"""Saving a strategy between tasks, and resuming it.

Optimisers start afresh on every task and random numbers are seeded task by task, so neither has a state
to keep beyond the learning rates.
"""

import copy
import dataclasses
import re
import warnings
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche.benchmarks.loading import TensorTask, batches_of
from crwn_avalanche.benchmarks.stream import as_avalanche
from crwn_avalanche.errors import CRWNError, differences
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.seeding import seeded
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.model import describe_model, restore_model, store_model
from crwn_avalanche.storage.objects import Codec, Unsaveable
from crwn_avalanche.strategies.plugins import is_observer

_DATASET_BYTES = 2**30


def save_strategy(strategy: Any, checkpoint: Checkpoint, extra: Any = None) -> None:
    """``extra`` is any JSON value, which ``resume_strategy`` gives back."""
    codec = _codec(strategy, checkpoint)
    try:
        document = {
            "model": store_model(strategy.model, checkpoint),
            "settings": _settings(strategy),
            "state": {name: codec.encode(value, name) for name, value in _state(strategy).items()},
            "extra": extra,
        }
        checkpoint.commit({**document, "not_saved": _summarised(codec.lost)})
    except OSError as error:
        raise CRWNError(
            f"could not save to {checkpoint.folder}: {error.strerror or error}. The last good checkpoint is kept."
        ) from None
    _warn("could not be saved", codec.lost)


def resume_strategy(strategy: Any, checkpoint: Checkpoint) -> Any:
    document = checkpoint.read()
    if "state" not in document:
        raise CRWNError(f"{checkpoint.folder} holds a model alone: give load(folder) to a new strategy")
    if changed := differences(document["settings"], _settings(strategy)):
        raise CRWNError(f"{checkpoint.folder} was saved with other settings: {'; '.join(changed)}")
    restore_model(strategy.model, document["model"], checkpoint)
    codec, current = _codec(strategy, checkpoint), _state(strategy)
    state = {
        name: codec.decode(stored, current.get(name), name, strategy.device)
        for name, stored in document["state"].items()
    }
    vars(strategy).update(state["strategy"])
    for group, rate in zip(strategy.optimizer.param_groups, state["rates"], strict=False):
        group["lr"] = rate
    _warn("was not restored", [*document["not_saved"], *codec.lost])
    return document["extra"]


def _plugins(strategy: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for plugin in strategy.plugins:
        if not is_observer(plugin):
            name = type(plugin).__name__
            named[f"{name} {len(named)}" if name in named else name] = plugin
    return named


def _state(strategy: Any) -> dict[str, Any]:
    added = {name: value for name, value in vars(strategy).items() if name not in strategy._built_in}
    return {
        **_plugins(strategy),
        "strategy": added,  # what a subclass keeps
        "visits": strategy._visits,
        "rates": [float(group["lr"]) for group in strategy.optimizer.param_groups],
    }


def _settings(strategy: Any) -> dict[str, Any]:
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


def _codec(strategy: Any, checkpoint: Checkpoint) -> Codec:
    def model_copy(state: dict[str, Any]) -> ContinualModel:
        model = copy.deepcopy(strategy.model)
        for label in set(model.task_labels) - set(state["tasks"]):
            model.remove_task(label)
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
            "dataset": (AvalancheDataset, _dataset_to_tensors, _tensors_to_dataset),
            "model": (
                type(strategy.model),
                lambda model: {"tasks": model.task_labels, "weights": model.state_dict()},
                model_copy,
            ),
        },
    )


def _dataset_to_tensors(dataset: Any) -> list[torch.Tensor]:
    """The examples themselves, as a replay buffer needs them."""
    if not len(dataset):
        return []
    readings = []
    for seed in (0, 1):
        with seeded(seed):
            if len(dataset) * torch.as_tensor(dataset[0][0]).nbytes > _DATASET_BYTES:
                raise Unsaveable("a dataset of more than 1 GiB")
            readings.append(list(next(iter(batches_of(dataset.train(), len(dataset))))))
    if len(readings[0]) != 3:
        raise Unsaveable("a dataset with more than inputs, labels and task labels")
    if not torch.equal(readings[0][0], readings[1][0]):
        raise Unsaveable("a dataset with random transforms")
    return readings[0]


def _tensors_to_dataset(tensors: list[torch.Tensor]) -> Any:
    x, y, task_labels = tensors or [torch.empty(0, dtype=torch.long)] * 3
    return as_avalanche(TensorTask(x, y), task_labels.tolist())


def _summarised(paths: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\[\d+\]", "[…]", path) for path in paths))


def _warn(what: str, paths: list[str]) -> None:
    if paths:
        warnings.warn(f"This state {what}: {'; '.join(_summarised(paths))}", stacklevel=4)
