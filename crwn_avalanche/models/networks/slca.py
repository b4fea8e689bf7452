"""SLCA: slow learning with classifier alignment (Zhang et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import check_int, check_number
from crwn_avalanche._utils.registry import register
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.steps import minimise

_DRAWS = 256  # of each class in an epoch, and of all in a batch
_TEMPERATURE = 0.1


@register("model")
class SLCA(SharedNet):
    """Fine-tunes the whole network slowly, and then a copy of its head on draws from a Gaussian for each class.

    Args:
        alignment_epochs: The epochs of that second training, which the first experience goes without.
        alignment_lr: Its learning rate.
        **options: As for ``SharedNet``.
    """

    default_recipe = Recipe(
        optimizer="adam", lr=1e-5, head_lr=3e-4, schedule="cosine", epochs=1, batch_size=24
    )
    centres: Tensor
    covariances: Tensor
    trained: Tensor
    aligned: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        alignment_epochs: int = 3,
        alignment_lr: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(input_shape, num_classes, **options)
        check_int("alignment_epochs", alignment_epochs)
        check_number("alignment_lr", alignment_lr)
        self.alignment = Recipe(
            optimizer="sgd",
            lr=alignment_lr,
            momentum=0.9,
            weight_decay=5e-4,
            schedule="cosine",
            epochs=alignment_epochs,
        )
        self.register_buffer("centres", torch.zeros(self.num_classes, self.in_features))
        self.register_buffer("covariances", torch.zeros(self.num_classes, self.in_features, self.in_features))
        # Heads, with the bias as a last column: each class's row as its experience left it, and the one for tests.
        self.register_buffer("trained", torch.zeros(self.num_classes, self.in_features + 1))
        self.register_buffer("aligned", torch.zeros(self.num_classes, self.in_features + 1))

    def begin_experience(self, data: ExperienceData) -> None:
        self.start_head(data)

    def logits(self, x: Tensor) -> Tensor:
        features = self.embed(x)
        return self.among_current(self.head(features)) if self.training else _affine(features, self.aligned)

    def end_experience(self, data: ExperienceData) -> None:
        bias = self.head.weight.new_zeros(self.num_classes) if self.head.bias is None else self.head.bias
        for label in data.classes:
            features = torch.cat([self.embed(x) for x, _ in data.only(data.targets == label).batches(32)])
            centred = features - features.mean(0)
            self.centres[label] = features.mean(0)
            self.covariances[label] = centred.T @ centred / max(len(features) - 1, 1)
            self.trained[label] = torch.cat([self.head.weight[label], bias[label, None]])
        head = self.trained.clone().requires_grad_()
        if self.experience:
            minimise(lambda batch: self.alignment_loss(head, *batch), [head], _Draws(self), self.alignment)
        self.aligned = head.detach()

    def alignment_loss(self, head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of logits that are divided by their mean norm within an experience."""
        logits, members = _affine(features, head), self.experience_classes
        norms = torch.stack([logits[:, own].norm(dim=1) + 1e-7 for own in members]).mean(0)
        scaled = logits / norms[:, None] / _TEMPERATURE
        return F.cross_entropy(scaled.masked_fill(~members.any(0), -torch.inf), labels)


def _affine(features: Tensor, head: Tensor) -> Tensor:
    return F.linear(features, head[:, :-1], head[:, -1])


class _Draws:
    """Shuffled batches from the Gaussians of the classes so far, drawn anew in each epoch."""

    def __init__(self, model: SLCA) -> None:
        members, self.generator = model.experience_classes.cpu(), model.generator("draws", model.experience)
        self.classes, self.device = members.any(0).nonzero()[:, 0], model.device
        # The means of older classes are shortened, by up to a tenth.
        age = (members * torch.arange(1, len(members) + 1)[:, None]).amax(0) / len(members)
        self.centres = (model.centres.cpu() * (0.9 + 0.1 * age[:, None]))[self.classes]
        # A Cholesky factor would fail where float32 has rounded a covariance of low rank below zero.
        variances, axes = torch.linalg.eigh(model.covariances.cpu()[self.classes])
        self.roots = axes * (variances.clamp_min(0) + 1e-4).sqrt()[:, None]

    def __len__(self) -> int:
        return len(self.classes)

    def __iter__(self) -> Any:
        noise = torch.randn(len(self), _DRAWS, self.centres.shape[1], generator=self.generator)
        features = (self.centres[:, None] + noise.to(self.roots) @ self.roots.mT).flatten(0, 1)
        for rows in torch.randperm(len(features), generator=self.generator).split(_DRAWS):
            yield features[rows].to(self.device), self.classes[rows // _DRAWS].to(self.device)
