"""Carrying Lightning's callbacks, which were written for one ``fit``, from each task to the next."""

import copy
import math
import weakref
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, callbacks

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.lit.internals import forget_last_save
from crwn_avalanche.models.base import ContinualModel

# `WeightAveraging` is not in every release of Lightning.
_AVERAGING = (callbacks.StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", ()))
_REWRITING = (*_AVERAGING, callbacks.ModelPruning)
# These remember more than their `state_dict` tells.
_RENEWED_WHOLE = (*_AVERAGING, callbacks.Timer)


class CallbackMemory:
    """Remembers each callback's state when a module first met it, and the task that it served last."""

    def __init__(self) -> None:
        self._first: weakref.WeakKeyDictionary[Callback, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._served: weakref.WeakKeyDictionary[Callback, tuple] = weakref.WeakKeyDictionary()
        self._last_files: set[str] = set()

    def __reduce__(self) -> tuple:
        return CallbackMemory, ()

    def prepare(self, trainer: Any, model: ContinualModel, task: tuple) -> None:
        """Reset the callbacks that served another task. Call it before a checkpoint gives them their state."""
        for callback in trainer.callbacks:
            _check(callback, model)
            if isinstance(callback, callbacks.ModelCheckpoint):
                self._hand_over_last_file(callback)
            if not _remembers(callback):
                continue
            if callback not in self._first:
                self._first[callback] = _state_of(callback)
            elif self._served.get(callback) != task:
                _renew(callback, self._first[callback])

    def note(self, trainer: Any, task: tuple) -> None:
        """Record that the callbacks have served this task."""
        for callback in filter(_remembers, trainer.callbacks):
            self._served[callback] = task
            if isinstance(callback, callbacks.ModelCheckpoint) and callback.last_model_path:
                self._last_files.add(callback.last_model_path)

    def _hand_over_last_file(self, saver: callbacks.ModelCheckpoint) -> None:
        """Let a new ``ModelCheckpoint`` replace ``last.ckpt``, where it would write ``last-v1.ckpt``."""
        for file in self._last_files:
            here = Path(file).parent == Path(saver.dirpath or "")
            if here and saver.save_last and Path(file).name.startswith(saver.CHECKPOINT_NAME_LAST):
                saver.last_model_path = saver.last_model_path or file


def _check(callback: Callback, model: ContinualModel) -> None:
    plain = not (model.needs_task_labels or model.catalog.heads) and model.backbone is None
    if isinstance(callback, _REWRITING) and not plain:
        raise CRWNError(
            f"{type(callback).__name__} cannot be used with this {type(model).__name__}: it takes stock of the "
            "weights before the task has its own, and rewrites frozen ones. It works with a network that all "
            "tasks share whole, such as MLP without a backbone."
        )


def _remembers(callback: Callback) -> bool:
    """Return whether to reset it. One without a ``state_dict`` may be collecting results over the stream."""
    return type(callback).state_dict is not Callback.state_dict and type(callback).__hash__ is not None


def _state_of(callback: Callback) -> dict[str, Any]:
    if isinstance(callback, _RENEWED_WHOLE):
        return {name: copy.copy(value) for name, value in vars(callback).items() if not callable(value)}
    return copy.deepcopy(callback.state_dict())


def _renew(callback: Callback, first: dict[str, Any]) -> None:
    if isinstance(callback, callbacks.ModelCheckpoint):
        # Scores of different tasks cannot be compared: any checkpoint of this task beats all earlier ones,
        # which keep their files until then.
        worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
        callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
        callback.kth_value, callback.best_model_score = worst, None
        forget_last_save(callback)
        if callback.save_top_k == -1:  # or a file of the same name would replace it
            callback.best_model_path = ""
    elif isinstance(callback, _RENEWED_WHOLE):
        vars(callback).update({name: copy.copy(value) for name, value in first.items()})
    else:
        callback.load_state_dict(copy.deepcopy(first))
