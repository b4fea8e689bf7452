"""A bounded sample of the examples that a model has learned, which is the same in any order of learning."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche.models.layers import take_shapes


class Sample(nn.Module):
    """The features of up to ``size`` distinct examples, shared evenly among the classes.

    Each class keeps those of its examples whose digests are lowest. More examples can only push one down that
    list, and more classes only shorten it, so no example that has been dropped is ever wanted again.

    Attributes:
        features: Results of the model's ``encode``, in float32.
        copies: How often each example has been learned.
    """

    features: Tensor
    labels: Tensor
    digests: Tensor
    copies: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("features", torch.zeros(0))
        for name in ("labels", "digests", "copies"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64))

    def with_batch(self, features: Tensor, labels: Tensor) -> "Sample":
        """Return the sample of this one's examples and the batch's."""
        if not self.size:
            return self
        features = features.float()
        labels = torch.cat([self.labels.cpu(), labels.cpu()])
        digests = torch.cat([self.digests.cpu(), _digests(features)])
        copies = torch.cat([self.copies.cpu(), torch.ones(len(features), dtype=torch.int64)])
        pairs, pair_of = torch.stack([labels, digests], 1).unique(dim=0, return_inverse=True)
        labels, digests = pairs.T.contiguous()  # sorted by label, and then by digest
        copies = torch.zeros_like(labels).index_add_(0, pair_of, copies)
        rows = torch.zeros_like(labels).scatter_reduce_(0, pair_of, torch.arange(len(pair_of)), "amax")
        rank_in_class = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        by_digest = digests.argsort(stable=True)
        kept = by_digest[rank_in_class[by_digest].argsort(stable=True)][: self.size].sort().values

        sample, device = Sample(self.size), self.labels.device
        sample.features = torch.cat([self.features, features.to(device)])[rows[kept].to(device)]
        sample.labels, sample.digests, sample.copies = (t[kept].to(device) for t in (labels, digests, copies))
        return sample

    def represents(self, counts: Tensor) -> bool:
        """Return whether it has at least half of the classes and examples that it would have of all ``counts``.

        It has fewer only in a model that was stored without a sample, and has learned little since.
        """
        classes, examples = (min(int(total), self.size) for total in (counts.count_nonzero(), counts.sum()))
        return 2 * len(self.labels.unique()) >= classes and 2 * int(self.copies.sum()) >= examples

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:  # type: ignore[override]
        take_shapes(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _digests(features: Tensor) -> Tensor:
    digests = (hashlib.sha256(row.data).digest()[:8] for row in features.contiguous().numpy(force=True))
    return torch.tensor([int.from_bytes(digest, "little", signed=True) for digest in digests])
