"""Reading and writing ``results.json`` and ``accuracy.csv``."""

import codecs
import contextlib
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import csv_bytes, matrix_rows
from crwn_avalanche.experiments.config.yaml_file import read_yaml
from crwn_avalanche.storage.files import read_json, unless_damaged, write_atomically, write_json
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_results

_NUMBER_KEYS = "published|forgetting|(?<!seen)_(accuracy|transfer|task|bytes|seconds)$"


def read_results(folder: Path) -> dict[str, Any]:
    results = read_json(folder / "results.json", FORMAT_VERSION)
    with unless_damaged(folder / "results.json"):
        missing = {"name", "complete", "strategy", "model", "seed", "mean_accuracy"} - results.keys()
        missing |= {"name", "fingerprint", "tasks", "split"} - set(results["data"])
        if missing or any(len(row) != len(results["task_names"]) for row in results["accuracy_matrix"]):
            raise ValueError(f"it lacks {', '.join(sorted(missing)) or 'part of the accuracy matrix'}")
        results = upgrade_results(results, lambda: _model_section(folder))
        figures = [value for key, value in results.items() if re.search(_NUMBER_KEYS, key)]
        rows = figures, results["seen_accuracy"], *results["accuracy_matrix"]
        math.fsum(value or 0 for row in rows for value in row)  # fails unless all are numbers
    return results


def _model_section(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(CRWNError, OSError, KeyError, TypeError, ValueError):  # it is gone, or edited
        return dict(read_yaml(folder / "config.yaml")["model"])
    return None


def learned_from(results: dict[str, Any]) -> tuple[list[str], str]:
    """Return the names of the tasks that a run has learned, and their fingerprint."""
    return results["task_names"][: len(results["accuracy_matrix"])], results["data"]["fingerprint"]


def write_results(folder: Path, results: dict[str, Any]) -> None:
    rows = matrix_rows("after task", results["task_names"], results["accuracy_matrix"])
    write_atomically(folder / "accuracy.csv", csv_bytes(rows))
    write_json(folder / "results.json", {**results, "format_version": FORMAT_VERSION})


def append_row(folder: Path, name: str, accuracies: Iterable[float | None]) -> None:
    """Add a task to ``accuracy.csv``. If a spreadsheet has locked the file, ``write_results`` will say so."""
    with contextlib.suppress(PermissionError), (folder / "accuracy.csv").open("ab") as file:
        file.write(csv_bytes([[name, *accuracies]]).removeprefix(codecs.BOM_UTF8))
