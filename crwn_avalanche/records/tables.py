"""A comparison's list of runs, and its table."""

import dataclasses
import re
import statistics
from pathlib import Path
from typing import Any

from crwn_avalanche.errors import CRWNError
from crwn_avalanche.records.outputs import write_outputs
from crwn_avalanche.records.results import read_results
from crwn_avalanche.storage.files import read_json, unless_damaged, write_json
from crwn_avalanche.text import (
    MISSING,
    amount,
    counted,
    csv_bytes,
    latex_safe,
    markdown_safe,
    percent,
)

FORMAT_VERSION = 1
TABLES = ("table.csv", "table.md", "table.tex")
_COSTS = ("parameters_per_task", "bytes_per_task", "shared_bytes")


@dataclasses.dataclass
class Row:
    """The runs of one config: the results of those that are complete, and why the others are not."""

    name: str
    runs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    folders: list[Path] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def _values(self, key: str) -> list[Any]:
        values = [run.get(key) for run in self.runs]
        return [] if None in values else values

    def mean(self, key: str) -> float | None:
        return statistics.fmean(values) if (values := self._values(key)) else None

    def deviation(self, key: str) -> float | None:
        """The sample standard deviation over seeds."""
        return statistics.stdev(values) if len(values := self._values(key)) > 1 else None

    @property
    def data(self) -> str:
        described = (run["data"] for run in self.runs)
        texts = (
            f"{d['name']}, {counted(d['tasks'], 'task')}" + ", validation" * (d["split"] != "test")
            for d in described
        )
        return " / ".join(dict.fromkeys(texts))


def read_comparison(folder: Path) -> list[dict[str, Any]]:
    with unless_damaged(path := folder / "comparison.json"):
        entries = list(read_json(path, FORMAT_VERSION)["runs"])
        for entry in entries:
            is_below = re.fullmatch(rf"[\w-][\w.-]*/seed-{entry['seed']:d}", entry["folder"])
            if not (is_below and isinstance(entry["name"], str) and isinstance(entry["error"], str | None)):
                raise ValueError(f"{entry} is no run in a folder NAME/seed-N")
    return entries


def write_comparison(folder: Path, entries: list[dict[str, Any]]) -> None:
    write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, "runs": entries})


def summarize(folder: Path) -> list[Row]:
    rows: dict[str, Row] = {}
    for entry in read_comparison(folder):
        row, error = rows.setdefault(entry["name"], Row(entry["name"])), entry["error"]
        try:
            results = read_results(folder / entry["folder"])  # if complete, a later failure does not undo it
        except CRWNError as damage:
            results = {}
            error = str(damage) if (folder / entry["folder"] / "results.json").exists() else error
        if results.get("complete"):
            row.runs.append(results)
            row.folders.append(folder / entry["folder"])
        else:
            row.errors.append(f"seed {entry['seed']}: {error or 'not finished'}")
    return list(rows.values())


def data_labels(rows: list[Row]) -> list[str]:
    """What each row ran on. Rows get one label only if, seed by seed, they had the same examples."""
    groups: list[tuple[str, dict[int, Any]]] = []
    labels = []
    for row in rows:
        mine = {run["seed"]: (run["data"]["fingerprint"], run["task_names"]) for run in row.runs}
        alike = [seen for name, seen in groups if name == row.data]
        matches = [i for i, seen in enumerate(alike) if all(seen.get(s, mine[s]) == mine[s] for s in mine)]
        if matches:
            alike[matches[0]].update(mine)
        else:
            groups.append((row.data, mine))
        variant = matches[0] if matches else len(alike)
        labels.append(f"{row.data} (other examples {variant})" if variant else row.data)
    return labels


def _mixed(rows: list[Row]) -> bool:
    return len(set(data_labels(rows)) - {""}) > 1 or any(" / " in row.data for row in rows)


def data_note(rows: list[Row]) -> str:
    if _mixed(rows):
        return "These runs used different data, so only rows with the same data can be compared."
    return next((f"Data: {row.data}." for row in rows if row.data), "")


def table_notes(rows: list[Row]) -> list[str]:
    return [
        *filter(None, [data_note(rows)]),
        *(f"{r.name} failed, {error}" for r in rows for error in r.errors),
    ]


def table_cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    header = ["run", "data", "final %", "seeds", "published %", "learning %", "forgetting"]
    header += ["parameters a task", "bytes a task", "shared bytes", "training s"]
    body = []
    for row, data in zip(rows, data_labels(rows), strict=True):
        published = (value and value / 100 for value in map(row.mean, ("published", "published_deviation")))
        body.append(
            [
                row.name,
                data or MISSING,
                percent(row.mean("mean_accuracy"), row.deviation("mean_accuracy")) if row.runs else "failed",
                f"{len(row.runs)}" + (f" ({len(row.errors)} failed)" if row.errors else ""),
                percent(*published),
                percent(row.mean("learning_accuracy")),
                percent(row.mean("forgetting")),
                *(amount(row.mean(key)) for key in (*_COSTS, "train_seconds")),
            ]
        )
    if not _mixed(rows):
        for cells in (header, *body):
            del cells[1]
    return header, body


def write_tables(folder: Path, rows: list[Row]) -> None:
    (header, body), notes = table_cells(rows), table_notes(rows)
    texts = 1 + _mixed(rows)
    numbers = len(header) - texts

    lines = [f"| {' | '.join(map(markdown_safe, cells))} |" for cells in (header, *body)]
    lines.insert(1, "|" + " --- |" * texts + " ---: |" * numbers)
    markdown = "\n\n".join(["\n".join(lines), *map(markdown_safe, notes)]) + "\n"

    first, *rest = (" & ".join(map(latex_safe, cells)) + r" \\" for cells in (header, *body))
    rest_notes = [rf"\multicolumn{{{len(header)}}}{{l}}{{{latex_safe(note)}}} \\" for note in notes]
    start = rf"\begin{{tabular}}{{{'l' * texts}{'r' * numbers}}}"
    latex = [start, r"\hline", first, r"\hline", *rest, r"\hline", *rest_notes, r"\end{tabular}"]

    keys = ["learning_accuracy", "forgetting", *_COSTS, "train_seconds"]
    cells: list[list[Any]] = [
        ["run", "data", "seeds", "mean_accuracy", "deviation", "published", *keys, "failed"]
    ]
    for row, data in zip(rows, data_labels(rows), strict=True):
        published = (figure := row.mean("published")) and round(figure / 100, 6)
        accuracy = [row.mean("mean_accuracy"), row.deviation("mean_accuracy"), published]
        cells.append([row.name, data, len(row.runs), *accuracy, *map(row.mean, keys), "; ".join(row.errors)])
    contents = csv_bytes(cells), markdown.encode(), "\n".join([*latex, ""]).encode()
    write_outputs(folder, dict(zip(TABLES, contents, strict=True)))
