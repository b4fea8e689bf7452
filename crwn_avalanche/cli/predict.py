"""classify image files with a run's model"""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import printable, spreadsheet_safe
from crwn_avalanche.experiments.terminal import print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument(
        "images", nargs="+", type=user_path, metavar="IMAGE", help="files, or folders of them"
    )
    parser.add_argument("--task", metavar="NAME", help="a task's name or label")
    parser.add_argument("--format", choices=_PRINTERS, default="table")


def execute(args: Namespace) -> int:
    try:
        predictions, problems = crwn.predict(crwn.load(args.folder), args.images, args.task), {}
    except crwn.UnreadableImages as error:
        predictions, problems = error.predictions, error.problems
    rows = [
        {"class" if key == "class_name" else key: value for key, value in vars(prediction).items()}
        for prediction in predictions
    ]
    if rows:
        _PRINTERS[args.format](rows)
    for problem in problems.values():
        print(f"crwn: error: {printable(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = []
    for row in rows:
        task = row["task"] or "-"
        if row["unknown"]:
            task = f"unknown (nearest: {task})" if row["task_from"] == "router" else "like no known class"
        elif row["task_from"] == "inferred":
            task = f"{task} (inferred)"
        cells.append((row["file"], row["class"], f"{row['confidence']:.1%}", task))
    print_table(("file", "class", "confidence", "task"), cells, texts=4, box=None, pad_edge=False)


def _print_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            spreadsheet_safe(printable(cell)) if isinstance(cell, str) else cell for cell in row.values()
        )


_PRINTERS = {"table": _print_table, "csv": _print_csv, "json": lambda rows: print(json.dumps(rows, indent=1))}
