"""The strategy that every method shares."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.training.plugins.evaluation import default_evaluator
from lightning.fabric import Fabric

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche._utils.seeding import derive_seed, seeded, using_threads
from crwn_avalanche.avalanche.benchmarks.loading import (
    filters_from,
)
from crwn_avalanche.avalanche.benchmarks.stream import Experience
from crwn_avalanche.avalanche.plugin_fixes import mend
from crwn_avalanche.avalanche.plugins import (
    check_usable,
    forget_watched,
    is_observer,
    without_loggers,
)
from crwn_avalanche.avalanche.processes import avalanche_unaware, drop_loggers
from crwn_avalanche.avalanche.strategies import hardware
from crwn_avalanche.avalanche.strategies.learner import Learner
from crwn_avalanche.avalanche.strategies.memory import memory_bytes
from crwn_avalanche.avalanche.strategies.shortcuts import answers_by_label, is_plain
from crwn_avalanche.avalanche.strategies.state import resume_strategy, save_strategy
from crwn_avalanche.avalanche.strategies.task_parallel import TaskParallel, choose_mode
from crwn_avalanche.data.options import SCENARIOS
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.routing.router import Router, as_router
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.training.features import FeatureCache


class ContinualStrategy(Learner):
    """Trains a ``ContinualModel`` task by task.

    Args:
        model: By default the method's own, for MNIST.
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

    Examples:
        >>> tasks = crwn.DatasetTasks({"a": (torch.randn(40, 8), torch.arange(40) % 2)})
        >>> strategy = crwn.CRWN(model=crwn.FlyNet(8, 2), train_steps=3, evaluator=None)
        >>> _ = strategy.train(tasks.train_stream)
        >>> strategy.model.task_labels
        [0]

    """

    default_model: type[ContinualModel] | None = None
    unsaved_bytes = 0  # of what it keeps between tasks and yet leaves out of a checkpoint
    not_saved: tuple[str, ...] = ()  # a checkpoint holds every other attribute that a subclass adds

    def __init__(
        self,
        *,
        model: ContinualModel | None = None,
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
        if not isinstance(model, ContinualModel):
            raise CRWNError(f"model must be a ContinualModel, such as FlyNet(), not {type(model).__name__}")
        self.seed = model.seed if seed is None else seed
        self.threads, self._asked_scenario, self.extend_tasks = threads, scenario, extend_tasks
        check_choice("scenario", scenario or "task", SCENARIOS)
        check_int("seed", self.seed, 0)
        check_int("threads", threads)
        check_int("eval_mb_size", 1 if eval_mb_size is None else eval_mb_size)
        if recipe is None:
            recipe = model.default_recipe
            if optimizer is not None:  # its rate is meant as it stands
                recipe = recipe.replace(schedule="constant", warmup_steps=0, first_task_lr=None)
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
        with avalanche_unaware(), without_loggers():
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
        if not self.fabric.is_global_zero:
            drop_loggers(self.evaluator)
        self._wanted_parallel, self._plugins_checked, self.parallel = parallel, -1, "single"
        self._meet_plugins()
        self._task_parallel = TaskParallel(self)
        self._checkpoint: Checkpoint | None = None
        self._built_in = {*vars(self), "_built_in"}

    def train(
        self, experiences: Any, eval_streams: Sequence[Any] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Learn one experience or several. Returns the evaluator's last metrics."""
        experiences = experiences if isinstance(experiences, Iterable) else [experiences]
        if self.eval_every >= 0:
            experiences = list(experiences)
        self._meet_plugins()
        self.is_training = True
        ready = self.model.training and self.model.device == self.device and is_plain(self)
        with self.model.tasks.showing([] if ready else None):  # the tasks in training have their turn later
            self.model.train().to(self.device)
        watched = [] if self.eval_every < 0 else [experiences] if eval_streams is None else eval_streams
        try:
            with self._session(derive_seed(self.seed, "stream", self.clock.train_exp_counter)):
                self._watch(watched)
                forget_watched(self)
                self._before_training(**kwargs)
                for experience in experiences:
                    if self.model.awaits_filters:
                        self._features = FeatureCache()  # it may hold those of filters that were taken back
                    with filters_from(self.model, [experience]):  # before any rank turns to a later task
                        if self.parallel == "task":
                            self._task_parallel.learn(experience, kwargs)
                        else:
                            self._learn(experience, **kwargs)
                self._after_training(**kwargs)
        finally:
            self._train_cleanup()
        return self.evaluator.get_last_metrics()

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate one experience or several. It changes nothing, and draws on no shared generator."""
        with self.model.tasks.showing(self._tasks_to_evaluate(exp_list)):
            before = self._save_train_state()
            if self.is_training and self.experience is not None:
                forget_watched(self)
            try:
                with self._session(derive_seed(self.seed, "evaluation")), self.model.storing():
                    return super().eval(exp_list, **kwargs)
            finally:
                self._load_train_state(before)

    def _tasks_to_evaluate(self, experiences: Any) -> list[int] | None:
        """The only tasks that take part, if that is certain and they are so few that it is worth finding out."""
        experiences = experiences if isinstance(experiences, Iterable) else [experiences]
        if not isinstance(experiences, Sequence) or 4 * len(experiences) > len(self.model.tasks):
            return None
        labels = [each.task_label if isinstance(each, Experience) else None for each in experiences]
        known = [label for label in dict.fromkeys(labels) if label is not None]
        return known if None not in labels and answers_by_label(self) else None

    @property
    def scenario(self) -> str | None:
        """``task``, ``domain`` or ``class``: what the results amount to. None before the first experience."""
        return vars(self).get("scenario", self.model.catalog.effective_scenario)

    @scenario.setter
    def scenario(self, value: Any) -> None:
        """Subclasses in Avalanche's style keep their benchmark under this name. It binds nothing."""
        self.__dict__["scenario"] = value

    def memory_bytes(self) -> int:
        """All that is kept between tasks: the model without a backbone, replay buffers and plugins' state."""
        return memory_bytes(self)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write a checkpoint between two experiences or pieces. Saving there again adds only what changed."""
        self._save(folder, overwrite)

    def resume(self, folder: str | Path) -> int:
        """Restore what a strategy built like this one saved. Returns how many experiences or pieces it had."""
        self._resume(folder)
        return self.clock.train_exp_counter

    def _save(self, folder: str | Path, overwrite: bool = False, extra: Any = None) -> None:
        self._meet_plugins()

        def write() -> None:
            fresh = Checkpoint(folder)
            checkpoint = (
                self._checkpoint if self._checkpoint and self._checkpoint.folder == fresh.folder else fresh
            )
            if overwrite or not checkpoint.exists():
                checkpoint = fresh
            elif checkpoint.is_foreign():
                raise CRWNError(f"{folder} holds another checkpoint: resume it, or pass overwrite=True")
            self._checkpoint = checkpoint
            save_strategy(self, checkpoint, extra)

        hardware.on_rank_zero(self.fabric, write)

    def _resume(self, folder: str | Path) -> Any:
        self._meet_plugins()
        checkpoint = Checkpoint(folder)
        extra = resume_strategy(self, checkpoint)
        self._checkpoint, self._task_parallel, self._online = checkpoint, TaskParallel(self), None
        self._features = FeatureCache()  # the encoder is now the checkpoint's
        hardware.gather(self.fabric, None)  # nobody writes until everybody has read
        return extra

    def _meet_plugins(self) -> None:
        """Mend them and choose the parallel mode. Called often, since strategies add plugins once built."""
        plugins = [plugin for plugin in self.plugins if not is_observer(plugin)]
        for part in (self, *plugins):
            mend(part)
        if len(plugins) != self._plugins_checked:
            for plugin in plugins:
                check_usable(plugin, self.model)
            self.parallel = choose_mode(self._wanted_parallel, self.model, plugins, self.fabric)
            self._plugins_checked = len(plugins)

    @contextlib.contextmanager
    def _session(self, seed: int) -> Iterator[None]:
        with using_threads(self.threads), seeded(seed, self.device), avalanche_unaware():
            yield

    @contextlib.contextmanager
    def _alone(self, **attributes: Any) -> Iterator[None]:
        """Work without the other ranks for a while, with these attributes replaced."""
        attributes["parallel"] = "single"
        before = {name: vars(self)[name] for name in attributes}
        self.__dict__.update(attributes)
        try:
            yield
        finally:
            self.__dict__.update(before)
