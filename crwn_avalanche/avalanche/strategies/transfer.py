"""Start each new task from what the earlier ones know."""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.seeding import derive_seed
from crwn_avalanche.avalanche.benchmarks.loading import examples_of
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.models.contexts.mixing import blended_context, fit_blend, set_context


class BlendPlugin(SupervisedPlugin):
    """Starts each new task from the blend of known contexts that best fits a few of its examples.

    A task then depends on those before it, so several processes must share batches, not tasks.

    Args:
        examples: How many training examples the blend is fitted to.

    Examples:
        >>> x, y = torch.randn(20, 8), torch.arange(20) % 2
        >>> plugins = [crwn.BlendPlugin(examples=8)]
        >>> strategy = crwn.CRWN(model=crwn.FlyNet(8, 2), plugins=plugins, train_steps=20, evaluator=None)
        >>> metrics = strategy.train(crwn.DatasetTasks([(x, y), (x + 0.1, y)]).train_stream)
        >>> print(crwn.analysis.context_matrix(strategy.model).cosines[0, 1] > 0.5)
        True

    """

    def __init__(self, examples: int = 128) -> None:
        super().__init__()
        check_int("examples", examples)
        self.examples = examples

    def before_training(self, strategy: ContinualStrategy, **kwargs: Any) -> None:
        if strategy.parallel == "task":
            raise CRWNError("BlendPlugin needs the earlier tasks to be finished: use parallel='data'")

    def before_training_exp(self, strategy: ContinualStrategy, **kwargs: Any) -> None:
        model, labels = strategy.model, strategy.training_labels
        new = [t for t in labels if torch.equal(model.task_vector(t), model.task_vector(t, initial=True))]
        known = [label for label in model.task_labels if label not in new]
        for label in new if known else ():
            data = examples_of(strategy.experience, label)
            seed = derive_seed(strategy.seed, "blend", label)
            x, y, *_ = next(iter(batches_of(data, self.examples, seed=seed, device=strategy.device)))
            set_context(model, label, blended_context(model, fit_blend(model, x, y, known)))
