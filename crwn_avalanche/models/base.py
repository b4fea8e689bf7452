"""The base class of all models."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.digests import KnownImages
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.models.catalog import TaskCatalog
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskModule, TaskState, task_key, task_of_key


class _RecordsArguments(TaskModule):
    """Keeps what a constructor was given as ``arguments``.

    It is a class of its own because jsonargparse takes the keys of a class that defines ``__new__`` from that.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls)
        bound = inspect.signature(cls.__init__).bind_partial(model, *args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            collects = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            arguments.update(value if collects else {name: value})
        model.__dict__["arguments"] = arguments
        return model


class ContinualModel(_RecordsArguments):
    """A classifier with a state for each task. A method implements ``make_task`` and ``forward_task``.

    Fixed matrices are buffers drawn from ``self.generator(...)``. Parameters outside ``tasks`` are shared
    and train on every task, unless ``shared_parameters`` says otherwise. A parameter whose ``requires_grad``
    is false is frozen, and a module of such parameters stays in evaluation mode.

    Args:
        input_shape: The shape of one input.
        num_classes: The outputs.
        seed: Decides the fixed weights and each task's start.
        backbone: A frozen network in front: a name of timm's or Hugging Face's, a folder, or a module.
        backbone_size: The side of the images that a named network gets, in place of its own.
        backbone_crop: False gives it the whole image; a number, that share of each side. By default its own.
        backbone_output: ``pooled``, its usual features, or ``blocks``: those and summaries of its last blocks.
        backbone_precision: ``float32``, ``bfloat16``, or ``auto``: bfloat16 where the processor has it.
        **options: In a method's constructor, the five arguments of the backbone.

    Attributes:
        independent_tasks: Whether a task's result is the same whatever else is learned, in any order.
        needs_task_labels: False for a model that treats all tasks alike.
        can_have_heads: Whether such a model gives each task a last layer when ``catalog.heads`` is set.
        costly_encoding: Whether ``encode`` is expensive enough that training should cache its results.
        grows: Whether ``num_classes`` grows when new classes arrive.
        needs_boundaries: Whether it must be given each experience whole, which rules out an online stream.
        default_recipe: How the method is trained unless the user says otherwise.
        arguments: What the constructor was given, from which a checkpoint builds the model again.
        metadata: The ``catalog`` as JSON values; stored with the model.
        image_digests: The digest and label of each image that a closed-form model has learned.
        held_parameters: The parameters that are frozen while other tasks train.
        router: A ``Router`` that infers the task when no label is given, or None.
    """

    independent_tasks: bool = True
    needs_task_labels: bool = True
    can_have_heads: bool = False
    costly_encoding: bool = False
    grows: bool = False
    needs_boundaries: bool = False
    default_recipe: Recipe = Recipe()
    arguments: dict[str, Any]

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        seed: int = 0,
        backbone: nn.Module | str | Path | None = None,
        backbone_size: int | None = None,
        backbone_crop: bool | float | None = None,
        backbone_output: str = "pooled",
        backbone_precision: str = "auto",
    ) -> None:
        super().__init__()
        self.input_shape = tuple(input_shape) if isinstance(input_shape, Iterable) else (input_shape,)
        for size in self.input_shape:
            check_int("each size in input_shape", size)
        check_int("num_classes", num_classes, 2)
        check_int("seed", seed, 0)
        self.num_classes = num_classes
        self.seed = seed
        self.metadata: dict[str, Any] = {}
        self.router: Any = None  # the router depends on this class, so its type cannot be named here
        self.image_digests = KnownImages()
        self.held_parameters: list[Tensor] = []
        # torch refuses an optimiser without parameters, and users build theirs before the first task.
        self.placeholder = nn.Parameter(torch.empty(0), requires_grad=False)
        options = backbone_size, backbone_crop, backbone_output, backbone_precision
        self.backbone = None if backbone is None else Backbone(backbone, self.input_shape, *options)
        self.feature_shape = self.input_shape if self.backbone is None else self.backbone.output_shape
        self.in_features = math.prod(self.feature_shape)
        if self.backbone is not None:
            self.costly_encoding = True

    # What a method implements.

    def make_task(self, generator: torch.Generator) -> nn.Module:
        """Return a new task's state, on the CPU, with every random number drawn from ``generator``."""
        raise NotImplementedError

    def forward_task(self, features: Tensor, task: Any) -> Tensor:
        """Return logits ``(batch, classes)``, given the result of ``encode`` and one result of ``make_task``."""
        raise NotImplementedError

    # What a method may change.

    def encode(self, x: Tensor) -> Tensor:
        """Apply the fixed first step that all tasks share, from ``(batch, *input_shape)`` to ``(batch, n)``."""
        x = self._checked_inputs(x)
        if self.backbone is None:
            return x.flatten(1)
        return self.backbone(x.reshape(-1, *self.input_shape), self.catalog.preprocessing)

    def _checked_inputs(self, x: Tensor) -> Tensor:
        """Check the size of a batch of inputs, and return it in the model's dtype."""
        if x.ndim < 2 or math.prod(x.shape[1:]) != math.prod(self.input_shape):
            raise CRWNError(
                f"the model takes batches of inputs of shape {self.input_shape}, but got a tensor of shape "
                f"{tuple(x.shape)}. Build it with the input_shape of your data."
            )
        return x.to(self.placeholder.dtype)

    def shared_parameters(self) -> list[nn.Parameter]:
        """Return the parameters outside the tasks that may train now."""
        others = (
            self.tasks,
            self.router,
            self._frozen_backbone,
        )  # a walk through the tasks takes longer with each
        parts = [part.parameters() for part in self.children() if part not in others]
        found = dict.fromkeys(itertools.chain(self.parameters(recurse=False), *parts))
        return [parameter for parameter in found if parameter is not self.placeholder]

    def head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the last layer, which train at a recipe's ``head_lr``."""
        return []

    def catch_up(self) -> None:
        """Finish any learning that was put off until the next prediction."""

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes back what is learned from now on by other means than gradients."""
        return lambda: None

    @classmethod
    def dependent_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on the ``given`` arguments, so that a config can spell them out."""
        return {}

    def learning_state(self) -> list[Tensor]:
        """Return the tensors that only further learning needs, and that an exported model leaves out."""
        return []

    def can_forget(self, label: int) -> bool:
        """Return whether nothing outside the task's own state has learned from it."""
        return self.independent_tasks

    def finish_task(self, label: int) -> None:
        """Drop what the task needed only for training. ``add_task`` brings it back."""

    def router_inputs(self, x: Tensor) -> Tensor | None:
        """Return the vectors ``(batch, n)`` that a router should tell tasks apart by.

        With None, the router reduces the inputs, or the backbone's features, to its own ``size``.
        """
        return None

    def penalty(self, labels: Sequence[int]) -> Tensor | None:
        """Return the regularisation term that is added to the loss while these tasks train, if there is one."""
        return None

    def vector_of(self, task: Any) -> Tensor:
        """Return one result of ``make_task`` as a flat vector that can be compared with other tasks'."""
        raise NotApplicable(f"{type(self).__name__} has no learned task vector to compare")

    def parameters_per_task(self, label: int) -> int:
        return sum(parameter.numel() for parameter in self.task(label).parameters())

    # What every model gets.

    @property
    def device(self) -> torch.device:
        return self.placeholder.device

    @property
    def takes_task_labels(self) -> bool:
        """Whether a caller that has task labels should give them."""
        return (self.needs_task_labels or self.catalog.scenario == "task") and self.router is None

    @property
    def awaits_filters(self) -> bool:
        """Whether the encoder has yet to draw its filters from the first task. Until then ``encode`` gives zeros."""
        return False

    @property
    def catalog(self) -> TaskCatalog:
        return TaskCatalog(self)

    def named_parameters(
        self, prefix: str = "", *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters, without those of a frozen backbone.

        Plugins such as EWC would otherwise copy and penalise its millions of weights at every step.
        """
        frozen = () if self._frozen_backbone is None else f"{prefix}.backbone.".lstrip(".")
        return (
            pair
            for pair in super().named_parameters(prefix, *args, **kwargs)
            if not pair[0].startswith(frozen)
        )

    @property
    def _frozen_backbone(self) -> Backbone | None:
        return self.backbone if self.backbone is not None and self.backbone.frozen else None

    def memory_bytes(self) -> int:
        """Count the tensors, the images' digests and an adapter, but not the weights of a frozen backbone."""
        frozen = () if self._frozen_backbone is None else "backbone."
        tensors = sum(
            tensor.nbytes for key, tensor in self.state_dict().items() if not key.startswith(frozen)
        )
        adapter = self.catalog.adaptation
        return tensors + self.image_digests.nbytes + (adapter["bytes"] if adapter else 0)

    def storing(self) -> AbstractContextManager:
        """Return a context in which the features that a backbone computes are written to the feature store."""
        return nullcontext() if self.backbone is None else self.backbone.storing()

    def train(self, mode: bool = True) -> "ContinualModel":
        super().train(mode)
        if mode:
            self._eval_frozen_modules(self, self.independent_tasks)
        return self

    def _eval_frozen_modules(self, parent: nn.Module, shared_is_fixed: bool) -> None:
        """Put the frozen modules in evaluation mode.

        In training mode, their batch statistics would follow the latest task and change the earlier ones.
        """
        for module in parent.children():
            fixed = shared_is_fixed and module is not self.tasks
            if module is self.tasks or isinstance(module, TaskState):  # these have no mode to speak of
                self._eval_frozen_modules(module, fixed)
                continue
            trains = [parameter.requires_grad for parameter in module.parameters()]
            # A batch norm without parameters still has statistics.
            fixed_statistics = fixed and getattr(module, "track_running_stats", False)
            frozen = not any(trains) if trains else fixed_statistics
            if frozen:
                module.eval()
            else:
                self._eval_frozen_modules(module, fixed)

    def generator(self, *purpose: object) -> torch.Generator:
        return generator(self.seed, *purpose)

    def add_task(self, label: int) -> None:
        """Make a task ready to train. A known task keeps what it has learned."""
        if self.backbone is not None:
            self.backbone.check_frozen()
        if not self.has_task(label):
            key = task_key(label)
            task = self.make_task(self.generator("task", key))
            self.tasks[key] = task.to(self.device, self.placeholder.dtype).train(self.training)

    def remove_task(self, label: int) -> None:
        """Forget a task, along with all that the router knows of it. A model that cannot do so refuses."""
        self.task(label)
        if not self.can_forget(label):
            raise NotApplicable(
                f"{type(self).__name__} cannot forget task {label}, which has shaped the weights that all "
                "its tasks share. Train a new model without that task's data."
            )
        self._drop_task(label)

    def _drop_task(self, label: int) -> None:
        """Delete what the task owns, and leave the shared weights to the caller."""
        key = task_key(label)
        del self.tasks[key]
        if self.router is not None and self.router.has_task(label):
            del self.router.tasks[key]
        self.catalog.remove(label)

    def task_parameters(self, label: int) -> list[nn.Parameter]:
        """Return all the parameters that training on this task changes."""
        return [*self.task(label).parameters(), *self.shared_parameters()]

    def task_vector(self, label: int, *, initial: bool = False) -> Tensor:
        """Return the task as a flat vector (for CRWN, its context); with ``initial``, as it was before training."""
        task = self.task(label)
        if initial:
            task = self.make_task(self.generator("task", task_key(label))).to(self.device)
        return self.vector_of(task).detach().clone()

    def task_state(self, label: int | None) -> dict[str, Tensor]:
        """Return the part of ``state_dict`` that belongs to a task, or with None the shared part."""
        return {key: value for key, value in self.state_dict().items() if task_of_key(key) == label}

    def stored_bytes(self, label: int | None) -> int:
        return sum(tensor.nbytes for tensor in self.task_state(label).values())

    def forward(self, x: Tensor, task_labels: Tensor | int | None = None) -> Tensor:
        """Return logits ``(batch, classes)``, given one task label for the batch or one for each input.

        A task that has not been learned gets logits of zero. Without labels the router decides. In the task
        scenario, classes that are not the task's get a logit of -10,000.
        """
        if task_labels is None and self.router is not None:
            return self.router(self, x)
        return self.classify(self.encode(x), task_labels)

    def classify(self, features: Tensor, task_labels: Tensor | int | None) -> Tensor:
        """Return the logits as ``forward`` does, given the result of ``encode``."""
        if not self.needs_task_labels and (task_labels is None or not self.catalog.masks_by_task):
            return self.forward_task(features, None)
        if task_labels is None:
            if len(self.tasks) > 1:
                raise CRWNError(
                    "this model knows several tasks and has no router: call model(x, task_labels). Plugins "
                    "that give no task labels, such as MAS, need a model that takes none, such as MLP."
                )
            task_labels = self.task_labels[0] if self.tasks else 0
        if isinstance(task_labels, str) or not isinstance(task_labels, Iterable):
            return self._logits(features, task_labels)
        try:
            labels = torch.as_tensor(task_labels)
        except (TypeError, ValueError, RuntimeError):
            raise CRWNError(f"task labels must be whole numbers, not {task_labels!r:.80}") from None
        if labels.ndim and labels.shape != features.shape[:1]:
            raise CRWNError(f"got task labels of shape {tuple(labels.shape)} for {len(features)} inputs")
        present = labels.unique().tolist()
        if len(present) <= 1:
            return self._logits(features, present[0] if present else 0)
        rows = [(labels == label).nonzero()[:, 0].to(features.device) for label in present]
        parts = [self._logits(features[index], label) for index, label in zip(rows, present, strict=True)]
        return torch.cat(parts)[torch.cat(rows).argsort()]

    def _logits(self, features: Tensor, label: int) -> Tensor:
        if not self.needs_task_labels or self.has_task(label):
            logits = self.forward_task(features, self.task(label) if self.needs_task_labels else None)
        else:
            logits = self.placeholder.new_zeros(len(features), self.num_classes)
            if self.training and not self.tasks and torch.is_grad_enabled():
                logits.requires_grad_().register_hook(_refuse_training)
                logits = logits.clone()  # no leaf, which could not be changed in place
        return self.catalog.restrict(logits, label) if self.catalog.masks_by_task else logits

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        self.add_task(label)
        if not self.task(label).state_dict().keys() <= stored.keys():
            self.finish_task(label)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        if self.router is not None:  # its tasks are made where the stored tensors lie
            self.router.to(self.device)
        return result


def _refuse_training(gradient: Tensor) -> None:
    raise CRWNError(
        "the model has no task to train. Use one of this package's strategies, such as CRWN(model=...), or "
        "in a loop of your own call model.add_task(label) before you build the optimiser."
    )
