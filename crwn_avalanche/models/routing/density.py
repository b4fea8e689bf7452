"""The density of a task's inputs: a mixture of one probabilistic PCA for each class, with axes stored in int8."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.models.tasks import TaskState

_HOLD_EVERY = 4
_HELD_PER_CLASS = 200
_PRIOR_EXAMPLES = 2
CHUNK = 1024


class _Moments:
    """The running moments of one class. A few examples are held out of them, to calibrate the fit."""

    def __init__(self, size: int) -> None:
        self.seen = self.count = 0
        self.sum = torch.zeros(size, dtype=torch.float64)
        self.products = torch.zeros(size, size, dtype=torch.float64)
        self.held = torch.empty(0, size, dtype=torch.float64)

    def take(self, x: Tensor) -> None:
        numbers = torch.arange(self.seen + 1, self.seen + 1 + len(x))
        hold = (numbers % _HOLD_EVERY == 0) & (numbers <= _HOLD_EVERY * _HELD_PER_CLASS)
        self.seen += len(x)
        self.held = torch.cat([self.held, x[hold]])
        self.add(x[~hold])

    def add(self, x: Tensor) -> None:
        self.count += len(x)
        self.sum += x.sum(0)
        self.products.addmm_(x.T, x)


class DensityFit:
    """An incremental fit of a task's density. Examples are buffered until they are worth a matrix product."""

    def __init__(self) -> None:
        self.classes: dict[int, _Moments] = {}
        self.waiting: list[tuple[Tensor, Tensor]] = []
        self.count = 0  # of those that wait

    def take(self, x: Tensor, y: Tensor) -> None:
        self.waiting.append((_checked(x), y.cpu()))
        self.count += len(x)
        if self.count >= CHUNK:
            _add_by_class(self.classes, *self._joined()[0])
            self.waiting, self.count = [], 0

    def density(self, components: int, rejected: float) -> TaskState:
        """Return the density of the examples so far, without changing the state of the fit."""
        classes = copy.deepcopy(self.classes)
        for x, y in self._joined():
            _add_by_class(classes, x, y)
        return _calibrated(classes, components, rejected)

    def _joined(self) -> list[Any]:
        return [tuple(map(torch.cat, zip(*self.waiting, strict=True)))] if self.waiting else []

    def to_plain(self) -> dict[str, Any]:
        return {"classes": {c: vars(part) for c, part in self.classes.items()}, "waiting": self._joined()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "DensityFit":
        fit = cls()
        for label, sums in plain["classes"].items():
            vars(fit.classes.setdefault(label, _Moments(0))).update(sums)
        for x, y in plain["waiting"]:
            fit.take(x, y)
        return fit


def fit_density(batches: Iterable[tuple[Tensor, Tensor]], components: int, rejected: float) -> TaskState:
    """Fit a task's density in one pass over batches of ``(inputs (n, size), classes (n,))``."""
    classes: dict[int, _Moments] = {}
    for x, y in batches:
        _add_by_class(classes, _checked(x), y.cpu())
    return _calibrated(classes, components, rejected)


def _checked(x: Tensor) -> Tensor:
    x = x.cpu().double()
    if not x.isfinite().all():
        raise CRWNError("the router cannot be fitted to inputs that hold NaN or infinity")
    return x


def _add_by_class(classes: dict[int, _Moments], x: Tensor, y: Tensor) -> None:
    for label in y.unique().tolist():
        if label not in classes:
            size = x.shape[1]
            check_memory(f"fitting a router to {len(classes) + 1} classes", 8 * (len(classes) + 1) * size**2)
            classes[label] = _Moments(size)
        classes[label].take(x[y == label])


def _calibrated(classes: dict[int, _Moments], components: int, rejected: float) -> TaskState:
    """Fit the density, and calibrate the limits of ``is_foreign``. The moments are modified.

    The limits are set so that the share ``rejected`` of held-out examples exceeds them. Examples that the fit has
    seen would make them too tight.
    """
    if not classes:
        raise CRWNError("the router cannot be fitted to a task without examples")
    moments = [classes[label] for label in sorted(classes)]
    held = torch.cat([part.held for part in moments]).float()
    limits = torch.full((2,), torch.finfo(torch.float32).max)  # too few examples to call anything unknown
    if len(held) >= 10:
        limits = _anomaly_scores(_fit(moments, components), held).quantile(1 - rejected / 2, dim=0)
    for part in moments:
        part.add(part.held)
    density = _fit(moments, components)
    density.register_buffer("limits", limits)
    return density


def _fit(moments: list[_Moments], components: int) -> TaskState:
    total, size = sum(part.count for part in moments), len(moments[0].sum)
    centre = torch.stack([part.sum for part in moments]).sum(0) / total
    squares = sum(float(part.products.trace()) for part in moments) / total
    variance = max((squares - float(centre @ centre)) / size, 1e-12)
    rank = min(components, size - 1)
    means, axes, noises, constants = [], [], [], []
    for part in moments:
        mean = part.sum / part.count
        values, vectors = torch.linalg.eigh(part.products / part.count - mean.outer(mean))
        values, vectors = values.flip(0).clamp_min(0), vectors.flip(1)
        used = min(rank, (part.count - 1) // 2)
        # A class of few examples looks tighter than it is, so the task's variance pulls its noise up.
        noise = (part.count * values[used:].mean() + _PRIOR_EXAMPLES * variance) / (
            part.count + _PRIOR_EXAMPLES
        )
        noise = noise.clamp_min(1e-3 * variance)
        spread = torch.where(torch.arange(rank) < used, values[:rank].maximum(noise), noise)
        means.append(mean)
        axes.append(vectors[:, :rank].T * (1 - noise / spread).sqrt()[:, None])
        noises.append(noise)
        log_volume = spread.log().sum() + (size - rank) * noise.log() + size * math.log(2 * math.pi)
        constants.append(math.log(part.count / total) - log_volume / 2)
    stacked = torch.stack(axes)
    scales = (stacked.abs().amax(2, keepdim=True) / 127).clamp_min(1e-12)
    return TaskState(
        means=torch.stack(means).float(),
        axes=(stacked / scales).round().to(torch.int8),
        scales=scales.float(),
        noise=torch.stack(noises).float(),
        constants=torch.stack(constants).float(),
    )


def log_likelihood(density: TaskState, x: Tensor) -> Tensor:
    """Return ``log p(x)`` as ``(batch,)``, for ``x (batch, size)``."""
    return (density.constants[:, None] - _distances(density, x) / (2 * density.noise[:, None])).logsumexp(0)


def is_foreign(density: TaskState, x: Tensor) -> Tensor:
    """Return whether each input is out of distribution: more anomalous than nearly all of the task's own, or NaN."""
    return ~(_anomaly_scores(density, x) <= density.limits).all(1)


def _anomaly_scores(density: TaskState, x: Tensor) -> Tensor:
    """Return two anomaly scores ``(batch, 2)``.

    They are the negative log-likelihood, and the share of the input's own contrast that no class explains.

    The first alone would let faint and blank inputs pass, since they lie near every mean.
    """
    unexplained = _distances(density, x).amin(0) / (x.var(1) + 1e-3 * density.noise.mean())
    return torch.stack([-log_likelihood(density, x), unexplained], 1)


def _distances(density: TaskState, x: Tensor) -> Tensor:
    """Return the squared Mahalanobis distances ``(classes, batch)``, each times the noise variance of its class."""
    # Squares are expanded so that one product serves all classes. Centring first keeps that accurate.
    centre = density.means.mean(0)
    columns, means = (x - centre).T, density.means - centre
    axes = density.axes * density.scales
    along = (axes.flatten(0, 1) @ columns).reshape(*axes.shape[:2], x.shape[0]) - axes @ means[:, :, None]
    squares = (columns * columns).sum(0) - 2 * means @ columns + (means * means).sum(1, keepdim=True)
    return (squares - (along * along).sum(1)).clamp_min(0)
