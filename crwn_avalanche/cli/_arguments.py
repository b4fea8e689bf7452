"""The arguments that several commands share."""

import importlib.util
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Sequence
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.experiments.config.measures import MEASURES
from crwn_avalanche.experiments.config.yaml_file import parse_yaml

_COMMON_KEYS = {
    "data_root": ("DIR", "where MNIST/raw or a named data set lies (default: download to the cache)"),
    "seed": ("N", "decides the fixed weights, the contexts' start and the order of examples"),
    "tasks": ("N", "keep the first N tasks"),
    "evaluate": ("WHICH", "after each task: all, seen (default), current with a final pass, or final alone"),
    "scenario": ("WHICH", "task, domain or class: what a method is told at test time"),
    "devices": ("N", "processes to train on"),
}


class Stopped(Exception):
    """The user or the system ended the command. Holds the arguments to add in order to resume it."""


def add_run_arguments(parser: ArgumentParser, *own_flags: str) -> None:
    """Add the flags of a command that trains. Any flag beyond these and ``own_flags`` sets a config key."""
    parser.epilog = (
        "Any config key is a flag too, as in --recipe.lr 1e-3. `crwn list` shows the shipped configs."
    )
    parser.set_defaults(own_flags=("--out", "--resume", "--overwrite", "--help", *own_flags))
    parser.add_argument("--out", type=user_path, metavar="DIR", help="where to write (default: under runs/)")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="continue what --out holds")
    again.add_argument("--overwrite", action="store_true", help="replace what --out holds")
    for key, (metavar, purpose) in _COMMON_KEYS.items():
        parser.add_argument(f"--{key}", metavar=metavar, help=purpose)


def add_columns(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        nargs="+",
        choices=MEASURES,
        metavar="KEY",
        help="the keys of results.json that the table shows",
    )


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the folder of a model, and the flags of a command that changes it."""
    parser.add_argument("folder", type=user_path, metavar="DIR", help="the model's folder")
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="where the changed model goes (needed only for a run)"
    )
    add_dry_run(parser)


def add_dry_run(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", "--dry_run", action="store_true", help="say what would change, and change nothing"
    )


def add_accelerator(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--accelerator", metavar="WHICH", help="cpu (default), gpu, auto, or a device such as cuda:1"
    )


def accept_data_keys(parser: ArgumentParser, *own_flags: str) -> None:
    """Let any flag but ``own_flags`` be a key that says how to read labelled data."""
    parser.epilog = "Keys that say how to read the data are flags too, as in --data.label_column species."
    parser.set_defaults(own_flags=("--help", *own_flags))


def data_keys(args: Namespace) -> dict[str, Any]:
    options = {}
    for key, text in args.overrides.items():
        if not key.startswith("data."):
            raise CRWNError(f"--{key} is no flag of crwn {args.command}: see crwn {args.command} --help")
        options[key.removeprefix("data.")] = text if key.endswith("_column") else parse_yaml(text, f"--{key}")
    return options


def stored_where(args: Namespace) -> str:
    """Return the last line of a command that changes a model."""
    return (
        "This was a dry run: nothing has changed."
        if args.dry_run
        else f"The model is in {vars(args).get('out') or args.folder}"
    )


def add_search_arguments(parser: ArgumentParser) -> tuple[str, ...]:
    """Add the flags that ``tune`` and ``compare`` share, and return their names."""
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="how many at once (default: as the cores and memory allow)"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at tcp://HOST:PORT")
    parser.add_argument("--trial_tasks", type=int, metavar="N", help="trials learn only the first N tasks")
    parser.add_argument("--no_pruning", action="store_true", help="let every trial run to its end")
    return "--jobs", "--scheduler", "--trial_tasks", "--no_pruning"


def check_search(args: Namespace, flag: str, trials: int | None) -> None:
    for name, value in ((flag, trials), ("--trial_tasks", args.trial_tasks)):
        if value is not None:
            check_int(name, value)
    if importlib.util.find_spec("optuna") is None:
        raise CRWNError("a search needs Optuna: pip install optuna")


def split_overrides(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Split the command line into the words for the parser and the values of config keys."""
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if not flag.startswith("--") or flag in own_flags:
            rest.append(word)
            continue
        if (own := f"--{flag[2:].replace('-', '_')}") in own_flags:
            rest.append(own + equals + value)
            continue
        key, value = flag[2:].replace("-", "_"), value if equals else next(words, "--")
        if not equals and value.startswith("--"):
            raise CRWNError(f"{flag} is not a switch: if it is a config key, give it a value")
        if key in overrides:
            raise CRWNError(f"{flag} is given twice")
        overrides[key] = value
    return rest, overrides
