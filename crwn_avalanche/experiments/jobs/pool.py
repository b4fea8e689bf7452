"""Scheduling jobs: how many run at once, and which goes next. Importing this module needs no torch."""

import builtins
import concurrent.futures
import dataclasses
import os
import pickle
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import joblib
import psutil

from crwn_avalanche._utils.errors import CRWNError, CRWNWarning, check_int
from crwn_avalanche._utils.memory import machine_memory
from crwn_avalanche._utils.text import printable
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.jobs import worker
from crwn_avalanche.experiments.terminal import say

_BYTES_A_JOB = 2 * 2**30
_CUDA = ("cuda", "gpu", "auto")


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """Work that may be stopped at any point and started again.

    Attributes:
        order: Of the waiting jobs, the lowest starts first.
        work: It may be sent to another process, so it must pickle, and so must its result.
        done: Called in this process with that result or a ``CRWNError``. Returns the jobs that can now follow.
        title: Printed when the job starts, and before each line that a worker prints for it.
        trains: False for a job that only builds its run, and so leaves the feature store as it was.
    """

    config: Config
    order: tuple[int, ...]
    work: Callable[[], Any]
    done: Callable[[Any], Iterable["Job"]]
    title: str = ""
    trains: bool = True
    was_killed: bool = False


class Pool:
    """Runs jobs on this machine: in workers, or in this process if only one may run at a time.

    Use it as a context manager, which ends the workers.

    Args:
        jobs: How many at once. By default as many as the cores, the GPUs and the memory allow.
    """

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None:
            check_int("--jobs", jobs)
        self._asked, self._stopped = jobs, threading.Event()
        self._command = worker.Command(
            uuid.uuid4().hex, str(Path.cwd()), tuple(filter(os.path.isabs, sys.path))
        )
        self._fetched: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        worker.stop_idle_workers()

    def run(self, jobs: Iterable[Job], most: int) -> None:
        """Run these jobs and all that follow them. If it raises, the running ones have been cancelled.

        Args:
            most: No more than so many can ever run at once.
        """
        if not (waiting := list(jobs)):
            return
        width = self.width([job.config for job in waiting], most)
        if (executor := self._executor(width)) is None:
            worker.stop_idle_workers()
            while waiting:
                (job,) = self._take(waiting, (), 1)
                if job.title:
                    say(job.title)
                waiting += self._finish(job, worker.outcome_of(job.work))
            return
        running: dict[Future, Job] = {}
        with executor, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A worker stopped while")  # loky replaces one that has grown
            try:
                while waiting or running:
                    for job in self._take(waiting, running.values(), width):
                        running[self._submit(executor, self._request(job))] = job
                    # Without a timeout, Windows would not deliver Ctrl-C.
                    for future in concurrent.futures.wait(running, 1, "FIRST_COMPLETED").done:
                        job, outcome = running.pop(future), self._outcome(future)
                        if isinstance(outcome, worker.WorkerKilled) and not job.was_killed:
                            job.was_killed, width = True, max(1, len(running))
                            say(f"{job.title or job.config.name}: {outcome}. It starts once more.")
                            waiting.append(job)
                        else:
                            waiting += self._finish(job, outcome)
            except BaseException:
                self._stopped.set()
                for future in running:
                    future.cancel()
                raise

    def width(self, configs: Sequence[Config], most: int) -> int:
        """Return how many jobs of these configs run at once."""
        if most == 1 or self._asked == 1:
            return 1
        if not all(map(takes_any_device, configs)):
            if self._asked:
                say("A config that sets `devices` has the machine to itself, so these run in turn.")
            return 1
        if self._asked:
            return min(self._asked, most)
        free = min(psutil.virtual_memory().available, machine_memory())
        limits = [most, joblib.cpu_count() // max(c.threads for c in configs), int(free // _BYTES_A_JOB)]
        if accelerators := {config.accelerator for config in configs} - {"cpu"}:
            limits.append(len(worker.visible_gpus()) if accelerators <= set(_CUDA) else 1)
        return max(1, min(limits))

    def _executor(self, width: int) -> concurrent.futures.Executor | None:
        """Return the threads that each watch over a worker, or None to run the jobs in this process."""
        return concurrent.futures.ThreadPoolExecutor(width) if width > 1 else None

    def _submit(self, executor: concurrent.futures.Executor, request: worker.Request) -> Future:
        return executor.submit(worker.run_in_worker, request, show, lambda: not self._stopped.is_set())

    def _outcome(self, future: Future) -> Any:
        return pickle.loads(future.result())

    def _request(self, job: Job) -> worker.Request:
        name, needs_gpu = printable(job.config.name), job.config.accelerator in _CUDA
        return worker.Request(self._command, pickle.dumps(job.work), name, printable(job.title), needs_gpu)

    def _take(self, waiting: list[Job], running: Collection[Job], width: int) -> list[Job]:
        """Remove and return the jobs to start now: the first that would not fetch what another is fetching."""
        taken: list[Job] = []
        fetching = {thing for job in running for thing in _fetches(job.config)}
        for job in sorted(waiting, key=lambda job: job.order):
            if len(running) + len(taken) >= width:
                break
            if not (needed := _fetches(job.config) - self._fetched) & fetching:
                fetching |= needed
                taken.append(job)
                waiting.remove(job)
        return taken

    def _finish(self, job: Job, outcome: Any) -> Iterable[Job]:
        if job.trains and not isinstance(outcome, CRWNError):
            self._fetched |= _fetches(job.config)
        return job.done(outcome)


def takes_any_device(config: Config) -> bool:
    """Return whether the config runs on one device, and leaves open which."""
    return config.devices == 1 and config.num_nodes == 1


def show(message: Sequence[Any]) -> None:
    """Print a line or show a warning, as ``run_in_worker`` reports them."""
    if len(message) == 1:
        say(message[0])
    else:
        text, category, filename, lineno = message
        warnings.showwarning(text, getattr(builtins, category, CRWNWarning), filename, lineno)


def _fetches(config: Config) -> set[str]:
    """Name what the first run to need it gets for all later ones: a download, or a backbone's features."""
    data, things = config.data, set()
    name, source = str(data.get("name")), str(data.get("source"))
    is_named = "source" in data and source.replace("-", "").isalnum() and config.data_root is None
    if is_named or name.startswith("avalanche."):
        things.add(f"{name} {source}")
    if backbone := config.model.get("backbone"):
        things.add(f"{backbone} {name} {source} {data.get('path')} {config.tasks}")
    return things
