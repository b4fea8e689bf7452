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
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.lock import write_lock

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
    assert "a: 10 images, a new class\nm: 10 images\n" in said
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
    update = crwn.learn("run", "more", out="grown")
    assert (update.images, update.new_classes, update.skipped) == ({"b": 10}, ["b"], 31)
    draw("zebra", 4, count=1)
    assert crwn.learn("grown", "zebra").new_classes == ["zebra"]
    assert crwn.load("grown").counts.tolist() == [20, 10, 10, 10, 1]


def test_a_new_task_leaves_the_old_ones_as_they_were():
    run("run", {"model": {"name": "FlyNet", "units": 200}, "recipe": {"steps": 30}})
    model, x = crwn.load("run"), torch.randn(5, 1, 6, 6)
    update = crwn.learn("run", "more", out="grown", task="later")
    grown = crwn.load("grown")
    assert update.accuracy == 1 and grown.task_labels == [0, 1] and torch.equal(grown(x, 0), model(x, 0))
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
        (["run", "mislabelled", "--out", "grown"], "labelled 'n', but the model has learned it as 'm'"),
        (["run", "1", "--out", "grown"], "the label 1 is a number"),
        (["run", "more", "--out", "grown", "--data.size", "3"], "an option cannot be 'size'"),
        (["run", "more", "--out", "grown", "--relable", "3"], "no flag of crwn learn"),
        (["run", "more", "--out", "grown", "--relabel"], "ClosedFormNet cannot change an image's label"),
        (["run", "nothing", "--out", "grown"], "nothing"),
        (["run", "twins", "--out", "grown"], "only in case, spaces"),
        (["run", "twice", "--out", "grown"], "one image is in the classes"),
    ],
)
def test_what_cannot_be_learned_is_refused_and_nothing_changes(words, message, capsys):
    run("run", CLOSED)
    crwn.save(crwn.NCM(), "other")
    draw("twins/ m", 0, seed=5)
    draw("1", 5)
    shutil.copytree("more", "mislabelled")
    shutil.copytree("old/train/m", "mislabelled/n")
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


def answers(folder, images, task=None):
    return {prediction.class_name for prediction in crwn.predict(crwn.load(folder), images, task)}


def two_tasks(names=("c0", "c1", "c0", "c1")):
    for pattern, (task, name) in enumerate(zip("AABB", names, strict=True)):
        draw(f"tasks/{task}/{name}", 10 + pattern)


@pytest.mark.parametrize("scenario", [[], ["--scenario", "class"]])
def test_classes_of_a_task_of_their_own_are_found_by_the_tasks_name(scenario):
    two_tasks()
    run("run", CLOSED, "tasks", "--data.own_classes", "true", *scenario)
    draw("A/c0", 10, seed=1)
    draw("unnamed/c1", 13, seed=1)
    draw("unnamed/c2", 14)
    assert crwn.learn("run", "A", out="grown").images == {"A/c0": 10}
    with pytest.raises(crwn.CRWNError, match="'c1' is one of 'A', 'B': say with --task"):
        crwn.learn("grown", "unnamed")
    update = crwn.learn("grown", "unnamed", task="B")
    assert (update.images, update.new_classes, update.task) == ({"B/c1": 10, "B/c2": 10}, ["B/c2"], None)
    assert crwn.load("grown").counts.tolist() == [18, 8, 8, 18, 10]


def test_no_task_answers_with_the_classes_of_another():
    two_tasks("pqrs")
    run("run", CLOSED, "tasks")
    draw("later/p", 10, seed=1)
    assert crwn.learn("run", "later", out="grown").task is None
    assert crwn.learn("grown", "more").task == "more"
    draw("t", 20)
    crwn.learn("grown", "t", task="A")
    assert [answers("grown", ["tasks", "more", "t"], task) for task in ("A", "B", "more")] == [
        *({"p", "q", "t"}, {"r", "s"}, {"a", "m"})
    ]


def test_in_the_domain_scenario_a_label_finds_its_shared_output():
    two_tasks("pqrs")
    run("run", CLOSED, "tasks", "--scenario", "domain")
    draw("s", 13, seed=1)
    assert crwn.learn("run", "s", out="grown").images == {"q / s": 10}
    with pytest.raises(crwn.CRWNError, match="all tasks share the outputs"):
        crwn.learn("grown", "more")


