"""Learning a whole stream under Lightning, with a ``Trainer`` for each task."""

import contextlib
import copy
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.strategies import Strategy

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.lit.curves import Curves
from crwn_avalanche.lit.datamodule import StreamDataModule
from crwn_avalanche.lit.internals import continuing_a_run
from crwn_avalanche.lit.module import CRWNModule
from crwn_avalanche.storage.migrations import upgrade_lightning


def fit_stream(
    module: CRWNModule,
    datamodule: StreamDataModule,
    *,
    start: int = 0,
    ckpt_path: str | Path | None = None,
    **trainer_args: Any,
) -> Trainer:
    """Learn the experiences from position ``start`` on, and return the last ``Trainer``.

    A ``Trainer`` can fit only once, so each task gets a new one. All write to the same loggers, which also
    get the strategy's curves over tasks, from a test after each task (unless ``limit_test_batches=0``).

    Args:
        module: What is trained, in place.
        datamodule: The stream. Its ``position`` ends at the last experience.
        start: The position of the first experience to learn.
        ckpt_path: A checkpoint, or ``last``. The stream goes on from where that was taken, whatever ``start``.
        **trainer_args: For each ``Trainer``. Unless they set ``max_steps`` or ``max_epochs``, it has the budget
            of the module's recipe. ``callbacks`` may be a function that makes new ones for each task.

    Examples:
        >>> x, y = torch.randn(20, 8), torch.arange(20) % 2
        >>> data = crwn.StreamDataModule(crwn.DatasetTasks({"near": (x, y), "far": (x + 5, y)}))
        >>> module = crwn.CRWNModule(crwn.FlyNet(8, 2), recipe=crwn.Recipe(steps=2))
        >>> trainer = crwn.fit_stream(module, data, accelerator="cpu", logger=False, enable_progress_bar=False)
        >>> module.model.task_labels
        [0, 1]

    """
    last = datamodule._last
    if not 0 <= start <= last:
        raise CRWNError(f"start is {start}, but the stream has {last + 1} experiences")
    arguments = {"devices": 1, "enable_model_summary": False, **trainer_args}
    recipe_decides = not {"max_steps", "max_epochs"} & arguments.keys()
    if recipe_decides:
        arguments |= {"max_steps": module.recipe.steps or -1, "max_epochs": module.recipe.epochs or -1}
    datamodule.position, saver, first = last if datamodule.joint else start, ModelCheckpoint(), True
    while True:
        with contextlib.ExitStack() as scope:
            ours = [Curves(), _PartOfStream(scope, recipe_decides)]
            trainer = _make_trainer(arguments, ours, saver)
            arguments["logger"] = list(trainer.loggers)
            if not first:
                scope.enter_context(continuing_a_run(trainer, module))
                scope.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
            trainer.fit(module, datamodule=datamodule, ckpt_path=ckpt_path if first else None)
        if datamodule.position == last:
            trainer.callbacks = [other for other in trainer.callbacks if other not in ours]
            return trainer
        datamodule.position, first = datamodule.position + 1, False


def _make_trainer(arguments: dict[str, Any], ours: list[Callback], saver: ModelCheckpoint) -> Any:
    """Build a ``Trainer`` from copies, since it adds to its list of callbacks and binds its strategy to itself."""
    given = arguments.get("callbacks")
    given = given() if callable(given) else given
    callbacks = [*([given] if isinstance(given, Callback) else given or []), *ours]
    saves = arguments.get("enable_checkpointing") is not False and not arguments.get("barebones")
    if saves and not any(isinstance(callback, Checkpoint) for callback in callbacks):
        callbacks.append(saver)
    arguments = {**arguments, "callbacks": callbacks}
    if isinstance(arguments.get("strategy"), Strategy):
        arguments["strategy"] = copy.deepcopy(arguments["strategy"])
    if arguments.get("logger") == []:
        arguments["logger"] = False
    return Trainer(**arguments)


class _PartOfStream(Callback):
    """Sets the budget and the seed, which depend on a position that is known only once a checkpoint is read."""

    def __init__(self, scope: contextlib.ExitStack, recipe_decides: bool) -> None:
        self.scope, self.recipe_decides = scope, recipe_decides

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        trainer.should_stop = upgrade_lightning(checkpoint)["stopped"]  # a task that ended early is over

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self.recipe_decides and not trainer.fast_dev_run:
            recipe = module.recipe.for_task(module._first_task)
            recipe = recipe.replace(epochs=1) if module.rests else recipe
            tasks = max(len(module._stream.task_labels), len(module._stream.experiences))
            trainer.fit_loop.epoch_loop.max_steps = recipe.steps * tasks if recipe.steps else -1
            trainer.fit_loop.max_epochs = recipe.epochs or -1

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Seed dropout and random transforms as a strategy does."""
        self.scope.enter_context(seeded(module._stream._order_seed(), trainer.strategy.root_device))

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        """Keep Lightning from closing the loggers, whose run ends only with the stream."""
        if module._stream.position < module._stream._last:
            for logger in trainer.loggers:
                logger.save()
            trainer.loggers = []
