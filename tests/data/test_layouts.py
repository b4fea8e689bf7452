"""Data as people keep it is read rightly, or refused with the cause."""

import unicodedata
import warnings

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
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for file in range(count):
            Image.new("L", (5, 5), 10 * number + file).save(root / folder / f"{file}.png")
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
    with pytest.warns(UserWarning, match="'about 2' in a column of numbers"):
        FolderTasks(listed(text.replace("2.0", "about 2")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a header"),
        ("path,label\n", "lists no images"),
        (CLEAN.replace("label", "species"), "names the columns"),
        (CLEAN.replace("label,task", "class,category"), "Call just one of them label"),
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


def test_folders_that_a_csv_contradicts_are_not_taken_for_classes(tmp_path):
    write(tmp_path, "monday", "tuesday")
    (tmp_path / "monday/labels.csv").write_text("file,label\n0.png,cat\n1.png,cat\n")
    with pytest.warns(UserWarning, match="labels.csv"):
        assert FolderTasks(tmp_path).class_names == ["monday", "tuesday"]
    (tmp_path / "monday/labels.csv").write_text("file,label\n0.png,cat\n1.png,dog\n")
    with pytest.raises(CRWNError, match=r"labels\.csv gives different labels"):
        FolderTasks(tmp_path)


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
    every, some = ImageFolder(tmp_path / "all"), ImageFolder(tmp_path / "some")
    for test, targets in (
        (every, [0, 1, 2]),
        (some, [1, 2]),
        (Subset(ConcatDataset([some, every]), [1, 2, 0]), [2, 0, 1]),
    ):
        data = DatasetTasks(every, test).data
        assert (data.class_names, data.test[0].targets.tolist()) == (["a", "b", "élan"], targets)
    assert DatasetTasks(every, every, class_names=["élan", "b", "a"]).data.test[0].targets.tolist() == [
        2,
        1,
        0,
    ]
    assert DatasetTasks(every, every, class_names=["z", "y", "x"]).data.test[0].targets.tolist() == [0, 1, 2]
    # Where the numbers agree, stored runs on them go on.
    assert DatasetTasks(every, every).data.fingerprint == DatasetTasks([*every], [*every]).data.fingerprint
    every.target_transform = lambda label: label % 2
    assert DatasetTasks(every, every).class_names == ["0", "1"]


def test_classes_that_differ_only_in_case_or_spaces_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"\['Cat', 'cat', 'cat '\] differ only in case or spaces"):
        assert FolderTasks(write(tmp_path, "a/Cat", "a/dog", "b/cat", "c/cat ")).n_classes == 4


def test_tasks_may_have_classes_of_their_own(tmp_path):
    write(tmp_path, "Greek/letter1", "Greek/letter2", "Latin/letter1", "Latin/letter2", "Latin/letter3")
    with pytest.warns(UserWarning, match="gives 3 in all.*own_classes to get 5"):
        FolderTasks(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        data = FolderTasks(tmp_path, own_classes=True).data
    assert data.class_names[1:3] == ["Greek/letter2", "Latin/letter1"]
    assert [sorted(task.targets.tolist()) for task in data.test] == [[0, 1], [2, 3, 4]]
