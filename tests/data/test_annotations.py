"""Labels and splits that lie beside the images are used, or the data is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from crwn_avalanche import CRWNError, FolderTasks
from crwn_avalanche.data.labelled import read_labelled
from crwn_avalanche.data.preprocessing import Preprocessing

PREPROCESSING = Preprocessing((1, 2, 2), (0.5,), (0.5,))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(images, **tables):
    """Make ``d`` with these images, and a text file for each of ``tables``, whose lines are split at ``;;``."""
    for number, name in enumerate(images.split()):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 10 * number).save(Path("d", name), "PNG")
    for name, text in tables.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(text.replace(";;", "\n"))


def read(path="d", **options):
    """For each ``task/split``, its files' stems and their labels, as in ``"1:cat 2:dog"``."""
    return {
        f"{task}/{split}": " ".join(
            f"{Path(f).stem}:{label}" for f, label in zip(own.files, own.labels, strict=True)
        )
        for task, splits in read_labelled(path, PREPROCESSING, **options).items()
        for split, own in splits.items()
    }


def jsonl(*rows):
    return ";;".join(json.dumps({"file_name": name, "label": label}) for name, label in rows)


FLAT, CLASSES = "1.png 2.png 3.png", "cat/1.png cat/3.png dog/2.png"
SPLIT = {"d/train": "1:cat 2:dog", "d/test": "3:cat"}
UNSPLIT = {"d/train": "1:cat 2:dog 3:cat"}
LAYOUTS = {
    "Hugging Face shards": (
        "train/a/1.png train/a/2.png test/b/3.png",
        {
            "train/metadata.jsonl": jsonl(("a/1.png", "cat"), ("a/2.png", "dog")),
            "test/metadata.jsonl": jsonl(("b/3.png", ["cat"])),
        },
        SPLIT,
    ),
    "shards of one class each": (
        "a/1.png b/2.png a/3.png",
        {"metadata.csv": "file_name,label;;a/1.png,cat;;b/2.png,dog;;a/3.png,cat"},
        UNSPLIT,
    ),
    "Roboflow": (
        "train/1.png train/2.png valid/3.png",
        {
            "train/_classes.csv": "filename, cat, dog;;1.png, 1, 0;;2.png, 0, 1",
            "valid/_classes.csv": "filename, cat, dog;;3.png, 1, 0",
        },
        SPLIT,
    ),
    "letters, with a column Y": (
        FLAT,
        {"t.csv": "file,X,Y,Z;;1.png,1,0,0;;2.png,0,1,0;;3.png,0,0,1"},
        {"t/train": "1:X 2:Y 3:Z"},
    ),
    "numbers from a spreadsheet": (
        FLAT,
        {"t.csv": "id;cat;dog\n1.0;1,0;0\n2.0;0;1E+00\n3.0;1;0"},
        {"t/train": "1:cat 2:dog 3:cat"},
    ),
    "Kaggle": (
        "train/1.png train/2.png test/1.png",
        {
            "train.csv": "id,label;;1,cat;;2,dog",
            "test.csv": "id,site;;1,x",
            "sample_submission.csv": "id,label;;1,dog",
        },
        {"d/train": "1:cat 2:dog"},
    ),
    "a table for each split": (
        "images/1.png images/2.png images/3.png",
        {"train.csv": "image,label;;1.png,cat;;2.png,dog", "test.csv": "image,label;;3.png,cat"},
        SPLIT,
    ),
    "labels and lists apart": (
        FLAT,
        {"labels.txt": "1.png cat;;2.png dog;;3.png cat", "train.txt": "1.png;;2.png", "val.txt": "3.png"},
        SPLIT,
    ),
    "Food-101": (
        "images/cat/1.png images/dog/2.png images/cat/3.png",
        {
            "meta/train.txt": "cat/1;;dog/2",
            "meta/test.txt": "cat/3",
            "meta/test.json": '{"cat": ["cat/3"]}',
            "meta/labels.txt": "Cat;;Dog",
        },
        {"images/train": "1:cat 2:dog", "images/test": "3:cat"},
    ),
    "a list of the test images alone": (CLASSES, {"test_list.txt": "cat/3.png"}, SPLIT),
    "a split beside each path": (
        CLASSES,
        {"parts.txt": "cat/1.png train;;dog/2.png train;;cat/3.png test"},
        SPLIT,
    ),
    "DomainNet": (
        "art/bus/1.png art/train/2.png art/bus/3.png real/bus/4.png",
        {
            "art_train.txt": "art/bus/1.png 0;;art/train/2.png 1",
            "art_test.txt": "art/bus/3.png 0",
            "real_train.txt": "real/bus/4.png 0",
        },
        {"art/train": "1:bus 2:train", "art/test": "3:bus", "real/train": "4:bus"},
    ),
    "a table in each task": (
        "day/1.png day/2.png night/3.png",
        {"day/labels.csv": "file,label;;1.png,cat;;2.png,dog", "night/labels.csv": "file,label;;3.png,cat"},
        {"day/train": "1:cat 2:dog", "night/train": "3:cat"},
    ),
    "Tiny ImageNet": (
        "train/n01/images/n01_0.JPEG train/n02/images/n02_0.JPEG val/images/val_0.JPEG "
        "val/images/val_1.JPEG test/images/test_0.JPEG",
        {
            "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t10\t63\t58",
            "train/n02/n02_boxes.txt": "n02_0.JPEG\t1\t2\t63\t58",
            "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62;;val_1.JPEG\tn01\t52\t55\t57\t59",
            "wnids.txt": "n02;;n01",
            "words.txt": "n01\tgoldfish, Carassius auratus",
        },
        {"d/train": "n01_0:n01 n02_0:n02", "d/test": "val_0:n02 val_1:n01"},
    ),
    "a table that repeats some folders": (CLASSES, {"checked.csv": "path,label;;cat/3.png,cat"}, UNSPLIT),
    "files about something else": (
        CLASSES,
        {
            "log.csv": "epoch,loss;;1,0.5;;2,0.4",
            "README.txt": "Pets;;by class;;such as;;cat/1.png",
            "cat/1.txt": "A cat.",
        },
        UNSPLIT,
    ),
}


