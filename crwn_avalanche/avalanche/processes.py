"""Avalanche among several processes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from avalanche.distributed import DistributedHelper
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EvaluationPlugin

_ALONE = {"is_distributed": False, "rank": 0, "world_size": 1}


@contextlib.contextmanager
def avalanche_unaware() -> Iterator[None]:
    """Hide the process group from Avalanche, which would shard and pad every loader and stop reshuffling."""
    helper = type(DistributedHelper)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        DistributedHelper.__class__ = type("Alone", (helper,), _ALONE)
    try:
        yield
    finally:
        DistributedHelper.__class__ = helper


def drop_loggers(evaluator: EvaluationPlugin) -> None:
    """For ranks other than 0, whose copy of the user's script has opened loggers of its own."""
    for logger in evaluator.loggers:
        if isinstance(logger, TensorboardLogger):
            events = Path(logger.writer._get_file_writer().event_writer._file_name)
            logger.writer.close()
            events.unlink(missing_ok=True)
    evaluator.loggers = []
