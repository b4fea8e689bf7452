"""``results.json`` and ``accuracy.csv``."""

import csv
import io
from pathlib import Path
from typing import Any

from crwn_avalanche.storage.files import read_json, write_atomically, write_json
from crwn_avalanche.text import spreadsheet_safe

FORMAT_VERSION = 1


def read_results(folder: Path) -> dict[str, Any]:
    return read_json(Path(folder) / "results.json", FORMAT_VERSION)


def write_results(folder: Path, results: dict[str, Any]) -> None:
    names = [spreadsheet_safe(name) for name in results["task_names"]]
    rows = [[name, *row] for name, row in zip(names, results["accuracy_matrix"], strict=False)]
    write_csv(folder / "accuracy.csv", [["after task", *names], *rows])
    write_json(folder / "results.json", {"format_version": FORMAT_VERSION, **results})


def write_csv(path: Path, rows: list[list[Any]]) -> None:
    """With a byte-order mark, without which spreadsheets misread anything but ASCII."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_atomically(path, text.getvalue().encode("utf-8-sig"))
