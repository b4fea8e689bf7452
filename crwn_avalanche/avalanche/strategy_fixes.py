"""Fixes that Avalanche's strategies need on our loop, and the list of those that cannot work there."""

import importlib.util
import types
from typing import Any

from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.training import supervised
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.avalanche.saved_datasets import dataset_bytes


class _Cumulative(supervised.Cumulative):
    """Reads its data from the benchmark again after resuming, so that a checkpoint need not hold it."""

    dataset: Any
    not_saved = ("dataset",)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        learned, experience = self.clock.train_exp_counter, self.experience
        if learned and self.dataset is None:
            whole = experience.origin_stream.benchmark.streams[experience.origin_stream.name]
            if experience.current_experience != learned:
                raise CRWNError("a resumed Cumulative needs the benchmark that it began with, in its order")
            self.dataset = concat_datasets([earlier.dataset for earlier in whole[:learned]])
        super().train_dataset_adaptation(**kwargs)
        self.unsaved_bytes = dataset_bytes(self.dataset, self.model.catalog.preprocessing)

    def train_experience(self, experience: Any, **kwargs: Any) -> None:
        """Drop the examples of a refused experience, which it has taken in before training."""
        before = self.dataset
        try:
            super().train_experience(experience, **kwargs)
        except BaseException:
            self.dataset = before
            raise

    def _budget_tasks(self) -> int:
        """Give it the steps that the other methods have had for the same examples, since it bounds them."""
        return self.clock.train_exp_counter + 1


class _DER(supervised.DER):
    """Records the logits to replay with task labels. Avalanche's would compare unlabelled with labelled ones."""

    batch_size_mem: int
    not_saved = ("batch_logits", "_asked_batch")

    def _before_training_exp(self, **kwargs: Any) -> None:
        """Shrink the replay batch to the buffer. Avalanche's would replay nothing, and so equal Naive."""
        self._asked_batch = self.batch_size_mem
        self.batch_size_mem = min(self.batch_size_mem, len(self.storage_policy.buffer) or self.batch_size_mem)
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        self.replay_loader, self.batch_size_mem = None, self._asked_batch
        model = _OnTask(self.model, self.training_labels[0]) if self.model.takes_task_labels else self.model
        view = {name: getattr(self, name) for name in ("experience", "train_mb_size", "device")}
        self.storage_policy.update(types.SimpleNamespace(model=model, **view), **kwargs)
        super(supervised.DER, self)._after_training_exp(**kwargs)


class _OnTask(nn.Module):
    def __init__(self, model: nn.Module, label: int) -> None:
        super().__init__()
        self.model, self.label = model, label

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, self.label)


_FIXED = {supervised.Cumulative: _Cumulative, supervised.DER: _DER}
_OWN_NETWORK = (
    *("AR1", "PNNStrategy", "PackNet", "StreamingLDA", "ER_AML", "LearningToPrompt", "SCR", "ICaRL"),
    *("ExpertGateStrategy", "FeatureReplay", "AETraining", "VAETraining"),
)
_REFUSED = {
    "JointTraining": "it has a loop of its own, without tasks. Use the config mtl-joint",
    **dict.fromkeys(_OWN_NETWORK, "in Avalanche 0.6 it needs a network of a class of its own"),
    **({} if importlib.util.find_spec("quadprog") else {"GEM": "it needs a solver: pip install quadprog"}),
}


def fixed_bases(cls: type) -> tuple[type, ...]:
    """Return the bases that stand for one of Avalanche's strategies, or for a user's subclass of one."""
    for base in cls.__mro__:
        if base.__module__.startswith("avalanche.") and base.__name__ in _REFUSED:
            raise CRWNError(f"{base.__name__} cannot run here: {_REFUSED[base.__name__]}")
        if base in _FIXED:
            return (_FIXED[base],) if base is cls else (cls, _FIXED[base])
    return (cls,)
