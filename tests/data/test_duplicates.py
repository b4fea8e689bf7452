"""No copy of a training example reaches a test score unnoticed."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import results_of, write_mnist

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, DatasetTasks, FolderTasks
from crwn_avalanche.avalanche.benchmarks.foreign import ForeignBenchmark
from crwn_avalanche.cli import main

X = np.random.default_rng(0).integers(0, 256, (400, 5, 5), dtype=np.uint8)
Y = np.arange(400) % 2


def pair(*ranges):
    rows = np.concatenate(ranges)
    return X[rows], Y[rows]


def examples(*tasks):
    return [x.numpy().tobytes() for task in tasks for x in task.inputs(torch.arange(len(task)))]


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side_of_the_splits_that_are_made(seed):
    data = DatasetTasks(pair(range(100), range(100)), validation_size=0.25, seed=seed).data
    splits = [examples(*split) for split in (data.train, data.valid, data.test)]
    assert [len(split) for split in splits] == [120, 40, 40]
    assert [len(set(split)) for split in splits] == [60, 20, 20] and len(set().union(*splits)) == 100
    assert data.duplicates == {"test": 0, "valid": 0, "dropped": 0}


def test_copies_stay_on_one_side_across_tasks_and_a_later_task_changes_no_earlier_one():
    tasks = [pair(range(100)), pair(range(149, 49, -1))]
    data = DatasetTasks(tasks).data
    assert not set(examples(*data.train)) & set(examples(*data.test))
    assert [len(task) for task in data.test] == [20, 20]
    assert data.fingerprints[0] == DatasetTasks(tasks[:1]).data.fingerprint
    assert DatasetTasks(tasks, duplicates="keep").data.duplicates["test"] > 10


def test_a_split_that_is_made_follows_one_that_was_given(tmp_path):
    (x, y), (x_test, y_test) = pair(range(50)), pair(range(50, 60))
    np.savez(tmp_path / "a.npz", x=x, y=y, x_test=x_test, y_test=y_test)
    np.savez(tmp_path / "b.npz", x=X[:100], y=Y[:100])
    data = crwn.NpzTasks(tmp_path).data
    assert set(examples(data.test[0])) < set(examples(data.test[1]))
    assert not set(examples(*data.train)) & set(examples(*data.test))


def test_one_copy_moves_little_of_a_split():
    changed = X.copy()
    changed[2] = X[0]
    before, after = (DatasetTasks((x, Y)).data.test for x in (X, changed))
    assert len(set(examples(*before)) - set(examples(*after))) <= 2


def test_one_percent_is_counted_and_more_is_refused_or_dropped():
    train = pair(range(200))
    assert DatasetTasks(train, pair(range(198, 398))).data.duplicates == {"test": 2, "valid": 0, "dropped": 0}
    with pytest.raises(
        CRWNError, match=r"3 of the 200 test .* example 0 of the test .* equals example 197 of"
    ):
        DatasetTasks(train, pair(range(197, 397)))
    data = DatasetTasks(train, pair(range(197, 397)), duplicates="drop").data
    assert data.duplicates == {"test": 0, "valid": 0, "dropped": 3}
    assert examples(*data.test) == examples(*DatasetTasks(train, pair(range(200, 397))).data.test)
    with pytest.raises(CRWNError, match="none is left"):
        DatasetTasks(train, train, duplicates="drop")


def test_a_small_task_is_not_hidden_among_large_ones():
    with pytest.raises(CRWNError, match=r"2 of the 302 test .* task '1' equals example 0 .* task '0'"):
        DatasetTasks([pair(range(50)), pair(range(50, 100))], [pair(range(100, 400)), pair(range(2))])


@pytest.mark.parametrize(
    ("valid", "message"),
    [(slice(0, 9), "valid examples are also train"), (slice(50, 59), "also train or valid")],
)
def test_validation_data_is_neither_training_nor_test_data(tmp_path, valid, message):
    splits = {"train": slice(0, 50), "test": slice(50, 70), "val": valid}
    np.savez(
        tmp_path / "a.npz",
        **{f"{n}_{s}": a[rows] for s, rows in splits.items() for n, a in (("x", X), ("y", Y))},
    )
    with pytest.raises(CRWNError, match=message):
        crwn.NpzTasks(tmp_path)


@pytest.mark.parametrize("test", [X[:4] / 255, X[:4, :, :, None].repeat(3, 3)], ids=["floats", "RGB"])
def test_an_array_of_another_form_holds_the_same_images(test):
    data = DatasetTasks((X, Y), (test, Y[:4]), duplicates="keep").data
    assert data.duplicates["test"] == 4


@pytest.mark.parametrize(
    ("side", "first", "second"), [(5, "png", "bmp"), (300, "png", "tif"), (300, "jpg", "jpg")]
)
def test_a_file_in_another_format_or_with_other_metadata_is_a_copy(tmp_path, side, first, second):
    exif = Image.Exif()
    exif[0x010E] = "saved again"
    for split, rows, suffix, more in (
        ("train", range(4), first, {}),
        ("test", range(3, 6), second, {"exif": exif}),
    ):
        for row in rows:
            (folder := tmp_path / split / str(Y[row])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(X[row]).resize((side, side)).save(folder / f"{row}.{suffix}", **more)
    with pytest.raises(CRWNError, match=rf"1 of the 3 .*test.1.3\.{second} equals .*train.1.3\.{first}"):
        FolderTasks(tmp_path)


def test_a_class_of_held_out_copies_is_refused():
    first = DatasetTasks(pair(range(10)), mean=0, std=1).data.test[0]
    held = (first.inputs(torch.arange(1))[:, 0] * 255).round().byte().numpy()
    with pytest.raises(CRWNError, match="class 2 of task '1' has nothing to train on"):
        DatasetTasks([pair(range(10)), (np.concatenate([held, X[20:30]]), [2, *Y[20:30]])])


def test_data_in_mnists_format_is_checked_too(tmp_path):
    write_mnist(tmp_path, *map(torch.from_numpy, (*pair(range(50), range(50)), *pair(range(40, 60)))))
    with pytest.raises(CRWNError, match="10 of the 20 test"):
        crwn.RotationMNIST(2, dataset_root=tmp_path)
    data = crwn.RotationMNIST(2, dataset_root=tmp_path, duplicates="drop", validation_size=0.2).data
    assert data.duplicates == {"test": 0, "valid": 0, "dropped": 10} and len(data.test[1]) == 10
    assert crwn.RotationMNIST(2, sample=True).data.duplicates == {"test": 0, "valid": 0, "dropped": 0}


def test_the_duplicates_of_a_foreign_benchmark_are_counted():
    theirs = DatasetTasks(pair(range(20)), pair(range(15, 30)), duplicates="keep")
    assert ForeignBenchmark(theirs, "theirs").data.duplicates == {"test": 5, "valid": 0, "dropped": 0}


@pytest.mark.usefixtures("undrawn")
def test_a_run_records_its_duplicates(tmp_path):
    (x_test, y_test), out = pair(range(199, 400)), tmp_path / "run"
    np.savez(tmp_path / "a.npz", x=X[:200], y=Y[:200], x_test=x_test, y_test=y_test)
    data = ["--data=NpzTasks", f"--data.path={tmp_path / 'a.npz'}"]
    assert main(["run", "naive", *data, "--recipe.steps=1", "--report=false", f"--out={out}"]) == 0
    assert results_of(out)["data"]["duplicates"] == {"test": 1, "valid": 0, "dropped": 0}
