"""The geometry of tasks in TensorBoard, from an Avalanche strategy."""

import time
from collections.abc import Sized
from pathlib import Path
from typing import Any

from avalanche.core import SupervisedPlugin
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche.analysis.examples import training_data
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.report.board import Board


class GeometryPlugin(SupervisedPlugin, supports_distributed=True):
    """Sends figures of the learned tasks to TensorBoard, and their contexts to its embedding projector.

    It changes nothing that is trained. What does not apply to the model is named under TEXT.

    Args:
        writer: A ``SummaryWriter`` (a ``TensorboardLogger`` has one as ``.writer``), which is left open,
            or a folder for event files.
        every: Draw after every so many experiences, and after the last. By default four times a stream.

    Attributes:
        seconds: The time spent drawing so far, for those who time the training around it.
    """

    observer = True

    def __init__(self, writer: SummaryWriter | str | Path, *, every: int | None = None) -> None:
        super().__init__()
        if not isinstance(writer, str | Path) and not hasattr(writer, "add_image"):
            raise CRWNError(f"writer must be a SummaryWriter or a folder, not a {type(writer).__name__}")
        self.writer = writer
        self.seconds = 0.0
        self._board = Board(every)
        self._experiences: dict[int, Any] = {}

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        experience = strategy.experience
        # Avalanche hides an experience's place in its stream from all but loggers.
        experience = experience.logging() if hasattr(experience, "logging") else experience
        position = getattr(experience, "current_experience", None)
        position = len(self._experiences) if position is None else position
        stream = getattr(getattr(experience, "benchmark", None), "data", None)
        ours = isinstance(stream, TaskStream)
        self._experiences[position] = None if ours else strategy.experience
        step, total = position + 1, _end_of(getattr(experience, "origin_stream", None))
        if not self._board.due(step, total):
            return
        start = time.perf_counter()
        data: Any = [kept for kept in self._experiences.values() if kept is not None]
        if isinstance(stream, TaskStream):  # it also has the tasks from before a resumed run
            data = training_data(stream.first(max(self._experiences) + 1))
        arguments = (strategy.model, data, step, total is None or step == total)
        if isinstance(self.writer, str | Path):  # opened only now, so that other ranks write no event file
            with SummaryWriter(str(self.writer)) as writer:
                self._board.draw(writer, *arguments)
        else:
            self._board.draw(self.writer, *arguments)
        self.seconds += time.perf_counter() - start


def _end_of(stream: Any) -> int | None:
    """The step of the last experience. A slice of a stream keeps the numbers that the whole stream gave."""
    if kept := getattr(stream, "slice_ids", None):
        return kept[-1] + 1
    return len(stream) if isinstance(stream, Sized) else None
