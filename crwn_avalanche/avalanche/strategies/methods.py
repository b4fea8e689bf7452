"""The methods: each is the shared strategy with a model of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.loading import merged, task_labels_in
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.streams import is_piece
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.baselines.batch_ensemble import BatchEnsembleNet
from crwn_avalanche.models.baselines.mtl import MLP, MTLNet
from crwn_avalanche.models.baselines.psp import PSPNet
from crwn_avalanche.models.baselines.supsup import SupSupNet
from crwn_avalanche.models.contexts.flynet import FlyNet


@register("strategy")
class CRWN(ContinualStrategy):
    """Fixed random weights and a learned context for each task: ``FlyNet`` unless given another model."""

    default_model = FlyNet


@register("strategy")
class PSP(ContinualStrategy):
    """Parameter superposition. Its weights are shared, so it forgets."""

    default_model = PSPNet


@register("strategy")
class BatchEnsemble(ContinualStrategy):
    """Rank-one factors for each task, on weights that the first task trains."""

    default_model = BatchEnsembleNet


@register("strategy")
class SupSup(ContinualStrategy):
    """A learned mask for each task, on fixed random weights.

    Args:
        infer_task: ``batch`` or ``image`` to evaluate without task labels, by inferring the task of each
            batch or of each image. It works best with ``SupSupNet(extra_outputs=190)``.
        **kwargs: Those of ``CRWN``.
    """

    default_model = SupSupNet

    def __init__(self, *, infer_task: str | None = None, **kwargs: Any) -> None:
        if infer_task is not None:
            check_choice("infer_task", infer_task, ("batch", "image"))
        self.infer_task = infer_task
        super().__init__(**kwargs)
        if infer_task and not isinstance(self.model, SupSupNet):
            raise CRWNError(f"infer_task needs a SupSupNet, not a {type(self.model).__name__}")

    @property
    def infers_tasks(self) -> bool:
        return self.infer_task is not None or super().infers_tasks

    def _predict(self, batch: Any) -> Tensor:
        if self.infer_task is None or not isinstance(self.model, SupSupNet):
            return super()._predict(batch)
        labels = (
            self.model.infer_task(batch[0], per_image=self.infer_task == "image") if self.model.tasks else 0
        )
        return self.model(batch[0], labels)


@register("strategy")
class MTL(ContinualStrategy):
    """Multi-task learning, the upper bound: one network for each task.

    Args:
        joint: Train one network on the tasks mixed together, with the budgets of them all. ``train`` then
            takes a whole stream; given one experience, it trains on that and all before it.
        **kwargs: Those of ``CRWN``.
    """

    default_model: type[ContinualModel] = MTLNet

    def __init__(self, *, joint: bool = False, **kwargs: Any) -> None:
        self.joint = joint
        if joint:
            self.default_model = MLP
        super().__init__(**kwargs)

    def train(
        self, experiences: Any, eval_streams: Sequence[Any] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        if not self.joint:
            return super().train(experiences, eval_streams, **kwargs)
        parts = list(experiences) if isinstance(experiences, Iterable) else [experiences]
        if any(map(is_piece, parts)):
            raise CRWNError("joint training mixes all the data at once, so it cannot take an online stream")
        if not isinstance(experiences, Iterable):
            parts = [
                e for e in experiences.origin_stream if e.current_experience <= experiences.current_experience
            ]
        self._settle_scenario(parts[0])
        mixed: list[int] = []
        for i, part in enumerate(parts):
            parts[i] = describe_data(self.model, part, extended=self.extend_tasks or mixed)
            mixed += task_labels_in(part)
        return super().train(merged(parts), [parts] if eval_streams is None else eval_streams, **kwargs)
