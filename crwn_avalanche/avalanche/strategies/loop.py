"""Avalanche's loop over one experience, with our batches, optimiser and checks in its places."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from lightning.fabric import Fabric
from torch import Tensor, nn

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.avalanche.datasets import batches_of, sped_up, with_task_labels
from crwn_avalanche.avalanche.plugins import evaluate_at_end, touches_eval_batches
from crwn_avalanche.avalanche.strategies.data_parallel import average_gradients, shared_logits, with_logits
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.avalanche.strategies.shortcuts import is_plain
from crwn_avalanche.avalanche.template import StepHooks
from crwn_avalanche.data.batches import Batch, Batches, task_labels_of
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.contexts.direct import DirectGradients
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.phases import finish_training, start_training
from crwn_avalanche.models.recipe import Recipe, bare_step, skip_gpu_probe
from crwn_avalanche.training.features import FeatureCache, cached_origin

_LOADER_ARGUMENTS = ("num_workers", "pin_memory", "persistent_workers")


class ExperienceLoop(StepHooks):
    """The steps of training and evaluation. ``Learner`` takes it through an experience."""

    model: ContinualModel
    recipe: Recipe
    fabric: Fabric
    train_steps: int | None
    dataloader: Any
    mbatch: Any
    parallel: str
    _labels: list[int]  # the tasks in training
    _assigned: bool  # whether those labels are ours, because the benchmark gives none
    _order_seed: int
    _is_ahead: bool  # whether earlier tasks are still being learned on other ranks

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._features, self._guard = FeatureCache(), Guard()
        self._trainable: list[Any] = []
        self._step = self._total_steps = 0
        self._piece_steps = 0  # of the experience in hand, which is all of them unless it is a piece
        self._online: OnlineTask | None = None  # if the experience in training is a piece
        self._goes_on = False  # whether the optimiser is as the piece before has left it
        self._first_task = False
        self._peak_rates: list[float] = []
        self._given_logits: Tensor | None = None
        self._direct: DirectGradients | None = None

    @property
    def train_epochs(self) -> int:
        """Setting it replaces a budget in steps. Under such a budget, it is how many epochs those take."""
        return self._epochs

    @train_epochs.setter
    def train_epochs(self, epochs: int) -> None:
        self._epochs, self.train_steps = epochs, None

    # Data

    def make_train_dataloader(self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any) -> None:
        seed = self._order_seed if shuffle else None
        self.dataloader = self._batches(self.train_mb_size, kwargs, seed=seed, drop_last=drop_last)
        self._plan_steps()

    def make_eval_dataloader(self, **kwargs: Any) -> None:
        self.dataloader = self._batches(self.eval_mb_size, kwargs)

    def _batches(self, size: int, kwargs: dict[str, Any], **order: Any) -> Any:
        arguments = {name: kwargs[name] for name in _LOADER_ARGUMENTS if kwargs.get(name)}
        options = {"device": self.device, "lazy": self.model.costly_encoding, **order, **arguments}
        return batches_of(self.adapted_dataset, size, **options)

    def _unpack_minibatch(self) -> None:
        self.mbatch = self._on_device(self.mbatch)
        if cached_origin(self.model, self.mbatch) is None:
            self._guard.inputs(self.mbatch[0])
        self.mbatch[1] = self._guard.labels(self.mbatch[1], self._label_limit())

    def _label_limit(self) -> int:
        return self.model.num_classes

    def _on_device(self, batch: Any) -> Any:
        if isinstance(batch, Batch) and batch[1].device == self.device:
            return batch
        return [moved(part, self.device) for part in with_task_labels(batch)]

    # Model and optimiser

    def model_adaptation(self, model: Any = None) -> Any:
        """Nothing: Avalanche calls this in evaluation too, where it must not create tasks."""
        return self.model if model is None else model

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        if self._goes_on:
            return
        self._trainable = start_training(self.model, self._labels)
        self._first_task = not self._is_ahead and [*self.model.tasks] == [*map(str, self._labels)]
        self.make_optimizer()
        if self._online is not None:
            names = {parameter: name for name, parameter in self.model.named_parameters()}
            for parameter in self._trainable:
                self.optimizer.state[parameter] = self._online.moments.setdefault(names[parameter], {})

    def make_optimizer(self, **kwargs: Any) -> None:
        """A fresh start on only this task's parameters, in the same object, which a scheduler may hold."""
        groups = self.optimizer.param_groups
        home = {parameter: i for i, group in enumerate(groups) for parameter in group["params"]}
        for i, group in enumerate(groups):
            group["params"] = [parameter for parameter in self._trainable if home.get(parameter, 0) == i]
            group.pop("param_names", None)
        self.optimizer.state.clear()
        self.optimizer.zero_grad()
        if self.device.type == "cpu":
            skip_gpu_probe(self.optimizer)

    # Steps

    def _plan_steps(self) -> None:
        if not len(self.dataloader):
            raise CRWNError("the experience has fewer examples than one batch, and drop_last drops them all")
        budget, batches = self.train_steps and self.train_steps * self._budget_tasks(), len(self.dataloader)
        if self._online is None:
            steps = self._total_steps = budget or self._epochs * batches
        else:
            steps, self._total_steps = self._online.plan(budget, self._epochs, batches)
        self._piece_steps = steps
        if budget:
            self._epochs = math.ceil(steps / batches)

    def _budget_tasks(self) -> int:
        """How many tasks' steps the experience gets. Joint training brings several experiences as one."""
        joined = self._online.piece.tasks if self._online else len(getattr(self.experience, "positions", ()))
        return max(len(self._labels), joined)

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        """The budget is kept here, so that it also binds a strategy with a ``training_epoch`` of its own."""
        self.dataloader = sped_up(self.dataloader, self.device)
        self._plan_steps()  # again, since a plugin may have replaced the loader
        self._step, self._stop_training = 0 if self._online is None else self._online.steps, False
        last_step, self._direct = self._step + self._piece_steps, self._direct_gradients()
        for _ in range(self.train_epochs):
            self._before_training_epoch(**kwargs)
            if self._stop_training:
                break
            loader, left = self.dataloader, last_step - self._step
            if self.train_steps and left < len(loader):
                self.dataloader = _Sized(itertools.islice(loader, left), left)
            self.training_epoch(**kwargs)
            self.dataloader = loader
            self._guard.settle()
            if self._online is not None:
                self._online.passed += self._online.piece.size
            self._after_training_epoch(**kwargs)
        self._direct = None
        self._guard.weights(self._trainable)
        self._guard.settle()
        evaluate_at_end(self, changed=self._stop_training)
        self._stop_training = False
        if self._online is None or self._online.ends:
            finish_training(self.model, self._labels if self._online is None else self._online.labels)

    def _direct_gradients(self) -> DirectGradients | None:
        """If every batch is of the one task in training, and nothing needs the graph of a step."""
        (label, *others), loader = self._labels, self.dataloader
        if others or self.parallel == "data" or not isinstance(loader, Batches) or not is_plain(self):
            return None
        if not (self._assigned or (isinstance(loader.task_labels, int) and loader.task_labels == label)):
            return None
        if not self._has_plain_loss():
            return None
        with self.fabric.autocast():
            return DirectGradients.of(self.model, label)

    def _has_plain_loss(self) -> bool:
        """Whether the criterion is the mean cross-entropy, with every class weighed alike."""
        loss = self._criterion
        if type(loss) is not nn.CrossEntropyLoss:
            return self.recipe.loss == "cross_entropy"
        return (
            loss.weight is None
            and loss.reduction == "mean"
            and not loss.label_smoothing
            and loss.ignore_index < 0
        )

    def training_epoch(self, **kwargs: Any) -> None:
        if (gradients := self._direct) is None:
            return super().training_epoch(**kwargs)
        update = bare_step(self.optimizer)
        for batch in self.dataloader:
            self.mbatch = batch
            if self._stop_training:
                break
            self._unpack_minibatch()
            self._before_training_iteration(**kwargs)
            logits, loss = gradients(self._features.encode(self.model, self.mbatch), self.mb_y)
            self._guard.loss(loss)
            self.mb_output, self.loss = logits, loss.unsqueeze(0)  # the shape of Avalanche's
            self._before_update(**kwargs)
            update()
            self._after_update(**kwargs)
            self._after_training_iteration(**kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        # A plugin that changes batches needs its change to come before the logits.
        if self.parallel != "single" and not any(map(touches_eval_batches, self.plugins)):
            self.dataloader = _Sized(self._sharing_evaluation(self.dataloader), len(self.dataloader))
        super().eval_epoch(**kwargs)
        self._guard.settle()

    def _sharing_evaluation(self, loader: Iterable[Any]) -> Iterator[Any]:
        for batch, logits in with_logits(self.fabric, map(self._on_device, loader), self._evaluate):
            self._given_logits = logits
            yield batch

    def forward(self) -> Tensor:
        if not self.is_training:
            logits, self._given_logits = self._given_logits, None
            return self._evaluate(self.mbatch) if logits is None else logits
        labels = self._labels[0] if self._assigned else task_labels_of(self.mbatch)
        with self.fabric.autocast():
            if self.parallel != "data":
                return self._features.logits(self.model, self.mbatch, labels).float()
            features = self._features.encode(self.model, self.mbatch)

            def logits_of(rows: slice) -> Tensor:
                return self.model.classify(
                    features[rows], labels if isinstance(labels, int) else labels[rows]
                ).float()

            return shared_logits(self.fabric, len(features), logits_of)

    def _evaluate(self, batch: Any) -> Tensor:
        with self.fabric.autocast():
            return self.model.catalog.among_seen(self._predict(batch).float())

    def _infers_tasks(self) -> bool:
        return False

    def _predict(self, batch: Any) -> Tensor:
        return self._features.logits(self.model, batch, None if self.model.router else task_labels_of(batch))

    def criterion(self) -> Tensor:
        loss = super().criterion()
        penalty = self.model.penalty(self._labels) if self.is_training else None
        return loss if penalty is None else loss + penalty

    def backward(self) -> None:
        self._guard.loss(self.loss)
        if self.loss.requires_grad:  # a replayed batch may hold frozen tasks only
            super().backward()
        if self.parallel == "data":
            average_gradients(self.fabric, self._trainable, some_unused=len(self._labels) > 1)

    def _before_update(self, **kwargs: Any) -> None:
        """The recipe's schedule scales the rates for the update alone, so a scheduler still owns them."""
        factor = self.recipe.lr_factor(self._step, self._total_steps, self._first_task)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups] if factor != 1 else []
        for group, rate in zip(self.optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"] = rate * factor
        super()._before_update(**kwargs)

    def _after_update(self, **kwargs: Any) -> None:
        self._restore_rates()
        self._step += 1
        super()._after_update(**kwargs)

    def _restore_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"] = rate
        self._peak_rates = []


class _Sized:
    """Batches with a length, which progress bars ask for."""

    def __init__(self, batches: Iterator[Any], length: int) -> None:
        self.batches, self.length = batches, length

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return self.length
