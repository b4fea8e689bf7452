"""The one definition of a task's loss, optimiser, schedule and budget."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int, check_number

# The logit of a class that may not answer. It is finite, so that differences and 16 bits can hold it.
RULED_OUT = -10_000.0
_OPTIMIZERS: dict[str, Any] = {
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


def ruled_out(logits: Tensor, absent: Tensor) -> Tensor:
    """Mask the ``absent`` classes in ``logits (batch, classes)``, even against distances below ``RULED_OUT``."""
    return torch.where(absent, (2 * logits.detach().amin(1, keepdim=True)).clamp(max=RULED_OUT), logits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training of one task. The defaults are the paper's for CRWN.

    Args:
        optimizer: ``rmsprop``, ``adam``, ``adamw`` or ``sgd``. It starts afresh on every task.
        lr: The learning rate, at its peak if there is a schedule.
        first_task_lr: Another rate for the model's first task.
        momentum: For ``sgd`` and ``rmsprop``.
        beta1: For ``adam`` and ``adamw``: how much of the mean gradient each step keeps.
        weight_decay: As in torch's optimiser of that name.
        schedule: ``constant``, or ``linear`` decay to zero over the task.
        warmup_steps: Steps over which the rate first rises from zero.
        steps: The budget of a task in steps; 1,000 if ``epochs`` is not given either.
        epochs: The budget of a task in passes over its data.
        batch_size: The examples of one step.
        loss: ``cross_entropy``, or ``square`` distance to the one-hot label.

    Examples:
        >>> recipe = crwn.Recipe(optimizer="adam", lr=0.001).replace(epochs=3)
        >>> recipe.steps, recipe.epochs
        (None, 3)

    """

    optimizer: str = "rmsprop"
    lr: float = 0.01
    first_task_lr: float | None = None
    momentum: float = 0.0
    beta1: float = 0.9
    weight_decay: float = 0.0
    schedule: str = "constant"
    warmup_steps: int = 0
    steps: int | None = None
    epochs: int | None = None
    batch_size: int = 128
    loss: str = "cross_entropy"

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, _OPTIMIZERS)
        check_choice("schedule", self.schedule, ("constant", "linear"))
        check_choice("loss", self.loss, ("cross_entropy", "square"))
        check_number("lr", self.lr)
        if self.first_task_lr is not None:
            check_number("first_task_lr", self.first_task_lr)
        check_number("momentum", self.momentum, zero=True, below=1)
        check_number("beta1", self.beta1, zero=True, below=1)
        check_number("weight_decay", self.weight_decay, zero=True)
        check_int("warmup_steps", self.warmup_steps, 0)
        check_int("batch_size", self.batch_size)
        if self.momentum and self.optimizer.startswith("adam"):
            raise CRWNError(f"momentum applies to sgd and rmsprop, not to {self.optimizer}, which has beta1")
        if self.beta1 != Recipe.beta1 and not self.optimizer.startswith("adam"):
            raise CRWNError(f"beta1 applies to adam and adamw, not to {self.optimizer}, which has momentum")
        if self.steps is None and self.epochs is None:
            object.__setattr__(self, "steps", 1000)
        if self.epochs is None:
            check_int("steps", self.steps)
        elif self.steps is None:
            check_int("epochs", self.epochs)
        else:
            raise CRWNError("give the budget of a task in steps or in epochs, not in both")

    def replace(self, **changes: Any) -> "Recipe":
        """Return a copy with other values. A budget in steps takes the place of one in epochs, and the reverse."""
        if changes.get("steps") is not None or changes.get("epochs") is not None:
            changes = {"steps": None, "epochs": None, **changes}
        return dataclasses.replace(self, **changes)

    def lr_factor(self, step: int, total_steps: int, first_task: bool = False) -> float:
        """Return the factor of ``lr`` at ``step``, counted from 0."""
        peak = self.first_task_lr / self.lr if first_task and self.first_task_lr else 1.0
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        if self.schedule == "constant":
            return peak
        return peak * max(total_steps - step, 0) / max(total_steps - self.warmup_steps, 1)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        extra: dict[str, Any] = {"momentum": self.momentum} if self.momentum else {}
        if self.optimizer.startswith("adam"):
            extra["betas"] = (float(self.beta1), 0.999)
        return _OPTIMIZERS[self.optimizer](parameters, lr=self.lr, weight_decay=self.weight_decay, **extra)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of ``logits (batch, classes)`` against ``labels (batch,)``."""
        if self.loss == "cross_entropy":
            return F.cross_entropy(logits, labels)
        target = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
        return (logits - target).masked_fill(logits < 0.9 * RULED_OUT, 0).square().sum(1).mean()
