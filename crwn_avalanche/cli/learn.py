"""add classes, examples or a task to a stored model, without its old data"""

from argparse import SUPPRESS, ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.config.yaml_file import parse_yaml
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Keys that say how to read the data are flags too, as in --data.label_column species."
    parser.set_defaults(own_flags=("--out", "--task", "--choose-again", "--help"))
    parser.add_argument(
        "folder", type=user_path, metavar="DIR", help="a run, or a model that has grown before"
    )
    parser.add_argument("images", type=user_path, metavar="PATH", help="labelled data, as a run reads it")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="where the grown model of a run goes")
    parser.add_argument("--task", metavar="NAME", help="the task that the images belong to")
    parser.add_argument("--choose-again", action="store_true", help=SUPPRESS)


def execute(args: Namespace) -> None:
    options = {}
    for key, text in args.overrides.items():
        if not key.startswith("data."):
            raise CRWNError(f"--{key} is no flag of crwn learn: see crwn learn --help")
        options[key.removeprefix("data.")] = text if key.endswith("_column") else parse_yaml(text, f"--{key}")
    update = crwn.learn(args.folder, args.images, out=args.out, task=args.task, **options)
    if update.task is not None:
        say(f"New task: {update.task}")
    for name, count in update.images.items():
        say(f"{name}: {counted(count, 'image')}" + (", a new class" if name in update.new_classes else ""))
    if update.skipped:
        say(f"Left out, as learned already: {counted(update.skipped, 'image')}")
    if update.accuracy is not None:
        basis = counted(update.tested, "held-out image") if update.tested else "all classes' held-out images"
        say(f"Accuracy on {basis}: {update.accuracy:.1%}")
    elif update.images:
        say("There were too few images to hold any out.")
    say(f"The model is in {args.out or args.folder}")
