import os
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import write_mnist

from crwn_avalanche.data.mnist import SAMPLE, read_mnist

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_download(monkeypatch, tmp_path_factory):
    """No test reads the user's cache or reaches the real mirror."""
    empty = tmp_path_factory.getbasetemp() / "nothing"
    monkeypatch.setenv("CRWN_CACHE", str(empty / uuid.uuid4().hex))
    monkeypatch.setenv("CRWN_MNIST_URL", empty.as_uri())


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """513 training and 129 test digits: with batches of 128, both end in a batch of one."""
    root = tmp_path_factory.mktemp("tiny")
    train, test = read_mnist(SAMPLE)
    write_mnist(root, train.images[:513], train.labels[:513], test.images[:129], test.labels[:129])
    return root


@pytest.fixture(scope="session")
def mnist_root():
    if not os.environ.get("CRWN_MNIST_ROOT"):
        pytest.skip("set CRWN_MNIST_ROOT to a folder that holds MNIST/raw")
    return Path(os.environ["CRWN_MNIST_ROOT"]).absolute()
