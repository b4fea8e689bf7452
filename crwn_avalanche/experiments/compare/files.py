"""Write a comparison's table as Markdown, LaTeX and CSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.text import csv_bytes
from crwn_avalanche.experiments.compare import conditions, tables
from crwn_avalanche.experiments.compare.comparison import Row, data_labels
from crwn_avalanche.experiments.config.measures import OF_PROTOCOLS, TITLES
from crwn_avalanche.experiments.run.outputs import write_outputs

TABLES = ("table.csv", "table.md", "table.tex", "seeds.csv")


def write_tables(folder: Path, rows: list[Row], keys: Sequence[str] | None = None) -> None:
    """Write the files. ``keys`` choose the columns of Markdown and LaTeX, while the CSV files have them all."""
    table, notes = tables.table_of(rows, keys), [*tables.table_notes(rows), *tables.legend(rows)]
    texts = table.markdown(notes).encode(), table.latex(notes).encode()
    write_outputs(
        folder, dict(zip(TABLES, (csv_bytes(_means(rows)), *texts, csv_bytes(_seeds(rows))), strict=True))
    )


def _choices(rows: list[Row]) -> dict[str, list[Any]]:
    """Return the columns that a sweep or a search adds to the CSV files."""
    columns: dict[str, list[Any]] = {
        tables.swept_title(key): [row.swept.get(key) for row in rows] for key in tables.swept_keys(rows)
    }
    if any(row.tuning for row in rows):
        columns["trials"] = [row.tuning and row.tuning["trials"] for row in rows]
        columns["tuned_to"] = [tables.tuned_to(row) for row in rows]
    return columns


def _means(rows: list[Row]) -> list[list[Any]]:
    gaps = tables.from_best(rows)
    columns: dict[str, list[Any]] = {
        "run": [row.name for row in rows],
        "data": data_labels(rows),
        "seeds": [len(row.runs) for row in rows],
        **{key: [row.mean(key) for row in rows] for key in TITLES},
        "final_deviation": [row.deviation("final_accuracy") for row in rows],
        "deviation": [row.deviation("mean_accuracy") for row in rows],
        **{
            f"{key}_deviation": [row.deviation(key) for row in rows]
            for key in ("average_incremental_accuracy", *OF_PROTOCOLS)
        },
        "from_best": [gap for gap, _ in gaps],
        "from_best_deviation": [deviation for _, deviation in gaps],
        "published": [tables.published(row) for row in rows],
        "failed": ["; ".join(f"seed {seed}: {why}" for seed, why in row.errors.items()) for row in rows],
        **{aspect: [conditions.described(row.runs, aspect) for row in rows] for aspect in conditions.ASPECTS},
        **_choices(rows),
    }
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _seeds(rows: list[Row]) -> list[list[Any]]:
    keys, choices = ("seed", *TITLES), _choices(rows)
    lines: list[list[Any]] = [["run", "data", *keys, *conditions.ASPECTS, *choices]]
    for row, data, *chosen in zip(rows, data_labels(rows), *choices.values(), strict=True):
        for run in row.runs:
            aspects = (describe(run) for describe in conditions.ASPECTS.values())
            lines.append([row.name, data, *map(run.get, keys), *aspects, *chosen])
    return lines
