"""How much a learner keeps between tasks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor

from crwn_avalanche.avalanche.saved_datasets import dataset_bytes
from crwn_avalanche.avalanche.strategies.state import codec_for, state_of
from crwn_avalanche.models.base import ContinualModel

if TYPE_CHECKING:
    from crwn_avalanche.avalanche.strategies.base import ContinualStrategy


class _Scales:
    """Stands in for a checkpoint, and weighs what would be put into it."""

    def __init__(self) -> None:
        self.bytes = 0

    def put(self, role: str, tensors: Mapping[str, Tensor]) -> str:
        self.bytes += sum(tensor.nbytes for key, tensor in tensors.items() if not key.startswith("backbone."))
        return role


def memory_bytes(strategy: "ContinualStrategy") -> int:
    scales, preprocessing = _Scales(), strategy.model.catalog.preprocessing

    def weigh_dataset(dataset: Any) -> None:
        scales.bytes += dataset_bytes(dataset, preprocessing)

    codec = codec_for(strategy, scales)
    codec.converters = {
        "dataset": (AvalancheDataset, weigh_dataset, list),
        "model": (ContinualModel, lambda model: scales.put("", model.state_dict()), list),
    }
    scales.put("", strategy.model.state_dict())
    for name, value in state_of(strategy).items():
        if value is not strategy.evaluator:
            codec.encode(value, name)
    return scales.bytes + strategy.unsaved_bytes + strategy.model.image_digests.nbytes
