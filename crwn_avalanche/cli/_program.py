"""Finding the command, and ending it with one line in place of a traceback."""

import argparse
import importlib.util
import io
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche import __version__
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import printable
from crwn_avalanche.cli._arguments import Stopped, split_overrides
from crwn_avalanche.cli._notices import plain_notices


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal without ° or ± must not end a run
    _make_restartable()
    try:
        status = _reporting_errors(list(sys.argv[1:] if argv is None else argv))
    except Exception:
        if _local_rank() is None:
            raise
        traceback.print_exc()
        status = 1
    if status and _local_rank() is not None:
        # An orderly exit would close the process group, which can wait for ever on ranks that are gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _make_restartable() -> None:
    """Give the main module a name under which Lightning can start its other processes with ``python -m``.

    On Windows ``crwn.exe`` is a zip archive, whose main module is called ``__main__`` and cannot be found again.
    """
    program = sys.modules["__main__"]
    if getattr(program.__spec__, "name", None) == "__main__" and Path(sys.argv[0]).stem == "crwn":
        program.__spec__ = importlib.util.find_spec("crwn_avalanche.__main__")


def _reporting_errors(argv: list[str]) -> int:
    """Run the command and return its exit status. An error or a stop prints one line.

    SIGTERM acts like Ctrl-C. Stopping at any point is safe, since every file is replaced atomically.
    """
    signals: list[int] = [signal.SIGINT]

    def interrupt(number: int, frame: Any) -> None:
        signals.append(number)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        with plain_notices(_speaks):
            args = parse(argv)
            return args.execute(args) or 0
    except (CRWNError, OSError, MemoryError, OverflowError, UnicodeEncodeError) as error:
        if _speaks() or not isinstance(error, CRWNError):
            print(f"crwn: error: {printable(_cause(error))}", file=sys.stderr)
        return 1
    except (Stopped, KeyboardInterrupt) as stop:
        if _speaks() and isinstance(stop, Stopped):
            again = ["crwn", *(word for word in argv if word not in ("--resume", "--overwrite")), *stop.args]
            print(f"\nStopped. To continue: {printable(shlex.join(again))}", file=sys.stderr)
        return 128 + signals[-1]
    finally:
        signal.signal(signal.SIGTERM, before)


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object!r:.200} is not UTF-8: rename it"
    if isinstance(error, MemoryError | OverflowError):
        return f"a size or number is too large for this machine ({str(error) or 'out of memory'})"
    return str(error)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="crwn", description="Continual learning with fixed random weights.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    overrides: dict[str, str] = {}
    for name in sorted(file.stem for file in Path(__file__).parent.glob("[a-z]*.py")):
        module = importlib.import_module(f"{__package__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(execute=module.execute)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        if argv[:1] == [name] and (own_flags := command.get_default("own_flags")):
            argv, overrides = split_overrides(argv, own_flags)
    return parser.parse_args(argv, argparse.Namespace(overrides=overrides))


def _speaks() -> bool:
    """Return whether this process is the one that prints on its machine."""
    return _local_rank() in (None, "0")


def _local_rank() -> str | None:
    """Return this process's rank on its machine, or None if it runs alone.

    SLURM's number counts only in a process group, since SLURM also numbers tasks that are unrelated.
    """
    distributed = sys.modules.get("torch.distributed")
    joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID") if joined else None)
