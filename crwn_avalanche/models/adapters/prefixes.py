"""Prefix tuning: further keys and values in the attention of a frozen transformer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.models.adapters.changes import changed
from crwn_avalanche.models.adapters.kinds import require
from crwn_avalanche.models.adapters.tracing import Layer, keys_and_values, trace_backbone


def attentions(backbone: Backbone) -> list[list[Layer]]:
    """Return the layers that make keys and values, for each attention from the input on."""
    traced, grouped = trace_backbone(backbone), dict[str, list[Layer]]()
    for layer in require(
        keys_and_values(traced), "prompts need the attention of a transformer", traced, backbone
    ):
        grouped.setdefault(layer.parent, []).append(layer)
    return list(grouped.values())


@contextmanager
def prefixed(network: nn.Module, places: Sequence[list[Layer]], prefixes: Tensor) -> Iterator[None]:
    """Give these attentions ``prefixes (attentions, batch, length, width)``: keys in the first half, then values.

    No attention is rewritten. It gets blank tokens in front, whose keys and values are replaced, and whose outputs
    are dropped.
    """
    with changed(network) as hooks:
        for layers, prefix in zip(places, prefixes, strict=True):
            (keys, values), attention = prefix.chunk(2, 1), network.get_submodule(layers[0].parent)
            hooks.enter_context(
                attention.register_forward_pre_hook(partial(_pad, keys.shape[1]), with_kwargs=True)
            )
            hooks.enter_context(attention.register_forward_hook(partial(_drop, keys.shape[1])))
            for layer in layers:
                fused = {
                    "qkv": [keys, keys, values],
                    "kv": [keys, values],
                }  # the blanks' queries do not matter
                rows = torch.cat(
                    fused.get(layer.last_name) or [keys if layer.last_name[0] == "k" else values], 2
                )
                hooks.enter_context(
                    network.get_submodule(layer.name).register_forward_hook(partial(_replace, rows))
                )
        yield


def _pad(
    count: int, module: nn.Module, arguments: tuple, named: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    if arguments:
        return (F.pad(arguments[0], (0, 0, count, 0)), *arguments[1:]), named
    return arguments, named | {"hidden_states": F.pad(named["hidden_states"], (0, 0, count, 0))}


def _replace(rows: Tensor, module: nn.Module, arguments: tuple, output: Tensor) -> Tensor:
    return torch.cat([rows.to(output.dtype), output[:, rows.shape[1] :]], 1)


def _drop(count: int, module: nn.Module, arguments: tuple, output: Any) -> Any:
    return (output[0][:, count:], *output[1:]) if isinstance(output, tuple) else output[:, count:]
