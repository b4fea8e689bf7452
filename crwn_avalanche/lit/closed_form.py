"""The one step in which a closed-form model learns an experience under Lightning."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from crwn_avalanche._utils.devices import without_autocast, without_tf32
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.models.closed_form.base import BATCH, ClosedFormModel
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.recipe import Recipe


@without_tf32()
def learn_experience(
    model: ClosedFormModel, data: ExperienceData, recipe: Recipe, seed: int, trainer: Trainer
) -> None:
    """Adapt the model if it waits for that, and update it. The processes take the batches to encode in turn."""

    def once(work: Callable[[], Tensor]) -> Tensor:
        return _gathered(trainer, work if trainer.is_global_zero else lambda: None)[0]

    with without_autocast(model.device):  # as under a strategy
        model.adapt_to(data, recipe, seed, once)
    rows = torch.arange(len(data.targets)).split(BATCH)

    def encode() -> list[tuple[Tensor, Tensor]]:
        guard, encoded = Guard(), []
        with torch.no_grad(), model.storing():
            for own in rows[trainer.global_rank :: trainer.world_size]:
                ((x, _),) = data.only(own).batches(BATCH)
                guard.inputs(x)
                encoded.append((model.encode(x).cpu(), image_digests(x, model.catalog.preprocessing)))
        guard.settle()
        return encoded

    shares = _gathered(trainer, encode)
    features, digests = zip(
        *(shares[i % len(shares)][i // len(shares)] for i in range(len(rows))), strict=True
    )
    model.learn_features(torch.cat(features), data.targets, torch.cat(digests))


def _gathered(trainer: Trainer, work: Callable[[], Any]) -> list[Any]:
    """Return every process's result. If one refuses its input, all do."""
    if trainer.world_size == 1:
        return [work()]
    try:
        outcome = work()
    except CRWNError as error:
        outcome = error
    outcomes = [outcome] * trainer.world_size
    torch.distributed.all_gather_object(outcomes, outcome)
    if refusal := next((each for each in outcomes if isinstance(each, CRWNError)), None):
        raise refusal
    return outcomes
