"""Open pretrained networks: by a name of timm's or Hugging Face's, from a folder, or as a module."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.features.backbones import from_timm, from_transformers
from crwn_avalanche.features.backbones.base import Network, Pooling
from crwn_avalanche.features.backbones.hub import cause_of, locate
from crwn_avalanche.features.backbones.transform import ImageTransform

_LIBRARIES = {"timm": from_timm, "transformers": from_transformers}
_stored: ContextVar[Mapping[str, Any] | None] = ContextVar("stored", default=None)


@contextmanager
def rebuilding(description: Mapping[str, Any] | None) -> Iterator[None]:
    """Build named networks without weights or downloads, for a checkpoint that is about to supply them."""
    token = _stored.set(description)
    try:
        yield
    finally:
        _stored.reset(token)


def open_network(
    network: nn.Module | str | Path, size: int | None = None, crop: bool | float | None = None
) -> Network:
    """Return a network with its weights, which are downloaded on first use.

    ``size`` and ``crop`` are a model's ``backbone_size`` and ``backbone_crop``.
    """
    if isinstance(network, nn.Module):
        if (size, crop) != (None, None):
            raise CRWNError(
                "backbone_size and backbone_crop need a named network: a module gets inputs as they are"
            )
        return Network(network, _read_own)
    with _opening(network, size, crop):
        if (description := _stored.get()) is not None:
            return rebuild_network(description)
        origin = locate(str(network))
        transform = _LIBRARIES[origin.library].transform_of(origin, own_crop=crop is None or crop is True)
        opened = _LIBRARIES[origin.library].fetch(origin, transform.overridden(None, crop), size)
        return dataclasses.replace(opened, revision=origin.revision)


def input_side(network: str | Path, size: int | None = None, crop: bool | float | None = None) -> int:
    """Return the shorter side below which a named network would enlarge an image. No weights are read."""
    with _opening(network, size, crop):
        if (description := _stored.get()) is not None:
            return max(ImageTransform.from_json(description["view"]).resized)
        origin = locate(str(network))
        transform = _LIBRARIES[origin.library].transform_of(origin, own_crop=False)
        return max(transform.overridden(size, crop).resized)


@contextmanager
def _opening(network: object, size: int | None, crop: bool | float | None) -> Iterator[None]:
    if not isinstance(network, str | Path):
        raise CRWNError(f"a network must be an nn.Module, a name or a folder, not {network!r}")
    if size is not None:
        check_int("backbone_size", size)
        check_memory(f"a backbone_size of {size:,}", 2**13 * size**2)
    if not (isinstance(crop, bool | None) or (isinstance(crop, int | float) and 0.1 <= crop <= 1)):
        raise CRWNError(f"backbone_crop must be true, false or a share from 0.1 to 1, not {crop!r}")
    try:
        with seeded(0), torch.no_grad():  # a network's first weights are drawn from the global generator
            yield
    except CRWNError:
        raise
    except Exception as error:  # the libraries and the hub's client have many errors of their own
        raise CRWNError(f"cannot use the network {str(network)!r}: {cause_of(error)}") from error


def describe_network(network: Network) -> dict[str, Any] | None:
    """Return what ``rebuild_network`` needs, as JSON values. None for a module of the user's."""
    if network.transform is None:
        return None
    description = {
        "library": network.library,
        "architecture": network.architecture,
        "view": dataclasses.asdict(network.transform),
        "pooling": dataclasses.asdict(network.pooling),
        "revision": network.revision,
    }
    return json.loads(json.dumps(description))


def rebuild_network(description: Mapping[str, Any]) -> Network:
    """Return the described network, with random weights."""
    with seeded(0):
        network = _LIBRARIES[description["library"]].rebuild(
            description["architecture"], Pooling(**description["pooling"])
        )
    transform = ImageTransform.from_json(description["view"])
    return dataclasses.replace(network, transform=transform, revision=description["revision"])


def _read_own(module: nn.Module, x: Tensor, pooling: Pooling) -> list[Tensor]:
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
