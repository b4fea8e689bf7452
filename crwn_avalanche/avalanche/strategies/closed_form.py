"""Class-incremental learning in one pass, with no gradients and no stored examples."""

from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.datasets import batches_of, is_fixed
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategies.data_parallel import shared_logits
from crwn_avalanche.avalanche.strategies.hardware import total
from crwn_avalanche.data.batches import share_of
from crwn_avalanche.features.store import image_numbers
from crwn_avalanche.models.abilities import Solvable
from crwn_avalanche.models.closed_form.base import BATCH, MOST_CLASSES, SolvedModel
from crwn_avalanche.models.closed_form.net import ClosedFormNet
from crwn_avalanche.models.closed_form.sums import Portion
from crwn_avalanche.training.features import cached_origin


@register("strategy")
class ClosedForm(ContinualStrategy):
    """Adds each experience to the sums of a model such as ``ClosedFormNet``, and solves for its read-out.

    Training ignores task labels, and new classes may come at any time. During training, metrics see the
    predictions of the read-out from before the experience. Several processes each sum a share of every batch.
    """

    default_model = ClosedFormNet
    model: SolvedModel

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.model, Solvable):
            raise CRWNError(
                f"ClosedForm needs a ClosedFormNet or its like, not a {type(self.model).__name__}"
            )
        self.check_model_and_optimizer()

    def _label_limit(self) -> int:
        return MOST_CLASSES

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        if self.train_steps or self.train_epochs != 1:
            raise CRWNError("ClosedForm takes one pass over the data: leave epochs at 1, and give no steps")
        for label in self.training_labels:
            self.model.add_task(label)

    @torch.no_grad()
    def training_epoch(self, **kwargs: Any) -> None:
        """There is no backward pass and no update, so plugins hear of neither."""
        sums, ranks = self.model.new_sums(), (self.fabric.global_rank, self.fabric.world_size)
        images = []

        def take(rows: slice) -> Tensor:
            with self.fabric.autocast():
                if cached_origin(self.model, self.mbatch) is None:
                    features = self.model.encode(self.mb_x[rows])
                else:
                    features = self._features.encode(self.model, self.mbatch)[rows]
                if rows in (slice(None), share_of(len(self.mb_y), *ranks)):  # an empty share computes one row
                    self.model.accumulate(sums, features, self.mb_y[rows])
                return self.model.classify(features, None).float()

        for batch in self.dataloader:
            self.mbatch = batch
            self._unpack_minibatch()
            images.append(image_numbers(self.mb_x))
            self._before_training_iteration(**kwargs)
            self._before_forward(**kwargs)
            sums.make_room(self.mb_y)  # from the whole batch, so that all ranks keep one shape
            shared = self.parallel == "data"
            scores = shared_logits(self.fabric, len(self.mb_y), take) if shared else take(slice(None))
            self.mb_output = self._widened(scores.detach())
            self._after_forward(**kwargs)
            self.loss = self.criterion()
            self._after_training_iteration(**kwargs)
        self._guard.settle()
        if self.parallel == "data":
            for mine in sums.buffers():
                mine.copy_(total(self.fabric, mine))
        self.model.solve(sums, self._portion())
        self.model.remember(torch.cat(images))

    def _portion(self) -> Portion:
        """In the data's own order, so that the same examples are held out in any class order."""
        data = self.adapted_dataset.eval()

        def features(rows: Tensor) -> Tensor:
            batch = next(
                iter(batches_of(data.subset(rows.tolist()).eval(), len(rows), device=self.device, lazy=True))
            )
            if cached_origin(self.model, batch) is None:
                return self.model.encode(batch[0].to(self.device))
            return self._features.encode(self.model, batch)

        # Their own list of targets spares a pass over examples that come one by one.
        if hasattr(data, "targets") and not is_fixed(data):
            return Portion(features, torch.tensor([int(target) for target in data.targets]))
        return Portion(features, torch.cat([batch[1] for batch in batches_of(data, BATCH, lazy=True)]).long())

    def forward(self) -> Tensor:
        return self._widened(super().forward())

    def _widened(self, scores: Tensor) -> Tensor:
        """The loss needs a column for every label, even of a class that the model has yet to meet."""
        missing = max(int(self.mb_y.max()) + 1 - scores.shape[1], 0)
        return torch.cat([scores, (scores.amin(1, keepdim=True) - 1).expand(-1, missing)], 1)
