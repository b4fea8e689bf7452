import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from support import results_of, same_state

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, FolderTasks
from crwn_avalanche.cli import main
from crwn_avalanche.data.sources.files import ImageFiles

TASKS = {"task 2": ["cat", "élan"], "task 10": ["cat", "dog", "train"]}


def write(root, pattern="{task}/{label}", splits=("",), tasks=TASKS, count=5):
    draws = np.random.default_rng(0)
    for task, labels in tasks.items():
        for split in splits:
            for label in labels:
                folder = root / pattern.format(task=task, split=split, label=label)
                folder.mkdir(parents=True, exist_ok=True)
                for number in range(count):
                    Image.fromarray(draws.integers(0, 256, (6, 8), np.uint8)).save(folder / f"{number}.png")
    return root


def everything(task):
    return task.inputs(torch.arange(len(task)))


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "photos")


def test_tasks_and_classes_keep_their_names(root):
    data = FolderTasks(root).data
    assert (data.name, data.input_shape) == ("photos", (1, 6, 8))
    assert (data.task_names, data.class_names) == (["task 2", "task 10"], ["cat", "dog", "train", "élan"])
    assert [task.targets.unique().tolist() for task in data.train] == [[0, 3], [0, 1, 2]]
    assert data.preprocessing == {"shape": [1, 6, 8], "mean": [0.1307], "std": [0.3081]}
    assert [len(task) for task in (*data.train, *data.test)] == [8, 12, 2, 3]


def test_split_folders_may_lie_above_or_below_the_tasks(tmp_path):
    below = FolderTasks(write(tmp_path / "a", "{task}/{split}/{label}", ["train", "test", "val"])).data
    above = FolderTasks(write(tmp_path / "b", "{split}/{task}/{label}", ["Train", "Test", "Valid"])).data
    assert below.fingerprint == above.fingerprint
    assert [len(task) for task in (*below.train, *below.test, *below.valid)] == [10, 15] * 3
    first = np.array(Image.open(tmp_path / "a/task 2/test/cat/0.png"))
    assert torch.equal(below.test[0][0][0][0], (torch.from_numpy(first).float() / 255 - 0.1307) / 0.3081)


def test_a_folder_of_classes_is_one_task(root):
    assert FolderTasks(root / "task 2").task_names == ["task 2"]


def test_held_out_data_is_stratified_and_the_test_data_ignores_the_seed(tmp_path):
    root = write(tmp_path, count=10)
    one, other = (FolderTasks(root, validation_size=0.25, seed=seed).data for seed in (0, 1))
    assert one.valid[0].targets.bincount().tolist() == [2, 0, 0, 2]
    parts = torch.cat([everything(split[0]) for split in (one.train, one.valid, one.test)])
    assert len(parts.unique(dim=0)) == len(parts) == 20
    assert torch.equal(everything(one.test[0]), everything(other.test[0]))
    assert one.fingerprint != other.fingerprint


def test_order_and_labels_can_be_chosen(root):
    benchmark = FolderTasks(root, task_order=["task 10", "task 2"], return_task_id=False)
    assert [(each.task_name, each.task_label) for each in benchmark.train_stream] == [
        ("task 10", 0),
        ("task 2", 0),
    ]


def test_accents_from_macos_name_the_same_class(tmp_path):
    tasks = {"a": ["élan", "b"], "b": [unicodedata.normalize("NFD", "élan"), "b"]}
    assert FolderTasks(write(tmp_path, tasks=tasks)).class_names == ["b", "élan"]


def test_mixed_sizes_and_modes_take_the_typical_shape(root):
    Image.new("RGB", (100, 300), "red").save(root / "task 2/cat/big one.JPG")
    (root / "task 2/cat/.DS_Store").touch()
    data = FolderTasks(root, mean=0, std=1).data
    assert data.input_shape == (3, 6, 8)
    colours = torch.cat([everything(data.train[0]), everything(data.test[0])]).mean((2, 3))
    assert ((colours - torch.tensor([1.0, 0, 0])).abs().amax(1) < 0.02).sum() == 1
    assert FolderTasks(root, size=[4, 5], channels=1).data.train[0][0][0].shape == (1, 4, 5)


@pytest.mark.parametrize(
    ("options", "size", "shrunk_from"),
    [
        ({}, (6, 8), None),
        ({"max_size": 4}, (3, 4), (6, 8)),
        ({"max_size": 2, "min_size": 3}, (3, 4), (6, 8)),
        ({"max_size": 2, "min_size": 224}, (6, 8), None),
        ({"size": 2, "min_size": 3}, (2, 2), None),
    ],
    ids=str,
)
def test_the_default_size_lies_within_its_limits_and_says_if_it_shrinks(root, options, size, shrunk_from):
    data = FolderTasks(root, **options).data
    assert (data.input_shape[1:], data.shrunk_from) == (size, shrunk_from)


def test_the_fingerprint_follows_the_data_and_not_its_place(root, tmp_path):
    before = FolderTasks(root).data.fingerprint
    assert (
        FolderTasks(shutil.copytree(root, tmp_path / "moved"), memory_mb=0, seed=3).data.fingerprint == before
    )
    assert FolderTasks(root, size=5).data.fingerprint != before
    Image.new("L", (8, 6)).save(root / "task 10/dog/3.png")
    assert FolderTasks(root).data.fingerprint != before


