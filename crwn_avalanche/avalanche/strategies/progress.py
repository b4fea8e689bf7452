"""Where a strategy stands in its stream: the tasks in training, earlier visits, and unfinished online streams."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.loading import labels_to_learn, task_labels_in
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.avalanche.streams import Piece, cut_from
from crwn_avalanche.data.batches import order_seed
from crwn_avalanche.models.base import ContinualModel


@dataclasses.dataclass
class Progress:
    """The state that passes from one experience to the next. A checkpoint holds its first two fields.

    Attributes:
        visits: By the labels of the tasks, how often they have been trained.
        unfinished: By ``Piece.key``, the experiences of which pieces are still to come.
        labels: The tasks in training.
        assigned: The label that we gave the experience in training, if its benchmark gives it none.
        seed: Decides the order of that experience's examples, and what plugins draw.
        online: What it shares with the other pieces, if it is a piece of an online stream.
        continues: Whether it goes on with the optimiser as the piece before has left it.
        renumbered: The experience that it was cut from, if the model numbers its classes otherwise.
        ahead: Whether earlier tasks are still being learned by other processes.
    """

    visits: dict[str, int] = dataclasses.field(default_factory=dict)
    unfinished: dict[str, OnlineTask] = dataclasses.field(default_factory=dict)
    labels: list[int] = dataclasses.field(default_factory=list)
    assigned: int | None = None
    seed: int = 0
    online: OnlineTask | None = None
    continues: bool = False
    renumbered: Any = None
    ahead: bool = False

    def backup(self, piece: Piece | None = None) -> "Progress":
        """Return the state to go back to if the next experience, or this piece, fails."""
        unfinished = dict(self.unfinished)
        if piece is not None and piece.key in unfinished:
            unfinished[piece.key] = unfinished[piece.key].copy()
        return Progress(copy.copy(self.visits), unfinished)

    def enter(
        self, model: ContinualModel, experience: Any, piece: Piece | None, seed: int, extend_tasks: bool
    ) -> Any:
        """Go on to an experience or a piece. Returns it with its classes numbered as the model's outputs."""
        if piece is None:
            # The parts of an experience for joint training have been checked one by one.
            experience = self._describe(model, experience, extend_tasks or hasattr(experience, "positions"))
            self.online, self.continues, self.seed = None, False, self._count_visit(seed)
            return experience
        online, labels = None if piece.first else self.unfinished.get(piece.key), self.labels
        follows = online is not None and online is self.online
        if not follows or piece.whole is None:
            whole = experience if piece.whole is None else piece.whole
            described = self._describe(model, whole, extend_tasks or (online.labels if online else ()))
            self.renumbered = None if described is whole else described
        self.continues = follows and labels == self.labels
        self.online = self.unfinished[piece.key] = online or OnlineTask(self._count_visit(seed))
        self.seed = self.online.enter(piece, self.labels)
        return experience if self.renumbered is None else cut_from(self.renumbered, experience)

    def leave_piece(self, steps: int) -> None:
        """Note the steps that the pieces have taken so far, and close their experience after its last."""
        assert self.online is not None
        self.online.steps = steps
        if self.online.ends:
            del self.unfinished[self.online.piece.key]

    def _describe(self, model: ContinualModel, experience: Any, extended: bool | Collection[int]) -> Any:
        self.labels = labels_to_learn(model, experience)
        self.assigned = None if self.labels == task_labels_in(experience) else self.labels[0]
        return describe_data(model, experience, label=self.labels[0], extended=extended)

    def _count_visit(self, seed: int) -> int:
        """Count a visit to the tasks in training, and return its seed."""
        visit = self.visits.get(str(self.labels), 0)
        self.visits[str(self.labels)] = visit + 1
        return order_seed(seed, self.labels, visit)
