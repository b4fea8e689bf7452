"""Batches cut from tensors, in an order that depends on nothing but a seed and the epoch."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.seeding import derive_seed, generator, seeded
from crwn_avalanche._utils.torch_internals import write_count
from crwn_avalanche.data.tasks import TaskData

# Small batches are fetched several at once: for them, the calls cost more than the arithmetic.
_AHEAD_BATCHES = 8
_AHEAD_BYTES = 2**21


def order_seed(seed: int, labels: Sequence[int], visit: int) -> int:
    """Return the seed of one visit to a task: the same on any device, whatever was trained before."""
    return derive_seed(seed, "order", sorted(labels), visit)


def share_of(size: int, rank: int, ranks: int) -> slice:
    """Return a rank's rows of a batch. Nothing is padded, so there may be none."""
    return slice(size * rank // ranks, size * (rank + 1) // ranks)


class Order:
    """A batch sampler. With a ``seed``, every epoch is shuffled anew."""

    predictable = True  # whether rows may be asked for early, since they draw on no shared generator

    def __init__(self, size: int, batch_size: int, seed: int | None = None, drop_last: bool = False) -> None:
        self.size, self.batch_size, self.seed, self.drop_last = size, batch_size, seed, drop_last
        self.epoch = 0

    @property
    def sampler(self) -> "Order":
        """This object, since Lightning tells the epoch to a loader's ``batch_sampler.sampler``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    def rows(self, device: torch.device) -> Iterable[Tensor]:
        """Return the rows of each batch of the next epoch."""
        if self.seed is None:
            rows = torch.arange(self.size)
        else:
            rows = torch.randperm(self.size, generator=generator(self.seed, self.epoch))
        self.epoch += 1
        return rows.to(device).split(self.batch_size)[: len(self)]

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.rows(torch.device("cpu")):
            yield rows.tolist()


class ReplayOrder(Order):
    """An order in which each batch is followed by as many of the ``kept`` examples that lie after the ``size`` new."""

    def __init__(self, size: int, kept: int, batch_size: int, seed: int) -> None:
        super().__init__(size, batch_size, seed)
        self.kept = kept

    def rows(self, device: torch.device) -> Iterable[Tensor]:
        draws = generator(self.seed or 0, "replay", self.epoch)
        return [
            torch.cat([new, self.size + torch.randperm(self.kept, generator=draws)[: len(new)].to(device)])
            for new in super().rows(device)
        ]


class Batch(list):
    """A batch ``[x, y, task_labels]`` that knows which examples it holds, until somebody changes it.

    Given None for ``x``, it fetches that from the origin when somebody first asks.

    Attributes:
        unaugmented: For a batch of randomly transformed images, the batch that they were made from.
    """

    unaugmented: "Batch | None" = None

    def __init__(
        self, tensors: Sequence[Any], label: int | None = None, origin: tuple[TaskData, Tensor] | None = None
    ) -> None:
        super().__init__(tensors)
        self._label, self._origin = label, origin
        self._made = [(tensor, write_count(tensor)) for tensor in tensors]

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice) or position % len(self) == 0:
            self._fetch()
        return super().__getitem__(position)

    def __iter__(self) -> Iterator[Any]:
        self._fetch()
        return super().__iter__()

    def _fetch(self) -> None:
        if super().__getitem__(0) is None and self._origin:
            data, rows = self._origin
            self[0] = x = moved(data.inputs(rows), rows.device)
            self._made[0] = x, write_count(x)

    def _intact(self, position: int) -> bool:
        tensor, version = self._made[position]
        return super().__getitem__(position) is tensor and write_count(tensor) == version

    @property
    def origin(self) -> tuple[TaskData, Tensor] | None:
        """The data and the rows that ``x`` comes from."""
        return self._origin if self._intact(0) else None

    def part(self, rows: slice) -> "Batch":
        label, origin = task_labels_of(self), self.origin
        tensors = [None if tensor is None else tensor[rows] for tensor in super().__iter__()]
        return Batch(
            tensors, label if isinstance(label, int) else None, origin and (origin[0], origin[1][rows])
        )


def task_labels_of(batch: Sequence[Any]) -> Any:
    """Return a batch's task labels, as one number if the loader knows it, which spares a GPU a wait."""
    if isinstance(batch, Batch) and batch._label is not None and batch._intact(-1):
        return batch._label
    return batch[-1]


@dataclasses.dataclass
class ChainedTasks:
    """Several tasks' examples laid end to end, and the ``rows`` of them to use: all if that is None."""

    sources: list[TaskData]
    rows: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        first, *others = (source.targets for source in self.sources)
        targets = torch.cat([first, *others]) if others else first
        return targets if self.rows is None else targets[self.rows]


class Batches:
    """A loader of ``[x, y, task_labels]`` on ``device`` that does no work example by example.

    Args:
        lazy: Leave ``x`` unfetched until it is asked for. A model whose features are kept never asks.
    """

    def __init__(
        self,
        chained: ChainedTasks,
        task_labels: Tensor | int,
        order: Order,
        device: torch.device | str = "cpu",
        lazy: bool = False,
    ) -> None:
        self.chained, self.task_labels, self.device = chained, task_labels, torch.device(device)
        self.batch_sampler, self.lazy = order, lazy

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Batch]:
        chained, device = self.chained, self.device
        picked = None if chained.rows is None else chained.rows.to(device)
        targets = chained.targets.to(device)
        label = self.task_labels if isinstance(self.task_labels, int) else None
        labels = torch.as_tensor(self.task_labels, device=device).expand(len(targets))
        source, *others = chained.sources
        order, ahead = iter(self.batch_sampler.rows(device)), 1
        while group := list(itertools.islice(order, ahead)):
            rows, sizes = torch.cat(group), [len(part) for part in group]
            indices = rows if picked is None else picked[rows]
            inputs: Sequence[Tensor | None] = [None]
            if others or not self.lazy:
                x = self._from_several(indices) if others else source.inputs(indices)
                inputs = moved(x, device).split(sizes)
                if self.batch_sampler.predictable:
                    ahead = max(1, min(_AHEAD_BATCHES, len(group) * _AHEAD_BYTES // max(x.nbytes, 1)))
            columns = (tensor.split(sizes) for tensor in (targets[rows], labels[rows], indices))
            for *tensors, own in zip(inputs, *columns, strict=True):
                yield Batch(tensors, label, None if others else (source, own))

    def _from_several(self, indices: Tensor) -> Tensor:
        ordered, places = indices.sort()
        starts = torch.tensor([0, *map(len, self.chained.sources)], device=indices.device).cumsum(0)
        counts = torch.searchsorted(ordered, starts).diff().tolist()
        parts = zip(self.chained.sources, ordered.split(counts), starts, strict=False)
        inputs = [
            source.inputs(rows - start).to(indices.device) for source, rows, start in parts if len(rows)
        ]
        return torch.cat(inputs)[places.argsort()]


class AugmentedBatches:
    """A loader that augments every example anew in every epoch on the CPU, and moves it to ``device``.

    A shuffled order's seed decides the draws too, so they are the same on any device, in any process and after
    resuming. Without one they come from the global generators.
    """

    def __init__(
        self, batches: Batches, draw: Callable[[Tensor], Tensor], device: torch.device | str
    ) -> None:
        self.batches, self.draw, self.device = batches, draw, torch.device(device)
        self.batch_sampler = batches.batch_sampler

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        seed, epoch = self.batch_sampler.seed, self.batch_sampler.epoch
        for number, batch in enumerate(self.batches):
            with nullcontext() if seed is None else seeded(derive_seed(seed, "augmentation", epoch, number)):
                x = torch.stack([self.draw(example) for example in batch[0]])
            # Without an origin, so that no kept features stand in for these new images.
            drawn = Batch([moved(tensor, self.device) for tensor in (x, *batch[1:])], batch._label)
            drawn.unaugmented = batch
            yield drawn
