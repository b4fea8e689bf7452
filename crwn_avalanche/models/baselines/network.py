"""Baselines for ``ModulatedNet``: other ways to adapt one network to many tasks."""

import collections
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.adapters.base import NetworkModel
from crwn_avalanche.models.adapters.changes import Gains, changed
from crwn_avalanche.models.adapters.tracing import describe_layers
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.baselines.masks import StraightThrough, pack, unpack
from crwn_avalanche.models.tasks import TaskState

_RATES = {
    "head": {"lr": 0.01},
    "copy": {"lr": 1e-4},
    "shared": {"lr": 1e-4},
    "supsup": {"lr": 1e-3},
    "batch-ensemble": {"lr": 0.01, "first_task_lr": 1e-4},
}
# Every weight starts switched on, as in Piggyback (Mallya et al., 2018): a random mask would undo the pretraining.
_FIRST_SCORE = 0.01


@register("model")
class NetworkBaseline(NetworkModel):
    """A baseline for ``ModulatedNet``: the same network and a head for each task, adapted by another method.

    Whatever the method, the network stays in evaluation mode and its batch statistics never move.

    Args:
        method: What trains besides the head. ``head``: nothing, so the features are computed once.
            ``copy``: all the weights, of which each task has a copy. ``shared``: all the weights, which the
            tasks share and forget in. ``supsup``: a binary mask on each convolution and linear layer.
            ``batch-ensemble``: a factor on each input and output channel of those, and on the first task the
            shared weights as well.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int,
        num_classes: int,
        *,
        network: nn.Module | str | Path,
        method: str = "head",
        network_size: int | None = None,
        head_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        check_choice("method", method, _RATES)
        super().__init__(
            input_shape,
            num_classes,
            network=network,
            network_size=network_size,
            head_scale=head_scale,
            seed=seed,
        )
        self.method, self.costly_encoding = method, method == "head"
        self.default_recipe = self.default_recipe.replace(**_RATES[method])
        self.independent_tasks = method not in ("shared", "batch-ensemble")
        # A weight that two layers share stays one. Names in a state may have no dots.
        names = collections.defaultdict(list)
        for name, weight in self.backbone.network.named_parameters(remove_duplicate=False):
            names[weight].append(name)
        self._names = {aliases[0].replace(".", "/"): aliases for aliases in names.values()}
        products = {f"{layer.name}.weight".lstrip(".") for layer in self._traced if layer.kind == "product"}
        self._products = [key for key, aliases in self._names.items() if products.intersection(aliases)]
        changeable = self._names if method in ("copy", "shared") else self._products
        if method != "head" and not changeable:
            found = describe_layers(self._traced, self.backbone.name)
            raise CRWNError(f"the network has no weights that the method {method} could change. {found}")
        self.weights = TaskState() if self.independent_tasks else TaskState(**self._copies())

    def make_changes(self) -> dict[str, Tensor]:
        if self.method == "copy":
            return self._copies()
        shapes = {key: self._original(key).shape for key in self._products}
        tensors = {}
        if self.method == "supsup":
            tensors = {f"scores/{key}": torch.full(shape, _FIRST_SCORE) for key, shape in shapes.items()}
        elif self.method == "batch-ensemble":
            for key, (outputs, inputs, *_) in shapes.items():
                tensors |= {f"r/{key}": torch.ones(inputs), f"s/{key}": torch.ones(outputs)}
        return {key: nn.Parameter(tensor) for key, tensor in tensors.items()}

    def changes(self, task: TaskState) -> tuple[dict[str, Tensor], Gains]:
        weights: dict[str, Tensor] = {}
        if self.method == "supsup":
            weights = {key: self._masked(task, key) for key in self._products}
        elif self.method != "head":
            owner = task if self.method == "copy" else self.weights
            weights = {key: owner[f"w/{key}"] for key in self._names}
        if self.method == "batch-ensemble":
            for key in self._products:
                factors = task[f"s/{key}"][:, None] * task[f"r/{key}"]
                weights[key] = weights[key] * factors.view(*factors.shape, *[1] * (weights[key].ndim - 2))
        return {name: weight for key, weight in weights.items() for name in self._names[key]}, ()

    def describe_changes(self) -> str:
        return f"the method {self.method}"

    def encode(self, x: Tensor) -> Tensor:
        """Return the network's features, which the feature store may hold, if only heads train; else the inputs."""
        if self.method != "head":
            return super().encode(x)
        with changed(self.backbone.network):
            return ContinualModel.encode(self, x)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        if self.method != "head":
            return super().forward_task(features, task)
        return F.linear(features, *self._head(task))

    def shared_parameters(self) -> list[nn.Parameter]:
        return [] if self.method == "batch-ensemble" and len(self.tasks) > 1 else super().shared_parameters()

    def can_forget(self, label: int) -> bool:
        return label != self.task_labels[0] if self.method == "batch-ensemble" else self.independent_tasks

    def vector_of(self, task: TaskState) -> Tensor:
        """Return the task's own changes as a vector: which weights are masked out, or its factors less 1."""
        if self.method == "supsup":
            return torch.cat([1 - self._mask(task, key).flatten() for key in self._products])
        if self.method == "batch-ensemble":
            return torch.cat([task[f"{side}/{key}"] - 1 for key in self._products for side in "rs"])
        return super().vector_of(task)

    def parameters_per_task(self, label: int) -> int:
        if self.method != "supsup":
            return super().parameters_per_task(label)
        return self.task(label).head.numel() + sum(self._original(key).numel() for key in self._products)

    def add_task(self, label: int) -> None:
        super().add_task(label)
        if self._is_packed(task := self.task(label)):
            signs = {key: 2 * self._mask(task, key) - 1 for key in self._products}
            scores = {f"scores/{key}": nn.Parameter(_FIRST_SCORE * sign) for key, sign in signs.items()}
            self._replace(label, [f"bits/{key}" for key in signs], **scores)

    def finish_task(self, label: int) -> None:
        super().finish_task(label)
        if self.method == "supsup":
            bits = {f"bits/{key}": pack(self._mask(self.task(label), key)) for key in self._products}
            self._replace(label, [f"scores/{key}" for key in self._products], **bits)

    def _original(self, key: str) -> Tensor:
        return self.backbone.network.get_parameter(self._names[key][0])

    def _copies(self) -> dict[str, Tensor]:
        return {f"w/{key}": nn.Parameter(self._original(key).detach().cpu().clone()) for key in self._names}

    def _is_packed(self, task: TaskState) -> bool:
        return self.method == "supsup" and hasattr(task, f"bits/{self._products[0]}")

    def _mask(self, task: TaskState, key: str) -> Tensor:
        weight = self._original(key)
        if self._is_packed(task):
            return unpack(task[f"bits/{key}"], weight.shape, weight.dtype)
        return (task[f"scores/{key}"] >= 0).to(weight.dtype)

    def _masked(self, task: TaskState, key: str) -> Tensor:
        if self._is_packed(task):
            return self._original(key) * self._mask(task, key)
        return StraightThrough.apply(task[f"scores/{key}"], self._original(key))
