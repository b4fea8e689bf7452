"""FlyNet's gradients without autograd. Through autograd and Avalanche's hooks, a step takes half as long again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.torch_internals import has_hooks, log_softmax_backward
from crwn_avalanche.features.encoders.compiled.fused import FusedLayer
from crwn_avalanche.features.encoders.sparse import SparseEncoder
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.contexts.flynet import FlyNet


class DirectGradients:
    """Runs the operations that autograd would for the mean cross-entropy, so the results match bit for bit."""

    def __init__(self, layer: FusedLayer, alpha: Tensor, v: Tensor) -> None:
        self._layer, self._alpha, self._v = layer, alpha, v

    @classmethod
    def of(cls, model: ContinualModel, label: int) -> "DirectGradients | None":
        """Prepare the gradients of one task, of which only values may then change. None if autograd is needed."""
        if type(model) is not FlyNet or not isinstance(model.encoder, SparseEncoder):
            return None
        if not torch.is_grad_enabled() or (model.catalog.masks_by_task and model.catalog.absent(label).any()):
            return None
        task = model.task(label)
        hooked = any(map(has_hooks, task.parameters()))
        if hooked or not task.v.requires_grad or any(map(callable, vars(model.encoder).values())):
            return None
        example = model.placeholder.new_empty(1, model.encoder.inputs)
        layer = model.encoder.fused(example, model.readout, model.vector_of(task))
        return None if layer is None else cls(layer, task.alpha, task.v)

    def __call__(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Set the ``grad`` of the task's parameters. Returns the logits and the loss."""
        layer, alpha, v, count = self._layer, self._alpha.detach(), self._v.detach(), targets.shape[0]
        tables = layer.tables(features)
        hidden = layer.room_for_units(tables)
        logits = layer.logits(tables, alpha * v, count, hidden)
        logs = logits.log_softmax(1)
        pull = torch.zeros_like(logs).scatter_(1, targets.unsqueeze(1), -1 / count)
        gradient = layer.gradient(tables, log_softmax_backward(pull, logs), hidden)
        if self._alpha.requires_grad:
            self._alpha.grad = (gradient * v).sum()
        self._v.grad = gradient.mul_(alpha)
        return logits, F.nll_loss(logs, targets)
