"""One base dataset under several transforms, a task each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import derive_seed, seeded
from crwn_avalanche.data.preprocessing import as_floats
from crwn_avalanche.data.sources import Source, Subset
from crwn_avalanche.data.splitters import Base, NamedTask
from crwn_avalanche.data.transforms import Steps, applied, steps_of


class Transformed(Source):
    """Another source, with a transform whose random draw is fixed for each example."""

    def __init__(self, base: Subset, name: str, steps: Steps, seed: int, shape: tuple[int, ...]) -> None:
        self.base, self.steps, self.seed = base.source, steps, seed
        self.where = f"the transform {name!r}"
        self.labels, self.pixels, self.shape = self.base.labels, self.base.pixels, shape
        self.digest = f"{self.base.digest} {base._replace(source=self).probe(shape)}"

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        batch = as_floats(self.base.read(rows, shape))
        for position, row in enumerate(rows.tolist() if self.steps else []):
            where = f"example {row} of {self.base.where} after {self.where}"
            with seeded(derive_seed(self.seed, row)):
                batch[position] = applied(self.steps, batch[position].clone(), self.where, where)
        return batch


def transformed(base: Base, transforms: Mapping[str, Steps]) -> Iterable[NamedTask]:
    for name, steps in transforms.items():
        splits = {}
        for split, subset in base.splits.items():
            source = Transformed(subset, name, steps, derive_seed(base.seed, name, split), base.shape)
            splits[split] = subset._replace(source=source)
        yield name, splits


def named_transforms(transforms: Mapping[Any, Any] | Sequence[Any]) -> dict[str, Steps]:
    """Return each task's name and steps. In a list, a task is named after its transform."""
    if isinstance(transforms, str) or not isinstance(transforms, Mapping | Sequence) or not transforms:
        raise CRWNError(
            f"transforms must be a list of transforms, or map task names to them, not {transforms!r}"
        )
    if isinstance(transforms, Mapping):
        return {str(name): steps_of(transform) for name, transform in transforms.items()}
    tasks = [steps_of(transform) for transform in transforms]
    names = ["+".join(map(_name_of, steps)) or "original" for steps in tasks]
    return {
        f"{name}-{position}" if names.count(name) > 1 else name: steps
        for position, (name, steps) in enumerate(zip(names, tasks, strict=True))
    }


def _name_of(step: Callable[[Any], Any]) -> str:
    return getattr(step, "__name__", type(step).__name__).strip("<>")
