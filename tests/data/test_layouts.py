"""Data as people keep it is read rightly, or refused with the cause."""

import functools
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from crwn_avalanche import CRWNError, DatasetTasks, FolderTasks, NpzTasks, SplitClasses

ROWS = [
    (f"my é {n}.png", ["cat", "élan"][n % 2], "ab"[n // 4 % 2], ["train", "test"][n // 8]) for n in range(16)
]
CLEAN = "path,label,task,split\n" + "".join(",".join(row) + "\n" for row in ROWS)


def write(root, *folders, count=3):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for file in range(count):
            pixels = np.random.default_rng([file, *folder.encode()]).integers(0, 256, (5, 5), np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{file}.png")
    return root


@pytest.fixture
def listed(tmp_path):
    for number, row in enumerate(ROWS):
        Image.new("L", (5, 5), number).save(tmp_path / row[0])

    def save(text):
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "labels.csv"

    return save


FORMS = {
    "clean": CLEAN,
    "from Excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", ";;\r\n") + ";;;;\r\n",
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", " , "),
    "a title and a comment": "Image labels\n\n" + CLEAN + "# the end\n",
    "other headings": CLEAN.replace("path,label,task,split", "File Name,Class,Task_ID,Set"),
    "other order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "Windows paths": CLEAN.replace("my", ".\\my"),
    "accents from macOS": unicodedata.normalize("NFD", CLEAN),
    "other split names": CLEAN.replace(",train", ",Training set").replace(",test", ",eval"),
    "splits under any heading": CLEAN.replace("split", "dataset"),
    "paths under any heading": CLEAN.replace("path", "scan"),
    "ids without suffixes": CLEAN.replace("path", "id").replace(".png", ""),
    "more columns": CLEAN.replace("\n", ",12\n").replace("split,12", "split,width"),
    "a column for each class": CLEAN.replace("label", "cat,élan")
    .replace(",cat,a", ",1,0,a")
    .replace(",cat,b", ",1,0,b")
    .replace(",élan,a", ",0,1,a")
    .replace(",élan,b", ",0,1,b"),
    "no header": CLEAN.partition("\n")[2],
    "no header, spaces": CLEAN.partition("\n")[2].replace(",", "  "),
    "no header, tabs": CLEAN.partition("\n")[2].replace(",", "\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_manifest_gives_the_same_however_it_was_saved(listed, form):
    data = SplitClasses(listed(FORMS[form]), mean=0, std=1).data
    assert (data.task_names, data.class_names) == (["a", "b"], ["cat", "élan"])
    for first, task in zip(range(0, 16, 4), (*data.train, *data.test), strict=True):
        assert (task.inputs(torch.arange(4))[:, 0, 0, 0] * 255).round().tolist() == [*range(first, first + 4)]
        assert task.targets.tolist() == [0, 1, 0, 1]


def test_numbers_in_a_manifest_are_whole_however_they_are_written(listed):
    text = CLEAN.replace("cat", "2.0", 1).replace("cat", "02").replace("élan", "1.0E+01")
    assert FolderTasks(listed(text)).class_names == ["2", "10"]
    with pytest.raises(CRWNError, match=r"line 2 .* 'about 2' in a column of numbers"):
        FolderTasks(listed(text.replace("2.0", "about 2")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column of image files"),
        ("path,label\n", "lists no images"),
        (CLEAN.replace("label", "species"), r"no label column, but \['species'\].*label_column"),
        (CLEAN.replace("label,task", "class,category"), "Choose one with label_column"),
        (CLEAN.replace("cat", "", 1), "line 2 .* has no label"),
        (CLEAN.replace("cat", "#N/A", 1), "line 2 .* has no label"),
        (CLEAN.replace("cat", "cat,small", 1), "line 2 .* more cells"),
        (CLEAN.replace("test", "later", 1), "line 10 .* split 'later'"),
        (CLEAN + "gone.png,cat,a,test", "line 18 .* no file"),
        (CLEAN + "my é 0.png,cat,a,test", "lines 2 and 18"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_manifest_is_refused_with_the_line(listed, text, message):
    with pytest.raises(CRWNError, match=message):
        FolderTasks(listed(text))


def test_a_manifests_own_tasks_are_not_split_again(listed):
    with pytest.raises(CRWNError, match="already has the tasks"):
        SplitClasses(listed(CLEAN), order_seed=1)
    with pytest.raises(CRWNError, match="already has the tasks"):
        SplitClasses(listed(CLEAN), 2)
    assert SplitClasses(listed(CLEAN.replace(",b,", "2,b,")), 2).task_names == ["a", "b"]


def test_flat_images_take_their_labels_from_the_csv_beside_them(listed):
    manifest = listed(CLEAN)
    assert FolderTasks(manifest.parent).data.fingerprint == FolderTasks(manifest).data.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        "training_set test_set",
        "seg_train seg_test",
        "TrainData TestData",
        "trainset testset",
        "train eval",
        "train2017 test2017",
    ],
)
def test_splits_under_other_names_are_splits(tmp_path, names):
    train, test = names.split()
    write(tmp_path / "d", f"{train}/a", f"{train}/b")
    data = FolderTasks(write(tmp_path / "d", f"{test}/a", f"{test}/b", count=1)).data
    assert (data.task_names, len(data.train[0]), len(data.test[0])) == (["d"], 6, 2)


def test_a_name_may_hold_a_task_and_a_split_or_only_sound_like_one(tmp_path):
    both = [
        f"{task}_{split}/{label}"
        for task in ("day", "night")
        for split in ("train", "test")
        for label in "ab"
    ]
    assert FolderTasks(write(tmp_path / "both", *both)).task_names == ["day", "night"]
    tasks = ["dev", "stress_test", "train_station"]
    assert FolderTasks(write(tmp_path / "d", *(f"{t}/{c}" for t in tasks for c in "ab"))).task_names == tasks


def test_files_named_like_splits_are_not_trained_on(tmp_path):
    for name in ("training_set", "test_set"):
        np.savez(tmp_path / name, x=np.eye(4), y=[0, 1, 0, 1])
    with pytest.raises(CRWNError, match="sound like splits"):
        NpzTasks(tmp_path)
    assert NpzTasks(tmp_path, task_order=["training_set", "test_set"]).n_experiences == 2


def test_datasets_are_matched_by_their_classes_names(tmp_path):
    decomposed = unicodedata.normalize("NFD", "élan")
    write(tmp_path, "all/a", "all/b", "all/élan", "some/b", f"some/{decomposed}", count=1)
    tasks = functools.partial(DatasetTasks, duplicates="keep")
    every, some = ImageFolder(tmp_path / "all"), ImageFolder(tmp_path / "some")
    for test, targets in (
        (every, [0, 1, 2]),
        (some, [1, 2]),
        (Subset(ConcatDataset([some, every]), [1, 2, 0]), [2, 0, 1]),
    ):
        data = tasks(every, test).data
        assert (data.class_names, data.test[0].targets.tolist()) == (["a", "b", "élan"], targets)
    assert tasks(every, every, class_names=["élan", "b", "a"]).data.test[0].targets.tolist() == [
        2,
        1,
        0,
    ]
    assert tasks(every, every, class_names=["z", "y", "x"]).data.test[0].targets.tolist() == [0, 1, 2]
    # Where the numbers agree, stored runs on them go on.
    assert tasks(every, every).data.fingerprint == tasks([*every], [*every]).data.fingerprint
    every.target_transform = lambda label: label % 2
    assert tasks(every, every).class_names == ["0", "1"]


def test_classes_that_differ_only_in_case_or_spaces_are_refused(tmp_path):
    root = write(tmp_path / "d", "a/Cat", "a/dog", "b/cat", "c/cat ")
    with pytest.raises(CRWNError, match=r"\['Cat', 'cat', 'cat '\] differ only in case or spaces"):
        FolderTasks(root)
    assert FolderTasks(root, check_names=False).n_classes == 4
    assert FolderTasks(write(tmp_path / "letters", "x/A", "y/a")).class_names == ["A", "a"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test1", "where the classes should be"),
        ("cat dog val", "where the classes should be"),
        ("seg_train seg_test", "where the classes should be"),
        ("train/cat train/dog test", "nothing gives the labels"),
        ("day/a day/b test1/a test1/b", "sound like splits"),
    ],
)
def test_a_folder_that_could_be_a_split_is_no_class_and_no_task(tmp_path, folders, message):
    with pytest.raises(CRWNError, match=message):
        FolderTasks(write(tmp_path, *folders.split()))


@pytest.mark.parametrize("classes", ["bus train", "test_tube train", "invalid valid"])
def test_classes_that_only_sound_like_splits_are_classes(tmp_path, classes):
    assert FolderTasks(write(tmp_path, *classes.split())).class_names == classes.split()


def test_without_test_data_the_validation_data_is_tested_on(tmp_path):
    write(tmp_path, "train/a", "train/b", count=10)
    write(tmp_path, "val/a", "val/b")

    def sizes(**options):
        data = FolderTasks(tmp_path, **options).data
        return [split and len(split[0]) for split in (data.train, data.valid, data.test)]

    assert sizes() == [20, None, 6]
    assert sizes(validation_size=0.1) == [18, 2, 6]
    assert sizes(infer_splits=False) == [16, 6, 4]


def test_tasks_may_have_classes_of_their_own(tmp_path):
    write(tmp_path, "Greek/letter1", "Greek/letter2", "Latin/letter1", "Latin/letter2", "Latin/letter3")
    with pytest.raises(CRWNError, match=r"own_classes to get 5 classes. If they are the same 3"):
        FolderTasks(tmp_path)
    data = FolderTasks(tmp_path, own_classes=True).data
    assert data.class_names[1:3] == ["Greek/letter2", "Latin/letter1"]
    assert [sorted(task.targets.tolist()) for task in data.test] == [[0, 1], [2, 3, 4]]
