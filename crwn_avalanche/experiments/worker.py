"""A process that does one job after another, and does not outlive the process that started it."""

import contextlib
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from crwn_avalanche._utils.errors import CRWNError, CRWNWarning


def outcome_of(work: Callable[[], Any]) -> Any:
    """What ``work`` returns, or a ``CRWNError`` for what it raises: that can cross a pipe, as others may not."""
    try:
        return work()
    except CRWNError as error:
        return error
    except Exception as error:
        return CRWNError(f"{type(error).__name__}: {error}")


class Worker:
    """Send work through ``pipe``. Back come ``("line", text)`` and ``("warning", arguments)``, then the outcome.

    Args:
        fork: Copy this process, with all that it has imported, in place of starting Python again.
    """

    def __init__(self, fork: bool) -> None:
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with contextlib.nullcontext() if fork else _without_main():
            self.process.start()
        theirs.close()

    def memory(self) -> int:
        try:
            return psutil.Process(self.process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def stop(self) -> int:
        """Returns its exit code. A kill is safe at any point, since every file is replaced atomically."""
        self.process.kill()
        self.process.join()
        self.pipe.close()
        return self.process.exitcode


def a_copy_can_train() -> bool:
    """Autograd refuses to work in a fork once it has started threads, and only trying tells whether it has.

    It starts them for any accelerator, and also for the pretended one that an export to ONNX leaves behind.
    """
    import torch

    def attempt() -> None:
        failed = outcome_of(lambda: torch.ones((), requires_grad=True).backward())
        os._exit(failed is not None)

    process = multiprocessing.get_context("fork").Process(target=attempt, daemon=True)
    process.start()
    process.join()
    return process.exitcode == 0


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned process would run the main script again, and with it the command that the script gives."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent acts on it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # or it could start no workers for a loader
    gc.freeze()  # a collection would write to, and so copy, every page that is shared with the parent

    import torch

    torch.set_num_threads(1)  # for reading data; a run sets its own count for all that it computes
    sys.stdout = _Lines(pipe)

    def show(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        """The parent decides what to show. It may be unable to import the class, so it gets a base that it can."""
        known = next(
            base for base in category.__mro__ if base is CRWNWarning or base.__module__ == "builtins"
        )
        pipe.send(("warning", (str(message), known, filename, lineno)))

    warnings.showwarning = show
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(("done", outcome_of(pipe.recv())))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _Lines(io.TextIOBase):
    """Hands whole lines to the parent, which prints them, so that those of two workers never mix."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.rest = pipe, ""

    def write(self, text: str) -> int:
        *lines, self.rest = (self.rest + text).split("\n")
        for line in filter(str.strip, lines):
            self.pipe.send(("line", line))
        return len(text)
