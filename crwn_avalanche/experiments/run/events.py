"""A run's TensorBoard events."""

import os
import time
from pathlib import Path
from typing import Any

from torch.utils.tensorboard.summary import hparams

from crwn_avalanche._utils.text import printable
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.run.folder import EVENTS_SUFFIX, own_events
from crwn_avalanche.report.event_writer import open_writer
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
        # TensorBoard reads the files in the order of their names, which begin with the second.
        if any(name.split(".")[3] == str(int(time.time())) for name in sizes):
            time.sleep(1)
        self.writer = open_writer(folder / "tensorboard", EVENTS_SUFFIX)

    def log_metrics(self, values: list[Any]) -> None:
        for value in values:
            self.writer.add_scalar(value.name, value.value, value.x_plot)

    def sizes(self) -> dict[str, int]:
        self.writer.flush()
        return {path.name: path.stat().st_size for path in own_events(self.folder)}

    def log_summary(self, config: Config, results: dict[str, Any]) -> None:
        matrix = results["accuracy_matrix"]
        picture = to_pixels(accuracy_matrix_figure(matrix, results["task_names"]))
        self.writer.add_image("accuracy/matrix", picture, len(matrix))
        plain = {
            k: v if isinstance(v, bool | int | float) else printable(v) for k, v in config.flat().items()
        }
        # `add_hparams` would open a second run, and log these curves' last points again.
        for summary in hparams(plain, {"accuracy/seen": 0, "max_forgetting": 0}):
            self.writer._get_file_writer().add_summary(summary)
