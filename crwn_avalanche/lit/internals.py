"""Every use of Lightning's private members.

Lightning assumes that a run is one ``fit``, and has no public way to carry a run over several ``Trainer``s.
pyproject.toml bounds its version, and tests/lit/test_internals.py checks that these members exist.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def logged_steps(trainer: Trainer, at_least: int = 0) -> int:
    """Return the step that loggers are told, after raising it to ``at_least``.

    A new ``Trainer`` would start its curves at 0. ``global_step`` must do so, since it counts the task's budget.
    """
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = max(loop._batches_that_stepped, at_least)
    return loop._batches_that_stepped


def forget_last_save(saver: ModelCheckpoint) -> None:
    """Let a ``ModelCheckpoint`` save again at the ``global_step`` at which it saved the previous task."""
    saver._last_global_step_saved, saver._last_checkpoint_saved = 0, ""


@contextmanager
def continuing_a_run(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Keep a later ``Trainer`` from logging the hyperparameters again, and from resuming by itself.

    Under SLURM, or with ``OnExceptionCheckpoint``, it would resume from an earlier task's file.
    """
    logs, module._log_hyperparams = module._log_hyperparams, False
    trainer._checkpoint_connector._user_managed = True
    try:
        yield
    finally:
        module._log_hyperparams, trainer._checkpoint_connector._user_managed = logs, False
