"""Running jobs on a Dask cluster, each thread of which watches over one worker process.

This uses Dask's client directly. joblib's backend for it would run the jobs in this process if the cluster has one
thread, and would wait for ever on a job that Dask has given up.
"""

import concurrent.futures
import functools
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import distributed

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.jobs.pool import Pool, show
from crwn_avalanche.experiments.jobs.worker import Request, run_in_worker
from crwn_avalanche.experiments.terminal import say

_CONNECT_SECONDS = 5


class Cluster(Pool):
    """Runs jobs on the workers of the Dask scheduler at ``address``.

    Args:
        jobs: At most so many at once. By default one on each thread of the cluster.
    """

    def __init__(self, address: str, jobs: int | None = None) -> None:
        super().__init__(jobs)
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise CRWNError(
                f"cannot reach a Dask scheduler at {address} ({error}). Start one with `dask scheduler`, and "
                "give its address as tcp://HOST:PORT."
            ) from None
        self._address = address
        self._client.subscribe_topic(self._command.id, lambda event: show(event[1]))
        threads = sum(self._client.nthreads().values())
        say(
            f"The cluster has {counted(threads, 'thread')}."
            if threads
            else "Waiting for the cluster's first worker."
        )

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def width(self, configs: Sequence[Config], most: int) -> int:
        return self._asked or most  # Dask queues the rest, and can grow an adaptive cluster to fit them

    def _executor(self, width: int) -> concurrent.futures.Executor:
        return self._client.get_executor(pure=False)

    def _submit(self, executor: concurrent.futures.Executor, request: Request) -> Future:
        return executor.submit(_run_on_dask, request)

    def _outcome(self, future: Future) -> Any:
        if future.cancelled():
            raise CRWNError(f"lost the scheduler at {self._address}. The same command continues the work.")
        if isinstance(error := future.exception(), distributed.KilledWorker):
            return CRWNError("Dask gave it up, after several of its workers died while they had it")
        if error:
            return CRWNError(f"Dask could not run it ({type(error).__name__}: {error})")
        return super()._outcome(future)


def _run_on_dask(request: Request) -> bytes:
    """Run a job from a thread of a Dask worker, for as long as the scheduler expects it from there."""
    multiprocessing.current_process().daemon = False  # Dask's default would forbid it to start a process
    host, client = distributed.get_worker(), distributed.get_client()
    key = host.get_current_task()

    # Dask cannot interrupt a running task, and merely forgets it when its command is stopped or killed.
    @functools.lru_cache(1)
    def is_expected(second: int) -> bool:
        return key in client.processing([host.address])[host.address]

    report = functools.partial(host.log_event, request.command.id)
    return run_in_worker(request, report, lambda: is_expected(int(time.monotonic())))
