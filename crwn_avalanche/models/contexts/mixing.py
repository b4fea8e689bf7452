"""Start a new task from a weighted mixture of the learned contexts, which the public names call a blend."""

import math
import numbers
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.contexts.flynet import FlyNet
from crwn_avalanche.models.guard import Guard

_STEPS = 100
_RATE = 0.1


def add_blend(model: ContinualModel, label: int, weights: Mapping[int, float]) -> None:
    """Add the task ``label`` with the context ``Σ weights[t] · context[t]``.

    It predicts at once, and a strategy that later meets the label trains on from there.

    Args:
        model: A ``FlyNet``.
        label: One that the model does not have.
        weights: By the label of a learned task, as ``fit_blend`` gives them.
    """
    if model.has_task(label):
        raise CRWNError(f"task {label} exists already: choose another label, or remove_task it first")
    context = blended_context(model, weights)
    model.add_task(label)
    set_context(model, label, context)


def fit_blend(
    model: ContinualModel, x: Tensor, y: Tensor, tasks: Sequence[int] | None = None
) -> dict[int, float]:
    """Fit the weights of a mixture of contexts to a few labelled examples. They are positive and sum to 1.

    Args:
        model: A ``FlyNet``.
        x: Inputs as the model takes them, ``(n, *input_shape)``.
        y: Their classes, ``(n,)``.
        tasks: The tasks to mix: by default all.
    """
    labels = model.task_labels if tasks is None else list(dict.fromkeys(tasks))
    _check_mixable(model, labels)
    if not len(x) or len(x) != len(y):
        raise CRWNError(f"a blend is fitted to inputs and as many labels, but got {len(x)} and {len(y)}")
    guard = Guard()
    guard.inputs(x)
    y = guard.labels(torch.as_tensor(y).cpu(), model.num_classes)
    guard.settle()
    with torch.no_grad():
        features = model.encode(x.to(model.device))
        logits = torch.stack([model.forward_task(features, model.task(label)) for label in labels], 2)
    with torch.inference_mode(False), torch.enable_grad():
        weights = _fit_mixture(logits.cpu().double().clone(), y.clone())
    return dict(zip(labels, weights.tolist(), strict=True))


def _fit_mixture(logits: Tensor, y: Tensor) -> Tensor:
    """Fit softmax weights on ``logits (n, classes, tasks)`` by cross-entropy.

    Logits are linear in the context, so mixing the tasks' logits is the same as mixing their contexts.
    """
    scores = logits.new_zeros(logits.shape[2], requires_grad=True)
    optimizer = torch.optim.Adam([scores], _RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        F.cross_entropy(logits @ scores.softmax(0), y).backward()
        optimizer.step()
    return scores.detach().softmax(0)


def blended_context(model: ContinualModel, weights: Mapping[int, float]) -> Tensor:
    _check_mixable(model, list(weights))
    for label, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise CRWNError(f"the weight of task {label} must be a finite number, not {weight!r}")
    return torch.stack([weight * model.task_vector(label) for label, weight in weights.items()]).sum(0)


@torch.no_grad()
def set_context(model: ContinualModel, label: int, context: Tensor) -> None:
    task = model.task(label)
    task.alpha.fill_(1)
    task.v.copy_(context)


def _check_mixable(model: ContinualModel, labels: Sequence[int]) -> None:
    if not isinstance(model, FlyNet):
        raise NotApplicable(f"only the contexts of a FlyNet blend, not the tasks of a {type(model).__name__}")
    if not labels:
        raise CRWNError("a blend needs at least one learned task")
    for label in labels:
        model.task(label)
