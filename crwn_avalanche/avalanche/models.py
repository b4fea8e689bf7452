"""Our models in the hands of Avalanche's plugins."""

from collections.abc import Mapping

import torch
from avalanche.models import utils
from torch import Tensor, nn

from crwn_avalanche.models.base import ContinualModel

_is_avalanches = utils.is_multi_task_module


def _takes_task_labels(model: nn.Module) -> bool:
    return model.takes_task_labels if isinstance(model, ContinualModel) else _is_avalanches(model)


# Plugins such as EWC give task labels only to subclasses of MultiTaskModule. Ours cannot be one, since they
# must load without Avalanche. No other model is affected.
utils.is_multi_task_module = _takes_task_labels


def logits_of(model: ContinualModel, x: Tensor, labels: Tensor, weights: Mapping[str, Tensor] = {}) -> Tensor:
    """With task labels if the model takes them, and with ``weights`` in the place of its own."""
    return torch.func.functional_call(model, dict(weights), (x, labels if model.takes_task_labels else None))
