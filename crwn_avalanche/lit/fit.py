"""Beginning, finishing and undoing the task of one ``fit``."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded, using_threads
from crwn_avalanche.avalanche.benchmarks.loading import data_of, filters_from, fit_router
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.lit.internals import logged_steps
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.phases import finish_training, start_training
from crwn_avalanche.training.snapshot import Snapshot, changing_tensors


class Fit(Callback):
    """Finishes a task at the end of a ``fit``, and undoes it after a refusal.

    It is a callback because only callbacks hear of an exception, and because Lightning's finders set them aside
    for their trials, which must neither finish a task nor count.

    Attributes:
        has_saved: Whether a checkpoint was written. One that is loaded after that is a finder's.
        ended: Once the task is learned: that task, and the limits that the ``Trainer`` had.
    """

    def __init__(self, model: ContinualModel) -> None:
        self.model, self._before = model, Snapshot(model)
        self.begun = self.has_saved = False
        self._starting = contextlib.ExitStack()  # open from the start of the fit to that of training
        self.ended: tuple[tuple, tuple] | None = None

    @classmethod
    def attached_to(cls, trainer: Any, model: ContinualModel) -> "Fit":
        """Add a new one as the last callback, so that the others see the task as it is in training."""
        fit = cls(model)
        trainer.callbacks = [*(other for other in trainer.callbacks if not isinstance(other, Fit)), fit]
        trainer.should_stop = False
        return fit

    def begin(self, module: Any, afresh: bool = False) -> None:
        """Make the module's tasks ready to train. With ``afresh``, ``undo`` goes back no further than this."""
        if afresh:
            self._before = Snapshot(self.model)
        else:  # a checkpoint was taken when its experience had begun
            self._with_experience(module, SharedNet.enter_experience)
        with using_threads(module.threads):
            if isinstance(self.model, ClosedFormModel):
                if module._stream is None:
                    raise CRWNError(
                        f"{type(self.model).__name__} needs a StreamDataModule, or else partial_fit"
                    )
                for label in module.task_labels:
                    self.model.add_task(label)
            else:
                start_training(self.model, module.task_labels)
        module.train()
        self.begun = True

    def _with_experience(self, module: Any, hook: Callable[[SharedNet, ExperienceData], None]) -> None:
        """Give the experience's data to a method that wants it."""
        if isinstance(self.model, SharedNet) and self.model.needs_boundaries:
            if (data := module._stream) is None:
                raise CRWNError(
                    f"{type(self.model).__name__} needs each experience whole: use a StreamDataModule"
                )
            with using_threads(module.threads), seeded(data._order_seed()):
                hook(self.model, data_of(data._in_training(), self.model.device))

    def on_train_batch_end(self, trainer: Trainer, module: Any, *others: Any) -> None:
        """End the experience after the last step, before validation and the last checkpoint see the model."""
        if self.model.catalog.in_experience and trainer.global_step >= trainer.estimated_stepping_batches:
            self._with_experience(module, SharedNet.leave_experience)

    def undo(self) -> None:
        self._before.restore()
        self.begun = False

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        """Copy what will change. Only now is the model on its device, where its buffers are other tensors."""
        self._before.keep(changing_tensors(self.model, module.task_labels))
        self._starting.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"Found \d+ module.* in eval mode")  # they are frozen on purpose

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Fit the encoder's filters and the router first, so that validation and every checkpoint have them."""
        self._starting.close()
        if (data := module._stream) is None:
            return
        with using_threads(module.threads), filters_from(self.model, data.experiences):
            pass
        if self.model.router is not None:
            with using_threads(module.threads), self.model.storing(), seeded(data._order_seed()):
                for experience in data.experiences:
                    fit_router(self.model, experience)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module._fit is self:
            module._guard.weights(changing_tensors(self.model, module.task_labels))
            module._guard.settle()
            self._with_experience(module, SharedNet.leave_experience)
            finish_training(self.model, module.task_labels)
            module._callbacks.note(trainer, module._task)
            module._fit, module._steps = None, logged_steps(trainer)
            self.ended = module._task, _limits(trainer)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.on_train_end(trainer, module)  # which Lightning skips if a checkpoint leaves nothing to train

    def is_set_aside(self, trainer: Any) -> bool:
        """Return whether a finder is making its trials."""
        return self not in trainer.callbacks

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._starting.close()
        if module._fit is self:  # a `Tuner` has left the fit before it trained
            self.undo()
            module._fit = None

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        """Undo the task after a refusal. After anything else, such as Ctrl+C, the user may want to save it."""
        self._starting.close()
        if getattr(module, "_fit", None) is self:
            module._fit = None
            if isinstance(exception, CRWNError):
                self.undo()


def check_trainer(trainer: Any, task: tuple) -> None:
    """Refuse a ``Trainer`` that would spoil the task, or cut it short."""
    if trainer.precision == "16-true":
        raise CRWNError(
            "precision cannot be '16-true': the optimiser's small numbers are zero in 16 bits, and training "
            "ends in NaN. Choose 32-true, bf16-mixed or 16-mixed."
        )
    limits = _limits(trainer)
    left = [
        limit - done
        for limit, done in zip(limits, (trainer.global_step, trainer.current_epoch), strict=True)
        if limit is not None and limit > 0
    ]
    ended = next((fit.ended for fit in trainer.callbacks if isinstance(fit, Fit)), None)
    # Whoever raises the limits between two tasks has given the second its budget.
    if left and (min(left) <= 0 or (ended and ended[0] != task and ended[1] == limits)):
        raise CRWNError(
            "this Trainer has used up steps on an earlier fit, so this one would be cut short: make a new "
            "Trainer for each task, as fit_stream does"
        )


def _limits(trainer: Trainer) -> tuple[int, int | None]:
    return trainer.max_steps, trainer.max_epochs
