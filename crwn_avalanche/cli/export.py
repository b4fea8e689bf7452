"""write a run's model as ONNX"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR")
    parser.add_argument("--out", type=user_path, metavar="FILE.onnx", required=True)
    parser.add_argument("--routed", action="store_true", help="let the router choose the task")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def execute(args: Namespace) -> None:
    crwn.export_onnx(crwn.load(args.folder), args.out, routed=args.routed, overwrite=args.overwrite)
    print(f"Wrote {printable(args.out)}")
