"""timm's networks."""

import inspect
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from crwn_avalanche.features.backbones.base import BLOCKS, Network, library
from crwn_avalanche.features.backbones.view import View


def fetch(name: str, size: int | None) -> Network:
    """A name in timm's registry, a repository of the hub with ``hf-hub:`` in front, or a folder."""
    timm = library("timm")
    options: dict[str, Any] = {"pretrained": True, "num_classes": 0}
    arguments: dict[str, Any] = {}
    if (folder := Path(name)).is_dir():
        # timm's own `local-dir:` reads safetensors only in its latest releases.
        config = json.loads((folder / "config.json").read_bytes())
        weights = min(folder.glob("*.safetensors"), default=folder / "pytorch_model.bin")
        name, arguments = config["architecture"], _layout(config.get("model_args", {}))
        options["pretrained_cfg"] = {**config.get("pretrained_cfg", config), "file": str(weights)}
    module = timm.create_model(name, **options, **arguments)
    # A transformer's position embedding is made for one size, and timm resamples it when asked.
    if size is not None and module.pretrained_cfg.get("fixed_input_size"):
        arguments["img_size"] = size
        module = timm.create_model(name, **options, **arguments)
    return _network(module, {"name": module.pretrained_cfg["architecture"], "arguments": arguments})


def rebuild(architecture: dict[str, Any]) -> Network:
    timm = library("timm")
    if not timm.is_model(architecture["name"]):  # with a prefix, timm would read from the hub or a folder
        raise ValueError(f"timm has no model called {architecture['name']!r}")
    arguments = _layout(architecture["arguments"])
    return _network(timm.create_model(architecture["name"], num_classes=0, **arguments), architecture)


def _layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """A file's arguments for the network, without its classifier and any that would make timm read or fetch."""
    others = ("num_classes", "pretrained", "checkpoint_path", "cache_dir")
    return {key: value for key, value in arguments.items() if not key.startswith(others)}


def _network(module: Any, architecture: dict[str, Any]) -> Network:
    config = library("timm.data").resolve_model_data_config(module)
    view = View(
        tuple(config["input_size"]),
        tuple(config["mean"]),
        tuple(config["std"]),
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        crop=min(config["crop_pct"], 1.0),
        squash=config["crop_mode"] == "squash",
    )
    return Network(module, _read, view, "timm", architecture)


def _read(module: Any, images: Tensor) -> list[Tensor]:
    if not hasattr(module, "forward_intermediates"):
        return [module(images)]
    options = {"indices": min(BLOCKS, len(module.feature_info) - 1), "norm": True}
    if "return_prefix_tokens" in inspect.signature(module.forward_intermediates).parameters:
        options["return_prefix_tokens"] = True
    last, blocks = module.forward_intermediates(images, **options)
    parts = [module.forward_head(last)]
    for block in reversed(blocks):
        grid, *tokens = block if isinstance(block, tuple) else [block]
        if tokens and tokens[0] is not None and block is not blocks[-1]:
            parts.append(tokens[0][:, 0])
        if tokens or block is not blocks[-1]:  # a convolutional network's usual features are this very mean
            parts.append(grid.mean((2, 3)))
    return parts
