"""A Lightning callback that sends the geometry of tasks to TensorBoard."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.report.board import Board


class GeometryCallback(Callback):
    """Sends what ``GeometryPlugin`` sends, at the end of a ``fit``. Give the same one to each ``Trainer``.

    The similarities and the denoised reconstructions need the data, and so a ``StreamDataModule``.

    Args:
        writer: A ``SummaryWriter``, which is left open, or a folder for event files. By default the
            ``Trainer``'s ``TensorBoardLogger``.
        every: Draw everything after every so many experiences, and after the last. By default the contexts
            are drawn four times a stream, and the figures that need data at its end.
    """

    def __init__(self, writer: SummaryWriter | str | Path | None = None, *, every: int | None = None) -> None:
        self._board = Board(writer, every)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._board.writer is None and _logger(trainer) is None:
            raise CRWNError(
                "GeometryCallback needs a TensorBoardLogger in the Trainer, or a writer of its own"
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            experiences = getattr(getattr(trainer, "datamodule", None), "experiences", [None])
            writer = _logger(trainer).experiment if self._board.writer is None else None
            self._board.after(getattr(pl_module, "model", pl_module), experiences[-1], writer)


def _logger(trainer: Trainer) -> Any:
    return next((logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)), None)
