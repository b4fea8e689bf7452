"""write one HTML page for a run or a comparison"""

from argparse import ArgumentParser, Namespace

from crwn_avalanche import report
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import printable
from crwn_avalanche.cli._arguments import add_columns


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    add_columns(parser)


def execute(args: Namespace) -> None:
    print(printable(report.write_report(args.folder, args.columns)))
