"""An Avalanche benchmark as Lightning data, one experience at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from crwn_avalanche.benchmarks.cataloguing import aligned
from crwn_avalanche.benchmarks.loading import check_not_empty, merged, task_labels_in
from crwn_avalanche.data.batches import Batch, order_seed, share_of
from crwn_avalanche.errors import CRWNError, check_int
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.seam.datasets import batches_of


class StreamDataModule(LightningDataModule):
    """Trains and validates on the experience at ``position``, and tests on all up to it.

    Batches are ``[x, y, task_labels]``, in the order that the Avalanche strategy would see. Several
    processes divide each batch between them, without padding.

    Args:
        batch_size: Over all processes. By default that of the module's recipe.
        seed: Decides the order of examples. By default the module's seed.
        joint: Train on all experiences up to ``position``, mixed together.
    """

    def __init__(
        self,
        benchmark: Any,
        *,
        position: int = 0,
        batch_size: int | None = None,
        eval_batch_size: int = 128,
        seed: int | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__()
        check_int("batch_size", 1 if batch_size is None else batch_size)
        check_int("eval_batch_size", eval_batch_size)
        self.benchmark, self.position, self.joint = benchmark, position, joint
        self.batch_size, self.eval_batch_size, self.seed = batch_size, eval_batch_size, seed

    @property
    def experiences(self) -> list[Any]:
        """The experiences in training."""
        stream = self.benchmark.train_stream
        if not 0 <= self.position < len(stream):
            raise CRWNError(f"position is {self.position}, but the stream has {len(stream)} experiences")
        return [
            self._aligned(stream[i]) for i in range(0 if self.joint else self.position, self.position + 1)
        ]

    @property
    def task_labels(self) -> list[int]:
        return sorted({label for experience in self.experiences for label in task_labels_in(experience)})

    def train_dataloader(self) -> Any:
        module, labels = getattr(self.trainer, "lightning_module", None), self.task_labels
        size = self.batch_size or getattr(getattr(module, "recipe", None), "batch_size", 128)
        seed = getattr(module, "seed", 0) if self.seed is None else self.seed
        visit = sum(task_labels_in(self.benchmark.train_stream[i]) == labels for i in range(self.position))
        experience = merged(self.experiences) if self.joint else self.experiences[0]
        return self._loader(experience, "train", size, order_seed(seed, labels, 0 if self.joint else visit))

    def val_dataloader(self) -> Any:
        stream = getattr(self.benchmark, "valid_stream", None)
        return [] if stream is None else self._loader(stream[self.position], "eval", self.eval_batch_size)

    def test_dataloader(self) -> list[Any]:
        seen = self.benchmark.test_stream[: self.position + 1]
        return [self._loader(experience, "eval", self.eval_batch_size) for experience in seen]

    def _aligned(self, experience: Any) -> Any:
        model = getattr(getattr(self.trainer, "lightning_module", None), "model", None)
        return aligned(model, experience) if isinstance(model, ContinualModel) else experience

    def _loader(self, experience: Any, transforms: str, size: int, seed: int | None = None) -> Any:
        check_not_empty(experience)
        device = "cpu" if self.trainer is None else self.trainer.strategy.root_device
        model = getattr(getattr(self.trainer, "lightning_module", None), "model", None)
        options: dict[str, Any] = {
            "seed": seed,
            "device": device,
            "lazy": getattr(model, "costly_encoding", False),
        }
        loader = batches_of(self._aligned(experience).dataset.with_transforms(transforms), size, **options)
        if self.trainer is None or self.trainer.world_size == 1:
            return loader
        return _Shares(loader, self.trainer.global_rank, self.trainer.world_size)


class Share:
    """One process's part of a batch. It is not a list, which Lightning would rebuild without its weight.

    Attributes:
        weight: What makes the mean over processes equal the mean over the batch. A process with no share
            gets one example of weight 0, since all must take part in the step.
    """

    def __init__(self, batch: Any, weight: float) -> None:
        self.batch, self.weight = batch, weight

    def __getitem__(self, position: int) -> Any:
        return self.batch[position]

    def to(self, device: torch.device, **options: Any) -> "Share":
        return (
            self if self.batch[1].device == device else Share([t.to(device) for t in self.batch], self.weight)
        )


class _Shares:
    def __init__(self, loader: Any, rank: int, ranks: int) -> None:
        self.loader, self.rank, self.ranks = loader, rank, ranks
        self.batch_sampler = loader.batch_sampler

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Share]:
        for batch in self.loader:
            rows = share_of(len(batch[1]), self.rank, self.ranks)
            weight = (rows.stop - rows.start) * self.ranks / len(batch[1])
            yield Share(
                (batch if isinstance(batch, Batch) else Batch(batch)).part(rows if weight else slice(1)),
                weight,
            )
