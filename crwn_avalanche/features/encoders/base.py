"""What every encoder offers to the models that read it out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_choice


def exporting() -> bool:
    """Whether the call is being traced into a graph, which must not depend on the size of the batch."""
    return torch.onnx.is_in_onnx_export() or getattr(torch.compiler, "is_exporting", bool)()


def image_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """``shape`` as channels, height and width."""
    if len(shape) not in (2, 3):
        raise CRWNError(
            f"this encoder needs images, (channels, height, width) or (height, width), but "
            f"the inputs have shape {tuple(shape)}. For flat inputs or a backbone, use "
            "encoder='paper' or 'gaussian'."
        )
    channels, height, width = (1, *shape)[-3:]
    return channels, height, width


def blur(images: Tensor) -> Tensor:
    """A 3 × 3 binomial blur, without which filters of single pixels respond to jagged edges."""
    images = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for _ in range(2):
        images = images[:, :, 1:] + images[:, :, :-1]
        images = (images[..., 1:] + images[..., :-1]) / 4
    return images


class Encoder(nn.Module):
    """A fixed random map from flat inputs to ``units`` activations, in two steps.

    ``prepare`` does the work that is worth keeping between epochs, and ``forward`` does the rest.

    Attributes:
        costly: Whether ``prepare`` does any work.
        drawn: False while it still needs images to draw its filters from.
        storing: Whether the results of ``prepare`` may go to the feature store.
        kernel: ``sparse``, ``dense``, or ``auto``: sparse on a CPU and dense products elsewhere.
    """

    costly = False
    drawn = True
    storing = False
    kernel = "auto"

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def take_parts(self, widths: Sequence[int]) -> None:
        """Learn that the inputs are a backbone's outputs of these widths, side by side."""

    def draw(self, x: Tensor, generator: torch.Generator) -> None:
        """Make the filters from these flat inputs."""

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def forward(self, features: Tensor) -> Tensor:
        """The activations ``(batch, units)``, from the result of ``prepare``."""
        raise NotImplementedError

    def read(self, features: Tensor, weights: Tensor) -> Tensor:
        """``self(features) @ weights.T`` for ``weights (outputs, units)``."""
        # With so few outputs, BLAS is several times faster when they are the rows of the result.
        return (weights @ self(features).T).T

    def read_with_context(self, features: Tensor, readout: Tensor, context: Tensor) -> Tensor:
        """``(self(features) * context) @ readout.T`` for ``readout (outputs, units)`` and ``context (units,)``."""
        # Scaling the read-out costs outputs × units; scaling the activations would cost batch × units.
        return self.read(features, readout * context)

    def projection(self) -> Tensor:
        """The matrix ``C (units, inputs)`` for which the activations are ``relu(Cx)``."""
        raise NotApplicable("this encoder is not one linear layer, so it has no projection matrix")

    def tiled(self, x: Tensor) -> bool:
        """Whether the sparse kernel is the one to use on this batch."""
        check_choice("kernel", self.kernel, ("auto", "sparse", "dense"))
        if exporting() or not len(x):
            return False
        return x.device.type == "cpu" if self.kernel == "auto" else self.kernel == "sparse"
