"""APER: adapt and merge (Zhou et al., 2024)."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.models.adapters.changes import changed
from crwn_avalanche.models.closed_form.ncm import NCM
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE


@register("model")
class APER(NCM):
    """Nearest class mean on the features of the frozen network, joined with those of one that the first task adapts.

    The adapter is an AdaptFormer, and it is always kept.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        if options.get("backbone") is None:
            raise CRWNError("APER needs a backbone, such as facebook/dinov2-small")
        super().__init__(
            input_shape,
            num_classes,
            adapt="adaptformer",
            adapt_always=True,
            sample_size=sample_size,
            seed=seed,
            **options,
        )
        self.size *= 2
        self._start(directions=torch.zeros(num_classes, self.size))

    def encode(self, x: Tensor) -> Tensor:
        assert self.backbone is not None
        with changed(self.backbone.network):  # so that no other thread has the adapter in it
            images = self._checked_inputs(x).reshape(-1, *self.input_shape)
            frozen = self.backbone(images, self.catalog.preprocessing, adapted=False)
        return torch.cat([frozen, super().encode(x)], 1)
