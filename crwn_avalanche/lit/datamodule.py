"""An Avalanche benchmark as Lightning data, one experience at a time."""

from typing import Any

import torch
from avalanche.benchmarks import CLScenario
from lightning.pytorch import LightningDataModule
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.avalanche.benchmarks.cataloguing import aligned
from crwn_avalanche.avalanche.benchmarks.loading import check_not_empty, data_of, merged, task_labels_in
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.data.batches import Order, ReplayOrder, order_seed
from crwn_avalanche.lit.loader import Bookmark, TrainerLoader
from crwn_avalanche.models.base import ContinualModel


class StreamDataModule(LightningDataModule):
    """Trains and validates on the experience at ``position``, and tests and predicts on all up to it.

    Batches are ``[x, y, task_labels]``, in the order that the Avalanche strategy would see. Several
    processes divide each batch between them, without padding.

    Args:
        benchmark: Any of Avalanche's, or of this package's.
        position: By default 0, or that of the checkpoint which the ``Trainer`` is given. A ``fit`` that
            resumes always goes to its checkpoint's.
        batch_size: Over all processes. By default that of the module's recipe.
        eval_batch_size: The same for validation, tests and prediction.
        seed: Decides the order of examples. By default the module's seed.
        joint: Train on all experiences up to ``position``, mixed together.
        replay: The size of a buffer of earlier experiences' examples, shared equally among their classes. Each
            batch gets as many of them as it has new ones.
    """

    def __init__(
        self,
        benchmark: CLScenario,
        *,
        position: int | None = None,
        batch_size: int | None = None,
        eval_batch_size: int = 128,
        seed: int | None = None,
        joint: bool = False,
        replay: int = 0,
    ) -> None:
        super().__init__()
        check_int("batch_size", 1 if batch_size is None else batch_size)
        check_int("eval_batch_size", eval_batch_size)
        check_int("replay", replay, 0)
        if replay and joint:
            raise CRWNError("joint training has all earlier examples, so there is nothing to replay")
        self.benchmark, self._position, self.joint, self.replay = benchmark, position, joint, replay
        self._batch_size, self.eval_batch_size, self.seed = batch_size, eval_batch_size, seed
        self._bookmark = Bookmark(self.position)
        self._limit_val_batches: float | None = None

    @property
    def position(self) -> int:
        """The place in the stream of the experience in hand, from 0."""
        return self._position or 0

    @position.setter
    def position(self, position: int) -> None:
        self._position = position

    @property
    def batch_size(self) -> int | None:
        """The size of a training batch. ``Tuner.scale_batch_size`` starts from it, and sets it."""
        return self._batch_size or getattr(self._of_module("recipe"), "batch_size", None)

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._batch_size = size

    @property
    def experiences(self) -> list[Any]:
        """The experiences in training."""
        self._check_position()
        positions = range(0 if self.joint else self.position, self.position + 1)
        return [self._aligned(self.benchmark.train_stream[i]) for i in positions]

    @property
    def task_labels(self) -> list[int]:
        """The tasks in training."""
        return sorted({label for experience in self.experiences for label in task_labels_in(experience)})

    def setup(self, stage: str) -> None:
        if stage != "fit" or self.trainer is None:
            return
        self._check_position()
        if not self.trainer.global_step or self._bookmark.position != self.position:
            self._bookmark = Bookmark(self.position)
        if self.val_dataloader() == []:  # Lightning warns of an empty loader, and of a missing one too
            self._limit_val_batches, self.trainer.limit_val_batches = self.trainer.limit_val_batches, 0

    def teardown(self, stage: str) -> None:
        if self.trainer is not None and self._limit_val_batches is not None:
            self.trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def on_exception(self, exception: BaseException) -> None:
        StreamDataModule.teardown(self, "fit")

    def train_dataloader(self) -> Any:
        experience, size, seed = self._in_training(), self.batch_size or 128, self._order_seed()
        if self._of_module("rests"):  # the model reads the data by itself
            return self._loader(experience, "eval", 1, rows=[0])
        if not (self.replay and self.position):
            return self._loader(experience, "train", size, seed)
        earlier = [self._aligned(self.benchmark.train_stream[i]) for i in range(self.position)]
        count, kept = len(experience.dataset), self._buffer(earlier)
        rows = [*range(count), *(count + kept).tolist()]
        order = ReplayOrder(count, len(kept), size, seed)
        return self._loader(merged([experience, *earlier]), "train", size, rows=rows, order=order)

    def _in_training(self) -> Any:
        return merged(self.experiences) if self.joint else self.experiences[0]

    def _buffer(self, earlier: list[Any]) -> Tensor:
        """Return the buffer's rows in these experiences, laid end to end.

        It follows from the seed alone, so no checkpoint has to hold it. Each example has a fixed random priority, and
        a class keeps its highest, so that an example that has left the buffer does not come back.
        """
        targets = [data_of(experience, torch.device("cpu")).targets for experience in earlier]
        draws = (generator(self._seed(), "buffer", place) for place in range(len(targets)))
        order = torch.cat(
            [torch.rand(len(own), generator=each) for own, each in zip(targets, draws, strict=True)]
        ).argsort()
        labels, places = torch.cat(targets)[order], torch.zeros_like(order)
        for label in labels.unique():
            places[labels == label] = torch.arange(int((labels == label).sum()))
        return order[places.argsort(stable=True)[: self.replay]].sort().values

    def val_dataloader(self) -> Any:
        stream = getattr(self.benchmark, "valid_stream", None)
        return [] if stream is None else self._loader(stream[self.position], "eval", self.eval_batch_size)

    def test_dataloader(self) -> list[Any]:
        seen = self.benchmark.test_stream[: self.position + 1]
        return [self._loader(experience, "eval", self.eval_batch_size) for experience in seen]

    def predict_dataloader(self) -> list[Any]:
        return self.test_dataloader()

    @property
    def _last(self) -> int:
        return len(self.benchmark.train_stream) - 1

    def _check_position(self) -> None:
        if not 0 <= self.position <= self._last:
            raise CRWNError(f"position is {self.position}, but the stream has {self._last + 1} experiences")

    def _return_to(self, position: int | None, labels: list[int], batches: int) -> None:
        """Go to where a checkpoint was taken. One that names no position is placed by its tasks."""
        if position is None and not set(labels) <= set(self.task_labels):
            stream = self.benchmark.train_stream
            position = next((i for i, part in enumerate(stream) if task_labels_in(part) == labels), None)
        self.position = self.position if position is None else position
        if not set(labels) <= set(self.task_labels):
            raise CRWNError(
                f"the checkpoint was taken in the tasks {labels}, but experience {self.position} of this "
                f"benchmark has the tasks {self.task_labels}: resume with the data that it was trained on"
            )
        self._bookmark.position, self._bookmark.batches = self.position, batches

    def _order_seed(self) -> int:
        labels = self.task_labels
        visit = sum(task_labels_in(self.benchmark.train_stream[i]) == labels for i in range(self.position))
        return order_seed(self._seed(), labels, 0 if self.joint else visit)

    def _seed(self) -> int:
        return (self._of_module("seed") or 0) if self.seed is None else self.seed

    def _of_module(self, name: str) -> Any:
        return getattr(getattr(self.trainer, "lightning_module", None), name, None)

    def _aligned(self, experience: Any) -> Any:
        model = self._of_module("model")
        return aligned(model, experience) if isinstance(model, ContinualModel) else experience

    def _loader(
        self,
        experience: Any,
        transforms: str,
        size: int,
        seed: int | None = None,
        rows: list[int] | None = None,
        order: Order | None = None,
    ) -> Any:
        check_not_empty(experience)
        dataset = self._aligned(experience).dataset
        dataset = (dataset if rows is None else dataset.subset(rows)).with_transforms(transforms)
        if self.trainer is None:
            return batches_of(dataset, size, seed=seed, order=order)
        lazy = getattr(self._of_module("model"), "costly_encoding", False)
        loader = batches_of(
            dataset, size, seed=seed, device=self.trainer.strategy.root_device, lazy=lazy, order=order
        )
        return TrainerLoader(loader, dataset, self.trainer, self._bookmark if transforms == "train" else None)
