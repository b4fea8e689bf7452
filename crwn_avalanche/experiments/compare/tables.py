"""Formatting a comparison's table for the terminal, HTML, Markdown, LaTeX and CSV."""

import statistics
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.text import (
    MISSING,
    amount,
    csv_bytes,
    latex_safe,
    markdown_safe,
    markdown_table,
    percent,
)
from crwn_avalanche.experiments.compare import conditions
from crwn_avalanche.experiments.compare.comparison import Row, data_labels
from crwn_avalanche.experiments.run.outputs import write_outputs
from crwn_avalanche.experiments.tune.search import settings

TABLES = ("table.csv", "table.md", "table.tex", "seeds.csv")
_COSTS = {
    "parameters_per_task": "parameters a task",
    "bytes_per_task": "bytes a task",
    "shared_bytes": "shared bytes",
}
# The keys of results.json that the CSV files give.
_MEASURES = (
    *("final_accuracy", "average_incremental_accuracy", "mean_accuracy", "learning_accuracy"),
    *("max_forgetting", "forgetting", "backward_transfer", "forward_transfer"),
    *("memory_bytes", *_COSTS, "train_seconds", "encode_seconds"),
)


def from_best(rows: list[Row]) -> list[tuple[float | None, float | None]]:
    """Return each row's final accuracy less that of the best row on the same data, seed by seed.

    Returns the mean and the sample deviation of these differences, where the two share two seeds or more.
    """
    labels = data_labels(rows)
    pairs: list[tuple[float | None, float | None]] = []
    for row, label in zip(rows, labels, strict=True):
        peers = [other for other, theirs in zip(rows, labels, strict=True) if theirs == label]
        best = max(peers, key=lambda peer: peer.mean("final_accuracy") or 0).by_seed("final_accuracy")
        gaps = [value - best[seed] for seed, value in row.by_seed("final_accuracy").items() if seed in best]
        paired = len(gaps) > 1 and len(peers) > 1
        pairs.append((statistics.fmean(gaps), statistics.stdev(gaps)) if paired else (None, None))
    return pairs


def table_notes(rows: list[Row]) -> list[str]:
    return [note for note in (conditions.caption(rows), *conditions.cautions(rows)) if note]


def legend(rows: list[Row]) -> list[str]:
    """Return the definitions without which a reader would misread the table."""
    sentences = []
    if any(len(row.runs) > 1 for row in rows):
        sentences.append("± is the sample deviation over seeds.")
    if _tasks_differ_in_size(rows):
        sentences.append(
            "Final and average incremental accuracy are over all test examples; the mean of tasks is not "
            "weighted by their sizes."
        )
    if any(row.mean("backward_transfer") is not None for row in rows):
        sentences.append("Max forgetting is a task's best earlier accuracy less its last.")
    if any(row.mean("backward_transfer") is not None and row.mean("max_forgetting") is None for row in rows):
        sentences.append(
            "It is missing where earlier tasks were not tested after each task (evaluate: current)."
        )
    if any(gap is not None for gap, _ in from_best(rows)):
        sentences.append("The difference from the best is in points, and paired by seed.")
    if any(
        run.get("forward_transfer") is not None
        and run.get("scenario") == "class"
        and run["scenario_enforced"]
        for row in rows
        for run in row.runs
    ):
        sentences.append(
            "In the class scenario a class cannot be the answer before it is learned, so forward transfer shows "
            "only the untrained model's luck."
        )
    return [" ".join(sentences)] if sentences else []


def _tasks_differ_in_size(rows: list[Row]) -> bool:
    """Return whether the mean over tasks says something that the final accuracy does not."""
    return any(percent(row.mean("final_accuracy")) != percent(row.mean("mean_accuracy")) for row in rows)


