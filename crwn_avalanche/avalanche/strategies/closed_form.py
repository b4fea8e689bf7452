"""Class-incremental learning in one pass, with no gradients."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.benchmarks.loading import data_of
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategies.data_parallel import shared_logits
from crwn_avalanche.avalanche.strategies.hardware import on_rank_zero
from crwn_avalanche.models.closed_form.base import BATCH, MOST_CLASSES, Batch, ClosedFormModel
from crwn_avalanche.models.closed_form.net import ClosedFormNet
from crwn_avalanche.training.features import cached_origin


@register("strategy")
class ClosedForm(ContinualStrategy):
    """Updates a ``ClosedFormModel``, such as ``ClosedFormNet``, once for each experience.

    A model with ``adapt`` first trains its adapter on the first experience, by the recipe.
    Training ignores task labels, and new classes may come at any time. During training, metrics see the
    predictions of the read-out from before the experience. Several processes each encode a share of every batch.
    On an online stream, the model solves only when it is asked to predict.
    """

    default_model = ClosedFormNet
    model: ClosedFormModel

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.model, ClosedFormModel):
            raise CRWNError(
                f"ClosedForm trains a ClosedFormModel, which {type(self.model).__name__} is not. Use a built-in one "
                "such as ClosedFormNet, or subclass crwn_avalanche.ClosedFormModel: see docs/new-method.md."
            )
        if self.model.adapt:  # the recipe is the adapter's
            self.train_epochs, self.train_mb_size = 1, BATCH
        self.check_model_and_optimizer()

    def _budget(self, is_first_task: bool) -> Any:
        return contextlib.nullcontext()

    def _train_entered(self, **kwargs: Any) -> None:
        if self.model.awaits_adapter:
            data = data_of(self.experience, self.device)
            self.model.adapt_to(data, self.recipe, self.seed, partial(on_rank_zero, self.fabric))
        super()._train_entered(**kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        super().train_dataset_adaptation(**kwargs)
        if self.model.adapt:  # so is any augmentation
            self.adapted_dataset = self.experience.dataset.eval()

    def _label_limit(self) -> int:
        return MOST_CLASSES

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        if self.train_steps or self.train_epochs != 1:
            raise CRWNError(
                "ClosedForm takes one pass over the data: leave epochs at 1, and give no steps. "
                "They are for a model with `adapt`."
            )
        for label in self.training_labels:
            self.model.add_task(label)

    @torch.no_grad()
    def training_epoch(self, **kwargs: Any) -> None:
        """Learn the experience in one pass. Plugins hear of no backward pass and no step, since there is none."""
        if (online := self.online_task) is None:
            self.model.learn_batches(self._encoded_batches(**kwargs))
            return
        self.model.put_off(self._encoded_batches(**kwargs))
        if online.ends:
            self.model.catch_up()

    def _encoded_batches(self, **kwargs: Any) -> Iterator[Batch]:
        """Yield each batch's features, labels and digests once the plugins have seen it."""
        for batch in self.dataloader:
            self.mbatch = batch
            self._unpack_minibatch()
            digests = self._features.digests(self.model, self.mbatch)
            self._before_training_iteration(**kwargs)
            self._before_forward(**kwargs)
            with self.fabric.autocast():
                features = self._encoded()
                self.mb_output = self._widened(self.model.logits_so_far(features).float())
            self._after_forward(**kwargs)
            self.loss = self.criterion()
            self._after_training_iteration(**kwargs)
            yield features, self.mb_y, digests
        self._guard.settle()

    def _encoded(self) -> Tensor:
        if self.parallel == "data" and cached_origin(self.model, self.mbatch) is None:
            return shared_logits(self.fabric, len(self.mb_y), lambda rows: self.model.encode(self.mb_x[rows]))
        return self._features.encode(self.model, self.mbatch)

    def forward(self) -> Tensor:
        return self._widened(super().forward())

    def _widened(self, scores: Tensor) -> Tensor:
        """Add a column for each class that the model has yet to meet, since the loss needs one for every label."""
        missing = max(int(self.mb_y.max()) + 1 - scores.shape[1], 0)
        return torch.cat([scores, (scores.amin(1, keepdim=True) - 1).expand(-1, missing)], 1)