@pytest.mark.filterwarnings("ignore:in d, left out")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_published_layout_is_read(name):
    images, tables, expected = LAYOUTS[name]
    write(images, **tables)
    assert read() == expected


REFUSED = {
    "an unknown label column": (
        CLASSES,
        {"t.csv": "file,breed;;cat/1.png,manx"},
        r"\['breed'\].*label_column",
    ),
    "coordinates": (CLASSES, {"t.csv": "file,x,y;;cat/1.png,3,4"}, "no label column"),
    "several classes": (CLASSES, {"t.csv": "file,a,b;;cat/1.png,1,1"}, "line 2 .* must mark one class"),
    "several labels": (CLASSES, {"metadata.jsonl": jsonl(("cat/1.png", ["a", "b"]))}, "needs one label"),
    "a folder that no table lists": (
        CLASSES,
        {"cat/t.csv": "file,label;;1.png,a;;3.png,b"},
        "no table lists those in d.dog",
    ),
    "two labels": (
        CLASSES,
        {"a.txt": "cat/1.png a", "b.txt": "cat/1.png b"},
        r"a\.txt gives .* 'a', but .* 'b'",
    ),
    "two splits": (CLASSES, {"train1.txt": "cat/1.png", "test2.txt": "cat/1.png"}, "the split 'test', but"),
    "a missing file": (CLASSES, {"test.txt": "cat/1.png;;cat/9.png"}, "line 2 .* no file"),
    "CUB": (
        CLASSES,
        {"images.txt": "1 cat/1.png;;2 dog/2.png", "train_test_split.txt": "1 0;;2 1"},
        r"train_test_split\.txt",
    ),
    "other images": (CLASSES, {"t.csv": "file,label;;9.png,a"}, "line 2 .* no file"),
    "COCO": (CLASSES, {"a.json": '{"images": [{"file_name": "1.png"}]}'}, r"a\.json"),
    "a workbook": (CLASSES, {"labels.xlsx": ""}, "Save it as CSV"),
    "a column of folds": (CLASSES, {"t.csv": "file,label,fold;;cat/1.png,cat,0"}, "'fold' .* split_column"),
}


