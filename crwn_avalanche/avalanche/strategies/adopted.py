"""Run one of Avalanche's strategies, or a user's, on our loop: the same batches, budget, devices and saving."""

import inspect
import traceback
from pathlib import Path
from typing import Any

import avalanche

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche.avalanche.plugins import keeps_examples
from crwn_avalanche.avalanche.saved_datasets import draws_at_random
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategy_fixes import fixed_bases
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe


def adopt(foreign: type, **ours: Any) -> type:
    """Derive a class that runs on our loop. Its own methods come first, and ``ours`` are further arguments."""

    class Adopted(ContinualStrategy):
        def __init__(self, **kwargs: Any) -> None:
            plugins = [*(kwargs.get("plugins") or []), *ours.get("plugins", [])]
            super().__init__(**{**kwargs, **ours, "plugins": plugins})

        def train_experience(self, experience: Any, **kwargs: Any) -> None:
            replays = not self.clock.train_exp_counter and any(map(keeps_examples, (self, *self.plugins)))
            if replays and len(experience.dataset) and draws_at_random(experience.dataset):
                warn(
                    f"A run of {foreign.__name__} cannot be resumed: it replays examples with random "
                    "transforms, which a checkpoint cannot hold."
                )
            try:
                super().train_experience(experience, **kwargs)
            except (AttributeError, NotImplementedError, ValueError) as error:
                origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
                if not origin.is_relative_to(Path(avalanche.__file__).parent):
                    raise
                raise CRWNError(
                    f"Avalanche's {foreign.__name__} cannot work with this {type(self.model).__name__} and "
                    f"this benchmark ({origin.name}: {type(error).__name__}: {error})"
                ) from error

    return type(foreign.__name__, (*fixed_bases(foreign), Adopted), {"__module__": foreign.__module__})


def build_adopted(
    foreign: type,
    arguments: dict[str, Any],
    *,
    model: ContinualModel,
    recipe: Recipe,
    evaluator: Any,
    **ours: Any,
) -> ContinualStrategy:
    """Build a strategy. ``arguments`` are the class's own, and ``ours`` those of ``ContinualStrategy``."""
    optimizer = recipe.make_optimizer(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "criterion": recipe.criterion, "evaluator": evaluator}
    # Its other defaults may follow from these, as DER's replay batch does from the training batch.
    sizes = {"train_mb_size": recipe.batch_size, "train_epochs": recipe.epochs or 1}
    parts |= {name: size for name, size in sizes.items() if name in inspect.signature(foreign).parameters}
    cls = adopt(foreign, recipe=recipe, train_mb_size=None, train_epochs=None, **ours)
    try:
        return cls(**parts, **arguments)
    except CRWNError:
        raise
    except (TypeError, ValueError, AssertionError) as error:  # Avalanche checks arguments with `assert`
        raise CRWNError(
            f"{foreign.__name__} refused its arguments ({type(error).__name__}: {error})"
        ) from None
