"""Recognising an image that a model has learned, by 64 bits of a hash."""

import dataclasses
import hashlib

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche.data.preprocessing import Preprocessing

# The label of an image that was learned before labels were kept.
UNLABELLED = -1
_WHITE = 2**16 - 1


def image_keys(images: Tensor) -> list[bytes]:
    """Return 16 bytes of a hash of each image's values as float32. The feature store finds images by them."""
    return _hashes(images.float())


def pixel_keys(pixels: Tensor) -> list[bytes]:
    """Return such keys for values from 0 to 1, as 16-bit levels, so that no device's arithmetic shows.

    Each level of an 8-bit or 16-bit file falls on one of those exactly.
    """
    return _hashes((pixels.float() * _WHITE).round_().int())


def _hashes(values: Tensor) -> list[bytes]:
    return [hashlib.sha256(each.data).digest()[:16] for each in values.contiguous().numpy(force=True)]


def image_digests(inputs: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """Return an int64 digest of each of a model's inputs, which went through ``preprocessing``.

    It is the first half of the image's key, so a model's digests also find its images in the feature store.
    """
    values = inputs.detach().cpu().float()
    if preprocessing is not None and preprocessing.pixels:
        keys = pixel_keys(preprocessing.restore(values.reshape(-1, *preprocessing.shape)))
    else:
        keys = image_keys(values)
    return torch.from_numpy(np.frombuffer(b"".join(key[:8] for key in keys), "<i8").astype(np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class KnownImages:
    """The images that a model has learned: distinct pairs of a digest and a label, sorted.

    Attributes:
        digests: ``(n,)`` int64 on the CPU.
        labels: ``(n,)`` int32 on the CPU. Each is an output of the model, or ``UNLABELLED``.
        centroids: The same shape and type: which of its class's centroids holds each image. Empty for other models.
    """

    digests: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    labels: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.int32))
    centroids: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.int32))

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: Tensor) -> "KnownImages":
        centroids = self.centroids[rows] if len(self.centroids) else self.centroids
        return KnownImages(self.digests[rows], self.labels[rows], centroids)

    @property
    def nbytes(self) -> int:
        return self.digests.nbytes + self.labels.nbytes + self.centroids.nbytes

    def has(self, digests: Tensor) -> Tensor:
        return torch.isin(digests, self.digests)

    def extended(self, digests: Tensor, labels: Tensor, centroids: Tensor | None = None) -> "KnownImages":
        """Return a copy that knows these images too."""
        joined = KnownImages(
            torch.cat([self.digests, digests]),
            torch.cat([self.labels, labels.cpu().int()]),
            self.centroids if centroids is None else torch.cat([self.centroids, centroids.int()]),
        )
        joined = joined[torch.from_numpy(np.lexsort((joined.labels.numpy(), joined.digests.numpy())))]
        first = torch.ones(len(joined), dtype=torch.bool)
        first[1:] = (joined.digests[1:] != joined.digests[:-1]) | (joined.labels[1:] != joined.labels[:-1])
        return joined[first]

    def labels_of(self, inputs: Tensor, preprocessing: Preprocessing | None) -> list[set[int]]:
        """Return the labels that each input was learned under: none for a new one, several in noisy data."""
        found: list[set[int]] = [set() for _ in inputs]
        # An image that was learned while the model did not know its preprocessing is known by its float32 values.
        for digests in (image_digests(inputs, preprocessing), image_digests(inputs, None)):
            starts, ends = (
                torch.searchsorted(self.digests, digests, side=side) for side in ("left", "right")
            )
            for labels, start, end in zip(found, starts.tolist(), ends.tolist(), strict=True):
                labels.update(self.labels[start:end].tolist())
        return found
