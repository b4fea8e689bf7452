"""run several configs over seeds, and make one table"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from crwn_avalanche.cli._arguments import Stopped, add_run_arguments
from crwn_avalanche.errors import check_int
from crwn_avalanche.experiment.config import find_configs, read_config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help="YAML files, shipped configs, or folders of either")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="(default: each config's seed)")
    add_run_arguments(parser, "--seeds")


def execute(args: Namespace) -> int:
    for seed in args.seeds or ():
        check_int("each seed", seed, 0)
    # A page for every run would take longer than many runs do; `crwn report` draws one for them all.
    overrides = {"report": "false", **args.overrides}
    configs = [read_config(path, overrides) for name in args.configs for path in find_configs(name)]
    try:
        from crwn_avalanche.experiment.compare import compare

        return (
            0 if compare(configs, args.seeds, args.out or Path("runs", "comparison"), args.overwrite) else 1
        )
    except KeyboardInterrupt:
        raise Stopped("--resume") from None