def test_numbers_in_an_array_count_along_class_names(capsys):
    run("run", CLOSED)
    x = np.stack([np.array(Image.open(file)) for file in sorted(Path("more").glob("*/*.png"))])
    np.savez("more.npz", x=x, y=[2] * 10 + [0] * 10)
    assert main(["learn", "run", "more.npz", "--out", "grown", "--data.class_names", "[m, n, a]"]) == 0
    assert "a: 10 images, a new class\nm: 10 images\n" in capsys.readouterr().out
    assert crwn.learn("grown", "more").skipped == 20


def test_labels_in_a_table_beside_the_images_are_used():
    run("run", CLOSED)
    draw("flat", 5)
    draw("flat", 6, seed=1)
    rows = [
        f"{seed}-{number}.png,{name}\n" for seed, name in enumerate(["fox", "owl"]) for number in range(10)
    ]
    Path("flat/metadata.csv").write_text("file_name,label\n" + "".join(rows))
    assert crwn.learn("run", "flat", out="grown").images == {"fox": 10, "owl": 10}


def test_test_images_are_not_learned_and_give_the_accuracy():
    run("run", CLOSED)
    shutil.copytree("more", "split/train")
    draw("split/test/a", 2, count=3, seed=3)
    draw("split/test/m", 1, count=1, seed=3)  # it looks like an n
    shutil.copy("more/a/0-0.png", "split/test/a/leaked.png")
    update = crwn.learn("run", "split", out="grown")
    assert (update.images, update.tested, update.accuracy) == ({"a": 10, "m": 10}, 4, 0.75)


def test_a_new_task_is_known_to_the_router_and_a_failed_one_leaves_no_trace():
    flynet = {"name": "FlyNet", "units": 200}
    run(
        "run",
        {"model": flynet, "recipe": {"steps": 30}},
        "old",
        "--strategy.router=true",
        "--data.class_names=[m, n, a]",
    )
    model = crwn.load("run")
    metadata, keys = json.dumps(model.metadata), list(model.state_dict())
    model.default_recipe = crwn.Recipe(optimizer="sgd", lr=1e30, loss="square")
    with pytest.raises(crwn.CRWNError, match="lower learning rate"):
        crwn.learn(model, "more", task="later")
    assert (json.dumps(model.metadata), list(model.state_dict())) == (metadata, keys)
    assert crwn.learn("run", "more", out="grown", task="later").tested == 4
    assert {(p.class_name, p.task) for p in crwn.predict(crwn.load("grown"), "more/a")} == {("a", "later")}


@pytest.mark.parametrize("name", ["grown", "grown/checkpoint", "link", "inner", "outer"])
def test_a_second_learner_is_refused_whatever_it_calls_the_model(name):
    run("run", CLOSED)
    crwn.learn("run", "more", out="grown")
    Path("link").symlink_to("grown")
    Path("inner").symlink_to("grown/checkpoint")
    Path("outer").mkdir()
    Path("outer/checkpoint").symlink_to("../grown/checkpoint")
    draw("b", 3)
    with write_lock("grown"):
        for write in (lambda: crwn.learn(name, "b"), lambda: crwn.save(crwn.NCM(), name, overwrite=True)):
            with pytest.raises(crwn.CRWNError, match="another update"):
                write()
    crwn.learn(name, "b")
    assert crwn.load("grown").catalog.common_names == ["m", "n", "a", "b"]


def test_a_load_that_an_update_overtakes_gives_the_new_model(monkeypatch):
    run("run", CLOSED)
    crwn.learn("run", "more", out="grown")
    draw("b", 3)
    get = Checkpoint.get

    def after_an_update(checkpoint, name):
        monkeypatch.setattr(Checkpoint, "get", get)
        crwn.learn("grown", "b")
        crwn.rename("grown", "a", "z")  # until this second update, `undo` keeps the files that are being read
        return get(checkpoint, name)

    monkeypatch.setattr(Checkpoint, "get", after_an_update)
    model = crwn.load("grown")
    assert (model.catalog.common_names, len(model.image_digests)) == (["m", "n", "z", "b"], 50)
