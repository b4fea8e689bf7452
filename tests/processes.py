"""Starting processes and waiting for them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import torch

TIMEOUT = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def started(*arguments, **variables):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **variables,
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        start_new_session=True,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def finished(process):
    """Returns once every process that holds the pipe has gone."""
    printed = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0, printed
    return printed


def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]
