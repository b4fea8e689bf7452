"""Checks for labels out of range and for values that are not finite, which do not synchronise a GPU."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError


class Guard:
    """Validates labels, inputs, losses and weights during training.

    On the CPU a check raises at once. On other devices its result stays there until ``settle`` is called.
    """

    def __init__(self) -> None:
        self._pending: dict[str, Tensor] = {}

    def labels(self, labels: Tensor, num_classes: int) -> Tensor:
        """Check that the labels are in range, and return them as int64, safe to index with."""
        if labels.ndim != 1 or labels.is_floating_point():
            raise CRWNError(
                f"labels must be whole numbers, one an example, not {labels.dtype} {[*labels.shape]}"
            )
        advice = (
            f"out of range for a model of {num_classes} classes (0 to {num_classes - 1}): set num_classes"
        )
        if not _immediate(labels):
            inside = labels.clamp(0, num_classes - 1)
            self._note(f"a label is {advice}", (inside != labels).any())
            return inside.long()
        values = labels.tolist()
        if values:
            for extreme in (min(values), max(values)):
                if not 0 <= extreme < num_classes:
                    raise CRWNError(f"the label {extreme} is {advice}")
        return labels if labels.dtype == torch.int64 else labels.long()

    def inputs(self, x: Tensor) -> None:
        self._finite(x.detach().sum(dtype=torch.float32), "the input holds NaN or infinity: check the data")

    def loss(self, loss: Tensor) -> None:
        self._finite(
            loss.detach().sum() if loss.ndim else loss.detach(),
            "the loss is NaN or infinite: try a lower learning rate",
        )

    def weights(self, tensors: Iterable[Tensor]) -> None:
        """Check that the weights are finite. This covers the last step, which no loss follows."""
        for tensor in tensors:
            self._finite(
                tensor.detach().sum(), "training made a weight NaN or infinite: try a lower learning rate"
            )

    def settle(self) -> None:
        """Raise the first error that was deferred on a device."""
        pending, self._pending = self._pending, {}
        for message, failed in pending.items():
            if failed:
                raise CRWNError(message)

    def _finite(self, value: Tensor, message: str) -> None:
        if not _immediate(value):
            self._note(message, ~value.isfinite())
        elif not math.isfinite(value):
            raise CRWNError(message)

    def _note(self, message: str, failed: Tensor) -> None:
        self._pending[message] = self._pending[message] | failed if message in self._pending else failed


def _immediate(tensor: Tensor) -> bool:
    return tensor.is_cpu
