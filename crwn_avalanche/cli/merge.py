"""add all that another stored model has learned"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import counted
from crwn_avalanche.cli._arguments import add_model_arguments, stored_where
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "other", type=user_path, metavar="OTHER", help="the other model, which stays as it is"
    )


def execute(args: Namespace) -> None:
    merged = crwn.merge(args.folder, args.other, out=args.out, dry_run=args.dry_run)
    say(*(f"{name}: a new class" for name in merged.new_classes))
    say(*(f"{name}: in both models, and now one class" for name in merged.joined_classes))
    say(f"Added: {counted(merged.examples, 'image')}")
    if merged.shared:
        say(f"Counted once, as learned by both: {counted(merged.shared, 'image')}")
    say(stored_where(args))
