"""Logging a run to TensorBoard."""

import itertools
import os
from pathlib import Path
from typing import Any

from torch.utils.tensorboard.summary import hparams

from crwn_avalanche._utils.text import printable
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.run.folder import EVENTS_SUFFIX, own_events
from crwn_avalanche.report.event_writer import EventWriter
from crwn_avalanche.report.figures import accuracy_matrix_figure
from crwn_avalanche.report.style import to_pixels


class EventLog:
    """A logger for Avalanche's ``EvaluationPlugin`` that can go back to a checkpoint.

    Args:
        sizes: What ``sizes`` gave at that checkpoint. Later events are cut off, as they will be logged again.
    """

    def __init__(self, folder: Path, sizes: dict[str, int]) -> None:
        self.folder = folder
        for path in own_events(folder):
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        self.writer = EventWriter(folder / "tensorboard", EVENTS_SUFFIX)

    def log_metrics(self, values: list[Any]) -> None:
        for step, points in itertools.groupby(values, lambda value: value.x_plot):
            self.writer.add_values({point.name: point.value for point in points}, step)

    def sizes(self) -> dict[str, int]:
        """Return the length of each event file, by its name."""
        return {path.name: path.stat().st_size for path in own_events(self.folder)}

    def log_summary(self, config: Config, results: dict[str, Any]) -> None:
        matrix = results["accuracy_matrix"]
        picture = to_pixels(accuracy_matrix_figure(matrix, results["task_names"]))
        self.writer.add_image("accuracy/matrix", picture, len(matrix))
        plain = {
            k: v if isinstance(v, bool | int | float) else printable(v) for k, v in config.flat().items()
        }
        for summary in hparams(plain, {"accuracy/seen": 0, "max_forgetting": 0}):
            self.writer.add_summary(summary)
