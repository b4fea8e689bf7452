"""Any of the models as a Lightning module."""

import contextlib
import dataclasses
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from crwn_avalanche._utils.devices import without_tf32
from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche._utils.torch_internals import skip_gpu_probe
from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.loading import data_of, labels_to_learn, task_labels_in
from crwn_avalanche.avalanche.benchmarks.scenario import settle_scenario
from crwn_avalanche.avalanche.datasets import with_task_labels
from crwn_avalanche.data.batches import task_labels_of
from crwn_avalanche.data.digests import KnownImages
from crwn_avalanche.data.options import SCENARIOS
from crwn_avalanche.lit.callbacks import CallbackMemory
from crwn_avalanche.lit.closed_form import learn_experience
from crwn_avalanche.lit.datamodule import StreamDataModule
from crwn_avalanche.lit.fit import Fit, check_trainer
from crwn_avalanche.lit.internals import logged_steps
from crwn_avalanche.lit.loader import Bookmark, Shard
from crwn_avalanche.lit.scoring import EpochScores
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.contexts.flynet import FlyNet
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.networks.shared import SharedNet, as_continual
from crwn_avalanche.models.phases import head_of, is_first_task, start_training
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.routing.router import as_router
from crwn_avalanche.storage.files import check_version
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_lightning, upgrade_model
from crwn_avalanche.storage.model import describe_model, order_tasks, rebuild_model
from crwn_avalanche.training.features import FeatureCache, cached_origin


