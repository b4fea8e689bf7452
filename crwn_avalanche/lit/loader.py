"""Loaders for a ``Trainer``, whose batches move between devices, divide among processes, and resume."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer

from crwn_avalanche.data.batches import Batch, share_of, task_labels_of


class _Whole(Batch):
    """A batch with a ``to``, without which Lightning would rebuild the list and lose its origin."""

    def to(self, device: torch.device, **options: Any) -> Any:
        return self if self[1].device == device else [tensor.to(device) for tensor in self]


class Shard:
    """One process's part of a batch. It is not a list, which Lightning would rebuild without its weight.

    Attributes:
        weight: What makes the mean over processes equal the mean over the batch. A process with no part
            gets one example of weight 0, since all must take part in the step.
        total: The size of the whole batch.
    """

    def __init__(self, batch: Any, weight: float, total: int) -> None:
        self.batch, self.weight, self.total = batch, weight, total

    def __getitem__(self, position: int) -> Any:
        return self.batch[position]

    def to(self, device: torch.device, **options: Any) -> "Shard":
        if self.batch[1].device == device:
            return self
        return Shard([tensor.to(device) for tensor in self.batch], self.weight, self.total)


@dataclasses.dataclass
class Bookmark:
    """How many batches of the experience at ``position`` have been trained on."""

    position: int
    batches: int = 0


class TrainerLoader:
    """Yields this process's part of each batch of ``loader``. With a ``bookmark``, training goes on from there."""

    def __init__(self, loader: Any, dataset: Any, trainer: Trainer, bookmark: Bookmark | None) -> None:
        self.loader, self.trainer, self.bookmark = loader, trainer, bookmark
        self.batch_sampler = loader.batch_sampler
        self.dataset = dataset  # its length is where the search for a batch size ends

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.bookmark is None or not self.trainer.training:
            yield from map(self._own_part, self.loader)
            return
        # Lightning's own count of epochs slips when it resumes under a limit of steps.
        epoch, done = divmod(self.bookmark.batches, int(min(len(self), self.trainer.num_training_batches)))
        self.batch_sampler.set_epoch(epoch)
        for batch in itertools.islice(self.loader, done, None):
            self.bookmark.batches += 1
            yield self._own_part(batch)

    def state_dict(self) -> dict[str, Any]:
        """Return nothing: having this method tells Lightning that the loader resumes.

        The module stores the bookmark, because Lightning restores a loader only if nothing has asked for it before.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _own_part(self, batch: Any) -> Any:
        size, ranks = len(batch[1]), self.trainer.world_size
        if ranks > 1:
            rows = share_of(size, self.trainer.global_rank, ranks)
            weight = (rows.stop - rows.start) * ranks / size
            whole = batch if isinstance(batch, Batch) else Batch(batch)
            return Shard(whole.part(rows if weight else slice(1)), weight, size)
        if not isinstance(batch, Batch):
            return batch
        label = task_labels_of(batch)
        # The list's own iterator leaves inputs that nobody has asked for unfetched.
        return _Whole([*list.__iter__(batch)], label if isinstance(label, int) else None, batch.origin)
