"""A frozen network in front of a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.seeding import seeded

_download = ContextVar("download", default=True)
_CHUNK_PIXELS = 32 * 224 * 224


@contextmanager
def without_download() -> Iterator[None]:
    """Build timm backbones without their weights, for a checkpoint that is about to supply them."""
    token = _download.set(False)
    try:
        yield
    finally:
        _download.reset(token)


class Backbone(nn.Module):
    """Turns ``(batch, *input_shape)`` into flat features and never trains, batch statistics included.

    A module gets the model's inputs as they are. A timm model, given by name, loses its classifier and gets
    images as it was trained on them: in colour, at its own size and with its own normalisation.
    """

    def __init__(self, network: nn.Module | str, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.expects: Preprocessing | None = None
        if isinstance(network, str):
            network, self.expects = _timm_model(network, input_shape)
        if not isinstance(network, nn.Module):
            raise CRWNError(f"backbone must be an nn.Module or the name of a timm model, not {network!r}")
        self.network = network
        self.eval()
        device = next((parameter.device for parameter in network.parameters()), None)
        try:
            self.output_shape = tuple(self(torch.zeros(2, *input_shape, device=device)).shape[1:])
        except RuntimeError as error:
            raise CRWNError(
                f"the backbone cannot take inputs of shape {tuple(input_shape)}: {error}"
            ) from error
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    @torch.no_grad()
    def forward(self, x: Tensor, preprocessing: Preprocessing | None = None) -> Tensor:
        """``preprocessing`` is what ``x`` went through. Where that is unknown, its values are left alone."""
        if self.expects is None:
            return self._features(x)
        if preprocessing and preprocessing.pixels:
            x = self.expects.normalise(preprocessing.restore(x).expand(-1, self.expects.shape[0], -1, -1))
        if torch.compiler.is_compiling():  # a graph for any batch size cannot count chunks
            return self._features(x)
        # Batches are sized for small inputs; enlarged, a whole one would need gigabytes.
        step = max(1, _CHUNK_PIXELS // (self.expects.shape[1] * self.expects.shape[2]))
        return torch.cat([self._features(chunk) for chunk in x.split(step)])

    def _features(self, x: Tensor) -> Tensor:
        if self.expects is not None:
            channels, *size = self.expects.shape
            x = F.interpolate(x, size=size, mode="bilinear").expand(-1, channels, -1, -1)
        features = self.network(x)
        if not isinstance(features, Tensor) or features.ndim < 2 or features.shape[0] != x.shape[0]:
            raise CRWNError(
                "the backbone must return one tensor with a row of features for each input. "
                "Wrap it in a module that picks them from its output."
            )
        return features.flatten(1)


def _timm_model(name: str, input_shape: Sequence[int]) -> tuple[nn.Module, Preprocessing]:
    try:
        import timm
    except ImportError:
        raise CRWNError(f"the backbone {name!r} needs timm: pip install timm") from None
    if len(input_shape) != 3 or input_shape[0] not in (1, 3):
        raise CRWNError(f"a timm backbone takes grey or RGB images, not inputs of shape {tuple(input_shape)}")
    # timm's registry knows its own models' architectures, so rebuilding one needs no network.
    known = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if not timm.is_model(known):
        raise CRWNError(
            f"timm has no model called {name!r}. Use a name from timm.list_pretrained(), such as "
            "'timm/resnet18.a1_in1k', or pass an nn.Module."
        )
    try:
        with seeded(0):  # its first weights are drawn from the global generator
            network = timm.create_model(known, pretrained=_download.get(), num_classes=0)
    except Exception as error:  # an unknown tag, or any of the hub client's own errors
        raise CRWNError(f"cannot get the weights of the backbone {name!r}: {error}") from error
    config = timm.data.resolve_model_data_config(network)
    return network, Preprocessing(tuple(config["input_size"]), tuple(config["mean"]), tuple(config["std"]))
