"""What a model may be able to do beyond ``ContinualModel``'s contract. Having the methods is enough."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class OneLayer(Protocol):
    """One wide layer and a ``readout (classes, units)``, with or without a context in between."""

    def hidden(self, features: Tensor) -> Tensor:
        """The units' activations ``(batch, units)``, from the result of ``encode``."""


@runtime_checkable
class Represents(Protocol):
    def represent(self, features: Tensor, task: Any) -> Tensor:
        """What the read-out sees, ``(batch, n)``."""


@runtime_checkable
class WeighsUnits(Protocol):
    def class_weights(self, task: Any) -> Tensor:
        """The weight of each unit in each logit, ``(classes, units)``."""


@runtime_checkable
class Projects(Protocol):
    def projection(self) -> Tensor:
        """The matrix ``C (units, inputs)`` for which the activations are ``relu(Cx)``."""


@runtime_checkable
class InfersTask(Protocol):
    def infer_task(self, x: Tensor, *, per_image: bool = False) -> Any:
        """The label of the batch's task, or a tensor with one for each input."""
