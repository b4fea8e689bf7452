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


def image_digests(inputs: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """Return an int64 digest of each of a model's inputs, which went through ``preprocessing``.

    Pixels are hashed as 16-bit levels. Each level of an 8-bit or 16-bit file falls on one of those exactly, so
    rounding in the normalisation cannot change the digest. Other inputs are hashed as float32.
    """
    values = inputs.detach().cpu().float()
    if preprocessing is not None and preprocessing.pixels:
        pixels = preprocessing.restore(values.reshape(-1, *preprocessing.shape))
        values = pixels.mul_(_WHITE).round_().int()
    hashes = b"".join(
        hashlib.sha256(each.data).digest()[:8] for each in values.flatten(1).contiguous().numpy()
    )
    return torch.from_numpy(np.frombuffer(hashes, "<i8").astype(np.int64))


@dataclasses.dataclass(frozen=True, eq=False)
class KnownImages:
    """The images that a model has learned: distinct pairs of a digest and a label, sorted.

    Attributes:
        digests: ``(n,)`` int64 on the CPU.
        labels: ``(n,)`` int32 on the CPU. Each is an output of the model, or ``UNLABELLED``.
    """

    digests: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    labels: Tensor = dataclasses.field(default_factory=lambda: torch.empty(0, dtype=torch.int32))

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def nbytes(self) -> int:
        return self.digests.nbytes + self.labels.nbytes

    def extended(self, digests: Tensor, labels: Tensor) -> "KnownImages":
        """Return a copy that knows these images too."""
        digests, labels = torch.cat([self.digests, digests]), torch.cat([self.labels, labels.cpu().int()])
        order = torch.from_numpy(np.lexsort((labels.numpy(), digests.numpy())))
        digests, labels = digests[order], labels[order]
        first = torch.ones(len(order), dtype=torch.bool)
        first[1:] = (digests[1:] != digests[:-1]) | (labels[1:] != labels[:-1])
        return KnownImages(digests[first], labels[first])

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
