"""A pretrained network, with all that decides its features."""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.transform import ImageTransform
from crwn_avalanche.features.encoders.base import exporting

# Earlier blocks add little to a read-out, and each makes the feature store larger.
BLOCKS = 4


@dataclasses.dataclass(frozen=True)
class Pooling:
    """Which summaries of its last block a network gives first.

    Attributes:
        first: ``pooler``, the library's pooled output, or ``token``: the class token, where there is one.
        second: ``mean`` of the patches or class ``token``, whichever the first is not made from. None for a
            network that gives its pooled output alone.
    """

    first: str = "pooler"
    second: str | None = "mean"


@dataclasses.dataclass(frozen=True)
class Network:
    """A network without its classifier.

    Attributes:
        reader: The library's function behind ``read``.
        transform: Its preprocessing, which is stored under the key ``view``. None for a module of the user's,
            which gets inputs as they are.
        architecture: JSON values from which the library builds the module again, without a download.
        revision: The commit of the hub's repository, if it came from one.
    """

    module: nn.Module
    reader: Callable[[Any, Tensor, Pooling], list[Tensor]]
    transform: ImageTransform | None = None
    library: str | None = None
    architecture: Any = None
    pooling: Pooling = Pooling()
    revision: str | None = None

    def read(self, x: Tensor) -> list[Tensor]:
        """Return features ``(batch, n)``: first the pooled ones, then summaries of the last blocks."""
        return self.reader(self.module, x, self.pooling)


def network_inputs(source: Network, x: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """Convert a model's inputs, which went through ``preprocessing``, to what the network takes."""
    if source.transform is None:
        return x
    if preprocessing is not None and preprocessing.pixels:
        x = source.transform(preprocessing.restore(x))
    else:
        x = source.transform(x, pixels=False)
    return x if exporting() else x.contiguous(memory_format=torch.channels_last)


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CRWNError(f"this network needs {name}: pip install {name}") from None


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Return whether two results differ by no more than rounding."""
    ours, theirs = ours.float().nan_to_num(), theirs.float().nan_to_num()
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-3 * theirs.norm())


def whole_patches(module: nn.Module, size: int) -> int:
    """Round ``size`` up to a multiple of the network's patches, which would otherwise miss the image's edge."""
    stem = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is None or stem.kernel_size != stem.stride or stem.padding not in ((0, 0), "valid"):
        return size
    return size + -size % stem.stride[0]


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Fill a rebuilt network from the one that its library loaded."""
    if missing := target.load_state_dict(source.state_dict(), strict=False).missing_keys:
        raise ValueError(f"its config describes weights that it does not have, such as {missing[0]}")
