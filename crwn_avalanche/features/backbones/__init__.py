"""Pretrained networks: by a name of timm's or Hugging Face's, from a folder, or as a module."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.features.backbones import from_timm, from_transformers
from crwn_avalanche.features.backbones.base import Network, library
from crwn_avalanche.features.backbones.view import View

_LIBRARIES = {"timm": from_timm, "transformers": from_transformers}


_stored: ContextVar[Mapping[str, Any] | None] = ContextVar("stored", default=None)


@contextmanager
def rebuilding(description: Mapping[str, Any] | None) -> Iterator[None]:
    """Build named networks without weights or downloads, for a checkpoint that is about to supply them."""
    token = _stored.set(description or {})
    try:
        yield
    finally:
        _stored.reset(token)


def open_network(network: nn.Module | str | Path, size: int | None = None) -> Network:
    """With its weights, which are downloaded on first use. ``size`` is the side of the images it will get."""
    if isinstance(network, nn.Module):
        return Network(network, _read_own)
    if not isinstance(network, str | Path):
        raise CRWNError(f"a network must be an nn.Module, a name or a folder, not {network!r}")
    try:
        if (description := _stored.get()) is not None:
            return _rebuilt(str(network), description)
        which, name = _library_of(str(network))
        with seeded(0):  # its first weights are drawn from the global generator
            return _LIBRARIES[which].fetch(name, size)
    except CRWNError:
        raise
    except Exception as error:  # the libraries and the hub's client have many errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise CRWNError(f"cannot get the weights of the network {str(network)!r}: {cause}") from error


def describe_network(network: Network) -> dict[str, Any] | None:
    """What ``rebuilding`` needs, as JSON values. None for a module of the user's."""
    if network.view is None:
        return None
    view = json.loads(json.dumps(dataclasses.asdict(network.view)))
    return {"library": network.library, "architecture": network.architecture, "view": view}


def stored_view(network: Network, description: Mapping[str, Any] | None) -> View | None:
    """How a stored model showed images to this network. Format 1 has no description, and knew one way."""
    return View.from_json(description["view"]) if description else network.view and network.view.plain()


def _rebuilt(name: str, description: Mapping[str, Any]) -> Network:
    architecture = description.get("architecture") or {"name": _in_timm(name), "arguments": {}}
    with seeded(0):
        network = _LIBRARIES[description.get("library", "timm")].rebuild(architecture)
    return dataclasses.replace(network, view=stored_view(network, description))


def _in_timm(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


def _library_of(name: str) -> tuple[str, str]:
    if (config := user_path(name) / "config.json").is_file():
        return "transformers" if "model_type" in json.loads(config.read_bytes()) else "timm", str(
            config.parent
        )
    if Path(name).is_absolute() or name.startswith((".", "~")):
        raise CRWNError(f"{name} is not a folder with a network's config.json and weights")
    if "/" in _in_timm(name):
        return "timm" if name.startswith(("hf-hub:", "hf_hub:")) else "transformers", name
    if not library("timm").is_model(_in_timm(name)):
        raise CRWNError(
            f"timm has no model called {name!r}. Use a name such as 'timm/resnet18.a1_in1k' or "
            "'facebook/dinov2-small', a folder, or an nn.Module."
        )
    return "timm", _in_timm(name)


def _read_own(module: nn.Module, x: Tensor) -> list[Tensor]:
    features = module(x)
    if hasattr(features, "last_hidden_state"):  # what a model of transformers returns
        pooled, last = getattr(features, "pooler_output", None), features.last_hidden_state
        features = last.mean((2, 3) if last.ndim == 4 else 1) if pooled is None else pooled
    if not isinstance(features, Tensor) or features.ndim < 2 or features.shape[0] != x.shape[0]:
        raise CRWNError(
            "the network must return one tensor with a row of features for each input. "
            "Wrap it in a module that picks them from its output."
        )
    return [features.flatten(1)]
