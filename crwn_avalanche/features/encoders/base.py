"""The base class of the encoders, and helpers that they share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_choice


def exporting() -> bool:
    """Return whether the call is being traced for export, where the graph must not depend on the batch size."""
    return torch.onnx.is_in_onnx_export() or getattr(torch.compiler, "is_exporting", bool)()


def image_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return ``shape`` as ``(channels, height, width)``."""
    if len(shape) not in (2, 3):
        raise CRWNError(
            f"this encoder needs images, (channels, height, width) or (height, width), but "
            f"the inputs have shape {tuple(shape)}. For flat inputs or a backbone, use "
            "encoder='paper' or 'gaussian'."
        )
    channels, height, width = (1, *shape)[-3:]
    return channels, height, width


def blur(images: Tensor) -> Tensor:
    """Apply a 3 × 3 binomial blur. Without it, filters of single pixels respond to jagged edges."""
    images = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for _ in range(2):
        images = images[:, :, 1:] + images[:, :, :-1]
        images = (images[..., 1:] + images[..., :-1]) / 4
    return images


class Encoder(nn.Module):
    """A fixed random map from flat inputs to ``units`` activations, in two steps.

    ``prepare`` does the work that is worth caching between epochs, and ``forward`` does the rest.

    Attributes:
        costly: Whether ``prepare`` does any work.
        drawn: False while it still needs images to draw its filters from.
        storing: Whether the results of ``prepare`` may go to the feature store.
        kernel: Which path computes the units: ``sparse``, ``dense``, or ``auto`` for sparse on a CPU only.
    """

    costly = False
    drawn = True
    storing = False
    kernel = "auto"

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def take_parts(self, widths: Sequence[int]) -> None:
        """Declare that each input is the concatenation of a backbone's outputs of these widths."""

    def draw(self, x: Tensor, generator: torch.Generator) -> None:
        """Draw the filters from these flat inputs."""

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def forward(self, features: Tensor) -> Tensor:
        """Return the activations ``(batch, units)``, given the result of ``prepare``."""
        raise NotImplementedError

    def read(self, features: Tensor, weights: Tensor) -> Tensor:
        """Return ``self(features) @ weights.T`` for ``weights (outputs, units)``."""
        # With so few outputs, BLAS is several times faster when they are the rows of the result.
        return (weights @ self(features).T).T

    def read_with_context(self, features: Tensor, readout: Tensor, context: Tensor) -> Tensor:
        """Return ``(self(features) * context) @ readout.T`` for ``readout (outputs, units)``, ``context (units,)``."""
        # Scaling the read-out costs outputs × units; scaling the activations would cost batch × units.
        return self.read(features, readout * context)

    def projection(self) -> Tensor:
        """Return the matrix ``C (units, inputs)`` for which the activations are ``relu(Cx)``."""
        raise NotApplicable("this encoder is not one linear layer, so it has no projection matrix")

    def takes_sparse_path(self, x: Tensor) -> bool:
        """Return whether this batch takes the sparse path instead of the dense one."""
        check_choice("kernel", self.kernel, ("auto", "sparse", "dense"))
        if exporting() or not len(x):
            return False
        return x.device.type == "cpu" if self.kernel == "auto" else self.kernel == "sparse"
