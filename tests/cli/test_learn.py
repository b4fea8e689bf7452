"""``crwn learn``: a stored model grows without its old data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import crwn_avalanche as crwn
from crwn_avalanche.cli import main

CLOSED = {"strategy": "ClosedForm", "model": {"name": "ClosedFormNet", "encoder": "blocks", "units": 60}}


def draw(folder, pattern, count=10, seed=0):
    """Noisy copies of one of several patterns."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    base, noise = (
        np.random.default_rng(pattern).integers(200, size=(6, 6)),
        np.random.default_rng([pattern, seed]),
    )
    for number in range(count):
        pixels = (base + noise.integers(50, size=(6, 6))).astype(np.uint8)
        Image.fromarray(pixels).save(Path(folder, f"{seed}-{number}.png"))


def run(out, config, path="old", *flags):
    data = {"name": "FolderTasks", "path": path}
    Path("config.yaml").write_text(json.dumps({"report": False, "data": data, **config}))
    assert main(["run", "config.yaml", "--out", out, *flags]) == 0


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pattern, name in enumerate(["m", "n"]):
        draw(f"old/train/{name}", pattern)
        draw(f"old/test/{name}", pattern, seed=1)
    draw("more/a", 2)
    draw("more/m", 0, seed=2)


def test_it_equals_one_run_on_everything_and_leaves_the_run_alone(capsys):
    run("run", CLOSED)
    before = files("run")
    assert main(["learn", "run", "more", "--out", "grown"]) == 0
    said = capsys.readouterr().out
    assert "a: 10 images, a new class\nm: 10 images\n" in said and "held-out images: 100.0%" in said
    assert files("run") == before

    grown = crwn.load("grown")
    assert grown.catalog.ridge == crwn.load("run").catalog.ridge
    shutil.copytree("old", "all")
    shutil.copytree("more", "all/train", dirs_exist_ok=True)
    run("whole", CLOSED, "all", "--model.ridge", str(grown.catalog.ridge))
    whole, x = crwn.load("whole"), torch.randn(50, 1, 6, 6)
    assert (grown.catalog.common_names, whole.catalog.common_names) == (["m", "n", "a"], ["a", "m", "n"])
    torch.testing.assert_close(grown(x), whole(x)[:, [1, 2, 0]], atol=1e-3, rtol=0)
    assert all(p.class_name == Path(p.file).parent.name for p in crwn.predict(grown, ["more", "old"]))


def test_later_calls_go_on_from_the_grown_model_and_count_no_image_twice():
    run("run", CLOSED)
    crwn.learn("run", "more", out="grown")
    shutil.copytree("old/train/n", "more/n")
    shutil.copy("more/a/0-0.png", "more/a/copy.png")
    draw("more/b", 3)
    lesson = crwn.learn("run", "more", out="grown")
    assert (lesson.images, lesson.new_classes, lesson.skipped) == ({"b": 10}, ["b"], 31)
    draw("zebra", 4, count=1)
    assert crwn.learn("grown", "zebra", choose_again=True).accuracy is None
    assert crwn.load("grown").sums.counts.tolist() == [20, 10, 10, 10, 1]


def test_a_new_task_leaves_the_old_ones_as_they_were():
    run("run", {"model": {"name": "FlyNet", "units": 200}, "recipe": {"steps": 30}})
    model, x = crwn.load("run"), torch.randn(5, 1, 6, 6)
    lesson = crwn.learn("run", "more", out="grown", task="later")
    grown = crwn.load("grown")
    assert lesson.accuracy == 1 and grown.task_labels == [0, 1] and torch.equal(grown(x, 0), model(x, 0))
    for task, folder in (("later", "more"), ("old", "old")):
        assert all(p.class_name == Path(p.file).parent.name for p in crwn.predict(grown, folder, task))
    with pytest.raises(crwn.CRWNError, match="choose a name"):
        crwn.learn("grown", "more", task="later")
    with pytest.raises(crwn.CRWNError, match="name it with --task"):
        crwn.learn(model, "more")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "more"], "name a folder for the grown model"),
        (["run", "more", "--out", "run"], "holds a run"),
        (["run", "more", "--out", "other"], "not grown from"),
        (["run", "old", "--out", "grown"], "with no splits"),
        (["run", "nothing", "--out", "grown"], "not a folder with images"),
        (["run", "more", "--out", "grown", "--task", "t"], "leave --task out"),
        (["run", "M", "--out", "grown"], "only in case or spaces"),
        (["run", "twice", "--out", "grown"], "one image is in the classes"),
    ],
)
def test_what_cannot_be_learned_is_refused_and_nothing_changes(words, message, capsys):
    run("run", CLOSED)
    crwn.save(crwn.NCM(), "other")
    draw("M", 0, seed=5)
    for name in "xy":
        draw(f"twice/{name}", 7)
    before = {path: content for path, content in files(".").items() if path.name != ".lock"}
    assert main(["learn", *words]) == 1 and message in capsys.readouterr().err
    assert {path: content for path, content in files(".").items() if path.name != ".lock"} == before


def test_a_grown_model_can_itself_be_grown_into_another_folder_again_and_again():
    run("run", CLOSED)
    crwn.learn("run", "more", out="grown")
    for pattern, name in ((3, "b"), (4, "c")):
        draw(name, pattern)
        crwn.learn("grown", name, out="further")
    assert crwn.load("further").catalog.common_names == ["m", "n", "a", "b", "c"]


def test_classes_from_partial_fit_are_predicted_too():
    run("run", CLOSED)
    model = crwn.load("run")
    pixels = torch.stack([torch.tensor(np.array(Image.open(file))) for file in Path("more/a").iterdir()])
    model.partial_fit(model.catalog.preprocessing.normalise(pixels[:, None] / 255), torch.full([10], 2))
    assert {p.class_name for p in crwn.predict(model, "more/a")} == {"2"}


def test_with_a_router_it_is_the_router_that_flags_images():
    run("run", CLOSED, "old", "--strategy.router", "true")
    model = crwn.load("run")
    model.metadata["calibration"] |= {"examples": 100, "floor": 0.5}
    assert not all(p.unknown for p in crwn.predict(model, "old/train"))
