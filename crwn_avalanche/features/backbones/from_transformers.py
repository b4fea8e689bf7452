"""Open Hugging Face's image networks. Code that comes with a repository is never run."""

import contextlib
import dataclasses
import inspect
import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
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


def transform_of(origin: Origin, own_crop: bool) -> ImageTransform:
    with _quiet() as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(
            origin.name, revision=origin.asked or "main", trust_remote_code=False
        )
        return measure_transform(
            lambda image: processor(image, return_tensors="pt").pixel_values[0],
            stated_crop=getattr(processor, "crop_pct", None),
            own_crop=own_crop,
        )


def fetch(origin: Origin, transform: ImageTransform, size: int | None) -> Network:
    whole, report = _load(origin)
    # Some families build their pooler only on request, though their classifier reads it.
    has_pooler = any("pooler." in key for key in report["unexpected_keys"])
    arguments = {}
    if has_pooler and "add_pooling_layer" in inspect.signature(type(whole).__init__).parameters:
        whole, report = _load(origin, **(arguments := {"add_pooling_layer": True}))
    if getattr(whole.config, "mask_ratio", 0):  # a masked autoencoder would hide most patches, at random
        whole.config.mask_ratio = 0.0
    architecture = json.loads(whole.config.to_json_string(use_diff=False)) | arguments
    architecture.pop("_name_or_path", None)  # where a folder lay is no part of the network

    # transformers draws missing weights at random. As NaN they show whether the features depend on them.
    weights = whole.float().state_dict()
    missing = [key for key in sorted(report["missing_keys"]) if weights[key].is_floating_point()]
    for key in missing:
        weights[key].fill_(math.nan)
    loaded = _image_half(whole)
    transform = transform.overridden(size and whole_patches(loaded, size), None)
    output = _run(loaded, x := transform(probe_images(1, *transform.shape)))
    pooling = _pooling(loaded, output)
    if not (pooled := _pooled(loaded, output, pooling)).isfinite().all():
        raise ValueError(
            f"its files lack {len(missing)} of its {len(weights)} weights, such as {missing[-1]}"
            if missing
            else "its features are not finite"
        )
    for key in missing:
        weights[key].zero_()

    # The network in use is built as a checkpoint will build it, so that the two cannot differ.
    network = dataclasses.replace(rebuild(architecture, pooling), transform=transform)
    copy_weights(loaded, network.module)
    if not agree(network.read(x)[0], pooled):
        raise ValueError("it gives other features on a second pass, or when it is built from its config")
    return network


def _load(origin: Origin, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """Return the network, and transformers' report of the weights that were missing or left over."""
    options = {"revision": origin.asked or "main", "trust_remote_code": False, "output_loading_info": True}
    with _quiet() as transformers:
        return transformers.AutoModel.from_pretrained(origin.name, **options, **arguments)


def rebuild(architecture: dict[str, Any], pooling: Pooling) -> Network:
    plain = json.loads(json.dumps(architecture), object_hook=_self_contained)
    arguments = {"add_pooling_layer": True} if plain.pop("add_pooling_layer", False) else {}
    with _quiet() as transformers:
        config = transformers.AutoConfig.for_model(**plain)
        module = _image_half(transformers.AutoModel.from_config(config, trust_remote_code=False, **arguments))
    if pooling.first == "token" and _has_class_token(module) and getattr(module, "pooler", None) is not None:
        module.pooler = None
    return Network(module.float().eval(), _read, None, "transformers", architecture, pooling)


def _self_contained(config: dict[str, Any]) -> dict[str, Any]:
    """Remove or refuse the keys of a config, or of a nested one, that transformers would look up on the hub."""
    if isinstance(config.get("backbone"), str) or str(config.get("model_type")).startswith("timm"):
        raise CRWNError("the stored network names another one, which would have to be downloaded")
    # A key such as attn_implementation could name code.
    return {key: value for key, value in config.items() if "implementation" not in key}


def renamed(module: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return weights that an earlier release of transformers saved, under the names that this release uses."""
    with _quiet(), seeded(0):
        again, report = type(module).from_pretrained(
            None, config=module.config, state_dict=dict(stored), output_loading_info=True
        )
    if set(report["missing_keys"]) & module.state_dict().keys():
        raise CRWNError("the backbone's weights have names that this transformers does not know: upgrade it")
    return {key: again.state_dict()[key] for key in module.state_dict()}


def _image_half(module: Any) -> Any:
    """Return the vision model alone. CLIP and its kin also hold a network for text."""
    return getattr(module, "vision_model", module)


def _has_class_token(module: Any) -> bool:
    return getattr(getattr(module, "embeddings", None), "cls_token", None) is not None


def _pooling(module: Any, output: Any) -> Pooling:
    """Take the pooler, unless it has no weights, as in the checkpoint of a classifier that reads the class token."""
    if not _has_class_token(module):
        return Pooling()
    if getattr(output, "pooler_output", None) is None or not output.pooler_output.isfinite().all():
        return Pooling(first="token")
    return Pooling(second="token" if getattr(module.config, "use_mean_pooling", False) else "mean")


def _run(module: Any, images: Tensor) -> Any:
    options: dict[str, Any] = {"output_hidden_states": True}
    if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
        options["interpolate_pos_encoding"] = True
    if (
        module.config.model_type == "vit_mae"
    ):  # it sorts its patches by this noise, which by default is random
        patches = math.prod(side // module.config.patch_size for side in images.shape[2:])
        options["noise"] = torch.arange(patches).to(images.device, torch.float32).expand(images.shape[0], -1)
    return module(pixel_values=images, **options)


def _pooled(module: Any, output: Any, pooling: Pooling) -> Tensor:
    if pooling.first == "token" and _has_class_token(module):
        return output.last_hidden_state[:, 0]
    pooled = getattr(output, "pooler_output", None)
    return _mean(output.last_hidden_state) if pooled is None else pooled.flatten(1)


def _mean(block: Tensor) -> Tensor:
    return block.mean((2, 3) if block.ndim == 4 else 1)


def _read(module: Any, images: Tensor, pooling: Pooling) -> list[Tensor]:
    output = _run(module, images)
    parts, earlier = [_pooled(module, output, pooling)], output.hidden_states[-BLOCKS:-1][::-1]
    if not _has_class_token(module):
        return [*parts, *map(_mean, earlier)]
    first_patch, last = 1 + getattr(module.config, "num_register_tokens", 0), output.last_hidden_state
    parts.append(last[:, 0] if pooling.second == "token" else _mean(last[:, first_patch:]))
    norm = getattr(module, "layernorm", None) or getattr(module, "norm", None) or nn.Identity()
    for block in map(norm, earlier):
        parts += [block[:, 0], _mean(block[:, first_patch:])]
    return parts


@contextlib.contextmanager
def _quiet() -> Iterator[Any]:
    """Import transformers, and silence its progress bars and its report of the classifier that we leave out."""
    transformers = library("transformers")
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
