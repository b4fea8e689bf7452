"""Adapters: small trainable changes to a frozen network, which start as no change at all."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.models.adapters.changes import can_fold, changed, folded, replace_weights
from crwn_avalanche.models.adapters.tracing import (
    Layer,
    default_layers,
    describe_layers,
    keys_and_values,
    own_tensors,
    trace_backbone,
)
from crwn_avalanche.models.layers import uniform

# What timm, transformers and torchvision call the norm in front of a block's feed-forward layers.
_SECOND_NORMS = ("norm2", "layernorm_after", "layer_norm2", "ln_2")
# A backbone runs several chunks of a batch at once, each in a thread.
_in_block = threading.local()


class Adapter(nn.Module):
    """The parameters that adapt one backbone. It holds no reference to the network."""

    def applied(self, network: nn.Module) -> AbstractContextManager:
        """Return a context in which the network computes with this adapter."""
        raise NotImplementedError

    def install(self, backbone: Backbone) -> None:
        """Make the adapter a frozen part of the backbone, by folding it into the weights if that is possible."""
        backbone.adapter = self.requires_grad_(False).eval()


def require(found: Sequence[Layer], what: str, traced: Sequence[Layer], backbone: Backbone) -> list[Layer]:
    """Return the layers that were ``found``. If there are none, say what the network has instead."""
    if not found:
        raise NotApplicable(f"{what}, and this network has none. {describe_layers(traced, backbone.name)}")
    return list(found)


class Gains(Adapter):
    """A context: a gain ``1 + v`` on each output of a transformer's linear layers, or on each channel elsewhere."""

    def __init__(self, backbone: Backbone, generator: torch.Generator) -> None:
        super().__init__()
        traced = trace_backbone(backbone, examples=True)
        wanted = (
            [each for each in traced if "Linear" in each.types]
            if keys_and_values(traced)
            else default_layers(traced)
        )
        self.layers = require(
            [
                each
                for each in wanted
                if len(each.widths) == 1 and can_fold(backbone.network.get_submodule(each.name), each)
            ],
            "gains need a convolution, a linear layer or a norm whose output is in proportion to its weights",
            traced,
            backbone,
        )
        for layer in self.layers:
            layer.example = None
        self.v = nn.Parameter(torch.zeros(sum(layer.width for layer in self.layers)))

    def applied(self, network: nn.Module) -> AbstractContextManager:
        return changed(network, gains=self._gains())

    def install(self, backbone: Backbone) -> None:
        for layer, gain in self._gains():
            replace_weights(
                backbone.network, folded(backbone.network.get_submodule(layer.name), gain, layer.name)
            )

    def _gains(self) -> list[tuple[Layer, Tensor]]:
        return list(zip(self.layers, (1 + self.v).split([layer.width for layer in self.layers]), strict=True))


class LoRA(Adapter):
    """``W + BA`` of rank 8 in the attention's projections of queries, keys and values (Hu et al., 2022)."""

    def __init__(self, backbone: Backbone, generator: torch.Generator, rank: int = 8) -> None:
        super().__init__()
        traced, network = trace_backbone(backbone), backbone.network
        attentions = {each.parent for each in keys_and_values(traced)}
        queries = [
            each
            for each in traced
            if each.parent in attentions and each.last_name in ("query", "q_proj", "q")
        ]
        found = [
            each
            for each in queries + keys_and_values(traced)
            if "weight" in own_tensors(network.get_submodule(each.name))
        ]
        layers = require(found, "LoRA needs an attention with linear layers", traced, backbone)
        self.names = [layer.name for layer in layers]
        self.down = nn.ParameterList(uniform((rank, layer.input_shape[-1]), generator) for layer in layers)
        self.up = nn.ParameterList(torch.zeros(layer.width, rank) for layer in layers)

    @contextmanager
    def applied(self, network: nn.Module) -> Iterator[None]:
        with changed(network) as hooks:
            for name, down, up in zip(self.names, self.down, self.up, strict=True):
                hook = partial(_add_low_rank, down, up)
                hooks.enter_context(network.get_submodule(name).register_forward_hook(hook))
            yield

    def install(self, backbone: Backbone) -> None:
        for name, down, up in zip(self.names, self.down, self.up, strict=True):
            key = f"{name}.weight"
            replace_weights(backbone.network, {key: backbone.network.get_parameter(key) + up @ down})


