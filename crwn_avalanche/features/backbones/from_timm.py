"""Open timm's networks."""

import contextlib
import dataclasses
import inspect
from pathlib import Path
from typing import Any

from torch import Tensor

from crwn_avalanche.features.backbones.base import (
    BLOCKS,
    Network,
    Pooling,
    agree,
    copy_weights,
    library,
    whole_patches,
)
from crwn_avalanche.features.backbones.hub import Origin
from crwn_avalanche.features.backbones.probing import measure_transform, probe_images
from crwn_avalanche.features.backbones.transform import ImageTransform


def data_config(name: str, config: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return timm's settings for a network's inputs, from its registry or from a ``config.json``."""
    if config is None:
        settings = library("timm").get_pretrained_cfg(name, allow_unregistered=False).to_dict()
    else:
        settings = dict(config.get("pretrained_cfg", config))
        channels, *sides = settings.get("input_size") or (3, 224, 224)
        arguments = config.get("model_args") or {}
        if side := settings.get("fixed_input_size") and arguments.get("img_size"):
            sides = [side, side] if isinstance(side, int) else side
        settings["input_size"] = (arguments.get("in_chans", channels), *sides)
    return library("timm.data").resolve_data_config(pretrained_cfg=settings)


def transform_of(origin: Origin, own_crop: bool) -> ImageTransform:
    config = data_config(origin.name, origin.config)
    process = library("timm.data").create_transform(**config)
    return measure_transform(process, config["input_size"][0], config["crop_pct"], own_crop)


def fetch(origin: Origin, transform: ImageTransform, size: int | None) -> Network:
    arguments = _layout((origin.config or {}).get("model_args") or {})
    loaded = _load(origin, arguments)
    transform = transform.overridden(size and whole_patches(loaded, size), None)
    if loaded.pretrained_cfg.get("fixed_input_size"):
        arguments["img_size"] = list(transform.shape[1:])
        if size is not None:  # timm resamples the position embedding while it loads
            loaded = _load(origin, arguments)
    name = origin.config["architecture"] if origin.config else origin.name
    # The network in use is built as a checkpoint will build it, so that the two cannot differ.
    network = dataclasses.replace(
        rebuild({"name": name, "arguments": arguments}, Pooling()), transform=transform
    )
    copy_weights(loaded, network.module)
    x = transform(probe_images(1, *transform.shape))
    pooled = network.module(x)
    if not agree(pooled, loaded.forward_head(loaded.forward_features(x), pre_logits=True)):
        raise ValueError("without its classifier, it does not give the features that its classifier reads")
    return dataclasses.replace(network, pooling=_pooling(network.module, x, pooled))


def _load(origin: Origin, arguments: dict[str, Any]) -> Any:
    """Load a network with its classifier: timm overlooks missing weights once it is asked to drop that."""
    name, options = origin.name, {}
    if origin.revision is not None:
        name = f"hf-hub:{name}@{origin.asked}" if origin.asked else f"hf-hub:{name}"
    elif (config := origin.config) is not None:
        # timm's own `local-dir:` reads safetensors only in its latest releases.
        weights = min(Path(name).glob("*.safetensors"), default=Path(name, "pytorch_model.bin"))
        name, settings = (
            config["architecture"],
            {**config.get("pretrained_cfg", config), "file": str(weights)},
        )
        settings["num_classes"] = config.get("num_classes", settings.get("num_classes", 1000))
        options["pretrained_cfg"] = settings
    return library("timm").create_model(name, pretrained=True, **options, **_typed(arguments)).eval()


def rebuild(architecture: dict[str, Any], pooling: Pooling) -> Network:
    timm = library("timm")
    if not timm.is_model(architecture["name"]):  # with a prefix, timm would read from the hub or a folder
        raise ValueError(f"timm has no model called {architecture['name']!r}")
    module = timm.create_model(
        architecture["name"], num_classes=0, **_typed(_layout(architecture["arguments"]))
    )
    return Network(module.eval(), _read, None, "timm", architecture, pooling)


def _layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a file's arguments for the network, without its classifier and any that would make timm read or fetch."""
    others = ("num_classes", "pretrained", "checkpoint_path", "cache_dir")
    return {key: value for key, value in arguments.items() if not key.startswith(others)}


def _typed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a stored ``img_size`` to a tuple, or to one number for a square, which is all that some networks take."""
    if not isinstance(sides := arguments.get("img_size"), list):
        return arguments
    return {**arguments, "img_size": sides[0] if sides[0] == sides[1] else tuple(sides)}


def _pooling(module: Any, x: Tensor, pooled: Tensor) -> Pooling:
    """Use the network's blocks only if the pass that gives them also gives its own pooled output."""
    with contextlib.suppress(AttributeError, TypeError, ValueError, AssertionError, RuntimeError):
        if agree(_read(module, x, Pooling())[0], pooled):
            return Pooling(second="token" if getattr(module, "global_pool", None) == "avg" else "mean")
    return Pooling(second=None)


def _read(module: Any, images: Tensor, pooling: Pooling) -> list[Tensor]:
    if pooling.second is None or not hasattr(module, "forward_intermediates"):
        return [module(images)]
    options = {"indices": min(BLOCKS, len(module.feature_info) - 1), "norm": True}
    if "return_prefix_tokens" in inspect.signature(module.forward_intermediates).parameters:
        options["return_prefix_tokens"] = True
    last, blocks = module.forward_intermediates(images, **options)
    parts = [module.forward_head(last)]
    for block in reversed(blocks):
        grid, *prefix = block if isinstance(block, tuple) else [block]
        token = [prefix[0][:, 0]] if prefix and prefix[0] is not None else []
        if block is not blocks[-1]:
            parts += [*token, grid.mean((2, 3))]
        elif prefix:  # a convolutional network's pooled output is this very mean
            parts += token if token and pooling.second == "token" else [grid.mean((2, 3))]
    return parts
