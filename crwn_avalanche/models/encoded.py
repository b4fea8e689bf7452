"""The base class of models that can have a fixed encoder in front of what they learn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.features.encoders import count_units, make_encoder
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.guard import Guard

# Filters and their statistics gain nothing from more images than these.
DRAWN_FROM = 1000


class EncoderOptions(BackboneOptions, total=False):
    """The keyword arguments for a backbone and an encoder. ``EncodedModel`` describes them."""

    encoder: str | None
    encoder_units: int | None


class EncodedModel(ContinualModel):
    """A model with an optional fixed encoder.

    A subclass computes on ``vectors(features)``: the encoder's activations, or without one the inputs themselves.

    Args:
        encoder: Fixed random features, as for ``FlyNet``, after the backbone if there is one.
        encoder_units: Their number. By default three for each input.

    Attributes:
        size: The length of a vector.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        encoder: str | None = None,
        encoder_units: int | None = None,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self.encoder: Encoder | None = None
        self.size = self.in_features
        if encoder is not None:
            self._add_encoder(encoder, count_units(self.feature_shape, 3, encoder_units))

    def _add_encoder(self, name: str, units: int) -> None:
        self.encoder = make_encoder(name, self.feature_shape, units, self.generator("encoder"))
        self.encoder.take_parts([self.in_features] if self.backbone is None else self.backbone.widths)
        self.size = self.encoder.units
        if self._worth_keeping(self.encoder):
            self.costly_encoding = True

    def _worth_keeping(self, encoder: Encoder) -> bool:
        """Return whether training should cache the encoder's result for each image."""
        return encoder.costly

    @property
    def _fixed_encoder(self) -> Encoder | None:
        """The fixed encoder, or None. A user's subclass may keep a module of its own under the name ``encoder``."""
        return self.encoder if isinstance(self.encoder, Encoder) else None

    def encode(self, x: Tensor) -> Tensor:
        if (encoder := self._fixed_encoder) is None:
            return super().encode(x)
        if not encoder.drawn and self.training and self.tasks:
            raise CRWNError(
                "the encoder has no filters yet. The strategies and StreamDataModule draw them from the first "
                "task; in a loop of your own, call model.draw_filters(images) first."
            )
        return encoder.prepare(super().encode(x))

    def vectors(self, features: Tensor) -> Tensor:
        """Return the encoder's activations ``(batch, size)``, given the result of ``encode``."""
        return features if (encoder := self._fixed_encoder) is None else encoder(features)

    @property
    def awaits_filters(self) -> bool:
        return self._fixed_encoder is not None and not self._fixed_encoder.drawn

    def rows_to_draw_from(self, count: int) -> Tensor:
        """Return the sorted indices of those among ``count`` images that ``draw_filters`` uses."""
        return torch.randperm(count, generator=self.generator("images"))[:DRAWN_FROM].sort().values

    @torch.no_grad()
    def draw_filters(self, x: Tensor) -> None:
        """Let the ``patches`` encoder draw its filters from inputs ``(n, *input_shape)``, unless it has them."""
        if self._fixed_encoder is not None and not self._fixed_encoder.drawn:
            x, guard = x[self.rows_to_draw_from(len(x)).to(x.device)].to(self.device), Guard()
            guard.inputs(x)
            guard.settle()
            self._fixed_encoder.draw(super().encode(x), self.generator("filters"))

    @contextmanager
    def storing(self) -> Iterator[None]:
        with super().storing():
            if (encoder := self._fixed_encoder) is None:
                yield
                return
            before, encoder.storing = encoder.storing, True
            try:
                yield
            finally:
                encoder.storing = before
