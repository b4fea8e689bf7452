"""The ``crwn`` command: arguments in, one call out. Nothing here imports torch."""

import argparse
import contextlib
import io
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche import __version__
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.experiment.commands import Stopped, compare_command, run_command
from crwn_avalanche.experiment.config import shipped_names

_COMMON_KEYS = {
    "data_root": ("DIR", "a folder that holds MNIST/raw (default: download to the cache folder)"),
    "seed": ("N", "decides the fixed weights, the contexts' start and the order of examples"),
    "tasks": ("N", "keep the first N tasks"),
    "evaluate": ("WHICH", "after each task: all, seen (default), or current with a final pass"),
    "devices": ("N", "processes to train on"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal without ° or ± must not end a run
    status = _reporting_errors(list(sys.argv[1:] if argv is None else argv))
    if status and "LOCAL_RANK" in os.environ:
        # An orderly exit would close the process group, which can wait for ever on ranks that are gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _reporting_errors(argv: list[str]) -> int:
    try:
        with _plain_warnings(), _stopping_on_sigterm() as signals:
            return _dispatch(argv)
    except (CRWNError, OSError, MemoryError) as error:
        if _speaks() or not isinstance(error, CRWNError):
            print(f"crwn: error: {error or 'out of memory'}", file=sys.stderr)
        return 1
    except (Stopped, KeyboardInterrupt) as stop:
        if _speaks() and isinstance(stop, Stopped):
            again = [word for word in argv if word not in ("--resume", "--overwrite")]
            print(f"\nStopped. To continue: {shlex.join(['crwn', *again, *stop.args])}", file=sys.stderr)
        return 128 + (signals[0] if signals else signal.SIGINT)


def _dispatch(argv: list[str]) -> int:
    parser = _parser()
    rest, overrides = _split_overrides(argv) if argv[:1] in (["run"], ["compare"]) else (argv, {})
    args = parser.parse_args(rest)
    if args.command == "run":
        return run_command(args.config, args.out, overrides, args.resume, args.overwrite)
    if args.command == "compare":
        return compare_command(args.configs, args.seeds, args.out, overrides, args.overwrite)
    if args.command == "report":
        from crwn_avalanche.report import write_report

        print(write_report(args.folder))
    elif args.command == "predict":
        from crwn_avalanche.inference.predict import predict_command

        predict_command(args.folder, args.images, args.task, args.format)
    else:
        from crwn_avalanche.export import export_command

        export_command(args.folder, args.out, args.routed, args.overwrite)
    return 0


def _split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Any ``--key value`` that the parser does not own sets a config key, which is checked with the config."""
    own = ("--out", "--seeds", "--resume", "--overwrite", "--help")
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if not flag.startswith("--") or flag in own:
            rest.append(word)
            continue
        key, value = flag[2:].replace("-", "_"), value if equals else next(words, "--")
        if not equals and value.startswith("--"):
            raise CRWNError(f"{flag} is not a switch: if it is a config key, give it a value")
        if key in overrides:
            raise CRWNError(f"{flag} is given twice")
        overrides[key] = value
    return rest, overrides


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="crwn", description="Continual learning with fixed random weights.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False, **options)

    keys = f"Any config key is a flag too, as in --recipe.lr 1e-3. Shipped configs: {', '.join(shipped_names())}."
    run = command("run", "learn a stream of tasks", epilog=keys)
    run.add_argument("config", nargs="?", help="a YAML file or a shipped config (default: a sample of MNIST)")
    compare = command("compare", "run several configs over seeds, and make one table", epilog=keys)
    compare.add_argument("configs", nargs="+", help="YAML files, shipped configs, or folders of either")
    compare.add_argument("--seeds", nargs="+", type=int, metavar="N", help="(default: each config's seed)")
    for sub in (run, compare):
        sub.add_argument("--out", type=_path, metavar="DIR", help="where to write (default: under runs/)")
        again = sub.add_mutually_exclusive_group()
        again.add_argument("--resume", action="store_true", help="continue what --out holds")
        again.add_argument("--overwrite", action="store_true", help="replace what --out holds")
        for key, (metavar, purpose) in _COMMON_KEYS.items():
            sub.add_argument(f"--{key}", metavar=metavar, help=purpose)

    report = command("report", "write one HTML page for a run or a comparison")
    predict = command("predict", "classify image files with a run's model")
    export = command("export", "write a run's model as ONNX")
    for sub in (report, predict, export):
        sub.add_argument("folder", type=_path, metavar="DIR")
    predict.add_argument("images", nargs="+", type=_path, metavar="IMAGE", help="files, or folders of them")
    predict.add_argument("--task", metavar="NAME", help="a task's name or label")
    predict.add_argument("--format", choices=("table", "csv", "json"), default="table")
    export.add_argument("--out", type=_path, metavar="FILE.onnx", required=True)
    export.add_argument("--routed", action="store_true", help="let the router choose the task")
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    return parser


def _speaks() -> bool:
    """On each machine, one process speaks for all."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        # What libraries deprecate in each other is nothing that the user of a command can mend.
        if _speaks() and not isinstance(message, DeprecationWarning | FutureWarning):
            print(f"crwn: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[list[int]]:
    """SIGTERM acts like Ctrl-C. Stopping at any point is safe, since every file is replaced atomically."""
    received: list[int] = []

    def stop(number: int, frame: Any) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)
