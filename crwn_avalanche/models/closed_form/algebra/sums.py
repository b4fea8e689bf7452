"""Sufficient statistics of labelled vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.devices import wide_device
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.models.closed_form.algebra.matrices import add_products


class SummedExamples(NamedTuple):
    """Distinct labelled vectors that are part of some ``ClassSums``, each ``copies`` times."""

    vectors: Tensor
    labels: Tensor
    copies: Tensor


class ClassSums(nn.Module):
    """Sums of vectors ``H`` with one-hot labels ``Y``, in float64. They add up over examples in any order.

    Args:
        products: ``none``; ``shared`` for ``HᵀH``; or ``by class`` for that of each class.

    Attributes:
        gram: ``(size, size)``, of which only the lower triangle is valid, or ``(classes, size, size)``.
        by_class: ``YᵀH``.
        counts: The examples of each class.
    """

    gram: Tensor
    by_class: Tensor
    counts: Tensor

    def __init__(self, size: int, classes: int, device: torch.device, products: str = "shared") -> None:
        super().__init__()
        shape = {"none": (0, 0), "shared": (size, size), "by class": (0, size, size)}[products]
        self.register_buffer("gram", torch.zeros(shape, dtype=torch.float64, device=wide_device(device)))
        self.register_buffer("by_class", self.gram.new_zeros(0, size))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.int64, device=self.gram.device))
        self.resize(classes)

    def resize(self, classes: int) -> None:
        if extra := classes - len(self.counts):
            size, own = self.by_class.shape[1], self.gram.ndim == 3
            check_memory(f"the sums of {classes:,} classes", 32 * classes * size ** (1 + own))
            self.by_class = F.pad(self.by_class, (0, 0, 0, extra))
            self.counts = F.pad(self.counts, (0, extra))
            self.gram = F.pad(self.gram, (0, 0, 0, 0, 0, extra)) if own else self.gram

    def add(self, vectors: Tensor, labels: Tensor, *, float32: bool = False) -> None:
        """Add a batch. With ``float32`` its products are taken in that type, which is twice as fast."""
        vectors, labels = vectors.detach().to(self.gram.device), labels.to(self.gram.device)
        self.resize(max(len(self.counts), int(labels.max()) + 1))
        wide = vectors.double()
        if self.gram.ndim == 3:
            for label in labels.unique().tolist():
                self.gram[label].addmm_(wide[labels == label].T, wide[labels == label])
        else:
            add_products(self.gram, vectors.float() if float32 else wide)
        self.by_class.index_add_(0, labels, wide)
        self.counts += labels.bincount(minlength=len(self.counts))

    def add_(self, other: "ClassSums") -> "ClassSums":
        """Add the sums of as many classes or fewer, in place."""
        for mine, theirs in zip(self.buffers(), other.buffers(), strict=True):
            mine[: len(theirs)] += theirs
        return self

    def neg_(self) -> "ClassSums":
        """Negate the sums in place, so that adding them takes their examples away."""
        for tensor in self.buffers():
            tensor.neg_()
        return self

    @property
    def means(self) -> Tensor:
        return self.by_class / self.counts.clamp_min(1)[:, None]

    def _apply(self, fn: Any, recurse: bool = True) -> "ClassSums":
        """Follow the model to another device but not to another type: ``model.float()`` would cost digits."""
        device = wide_device(fn(self.counts[:0]).device)
        return super()._apply(lambda tensor: tensor.to(device), recurse)

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.resize(len(state_dict.get(f"{prefix}counts", self.counts)))
        super()._load_from_state_dict(state_dict, prefix, *args)
