"""ModulatedNet: contexts as gains on the channels of any frozen network."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche._utils.registry import register
from crwn_avalanche._utils.text import counted
from crwn_avalanche.models.adapters.base import NetworkModel
from crwn_avalanche.models.adapters.changes import Gains, folded
from crwn_avalanche.models.adapters.kernel_gains import convolve, is_standard_convolution, reweighted
from crwn_avalanche.models.adapters.tracing import (
    default_layers,
    describe_layers,
    kernel_shapes,
    named_layers,
    own_tensors,
)
from crwn_avalanche.models.tasks import TaskState


@register("model")
class ModulatedNet(NetworkModel):
    """A frozen network in which each task multiplies every channel of some layers by ``1 + v``, and has a head.

    ``v`` starts at zero. The network stays in evaluation mode, so its batch statistics never move.

    Args:
        input_shape: The shape of one input.
        num_classes: The outputs. A task that answers among its own classes stores a head for those alone.
        network: A name such as ``timm/resnet18.a1_in1k`` or ``facebook/dinov2-small``, a folder, or a module
            that turns ``(batch, *input_shape)`` into one tensor of features. A module is copied.
        layers: Which layers get gains: a type, a type's name, a pattern for names such as ``layer4.*.bn2``,
            or a list of these. By default a transformer's keys, values and feed-forward units, and in other
            networks every norm, and every convolution or linear layer that no norm follows.
        kernels: In up to this many convolutions, counted from the input, each input channel also gets a gain for
            each position of the kernel. Those with kernels of one position are not counted.
        gain_storage: ``float16`` rounds a task's gains when it has been learned, which halves their bytes.
            Training and arithmetic keep the model's own precision.
        network_size: The side to which images are stretched for a named network. By default their longer one.
        head_scale: A fixed factor on the head. Under Adam, the head then trains at this times the rate.
        seed: Decides the order of examples, unless the strategy has a seed of its own.

    Examples:
        >>> from torch import nn
        >>> network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        >>> model = crwn.ModulatedNet((3, 16, 16), 5, network=network)
        >>> model.gains
        {'1': 8}
        >>> model.add_task(0)
        >>> model.merge(0)(torch.rand(2, 3, 16, 16)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int,
        num_classes: int,
        *,
        network: nn.Module | str | Path,
        layers: str | type | Sequence[str | type] | None = None,
        kernels: int = 0,
        gain_storage: str = "float32",
        network_size: int | None = None,
        head_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        check_choice("gain_storage", gain_storage, ("float32", "float16"))
        super().__init__(
            input_shape,
            num_classes,
            network=network,
            network_size=network_size,
            head_scale=head_scale,
            seed=seed,
        )
        self._rounds_gains = gain_storage == "float16"
        traced, name = self._traced, self.backbone.name
        if layers is None:
            self._layers = default_layers(traced)
        else:
            self.arguments["layers"] = _layer_patterns(layers)  # a checkpoint cannot hold a type
            self._layers = named_layers(traced, self.arguments["layers"], name)
        if not self._layers:
            raise CRWNError(
                f"the network has no convolution, linear layer or norm to modulate. {describe_layers(traced, name)} "
                "To put gains on one of these, name it in `layers`."
            )
        for layer in self._layers:
            if len(layer.widths) > 1:
                raise CRWNError(
                    f"the layer {layer.name!r} ({layer.types[0]}) is used in several places, with {layer.widths} "
                    "channels, so one set of gains cannot serve it: leave it out of `layers`"
                )
        check_int("kernels", kernels, 0)
        shapes = kernel_shapes(self.backbone.network, traced)
        self._kernels = dict([*shapes.items()][:kernels])
        self._standard_convolutions = {
            key for key in self._kernels if is_standard_convolution(self.backbone.network.get_submodule(key))
        }
        self._sizes = [*self.gains.values(), *(shape.numel() for shape in self._kernels.values())]
        # A named network gets images with their channels last, and would reorder its weights on every pass.
        if self.backbone.source.transform is not None:
            for module in self.backbone.network.modules():
                if type(module) is nn.Conv2d:
                    module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    @property
    def gains(self) -> dict[str, int]:
        """The number of a task's channel gains, by layer. ``task_vector`` begins with them, in this order."""
        return {layer.name: layer.width for layer in self._layers}

    def make_changes(self) -> dict[str, Tensor]:
        return {"v": nn.Parameter(torch.zeros(sum(self._sizes)))}

    def changes(self, task: TaskState) -> tuple[dict[str, Any], Gains]:
        """Return the task's replacement weights and its gains on layers' outputs.

        A norm multiplies each channel anyway, so its gain is folded in at no cost. The gain of a convolution or a
        linear layer goes on its output: in the weights it would need their gradient, which is as expensive as the
        layer itself.
        """
        network, parts = self.backbone.network, iter(self.vector_of(task).split(self._sizes))
        weights: dict[str, Any] = {}
        outputs = []
        for layer in self._layers:
            if layer.scaled:
                weights |= folded(network.get_submodule(layer.name), 1 + next(parts), layer.name)
            else:
                outputs.append((layer, 1 + next(parts)))
        # On a GPU, the gradient of `convolve` is summed in no fixed order, so runs would not repeat.
        trains_on_cpu = self.training and torch.is_grad_enabled() and self.device.type == "cpu"
        for name, shape in self._kernels.items():
            conv, v = network.get_submodule(name), next(parts).view(shape)
            if trains_on_cpu and name in self._standard_convolutions:
                weights[f"{name}.forward".lstrip(".")] = partial(convolve, conv, v)
            else:
                # Its attribute `weight` may be another task's, while another thread has the network.
                weights[f"{name}.weight".lstrip(".")] = reweighted(own_tensors(conv)["weight"], v)
        return weights, outputs

    def describe_changes(self) -> str:
        places = counted(len(self._layers), "layer")
        if self._kernels:
            places += f" and in the kernels of {counted(len(self._kernels), 'convolution')}"
        return f"{sum(self._sizes):,} gains on {places}"

    def vector_of(self, task: TaskState) -> Tensor:
        return task.v.to(self.placeholder.dtype)

    def add_task(self, label: int) -> None:
        super().add_task(label)
        self._keep_gains_as(self.placeholder.dtype, label)

    def finish_task(self, label: int) -> None:
        super().finish_task(label)
        if self._rounds_gains:
            self._keep_gains_as(torch.float16, label)

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        super()._prepare_task(label, stored)
        if self._rounds_gains and "v" in stored and stored["v"].dtype == torch.float16:
            self._keep_gains_as(torch.float16, label)

    def _keep_gains_as(self, dtype: torch.dtype, label: int) -> None:
        if (v := self.task(label).v).dtype != dtype:
            self._replace(label, v=nn.Parameter(v.detach().to(dtype), v.requires_grad))


def _layer_patterns(layers: Any) -> list[str]:
    given = list(layers) if isinstance(layers, list | tuple) else [layers]
    if not given or not all(isinstance(each, str | type) for each in given):
        raise CRWNError(f"layers must be a type, a pattern or a list of at least one, not {layers!r:.80}")
    return [each if isinstance(each, str) else each.__name__ for each in given]
