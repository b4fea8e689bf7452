"""Class-incremental learning in one pass, with no gradients and no stored examples."""

from typing import Any

import torch
from torch import Tensor

from crwn_avalanche.data.batches import share_of
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.models.closed_form import MOST_CLASSES, ClosedFormNet, Sums
from crwn_avalanche.registry import register
from crwn_avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.strategies.data_parallel import shared_logits
from crwn_avalanche.strategies.hardware import total


@register("strategy")
class ClosedForm(ContinualStrategy):
    """Adds each experience to the sums of a ``ClosedFormNet`` and solves for its read-out.

    Task labels are ignored, and new classes may come at any time. During training, metrics see the
    predictions of the read-out from before the experience. Several processes each sum a share of every batch.
    """

    default_model = ClosedFormNet
    model: ClosedFormNet

    def __init__(self, **kwargs: Any) -> None:
        self._sums: Sums | None = None
        self._hidden: Tensor | None = None
        super().__init__(**kwargs)
        if not isinstance(self.model, ClosedFormNet):
            raise CRWNError(f"ClosedForm needs a ClosedFormNet, not a {type(self.model).__name__}")
        self._check_budget()

    def _check_budget(self) -> None:
        if self.train_steps or self.train_epochs != 1:
            raise CRWNError("ClosedForm takes one pass over the data: leave epochs at 1, and give no steps")

    def _label_limit(self) -> int:
        return MOST_CLASSES

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        self._check_budget()
        for label in self._labels:
            self.model.add_task(label)

    def training_epoch(self, **kwargs: Any) -> None:
        # The model gets the sums only once they are complete, so bad data leaves no trace in it.
        self._sums = sums = self.model.new_sums()
        try:
            super().training_epoch(**kwargs)
        finally:
            self._sums = self._hidden = None
        if self.parallel == "data":
            for name, mine in list(sums.named_buffers()):
                setattr(sums, name, total(self.fabric, mine))
        self.model.absorb(sums)

    @torch.no_grad()
    def forward(self) -> Tensor:
        if not self.is_training:
            scores = super().forward()
        elif self.parallel == "data":
            scores = shared_logits(self.fabric, len(self.mb_x), self._scores).detach()
        else:
            scores = self._scores(slice(None))
        # The loss needs a column for every label, even of a class that the model has yet to meet.
        missing = max(int(self.mb_y.max()) + 1 - scores.shape[1], 0)
        return torch.cat([scores, (scores.amin(1, keepdim=True) - 1).expand(-1, missing)], 1)

    def _scores(self, rows: slice) -> Tensor:
        with self.fabric.autocast():
            features = self.model.encode(self.mb_x[rows])
            self._hidden = self.model.hidden(features)
            return self.model.classify(features, None).float()

    def backward(self) -> None:
        """Nothing: there are no gradients."""

    def optimizer_step(self) -> None:
        assert self._sums is not None and self._hidden is not None
        labels = self.mb_y
        self._sums.make_room(labels)  # from the whole batch, so that all ranks keep one shape
        if self.parallel == "data":
            labels = labels[share_of(len(labels), self.fabric.global_rank, self.fabric.world_size)]
        self._sums.add(self._hidden[: len(labels)], labels)  # an empty share computed one row all the same
