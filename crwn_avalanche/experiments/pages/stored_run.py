"""Reading a run's results, model and data for its report."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.experiments.config.config import read_stored_config
from crwn_avalanche.experiments.run.results import learned_from, read_results
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.storage.model import load


class StoredRun:
    """A run's folder. Its model and data are read on first use, and raise ``NotApplicable`` if they are gone."""

    def __init__(
        self, folder: Path, model: ContinualModel | None = None, data: TaskStream | None = None
    ) -> None:
        self.folder = folder
        self.results = read_results(folder)
        self.accuracy = np.array(self.results["accuracy_matrix"], dtype=float)
        self._read: dict[str, Any] = {"model": model, "data": data}

    def model(self) -> ContinualModel:
        return self._once("model", lambda: load(self.folder))

    def data(self) -> TaskStream:
        return self._once("data", self._build_data)

    def _once(self, what: str, read: Any) -> Any:
        if self._read[what] is None:
            try:
                self._read[what] = read()
            except (CRWNError, OSError) as error:
                self._read[what] = f"the run's {what} cannot be read ({str(error).rstrip('.')})"
        if isinstance(self._read[what], str):
            raise NotApplicable(self._read[what])
        return self._read[what]

    def _build_data(self) -> TaskStream:
        config = read_stored_config(self.folder)
        if "." in str(name := config.data.get("name")):  # the folder may be a stranger's
            raise CRWNError(f"it comes from {name}, and a report runs no code that a config names")
        # These bring in Avalanche, which takes seconds.
        from crwn_avalanche.experiments.config.sections import complete_section
        from crwn_avalanche.experiments.run.build import build_benchmark

        config.data = complete_section(config, "data", "RotationMNIST", config)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the run itself has said which files it left out
            data = build_benchmark(config, download=False).data
        if not data.begins_with(*learned_from(self.results)):
            raise CRWNError("it has changed since the run")
        return data.first(len(self.results["task_names"]))