@pytest.mark.filterwarnings("ignore:in d, left out")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_used_is_refused_unless_the_folders_are_preferred(name):
    images, tables, message = REFUSED[name]
    write(images, **tables)
    with pytest.raises(CRWNError, match=f"{message}.*prefer_folders"):
        read()
    assert read(prefer_folders=True) == UNSPLIT


def test_the_user_names_the_columns():
    write(
        FLAT,
        **{
            "t.csv": "scan,label,choice,site,is_valid;;1.png,x,cat,d,False;;2.png,x,dog,d,False;;3.png,x,cat,d,True"
        },
    )
    columns = {"path_column": "scan", "label_column": "choice", "task_column": "site"}
    assert (
        read(**columns, split_column="is_valid")
        == read("d/t.csv", **columns, split_column="is_valid")
        == SPLIT
    )
    assert read(**columns, infer_splits=False) == UNSPLIT
    with pytest.raises(CRWNError, match=r"'is_valid' .* may say which images are held out"):
        read(**columns)
    with pytest.raises(CRWNError, match=r"no label_column 'choise'. Did you mean 'choice'"):
        read(label_column="choise", infer_splits=False)


def test_a_manifest_takes_the_splits_of_its_paths():
    write(
        "train/1.png train/2.png test/3.png",
        **{"d.csv": "path,label;;train/1.png,cat;;train/2.png,dog;;test/3.png,cat"},
    )
    assert read("d/d.csv") == read() == SPLIT
    assert read("d/d.csv", infer_splits=False) == UNSPLIT


def test_a_table_may_give_absolute_paths():
    rows = [f"{Path.cwd()}/d/{number}.png,{label}" for number, label in enumerate(["cat", "dog", "cat"], 1)]
    write(FLAT, **{"d.csv": ";;".join(rows)})
    assert read() == UNSPLIT


def test_images_that_a_table_leaves_out_are_counted():
    write(FLAT, **{"t.csv": "path,label;;1.png,cat;;2.png,dog"})
    with pytest.warns(UserWarning, match="without a label: 1 image$"):
        assert read() == {"t/train": "1:cat 2:dog"}


def test_class_names_choose_the_folders_labels_and_keep_the_tables_splits():
    write(CLASSES, **{"t.csv": "path,label,set;;cat/1.png,a,train;;dog/2.png,a,train;;cat/3.png,b,test"})
    data = FolderTasks("d", class_names=["dog", "cat"]).data
    assert (data.train[0].targets.tolist(), data.test[0].targets.tolist()) == ([1, 0], [1])


def test_one_class_is_named_after_its_folder():
    write("train/1.png train/2.png")
    assert read() == {"d/train": "1:train 2:train"} and read("d/train") == {"train/train": "1:train 2:train"}
    examples = read_labelled("d", PREPROCESSING)["d"]["train"]
    assert torch.allclose(examples.inputs(torch.tensor([1])), torch.full((1, 1, 2, 2), 20 / 255 - 1))


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        ("train/cat.0.jpg train/dog.0.jpg", {}, "classes in their names"),
        ("1.png", {"labels.csv": "path,label"}, "gives no label"),
        ("1.png", {"train.txt": "1.png"}, "without labels"),
        ("test/1.png", {}, "sound like splits"),
        ("1.png", {"1.txt": "0 0.5 0.5 1 1"}, "may hold the label of an image"),
    ],
)
def test_one_folder_is_no_class_if_its_labels_lie_elsewhere(images, tables, message):
    write(images, **tables)
    with pytest.raises(CRWNError, match=message):
        read()


def test_arrays_are_read_if_they_are_of_the_models_kind():
    np.savez("a.npz", x=np.eye(3), y=[7, 10, 7])
    examples = read_labelled("a.npz", Preprocessing((3,), pixels=False))["a"]["train"]
    assert (examples.class_names, examples.targets.tolist(), examples.files) == (["7", "10"], [0, 1, 0], None)
    with pytest.raises(CRWNError, match="the model learned from pixels"):
        read("a.npz")
