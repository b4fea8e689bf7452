"""take back the latest update of a stored model"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.cli._arguments import add_dry_run, stored_where
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR", help="the model's folder")
    add_dry_run(parser)


def execute(args: Namespace) -> None:
    say(f"Undone: {crwn.undo(args.folder, dry_run=args.dry_run)}", stored_where(args))
