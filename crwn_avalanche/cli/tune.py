"""search for a config's best settings on validation data"""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.imports import gc_paused
from crwn_avalanche.cli._arguments import Stopped, add_run_arguments, add_search_arguments, check_search
from crwn_avalanche.experiments.config.config import find_configs, read_config
from crwn_avalanche.experiments.run.folder import folder_name
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file or a shipped config")
    parser.add_argument(
        "--trials", type=int, metavar="N", help="how many in all (default: 20, or as last asked in --out)"
    )
    add_run_arguments(parser, "--trials", *add_search_arguments(parser))


def execute(args: Namespace) -> None:
    path, *others = find_configs(args.config)
    if others:
        raise CRWNError(
            f"{args.config} is a folder of configs: tune one of them, or all with "
            f"`crwn compare {args.config} --tune 20`"
        )
    config = read_config(path, args.overrides)
    check_search(args, "--trials", args.trials)
    folder = args.out or Path("runs", f"{folder_name(config.name)}-search")
    options = {"trials": args.trials, "tasks": args.trial_tasks, "prune": not args.no_pruning}
    try:
        from crwn_avalanche.cli._pool import open_pool  # joblib imports NumPy, which help can do without

        with open_pool(args, [config]) as pool:
            with gc_paused():
                from crwn_avalanche.experiments.tune.tuning import Tuning, tune

            tune(
                Tuning(
                    config=config, folder=folder, restart="always" if args.overwrite else "never", **options
                ),
                pool,
            )
    except KeyboardInterrupt:
        raise Stopped("--resume") from None
    say(f"To test the best: crwn run {shlex.quote(str(folder / 'best.yaml'))}")