def _add_low_rank(down: Tensor, up: Tensor, module: nn.Module, arguments: tuple, output: Tensor) -> Tensor:
    return output + F.linear(F.linear(arguments[0], down), up)


class Full(Adapter):
    """A copy of all the weights. Batch statistics stay as they are."""

    def __init__(self, backbone: Backbone, generator: torch.Generator) -> None:
        super().__init__()
        named = dict(backbone.network.named_parameters(remove_duplicate=False))
        if not named:
            require([], "full needs a layer with weights", trace_backbone(backbone), backbone)
        places = {weight: place for place, weight in enumerate(backbone.network.parameters())}
        self.places = {name: places[weight] for name, weight in named.items()}
        self.weights = nn.ParameterList(weight.detach().cpu().clone() for weight in places)

    def applied(self, network: nn.Module) -> AbstractContextManager:
        return changed(network, self._by_name())

    def install(self, backbone: Backbone) -> None:
        replace_weights(backbone.network, self._by_name())

    def _by_name(self) -> dict[str, Tensor]:
        return {name: self.weights[place] for name, place in self.places.items()}


class AdaptFormer(Adapter):
    """A bottleneck beside the feed-forward layers of each of a transformer's blocks (Chen et al., 2022).

    It adds ``0.1 · up(dropout(relu(down(x))))`` to the block's output. It is not linear, so it cannot be folded.

    Args:
        backbone: A model's ``backbone``.
        generator: Draws the first weights.
        width: The units of each bottleneck.
    """

    def __init__(self, backbone: Backbone, generator: torch.Generator, width: int = 64) -> None:
        super().__init__()
        traced = trace_backbone(backbone)
        found = [each for each in traced if each.last_name in _SECOND_NORMS and "LayerNorm" in each.types]
        self.norms = require(found, "AdaptFormer needs the blocks of a transformer", traced, backbone)
        self.down = nn.ParameterList(uniform((width, norm.width), generator) for norm in self.norms)
        self.down_bias = nn.ParameterList(torch.zeros(width) for _ in self.norms)
        self.up = nn.ParameterList(torch.zeros(norm.width, width) for norm in self.norms)
        self.up_bias = nn.ParameterList(torch.zeros(norm.width) for norm in self.norms)

    @contextmanager
    def applied(self, network: nn.Module) -> Iterator[None]:
        with changed(network) as hooks:
            for block, norm in enumerate(self.norms):
                hooks.enter_context(network.get_submodule(norm.name).register_forward_pre_hook(_note_input))
                # First, since transformers collects the blocks' outputs with hooks of its own.
                add = network.get_submodule(norm.parent).register_forward_hook(
                    partial(self._add, block), prepend=True
                )
                hooks.enter_context(add)
            yield

    def _add(self, block: int, module: nn.Module, arguments: tuple, output: Any) -> Any:
        hidden = F.linear(vars(_in_block).pop("x"), self.down[block], self.down_bias[block]).relu()
        added = 0.1 * F.linear(F.dropout(hidden, 0.1, self.training), self.up[block], self.up_bias[block])
        return (output[0] + added, *output[1:]) if isinstance(output, tuple) else output + added


def _note_input(module: nn.Module, arguments: tuple) -> None:
    _in_block.x = arguments[0]


KINDS: dict[str, Any] = {"gains": Gains, "lora": LoRA, "full": Full, "adaptformer": AdaptFormer}
