"""Hugging Face's image networks. Code that comes with a repository is never run."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from PIL import Image
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.features.backbones.base import BLOCKS, Network, library
from crwn_avalanche.features.backbones.view import View


def fetch(name: str, size: int | None) -> Network:
    """A repository of the hub, or a folder that ``save_pretrained`` wrote."""
    with _quiet() as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        module = transformers.AutoModel.from_pretrained(name, trust_remote_code=False).float()
    architecture = json.loads(module.config.to_json_string(use_diff=False))
    architecture.pop("_name_or_path", None)  # where a folder lay is no part of the network
    return _network(module, architecture, _view(processor))


def rebuild(architecture: dict[str, Any]) -> Network:
    plain = json.loads(json.dumps(architecture), object_hook=_self_contained)
    with _quiet() as transformers:
        module = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**plain), trust_remote_code=False
        )
    return _network(module.float(), architecture, None)


def _self_contained(config: dict[str, Any]) -> dict[str, Any]:
    """For a config and each one inside it: nothing that transformers would look up on the hub."""
    if isinstance(config.get("backbone"), str) or str(config.get("model_type")).startswith("timm"):
        raise CRWNError("the stored network names another one, which would have to be downloaded")
    # A key such as attn_implementation could name code.
    return {key: value for key, value in config.items() if "implementation" not in key}


def renamed(module: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights that an earlier release of transformers named, under the names that this one has for them."""
    with _quiet(), seeded(0):
        again, report = type(module).from_pretrained(
            None, config=module.config, state_dict=dict(stored), output_loading_info=True
        )
    if set(report["missing_keys"]) & module.state_dict().keys():
        raise CRWNError("the backbone's weights have names that this transformers does not know: upgrade it")
    return {key: again.state_dict()[key] for key in module.state_dict()}


def _network(module: Any, architecture: dict[str, Any], view: View | None) -> Network:
    module = getattr(module, "vision_model", module)  # the image half of CLIP and its kin
    if _has_class_token(module) and getattr(module, "pooler", None) is not None:
        module.pooler = None  # a classifier's checkpoint has no weights for it, so it would be random
    return Network(module, _read, view, "transformers", architecture)


def _view(processor: Any) -> View:
    size = {key: value for key, value in dict(processor.size).items() if value}
    sides, crop = [size.get(key) or size["shortest_edge"] for key in ("height", "width")], None
    if getattr(processor, "do_center_crop", False):
        crop = min(processor.crop_size["height"] / sides[0], 1.0)
        sides = [processor.crop_size[key] for key in ("height", "width")]
    elif sides[0] < 384:  # ConvNeXt's processor, which ResNets use too, crops only below this size
        crop = getattr(processor, "crop_pct", None)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
    interpolation = "bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic"
    return View((3, *sides), tuple(mean), tuple(std), interpolation, crop, squash="height" in size)


def _has_class_token(module: Any) -> bool:
    return getattr(getattr(module, "embeddings", None), "cls_token", None) is not None


def _read(module: Any, images: Tensor) -> list[Tensor]:
    options = {"output_hidden_states": True}
    if "interpolate_pos_encoding" in type(module).forward.__annotations__:
        options["interpolate_pos_encoding"] = True
    output = module(pixel_values=images, **options)
    last, earlier = output.last_hidden_state, output.hidden_states[-BLOCKS:-1][::-1]
    if _has_class_token(module):
        first_patch = 1 + getattr(module.config, "num_register_tokens", 0)
        blocks = [last, *map(module.layernorm, earlier)]
        return [part for block in blocks for part in (block[:, 0], block[:, first_patch:].mean(1))]
    means = [block.mean((2, 3) if block.ndim == 4 else 1) for block in (last, *earlier)]
    pooled = getattr(output, "pooler_output", None)
    return means if pooled is None else [pooled.flatten(1), *means[1:]]


@contextlib.contextmanager
def _quiet() -> Iterator[Any]:
    """transformers reports the classifier that we leave out, and draws a bar for reading the weights."""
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
