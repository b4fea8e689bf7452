"""Save a strategy between tasks, resume it, and weigh what it keeps.

Optimisers start afresh on every task and random numbers are seeded task by task, so neither has a state
to keep beyond the learning rates. Only between the pieces of an online stream is there more.
"""

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche._utils.errors import CRWNError, differences, warn
from crwn_avalanche._utils.registry import defaults_of
from crwn_avalanche.avalanche.plugins import is_avalanches_method, is_observer
from crwn_avalanche.avalanche.saved_datasets import (
    dataset_bytes,
    dataset_to_tensors,
    tensors_to_dataset,
)
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.avalanche.strategies.progress import Progress
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.routing.router import Router
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.model import describe_model, restore_model, store_model
from crwn_avalanche.storage.objects import Codec


class Saver:
    """Writes and reads the checkpoints of one ``ContinualStrategy``.

    Args:
        built_in: The attributes that its constructor sets. Any other is a subclass's, and is saved.
    """

    def __init__(self, strategy: Any, built_in: Collection[str]) -> None:
        self._strategy, self._built_in = strategy, built_in
        self._latest: Checkpoint | None = None  # it knows which of its files are up to date

    def save(self, progress: Progress, folder: str | Path, overwrite: bool) -> None:
        strategy, checkpoint = self._strategy, Checkpoint(folder)
        if checkpoint.exists() and not overwrite:
            if self._latest and self._latest.folder == checkpoint.folder:
                checkpoint = self._latest
            if checkpoint.is_foreign():
                raise CRWNError(f"{folder} holds another checkpoint: resume it, or pass overwrite=True")
        self._latest, codec = checkpoint, _codec(strategy, checkpoint)
        try:
            document = {
                "model": store_model(strategy.model, checkpoint),
                "settings": _settings(strategy),
                "state": {name: codec.encode(value, name) for name, value in self._state(progress).items()},
                "extend_tasks": strategy.extend_tasks,
                "extra": strategy.checkpoint_extra,
            }
            checkpoint.commit({**document, "not_saved": _summarised(codec.lost)})
        except OSError as error:
            raise CRWNError(
                f"could not save to {checkpoint.folder}: {error.strerror or error}. The last good checkpoint is "
                "kept."
            ) from None
        _warn("could not be saved", codec.lost)

    def resume(self, folder: str | Path) -> Progress:
        """Fill the strategy from a checkpoint, and return the progress that it had made."""
        strategy, checkpoint = self._strategy, Checkpoint(folder)
        document = checkpoint.read()
        if "state" not in document:
            raise CRWNError(f"{checkpoint.folder} holds a model alone: give load(folder) to a new strategy")
        _check_resumable(strategy, document, checkpoint.folder)
        restore_model(strategy.model, document["model"], checkpoint)
        codec, current = _codec(strategy, checkpoint), self._state(Progress())
        state = {
            name: codec.decode(stored, current.get(name), name, strategy.device)
            for name, stored in document["state"].items()
        }
        vars(strategy).update(state["strategy"])
        for group, rate in zip(strategy.optimizer.param_groups, state["rates"], strict=False):
            group["lr"] = rate
        strategy.extend_tasks |= document["extend_tasks"]
        strategy.checkpoint_extra, self._latest = document["extra"], checkpoint
        _warn("was not restored", [*document["not_saved"], *codec.lost])
        unfinished = {key: OnlineTask.from_plain(plain) for key, plain in state["unfinished"].items()}
        return Progress(state["visits"], unfinished)

    def kept_bytes(self, progress: Progress) -> int:
        """Weigh what a checkpoint would hold, without a frozen backbone and the metrics."""
        strategy, model, scales = self._strategy, self._strategy.model, _Scales()

        def weigh_dataset(dataset: Any) -> None:
            scales.bytes += dataset_bytes(dataset, model.catalog.preprocessing)

        def weigh_copy(other: ContinualModel) -> None:
            scales.bytes += other.memory_bytes()

        codec = _codec(strategy, scales)
        codec.converters = {
            "dataset": (AvalancheDataset, weigh_dataset, list),
            "model": (ContinualModel, weigh_copy, list),
        }
        for name, value in self._state(progress).items():
            if value is not strategy.evaluator:
                codec.encode(value, name)
        return scales.bytes + strategy.unsaved_bytes + model.memory_bytes()

    def _state(self, progress: Progress) -> dict[str, Any]:
        strategy = self._strategy
        left_out = {*self._built_in, *strategy.not_saved}
        return {
            **_plugins(strategy),
            "unfinished": {key: task.to_plain() for key, task in progress.unfinished.items()},
            "strategy": {name: value for name, value in vars(strategy).items() if name not in left_out},
            "visits": progress.visits,
            "rates": [float(group["lr"]) for group in strategy.optimizer.param_groups],
        }


class _Scales:
    """Stands in for a checkpoint, and weighs what would be put into it."""

    def __init__(self) -> None:
        self.bytes = 0

    def put(self, role: str, tensors: Mapping[str, Tensor]) -> str:
        self.bytes += sum(tensor.nbytes for tensor in tensors.values())
        return role


def _check_resumable(strategy: Any, document: dict[str, Any], folder: Path) -> None:
    """Refuse a checkpoint from which the strategy would not go on as an unbroken run does."""
    if lost := [path for path in document["not_saved"] if "(a dataset" in path]:
        raise CRWNError(f"{folder} cannot be resumed, since it lacks examples to replay: {lost[0]}")
    owners = {"strategy": strategy, **_plugins(strategy)}
    for path in document["not_saved"]:
        if is_avalanches_method(owners.get(re.split(r"[.\[]| \(", path)[0])):
            raise CRWNError(f"{folder} cannot be resumed, since it lacks state that training needs: {path}")
    then, now = document["settings"], _settings(strategy)
    if changed := differences(_comparable(then, strategy), _comparable(now, strategy)):
        raise CRWNError(f"{folder} was saved with other settings: {'; '.join(changed)}")


def _comparable(settings: dict[str, Any], strategy: Any) -> dict[str, Any]:
    """Return the settings with every default written out, so that an argument that was added since is no change."""
    model: dict[str, Any] = {**settings["model"], "network": None}  # a stored model brings its own
    defaults = {
        key: value
        for key, value in defaults_of(type(strategy.model)).items()
        if isinstance(value, int | float | str)
    }
    arguments = defaults | model["arguments"]
    # A backbone's folder may have moved, and its weights are in the checkpoint.
    model["arguments"] = {**arguments, "backbone": Path(str(arguments.get("backbone"))).name}
    model["router"] = model["router"] and defaults_of(Router) | model["router"]
    return {**settings, "model": model, "recipe": defaults_of(Recipe) | settings["recipe"]}


def _plugins(strategy: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for plugin in strategy.plugins:
        if not is_observer(plugin):
            name = type(plugin).__name__
            named[f"{name} {len(named)}" if name in named else name] = plugin
    return named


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


def _codec(strategy: Any, checkpoint: Any) -> Codec:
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
