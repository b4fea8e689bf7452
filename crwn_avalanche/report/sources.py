"""What a report reads of a run. A model or data that is gone is a reason on the page, not an error."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.errors import CRWNError, NotApplicable
from crwn_avalanche.experiment.config import read_run_config
from crwn_avalanche.experiment.results import read_results
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.storage.model import load

_NEEDED = ("name", "complete", "strategy", "model", "seed", "accuracy_matrix", "task_names", "data")


class Run:
    """The model and the data are read when they are first needed, and raise ``NotApplicable`` if gone."""

    def __init__(
        self, folder: Path, model: ContinualModel | None = None, data: TaskStream | None = None
    ) -> None:
        self.folder = folder
        self.results = read_results(folder)
        try:
            needed = {key: self.results[key] for key in _NEEDED}
            self.accuracy = np.array(needed["accuracy_matrix"], dtype=float)
            self.accuracy = self.accuracy.reshape(len(self.accuracy), len(needed["task_names"]))
        except (KeyError, ValueError, TypeError) as error:
            raise CRWNError(
                f"{folder / 'results.json'} is damaged ({type(error).__name__}: {error})"
            ) from None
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
        config = read_run_config(self.folder)
        if "." in str(name := config.data.get("name")):  # the folder may be a stranger's
            raise CRWNError(f"it comes from {name}, and a report runs no code that a config names")
        from crwn_avalanche.experiment.build import (
            build_benchmark,
        )  # brings in Avalanche, which takes seconds

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the run itself has said which files it left out
            data = build_benchmark(config, download=False).data
        learned = self.results["task_names"][: len(self.accuracy)]
        if not data.begins_with(learned, self.results["data"]["fingerprint"]):
            raise CRWNError("it has changed since the run")
        return data.first(len(self.results["task_names"]))
