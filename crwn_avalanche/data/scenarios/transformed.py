"""One base dataset under several transforms, a task each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crwn_avalanche.data.images import pixels_of
from crwn_avalanche.data.preprocessing import as_floats, conform
from crwn_avalanche.data.scenarios import Base, Cut
from crwn_avalanche.data.sources import Part, Source
from crwn_avalanche.errors import CRWNError, check_choice
from crwn_avalanche.seeding import derive_seed, seeded

Steps = list[Callable[[Any], Any]]


class Transformed(Source):
    """Another source, with a transform whose random draw is fixed for each example."""

    def __init__(self, base: Part, name: str, steps: Steps, seed: int, shape: tuple[int, ...]) -> None:
        self.base, self.steps, self.seed = base.source, steps, seed
        self.where = f"the transform {name!r}"
        self.labels, self.pixels, self.shape = self.base.labels, self.base.pixels, shape
        self.digest = f"{self.base.digest} {base._replace(source=self).probe(shape)}"

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        batch = as_floats(self.base.read(rows, shape))
        for position, row in enumerate(rows.tolist() if self.steps else []):
            where = f"example {row} of {self.base.where} after {self.where}"
            with seeded(derive_seed(self.seed, row)):
                batch[position] = conform(self._apply(batch[position].clone(), where)[None], shape, where)[0]
        return batch

    def _apply(self, example: Any, where: str) -> Tensor:
        try:
            for step in self.steps:
                example = step(example)
        except Exception as error:
            raise CRWNError(
                f"{self.where} failed: {error}. It gets one example, a float tensor of shape {self.shape}."
            ) from error
        if isinstance(example, Image.Image):
            return pixels_of(example, where)
        if not isinstance(example, Tensor | np.ndarray):
            raise CRWNError(f"{self.where} must return a tensor, not a {type(example).__name__}")
        values = torch.as_tensor(example.copy() if isinstance(example, np.ndarray) else example).detach()
        if not values.isfinite().all():
            raise CRWNError(f"{where} holds NaN or infinity")
        return as_floats(values).float()


def transformed(base: Base, transforms: Mapping[str, Steps]) -> Cut:
    for name, steps in transforms.items():
        yield (
            name,
            {
                split: part._replace(
                    source=Transformed(part, name, steps, derive_seed(base.seed, name, split), base.shape)
                )
                for split, part in base.parts.items()
            },
        )


def named_transforms(transforms: Mapping[Any, Any] | Sequence[Any]) -> dict[str, Steps]:
    """Each task's name and steps. In a list, a task is named after its transform."""
    if isinstance(transforms, str) or not isinstance(transforms, Mapping | Sequence) or not transforms:
        raise CRWNError(
            f"transforms must be a list of transforms, or map task names to them, not {transforms!r}"
        )
    if isinstance(transforms, Mapping):
        return {str(name): _steps(transform) for name, transform in transforms.items()}
    tasks = [_steps(transform) for transform in transforms]
    names = ["+".join(map(_name_of, steps)) or "original" for steps in tasks]
    return {
        f"{name}-{position}" if names.count(name) > 1 else name: steps
        for position, (name, steps) in enumerate(zip(names, tasks, strict=True))
    }


def _name_of(step: Callable[[Any], Any]) -> str:
    return getattr(step, "__name__", type(step).__name__).strip("<>")


def _steps(transform: Any) -> Steps:
    """From None, a callable, a torchvision transform as a config spells it, or a list of these."""
    if transform is None:
        return []
    if isinstance(transform, list | tuple):
        return [step for part in transform for step in _steps(part)]
    if callable(transform):
        return [transform]
    arguments = dict(transform) if isinstance(transform, Mapping) else {"name": transform}
    name = arguments.pop("name", None)
    from torchvision.transforms import v2  # seconds to import, and only configs need it

    known = {
        key: kind
        for key, kind in vars(v2).items()
        if isinstance(kind, type) and issubclass(kind, v2.Transform)
    }
    check_choice("the name of a transform", name, known)
    try:
        return [known[name](**arguments)]
    except (TypeError, ValueError) as error:
        raise CRWNError(f"cannot make the transform {name} from {arguments}: {error}") from None
