"""Worker processes, managed by joblib's loky. Importing this module needs no torch.

Seeds, thread counts, the working folder and the visible GPUs are global to a process, so a worker runs one job at a
time. Each worker has an executor of its own, because loky kills all workers of an executor when one of them dies.
"""

import contextlib
import dataclasses
import io
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from joblib.externals import loky

from crwn_avalanche._utils.errors import CRWNError, CRWNWarning
from crwn_avalanche._utils.imports import gc_paused

_IDLE_SECONDS = 120  # after which a worker exits, and so frees its memory and its GPU
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_workers: list["_Worker"] = []
_lock = threading.Lock()


class WorkerKilled(CRWNError):
    """The job's process got SIGKILL, which is how the system ends a process when memory runs out."""


@dataclasses.dataclass(frozen=True)
class Command:
    """What a worker needs to know of the command that it works for.

    Attributes:
        id: No worker serves two commands, since the user's modules may have been edited in between.
        folder: The working folder.
        path: The command's ``sys.path``.
    """

    id: str
    folder: str
    path: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Request:
    """A job on its way to a worker.

    Attributes:
        work: A pickled function. Like its outcome it travels as bytes, so that Dask's processes import no torch.
        title: Printed when the job starts, and before each line that it prints.
    """

    command: Command
    work: bytes
    name: str
    title: str
    needs_gpu: bool


def outcome_of(work: Callable[[], Any]) -> Any:
    """Return the result of ``work``, or what it raises as a ``CRWNError``, which can always be pickled."""
    try:
        return work()
    except CRWNError as error:
        return error
    except Exception as error:
        return CRWNError(f"{type(error).__name__}: {error}")


def visible_gpus() -> list[str]:
    """Return the value of ``CUDA_VISIBLE_DEVICES`` that selects each of this process's GPUs."""
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


def run_in_worker(request: Request, report: Callable[[tuple], None], is_wanted: Callable[[], bool]) -> bytes:
    """Run a job in this process's first idle worker, and return its pickled outcome. Threads may call it at once.

    Args:
        report: Gets ``(line,)`` for each printed line, and ``(text, category, filename, lineno)`` for a warning.
        is_wanted: Polled while the job runs. If it returns False, the worker is killed.
    """
    gpus = visible_gpus() if request.needs_gpu else []
    with _lock:
        if all(worker.is_busy for worker in _workers):
            _workers.append(_Worker())
        number, worker = next((n, w) for n, w in enumerate(_workers) if not w.is_busy)
        worker.is_busy = True
    try:
        future = worker.submit(request, {"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {})
        if request.title:
            report((request.title,))
        while True:
            is_done = loky.wait([future], timeout=0.2).done
            while worker.pipe.poll():
                report(worker.pipe.recv())
            if is_done:
                return future.result()
            if not is_wanted():
                raise CRWNError("it was cancelled")
    except loky.BrokenProcessPool as error:
        worker.stop()
        return pickle.dumps(_death(str(error)))
    except BaseException:
        worker.stop()
        raise
    finally:
        worker.is_busy = False


def stop_idle_workers() -> None:
    """End the processes that have no job."""
    with _lock:
        for worker in _workers:
            if not worker.is_busy:
                worker.stop()


def _death(message: str) -> CRWNError:
    if "SIGKILL" in message:
        return WorkerKilled("its process was killed, perhaps for want of memory")
    code = re.search(r"exit codes of the workers are \{(.+)\}", message)
    return CRWNError("its process crashed" + (f" with {code[1]}" if code else ""))


class _Worker:
    """One process, started on demand and reused, so that the libraries are imported once."""

    pipe: Connection
    _executor: loky.ProcessPoolExecutor

    def __init__(self) -> None:
        self.is_busy = False
        self._serves: tuple[Command, dict[str, str]] | None = None

    def submit(self, request: Request, variables: dict[str, str]) -> loky.Future:
        if self._serves == (request.command, variables):
            with contextlib.suppress(loky.BrokenProcessPool):  # it died while idle, through no job's fault
                return self._executor.submit(_execute, request)
        self.stop()
        with _lock, _safe_path():
            self.pipe, theirs = multiprocessing.Pipe()
            self._executor = loky.ProcessPoolExecutor(
                1, timeout=_IDLE_SECONDS, initializer=_set_up, initargs=(theirs,), env=variables | _SAFE_PATH
            )
            self._serves = request.command, variables
            return self._executor.submit(_execute, request)

    def stop(self) -> None:
        """Kill the process. That is safe at any point, since every file is replaced atomically."""
        if self._serves:
            self._serves = None
            self._executor.shutdown(kill_workers=True)
            self.pipe.close()


@contextlib.contextmanager
def _safe_path() -> Iterator[None]:
    """Keep the working folder, which may be a run received from a stranger, off the path of loky's processes."""
    added = _SAFE_PATH.keys() - os.environ.keys()
    os.environ.update(_SAFE_PATH)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


# The rest runs in the worker.

_parent: Connection


def _set_up(pipe: Connection) -> None:
    global _parent
    _parent = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the command acts on it
    threading.Thread(target=_exit_when_closed, args=(pipe,), daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # torch's loaders cannot start workers by loky's

    def show(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        # The command may be unable to import the class, so it gets the name of a base that it has.
        known = next(c for c in category.__mro__ if c is CRWNWarning or c.__module__ == "builtins")
        pipe.send((str(message), known.__name__, filename, lineno))

    warnings.showwarning = show  # type: ignore[assignment]


def _exit_when_closed(pipe: Connection) -> None:
    """Exit when the parent does, even if it is killed. It never writes, so its end is all that can be read."""
    with contextlib.suppress(EOFError, OSError):
        pipe.recv()
    os._exit(1)


def _execute(request: Request) -> bytes:
    def work() -> Any:
        sys.path += [place for place in request.command.path if place not in sys.path]
        try:
            os.chdir(request.command.folder)
        except OSError:
            raise CRWNError(f"its worker cannot enter {request.command.folder}: share that folder") from None
        with gc_paused():
            import torch

            function = pickle.loads(request.work)  # which imports its module
        torch.set_num_threads(1)  # for reading data; a run sets its own count for all that it computes
        return function()

    with contextlib.redirect_stdout(_Lines(request)):
        return pickle.dumps(outcome_of(work))


class _Lines(io.TextIOBase):
    """Sends whole lines to the parent, each with its job's title, so that those of two workers never mix."""

    def __init__(self, request: Request) -> None:
        self.name, self.title, self.rest = request.name, request.title or request.name, ""

    def write(self, text: str) -> int:
        *lines, self.rest = (self.rest + text).split("\n")
        for line in filter(str.strip, lines):
            _parent.send((f"{self.title}: {line.removeprefix(f'{self.name}: ')}",))
        return len(text)
