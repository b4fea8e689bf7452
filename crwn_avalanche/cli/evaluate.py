"""score a stored model on labelled images, or calibrate it on them"""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from typing import Any

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import amount, counted, percent
from crwn_avalanche.cli._arguments import (
    accept_data_keys,
    add_accelerator,
    add_dry_run,
    data_keys,
    stored_where,
)
from crwn_avalanche.experiments.terminal import print_table, say

_OPTIONS = ("task", "threshold", "calibrate", "out", "dry_run", "accelerator")


def add_arguments(parser: ArgumentParser) -> None:
    accept_data_keys(parser, "--format", *(f"--{name}" for name in _OPTIONS))
    parser.add_argument("folder", type=user_path, metavar="DIR", help="the model's folder")
    parser.add_argument("images", type=user_path, metavar="PATH", help="labelled data, as a run reads it")
    parser.add_argument("--task", metavar="NAME", help="a task's name or label")
    parser.add_argument(
        "--threshold", type=float, metavar="SCORE", help="an image that scores lower is unknown"
    )
    parser.add_argument(
        "--calibrate", action="store_true", help="fit the model's confidence and threshold to this data"
    )
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="where the calibrated model of a run goes"
    )
    add_dry_run(parser)
    add_accelerator(parser)
    parser.add_argument("--format", choices=("table", "json"), default="table")


def execute(args: Namespace) -> None:
    options = data_keys(args) | {name: getattr(args, name) for name in _OPTIONS}
    result = crwn.evaluate(args.folder, args.images, **options)
    if args.format == "json":
        print(json.dumps(dataclasses.asdict(result), indent=1))
        return
    rows = [_row(name, each) for name, each in result.per_class.items()]
    rows += [
        _row(f"{name} (not in the model)", each | {"accuracy": None})
        for name, each in result.other_classes.items()
    ]
    if rows:
        print_table(("class", "examples", "accuracy, %", "flagged, %"), rows, box=None, pad_edge=False)
    if result.interval is None:
        say("There is no accuracy to give: the data has no new image of the model's classes.")
    else:
        interval = " to ".join(f"{bound:.1%}" for bound in result.interval)
        say(
            f"Accuracy: {result.accuracy:.1%} on {counted(result.examples, 'image')} (95% interval: {interval})"
        )
    if result.flagged is not None:
        say(f"Flagged as unknown: {result.flagged:.1%}")
    if result.learned:
        say(
            f"Left out, as learned already: {counted(result.learned, 'image')}. "
            f"On those, the training accuracy is {result.training_accuracy:.1%}."
        )
    if args.calibrate:
        say("Calibrated on this data. The figures above are from before.", stored_where(args))


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    return [name, amount(summary["examples"]), percent(summary["accuracy"]), percent(summary["flagged"])]
