"""What closed-form learners keep in place of examples."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.devices import wide_device
from crwn_avalanche._utils.errors import check_memory

_BLOCK = 512
_HOLD_EVERY = 5


class Sums(nn.Module):
    """Of vectors ``H`` and one-hot labels ``Y``, in float64. They add up over examples in any order.

    Args:
        products: ``none``; ``pooled`` for ``HᵀH``; or ``by class`` for that of each class.

    Attributes:
        gram: ``(size, size)``, of which only the lower triangle is kept up, or ``(classes, size, size)``.
        by_class: ``YᵀH``.
        counts: The examples of each class.
    """

    gram: Tensor
    by_class: Tensor
    counts: Tensor

    def __init__(self, size: int, classes: int, device: torch.device, products: str = "pooled") -> None:
        super().__init__()
        shape = {"none": (0, 0), "pooled": (size, size), "by class": (0, size, size)}[products]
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

    def make_room(self, labels: Tensor) -> None:
        self.resize(max(len(self.counts), int(labels.max()) + 1))

    def add(self, vectors: Tensor, labels: Tensor, *, rough: bool = False) -> None:
        """With ``rough``, one batch's products are taken in float32, which is twice as fast."""
        vectors, labels = vectors.detach().to(self.gram.device), labels.to(self.gram.device)
        wide = vectors.double()
        if self.gram.ndim == 3:
            for label in labels.unique().tolist():
                self.gram[label].addmm_(wide[labels == label].T, wide[labels == label])
        else:
            add_products(self.gram, vectors.float() if rough else wide)
        self.by_class.index_add_(0, labels, wide)
        self.counts += labels.bincount(minlength=len(self.counts))

    def merge(self, other: "Sums", sign: int = 1) -> "Sums":
        """Add or take away sums of as many classes or fewer, in place."""
        for mine, theirs in zip(self.buffers(), other.buffers(), strict=True):
            mine[: len(theirs)].add_(theirs, alpha=sign)
        return self

    @property
    def means(self) -> Tensor:
        return self.by_class / self.counts.clamp_min(1)[:, None]

    def _apply(self, fn: Any, recurse: bool = True) -> "Sums":
        """Follow the model to another device but not to another type: ``model.float()`` would cost digits."""
        device = wide_device(fn(self.counts[:0]).device)
        return super()._apply(lambda tensor: tensor.to(device), recurse)


def add_products(gram: Tensor, vectors: Tensor) -> None:
    """Add ``HᵀH`` to the lower triangle of ``gram``, at half the cost of the whole product."""
    with torch.autocast(vectors.device.type, enabled=False):
        for start in range(0, len(gram), _BLOCK):
            end = start + _BLOCK
            if gram.dtype == vectors.dtype:
                gram[start:end, :end].addmm_(vectors[:, start:end].T, vectors[:, :end])
            else:
                gram[start:end, :end] += vectors[:, start:end].T @ vectors[:, :end]


def symmetric(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).mT


def symmetric_product(lower: Tensor, columns: Tensor) -> Tensor:
    """``symmetric(lower) @ columns``, without a second matrix of that size."""
    result = torch.zeros(columns.shape, dtype=columns.dtype, device=columns.device)
    for start in range(0, len(lower), _BLOCK):
        rows = slice(start, start + _BLOCK)
        left = lower[rows, :start]
        result[rows] += left @ columns[:start] + symmetric(lower[rows, rows]) @ columns[rows]
        result[:start].addmm_(left.T, columns[rows])
    return result


@dataclasses.dataclass
class Portion:
    """The examples that have just been summed, while they can still be read. Nothing keeps them afterwards.

    Attributes:
        features: From rows to the result of the model's ``encode`` for them.
        labels: ``(n,)`` on the CPU.
    """

    features: Callable[[Tensor], Tensor]
    labels: Tensor

    @functools.cached_property
    def held(self) -> Tensor:
        """True for every fifth example of each class, from its second on: the same in any class order."""
        held = torch.zeros(len(self.labels), dtype=torch.bool)
        for label in self.labels.unique():
            held[(self.labels == label).nonzero()[1::_HOLD_EVERY, 0]] = True
        return held

    def held_rows(self, at_most: int | None = None) -> Tensor:
        rows = self.held.nonzero()[:, 0]
        if at_most is None or len(rows) <= at_most:
            return rows
        return rows[torch.linspace(0, len(rows) - 1, at_most).long()]
