"""run several configs over seeds, and make one table"""

import itertools
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.imports import gc_paused
from crwn_avalanche.cli._arguments import (
    Stopped,
    add_columns,
    add_run_arguments,
    add_search_arguments,
    check_search,
)
from crwn_avalanche.cli._notices import mention_idle_gpu
from crwn_avalanche.experiments.compare.comparison import Method
from crwn_avalanche.experiments.config.config import find_configs, read_config

_MOST_ROWS = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help="YAML files, shipped configs, or folders of either")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="(default: each config's seed)")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a row for each of these values of a config key; given again, for each combination",
    )
    parser.add_argument(
        "--tune", type=int, metavar="N", help="first give each method N trials, as `crwn tune`"
    )
    parser.add_argument(
        "--protocol",
        nargs="+",
        default=[],
        metavar="NAME",
        help="run each config on each of these protocols or files",
    )
    add_columns(parser)
    add_run_arguments(
        parser, "--protocol", "--columns", "--seeds", "--sweep", "--tune", *add_search_arguments(parser)
    )


def execute(args: Namespace) -> int:
    # A page for every run would take longer than many runs do; `crwn report` draws one for them all.
    overrides = {"report": "false", **args.overrides}
    paths = [path for name in args.configs for path in find_configs(name)]
    protocols, methods = [{"protocol": name} for name in dict.fromkeys(args.protocol)] or [{}], []
    for path, swept, protocol in itertools.product(
        paths, _combinations(args.sweep, args.overrides), protocols
    ):
        config = read_config(path, overrides | swept | protocol)
        named = {"protocol": config.protocol_name} if config.protocol_name else {}
        methods.append(Method.of(config, args.seeds, swept | named))
    names = [method.config.name for method in methods]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise CRWNError(f"two configs or protocols have the name {twice!r}: give each a `name` of its own")
    if args.tune is not None:
        check_search(args, "--tune", args.tune)
    elif args.trial_tasks is not None or args.no_pruning:
        raise CRWNError("--trial_tasks and --no_pruning are for the trials of --tune, which is not given")
    search = args.tune and {"trials": args.tune, "tasks": args.trial_tasks, "prune": not args.no_pruning}
    folder = args.out or Path("runs", "comparison")
    try:
        from crwn_avalanche.cli._pool import open_pool  # joblib imports NumPy, which help can do without

        with open_pool(args, [method.config for method in methods]) as pool:
            with gc_paused():
                from crwn_avalanche.experiments.compare.compare import compare

            if not args.scheduler:
                mention_idle_gpu(
                    args.overrides.get("accelerator"), (each.config.accelerator for each in methods)
                )
            return 0 if compare(methods, folder, pool, args.overwrite, search, args.columns) else 1
    except KeyboardInterrupt:
        raise Stopped("--resume") from None


def _combinations(sweeps: list[str], flags: dict[str, str]) -> list[dict[str, str]]:
    values: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        key, listed = key.strip().replace("-", "_"), _split(text)
        if not (key and all(listed)):
            raise CRWNError(f"--sweep needs a key and its values, as in recipe.lr=0.1,0.3, not {sweep!r}")
        if key == "protocol":
            raise CRWNError("protocol cannot be swept: give --protocol several names")
        if key in ("seed", "name"):
            raise CRWNError("seed cannot be swept: use --seeds" if key == "seed" else "name cannot be swept")
        if key in values or key in flags:
            raise CRWNError(f"{key} is swept, and so cannot be given a second time")
        values[key] = list(dict.fromkeys(listed))
    if (count := math.prod(map(len, values.values()))) > _MOST_ROWS:
        raise CRWNError(f"the sweeps make {count:,} rows, and the limit is {_MOST_ROWS:,}: try `crwn tune`")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets, so that a value may be a list."""
    values = [""]
    for sign in text:
        is_inside = sum(map(values[-1].count, "[{")) > sum(map(values[-1].count, "]}"))
        if sign == "," and not is_inside:
            values.append("")
        else:
            values[-1] += sign
    return [value.strip() for value in values]
