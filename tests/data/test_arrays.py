import functools
import gc
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from crwn_avalanche import CRWNError, DatasetTasks, NpzTasks
from crwn_avalanche.data.loading import KeptTask

X = np.random.default_rng(0).integers(0, 256, (12, 6, 7, 3), dtype=np.uint8)
Y = np.arange(12) % 3
FIRST = X.transpose(0, 3, 1, 2)
EXPECTED = (torch.from_numpy(FIRST).float() / 255 - 0.1307) / 0.3081

# For data that is its own test data, so that nothing is held out of it.
Whole = functools.partial(DatasetTasks, duplicates="keep")


def everything(task):
    return task.inputs(torch.arange(len(task)))


FORMS = {
    "uint8, channels last": (X, Y),
    "uint8, channels first": (FIRST, Y),
    "float in [0, 1]": (X / 255, Y),
    "float to 255": (FIRST.astype(np.float32), Y),
    "int64": (X.astype(np.int64), Y),
    "uint16, big-endian": ((X.astype(np.uint16) * 257).astype(">u2"), Y),
    "Fortran order": (np.asfortranarray(X), Y),
    "labels as text": (X, Y.astype(str)),
    "labels as bytes": (X, Y.astype("S")),
    "labels as floats in a column": (X, Y[:, None].astype(float)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_form_of_an_npz_gives_the_same_task(tmp_path, form, save):
    x, y = FORMS[form]
    save(tmp_path / "my data.npz", x_train=x, y_train=y, test_images=x[:3], test_labels=y[:3])
    for budget in (0, 1):
        data = NpzTasks(tmp_path / "my data.npz", memory_mb=budget, duplicates="keep").data
        assert torch.equal(data.train[0].inputs(torch.tensor([11, 2, 2])), EXPECTED[[11, 2, 2]])
        assert torch.equal(everything(data.test[0]), EXPECTED[:3])
        assert data.train[0].targets.tolist() == Y.tolist()
        assert (data.task_names, data.class_names) == (["my data"], ["0", "1", "2"])


@pytest.mark.parametrize(
    "data",
    [
        (torch.from_numpy(X), torch.from_numpy(Y)),
        ((torch.from_numpy(FIRST) / 255).requires_grad_(), Y.tolist()),
        (list(X), Y.astype(object)),
        TensorDataset(torch.from_numpy(FIRST), torch.from_numpy(Y)),
        Subset(TensorDataset(torch.from_numpy(FIRST) / 255, torch.from_numpy(Y)), range(12)),
        [(Image.fromarray(x), str(y), "more") for x, y in zip(X, Y, strict=True)],
    ],
)
def test_tensors_and_datasets_give_the_same_task(data):
    task = Whole([data], [data]).data.train[0]
    assert torch.equal(everything(task), EXPECTED)
    assert task.targets.tolist() == Y.tolist()


def test_one_task_needs_no_list():
    samples = list(zip(X, Y, strict=True))
    for data in ((X, Y), [X, Y], Subset(samples, range(12)), samples):
        assert torch.equal(everything(Whole(data, data).data.train[0]), EXPECTED)
    assert DatasetTasks([(X, Y), (X, Y)]).task_names == ["0", "1"]


def test_tasks_may_differ_in_classes_size_and_channels():
    benchmark = DatasetTasks({"z": (X, Y * 5), "a": (X[:8, :5, :5, 0], ["owl", "10"] * 4)})
    assert (benchmark.task_names, benchmark.class_names) == (["z", "a"], ["0", "5", "10", "owl"])
    assert [part.classes_in_this_experience for part in benchmark.train_stream] == [[0, 1, 2], [2, 3]]
    assert everything(benchmark.data.train[1]).shape == (6, 3, 6, 7)


def test_integer_labels_count_along_class_names():
    data = Whole((X, Y + 1), (X, Y + 1), class_names=["z", "y", "x", "w"]).data
    assert data.train[0].targets.tolist() == (Y + 1).tolist()


def test_features_and_normalised_images_are_left_alone():
    for values in (torch.randn(12, 5) * 100, EXPECTED):
        data = Whole((values, Y), (values, Y)).data
        assert torch.equal(everything(data.train[0]), values)
        assert data.preprocessing["pixels"] is False


def test_options_settle_what_is_ambiguous():
    values = X[:, :3] // 16 * 1.0
    data = Whole((values, Y), (values, Y), channels_last=True, max_value=16, mean=0, std=1).data
    assert torch.equal(everything(data.train[0]), torch.from_numpy(values).permute(0, 3, 1, 2).float() / 16)


def test_a_random_dataset_keeps_one_draw_for_each_example():
    class Noisy:
        def __len__(self):
            return 12

        def __getitem__(self, row):
            return torch.rand(4) + np.random.rand(), row % 2

    state = torch.get_rng_state()
    kept, streamed, other = (
        DatasetTasks(Noisy(), **each).data for each in ({}, {"memory_mb": 0}, {"seed": 1})
    )
    assert torch.equal(streamed.train[0].inputs(torch.tensor([5, 1])), everything(kept.train[0])[[5, 1]])
    assert len(everything(kept.train[0]).unique(dim=0)) == 10
    assert kept.fingerprint == streamed.fingerprint != other.fingerprint
    assert torch.equal(state, torch.get_rng_state())


def test_the_fingerprint_follows_values_and_labels():
    changed = X.copy()
    changed[-1, -1, -1, -1] ^= 1
    assert len({DatasetTasks(pair).data.fingerprint for pair in ((X, Y), (changed, Y), (X, Y[::-1]))}) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:5]), "5 labels"),
        ((X[:0], Y[:0]), "no examples"),
        ((X, np.eye(3)[Y]), "one-hot"),
        ((X, Y / 2), "label 1 .* is 0.5"),
        ((X, [None, *Y[1:]]), "whole numbers or all be text"),
        ((X, Y * 0), "at least two classes"),
        ((X[:, :3], Y), "channels_last"),
        ((X * 1.5, Y), "max_value"),
        ((X // 16 * 1.0, Y), "max_value"),
        ((np.where(np.arange(12)[:, None] == 7, np.nan, 0.0), Y), "example 7 .* NaN"),
        ((X[None].repeat(12, 0), Y), "vectors or images"),
        ((X.astype(str), Y), "must hold numbers"),
        ([(X, Y), (EXPECTED, Y)], "negative values"),
        ([(X, Y), (X.reshape(12, -1), Y)], r"shape \(126,\)"),
        (Subset(X, range(12)), "must be a pair"),
        (iter(X), "dataset with a length"),
        ({}, "no tasks"),
    ],
)
def test_bad_data_is_refused_with_the_cause(data, message):
    with pytest.raises(CRWNError, match=message):
        DatasetTasks(data)


