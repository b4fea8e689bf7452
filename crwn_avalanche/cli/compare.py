"""run several configs over seeds, and make one table"""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path

from crwn_avalanche.cli._arguments import Stopped, add_run_arguments
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.records.config import find_configs, read_config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help="YAML files, shipped configs, or folders of either")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="(default: each config's seed)")
    add_run_arguments(parser, "--seeds")


def execute(args: Namespace) -> int:
    # A page for every run would take longer than many runs do; `crwn report` draws one for them all.
    overrides = {"report": "false", **args.overrides}
    configs = [read_config(path, overrides) for name in args.configs for path in find_configs(name)]
    names = [config.name for config in configs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise CRWNError(f"two configs have the name {twice!r}: give each a `name` of its own")
    runs = [
        dataclasses.replace(c, seed=seed) for c in configs for seed in dict.fromkeys(args.seeds or [c.seed])
    ]
    try:
        from crwn_avalanche.experiment.compare import compare

        return 0 if compare(runs, args.out or Path("runs", "comparison"), args.overwrite) else 1
    except KeyboardInterrupt:
        raise Stopped("--resume") from None
