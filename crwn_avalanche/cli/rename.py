"""give a class of a stored model another name, or join it to another class"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche.cli._arguments import add_model_arguments, stored_where
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("old", metavar="CLASS")
    parser.add_argument("new", metavar="NAME")
    parser.add_argument("--join", action="store_true", help="if NAME is a class already, make one of the two")


def execute(args: Namespace) -> None:
    crwn.rename(args.folder, args.old, args.new, join=args.join, out=args.out, dry_run=args.dry_run)
    say(f"{args.old}: now {args.new}", stored_where(args))
