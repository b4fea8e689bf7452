"""Any of the models as a Lightning module."""

import dataclasses
import warnings
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from crwn_avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.benchmarks.loading import fit_router, labels_to_learn, task_labels_in
from crwn_avalanche.benchmarks.scenario import settle_scenario
from crwn_avalanche.data.batches import Batch, task_labels_of
from crwn_avalanche.errors import CRWNError, check_int
from crwn_avalanche.lit.datamodule import Share, StreamDataModule
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.features import FeatureCache, cached_origin
from crwn_avalanche.models.flynet import FlyNet
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.training import finish_training, start_training
from crwn_avalanche.recipes import Recipe, skip_gpu_probe
from crwn_avalanche.seam.datasets import with_task_labels
from crwn_avalanche.seeding import using_threads
from crwn_avalanche.storage.files import check_version
from crwn_avalanche.storage.model import build_model, describe_model, order_tasks

FORMAT_VERSION = 1


class CRWNModule(LightningModule):
    """Learns one task in each ``fit``, for as long as the ``Trainer`` says.

    It logs ``train/loss`` and, for ``val`` and ``test``, ``loss``, ``accuracy/mean`` and
    ``accuracy/task_000``, ... by task label.

    Args:
        model: ``FlyNet()`` by default.
        recipe: By default the model's.
        seed: Decides the order of examples in a ``StreamDataModule``. By default the model's seed.
        threads: CPU threads of each process. Results are the same bit for bit only at the same count.

    Attributes:
        task_labels: The tasks that the next ``fit`` trains. A ``StreamDataModule`` sets them; with a loader
            of your own, set them first.
    """

    def __init__(
        self,
        model: ContinualModel | dict[str, Any] | None = None,
        *,
        recipe: Recipe | dict[str, Any] | None = None,
        seed: int | None = None,
        threads: int = 1,
    ) -> None:
        super().__init__()
        # A checkpoint gives both as dicts: with objects in it, it could not be loaded without unpickling.
        built = (
            build_model(model)
            if isinstance(model, dict)
            else FlyNet(seed=seed or 0)
            if model is None
            else model
        )
        if not isinstance(built, ContinualModel):
            raise CRWNError(f"model must be a ContinualModel, such as FlyNet(), not {type(built).__name__}")
        check_int("threads", threads)
        self.model, self.threads = built, threads
        self.recipe = Recipe(**recipe) if isinstance(recipe, dict) else recipe or built.default_recipe
        self.seed = built.seed if seed is None else seed
        self.task_labels = [0]
        self.save_hyperparameters(self._description())
        self._features, self._guard = FeatureCache(), Guard()
        self._accuracy: dict[int, MulticlassAccuracy] = {}
        self._losses: Any = 0

    def forward(self, x: Tensor, task_labels: Tensor | int | None = None) -> Tensor:
        return self.model(x, task_labels)

    def setup(self, stage: str) -> None:
        """The task is added here, before DDP wraps the module: it would miss a parameter added later."""
        trainer, data = self.trainer, self._stream
        for experience in data.experiences if data else ():
            settle_scenario(self.model, experience)
            describe_data(self.model, experience, learning=stage == "fit")
        if stage != "fit":
            return
        limits = (trainer.global_step, trainer.max_steps), (trainer.current_epoch, trainer.max_epochs)
        if any(limit and 0 < limit <= done for done, limit in limits):
            raise CRWNError(
                "this Trainer has used up its steps, so a second fit would train nothing: make a new Trainer "
                "for each task, as fit_stream does"
            )
        if data:
            if any(labels_to_learn(self.model, e) != task_labels_in(e) for e in data.experiences):
                raise CRWNError(
                    "under Lightning, a router needs task labels in training: give the benchmark some "
                    "(return_task_id=True), or use the strategy CRWN(router=True)"
                )
            self.task_labels = data.task_labels
        with using_threads(self.threads):
            start_training(self.model, self.task_labels)
        self.model.train()

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.make_optimizer(start_training(self.model, self.task_labels))
        if self.device.type == "cpu":
            skip_gpu_probe(optimizer)
        total, first = (
            int(min(self.trainer.estimated_stepping_batches, 2**62)),
            self.model.task_labels == self.task_labels,
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.recipe.lr_factor(step, total, first)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if isinstance(batch, Batch) and batch[1].device == device:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with using_threads(self.threads):  # the forward and backward passes run inside this call
            super().optimizer_step(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch, weight, targets = self._unpack(batch)
        logits = self._features.logits(self.model, batch, task_labels_of(batch)).float()
        if not logits.requires_grad:
            raise CRWNError(
                f"the batch has no example of the tasks in training, {self.task_labels}: set task_labels"
            )
        loss = self.recipe.criterion(logits, targets) * weight
        if (penalty := self.model.penalty(self.task_labels)) is not None:
            loss = loss + penalty
        if len(self.task_labels) > 1 and self.trainer.world_size > 1:  # DDP waits for a gradient of each
            loss = loss + sum(
                0 * parameter.sum() for parameter in self.parameters() if parameter.requires_grad
            )
        self._guard.loss(loss)
        self.log("train/loss", loss, batch_size=len(targets))
        return loss

    def on_train_epoch_end(self) -> None:
        self._guard.settle()

    def on_train_end(self) -> None:
        finish_training(self.model, self.task_labels)

    def on_train_start(self) -> None:
        """The router comes first, so that validation reaches the task and every checkpoint has it."""
        if self.model.router is not None and self._stream:
            with using_threads(self.threads):
                for experience in self._stream.experiences:
                    fit_router(self.model, experience)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch, weight, targets = self._unpack(batch)
        if not weight:
            return
        labels = task_labels_of(batch)
        with using_threads(self.threads):
            logits = self._features.logits(self.model, batch, None if self.model.router else labels).float()
        logits = self.model.catalog.among_seen(logits)
        for label in [labels] if isinstance(labels, int) else labels.unique().tolist():
            rows = slice(None) if isinstance(labels, int) else labels == label
            self._accuracy_of(label).update(logits[rows].argmax(1), targets[rows])
        count = torch.full([], len(targets), device=self.device)
        self._losses = self._losses + torch.stack([self.recipe.criterion(logits, targets) * count, count])

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = self._description()
        checkpoint["crwn"] = {
            "format_version": FORMAT_VERSION,
            "tasks": self.model.task_labels,
            "metadata": self.model.metadata,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint["crwn"]
        check_version("this Lightning checkpoint", stored["format_version"], FORMAT_VERSION)
        self.model.metadata = stored["metadata"]
        order_tasks(self.model, stored["tasks"])

    @property
    def _stream(self) -> StreamDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, StreamDataModule) else None

    def _description(self) -> dict[str, Any]:
        parts = {"model": describe_model(self.model), "recipe": dataclasses.asdict(self.recipe)}
        return {**parts, "seed": self.seed, "threads": self.threads}

    def _unpack(self, given: Any) -> tuple[Any, float, Tensor]:
        batch, weight = (
            (given.batch, given.weight) if isinstance(given, Share) else (with_task_labels(given), 1.0)
        )
        if cached_origin(self.model, batch) is None:
            self._guard.inputs(batch[0])
        return batch, weight, self._guard.labels(batch[1], self.model.num_classes)

    def _accuracy_of(self, label: int) -> MulticlassAccuracy:
        """A metric object for each task: a shared one would mix their scores."""
        if label not in self._accuracy:
            metric = MulticlassAccuracy(self.model.num_classes, average="micro", validate_args=False)
            self._accuracy[label] = metric.to(self.device)
        return self._accuracy[label]

    def _log_scores(self, stage: str) -> None:
        self._guard.settle()
        seen: list[Any] = [list(self._accuracy)] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(seen, seen[0])
        labels = sorted({label for some in seen for label in some})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may have had no example
            scores = {
                f"{stage}/accuracy/task_{label:03}": self._accuracy_of(label).compute() for label in labels
            }
        scores[f"{stage}/accuracy/mean"] = torch.stack(list(scores.values())).mean()
        loss, count = self.trainer.strategy.reduce(
            self._losses + torch.zeros(2, device=self.device), reduce_op="sum"
        )
        self._accuracy, self._losses = {}, 0
        self.log_dict({**scores, f"{stage}/loss": loss / count}, sync_dist=True, reduce_fx="max")
