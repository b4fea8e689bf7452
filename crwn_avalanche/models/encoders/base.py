"""What every encoder offers to the models that read it out."""

import torch
from torch import Tensor, nn

from crwn_avalanche.errors import NotApplicable


def exporting() -> bool:
    """Whether the call is being traced into a graph, which must not depend on the size of the batch."""
    return torch.onnx.is_in_onnx_export() or getattr(torch.compiler, "is_exporting", bool)()


class Encoder(nn.Module):
    """A fixed random map from flat inputs to ``units`` activations, in two steps.

    ``prepare`` does the work that is worth keeping between epochs, and ``forward`` does the rest.

    Attributes:
        costly: Whether ``prepare`` does any work.
    """

    costly = False

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def forward(self, features: Tensor) -> Tensor:
        """The activations ``(batch, units)``, from the result of ``prepare``."""
        raise NotImplementedError

    def read(self, features: Tensor, weights: Tensor) -> Tensor:
        """``self(features) @ weights.T`` for ``weights (outputs, units)``."""
        # With so few outputs, BLAS is several times faster when they are the rows of the result.
        return (weights @ self(features).T).T

    def projection(self) -> Tensor:
        """The matrix ``C (units, inputs)`` for which the activations are ``relu(Cx)``."""
        raise NotApplicable("this encoder is not one linear layer, so it has no projection matrix")