def test_mismatched_arguments():
    with pytest.raises(CRWNError, match=r"test has \['b'\]"):
        DatasetTasks({"a": (X, Y)}, {"b": (X, Y)})
    with pytest.raises(CRWNError, match="Did you mean 'test_size'"):
        DatasetTasks((X, Y), testsize=0.1)


def test_tasks_come_from_several_files_or_from_an_array(tmp_path):
    (tmp_path / "files").mkdir()
    np.savez(tmp_path / "files/day10.npz", x=X[:6], y=Y[:6])
    np.savez(tmp_path / "files/day9.npz", X=X[6:], labels=Y[6:])
    np.savez(tmp_path / "one.npz", x=X, y=Y, task=["day10"] * 6 + ["day9"] * 6, notes=[1])
    one = NpzTasks(tmp_path / "one.npz").data
    several = NpzTasks(tmp_path / "files").data
    assert one.task_names == several.task_names == ["day9", "day10"]
    assert torch.equal(everything(one.train[0]), everything(several.train[0]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": X, "arr_1": Y}, "arr_0"),
        ({"x": X, "y": Y, "x_test": X}, "lacks inputs or labels"),
        ({"x": X, "x_train": X, "y": Y}, "mean the same"),
        ({"x": X, "y": Y.astype(object)}, "never unpickled"),
        ({"x": X, "y": Y, "is_test": Y == 0}, "may say which examples are held out"),
        ({"x": X, "y": Y, "group": ["train", "test"] * 6}, "may say which examples are held out"),
        ({"x": X, "y": Y, "task": Y[:3]}, "3 values for 12"),
        ({"x": X, "y": Y, "task": Y, "x_test": X, "y_test": Y}, "some splits only"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(CRWNError, match=rf"bad\.npz.*{message}"):
        NpzTasks(tmp_path / "bad.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_named(tmp_path, save):
    path = tmp_path / "bad.npz"
    save(path, x=X, y=Y)
    content = path.read_bytes()
    for damaged in (content[:900], content[:900] + b"????" + content[904:]):
        path.write_bytes(damaged)
        with pytest.raises(CRWNError, match=r"cannot read .*bad\.npz"):
            NpzTasks(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_npz_is_never_loaded_whole_and_leaves_no_files(tmp_path, monkeypatch, save):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x = np.zeros((8000, 64, 64), np.uint8)
    x[:, 0, :2] = np.column_stack(np.divmod(np.arange(len(x)), 256))
    save(tmp_path / "large.npz", x=x, y=np.arange(len(x)) % 2)
    tracemalloc.start()
    data = NpzTasks(tmp_path / "large.npz", memory_mb=1).data
    gc.collect()
    assert data.train[0].inputs(torch.arange(64)).shape == (64, 1, 64, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert not isinstance(data.train[0], KeptTask)  # tracemalloc does not see what torch keeps
    del data
    assert [path.name for path in tmp_path.iterdir()] == ["large.npz"]
