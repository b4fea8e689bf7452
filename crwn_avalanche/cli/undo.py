"""take back the latest update of a stored model"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR", help="the model's folder")


def execute(args: Namespace) -> None:
    say(f"The latest update of {args.folder} is undone: {crwn.undo(args.folder)}")
