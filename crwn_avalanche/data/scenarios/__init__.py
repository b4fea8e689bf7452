"""Ways to cut one source into tasks. A scenario is a function from a ``Base`` to named tasks."""

import dataclasses
from collections.abc import Callable, Iterable

from crwn_avalanche.data.sources import Parts, View


@dataclasses.dataclass(frozen=True)
class Base:
    """A source's splits, whose labels are positions in ``class_names``, and the shape of its inputs."""

    parts: Parts
    class_names: list[str]
    shape: tuple[int, ...]
    seed: int

    def viewed(self, view: View | None) -> Parts:
        return {split: part._replace(view=view) for split, part in self.parts.items()}


Cut = Iterable[tuple[str, Parts]]
Scenario = Callable[[Base], Cut]
