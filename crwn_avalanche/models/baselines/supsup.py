"""Supermasks in superposition (Wortsman et al., 2020)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.baselines.masks import StraightThrough, pack, unpack
from crwn_avalanche.models.encoded import EncodedModel, EncoderOptions
from crwn_avalanche.models.layers import as_layers, layer_shapes, signs, through_layers, uniform
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState, task_key


@register("model")
class SupSupNet(EncodedModel):
    """Supermasks in superposition: a fixed random MLP, with a learned binary mask for each task.

    Each layer computes ``(W ⊙ M_t) x`` with ``W`` fixed and the mask ``M_t`` learned through scores. A finished
    task keeps one bit a weight.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.
        extra_outputs: Outputs that no label uses. They sharpen ``infer_task`` (SupSup has 190), and are
            part of the logits only in training mode.
    """

    default_recipe = Recipe(lr=1e-4)

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        extra_outputs: int = 0,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_int("extra_outputs", extra_outputs, 0)
        self.shapes = layer_shapes(self.size, width, depth, num_classes + extra_outputs)
        draws = self.generator("weights")
        self.weights = as_layers(signs(shape, draws) * (2 / shape[1]) ** 0.5 for shape in self.shapes)

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState(
            **{f"scores{i}": nn.Parameter(uniform(shape, generator)) for i, shape in enumerate(self.shapes)}
        )

    def add_task(self, label: int) -> None:
        super().add_task(label)
        finished = self.task(label)
        if _is_packed(finished):
            # The scores are gone: a returning task gets fresh ones, with the signs of its mask.
            task = self.make_task(self.generator("task", task_key(label))).to(self.placeholder)
            for i, scores in enumerate(task.parameters()):
                scores.data = scores.data.abs().clamp_min(1e-12) * (2 * self._mask(finished, i) - 1)
            self.tasks[task_key(label)] = task

    def finish_task(self, label: int) -> None:
        task = self.task(label)
        bits = {f"bits{i}": pack(self._mask(task, i)) for i in range(len(self.shapes))}
        self.tasks[task_key(label)] = TaskState(**bits)

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        if not (self.has_task(label) and _is_packed(self.task(label)) and "bits0" in stored):
            super()._prepare_task(label, stored)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        logits = through_layers(
            self.vectors(features), len(self.shapes), lambda i, x: F.linear(x, self._masked(task, i))
        )
        return logits if self.training else logits[:, : self.num_classes]

    def vector_of(self, task: TaskState) -> Tensor:
        """Return the masks as one vector of ±1, so that unrelated masks have a cosine of 0."""
        return torch.cat([2 * self._mask(task, i).flatten() - 1 for i in range(len(self.shapes))])

    def parameters_per_task(self, label: int) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def infer_task(self, x: Tensor, *, per_image: bool = False) -> Any:
        """Infer the label of the batch's task, or with ``per_image`` a tensor with a label for each input.

        All masks are mixed equally, and the half whose weight most lowers the output's entropy is kept,
        until one is left.
        """
        if not self.tasks:
            raise CRWNError("the model has learned no task that it could infer")
        with torch.inference_mode(False), torch.enable_grad():
            features = self.vectors(self.encode(x)).detach().clone()
            layers = [
                torch.stack([self._masked(task, i).detach() for task in self.tasks.values()])
                for i in range(len(self.shapes))
            ]
            alive = features.new_ones(len(features) if per_image else 1, len(self.tasks))
            count = len(self.tasks)
            while count > 1:
                mix = (alive / count).requires_grad_()
                (slope,) = torch.autograd.grad(_mixed_entropy(features, layers, mix), mix)
                count = (count + 1) // 2
                kept = slope.masked_fill(alive == 0, math.inf).topk(count, largest=False).indices
                alive = torch.zeros_like(alive).scatter_(1, kept, 1.0)
        labels = torch.tensor(self.task_labels, device=alive.device)[alive.argmax(1)]
        return labels if per_image else int(labels)

    def _mask(self, task: Any, layer: int) -> Tensor:
        if not _is_packed(task):
            return (task[f"scores{layer}"] >= 0).to(self.placeholder.dtype)
        return unpack(task[f"bits{layer}"], self.shapes[layer], self.placeholder.dtype)

    def _masked(self, task: Any, layer: int) -> Tensor:
        weight = self.weights[f"layer{layer}"]
        if _is_packed(task):
            return weight * self._mask(task, layer)
        return StraightThrough.apply(task[f"scores{layer}"], weight)


def _is_packed(task: nn.Module) -> bool:
    return hasattr(task, "bits0")


def _mixed_entropy(features: Tensor, layers: list[Tensor], mix: Tensor) -> Tensor:
    """Return the summed output entropy when ``layers (tasks, out, in)`` are mixed by ``mix (1 or batch, tasks)``."""

    def layer(i: int, x: Tensor) -> Tensor:
        if len(mix) == 1:
            return F.linear(x, torch.tensordot(mix[0], layers[i], 1))
        return torch.einsum("bto,bt->bo", torch.einsum("bi,toi->bto", x, layers[i]), mix)

    log_p = through_layers(features, len(layers), layer).log_softmax(1)
    return -(log_p.exp() * log_p).sum()
