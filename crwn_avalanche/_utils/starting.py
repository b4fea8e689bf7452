"""A quick start for a command, most of which is the import of torch, Avalanche and Lightning. Needs no torch."""

import contextlib
import gc
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_LAUNCHED = ("LOCAL_RANK", "NODE_RANK", "MASTER_PORT", "SLURM_", "LSB_", "OMPI_", "PMI_")
_waiting: list[tuple[dict[str, str], list[subprocess.Popen]]] = []


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Keep the garbage collector from walking, now and later, through the million objects of the libraries."""
    if "torch" in sys.modules or not gc.isenabled():  # a program of the user's, with garbage of its own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def other_ranks_started(processes: int) -> Iterator[None]:
    """Start this command again for the other ranks now, unless a launcher has a say.

    Lightning would do so only once this process has imported everything, and then wait as long again for them.
    """
    if processes < 2 or "torch" in sys.modules or any(name.startswith(_LAUNCHED) for name in os.environ):
        yield
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "NODE_RANK": "0",
        "WORLD_SIZE": str(processes),
    }
    spec = sys.modules["__main__"].__spec__
    command = [sys.executable, *(["-m", spec.name] if spec else sys.argv[:1]), *sys.argv[1:]]
    children: list[subprocess.Popen] = []
    _waiting.append((shared, children))
    try:
        for rank in range(1, processes):
            children.append(subprocess.Popen(command, env={**os.environ, **shared, "LOCAL_RANK": str(rank)}))
        yield
    finally:
        if _waiting:  # the run ended before they could join it
            _waiting.clear()
            for child in children:
                child.kill()
                child.wait()


def hand_over(launcher: Any) -> None:
    """Let Lightning's launcher take the ranks that are under way for its own, and watch over them."""

    def adopt() -> None:
        shared, children = _waiting.pop()
        os.environ.update(shared, LOCAL_RANK="0")
        launcher.procs += children

    if _waiting:
        launcher._call_children_scripts = adopt
