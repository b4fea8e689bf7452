"""Cosine similarities between task vectors, and their embedding in two dimensions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.analysis import inspection

_BLOCK_NUMBERS = 2**22  # 16 MB: hundreds of SupSup masks as floats would not fit beside a run


@dataclasses.dataclass(frozen=True, eq=False)
class ContextMatrix:
    """The cosine similarity between the vectors of every two tasks.

    Attributes:
        cosines: ``(tasks, tasks)``, symmetric, with ones on the diagonal.
        labels: The task label of each row.
        names: The task name of each row.
    """

    cosines: np.ndarray
    labels: list[int]
    names: list[str]

    @property
    def nearest(self) -> np.ndarray:
        """For each row, the row of the most similar other task."""
        require_two(self, "a nearest neighbour")
        return np.where(np.eye(len(self.labels), dtype=bool), -np.inf, self.cosines).argmax(1)

    @property
    def pairs(self) -> np.ndarray:
        """The cosine of every pair of different tasks, once."""
        return self.cosines[np.triu_indices(len(self.labels), 1)]


@dataclasses.dataclass(frozen=True, eq=False)
class TaskMap:
    """An embedding of the tasks in two dimensions, where similar tasks lie close together.

    Attributes:
        points: ``(tasks, 2)``.
        explained: The share of the tasks' spread that each of the two axes holds, ``(2,)``.
        labels: The task label of each point.
        names: The task name of each point.
    """

    points: np.ndarray
    explained: np.ndarray
    labels: list[int]
    names: list[str]


@torch.no_grad()
def context_matrix(
    model: nn.Module,
    *,
    tasks: Sequence[int] | None = None,
    initial: bool = False,
    names: Sequence[str] | None = None,
) -> ContextMatrix:
    """Compute the cosines between task vectors: contexts, SupSup's masks or BatchEnsemble's factors.

    Args:
        model: A model with a vector for each task, such as ``FlyNet``.
        tasks: The labels of the tasks to compare; by default all that are learned.
        initial: Compare the vectors as they were drawn before training.
        names: A name for each task; by default those that the model keeps of its data.

    Examples:
        >>> model = crwn.FlyNet(16, 2)
        >>> model.add_task(0)
        >>> crwn.add_blend(model, 1, {0: -1.0})
        >>> crwn.analysis.context_matrix(model).cosines.round(2)
        array([[ 1., -1.],
               [-1.,  1.]])

    """
    model = inspection.continual(model)
    if not model.needs_task_labels:
        raise NotApplicable(f"{type(model).__name__} treats all tasks alike, so it has no task vectors")
    labels = inspection.chosen_tasks(model, tasks)
    names = inspection.task_names(model, labels, names)
    width = model.task_vector(labels[0]).numel()
    size = max(_BLOCK_NUMBERS // max(width, 1), 1)

    def directions(start: int) -> Tensor:
        block = torch.empty(len(labels[start : start + size]), width, device=model.device)
        for row, label in enumerate(labels[start : start + size]):
            block[row] = _direction(model.task_vector(label, initial=initial), names[start + row], initial)
        return block

    cosines = np.zeros((len(labels), len(labels)))
    for row in range(0, len(labels), size):
        left = directions(row)
        for column in range(row, len(labels), size):
            right = left if column == row else directions(column)
            cosines[row : row + size, column : column + size] = (left @ right.T).cpu().numpy()
    upper = np.triu(cosines, 1).clip(-1, 1)
    return ContextMatrix(upper + upper.T + np.eye(len(labels)), labels, names)


def _direction(vector: Tensor, name: str, initial: bool) -> Tensor:
    vector = vector.float().flatten()
    length = float(vector.square().sum().sqrt())  # norm() adds naively, and drifts on long vectors
    if not np.isfinite(length):
        raise NotApplicable(f"the vector of {name} is not finite: training has diverged")
    if length == 0 and initial:
        raise NotApplicable("the contexts start at zero, so they have no direction before training")
    if length == 0:
        raise NotApplicable(f"the vector of {name} is zero, so it has no direction")
    return vector / length


def task_map(matrix: ContextMatrix) -> TaskMap:
    """Embed the tasks in two dimensions: the principal axes of their vectors, scaled to length 1.

    This is classical multidimensional scaling: it has no settings and no random start.

    Args:
        matrix: What ``context_matrix`` gave for two tasks or more.
    """
    require_two(matrix, "a map")
    centred = matrix.cosines - matrix.cosines.mean(0)
    points = coordinates(centred - centred.mean(1, keepdims=True))
    spread = np.square(points).sum(0)
    return TaskMap(points[:, :2], spread[:2] / max(spread.sum(), 1e-12), matrix.labels, matrix.names)


def coordinates(products: np.ndarray) -> np.ndarray:
    """Return points ``(n, n)`` that have these inner products, with the axis of most variance first."""
    values, vectors = np.linalg.eigh(products)
    points = (vectors * np.sqrt(np.where(values > 1e-12, values, 0)))[:, ::-1]
    # An eigenvector's sign is arbitrary. Fixing it keeps the map from flipping as tasks arrive.
    return points * np.where(points[0] < 0, -1, 1)


def require_two(matrix: ContextMatrix, what: str) -> None:
    if not isinstance(matrix, ContextMatrix):
        raise CRWNError(f"{what} is made from context_matrix(model), not from a {type(matrix).__name__}")
    if len(matrix.labels) < 2:
        raise NotApplicable(f"{what} takes at least two tasks")
