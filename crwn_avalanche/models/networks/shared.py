"""Any network that all tasks share, and the base class of methods that train or adapt one."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche._utils.seeding import derive_seed, seeded
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.features.backbones.trained import TrainedBackbone
from crwn_avalanche.features.backbones.untrained import is_untrained, untrained_network
from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.layers import by_nearest_mean, take_shapes, uniform
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.models.recipe import Recipe, ruled_out
from crwn_avalanche.models.tasks import TaskState

_FROM_SCRATCH = Recipe(optimizer="adam", lr=1e-3, schedule="cosine", epochs=1, batch_size=32)
_PRETRAINED = _FROM_SCRATCH.replace(lr=1e-5, head_lr=0.01)


@register("model")
class SharedNet(ContinualModel):
    """One network that all tasks share and train, batch statistics included, with a head that grows with the classes.

    A strategy wraps a plain ``nn.Module`` in one by itself. A subclass is a method: it overrides any of ``logits``,
    ``make_experience``, ``begin_experience`` and ``end_experience``.

    Args:
        input_shape: The shape of one input. By default that of the first data.
        num_classes: The outputs to begin with.
        backbone: A pretrained network's name or folder; ``torchvision/resnet18``, ``avalanche/SlimResNet18`` or
            their like, with random weights; or a module, which is trained in place. A linear layer that gives a
            module's output is its head.
        backbone_size: The side of the images that a pretrained network gets, in place of its own.
        backbone_crop: False gives it the whole image; a number, that share of each side. By default its own.
        seed: Decides the random weights.

    Attributes:
        trains_backbone: False in a subclass keeps the network frozen, and out of ``memory_bytes``.
        experiences: What ``make_experience`` has given for each experience so far. Only the last one trains.
        experience_classes: ``(experiences, num_classes)``: whether each has had examples of a class.
        means: The class means that ``ICaRL`` sets. If there are any, the nearest one answers a test.
    """

    independent_tasks = False
    trains_backbone = True
    backbone: Backbone
    experience_classes: Tensor
    means: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (),
        num_classes: int = 2,
        *,
        backbone: nn.Module | str | Path,
        backbone_size: int | None = None,
        backbone_crop: bool | float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed)
        # A subclass has tensors and logits of its own, of which nothing is known here.
        self.grows = self.can_have_heads = type(self) is SharedNet
        self.needs_boundaries = type(self) is not SharedNet
        if not (self.input_shape or (self.grows and isinstance(backbone, nn.Module))):
            raise CRWNError(f"{type(self).__name__} needs an input_shape, such as (3, 32, 32)")
        _check_plain(network := backbone)
        if is_untrained(backbone):
            with seeded(derive_seed(seed, "network")):
                network = untrained_network(str(backbone), self.input_shape, num_classes)
        kind = TrainedBackbone if self.trains_backbone else Backbone
        self.backbone = kind(network, (), backbone_size, backbone_crop, precision="float32")
        self.backbone.name = str(backbone) if is_untrained(backbone) else self.backbone.name
        if self.default_recipe is ContinualModel.default_recipe:
            self.default_recipe = _FROM_SCRATCH if isinstance(network, nn.Module) else _PRETRAINED
        self.experiences = nn.ModuleList()
        self.register_buffer("experience_classes", torch.zeros(0, num_classes, dtype=torch.bool))
        self.register_buffer("means", torch.zeros(0))
        if self.input_shape:
            self._measure(self.input_shape)

    # What a method may change.

    def logits(self, x: Tensor) -> Tensor:
        """Return ``(batch, num_classes)``, given inputs ``(batch, *input_shape)``."""
        features = self.embed(x)
        return (
            self.head(features)
            if self.training
            else by_nearest_mean(features, self.means, self.head(features))
        )

    def make_experience(self, generator: torch.Generator) -> nn.Module:
        """Return what a new experience adds to the model, with every random number drawn from ``generator``."""
        return nn.Module()

    def begin_experience(self, data: ExperienceData) -> None:
        """Prepare for the steps on this data. It is called in evaluation mode and without gradients."""

    def end_experience(self, data: ExperienceData) -> None:
        """Learn more from the data after the last step, in the same modes. Buffers may change their shapes."""

    # What every method gets.

    @property
    def experience(self) -> int:
        """The number of the latest experience, from 0."""
        return len(self.experiences) - 1

    @property
    def head(self) -> Any:
        """The ``nn.Linear`` from the features to the logits."""
        name = getattr(self.backbone, "classifier", None)
        return self.classifier if name is None else self.backbone.network.get_submodule(name)

    def embed(self, x: Tensor) -> Tensor:
        """Return the network's features ``(batch, in_features)``. The inputs are preprocessed as it wants them."""
        x = x.reshape(x.shape[0], *self.input_shape)
        if not (self.backbone.training and len(x) == 1):
            return self.backbone.run(x, self.catalog.preprocessing)
        self.backbone.eval()  # a batch norm cannot train on the one example that may end an epoch
        try:
            return self.backbone.run(x, self.catalog.preprocessing)
        finally:
            self.train()

    def class_means(self, data: ExperienceData) -> Tensor:
        """Return the mean of ``embed`` for each of ``data.classes``."""
        features = torch.cat([self.embed(x) for x, _ in data.batches(32)])
        members = (data.targets.unique()[:, None] == data.targets).to(features)
        return members @ features / members.sum(1, keepdim=True)

    def start_head(self, data: ExperienceData) -> None:
        """Point the head's rows for new classes at their means, so that the first steps need not find them.

        Their logits are then about 16 times the cosines.
        """
        new = data.only(~self.experience_classes[:-1].any(0).cpu()[data.targets])
        if new.classes:
            some = new.at_most(16)
            features = torch.cat([self.embed(x) for x, _ in some.batches(32)])
            members = (some.targets.unique()[:, None] == some.targets).to(features)
            length = features.norm(dim=1).mean().clamp_min(1e-12)
            self.head.weight[new.classes] = 16 * F.normalize(members @ features) / length

    def among_current(self, logits: Tensor) -> Tensor:
        """Rule out the classes that the latest experience lacks, so that its loss leaves them alone."""
        return ruled_out(logits, ~self.experience_classes[-1]) if self.experiences else logits

    # What the strategies and the Lightning module call.

    def make_room(self, input_shape: Sequence[int], num_classes: int) -> None:
        """Take the data's shape if the model has none yet, and give the head at least this many outputs."""
        if not self.input_shape:
            self._measure(tuple(input_shape))
        self.catalog.input_shape = list(self.input_shape)
        if self.grows and num_classes > self.num_classes:
            self._resize_head(num_classes)

    def enter_experience(self, data: ExperienceData) -> None:
        self._add_experience()
        classes = F.one_hot(data.targets.unique(), self.num_classes).any(0, keepdim=True)
        self.experience_classes = torch.cat([self.experience_classes, classes.to(self.device)])
        self.catalog.in_experience = True
        with evaluating(self):
            self.begin_experience(data)

    def leave_experience(self, data: ExperienceData) -> None:
        if self.catalog.in_experience:  # a checkpoint that is resumed may have left it already
            with evaluating(self):
                self.end_experience(data)
            self.catalog.in_experience = False

    # The contract of a ContinualModel.

    @property
    def needs_task_labels(self) -> bool:  # type: ignore[override]
        return bool(self.catalog.heads)

    def encode(self, x: Tensor) -> Tensor:
        """Return the flattened inputs. No features can be kept, since the network changes."""
        if not self.input_shape:
            self.make_room(x.shape[1:], 0)
        return self._checked_inputs(x).flatten(1)

    def make_task(self, generator: torch.Generator) -> TaskState:
        self._measure_as_stored()
        if not self.catalog.heads:
            return TaskState()
        weight = uniform((self.num_classes, self.in_features), generator)
        return TaskState(weight=nn.Parameter(weight), bias=nn.Parameter(torch.zeros(self.num_classes)))

    def forward_task(self, features: Tensor, task: TaskState | None) -> Tensor:
        x = features.reshape(features.shape[0], *self.input_shape)
        if task is not None and self.catalog.heads:
            return F.linear(self.embed(x), task.weight, task.bias)
        if self.training or exporting() or not x.is_cpu:
            return self.logits(x)
        return torch.cat([self.logits(some) for some in x.split(32)])  # whose activations stay in the cache

    def shared_parameters(self) -> list[nn.Parameter]:
        """Return all parameters but those of earlier experiences. Replay must keep all tasks' heads in step."""
        earlier = set(self.experiences[:-1].parameters())
        return [p for p in (*super().shared_parameters(), *self.tasks.parameters()) if p not in earlier]

    def head_parameters(self) -> list[nn.Parameter]:
        return [*self.head.parameters(), *self.tasks.parameters()]

    def savepoint(self) -> Callable[[], None]:
        buffers, count = copy.deepcopy(dict(self.named_buffers(recurse=False))), len(self.experiences)
        head = dict(self.head.named_parameters()) if self.input_shape else {}

        def roll_back() -> None:
            del self.experiences[count:]
            for name, buffer in buffers.items():
                setattr(self, name, buffer.to(self.device))
            for name, parameter in head.items():
                setattr(self.head, name, parameter)
                self.num_classes = self.head.out_features = len(parameter)

        return roll_back

    def _measure(self, input_shape: tuple[int, ...]) -> None:
        self.backbone.measure(input_shape)
        self.input_shape, self.feature_shape = input_shape, self.backbone.output_shape
        (self.in_features,) = self.feature_shape
        if getattr(self.backbone, "classifier", None) is None:
            self.classifier = nn.Linear(self.in_features, 1, device="meta")
            self.classifier.weight = nn.Parameter(self.placeholder.new_zeros(0, self.in_features))
            self.classifier.bias = nn.Parameter(self.placeholder.new_zeros(0))
        self._resize_head(max(self.num_classes, len(self.head.weight)))
        self.experience_classes = self.experience_classes.new_zeros(0, self.num_classes)

    def _measure_as_stored(self) -> None:
        if not self.input_shape and self.catalog.input_shape:
            self._measure(tuple(self.catalog.input_shape))

    def _resize_head(self, size: int) -> None:
        """Keep the head's rows, and start new ones as ``nn.Linear`` does."""
        head, self.num_classes = self.head, size
        if size != len(head.weight):
            new = uniform((size, self.in_features), self.generator("head")).to(head.weight)
            head.weight = nn.Parameter(torch.cat([head.weight.detach(), new[len(head.weight) :]])[:size])
            if head.bias is not None:
                head.bias = nn.Parameter(F.pad(head.bias.detach(), (0, size - len(head.bias))))
            head.out_features = size

    def _add_experience(self) -> None:
        added = self.make_experience(self.generator("experience", len(self.experiences)))
        self.experiences.append(added.to(self.device, self.placeholder.dtype).train(self.training))

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        self.catalog.heads = "weight" in stored
        super()._prepare_task(label, stored)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._measure_as_stored()
        if self.input_shape:
            key = next(name for name, p in self.named_parameters() if p is self.head.weight)
            self._resize_head(len(state_dict.get(prefix + key, self.head.weight)))
        take_shapes(self, state_dict, prefix)
        del self.experiences[len(self.experience_classes) :]
        while len(self.experiences) < len(self.experience_classes):
            self._add_experience()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def as_continual(model: Any, seed: int | None) -> ContinualModel:
    """Return a ``ContinualModel`` as it is, and wrap any other module in a ``SharedNet``."""
    if isinstance(model, ContinualModel):
        return model
    if not isinstance(model, nn.Module):
        given = f"{model}: check its class and arguments" if isinstance(model, dict) else type(model).__name__
        raise CRWNError(f"model must be a ContinualModel, such as FlyNet(), or a torch module, not {given}")
    return SharedNet(backbone=model, seed=seed or 0)


def _check_plain(network: Any) -> None:
    for part in network.modules() if isinstance(network, nn.Module) else ():
        if any(base.__name__ == "DynamicModule" for base in type(part).__mro__):
            raise CRWNError(
                f"the model's {type(part).__name__} makes heads of its own. Use the network with a plain last "
                "layer: that grows with the classes, and in the task scenario each task gets one."
            )
