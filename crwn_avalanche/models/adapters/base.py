"""The base class of methods that adapt a frozen network to each task: the network, the heads, and merging."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, check_int, check_number
from crwn_avalanche.features.backbones import input_side
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.models.adapters.changes import Gains, can_fold, changed, folded, replace_weights
from crwn_avalanche.models.adapters.plain import PlainNetwork
from crwn_avalanche.models.adapters.statistics import early_layers, early_statistics
from crwn_avalanche.models.adapters.tracing import TRACED, trace_backbone
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import RULED_OUT, Recipe
from crwn_avalanche.models.tasks import TaskState, task_key

_CHUNK = 32  # a router asks about a thousand images at once, whose activations would take gigabytes


class NetworkModel(ContinualModel):
    """A frozen network with a head for each task, which a subclass adapts to the task in ``changes``.

    The network's weights are never written to. It is kept as the model's ``backbone``, so it is stored, and hidden
    from plugins, as any backbone is.

    Args:
        network: A name of timm's or Hugging Face's, a folder, or a module that turns a batch of inputs into
            one tensor of features. A module is copied.
        network_size: The side to which images are stretched for a named network. By default their longer one,
            but no more than the network's own unless the shorter one is too.
        head_scale: A fixed factor on the head. Under Adam, the head then trains at this times the rate.
    """

    backbone: Backbone
    default_recipe = Recipe(
        optimizer="adam", lr=0.01, schedule="linear", warmup_steps=10, epochs=3, batch_size=32
    )

    def __init__(
        self,
        input_shape: Sequence[int] | int,
        num_classes: int,
        *,
        network: nn.Module | str | Path,
        network_size: int | None = None,
        head_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed)
        check_number("head_scale", head_scale)
        self.head_scale = head_scale
        if isinstance(network, nn.Module):
            if network_size is not None:
                raise CRWNError("network_size needs a named network: a module gets inputs as they are")
            if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
                raise CRWNError(
                    "the layers of a TorchScript module cannot be reached: give the original module"
                )
            network = self.arguments["network"] = copy.deepcopy(network).to(self.placeholder)
            self.backbone = Backbone(network, self.input_shape, precision="float32")
        else:
            short, long = min(self.input_shape[-2:]), max(self.input_shape[-2:])
            if network_size is not None:
                size = network_size
            elif short < long:  # a photograph that is kept at the network's size gets that
                size = min(long, max(short, input_side(network, crop=False)))
            else:
                size = long
            check_int("network_size", size)
            self.backbone = Backbone(network, self.input_shape, size, crop=False, precision="float32")
        self.feature_shape = self.backbone.output_shape
        self.in_features = self.feature_shape[0]
        self._traced = trace_backbone(self.backbone)
        self._early = early_layers(self._traced, TRACED)

    # What a method implements.

    def make_changes(self) -> dict[str, Tensor]:
        """Return a new task's tensors other than its head. Their initial values should leave the network as it is."""
        raise NotImplementedError

    def changes(self, task: TaskState) -> tuple[dict[str, Tensor], Gains]:
        """Return the task's replacements for the network's weights, by name, and its gains on layers' outputs."""
        raise NotImplementedError

    def describe_changes(self) -> str:
        """Describe what a task changes, in a phrase for messages."""
        raise NotImplementedError

    # The network.

    def encode(self, x: Tensor) -> Tensor:
        """Return the flattened inputs. No features can be shared, since the network differs from task to task."""
        return self._checked_inputs(x).flatten(1)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        with changed(self.backbone.network, *self.changes(task)):
            return F.linear(self._run(features), *self._head(task))

    @torch.no_grad()
    def summarise(self, x: Tensor) -> Tensor:
        """Return the router's inputs ``(batch, n)``: statistics of the unchanged network's early layers."""
        x = self._checked_inputs(x)
        if not self._early:
            raise CRWNError(
                "a router needs a network with a convolution or a linear layer, and this has none"
            )

        def statistics(chunk: Tensor) -> Tensor:
            return early_statistics(self.backbone.network, self._early, lambda: self._run(chunk))

        return statistics(x) if exporting() else torch.cat([*map(statistics, x.split(_CHUNK))])

    def router_inputs(self, x: Tensor) -> Tensor:
        return self.summarise(x)

    def merge(self, task: str | int) -> nn.Module:
        """Fold one task into a copy of the network's weights, and return it frozen and in evaluation mode.

        Args:
            task: A name or a label.

        Returns:
            A module for which ``module(x)`` is ``model(x, task)``. Its ``network`` has the class and the layers
            of the original, its ``head`` is an ``nn.Linear``, and it shares no tensor with the model.
        """
        label = self.catalog.find(task)
        with torch.no_grad(), changed(self.backbone.network):
            weights, gains = self.changes(self.task(label))
            weights |= self._folded(gains, weights)
            source = dataclasses.replace(self.backbone.source, module=copy.deepcopy(self.backbone.network))
            replace_weights(source.module, weights)
            for parameter in source.module.parameters():  # safetensors, for one, takes no other layout
                parameter.data = parameter.data.contiguous()
            head = nn.Linear(self.in_features, self.num_classes, device="meta")
            head.weight, head.bias = map(nn.Parameter, self._head(self.task(label)))
            if self.catalog.masks_by_task:
                absent = self.catalog.absent(label).to(self.device)
                head.weight[absent], head.bias[absent] = 0, RULED_OUT
        return PlainNetwork(source, head, self.catalog.preprocessing).requires_grad_(False).eval()

    def _folded(self, gains: Gains, changed_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        examples = (
            {layer.name: layer for layer in trace_backbone(self.backbone, examples=True)} if gains else {}
        )
        weights: dict[str, Tensor] = {}
        for layer, gain in gains:
            module = self.backbone.network.get_submodule(layer.name)
            if not can_fold(module, examples[layer.name]):
                raise CRWNError(
                    f"cannot fold gains into the layer {layer.name!r} ({layer.types[0]}), whose output is not "
                    "in proportion to weights of its own. Use the model unmerged, or train with `layers` that "
                    "name only convolutions, linear layers and norms that have a scale."
                )
            weights |= folded(module, gain, layer.name, changed_weights)
        return weights

    def _run(self, x: Tensor) -> Tensor:
        return self.backbone.run(x.reshape(x.shape[0], *self.input_shape), self.catalog.preprocessing)

    # A task's head. It has a row for each class while it trains, and `rows` says which.

    def make_task(self, generator: torch.Generator) -> TaskState:
        head = nn.Parameter(torch.zeros(self.num_classes, self.in_features + 1))
        return TaskState(**self.make_changes(), head=head, rows=torch.arange(self.num_classes))

    def add_task(self, label: int) -> None:
        super().add_task(label)
        task = self.task(label)
        if len(task.head) < self.num_classes:
            self._set_head(label, task.head[task.rows], torch.arange(self.num_classes))

    def finish_task(self, label: int) -> None:
        """Shrink the head: the all-zero rows of classes that the task never trained on become one shared row."""
        head = self.task(label).head.detach()
        unused = (head == 0).all(1).cpu()
        if unused.sum() > 1:
            rows = torch.where(unused, 0, (~unused).cumsum(0))
            self._set_head(label, F.pad(head[(~unused).to(head.device)], (0, 0, 1, 0)), rows)

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        super()._prepare_task(label, stored)
        head = self.task(label).head
        if len(stored.get("head", head)) != len(head):
            self._set_head(label, head.new_zeros(len(stored["head"]), head.shape[1]), self.task(label).rows)

    def head_parameters(self) -> list[nn.Parameter]:
        return [task.head for task in map(self.task, self.task_labels)]

    def _head(self, task: TaskState) -> tuple[Tensor, Tensor]:
        """Return the head's weight ``(classes, features)`` and its bias, which is stored as a last column."""
        rows = self.head_scale * task.head.index_select(0, task.rows)
        return rows[:, :-1].contiguous(), rows[:, -1].contiguous()

    def _set_head(self, label: int, head: Tensor, rows: Tensor) -> None:
        self._replace(label, head=nn.Parameter(head.detach()), rows=rows.to(self.device))

    def _replace(self, label: int, without: Sequence[str] = (), **tensors: Tensor) -> None:
        """Give the task a new state with these tensors. The old one stays intact, for a snapshot to restore."""
        kept: dict[str, Any] = self.task(label).state_dict(keep_vars=True)
        state = {name: tensor for name, tensor in (kept | tensors).items() if name not in without}
        self.tasks[task_key(label)] = TaskState(**state)
