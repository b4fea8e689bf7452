"""Any source goes with any splitter, and is known by its content."""

import inspect
import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError
from crwn_avalanche._utils import registry
from crwn_avalanche.data import sources
from crwn_avalanche.data.assembly import build_stream
from crwn_avalanche.data.options import Options

X = np.random.default_rng(0).integers(0, 256, (10, 6, 6), dtype=np.uint8)
Y = np.arange(10) % 2

NEW_SOURCE = """
import numpy as np
from crwn_avalanche.data.sources import Subset, reads
from crwn_avalanche.data.sources.arrays import ArraySource

@reads("table", lambda given: str(given).endswith(".table"))
def read_table(path, options):
    rows = np.loadtxt(path)
    return {"all": {"train": Subset.whole(ArraySource(rows[:, 1:], rows[:, 0], options, str(path)))}}
"""


def write(root, names=("cat", "dog"), file="{}.png"):
    for number, (pixels, label) in enumerate(zip(X, Y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / names[label] / file.format(number))
    return root


def everything(task):
    return task.inputs(torch.arange(len(task)))


def test_a_new_source_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "table.py").write_text(NEW_SOURCE)
    np.savetxt(tmp_path / "my.table", np.column_stack([Y, np.arange(10)]))
    monkeypatch.setattr(sources, "__path__", [*sources.__path__, str(tmp_path)])
    monkeypatch.setitem(registry._ENTRIES, "source", registry.registered("source"))
    registry._import_all.cache_clear()
    data = crwn.TransformTasks(tmp_path / "my.table", [None]).data
    del sys.modules[f"{sources.__name__}.table"]
    assert sorted(torch.cat([everything(data.train[0]), everything(data.test[0])])[:, 0]) == list(range(10))


def test_a_new_splitter_works_on_any_source_and_shares_its_copy(tmp_path):
    def fading(base, dark=0.5):
        yield "day", base.splits
        yield "dusk", base.with_transform(lambda images, positions: images * dark)

    options = Options(mean=0, std=1)
    for given in ((X, Y), write(tmp_path)):
        tasks = sources.read_source(given, options)
        data = build_stream("Fading", tasks, options, fading)
        assert torch.equal(everything(data.train[1]), everything(data.train[0]) / 2)
        assert data.train[0].kept is data.train[1].kept and data.train[0].kept.tensor.dtype == torch.uint8
        darker = build_stream("Fading", tasks, options, lambda base: fading(base, 0.1))
        assert darker.fingerprints[0] == data.fingerprints[0] and darker.fingerprint != data.fingerprint


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_become_text(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    data = crwn.FolderTasks(write(tmp_path / odd, (odd, "dog"), odd + "{}.png")).data
    assert [data.name, *data.task_names, data.class_names[0]] == [r"caf\udce9"] * 3
    assert len(data.train[0]) == 8


@pytest.mark.parametrize("path", ["~no-such-user/data", "a" * 5000, "a\0b"], ids=["user", "long", "null"])
def test_an_impossible_path_is_refused(path):
    for build in (crwn.FolderTasks, crwn.NpzTasks, lambda path: crwn.TransformTasks(path, [None])):
        with pytest.raises(CRWNError, match="does not exist"):
            build(path)
    with pytest.raises(CRWNError, match=r"does not exist|MNIST is missing"):
        crwn.RotationMNIST(dataset_root=path, download=False)


def test_shared_options_show_in_a_signature():
    parameters = inspect.signature(crwn.FolderTasks).parameters
    assert parameters["test_size"].default == 0.2 and not {"options", "max_value"} & parameters.keys()
    with pytest.raises(CRWNError, match="max_value"):
        crwn.FolderTasks("photos", max_value=3)
