import io
import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from support import write_mnist

from crwn_avalanche.data.mnist import SAMPLE, read_mnist

pytest_plugins = ["economies"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A worker imports the libraries again, so commands use workers only where a test asks for them with --jobs.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"


def pytest_xdist_auto_num_workers(config):
    """The whole suite is shared among the cores. For chosen tests, more processes cost more than they save."""
    chosen = config.args_source is config.ArgsSource.ARGS or config.option.keyword
    return 0 if chosen else min(os.cpu_count() or 1, 4)


@pytest.fixture(autouse=True)
def no_download(monkeypatch, tmp_path_factory):
    """No test reads the user's cache or reaches the real mirror."""
    empty = tmp_path_factory.getbasetemp() / "nothing"
    monkeypatch.setenv("CRWN_CACHE", str(empty / uuid.uuid4().hex))
    monkeypatch.setenv("CRWN_MNIST_URL", empty.as_uri())


@pytest.fixture
def undrawn(monkeypatch):
    """A report's figures are built but not painted, and a run leaves out its picture for TensorBoard."""
    from crwn_avalanche.experiments.run import events
    from crwn_avalanche.report import style

    blank = io.BytesIO()
    Image.new("L", (1, 1)).save(blank, "png")
    monkeypatch.setattr(style, "render", lambda figure, kind: blank.getvalue())
    monkeypatch.setattr(style, "label_points", lambda *arguments: None)
    monkeypatch.setattr(events, "accuracy_matrix_figure", lambda *arguments: None)
    for module in (style, events):
        monkeypatch.setattr(module, "to_pixels", lambda figure: np.zeros((3, 2, 2), "uint8"))


def first_digits(root, training, tests):
    train, test = read_mnist(SAMPLE)
    write_mnist(root, *(part[:training] for part in train), *(part[:tests] for part in test))
    return root


@pytest.fixture(scope="session")
def few_root(tmp_path_factory):
    """65 training and 65 test digits, for tests that need no accuracy."""
    return first_digits(tmp_path_factory.mktemp("few"), 65, 65)


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """513 training and 129 test digits: with batches of 128, both end in a batch of one."""
    return first_digits(tmp_path_factory.mktemp("tiny"), 513, 129)


@pytest.fixture(scope="session")
def mnist_root():
    if not os.environ.get("CRWN_MNIST_ROOT"):
        pytest.skip("set CRWN_MNIST_ROOT to a folder that holds MNIST/raw")
    return Path(os.environ["CRWN_MNIST_ROOT"]).absolute()