@pytest.mark.parametrize("size", [None, 5])
def test_kept_data_is_not_read_again_and_streamed_data_equals_it(root, monkeypatch, size):
    kept, streamed = (FolderTasks(root, size=size, memory_mb=budget).data for budget in (1, 0))
    reads, read = [], ImageFiles.read
    monkeypatch.setattr(
        ImageFiles, "read", lambda files, rows, shape: reads.extend(rows) or read(files, rows, shape)
    )
    rows = torch.tensor([7, 0, 7])
    expected = kept.train[1].inputs(rows)
    assert not reads
    # As a loader's spawned worker gets it.
    assert torch.equal(pickle.loads(pickle.dumps(streamed.train[1])).inputs(rows), expected)
    assert len(reads) == 3


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("loose.png", r"loose\.png is in no class"),
        ("task 2/loose.png", r"loose\.png.*different layouts"),
        ("task 2/cat/more/x.png", r"x\.png: it lies too deep"),
        ("task 2/test/cat/x.png", r"x\.png.*different layouts"),
        ("task 3/test/cat/x.png", "'task 3' has no training data"),
        ("task 3/cat/x.png", "'task 3' has one example of each class"),
    ],
)
def test_a_file_out_of_place_is_named(root, stray, message):
    (root / stray).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 6)).save(root / stray)
    with pytest.raises(CRWNError, match=message):
        FolderTasks(root)


@pytest.mark.parametrize("name", ["broken.png", "photo.HEIC"])
def test_an_unreadable_picture_stops_even_streamed_data_at_once(root, name):
    (root / "task 10/dog" / name).write_bytes(b"something else")
    with pytest.raises(CRWNError, match=name):
        FolderTasks(root, memory_mb=0)


def test_other_mistakes_in_a_layout(tmp_path):
    with pytest.raises(CRWNError, match="no images"):
        FolderTasks(tmp_path)
    with pytest.raises(CRWNError, match="does not exist"):
        FolderTasks(tmp_path / "nowhere")
    with pytest.raises(CRWNError, match="where the classes should be"):
        FolderTasks(write(tmp_path / "a", "{label}/{split}", ["train", "test"]))
    root = write(tmp_path / "b", "{task}/{split}/{label}", ["train", "test"])
    (root / "task 2/test/cat").rename(root / "task 2/test/cats")
    with pytest.raises(CRWNError, match="'cats', but the training data of task 'task 2' does not"):
        FolderTasks(root)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": [1, 2, 3]},
        {"size": 100_000},
        {"channels": 2},
        {"std": 0},
        {"mean": [0.5, 0.5, 0.5]},
        {"test_size": 1},
        {"validation_size": -0.1},
        {"task_order": ["task 3"]},
        {"class_names": ["cat", "dog"]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(root, options):
    with pytest.raises(CRWNError, match=next(iter(options))):
        FolderTasks(root, **options)


def test_pngs_of_rotation_mnist_train_exactly_as_the_built_in_stream(tiny_root, tmp_path):
    built_in = crwn.RotationMNIST(2, dataset_root=tiny_root, angles=[0, 40])
    for split in ("train", "test"):
        for name, task in zip(built_in.task_names, getattr(built_in.data, split), strict=True):
            images = ((everything(task)[:, 0] * 0.3081 + 0.1307) * 255).round().byte().numpy()
            for number, label in enumerate(task.targets.tolist()):
                folder = tmp_path / name / split / str(label)
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[number]).save(folder / f"{number}.png")
    results = []
    for benchmark in (built_in, FolderTasks(tmp_path)):
        model = crwn.FlyNet(expansion=2)
        crwn.CRWN(model=model, train_steps=10, evaluator=None).train(benchmark.train_stream)
        test = benchmark.data.test[1]
        results.append((model(everything(test), 1).tolist(), test.targets.tolist(), model.metadata))
    assert results[0] == results[1]


@pytest.mark.usefixtures("undrawn")
def test_a_run_is_extended_by_a_new_folder(root, tmp_path, capsys):
    def run(out, *flags):
        data = ["--data=FolderTasks", f"--data.path={root}", "--recipe.steps=3", "--report=false"]
        return main(["run", "naive", "--strategy=CRWN", "--model=NeuroModNet", *data, f"--out={out}", *flags])

    parts, whole = tmp_path / "parts", tmp_path / "whole"
    assert run(parts) == 0
    write(root, tasks={"task 1": ["cat", "dog"]})
    assert run(parts, "--resume") == 1
    assert "'task 1' stands where it learned 'task 2'" in capsys.readouterr().err
    (root / "task 1").rename(root / "task 11")
    assert run(parts, "--resume") == run(whole) == 0
    assert results_of(parts, timings=False) == results_of(whole, timings=False)
    assert same_state(crwn.load(parts), crwn.load(whole)) and crwn.load(parts).task_labels == [0, 1, 2]
    write(root, tasks={"task 2": ["cat"]}, count=6)
    assert run(parts, "--resume") == 1 and "the examples" in capsys.readouterr().err


def test_training_on_other_data_spares_the_old_tasks_or_is_refused(root, tmp_path):
    def train(experience):
        crwn.CRWN(model=model, train_steps=3, evaluator=None).train(experience)

    model = crwn.FlyNet((1, 6, 8), 5)
    train(FolderTasks(root).train_stream)
    before = crwn.predict(model, root / "task 2", "task 2")
    write(root, tasks={"task 11": ["ant", "cat"]})  # the new class moves every other one's output
    train(FolderTasks(root).train_stream[-1])
    assert crwn.predict(model, root / "task 2", "task 2") == before
    assert {each.class_name for each in crwn.predict(model, root, "task 11")} <= {"ant", "cat"}
    with pytest.raises(CRWNError, match=r"'task 2'\) from other data"):
        train(FolderTasks(root / "task 11").train_stream)
    with pytest.raises(CRWNError, match=r"mean \[0.5\].*but the model has learned from"):
        train(FolderTasks(root, mean=0.5).train_stream[-1])
