"""What goes wrong between processes is named for what it is."""

import types

import pytest
import torch
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from processes import started

from crwn_avalanche.avalanche.strategies import hardware

TWO = types.SimpleNamespace(world_size=2)


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), hardware.RankLost),
        (RuntimeError("Read error: Connection reset by peer"), hardware.RankLost),
        (torch.cuda.OutOfMemoryError("CUDA out of memory"), torch.cuda.OutOfMemoryError),
        (RuntimeError("Tensors must be contiguous"), RuntimeError),
    ],
)
def test_only_a_lost_connection_is_a_lost_process(monkeypatch, error, reported):
    def fail(tensor):
        raise error

    monkeypatch.setattr(torch.distributed, "all_reduce", fail)
    with pytest.raises(reported):
        hardware.total(TWO, torch.ones(2))


def test_a_sum_is_one_collective_without_a_barrier(monkeypatch):
    monkeypatch.setattr(torch.distributed, "barrier", None)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor.mul_(2))
    assert hardware.total(TWO, torch.ones(2)).tolist() == [2, 2]


def test_lightning_does_not_kill_the_rank_that_stops_the_others():
    killed = []
    with started("-c", "import time; time.sleep(60)") as other:
        launcher = types.SimpleNamespace(procs=[other])
        watcher = _ChildProcessObserver(0, launcher.procs, sleep_period=0)
        watcher._terminate_all = lambda: killed.append("rank 0")
        hardware.stop_other_ranks(types.SimpleNamespace(strategy=types.SimpleNamespace(launcher=launcher)))
        assert other.wait(10) != 0
        watcher.run()
    assert not killed


def test_a_rank_with_an_unforeseen_error_shows_it_and_waits_for_nobody():
    program = (
        "import atexit; from crwn_avalanche.cli import _program; atexit.register(print, 'orderly');"
        "_program.parse = lambda words: 1 / 0; _program.main([])"
    )
    with started("-c", program, LOCAL_RANK="0") as process:
        printed = process.communicate(timeout=60)[0]
    assert (
        process.returncode == 1 and "ZeroDivisionError" in printed and "orderly" not in printed.splitlines()
    )
