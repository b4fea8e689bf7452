"""iCaRL's network (Rebuffi et al., 2017)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.models.baselines.mtl import MLP
from crwn_avalanche.models.layers import by_nearest_mean, through_layers
from crwn_avalanche.models.tasks import TaskState


@register("model")
class ICaRLNet(MLP):
    """iCaRL's network: an ``MLP`` that classifies by the nearest class mean in its last hidden layer.

    The strategy ``ICaRL`` trains it and sets the means. Until then it predicts as an ``MLP`` does.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.

    Attributes:
        means: ``(classes, width)``, of unit length, and zero for a class that has not been learned.
    """

    can_have_heads = False
    means: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, width=width, depth=depth, seed=seed, **options)
        self.register_buffer("means", torch.zeros(num_classes, width))

    def embed(self, features: Tensor) -> Tensor:
        """Return the last hidden layer's activations ``(batch, width)``, scaled to unit length."""
        hidden = through_layers(
            features, len(self.shapes) - 1, lambda i, x: F.linear(x, self.weights[f"layer{i}"])
        )
        return F.normalize(hidden.relu())

    def forward_task(self, features: Tensor, task: TaskState | None) -> Tensor:
        logits = super().forward_task(features, task)
        return logits if self.training else by_nearest_mean(self.embed(features), self.means, logits)
