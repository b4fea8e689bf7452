"""Trace the layers of any network with one forward pass, and select those that get gains."""

import collections
import dataclasses
import fnmatch
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.features.backbones.backbone import Backbone

TRACED = 3  # inputs
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHANNEL_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
# What timm and transformers call the layers that make an attention's keys and values.
_KEYS_AND_VALUES = {"key", "value", "k_proj", "v_proj", "k", "v", "kv", "qkv"}


@dataclasses.dataclass
class Layer:
    """A module of a network that returns one tensor.

    Attributes:
        name: Its dotted name in the network.
        kind: ``product`` for a convolution or a linear layer, ``norm``, or ``other``.
        types: The names of its class and of that one's bases.
        axis: Where its output has its channels: 1 or -1.
        widths: The numbers of channels that it gave. A module that is called twice may give two.
        scaled: Whether it is a norm whose own scale can carry a gain.
        normalised: Whether its output goes straight into a norm.
        example: The arguments of its first call, if they were asked for.
    """

    name: str
    kind: str
    types: list[str]
    axis: int
    widths: list[int]
    input_shape: tuple[int, ...]
    scaled: bool
    normalised: bool = False
    example: Any = None

    @property
    def width(self) -> int:
        return self.widths[0]

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def last_name(self) -> str:
        return self.name.rpartition(".")[2]


@torch.no_grad()
def trace(network: nn.Module, run: Callable[[], Any], examples: bool = False) -> list[Layer]:
    """Return the layers that ``run`` calls, in the order in which they first return."""
    layers: dict[str, Layer] = {}
    product: Layer | None = None
    product_output: Tensor | None = None

    def note(name: str, module: nn.Module, arguments: tuple, named: dict, output: Any) -> None:
        nonlocal product, product_output
        if not isinstance(output, Tensor) or output.ndim < 2:
            return
        kind = _kind(module)
        x = arguments[0] if arguments else None
        axis = _axis(module, output, product)
        scaled = kind == "norm" and _has_scale(module)
        width = len(own_tensors(module)["weight"]) if scaled else output.shape[axis]
        types, shape = [cls.__name__ for cls in type(module).__mro__], tuple(getattr(x, "shape", ()))
        layer = layers.setdefault(name, Layer(name, kind, types, axis, [], shape, scaled))
        layer.widths = list(dict.fromkeys([*layer.widths, width]))
        if examples and layer.example is None:
            layer.example = tuple(a.clone() if isinstance(a, Tensor) else a for a in arguments), named
        if kind == "norm" and product is not None and x is product_output:
            product.normalised = True
        if kind == "product":
            product, product_output = layer, output

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        run()
    return list(layers.values())


def trace_backbone(backbone: Backbone, examples: bool = False) -> list[Layer]:
    """Trace a backbone's network on a few fixed inputs."""
    x = (
        torch.arange(TRACED * torch.Size(backbone.input_shape).numel())
        .sin()
        .view(TRACED, *backbone.input_shape)
    )
    like = next(backbone.parameters(), x)
    return trace(backbone.network, lambda: backbone.run(x.to(like)), examples)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's ``weight`` and ``bias``, if they are its own parameters or buffers and not computed."""
    held = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    return {name: held[name] for name in ("weight", "bias") if name in held}


def _has_scale(module: nn.Module) -> bool:
    shapes = {name: tensor.shape for name, tensor in own_tensors(module).items()}
    return "weight" in shapes and len(shapes["weight"]) == 1 and len(set(shapes.values())) == 1


def _kind(module: nn.Module) -> str:
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return "product"
    # Libraries have norms of their own, such as FrozenBatchNorm2d, which share no base class with torch's.
    is_own_norm = "Norm" in type(module).__name__ and _has_scale(module)
    return "norm" if is_own_norm or isinstance(module, (nn.LayerNorm, *_CHANNEL_NORMS)) else "other"


def _axis(module: nn.Module, output: Tensor, product: Layer | None) -> int:
    """Return the channel axis of a module's output.

    For an activation or a block it is inferred from the latest convolution or linear layer.
    """
    if isinstance(module, (nn.Linear, nn.LayerNorm)):
        return -1
    if product is None or isinstance(module, (*_CONVOLUTIONS, *_CHANNEL_NORMS)):
        return 1
    return next((axis for axis in (product.axis, 1, -1) if output.shape[axis] == product.width), product.axis)


def keys_and_values(layers: Sequence[Layer]) -> list[Layer]:
    """Select the linear layers that make an attention's keys and values. A convolutional network has none."""
    return [each for each in layers if "Linear" in each.types and each.last_name in _KEYS_AND_VALUES]


def default_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Select the layers that get gains by default.

    In a transformer these are the keys, the values and the feed-forward units, as in (IA)³ (Liu et al., 2022). In
    any other network each channel gets one gain: after its norm if it has one, or else where it is made.
    """
    if not (attention := keys_and_values(layers)):
        return [each for each in layers if each.kind != "other" and not each.normalised]

    def widens(layer: Layer) -> bool:
        return "Linear" in layer.types and bool(layer.input_shape) and layer.width > layer.input_shape[-1]

    return [each for each in layers if each in attention or widens(each) or "BatchNorm2d" in each.types]


def kernel_shapes(network: nn.Module, layers: Sequence[Layer]) -> dict[str, torch.Size]:
    """Return ``(inputs, *kernel)`` by layer name, for the convolutions whose kernels have several positions."""
    shapes = {}
    for layer in layers:
        weight = own_tensors(network.get_submodule(layer.name)).get("weight")
        if layer.kind == "product" and weight is not None and weight.shape[2:].numel() > 1:
            shapes[layer.name] = weight.shape[1:]
    return shapes


def named_layers(layers: Sequence[Layer], wanted: Sequence[str], network: str) -> list[Layer]:
    """Select the layers of these types, or whose names match or end in these patterns."""
    chosen: set[str] = set()
    for word in wanted:
        patterns = (word, f"*.{word}")
        found = [each for each in layers if any(fnmatch.fnmatchcase(each.name, p) for p in patterns)]
        # A pattern such as `layer4.*` also matches blocks and activations, whose gains could not be folded.
        found = [each for each in found if each.kind != "other"] or found
        found += [each for each in layers if word in each.types]
        if not found:
            raise CRWNError(
                f"{word!r} is neither the type nor the name of a layer. {describe_layers(layers, network)}"
            )
        chosen.update(each.name for each in found)
    return [each for each in layers if each.name in chosen]


def describe_layers(layers: Sequence[Layer], network: str) -> str:
    """Return a sentence for error messages that lists the network's layers by type."""
    names = collections.defaultdict(list)
    for layer in layers:
        names[layer.types[0]].append(layer.name)
    kinds = []
    for kind, some in names.items():
        example = f" (such as {some[-1]!r})" if some[-1] else ""  # the root module has no name
        kinds.append(f"{len(some)} {kind}{example}")
    return f"An input passes through these layers of {network}: {', '.join(kinds) or 'none'}."
