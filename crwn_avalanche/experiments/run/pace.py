"""How often a long stream writes what grows with its length."""

import contextlib
import time
from collections.abc import Iterator

SHORT_STREAM = 100  # tasks, after each of which everything is written
_PATIENCE = 20


class Pace:
    """Keeps a job to a twentieth of a run's time, so that the cost for each task stays the same.

    A run that is killed loses at most one task and what it did in twenty times the job's duration.
    """

    def __init__(self) -> None:
        self._next = 0.0

    def due(self) -> bool:
        return time.perf_counter() >= self._next

    @contextlib.contextmanager
    def doing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        end = time.perf_counter()
        self._next = end + _PATIENCE * (end - start)
