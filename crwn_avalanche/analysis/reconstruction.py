"""Reconstruct an input for each class from a task's weights."""

import dataclasses
import weakref
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int, check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.analysis import inspection
from crwn_avalanche.analysis.examples import Examples, by_task
from crwn_avalanche.models.abilities import Projects, WeighsUnits
from crwn_avalanche.models.base import ContinualModel

# TensorBoard and the report invert the same projection. Each model's last inverse is kept under its digest.
_INVERSES: weakref.WeakKeyDictionary[nn.Module, tuple[str, Tensor]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Reconstruction:
    """Reconstructed inputs of every class on some tasks. Each array is ``(tasks, classes, *input_shape)``.

    All arrays but ``paper`` are None without data, and NaN for a class that a task's examples lack.

    Attributes:
        paper: The paper's reconstruction, from the weights alone.
        denoised: The same, less its mean over the task's classes, times the covariance of the task's
            inputs. It is scaled to be a departure from ``mean_inputs``; their sum looks like an input.
        class_means: The mean input of each class, less ``mean_inputs``.
        mean_inputs: The mean over a task's classes of their mean inputs, ``(tasks, 1, *input_shape)``.
        labels: The label of each task.
        names: The name of each task.
    """

    paper: np.ndarray
    denoised: np.ndarray | None
    class_means: np.ndarray | None
    mean_inputs: np.ndarray | None
    labels: list[int]
    names: list[str]

    def cosines(self, *, denoised: bool = False) -> np.ndarray:
        """Return the cosine of class ``i``'s reconstruction with class ``j``'s mean, at ``[task, i, j]``."""
        if self.class_means is None or self.denoised is None:
            raise NotApplicable("class means come from data: call reconstruct(model, data)")
        images, means = (
            F.normalize(torch.from_numpy(array).flatten(2), dim=2)
            for array in (self.denoised if denoised else self.paper, self.class_means)
        )
        return (images @ means.transpose(1, 2)).numpy()

    def nearest_share(self, *, denoised: bool = False) -> float:
        """Return the share of reconstructions that lie nearer to their own class's mean than to any other."""
        cosines = self.cosines(denoised=denoised)
        present = np.isfinite(cosines.diagonal(axis1=1, axis2=2))
        own = np.nan_to_num(cosines, nan=-2).argmax(2) == np.arange(cosines.shape[1])
        return float(own[present].mean())


@torch.no_grad()
def reconstruct(
    model: nn.Module,
    data: Any = None,
    *,
    tasks: Sequence[int] | None = None,
    examples: int = 2000,
    cutoff: float = 0.25,
    seed: int = 0,
) -> Reconstruction:
    """Reconstruct an input for each class and task from the model's weights.

    For class ``i``, it draws ``s ~ N(R_i ⊙ c_t, σ = 1/D)`` and maps that back with the pseudo-inverse of ``C``.

    Args:
        model: One with a single random layer and a linear read-out, such as ``FlyNet`` or ``GSH``.
        data: As for ``task_similarity``. Only the denoised version and the class means need it.
        tasks: The labels of the tasks to use; by default all that are learned and in ``data``.
        examples: How many of each task estimate its covariance and class means.
        cutoff: Singular values of ``C`` below this share of the largest count as zero. The paper's encoder
            has none so small at its sizes; undoing the local encoder's blur in full would leave only noise.
        seed: Decides the draw of ``s``, and which examples are used.

    Examples:
        >>> model = crwn.FlyNet((1, 4, 4), 3)
        >>> model.add_task(0)
        >>> crwn.analysis.reconstruct(model).paper.shape
        (1, 3, 1, 4, 4)

    """
    check_int("examples", examples, 2)
    check_number("cutoff", cutoff, below=1)
    model = inspection.continual(model)
    require_projection(model)
    sources = None if data is None else by_task(data, model)
    if sources is None and tasks is None and not model.needs_task_labels:
        tasks = [0]  # such a model has the same weights for every label
    labels = inspection.chosen_tasks(model, tasks, sources)
    check_memory("the pseudo-inverse of the projection", 4 * 8 * model.in_features**2)
    projection = model.projection().float().cpu()  # type: ignore[operator]
    digest = tensors_digest({"projection": projection}, float(cutoff))
    if model not in _INVERSES or _INVERSES[model][0] != digest:
        _INVERSES[model] = digest, _inverse_gram(projection, cutoff)
    inverse = _INVERSES[model][1]
    paper, from_data = [], []
    for label in labels:
        weights = inspection.class_weights(model, label).float().cpu()
        if not weights.isfinite().all():
            raise NotApplicable(f"the weights of task {label} are not finite: training has diverged")
        noise = torch.randn(weights.shape, generator=generator(seed, "reconstruction", label))
        paper.append((((weights + noise / len(projection)) @ projection).double() @ inverse).float())
        if sources is not None:
            from_data.append(_against_data(paper[-1], sources[label], examples, seed))

    def pack(parts: list[Tensor]) -> Any:
        return torch.stack(parts).unflatten(2, model.input_shape).numpy() if parts else None

    denoised, means, centres = (pack([parts[kind] for parts in from_data]) for kind in range(3))
    return Reconstruction(pack(paper), denoised, means, centres, labels, inspection.task_names(model, labels))


def require_projection(model: ContinualModel) -> None:
    if model.backbone is not None:
        raise NotApplicable("a backbone stands before the random layer, and cannot be inverted")
    if not isinstance(model, Projects):
        raise NotApplicable(f"{type(model).__name__} has no single random projection to invert")
    inspection.require(model, WeighsUnits, "linear read-out to map back")


def _inverse_gram(projection: Tensor, cutoff: float) -> Tensor:
    """Return ``(CᵀC)⁺``. It gives ``C⁺ = (CᵀC)⁺ Cᵀ`` far more cheaply than a decomposition of the tall ``C``."""
    gram = torch.zeros(projection.shape[1], projection.shape[1], dtype=torch.float64)
    for block in projection.split(1024):
        rows = block.double()
        gram.addmm_(rows.T, rows)
    # C is blind to some directions (an even brightness, pixels that no unit reads), and those stay zero.
    return torch.linalg.pinv(gram, rtol=cutoff**2, hermitian=True)


def _against_data(images: Tensor, source: Examples, count: int, seed: int) -> tuple[Tensor, ...]:
    """Return the denoised images, the class means and their centre, in one pass and without a covariance matrix."""
    product, sums = torch.zeros_like(images), torch.zeros_like(images)
    sizes = torch.zeros(len(images))
    origin = torch.empty(0)
    for inputs, targets in source.draw(count, seed):
        if targets.min() < 0 or targets.max() >= len(images):
            raise CRWNError(f"task {source.label} has classes outside the model's {len(images)}")
        x = inputs.flatten(1).float().cpu()
        if x.shape[1] != images.shape[1]:
            raise CRWNError(f"the data's inputs have {x.shape[1]} values, and the model's {images.shape[1]}")
        origin = origin if len(origin) else x.mean(0)  # sums about a point near the mean lose no digits
        x = x - origin
        product += (images @ x.T) @ x
        sums.index_add_(0, targets, x)
        sizes += torch.bincount(targets, minlength=len(images))
    mean = sums.sum(0) / sizes.sum()
    clean = product / sizes.sum() - torch.outer(images @ mean, mean)
    absent = (sizes == 0)[:, None]
    clean, images = (part.masked_fill(absent, torch.nan) for part in (clean, images))
    clean, images = clean - clean.nanmean(0), images - images.nanmean(0)
    # Were the inputs Gaussian, this would make it the mean of the one in m that an image w scores highest:
    # Σw / √(wᵀΣw), times the mean of that tail of the standard normal distribution.
    classes = int((~absent).sum())
    tail = classes * NormalDist().pdf(NormalDist().inv_cdf(1 / classes)) if classes > 1 else 0
    clean *= tail / (clean * images).sum(1, keepdim=True).clamp_min(1e-30).sqrt()
    means = sums / sizes[:, None]
    centre = means.nanmean(0, keepdim=True)
    return clean, means - centre, centre + origin
