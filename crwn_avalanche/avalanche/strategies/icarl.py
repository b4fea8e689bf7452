"""iCaRL (Rebuffi et al., 2017). Avalanche's builds a network of its own, which none of our tools could load."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils.utils import concat_datasets
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.plugins import evaluate_at_end
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.models.baselines.icarl import ICaRLNet
from crwn_avalanche.models.networks.shared import SharedNet
from crwn_avalanche.models.phases import evaluating


@register("strategy")
class ICaRL(ContinualStrategy):
    """Replays the examples that best give each class's mean, distils the old classes, and predicts by those means.

    Args:
        memory_size: The examples that are kept.
        fixed_memory: Whether those are shared among all classes. Otherwise each class keeps that many.
        **kwargs: As for ``CRWN``. The model must be an ``ICaRLNet``, a ``SharedNet`` or a plain module.
    """

    default_model = ICaRLNet
    model: ICaRLNet | SharedNet
    not_saved = ("_before", "_old", "_encoded")

    def __init__(self, *, memory_size: int = 2000, fixed_memory: bool = True, **kwargs: Any) -> None:
        check_int("memory_size", memory_size)
        super().__init__(**kwargs)
        if not (isinstance(self.model, ICaRLNet) or type(self.model) is SharedNet):
            raise CRWNError(
                f"ICaRL needs an ICaRLNet, a SharedNet or a plain module, not a {type(self.model).__name__}"
            )
        self.model.can_have_heads = False  # all tasks answer by the same means
        self.memory_size, self.fixed_memory = memory_size, fixed_memory
        self.exemplars: dict[int, Any] = {}

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = concat_datasets([self.experience.dataset, *self.exemplars.values()]).train()
        backbone = self.model.backbone
        self._before = copy.deepcopy(
            self.model, {id(backbone): backbone} if backbone and backbone.frozen else {}
        ).eval()
        self._before.means = self._before.means[:0]  # so that its head answers
        self._old = sorted(set(self.exemplars) - set(self.experience.dataset.targets.uniques))

    def forward(self) -> Tensor:
        if not self.is_training:
            return super().forward()
        # All outputs take part in any scenario, since the old classes' are what is distilled.
        with self.fabric.autocast():
            self._encoded = self._features.encode(self.model, self.mbatch)
            return self.model.classify(self._encoded, None).float()

    def criterion(self) -> Tensor:
        if not self.is_training:
            return super().criterion()
        targets = torch.zeros_like(self.mb_output).scatter_(1, self.mb_y[:, None], 1.0)
        with torch.no_grad():
            before = self._before.classify(self._encoded, None)
            targets[:, self._old] = before[:, self._old].sigmoid()
        return F.binary_cross_entropy_with_logits(self.mb_output, targets, reduction="sum") / len(targets)

    def _after_training_exp(self, **kwargs: Any) -> None:
        data = self.experience.dataset
        by_class = {int(c): data.subset(rows) for c, rows in sorted(data.targets.val_to_idx.items()) if rows}
        classes = len(by_class.keys() | self.exemplars.keys())
        room = max(self.memory_size // classes, 1) if self.fixed_memory else self.memory_size
        for label, new in by_class.items():
            pool = concat_datasets([new, self.exemplars[label]]) if label in self.exemplars else new
            self.exemplars[label] = pool.subset(herd(self._embed(pool), room))
        means = {}
        for label, kept in self.exemplars.items():
            self.exemplars[label] = kept = kept.subset(range(min(room, len(kept))))
            means[label] = F.normalize(self._embed(kept).mean(0), dim=0)
        unknown = torch.zeros_like(means[label])
        self.model.means = torch.stack([means.get(label, unknown) for label in range(self.model.num_classes)])
        evaluate_at_end(self, changed=True)
        super()._after_training_exp(**kwargs)

    def _embed(self, dataset: Any) -> Tensor:
        with evaluating(self.model):
            inputs = (batch[0].to(self.device) for batch in batches_of(dataset.eval(), 256))
            return F.normalize(torch.cat([self.model.embed(self.model.encode(x)) for x in inputs]))


def herd(points: Tensor, count: int) -> list[int]:
    """Choose rows by herding: each brings the mean of those so far nearest to the mean of all."""
    points = points.cpu()
    order: list[int] = []
    mean, total = points.mean(0), torch.zeros_like(points[0])
    for step in range(1, min(count, len(points)) + 1):
        distances = ((total + points) / step - mean).square().sum(1)
        distances[order] = torch.inf
        order.append(int(distances.argmin()))
        total += points[order[-1]]
    return order
