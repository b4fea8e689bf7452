"""Putting a model back as it was, when training is refused or broken off."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import SolvedModel
from crwn_avalanche.models.phases import finish_training


def changing_tensors(model: ContinualModel, labels: Sequence[int]) -> list[Tensor]:
    """What training on these tasks may change of the model as it stands: parameters and batch statistics."""
    own = [p for label in labels if model.has_task(label) for p in model.task(label).parameters()]
    held = set(model.held_parameters)
    parameters = [p for p in (*own, *model.shared_parameters()) if p.requires_grad or p in held]
    tracking = [m for m in model.modules() if m.training and getattr(m, "track_running_stats", False)]
    return list(dict.fromkeys([*parameters, *(buffer for m in tracking for buffer in m.buffers())]))


class Snapshot:
    """A model's tasks, catalog and router, and copies of the tensors that it is told to ``keep``.

    A GPU tells of a NaN only after the optimiser has stepped, and on any device the batches before a bad one
    have moved the weights that tasks share.
    """

    def __init__(self, model: ContinualModel) -> None:
        self._model = model
        self._metadata = {key: copy.copy(value) for key, value in model.metadata.items()}
        owners = [model] if model.router is None else [model, model.router]
        self._tasks = [(owner.tasks, dict(owner.tasks.items())) for owner in owners]
        self._behind = {} if model.router is None else dict(model.router._behind)
        self._copies: list[tuple[Tensor, Tensor]] = []
        # Solving puts new sums and read-outs in the place of the old, so those need no copy.
        self._replaced: dict[str, Any] = {}
        if isinstance(model, SolvedModel):
            self._replaced = {name: getattr(model, name) for name in ("sums", "num_classes", "image_digests")}
            self._replaced.update(model.named_buffers(recurse=False))

    def keep(self, tensors: Iterable[Tensor]) -> None:
        self._copies += [(tensor, tensor.detach().clone()) for tensor in tensors]

    @torch.no_grad()
    def restore(self) -> None:
        finish_training(self._model, [])
        for tasks, before in self._tasks:
            tasks.clear()
            tasks.update(before)
        if self._model.router is not None:
            self._model.router._behind = self._behind
        for tensor, before_training in self._copies:
            tensor.copy_(before_training)
        for name, value in self._replaced.items():
            setattr(self._model, name, value)
        self._model.metadata = self._metadata
