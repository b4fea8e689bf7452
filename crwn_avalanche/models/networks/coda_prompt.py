"""CODA-Prompt: prompts that are composed for each image (Smith et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int
from crwn_avalanche._utils.registry import register
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.models.adapters.changes import changed
from crwn_avalanche.models.adapters.prefixes import attentions, prefixed
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.recipe import Recipe


@register("model")
class CODAPrompt(SharedNet):
    """Adds components of prompts with each experience, and weighs all of them by a first, frozen pass of the image.

    Args:
        components: How many each experience adds in each layer.
        length: The tokens of a prompt, of which half are keys and half are values.
        layers: How many attentions get a prompt, counted from the input.
        **options: As for ``SharedNet``.
    """

    trains_backbone = False
    default_recipe = Recipe(
        optimizer="adam", lr=0.05, head_lr=3e-4, schedule="cosine", epochs=1, batch_size=24
    )
    experiences: Any

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        components: int = 10,
        length: int = 8,
        layers: int = 5,
        **options: Any,
    ) -> None:
        super().__init__(input_shape, num_classes, **options)
        for name, value in {"components": components, "length": length, "layers": layers}.items():
            check_int(name, value)
        if length % 2:
            raise CRWNError(f"length must be even, since half of a prompt is keys, not {length}")
        self.components, self.length, self.places = components, length, attentions(self.backbone)[:layers]
        self.width = self.places[0][0].input_shape[-1]
        try:
            with (
                torch.no_grad(),
                prefixed(
                    self.backbone.network, self.places, torch.zeros(len(self.places), 2, length, self.width)
                ),
            ):
                self.embed(torch.zeros(2, *self.input_shape))
        except (RuntimeError, ValueError, KeyError) as error:
            raise NotApplicable(
                f"prompts need an attention over all tokens that takes no positions, and {self.places[0][0].parent!r} "
                f"of {self.backbone.name} is none: {error}"
            ) from error

    def make_experience(self, generator: torch.Generator) -> nn.Module:
        """Return new components of unit length, orthogonal to all others as long as there is room."""
        sizes = {"key": self.in_features, "attention": self.in_features, "prompt": self.length * self.width}
        added = nn.ParameterDict()
        for name, size in sizes.items():
            new = torch.randn(len(self.places), self.components, size, generator=generator)
            rows = torch.cat(
                [*(earlier[name].detach().cpu().float() for earlier in self.experiences), new], 1
            )
            basis = torch.linalg.qr(rows.mT).Q.mT if rows.shape[1] <= size else F.normalize(new, dim=2)
            added[name] = basis[:, -self.components :].contiguous()
        return added

    def begin_experience(self, data: ExperienceData) -> None:
        self.start_head(data)

    def logits(self, x: Tensor) -> Tensor:
        if not self.experiences:
            return self.head(self.embed(x))
        key, attention, prompt = (
            torch.cat([each[name] for each in self.experiences], 1) for name in ("key", "attention", "prompt")
        )
        with changed(self.backbone.network):  # so that no other thread's prompts are in it
            query = self.backbone(x, self.catalog.preprocessing)
        # cos(query ⊙ attention, key), as (layers, batch, components)
        weights = (
            F.normalize(query[:, None] * attention[:, None], dim=3) * F.normalize(key, dim=2)[:, None]
        ).sum(3)
        with prefixed(
            self.backbone.network,
            self.places,
            (weights @ prompt).unflatten(2, (self.length, self.width)),
        ):
            logits = self.head(self.embed(x))
        return self.among_current(logits) if self.training else logits
