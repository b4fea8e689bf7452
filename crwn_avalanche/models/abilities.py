"""Optional abilities of a model, beyond ``ContinualModel``'s contract. Having the methods is enough."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class OneLayer(Protocol):
    """A model with one wide layer and a ``readout (classes, units)``, with or without a context in between."""

    def hidden(self, features: Tensor) -> Tensor:
        """Return the units' activations ``(batch, units)``, from the result of ``encode``."""


@runtime_checkable
class Represents(Protocol):
    def represent(self, features: Tensor, task: Any) -> Tensor:
        """Return the read-out's input, ``(batch, n)``."""


@runtime_checkable
class WeighsUnits(Protocol):
    def class_weights(self, task: Any) -> Tensor:
        """Return the weight of each unit in each logit, ``(classes, units)``."""


@runtime_checkable
class Projects(Protocol):
    def projection(self) -> Tensor:
        """Return the matrix ``C (units, inputs)`` for which the activations are ``relu(Cx)``."""


@runtime_checkable
class InfersTask(Protocol):
    def infer_task(self, x: Tensor, *, per_image: bool = False) -> Any:
        """Return the label of the batch's task, or a tensor with one for each input."""