class CRWNModule(LightningModule):
    """Learns one task in each ``fit``, for as long as the ``Trainer`` says.

    It logs ``train/loss`` and, for ``val`` and ``test``, ``loss``, ``accuracy/mean`` and
    ``accuracy/task_000``, ... by task label. ``test/accuracy/seen`` is over all test examples.
    A ``fit`` that refuses its input leaves the model as it was.

    Args:
        model: ``FlyNet()`` by default. A plain ``nn.Module`` is trained in place, as a ``SharedNet``. A closed-form
            model learns its experience in one step, and the recipe is then its adapter's.
        recipe: By default the model's. A dict changes only the keys that it has.
        seed: Decides the order of examples in a ``StreamDataModule``. By default the model's seed.
        threads: CPU threads of each process. Results are the same bit for bit only at the same count.
        router: True, or a ``Router``'s arguments, to evaluate without task labels.
        scenario: ``task``, ``domain`` or ``class``, for a benchmark that does not name one itself.
        extend_tasks: Let a learned task go on with other data that a ``StreamDataModule`` has under its label. By
            default that is refused, since it overwrites the task.

    Attributes:
        task_labels: The tasks that the next ``fit`` trains. A ``StreamDataModule`` sets them; with a loader
            of your own, set them first.
    """

    def __init__(
        self,
        model: nn.Module | dict[str, Any] | None = None,
        *,
        recipe: dict[str, Any] | Recipe | None = None,
        seed: int | None = None,
        threads: int = 1,
        router: bool | dict[str, Any] = False,
        scenario: str | None = None,
        extend_tasks: bool = False,
    ) -> None:
        super().__init__()
        # A checkpoint gives both as dicts: with objects in it, it could not be loaded without unpickling.
        if isinstance(model, dict) and "class" in model:
            model = rebuild_model(upgrade_model(model))
        model = FlyNet(seed=seed or 0) if model is None else as_continual(model, seed)
        check_int("threads", threads)
        check_choice("scenario", scenario or "task", SCENARIOS)
        if router is not False and model.router is None:
            model.router = as_router(router)
        # DDP and the Trainer's count of steps need something to optimise, even in a fit without gradients.
        may_rest = isinstance(model, ClosedFormModel) or model.needs_boundaries
        self.idle = nn.Parameter(torch.zeros(())) if may_rest else None
        self.model, self.threads, self._scenario = model, threads, scenario
        self.recipe = recipe if isinstance(recipe, Recipe) else _changed(model.default_recipe, recipe or {})
        self.seed = model.seed if seed is None else seed
        self.task_labels, self.extend_tasks = [0], extend_tasks
        self.save_hyperparameters(self._description())
        self._features, self._guard, self._callbacks = FeatureCache(), Guard(), CallbackMemory()
        self._scores = EpochScores()
        self._fit: Fit | None = None  # the one that is running
        self._bookmark: Bookmark | None = None  # of the latest fit on a stream
        self._steps = 0  # of all fits so far
        self._first_task = False  # whether the latest fit is on that
        self._rows: dict[int, dict[int, float]] = {}  # of the accuracy matrix, which `fit_stream` measures

    @property
    def lr(self) -> float:
        """The recipe's learning rate. Setting it, as ``Tuner.lr_find`` does, sets the first task's too."""
        return self.recipe.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self.recipe = self.recipe.replace(lr=rate, first_task_lr=None)
        self.hparams["recipe"] = dataclasses.asdict(self.recipe)

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers get, with the rate that a finder has chosen."""
        initial = super().hparams_initial
        initial["recipe"] = dataclasses.asdict(self.recipe)
        return initial

    @property
    def rests(self) -> bool:
        """Whether the present fit has nothing for gradients to train. It then takes one step, which changes nothing."""
        return isinstance(self.model, ClosedFormModel) or (
            self.idle is not None and not self.model.shared_parameters()
        )

    def forward(self, x: Tensor, task_labels: Tensor | int | None = None) -> Tensor:
        """Return logits ``(batch, classes)`` for a batch, given one task label or one for each input."""
        return self.model(x, task_labels)

    def setup(self, stage: str) -> None:
        """Check the data and add the task, before DDP wraps the module: it would miss a parameter added later."""
        trainer, data = self.trainer, self._stream
        self._guard, self._scores, self._fit = Guard(), EpochScores(), None
        logged_steps(trainer, at_least=self._steps)
        if stage != "fit":
            self._meet_experiences(learning=False)
            return
        self.task_labels = data.task_labels if data else self.task_labels
        self._bookmark = data._bookmark if data else None
        check_trainer(trainer, self._task)
        self._fit = Fit.attached_to(trainer, self.model)
        self._meet_experiences(learning=True)
        if data and any(labels_to_learn(self.model, e) != task_labels_in(e) for e in data.experiences):
            raise CRWNError(
                "under Lightning, a router needs task labels in training: give the benchmark some "
                "(return_task_id=True), or use the strategy CRWN(router=True)"
            )
        self._callbacks.prepare(trainer, self.model, self._task)
        self._first_task = is_first_task(self.model, self.task_labels)
        self._fit.begin(self)

    def configure_optimizers(self) -> Any:
        if self.idle is not None and self.rests:
            return torch.optim.SGD([self.idle], lr=0)
        optimizer = self.recipe.make_optimizer(
            start_training(self.model, self.task_labels), head_of(self.model, self.recipe)
        )
        skip_gpu_probe(optimizer)
        first, rate, spent = self._first_task, self.lr, self.trainer.global_step

        def factor(step: int) -> float:
            """Return the rate's factor, from a rate and a budget that Lightning's finders may yet change."""
            total = int(min(self.trainer.estimated_stepping_batches, 2**62)) - spent if step else 1
            return self.recipe.lr_factor(step, total, first) * (self.lr / rate)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        with (
            using_threads(self.threads),
            without_tf32(),
        ):  # the forward and backward passes run inside this call
            super().optimizer_step(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.idle is not None and self.rests:
            # A further epoch must not count the examples again.
            if isinstance(self.model, ClosedFormModel) and self._stream and not self.trainer.global_step:
                data = data_of(self._stream._in_training(), self.device)
                learn_experience(self.model, data, self.recipe, self.seed, self.trainer)
            return 0 * self.idle
        batch, weight, targets = self._unpack(batch)
        logits = self._features.logits(self.model, batch, task_labels_of(batch)).float()
        if not logits.requires_grad:
            raise CRWNError(
                f"the batch has no example of the tasks in training, {self.task_labels}: set task_labels"
            )
        loss = self.recipe.criterion(logits, targets) * weight
        if (penalty := self.model.penalty(self.task_labels)) is not None:
            loss = loss + penalty
        # DDP waits for a gradient of each parameter.
        if (len(self.task_labels) > 1 or isinstance(self.model, SharedNet)) and self.trainer.world_size > 1:
            loss = loss + sum(
                0 * parameter.sum() for parameter in self.parameters() if parameter.requires_grad
            )
        if not (self._fit and self._fit.is_set_aside(self.trainer)):  # a finder's trial may diverge
            self._guard.loss(loss)
        self._guard.settle()  # on every step, so that no update and no checkpoint ever has a bad batch in it
        self.log("train/loss", loss, batch_size=len(targets))
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch, weight, targets = self._unpack(batch)
        if not weight:
            return
        labels = task_labels_of(batch)
        logits = self._answer(batch, labels)
        for label in [labels] if isinstance(labels, int) else labels.unique().tolist():
            rows = slice(None) if isinstance(labels, int) else labels == label
            loss = self.recipe.criterion(logits[rows], targets[rows])
            self._scores.add(label, logits[rows], targets[rows], loss)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return logits ``(batch, classes)`` as a test sees them, for ``x``, ``(x, y)`` or ``(x, y, task_labels)``."""
        batch, weight = self._checked([batch] if isinstance(batch, Tensor) else batch)
        self._guard.settle()
        return self._answer(batch, task_labels_of(batch) if len(batch) > 2 else None)[: None if weight else 0]

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = self._description()
        bookmark, trainer = self._bookmark, self.trainer
        # An exception may come between the serving of a batch and its step.
        batch: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        checkpoint["crwn"] = {
            "format_version": FORMAT_VERSION,
            "tasks": self.model.task_labels,
            "metadata": self.model.metadata,
            "training": list(self.task_labels),
            "position": bookmark.position if bookmark else None,
            "batches": bookmark.batches - (batch.ready - batch.processed) if bookmark else 0,
            "stopped": bool(trainer.should_stop),
            "steps": logged_steps(trainer, at_least=self._steps),
            "accuracy": self._rows,
            "extend_tasks": self.extend_tasks,
            "first_task": self._first_task,
            "images": vars(self.model.image_digests),
        }
        if self._fit:
            self._fit.has_saved = True

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_version("this Lightning checkpoint", checkpoint["crwn"]["format_version"], FORMAT_VERSION)
        stored, data, model = upgrade_lightning(checkpoint), self._stream, self.model
        if self.idle is not None:
            checkpoint["state_dict"].setdefault("idle", self.idle.detach())
        if data and self._fit:
            data._return_to(stored["position"], stored["training"], stored["batches"])
        elif data and data._position is None and stored["position"]:
            data.position = min(stored["position"], data._last)
        if self._fit and self._fit.has_saved:  # a finder takes back its trials
            return
        if self._fit:  # `setup` comes before the checkpoint, and may have begun another task
            self._fit.undo()
            self.task_labels = data.task_labels if data else stored["training"]
            self.extend_tasks |= stored["extend_tasks"]
        for label in set(model.task_labels) - set(stored["tasks"]):
            model._drop_task(label)
        model.metadata, model.image_digests = stored["metadata"], KnownImages(**stored.get("images", {}))
        self._first_task = stored.get("first_task", stored["tasks"] == stored["training"])
        if model.backbone is not None:
            model.backbone.restore(upgrade_model(checkpoint["hyper_parameters"]["model"])["network"])
        order_tasks(model, stored["tasks"])
        self._steps, self._rows = stored["steps"], stored["accuracy"]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        if self._fit and not self._fit.begun:  # Lightning has no hook between this and DDP's wrapping
            self._meet_experiences(learning=True)  # which `setup` checked against the model as it was
            self._fit.begin(self, afresh=True)
        elif self._stream and self.trainer.state.status == "running" and not self._fit:
            self._meet_experiences(learning=False)
        return result

    @property
    def _stream(self) -> StreamDataModule | None:
        with contextlib.suppress(RuntimeError):  # there is no Trainer
            if isinstance(data := getattr(self.trainer, "datamodule", None), StreamDataModule):
                return data
        return None

    @property
    def _task(self) -> tuple:
        """What tells one fit's task from another's. Experiences may share a label."""
        return self._stream and self._stream.position, *self.task_labels

    def _meet_experiences(self, learning: bool) -> None:
        """Check the experiences in hand against the model's catalog, and enter them in it."""
        mixed: list[int] = []  # joint training learns the experiences of one label as one task
        for experience in self._stream.experiences if self._stream else []:
            settle_scenario(self.model, experience, self._scenario)
            describe_data(self.model, experience, learning=learning, extended=self.extend_tasks or mixed)
            mixed += task_labels_in(experience)

    def _answer(self, batch: Any, labels: Tensor | int | None) -> Tensor:
        with using_threads(self.threads), without_tf32():
            logits = self._features.logits(self.model, batch, None if self.model.router else labels).float()
        return self.model.catalog.among_seen(logits)

    def _description(self) -> dict[str, Any]:
        parts = {"model": describe_model(self.model), "recipe": dataclasses.asdict(self.recipe)}
        return {**parts, "seed": self.seed, "threads": self.threads, "extend_tasks": self.extend_tasks}

    def _checked(self, given: Any) -> tuple[Any, float]:
        batch, weight = (given.batch, given.weight) if isinstance(given, Shard) else (given, 1.0)
        if cached_origin(self.model, batch) is None:
            self._guard.inputs(batch[0])
        return batch, weight

    def _unpack(self, given: Any) -> tuple[Any, float, Tensor]:
        batch, weight = self._checked(given)
        return with_task_labels(batch), weight, self._guard.labels(batch[1], self.model.num_classes)

    def _log_scores(self, stage: str) -> None:
        self._guard.settle()
        scores, self._scores = self._scores.by_tag(self.trainer, stage), EpochScores()
        self.log_dict(scores, sync_dist=True, reduce_fx="max")


def _changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    keys = [field.name for field in dataclasses.fields(Recipe)]
    for key in changes:
        check_choice("a key of recipe", key, keys)
    return recipe.replace(**changes)
