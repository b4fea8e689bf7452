"""show a stored model's classes, size, backbone and updates"""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import MISSING, amount
from crwn_avalanche.experiments.terminal import print_table, say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR", help="the model's folder")
    parser.add_argument("--format", choices=("table", "json"), default="table")


def execute(args: Namespace) -> None:
    about = crwn.info(args.folder)
    if args.format == "json":
        print(json.dumps(dataclasses.asdict(about), indent=1))
        return
    latest = [f"the latest: {each['command']} at {each['time']}" for each in about.updates[-1:]]
    rows = [
        ("model", about.model),
        ("backbone", about.backbone or MISSING),
        *([("adapter", about.adapter)] if about.adapter else ()),
        ("input shape", " × ".join(map(str, about.input_shape))),
        *([("tasks", ", ".join(about.tasks))] if len(about.tasks) > 1 else []),
        ("classes", amount(len(about.classes))),
        ("examples", amount(about.examples)),
        ("bytes, without the backbone", amount(about.bytes)),
        ("held-out accuracy", str(about.estimate or MISSING)),
        (
            "threshold",
            MISSING if about.threshold is None else f"{about.threshold:.4g}, set by {about.calibrated_by}",
        ),
        ("updates", "; ".join([amount(len(about.updates)), *latest])),
        ("undo", "possible" if about.can_undo else "nothing to undo"),
    ]
    print_table(("", ""), rows, texts=2, box=None, pad_edge=False, show_header=False)
    say("")
    counts = ((name, amount(count)) for name, count in about.classes.items())
    print_table(("class", "examples"), counts, box=None, pad_edge=False)
