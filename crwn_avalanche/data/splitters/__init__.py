"""Ways to cut one source into tasks. A scenario is a function from a ``Base`` to named tasks."""

import dataclasses
from collections.abc import Callable, Iterable

from crwn_avalanche.data.sources import Parts, View


@dataclasses.dataclass
class Base:
    """A source's splits, whose labels are positions in ``class_names``, and the shape of its inputs.

    A scenario that brings the classes in some order records it in ``class_order``.
    """

    parts: Parts
    class_names: list[str]
    shape: tuple[int, ...]
    seed: int
    class_order: list[int] | None = None

    def viewed(self, view: View | None) -> Parts:
        return {split: part._replace(view=view) for split, part in self.parts.items()}


Cut = Iterable[tuple[str, Parts]]
Scenario = Callable[[Base], Cut]
