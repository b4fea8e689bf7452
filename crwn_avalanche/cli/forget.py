"""remove classes from a stored model, for good"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.text import counted
from crwn_avalanche.cli._arguments import add_model_arguments, stored_where
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("classes", nargs="+", metavar="CLASS")


def execute(args: Namespace) -> None:
    for name, count in crwn.forget(args.folder, *args.classes, out=args.out, dry_run=args.dry_run).items():
        say(f"{name}: forgotten, with its {counted(count, 'image')}")
    say(stored_where(args))