def table_cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the body, without the columns that would be empty throughout."""

    def spread(key: str) -> list[str]:
        return [percent(row.mean(key), row.deviation(key)) for row in rows]

    def points(key: str) -> list[str]:
        return [percent(row.mean(key)) for row in rows]

    # Where no method stores anything for a task, memory says it all, and without the backbone's bytes.
    by_task = any(row.mean("bytes_per_task") or not row.mean("memory_bytes") for row in rows if row.runs)
    columns = {
        "run": [row.method for row in rows],
        "data": [label or MISSING for label in data_labels(rows)] if conditions.has_mixed_data(rows) else [],
        **{_title(key): [row.swept.get(key, MISSING) for row in rows] for key in _swept_keys(rows)},
        "final %": [
            cell if r.runs else "failed" for r, cell in zip(rows, spread("final_accuracy"), strict=True)
        ],
        "seeds": [f"{len(r.runs)}" + (f" ({len(r.errors)} failed)" if r.errors else "") for r in rows],
        "from best": [percent(*pair) for pair in from_best(rows)],
        "published %": [percent(_published(row), _published(row, "_deviation")) for row in rows],
        "average incremental %": spread("average_incremental_accuracy"),
        "mean of tasks %": spread("mean_accuracy") if _tasks_differ_in_size(rows) else [],
        "learning %": points("learning_accuracy"),
        "max forgetting": points("max_forgetting"),
        "backward transfer": points("backward_transfer"),
        "forward transfer": points("forward_transfer"),
        "memory bytes": [amount(row.mean("memory_bytes")) for row in rows],
        **{title: [amount(row.mean(key)) for row in rows] for key, title in _COSTS.items() if by_task},
        "training s": [MISSING if (s := row.mean("train_seconds")) is None else f"{s:,.1f}" for row in rows],
        "tuned to": [_tuned_to(row) or MISSING for row in rows],
    }
    shown = {title: cells for title, cells in columns.items() if title == "run" or set(cells) - {MISSING}}
    return list(shown), [list(cells) for cells in zip(*shown.values(), strict=True)]


def write_tables(folder: Path, rows: list[Row]) -> None:
    (header, body), notes = table_cells(rows), [*table_notes(rows), *legend(rows)]
    texts = 1 + ("data" in header)
    numbers = len(header) - texts

    markdown = "\n\n".join([markdown_table(header, body, texts), *map(markdown_safe, notes)]) + "\n"

    first, *rest = (" & ".join(map(latex_safe, cells)) + r" \\" for cells in (header, *body))
    below = [rf"\multicolumn{{{len(header)}}}{{p{{\linewidth}}}}{{{latex_safe(note)}}} \\" for note in notes]
    start = rf"\begin{{tabular}}{{{'l' * texts}{'r' * numbers}}}"
    latex = "\n".join([start, r"\hline", first, r"\hline", *rest, r"\hline", *below, r"\end{tabular}", ""])

    contents = csv_bytes(_means(rows)), markdown.encode(), latex.encode(), csv_bytes(_seeds(rows))
    write_outputs(folder, dict(zip(TABLES, contents, strict=True)))


def _swept_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.swept))


def _title(key: str) -> str:
    """Return the title of a swept key's column, which must differ from those of the other columns."""
    return f"{key} (swept)" if key in ("data", "published", *conditions.ASPECTS) else key


def _tuned_to(row: Row) -> str:
    return "" if row.tuning is None else settings(row.tuning["values"]) or "nothing to tune"


def _choices(rows: list[Row]) -> dict[str, list[Any]]:
    """Return the columns that a sweep or a search adds to the CSV files."""
    columns: dict[str, list[Any]] = {
        _title(key): [row.swept.get(key) for row in rows] for key in _swept_keys(rows)
    }
    if any(row.tuning for row in rows):
        columns["trials"] = [row.tuning and row.tuning["trials"] for row in rows]
        columns["tuned_to"] = [_tuned_to(row) for row in rows]
    return columns


def _published(row: Row, suffix: str = "") -> float | None:
    return (figure := row.mean(f"published{suffix}")) and round(figure / 100, 6)


def _means(rows: list[Row]) -> list[list[Any]]:
    gaps = from_best(rows)
    columns: dict[str, list[Any]] = {
        "run": [row.name for row in rows],
        "data": data_labels(rows),
        "seeds": [len(row.runs) for row in rows],
        **{key: [row.mean(key) for row in rows] for key in _MEASURES},
        "final_deviation": [row.deviation("final_accuracy") for row in rows],
        "deviation": [row.deviation("mean_accuracy") for row in rows],
        "from_best": [gap for gap, _ in gaps],
        "from_best_deviation": [deviation for _, deviation in gaps],
        "published": [_published(row) for row in rows],
        "failed": ["; ".join(row.errors) for row in rows],
        **{aspect: [conditions.described(row.runs, aspect) for row in rows] for aspect in conditions.ASPECTS},
        **_choices(rows),
    }
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _seeds(rows: list[Row]) -> list[list[Any]]:
    keys, choices = ("seed", *_MEASURES), _choices(rows)
    lines: list[list[Any]] = [["run", "data", *keys, *conditions.ASPECTS, *choices]]
    for row, data, *chosen in zip(rows, data_labels(rows), *choices.values(), strict=True):
        for run in row.runs:
            aspects = (describe(run) for describe in conditions.ASPECTS.values())
            lines.append([row.name, data, *map(run.get, keys), *aspects, *chosen])
    return lines
