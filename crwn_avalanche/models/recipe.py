"""The one definition of a task's loss, optimiser, schedule and budget."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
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
        head_lr: Another rate for the model's last layer. The schedule applies to it too.
        first_task_lr: Another rate for the model's first task.
        momentum: For ``sgd`` and ``rmsprop``.
        beta1: For ``adam`` and ``adamw``: how much of the mean gradient each step keeps.
        weight_decay: As in torch's optimiser of that name.
        schedule: ``constant``; ``linear`` or ``cosine`` decay to zero over the task; or ``step``.
        milestones: For ``step``: the shares of the task at which the rate falls. By default 0.5 and 0.75.
        gamma: For ``step``: the factor of each fall.
        warmup_steps: Steps over which the rate first rises from zero.
        steps: The budget of a task in steps; 1,000 if ``epochs`` is not given either.
        epochs: The budget of a task in passes over its data.
        first_task_steps: Another budget for the model's first task, in steps.
        first_task_epochs: The same in passes over its data.
        batch_size: The examples of one step.
        loss: ``cross_entropy``, or ``square`` distance to the one-hot label.

    Examples:
        >>> recipe = crwn.Recipe(optimizer="adam", lr=0.001).replace(epochs=3)
        >>> recipe.steps, recipe.epochs
        (None, 3)

    """

    optimizer: str = "rmsprop"
    lr: float = 0.01
    head_lr: float | None = None
    first_task_lr: float | None = None
    momentum: float = 0.0
    beta1: float = 0.9
    weight_decay: float = 0.0
    schedule: str = "constant"
    milestones: Sequence[float] | None = None
    gamma: float = 0.1
    warmup_steps: int = 0
    steps: int | None = None
    epochs: int | None = None
    first_task_steps: int | None = None
    first_task_epochs: int | None = None
    batch_size: int = 128
    loss: str = "cross_entropy"

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, _OPTIMIZERS)
        check_choice("schedule", self.schedule, ("constant", "linear", "cosine", "step"))
        check_choice("loss", self.loss, ("cross_entropy", "square"))
        check_number("lr", self.lr)
        for name in ("head_lr", "first_task_lr"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        for name in ("first_task_steps", "first_task_epochs"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.first_task_steps and self.first_task_epochs:
            raise CRWNError("give the budget of the first task in steps or in epochs, not in both")
        check_number("gamma", self.gamma, below=1)
        for share in self.milestones or ():
            check_number("each of milestones, as a share of the task,", share, below=1)
        if self.schedule != "step" and (self.milestones or self.gamma != Recipe.gamma):
            raise CRWNError(f"milestones and gamma apply to the schedule step, not to {self.schedule}")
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

    def for_task(self, first: bool) -> "Recipe":
        """Return a copy whose ``steps`` and ``epochs`` are those of the first task, or of any other."""
        if first and (self.first_task_steps or self.first_task_epochs):
            return self.replace(steps=self.first_task_steps, epochs=self.first_task_epochs)
        return self

    def lr_factor(self, step: int, total_steps: int, first_task: bool = False) -> float:
        """Return the factor of ``lr`` at ``step``, counted from 0."""
        peak = self.first_task_lr / self.lr if first_task and self.first_task_lr else 1.0
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        if self.schedule == "constant":
            return peak
        if self.schedule == "step":
            return peak * self.gamma ** sum(
                step / total_steps >= share for share in self.milestones or (0.5, 0.75)
            )
        left, length = max(total_steps - step, 0), max(total_steps - self.warmup_steps, 1)
        if self.schedule == "cosine":
            return peak * (1 - math.cos(math.pi * left / length)) / 2
        return peak * left / length

    def make_optimizer(
        self, parameters: Iterable[Tensor], head: Collection[Tensor] = ()
    ) -> torch.optim.Optimizer:
        """Return the optimiser. With a ``head_lr`` it has a second group, of the parameters that are in ``head``."""
        given, in_head = list(parameters), set(head if self.head_lr else ())
        groups: list[dict[str, Any]] = [{"params": [p for p in given if p not in in_head]}]
        if self.head_lr:
            groups.append({"params": [p for p in given if p in in_head], "lr": self.head_lr, "is_head": True})
        extra: dict[str, Any] = {"momentum": self.momentum} if self.momentum else {}
        if self.optimizer.startswith("adam"):
            extra["betas"] = (float(self.beta1), 0.999)
        return _OPTIMIZERS[self.optimizer](groups, lr=self.lr, weight_decay=self.weight_decay, **extra)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of ``logits (batch, classes)`` against ``labels (batch,)``."""
        if self.loss == "cross_entropy":
            return F.cross_entropy(logits, labels)
        target = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
        return (logits - target).masked_fill(logits < 0.9 * RULED_OUT, 0).square().sum(1).mean()
