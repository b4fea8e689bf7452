"""Several runs or trials at once, as many as the cores and the memory allow. Importing it needs no torch."""

import contextlib
import dataclasses
import multiprocessing.connection
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

from crwn_avalanche._utils.errors import CRWNError, check_int, memory_bytes
from crwn_avalanche._utils.text import printable
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.terminal import say
from crwn_avalanche.experiments.worker import Worker, a_copy_can_train, outcome_of

_USUAL_BYTES = 2 * 2**30  # of a run. One that takes more is noticed while it runs.
_SPARE_SHARE = 0.05  # of the memory, below which a job is put off
_KILLED = -9


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    """Work that may be stopped at any point and begun again.

    Attributes:
        order: Of the waiting jobs, the lowest starts first.
        work: It may be sent to another process, so it must pickle, and so must its result.
        done: Called in this process with that result or a ``CRWNError``. Returns the jobs that can now follow.
        title: Said when the job starts, and before each line that a worker prints for it.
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
    """Runs jobs in worker processes, or in this one if only one may run at a time.

    Build it before importing torch: a process that has not computed with torch can always be forked.

    Args:
        jobs: How many at once. By default as many as the cores and the memory allow.
    """

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None:
            check_int("--jobs", jobs)
        self._asked, self._unused_torch = jobs, "torch" not in sys.modules
        self._fetched: set[str] = set()

    def run(self, jobs: Iterable[Job], most: int) -> None:
        """Returns when these jobs and all that follow them are done. No worker is left, however it ends.

        Args:
            most: No more than so many can ever run at once.
        """
        self._waiting = list(jobs)
        if not self._waiting:
            return
        configs = [job.config for job in self._waiting]
        self._width = self._how_many(configs, most)
        if self._width == 1:
            self._unused_torch = False
            while job := self._take(()):
                self._finish(job, outcome_of(job.work))
            return
        self._fork = self._may_fork(configs)
        self._workers: dict[Worker, Job | None] = {}
        try:
            while self._waiting or self._running:
                self._start_jobs()
                self._listen()
                self._spare_memory()
        finally:
            for worker in self._workers:
                worker.stop()

    def _how_many(self, configs: Sequence[Config], most: int) -> int:
        if most == 1 or self._asked == 1:
            return 1
        if any(config.devices != 1 or config.num_nodes != 1 for config in configs):
            if self._asked:
                say("A run on several devices has the machine to itself, so these run in turn.")
            return 1
        if self._asked:
            return min(self._asked, most)
        if any(config.accelerator != "cpu" for config in configs):
            return 1  # nothing tells how many would fit on the device
        if "__main__." in repr(configs) and not self._may_fork(configs):
            return 1  # a class of the calling script exists only in this process
        import joblib  # which knows a container's quota too

        by_cores = joblib.cpu_count() // max(config.threads for config in configs)
        return max(1, min(most, by_cores, int(_free_bytes(()) // _USUAL_BYTES)))

    def _may_fork(self, configs: Sequence[Config]) -> bool:
        """A copy has none of the threads that torch has started, for a GPU or for several cores."""
        import torch

        if sys.platform != "linux" or any(config.accelerator != "cpu" for config in configs):
            return False
        if self._unused_torch:
            return True
        return not (torch.cuda.is_available() or any(c.threads > 1 for c in configs)) and a_copy_can_train()

    @property
    def _running(self) -> dict[Worker, Job]:
        return {worker: job for worker, job in self._workers.items() if job is not None}

    def _take(self, running: Iterable[Job]) -> Job | None:
        """The first waiting job that would not download or encode what a running one is at."""
        busy = {thing for job in running for thing in _fetches(job.config)} - self._fetched
        self._waiting.sort(key=lambda job: job.order)
        job = next((job for job in self._waiting if not busy & _fetches(job.config)), None)
        if job is not None:
            self._waiting.remove(job)
            if job.title:
                say(job.title)
        return job

    def _finish(self, job: Job, outcome: Any) -> None:
        if job.trains and not isinstance(outcome, CRWNError):
            self._fetched |= _fetches(job.config)
        self._waiting += job.done(outcome)

    def _start_jobs(self) -> None:
        while len(self._running) < self._width and (job := self._take(self._running.values())):
            worker = next((w for w, has in self._workers.items() if has is None), None) or Worker(self._fork)
            self._workers[worker] = job
            with contextlib.suppress(OSError):  # it has died, which listening will find
                worker.pipe.send(job.work)

    def _listen(self) -> None:
        ready = multiprocessing.connection.wait([worker.pipe for worker in self._workers], timeout=0.5)
        for worker, job in list(self._workers.items()):
            # A process that the worker has started would keep the pipe open after its death.
            if worker.pipe not in ready and worker.process.is_alive():
                continue
            content: Any
            try:
                kind, content = worker.pipe.recv() if worker.pipe.poll() else ("dead", "")
            except (EOFError, OSError):
                kind = "dead"
            if kind == "dead":
                self._bury(worker)
            elif kind == "warning":
                warnings.showwarning(*content)
            elif job and kind == "line":
                name = printable(job.config.name)
                say(f"{job.title or name}: {content.removeprefix(f'{name}: ')}")
            elif job:
                self._workers[worker] = None
                self._finish(job, content)

    def _bury(self, worker: Worker) -> None:
        worker.process.join(5)  # its pipe closes a moment before it has an exit code of its own
        code, job = worker.stop(), self._workers.pop(worker)
        if job is None:
            return
        if code == _KILLED and not job.was_killed:
            job.was_killed = True
            self._put_off(job, "was killed, perhaps for want of memory")
        else:
            cause = f"was ended by signal {-code}" if code < 0 else f"ended with status {code}"
            hint = ", perhaps for want of memory" * (code == _KILLED)
            self._finish(job, CRWNError(f"its process {cause}{hint}"))

    def _spare_memory(self) -> None:
        """Better that we choose which job waits than that the system swaps, or kills another program."""
        running = self._running
        if len(running) > 1 and _free_bytes(self._workers) < _SPARE_SHARE * memory_bytes():
            last = max(running, key=lambda worker: running[worker].order)
            last.stop()
            del self._workers[last]
            self._put_off(running[last], "was stopped, since memory is short")

    def _put_off(self, job: Job, why: str) -> None:
        self._width = max(1, len(self._running))
        self._waiting.append(job)
        say(f"{job.title or job.config.name} {why}. It goes on later, with {self._width} at a time.")


def _free_bytes(workers: Iterable[Worker]) -> float:
    """In a container, the system's own figure is that of the whole machine."""
    system, limit = psutil.virtual_memory(), memory_bytes()
    if limit >= system.total:
        return system.available
    ours = psutil.Process().memory_info().rss + sum(worker.memory() for worker in workers)
    return min(system.available, limit - ours)


def _fetches(config: Config) -> set[str]:
    """What the first run to need it gets for all later ones: a download, or a backbone's features."""
    data, things = config.data, set()
    name, source = str(data.get("name")), str(data.get("source"))
    is_named = "source" in data and source.replace("-", "").isalnum() and config.data_root is None
    if is_named or name.startswith("avalanche."):
        things.add(f"{name} {source}")
    if backbone := config.model.get("backbone"):
        things.add(f"{backbone} {name} {source} {data.get('path')} {config.tasks}")
    return things
