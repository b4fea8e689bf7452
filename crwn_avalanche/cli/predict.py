"""classify images or vectors with a stored model"""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import printable, spreadsheet_safe
from crwn_avalanche.cli._arguments import add_accelerator
from crwn_avalanche.experiments.terminal import print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument(
        "images", nargs="+", type=user_path, metavar="IMAGE", help="files, folders of them, or .npz files"
    )
    parser.add_argument("--task", metavar="NAME", help="a task's name or label")
    parser.add_argument("--top", type=int, metavar="N", help="also list the N likeliest classes")
    parser.add_argument(
        "--threshold", type=float, metavar="SCORE", help="an image that scores lower is unknown"
    )
    add_accelerator(parser)
    parser.add_argument("--format", choices=_PRINTERS, default="table")


def execute(args: Namespace) -> int:
    try:
        options = {"top": 1 if args.top is None else args.top, "threshold": args.threshold}
        predictions = crwn.predict(
            args.folder, args.images, args.task, accelerator=args.accelerator, **options
        )
        problems = {}
    except crwn.UnreadableImages as error:
        predictions, problems = error.predictions, error.problems
    rows = [
        {"class" if key == "class_name" else key: value for key, value in vars(prediction).items()}
        for prediction in predictions
    ]
    for row in rows:
        ranked = row.pop("top")
        if args.top is not None:
            row["top"] = [{"class": name, "confidence": confidence} for name, confidence in ranked]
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
        cells += [("", each["class"], f"{each['confidence']:.1%}", "") for each in row.get("top", [])[1:]]
    print_table(("file", "class", "confidence", "task"), cells, texts=4, box=None, pad_edge=False)


def _print_csv(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        for rank, each in enumerate(row.pop("top", [])[1:], 2):
            row |= {f"{key}_{rank}": value for key, value in each.items()}
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(dict.fromkeys(key for row in rows for key in row))
    for row in rows:
        writer.writerow(
            spreadsheet_safe(printable(cell)) if isinstance(cell, str) else cell for cell in row.values()
        )


_PRINTERS = {"table": _print_table, "csv": _print_csv, "json": lambda rows: print(json.dumps(rows, indent=1))}
