"""What goes wrong between processes is named for what it is."""

import types

import pytest
import torch

from crwn_avalanche.strategies import hardware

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
