"""EASE: an ensemble of expandable subspaces (Zhou et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import NotApplicable, check_int, check_number
from crwn_avalanche._utils.registry import register
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.models.adapters.kinds import AdaptFormer
from crwn_avalanche.models.layers import cosine_logits
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.recipe import Recipe


@register("model")
class EASE(SharedNet):
    """Trains an adapter for each experience, and compares an image with each class's prototype under all of them.

    Args:
        width: The units of each adapter's bottleneck.
        alpha: The weight that all other adapters together have beside a class's own.
        **options: As for ``SharedNet``.

    Attributes:
        prototypes: ``(adapters, num_classes, in_features)``.
    """

    trains_backbone = False
    default_recipe = Recipe(optimizer="adam", lr=0.008, schedule="cosine", epochs=1, batch_size=24)
    prototypes: Tensor
    experiences: Any

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        width: int = 64,
        alpha: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(input_shape, num_classes, **options)
        check_int("width", width)
        check_number("alpha", alpha, zero=True)
        self.width, self.alpha = width, alpha
        self.register_buffer("prototypes", torch.zeros(0, self.num_classes, self.in_features))
        self.make_experience(self.generator())  # which refuses a network that is no transformer

    def make_experience(self, generator: torch.Generator) -> AdaptFormer:
        return AdaptFormer(self.backbone, generator, self.width)

    def begin_experience(self, data: ExperienceData) -> None:
        if len(again := (self.experience_classes.sum(0) > 1).nonzero()):
            name = self.catalog.class_names(None)[int(again[0])]
            raise NotApplicable(f"EASE needs new classes in each experience, but {name!r} comes again")
        self.head.weight[data.classes] = F.normalize(self.class_means(data.at_most(16)))

    def logits(self, x: Tensor) -> Tensor:
        if self.training and self.experiences:
            with self.experiences[-1].applied(self.backbone.network):
                return self.among_current(cosine_logits(self.embed(x), self.head.weight))
        total = x.new_zeros(x.shape[0], self.num_classes)
        for adapter, prototypes, own in zip(
            self.experiences, self.prototypes, self.experience_classes, strict=False
        ):
            with adapter.applied(self.backbone.network):
                logits = cosine_logits(self.embed(x), prototypes)
            total = total + logits * torch.where(own, 1, self.alpha / max(len(self.prototypes) - 1, 1))
        return total

    def end_experience(self, data: ExperienceData) -> None:
        prototypes, members = F.pad(self.prototypes, (0, 0, 0, 0, 0, 1)), self.experience_classes
        for space, adapter in zip(prototypes, self.experiences, strict=True):
            with adapter.applied(self.backbone.network):
                space[data.classes] = self.class_means(data)
        # An old class has no images left for a later adapter. There it is a blend of the classes that have, weighted
        # by their likeness to it under its own adapter.
        for own, later in torch.combinations(torch.arange(len(members))).tolist():
            old, known = members[own], members[later:].any(0)
            likeness = F.normalize(prototypes[own, old]) @ F.normalize(prototypes[own, known]).T
            prototypes[later, old] = likeness.softmax(1) @ prototypes[later, known]
        self.prototypes = prototypes
