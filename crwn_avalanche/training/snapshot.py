"""Rollback of a model whose training is refused or interrupted."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.phases import finish_training


def changing_tensors(model: ContinualModel, labels: Sequence[int]) -> list[Tensor]:
    """Return the parameters and batch statistics that training on these tasks may change."""
    own = [p for label in labels if model.has_task(label) for p in model.task(label).parameters()]
    held = set(model.held_parameters)
    parameters = [p for p in (*own, *model.shared_parameters()) if p.requires_grad or p in held]
    # In any mode, since training is yet to set the modes. Only a frozen backbone's stay as they are.
    frozen = set(model.backbone.modules()) if model.backbone is not None and model.backbone.frozen else set()
    frozen = {module for module in frozen if not module.training}
    tracking = [m for m in model.modules() if vars(m).get("track_running_stats") and m not in frozen]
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
        self._pending_fits = {} if model.router is None else dict(model.router.pending_fits)
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._undrawn = copy.deepcopy(model.encoder) if model.awaits_filters else None
        self._roll_back = model.savepoint()

    def keep(self, tensors: Iterable[Tensor]) -> None:
        self._copies += [(tensor, tensor.detach().clone()) for tensor in tensors]

    @torch.no_grad()
    def restore(self) -> None:
        finish_training(self._model, [])
        for tasks, before in self._tasks:
            tasks.clear()
            tasks.update(before)
        if self._model.router is not None:
            self._model.router.pending_fits = self._pending_fits
        for tensor, before_training in self._copies:
            tensor.copy_(before_training)
        self._roll_back()
        self._model.metadata = self._metadata
        if self._undrawn is not None:
            self._model.encoder = self._undrawn
