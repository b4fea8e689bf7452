"""Accumulating the scores of a validation or a test over batches and processes."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor


class EpochScores:
    """The summed loss, the right answers and the examples of each task, by its label or position."""

    def __init__(self) -> None:
        self._sums: dict[int, Any] = {}

    def add(self, label: int, logits: Tensor, targets: Tensor, loss: Tensor) -> None:
        """Count some examples of one task, whose mean loss is ``loss``."""
        count, right = len(targets), (logits.argmax(1) == targets).sum()
        sums = torch.stack([loss * count, right, loss.new_full([], count)])
        self._sums[label] = self._sums.get(label, 0) + sums

    def gathered(self, trainer: Trainer) -> dict[int, Tensor]:
        """Return the three sums of each label, over all processes. A process may have seen none of a task."""
        parts: list[Any] = [{label: sums.cpu() for label, sums in self._sums.items()}] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(parts, parts[0])
        labels = sorted({label for part in parts for label in part})
        return {
            label: torch.stack([part[label] for part in parts if label in part]).sum(0) for label in labels
        }

    def by_tag(self, trainer: Trainer, stage: str) -> dict[str, float]:
        """Return what is logged for ``val`` or ``test``."""
        sums = {label: values.tolist() for label, values in self.gathered(trainer).items()}
        scores = {f"{stage}/accuracy/task_{label:03}": right / n for label, (_, right, n) in sums.items()}
        loss, right, count = map(sum, zip(*sums.values(), strict=True))
        scores |= {
            f"{stage}/accuracy/mean": sum(scores.values()) / len(scores),
            f"{stage}/loss": loss / count,
        }
        # Validation has only the experience in training, and not all that were seen.
        return scores | {"test/accuracy/seen": right / count} if stage == "test" else scores
