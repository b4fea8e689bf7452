"""Ways to cut one source into tasks. A splitter is a function from a ``Base`` to named tasks."""

import dataclasses
from collections.abc import Callable, Iterable

from crwn_avalanche.data.sources import BatchTransform, Splits


@dataclasses.dataclass
class Base:
    """A source's splits, whose labels are positions in ``class_names``, and the shape of its inputs.

    A splitter that brings the classes in some order records it in ``class_order``.
    """

    splits: Splits
    class_names: list[str]
    shape: tuple[int, ...]
    seed: int
    class_order: list[int] | None = None

    def with_transform(self, transform: BatchTransform | None) -> Splits:
        return {split: subset._replace(transform=transform) for split, subset in self.splits.items()}


NamedTask = tuple[str, Splits]
Splitter = Callable[[Base], Iterable[NamedTask]]
