"""An Avalanche plugin that sends the geometry of tasks to TensorBoard."""

import time
from pathlib import Path
from typing import Any

from avalanche.core import SupervisedPlugin
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.report.board import Board
from crwn_avalanche.report.event_writer import EventWriter


class GeometryPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Sends figures of the learned tasks to TensorBoard, and their contexts to its embedding projector.

    It changes nothing that is trained. What does not apply to the model is named under TEXT.

    Args:
        writer: A ``SummaryWriter`` (a ``TensorboardLogger`` has one as ``.writer``), which is left open,
            or a folder for event files.
        every: Draw everything after every so many experiences, and after the last. By default the contexts
            are drawn four times a stream, and the figures that need data at its end.

    Attributes:
        seconds: The time spent drawing so far, for those who time the training around it.
    """

    observer = True

    def __init__(self, writer: SummaryWriter | EventWriter | str | Path, *, every: int | None = None) -> None:
        super().__init__()
        if writer is None:
            raise CRWNError("writer must be a SummaryWriter or a folder, not None")
        self.seconds = 0.0
        self._board = Board(writer, every)

    def after_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        backbone: Any = getattr(strategy.model, "backbone", None)
        encoding = getattr(backbone, "seconds", None)
        self._board.after(strategy.model, strategy.experience)
        if encoding is not None:  # what the figures had encoded counts as drawing, and not twice
            backbone.seconds = encoding
        self.seconds += time.perf_counter() - start
