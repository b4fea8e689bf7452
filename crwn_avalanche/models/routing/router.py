"""The router, which infers each input's task so that a model can predict without task labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int, check_number
from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.routing.density import DensityFit, fit_density, is_foreign, log_likelihood
from crwn_avalanche.models.tasks import TaskModule, TaskState, task_key

# A task with less weight than this, next to the best task's, is not asked about an input.
_NEGLIGIBLE = 0.1


class Route(NamedTuple):
    """The result of task inference, with one entry for each input.

    Attributes:
        tasks: The label of the likeliest task.
        confidence: That task's weight among the known tasks, from 0 to 1.
        unknown: Whether the input fits that task worse than nearly all of its own examples do.
    """

    tasks: Tensor
    confidence: Tensor
    unknown: Tensor


class Router(TaskModule):
    """Infers each input's task from its likelihood under each task's density, and mixes the tasks' predictions.

    It keeps a few principal axes of each class of each task, and no examples. Tasks share nothing.

    Args:
        components: Axes kept for each class.
        size: Inputs are reduced to at most this many numbers: images by averaging neighbours, and anything
            else by adding up the entries that lie ``size`` apart. A ``ModulatedNet`` gives the means and
            deviations of its network's early channels instead, which are taken whole.
        temperature: Divides log-likelihoods before they become weights.
        rejected: The share of a task's own inputs that may be flagged as unknown.
    """

    def __init__(
        self, *, components: int = 16, size: int = 196, temperature: float = 16.0, rejected: float = 0.01
    ) -> None:
        super().__init__()
        check_int("components", components)
        check_int("size", size, 2)
        check_number("temperature", temperature)
        check_number("rejected", rejected, zero=True, below=1)
        self.components, self.size, self.temperature, self.rejected = components, size, temperature, rejected
        # By label, the fits with examples that the task's density does not reflect yet.
        self.pending_fits: dict[int, DensityFit] = {}
        self.arguments = {
            "components": components,
            "size": size,
            "temperature": temperature,
            "rejected": rejected,
        }

    @torch.no_grad()
    def fit_task(self, model: ContinualModel, label: int, batches: Iterable[Sequence[Tensor]]) -> None:
        """Fit the density of a task's inputs, in one pass over batches ``[x, y, ...]``.

        A task that returns is fitted anew: like its context, the router follows its latest data.
        """
        key = task_key(label)
        reduced = ((self._reduce(model, x.to(model.device)), y) for x, y, *_ in batches)
        self.tasks[key] = fit_density(reduced, self.components, self.rejected).to(model.device)
        self.pending_fits.pop(label, None)

    @torch.no_grad()
    def extend_task(
        self, model: ContinualModel, label: int, batches: Iterable[Sequence[Tensor]], fit: DensityFit
    ) -> None:
        """Add batches of an online stream to the task's incremental ``fit``.

        Computing the density costs more than many training steps, so a known task's is deferred until it is needed.
        """
        for x, y, *_ in batches:
            fit.take(self._reduce(model, x.to(model.device)), y)
        if self.has_task(label):
            self.pending_fits[label] = fit
        else:
            self.tasks[task_key(label)] = fit.density(self.components, self.rejected).to(model.device)
            self.pending_fits.pop(label, None)

    @torch.inference_mode(False)
    def _finish_pending_fits(self) -> None:
        """Compute the densities that ``extend_task`` deferred."""
        while self.pending_fits:
            label, fit = self.pending_fits.popitem()
            if self.has_task(label):
                device = super().task(label).means.device
                with without_autocast(torch.device("cpu")):
                    self.tasks[task_key(label)] = fit.density(self.components, self.rejected).to(device)

    def task(self, label: int) -> Any:
        if self.pending_fits:
            self._finish_pending_fits()
        return super().task(label)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_pending_fits()
        return super().state_dict(*args, **kwargs)

    def forward(self, model: ContinualModel, x: Tensor) -> Tensor:
        """Return logits ``(batch, classes)``: the log of the tasks' mixed probabilities, for each input by itself."""
        features = model.encode(x)
        mixed = x.new_zeros(x.shape[0], model.num_classes, dtype=model.placeholder.dtype)
        if not self.tasks:
            return mixed
        weights = (self._scores(self._reduce(model, x, features)) / self.temperature).softmax(1)
        weights = weights.masked_fill(weights < _NEGLIGIBLE * weights.amax(1, keepdim=True), 0)
        weights = weights / weights.sum(1, keepdim=True)
        for label, weight in zip(self._labels, weights.to(mixed.dtype).split(1, 1), strict=True):
            if exporting():
                mixed = mixed + weight * model.classify(features, label).softmax(1)
                continue
            rows = weight.nonzero()[:, 0]
            if len(rows):
                logits = model.classify(features[rows], label).to(mixed.dtype)
                mixed = mixed.index_add(0, rows, weight[rows] * logits.softmax(1))
        return mixed.clamp_min(1e-30).log()

    @torch.no_grad()
    def route(self, model: ContinualModel, x: Tensor, *, same_task: bool = False) -> Route:
        """Infer the task of each input of a batch, or of one input given without a batch dimension.

        With ``same_task`` the inputs are known to share a task. Their evidence adds up, all get the same
        verdict, and it is ``unknown`` if most of them are.
        """
        if not self.tasks:
            raise CRWNError("the router knows no task yet: train with router=True, or call its fit_task")
        x = x[None] if x.shape == model.input_shape else x
        reduced = self._reduce(model, x)
        scores = self._scores(reduced)
        evidence = scores.sum(0).expand_as(scores) if same_task else scores
        confidence, best = (evidence / self.temperature).softmax(1).max(1)
        unknown = torch.empty_like(best, dtype=torch.bool)
        with without_autocast(x.device):
            for place in best.unique().tolist():
                unknown[best == place] = is_foreign(self.task(self._labels[place]), reduced[best == place])
        if same_task:
            unknown = (2 * unknown.sum() > len(x)).repeat(len(x))
        return Route(best.new_tensor(self._labels)[best], confidence, unknown)

    @property
    def _labels(self) -> list[int]:
        """The task labels, sorted, so that sums over tasks do not depend on the order of learning or loading."""
        return sorted(self.task_labels)

    def _scores(self, reduced: Tensor) -> Tensor:
        """Return the log-likelihoods ``(batch, tasks)``."""
        # A likelihood is a small difference of large sums, which 16 bits would lose.
        with without_autocast(reduced.device):
            return torch.stack([log_likelihood(self.task(label), reduced) for label in self._labels], 1)

    def _reduce(self, model: ContinualModel, x: Tensor, features: Tensor | None = None) -> Tensor:
        """Return the vectors that the densities describe: the reduced inputs, or a backbone's reduced features."""
        if (own := model.router_inputs(x)) is not None:
            return own
        if model.backbone is not None:
            flat = (model.encode(x) if features is None else features).float()
        else:
            flat = ContinualModel.encode(model, x).float()
            if len(model.input_shape) in (2, 3):
                flat = _shrink(flat.reshape(-1, *(1, *model.input_shape)[-3:]), self.size).flatten(1)
        count = flat.shape[1]
        if count <= self.size:
            return flat
        groups = math.ceil(count / self.size)
        return F.pad(flat, (0, -count % self.size)).reshape(-1, groups, self.size).sum(1)

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        self.pending_fits.pop(label, None)
        self.tasks[task_key(label)] = TaskState(**{name: tensor.clone() for name, tensor in stored.items()})


def as_router(router: object) -> Router:
    """Return a router, given True, a dict of its arguments, or a router."""
    if isinstance(router, Router):
        return router
    if router is True:
        return Router()
    if not isinstance(router, Mapping):
        raise CRWNError(f"router must be true, false, a Router or a dict of its arguments, not {router!r}")
    for name in router:
        check_choice("an argument of the router", name, Router().arguments)
    return Router(**router)


def _shrink(images: Tensor, size: int) -> Tensor:
    """Average-pool by the smallest square block that leaves at most ``size`` numbers, or one for each channel."""
    _, channels, height, width = images.shape
    block = 1
    while channels * math.ceil(height / block) * math.ceil(width / block) > max(size, channels):
        block += 1
    padded = F.pad(images, (0, -width % block, 0, -height % block), mode="replicate")
    return F.avg_pool2d(padded, block)
