"""The strategy that every method shares: Avalanche's template, with our batches, optimiser and checks."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.training.plugins.evaluation import default_evaluator
from avalanche.training.templates import SupervisedTemplate
from lightning.fabric import Fabric
from torch import Tensor, nn

from crwn_avalanche._utils.devices import moved, without_tf32
from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche._utils.seeding import derive_seed, seeded, using_threads
from crwn_avalanche._utils.torch_internals import unprofiled_step
from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.loading import (
    check_not_empty,
    data_of,
    extend_router,
    filters_from,
    fit_router,
    labels_to_learn,
)
from crwn_avalanche.avalanche.benchmarks.scenario import settle_scenario
from crwn_avalanche.avalanche.datasets import SizedBatches, batches_of, sped_up, with_task_labels
from crwn_avalanche.avalanche.internals import patched, set_periodic_streams
from crwn_avalanche.avalanche.plugin_fixes import fix_buffer, fixed_plugin
from crwn_avalanche.avalanche.plugins import (
    check_usable,
    drop_loggers,
    evaluate_at_end,
    forget_watched,
    is_observer,
    listens,
    name_learned,
    touches_eval_batches,
    watch_current_task,
    without_loggers,
)
from crwn_avalanche.avalanche.saved_datasets import draws_at_random
from crwn_avalanche.avalanche.strategies import hardware
from crwn_avalanche.avalanche.strategies.data_parallel import (
    average_gradients,
    average_statistics,
    shared_logits,
    with_logits,
)
from crwn_avalanche.avalanche.strategies.online import OnlineTask, check_online
from crwn_avalanche.avalanche.strategies.progress import Progress
from crwn_avalanche.avalanche.strategies.shortcuts import direct_gradients
from crwn_avalanche.avalanche.strategies.state import Saver
from crwn_avalanche.avalanche.strategies.task_parallel import TaskParallel, choose_mode
from crwn_avalanche.avalanche.strategies.updates import Updates
from crwn_avalanche.avalanche.streams import cut_from, is_piece, piece_of, whole_of
from crwn_avalanche.data.batches import Batch, task_labels_of
from crwn_avalanche.data.options import SCENARIOS
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.contexts.direct import DirectGradients
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.networks.shared import SharedNet, as_continual
from crwn_avalanche.models.phases import finish_training, head_of, is_first_task, start_training
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.routing.router import Router, as_router
from crwn_avalanche.training.features import FeatureCache, cached_origin
from crwn_avalanche.training.snapshot import Snapshot, changing_tensors

_LOADER_ARGUMENTS = ("num_workers", "pin_memory", "persistent_workers")


class ContinualStrategy(SupervisedTemplate):
    """Trains a ``ContinualModel`` task by task.

    Args:
        model: By default the method's own, for MNIST. A plain ``nn.Module`` is trained in place, as a ``SharedNet``.
        recipe: By default the model's. The next five arguments each take the place of their part of it.
        optimizer: A torch optimiser. Its rate is used as it stands, and its state starts afresh on every task.
        criterion: The loss, a function of logits ``(batch, classes)`` and labels ``(batch,)``.
        train_mb_size: The examples of one step.
        train_epochs: The budget of a task in passes over its data.
        train_steps: The budget of a task in steps.
        eval_mb_size: The examples that are evaluated at once.
        plugins: Avalanche's plugins, or your own.
        evaluator: An Avalanche ``EvaluationPlugin``, with the metrics and loggers.
        eval_every: Evaluate during training after so many epochs or steps; 0 for a task's end, -1 for never.
        peval_mode: Whether ``eval_every`` counts by ``epoch`` or by ``iteration``.
        seed: Decides the order of examples and what plugins draw. By default the model's seed.
        router: True, a ``Router`` or its arguments, to evaluate without task labels.
        scenario: ``task``, ``domain`` or ``class``, for a benchmark that does not name one itself.
        extend_tasks: Let a learned task go on with other data that comes under its label. By default that is
            refused, since it overwrites the task.
        device: One device, as Avalanche names it, in place of ``accelerator`` and ``devices``.
        accelerator: The kind of device, as Lightning names it: ``cpu``, ``cuda``, ``auto``.
        devices: The processes on each machine, or a list of GPUs.
        num_nodes: The machines.
        precision: ``32-true`` or ``bf16-mixed``.
        parallel: How several devices share the work: ``auto``, ``task`` or ``data``.
        threads: CPU threads of each process. Results are the same bit for bit only at the same count.
        fabric: A Fabric that is already launched, in place of the four hardware arguments.
        **kwargs: In a method's constructor, all of the above.

    Attributes:
        checkpoint_extra: Any JSON value, which ``save`` stores and ``resume`` gives back.

    Examples:
        >>> tasks = crwn.DatasetTasks({"a": (torch.randn(40, 8), torch.arange(40) % 2)})
        >>> strategy = crwn.CRWN(model=crwn.FlyNet(8, 2), train_steps=3, evaluator=None)
        >>> _ = strategy.train(tasks.train_stream)
        >>> strategy.model.task_labels
        [0]

    """

    model: ContinualModel
    experience: Any
    dataloader: Any
    mbatch: Any
    train_steps: int | None
    default_model: type[ContinualModel] | None = None
    unsaved_bytes = 0  # of what it keeps between tasks and yet leaves out of a checkpoint
    not_saved: tuple[str, ...] = ()  # a checkpoint holds every other attribute that a subclass adds

    def __init__(
        self,
        *,
        model: nn.Module | None = None,
        recipe: Recipe | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        criterion: Any = None,
        train_mb_size: int | None = None,
        train_epochs: int | None = None,
        train_steps: int | None = None,
        eval_mb_size: int | None = 128,
        plugins: Sequence[Any] | None = None,
        evaluator: Any = default_evaluator,
        eval_every: int = -1,
        peval_mode: str = "epoch",
        seed: int | None = None,
        router: bool | dict[str, Any] | Router = False,
        scenario: str | None = None,
        extend_tasks: bool = False,
        device: torch.device | str | None = None,
        accelerator: str = "cpu",
        devices: int | list[int] | str = 1,
        num_nodes: int = 1,
        precision: str | int = "32-true",
        parallel: str = "auto",
        threads: int = 1,
        fabric: Fabric | None = None,
    ) -> None:
        if model is None and self.default_model is not None:
            model = self.default_model(seed=seed or 0)
        model = as_continual(model, seed)
        self.seed = model.seed if seed is None else seed
        self.threads, self._asked_scenario, self.extend_tasks = threads, scenario, extend_tasks
        check_choice("scenario", scenario or "task", SCENARIOS)
        check_int("seed", self.seed, 0)
        check_int("threads", threads)
        check_int("eval_mb_size", 1 if eval_mb_size is None else eval_mb_size)
        if recipe is None:
            recipe = model.default_recipe
            if optimizer is not None:  # its rate is meant as it stands
                recipe = recipe.replace(schedule="constant", warmup_steps=0, first_task_lr=None, head_lr=None)
        elif (
            recipe.head_lr and optimizer and not any(group.get("is_head") for group in optimizer.param_groups)
        ):
            raise CRWNError("head_lr cannot change an optimizer of your own: give that a group for the head")
        given = {"batch_size": train_mb_size, "epochs": train_epochs, "steps": train_steps}
        self.recipe = recipe.replace(**{name: value for name, value in given.items() if value is not None})
        if router is not False and model.router is None:
            model.router = as_router(router)
        if device is not None and torch.device(device).type != "cpu":
            if devices != 1:
                raise CRWNError("device names one device: for several, give accelerator and devices instead")
            accelerator, devices = torch.device(device).type, [torch.device(device).index or 0]
        self.fabric = fabric or hardware.start_fabric(accelerator, devices, num_nodes, precision)
        hardware.patient_group(self.fabric)
        plugins = [p for p in plugins or [] if self.fabric.is_global_zero or not is_observer(p)]
        with patched(), without_loggers():
            super().__init__(
                model=model.to(self.fabric.device),
                optimizer=optimizer or self.recipe.make_optimizer([model.placeholder]),
                criterion=criterion or self.recipe.criterion,
                train_mb_size=self.recipe.batch_size,
                train_epochs=self.recipe.epochs or 1,
                eval_mb_size=eval_mb_size,
                device=self.fabric.device,
                plugins=plugins,
                evaluator=evaluator,
                eval_every=eval_every,
                peval_mode=peval_mode,
            )
        self.train_steps = self.recipe.steps
        self.checkpoint_extra: Any = None
        if not self.fabric.is_global_zero:
            drop_loggers(self.evaluator)
        self._wanted_parallel, self._plugins_checked, self.parallel = parallel, -1, "single"
        self._start_from(Progress())
        self._check_plugins()
        self._saver = Saver(self, built_in={*vars(self), "_saver"})

    def _start_from(self, progress: Progress) -> None:
        """Set up all that depends on what has been learned so far."""
        self._progress, self._updates, self._task_parallel = progress, Updates(), TaskParallel(self)
        self._features, self._guard = FeatureCache(), Guard()
        self._direct: DirectGradients | None = None
        self._given_logits: Tensor | None = None
        self._is_first_task = False

    # What users call

    def train(
        self, experiences: Any, eval_streams: Sequence[Any] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Learn one experience or several. Returns the evaluator's last metrics."""
        experiences = experiences if isinstance(experiences, Iterable) else [experiences]
        if self.eval_every >= 0:
            experiences = list(experiences)
        self._check_plugins()
        self.is_training = True
        if self.model.device != self.device:
            self.model.to(self.device)
        if not self.model.training:
            self.model.train()
        watched = [] if self.eval_every < 0 else [experiences] if eval_streams is None else eval_streams
        try:
            with self._session(derive_seed(self.seed, "stream", self.clock.train_exp_counter)):
                set_periodic_streams(self, watched)
                forget_watched(self)
                self._before_training(**kwargs)
                for experience in experiences:
                    if self.model.awaits_filters:
                        self._features = FeatureCache()  # it may hold those of filters that were taken back
                    with filters_from(self.model, [experience]):  # before any rank turns to a later task
                        if self.parallel == "task":
                            self._task_parallel.learn(experience, kwargs)
                        else:
                            self.train_experience(experience, **kwargs)
                self._after_training(**kwargs)
        finally:
            self._train_cleanup()
        return self.evaluator.get_last_metrics()

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate one experience or several. It changes nothing, and draws on no shared generator."""
        before = self._save_train_state()
        if self.is_training and self.experience is not None:
            forget_watched(self)
        try:
            with self._session(derive_seed(self.seed, "evaluation")), self.model.storing():
                return super().eval(exp_list, **kwargs)
        except BaseException:
            self._load_train_state(before)
            raise

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a checkpoint between two experiences or pieces. Saving there again adds only what changed."""
        self._check_plugins()
        hardware.on_rank_zero(self.fabric, lambda: self._saver.save(self._progress, folder, overwrite))

    def resume(self, folder: str | Path) -> int:
        """Restore what a strategy built like this one saved. Returns how many experiences or pieces it had."""
        self._check_plugins()
        self._start_from(self._saver.resume(folder))
        hardware.gather(self.fabric, None)  # nobody writes until everybody has read
        return self.clock.train_exp_counter

    def memory_bytes(self) -> int:
        """Count what is kept between tasks: the model without a frozen backbone, replay buffers and plugins' state."""
        return self._saver.kept_bytes(self._progress)

    @property
    def scenario(self) -> str | None:
        """``task``, ``domain`` or ``class``: what the results amount to. None before the first experience."""
        return self.model.catalog.effective_scenario

    @property
    def train_epochs(self) -> int:
        """The epochs of a task, or those that its steps take. Setting it replaces a budget in steps."""
        return self._epochs

    @train_epochs.setter
    def train_epochs(self, epochs: int) -> None:
        self._epochs, self.train_steps = epochs, None

    # What plugins, subclasses and task-parallel training use

    @property
    def training_labels(self) -> list[int]:
        """The labels of the tasks in training."""
        return self._progress.labels

    @property
    def online_task(self) -> OnlineTask | None:
        """What the piece in training shares with the others of its experience. None outside an online stream."""
        return self._progress.online

    @property
    def infers_tasks(self) -> bool:
        """Whether evaluation finds each input's task without its label."""
        return self.model.router is not None

    def labels_of(self, experience: Any) -> list[int]:
        """Return the labels of the tasks that an experience would train."""
        self._settle_scenario(experience)
        return labels_to_learn(self.model, experience)

    def enter_experience(self, experience: Any) -> None:
        """Make an experience or a piece the current one, and enter it in the model's catalog."""
        check_not_empty(experience)
        if is_piece(experience):
            check_online(self.model)
        self._settle_scenario(whole_of(experience))
        self.experience = self._progress.enter(
            self.model, experience, piece_of(experience), self.seed, self.extend_tasks
        )

    def train_experience(self, experience: Any, **kwargs: Any) -> None:
        """Learn one experience or piece within ``train``. If that fails, the model is left as it was."""
        snapshot, before = Snapshot(self.model), self._progress.backup(piece_of(experience))
        try:
            self.enter_experience(experience)
            snapshot.keep(self._changing_tensors())
            with self._budget(is_first_task(self.model, self.training_labels)):
                self._train_entered(**kwargs)
        except BaseException:
            self._updates.restore_rates(self.optimizer)
            self._progress, self._guard, self._direct = before, Guard(), None
            snapshot.restore()
            raise

    @contextlib.contextmanager
    def working_alone(self, ahead: bool | None = None, **attributes: Any) -> Iterator[None]:
        """Work without the other processes for a while, with these public attributes replaced.

        Args:
            ahead: If given, what is learned meanwhile counts as no visit. True if earlier tasks are not yet done.
        """
        attributes["parallel"] = "single"
        if ahead is not None:
            attributes["_progress"] = dataclasses.replace(self._progress.backup(), ahead=ahead)
        before = {name: vars(self)[name] for name in attributes}
        self.__dict__.update(attributes)
        try:
            yield
        finally:
            self.__dict__.update(before)

    # One experience

    def _check_plugins(self) -> None:
        """Fix the plugins and choose the parallel mode. Called often, since strategies add plugins once built."""
        self.plugins[:] = map(fixed_plugin, self.plugins)
        plugins = [plugin for plugin in self.plugins if not is_observer(plugin)]
        for part in (self, *plugins):
            fix_buffer(part)
        if len(plugins) != self._plugins_checked:
            for plugin in plugins:
                check_usable(type(plugin), type(self.model))
            self.parallel = choose_mode(self._wanted_parallel, self.model, plugins, self.fabric)
            self._plugins_checked = len(plugins)

    @contextlib.contextmanager
    def _session(self, seed: int) -> Iterator[None]:
        with using_threads(self.threads), seeded(seed, self.device), patched(), without_tf32():
            yield

    def _settle_scenario(self, experience: Any) -> None:
        settle_scenario(self.model, experience, self._asked_scenario, self.infers_tasks)

    def _changing_tensors(self) -> list[Tensor]:
        """Return what the current experience may change. The pieces of one experience share the list."""
        if not self._progress.continues:  # the task is about to get tensors that the list lacks
            self._updates.changing = None
            return changing_tensors(self.model, self.training_labels)
        if self._updates.changing is None:
            self._updates.changing = changing_tensors(self.model, self.training_labels)
        return self._updates.changing

    @contextlib.contextmanager
    def _budget(self, is_first_task: bool) -> Iterator[None]:
        """Note whether this is the first task, and if so use the recipe's budget for that."""
        if (online := self.online_task) is not None:
            is_first_task = online.is_first_task = online.is_first_task or is_first_task
        self._is_first_task = is_first_task and not self._progress.ahead
        before, own = (self._epochs, self.train_steps), self.recipe.for_task(self._is_first_task)
        if own is self.recipe:
            yield
            return
        self._epochs, self.train_steps = own.epochs or 1, own.steps
        try:
            yield
        finally:
            self._epochs, self.train_steps = before

    def _train_entered(self, **kwargs: Any) -> None:
        experience, progress, online = self.experience, self._progress, self.online_task
        if not self.model.training:  # a plugin has left it so
            self.model.train()
        if self.model.router is not None and online is None:  # first, for evaluation during training
            with self.model.storing(), seeded(progress.seed, self.device):
                fit_router(self.model, experience, progress.labels)
        with self._storing(experience), seeded(progress.seed, self.device):
            method = self.model if isinstance(self.model, SharedNet) and self.model.needs_boundaries else None
            if method is not None:
                method.enter_experience(data_of(experience, self.device))
            self._before_training_exp(**kwargs)
            if online is not None and online.piece.positions:
                name_learned(self.evaluator, online.piece.positions[-1])
            if method is None or self._updates.parameters:
                self._train_exp(experience, **kwargs)
            else:
                finish_training(self.model, self.training_labels)
            if method is not None:
                method.leave_experience(data_of(experience, self.device))
                evaluate_at_end(self, changed=True)
            if online is not None:
                if self.model.router is not None:
                    extend_router(self.model, experience, progress.assigned, online.densities)
                    evaluate_at_end(self, changed=True)
                progress.leave_piece(self._updates.step)
            self._after_training_exp(**kwargs)

    def _storing(self, experience: Any) -> contextlib.AbstractContextManager:
        """Send a backbone's features to the store, unless random transforms make every image a new one."""
        if self.model.backbone is None or draws_at_random(experience.dataset):
            return contextlib.nullcontext()
        # Now, with a progress bar and on all cores, since a plugin's loader will ask for a few at a time.
        first = next(iter(batches_of(experience.dataset, 1, device=self.device, lazy=True)))
        if cached_origin(self.model, first) is not None:
            self._features.encode(self.model, first)
        return self.model.storing()

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        """Run the epochs. The budget is kept here, so that it also binds a subclass's ``training_epoch``."""
        updates, online = self._updates, self.online_task
        self.dataloader = sped_up(self.dataloader, self.device)
        updates.step, self._stop_training = 0 if online is None else online.steps, False
        last_step = updates.step + self._plan_steps()  # again, since a plugin may have replaced the loader
        self._direct = direct_gradients(self, self._progress.assigned)
        for _ in range(self.train_epochs):
            self._before_training_epoch(**kwargs)
            if self._stop_training:
                break
            loader, left = self.dataloader, last_step - updates.step
            if self.train_steps and left < len(loader):
                self.dataloader = SizedBatches(itertools.islice(loader, left), left)
            self.training_epoch(**kwargs)
            self.dataloader = loader
            self._guard.settle()
            if self.parallel == "data":
                average_statistics(self.fabric, self.model)
            if online is not None:
                online.passed += online.piece.size
            self._after_training_epoch(**kwargs)
        self._direct = None
        self._guard.weights(updates.parameters)
        self._guard.settle()
        evaluate_at_end(self, changed=self._stop_training)
        self._stop_training = False
        if online is None or online.ends:
            finish_training(self.model, self.training_labels if online is None else online.labels)

    def _plan_steps(self) -> int:
        """Set the epochs and the length of the schedule. Returns the steps of this experience or piece."""
        if not len(self.dataloader):
            raise CRWNError("the experience has fewer examples than one batch, and drop_last drops them all")
        budget, batches = self.train_steps and self.train_steps * self._budget_tasks(), len(self.dataloader)
        if self.online_task is None:
            steps = self._updates.total = budget or self._epochs * batches
        else:
            steps, self._updates.total = self.online_task.plan(budget, self._epochs, batches)
        if budget:
            self._epochs = math.ceil(steps / batches)
        return steps

    def _budget_tasks(self) -> int:
        """Return how many tasks' steps the experience gets. Joint training brings several experiences as one."""
        online = self.online_task
        joined = online.piece.tasks if online else len(getattr(self.experience, "positions", ()))
        return max(len(self.training_labels), joined)

    def _after_training_exp(self, **kwargs: Any) -> None:
        """Call the plugins. Observers hear of an experience once, after its last piece."""
        online, experience = self.online_task, self.experience
        for plugin in self.plugins:
            of_whole = online is not None and is_observer(plugin)
            if hasattr(plugin, "after_training_exp") and not (of_whole and online and not online.ends):
                self.experience = whole_of(experience) if of_whole else experience
                plugin.after_training_exp(self, **kwargs)
        self.experience = experience

    # Batches

    def make_train_dataloader(self, shuffle: bool = True, drop_last: bool = False, **kwargs: Any) -> None:
        seed = self._progress.seed if shuffle else None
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

    # Training steps

    def model_adaptation(self, model: Any = None) -> Any:
        """Leave the model as it is: Avalanche calls this in evaluation too, where it must not create tasks."""
        return self.model if model is None else model

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        progress, labels = self._progress, self.training_labels
        if progress.continues:
            return
        parameters = start_training(self.model, labels)
        self._updates = Updates(parameters, self._is_first_task)
        self.make_optimizer()
        if progress.online is not None:
            self.model.zero_grad()  # an unfinished experience has left its last gradients
            names = {parameter: name for name, parameter in self.model.named_parameters()}
            for parameter in parameters:
                self.optimizer.state[parameter] = progress.online.moments.setdefault(names[parameter], {})

    def make_optimizer(self, **kwargs: Any) -> None:
        self._updates.reset(self.optimizer, head_of(self.model, self.recipe))

    def training_epoch(self, **kwargs: Any) -> None:
        """Run Avalanche's epoch, or FlyNet's without autograd. In that, no plugin listens within a step."""
        if (gradients := self._direct) is None:
            return super().training_epoch(**kwargs)
        step = unprofiled_step(self.optimizer)
        # The evaluator copies the experience for each hook, whether or not a metric uses it.
        announces = any(listens(plugin, "before_training_iteration") for plugin in self.plugins)
        for batch in self.dataloader:
            self.mbatch = batch
            if self._stop_training:
                break
            self._unpack_minibatch()
            if announces:
                self._before_training_iteration(**kwargs)
            logits, loss = gradients(self._features.encode(self.model, self.mbatch), self.mb_y)
            self._guard.loss(loss)
            self.mb_output, self.loss = logits, loss.unsqueeze(0)  # the shape of Avalanche's
            self._updates.scale_rates(self.optimizer, self.recipe)
            step()
            self._updates.count_step(self.optimizer)
            self._after_training_iteration(**kwargs)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        watch_current_task(self, self.training_labels)
        super()._before_training_epoch(**kwargs)

    def _before_training_iteration(self, **kwargs: Any) -> None:
        if self.eval_every > 0:
            watch_current_task(self, self.training_labels)
        super()._before_training_iteration(**kwargs)

    def forward(self) -> Tensor:
        if not self.is_training:
            logits, self._given_logits = self._given_logits, None
            return self._evaluate(self.mbatch) if logits is None else logits
        assigned = self._progress.assigned
        labels = task_labels_of(self.mbatch) if assigned is None else assigned
        with self.fabric.autocast():
            if self.parallel != "data":
                return self._features.logits(self.model, self.mbatch, labels).float()
            features = self._features.encode(self.model, self.mbatch)

            def logits_of(rows: slice) -> Tensor:
                own = labels if isinstance(labels, int) else labels[rows]
                return self.model.classify(features[rows], own).float()

            return shared_logits(self.fabric, len(features), logits_of)

    def criterion(self) -> Tensor:
        loss = super().criterion()
        penalty = self.model.penalty(self.training_labels) if self.is_training else None
        return loss if penalty is None else loss + penalty

    def backward(self) -> None:
        self._guard.loss(self.loss)
        if self.loss.requires_grad:  # a replayed batch may hold frozen tasks only
            super().backward()
        if self.parallel == "data":
            average_gradients(self.fabric, self._updates.parameters, len(self.training_labels) > 1)

    def _before_update(self, **kwargs: Any) -> None:
        self._updates.scale_rates(self.optimizer, self.recipe)
        super()._before_update(**kwargs)

    def _after_update(self, **kwargs: Any) -> None:
        self._updates.count_step(self.optimizer)
        super()._after_update(**kwargs)

    # Evaluation

    def _before_eval_exp(self, **kwargs: Any) -> None:
        check_not_empty(self.experience)
        self._settle_scenario(whole := whole_of(self.experience))
        if (described := describe_data(self.model, whole, learning=False)) is not whole:
            self.experience = cut_from(described, self.experience) if is_piece(self.experience) else described
        super()._before_eval_exp(**kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        # A plugin that changes batches needs its change to come before the logits.
        if self.parallel != "single" and not any(map(touches_eval_batches, self.plugins)):
            self.dataloader = SizedBatches(self._sharing_evaluation(self.dataloader), len(self.dataloader))
        super().eval_epoch(**kwargs)
        self._guard.settle()

    def _sharing_evaluation(self, loader: Iterable[Any]) -> Iterator[Any]:
        for batch, logits in with_logits(self.fabric, map(self._on_device, loader), self._evaluate):
            self._given_logits = logits
            yield batch

    def _evaluate(self, batch: Any) -> Tensor:
        with self.fabric.autocast():
            return self.model.catalog.among_seen(self._predict(batch).float())

    def _predict(self, batch: Any) -> Tensor:
        return self._features.logits(self.model, batch, None if self.model.router else task_labels_of(batch))
