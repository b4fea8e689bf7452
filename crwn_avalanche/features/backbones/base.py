"""A network of another library, and what each library has to say about it."""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.features.backbones.view import View

# Earlier blocks add little to a read-out, and each makes the feature store larger.
BLOCKS = 4


@dataclasses.dataclass
class Network:
    """A network without its classifier.

    Attributes:
        read: From the module and a batch to features ``(batch, n)``: first the network's usual ones, then
            summaries of its last blocks.
        view: None for a module of the user's, which gets inputs as they are.
        architecture: JSON values from which the library builds the module again, without a download.
    """

    module: nn.Module
    read: Callable[[Any, Tensor], list[Tensor]]
    view: View | None = None
    library: str | None = None
    architecture: Any = None


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise CRWNError(f"this network needs {name}: pip install {name}") from None
