"""Keeping a model up to date without a config: learn, evaluate, info, rename, forget, merge and undo."""

import io
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import transformers_folder
from PIL import Image
from support import same_state

import crwn_avalanche as crwn
from crwn_avalanche.cli import main
from crwn_avalanche.features.store import feature_stores

NAMES = ["Fig", "Kiwi", "Pineapple", "Plum"]


def vectors(file, names, count=20, seed=0, like=None):
    """Write examples of these classes. A class's examples are the same in any file with the same seed."""
    x = [
        np.random.default_rng(number).normal(size=16)
        + 0.4 * np.random.default_rng([number, seed]).normal(size=(count, 16))
        for number in map(NAMES.index, like or names)
    ]
    np.savez(file, x=np.concatenate(x).astype("float32"), y=np.repeat(names, count))
    return file


def photos(folder, names, count=6, seed=0):
    for name in names:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        number = NAMES.index(name)
        colour = [[200, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 0]][number]
        for each, noise in enumerate(
            np.random.default_rng([number, seed]).integers(50, size=(count, 20, 24, 3))
        ):
            Image.fromarray((noise + colour).astype("uint8")).save(Path(folder, name, f"{seed}-{each}.png"))
    return folder


def files(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def same(one, other):
    one, other = crwn.load(one), crwn.load(other)
    digests = all(map(torch.equal, vars(one.image_digests).values(), vars(other.image_digests).values()))
    keys = ("class_names", "calibration", "estimate")
    return (
        same_state(one, other) and digests and all(one.metadata.get(k) == other.metadata.get(k) for k in keys)
    )


@pytest.fixture
def crwn_says(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        code, said = main(list(map(str, words))), capsys.readouterr()
        assert code == status, said.err
        return json.loads(said.out) if "json" in words else said.err if status else said.out

    return run


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert crwn.learn("shop", vectors("first.npz", NAMES[:3])).created


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    transformers_folder(folder := tmp_path_factory.mktemp("network"), "resnet")
    return str(folder)


def test_a_model_of_photographs_is_made_grown_scored_and_described(network, crwn_says):
    said = crwn_says(
        "learn", "new", photos("photos", NAMES[:2]), "--backbone", network, "--backbone-size", 24
    )
    assert "New model: new\nFig: 6 images, a new class\n" in said
    crwn_says(
        "learn", "new", photos("week-2", NAMES[1:], seed=1), "--backbone", network, "--accelerator", "cpu"
    )
    about = crwn_says("info", "new", "--format", "json")
    assert about["classes"] == {"Fig": 6, "Kiwi": 12, "Pineapple": 6, "Plum": 6} and about["examples"] == 30
    assert (
        about["input_shape"] == [3, 24, 24]
        and [each["command"] for each in about["updates"]] == ["learn"] * 2
    )
    result = crwn_says("evaluate", "new", photos("labelled", NAMES, seed=2), "--format", "json")
    assert (result["accuracy"], result["examples"], result["per_class"]["Plum"]["examples"]) == (1, 24, 6)
    assert "Kiwi" in crwn_says("info", "new") and "100.0% on 24 images" in crwn_says(
        "evaluate", "new", "labelled"
    )
    (answer,) = crwn_says("predict", "new", "labelled/Plum/2-0.png", "--top", 9, "--format", "json")
    assert (
        answer["top"][0] == {"class": "Plum", "confidence": answer["confidence"]} and len(answer["top"]) == 4
    )
    assert sum(each["confidence"] for each in answer["top"]) == pytest.approx(1)
    assert ",class_2,confidence_2\n" in crwn_says("predict", "new", "labelled", "--top", 2, "--format", "csv")


def test_predict_takes_an_image_in_any_form(network):
    crwn.learn("new", photos("photos", NAMES), backbone=network)
    file = Path("photos/Kiwi/0-0.png")
    pixels, turned = np.array(Image.open(file)), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(file).rotate(90, expand=True).save(turned, "png", exif=exif)
    forms = [
        file,
        file.read_bytes(),
        Image.open(file),
        Image.open(turned),
        pixels,
        pixels / 255,
        pixels[None],
    ]
    forms.append(torch.tensor(pixels).permute(2, 0, 1))
    model = crwn.load("new")
    for answers in (crwn.predict(model, forms), [crwn.predict(model, form)[0] for form in forms]):
        assert [(each.class_name, each.score) for each in answers] == [
            ("Kiwi", pytest.approx(answers[0].score, abs=1e-4))
        ] * 8
    assert [
        crwn.predict(model, file, threshold=answers[0].score + step)[0].unknown for step in (-0.01, 0.01)
    ] == [False, True]
    with pytest.raises(crwn.UnreadableImages, match="input 1 is damaged") as raised:
        crwn.predict(model, [file, b"no image"])
    assert len(raised.value.predictions) == 1
    with pytest.raises(crwn.UnreadableImages, match="input 0") as raised:
        crwn.predict(model, [Image.open(io.BytesIO(file.read_bytes()[:200])), file])
    assert raised.value.predictions[0].score == pytest.approx(
        crwn.predict(model, io.BytesIO(file.read_bytes()))[0].score
    )
    with pytest.raises(crwn.CRWNError, match="folder that is named after its class"):
        crwn.learn(model, file)
    for wrong, message in [
        (pixels / 255 - 0.5, "normalised"),
        (pixels * 1000.0, "what white is"),
        (None, "NoneType"),
    ]:
        with pytest.raises(crwn.CRWNError, match=message):
            crwn.predict(model, wrong)


def test_predict_takes_vectors(crwn_says):
    x = np.load("first.npz")["x"]
    assert [crwn.predict("shop", each)[0].class_name for each in (x[20], x[20:], x[20].tolist())] == [
        "Kiwi"
    ] * 3
    answers = crwn_says("predict", "shop", "first.npz", "--format", "json")
    assert [each["class"] for each in answers] == np.repeat(NAMES[:3], 20).tolist()
    with pytest.raises(crwn.CRWNError, match=r"\(5,\), which cannot be made into \(16,\)"):
        crwn.predict("shop", x[:, :5])


def test_forgetting_leaves_nothing_of_the_class(network, crwn_says):
    crwn.learn("new", photos("pineapple-photos", ["Pineapple"]), backbone=network, centroids=4)
    (store,) = feature_stores()
    digests = [digest.tobytes() for digest in crwn.load("new").image_digests.digests.numpy()]
    for folder in ("new", "never"):
        crwn.learn(folder, photos("photos", NAMES[:2], count=12), backbone=network, centroids=4)
    traces = [b"Pineapple", b"pineapple", *digests]
    assert all(any(trace in content for content in files("new").values()) for trace in traces)
    assert all(digest in store.path.read_bytes() for digest in digests)

    assert "with its 6 images" in crwn_says("forget", "new", "Pineapple")
    assert same("new", "never") and store.summary()["images"] == 24
    left = [*files("new").values(), *files(store.path.parent).values()]
    assert not any(trace in content for trace in traces for content in left)
    assert "forget keeps nothing" in crwn_says("undo", "new", status=1)
    assert crwn.learn("new", "pineapple-photos").images == {"Pineapple": 6}
    crwn.undo("new")
    assert same("new", "never") and store.summary()["images"] == 24


def test_a_runs_model_forgets_into_another_folder_and_loses_the_task_that_is_left_empty(crwn_says):
    data = {"name": "SplitClasses", "source": photos("photos", NAMES), "n_experiences": 4}
    config = {
        "strategy": "ClosedForm",
        "model": "CentroidNet",
        "data": {**data, "scenario": "task", "size": 4},
    }
    Path("config.yaml").write_text(json.dumps({**config, "report": False}))
    crwn_says("run", "config.yaml", "--out", "run")
    assert "is a run" in crwn_says("forget", "run", "Kiwi", status=1)
    crwn.forget("run", "Kiwi", out="less")
    assert crwn.info("less").tasks == ["Fig", "Pineapple", "Plum"] and b"Kiwi" not in b"".join(
        files("less").values()
    )
    assert {each.class_name for each in crwn.predict("less", "photos", "Plum")} == {"Plum"}


@pytest.mark.parametrize("centroids", [4, 128])
def test_wrong_labels_are_corrected(centroids, crwn_says):
    crwn.learn("new", "first.npz", centroids=centroids)
    crwn.learn("new", vectors("wrong.npz", ["Fig", "Typo"], 10, seed=1, like=["Plum", "Kiwi"]))
    vectors("right.npz", ["Plum", "Kiwi"], 10, seed=1)
    assert "pass --relabel" in crwn_says("learn", "new", "right.npz", status=1)
    for flags in (["--dry-run"], []):
        said = crwn_says("learn", "new", "right.npz", "--relabel", *flags)
        assert "another label: 20 images" in said and "Typo: removed" in said
    assert crwn.info("new").classes == {"Fig": 20, "Kiwi": 30, "Pineapple": 20, "Plum": 10}
    assert crwn.evaluate("new", vectors("test.npz", NAMES, seed=2)).accuracy == 1
    assert crwn.learn("new", "right.npz", relabel=True).skipped == 20


def test_renaming_and_joining(crwn_says):
    crwn_says("rename", "shop", "Kiwi", "Kiwifruit")
    assert crwn.predict("shop", "first.npz")[20].class_name == "Kiwifruit"
    crwn_says("rename", "shop", "Fig", "Kiwifruit", "--join")
    assert crwn.info("shop").classes == {"Kiwifruit": 40, "Pineapple": 20}
    vectors("known.npz", ["Kiwifruit"] * 2, like=NAMES[:2])
    assert (
        crwn.learn("shop", "known.npz").skipped == 40
        and crwn.evaluate("shop", "known.npz").training_accuracy == 1
    )


def test_merging_gives_the_model_of_all_the_data(crwn_says):
    crwn.learn("other", vectors("second.npz", NAMES[2:]))
    before = files("shop") | files("other")
    said = crwn_says("merge", "shop", "other", "--out", "both")
    assert "Plum: a new class" in said and "Added: 20 images" in said and "learned by both: 20 images" in said
    crwn.learn("whole", vectors("all.npz", NAMES))
    assert same("both", "whole") and files("shop") | files("other") == before


def test_models_on_other_networks_are_not_merged(network, crwn_says):
    transformers_folder("another")
    photos("photos", NAMES[:2])
    for name, options in {"a": {}, "b": {"backbone_size": 24}, "c": {"backbone": "another"}, "d": {}}.items():
        crwn.learn(name, "photos", **{"backbone": network, **options})
    for other in ("b", "c", "shop"):
        assert "different features" in crwn_says("merge", "a", other, status=1)
    assert crwn.merge("a", "d").shared == 12


CHANGES = [
    ["learn", "shop", "more.npz"],
    ["learn", "shop", "corrected.npz", "--relabel"],
    ["rename", "shop", "Fig", "Kiwi", "--join"],
    ["merge", "shop", "other"],
    ["evaluate", "shop", "test.npz", "--calibrate"],
    ["forget", "shop", "Fig"],
]


def prepare_changes():
    crwn.learn("other", vectors("more.npz", NAMES[2:], seed=1))
    vectors("corrected.npz", ["Plum"], 5, like=["Fig"])
    vectors("test.npz", NAMES[:3], seed=2)


@pytest.mark.parametrize("words", CHANGES[:-1], ids=" ".join)
def test_undo_takes_back_the_latest_update(words, crwn_says):
    prepare_changes()
    shutil.copytree("shop", "before")
    crwn_says(*words)
    crwn.learn("shop", vectors("known.npz", ["Pineapple"]))  # an update that changes nothing does not count
    crwn.merge("shop", "shop")
    crwn_says("undo", "shop", "--dry-run")
    assert not same("shop", "before")
    crwn_says("undo", "shop")
    assert same("shop", "before") and len(crwn.info("shop").updates) == 1
    assert "nothing to undo" in crwn_says("undo", "shop", status=1)


@pytest.mark.parametrize("words", [*CHANGES, ["learn", "new", "more.npz"]], ids=" ".join)
def test_a_dry_run_changes_nothing(words, crwn_says):
    prepare_changes()
    before = files(".")
    assert "nothing has changed" in crwn_says(*words, "--dry-run")
    assert files(".") == before and not Path("new").exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("words", [*CHANGES, ["undo", "shop"]], ids=" ".join)
def test_a_kill_before_any_write_leaves_the_old_model_or_the_new(words, monkeypatch):
    prepare_changes()
    crwn.rename("shop", "Pineapple", "Pineapple 2")
    crwn.rename("shop", "Pineapple 2", "Pineapple")
    shutil.copytree("shop", "old")
    main(words)
    shutil.move("shop", "new")
    outcomes = []
    for last in itertools.count():
        shutil.copytree("old", "shop")
        calls = itertools.count()

        def dying(function, calls=calls, last=last):
            def call(*arguments, **named):
                if next(calls) >= last:  # nor does any clean-up happen after a kill
                    raise Killed
                return function(*arguments, **named)

            return call

        with monkeypatch.context() as patch:
            for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink")):
                patch.setattr(owner, name, dying(getattr(owner, name)))
            try:
                main(words)
                break
            except Killed:
                pass
        outcomes.append("old" if same("shop", "old") else "new" if same("shop", "new") else "neither")
        crwn.learn("shop", vectors("next.npz", ["Plum"], seed=7))
        shutil.rmtree("shop")
    assert set(outcomes) == {"old", "new"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rename", "shop", "Fig", "Kiwi"], "pass --join"),
        (["rename", "shop", "Fig", "kiwi"], "only in case"),
        (["rename", "shop", "Figg", "Date"], "Did you mean 'Fig'"),
        (["rename", "shop", "Fig", " "], "empty"),
        (["rename", "shop", "Fig", "Pine apple"], "only in case, spaces"),
        (["rename", "shop", "Fig", "first/Fig"], "TASK/CLASS"),
        (["learn", "shop", "first.npz", "--accelerator", "meta"], "cannot use the accelerator"),
        (["forget", "shop", "Fig", "Date"], "no class 'Date'"),
        (["forget", "shop", *NAMES[:3]], "no class left"),
        (["forget", "sums", "0"], "SLDA cannot forget a class: it mixes its examples into sums"),
        (["rename", "sums", "0", "1", "--join"], "SLDA cannot join"),
        (["rename", "sums", "0", "1"], "pass --join"),
        (["merge", "shop", "sums"], "SLDA cannot be merged"),
        (["merge", "shop", "spelled"], "only in case"),
        (["merge", "shop", "disagrees"], "under different labels"),
        (["merge", "shop", "shop", "--out", "sums"], "choose another --out"),
        (["learn", "shop", "first.npz", "--centroids", "3"], "made with centroids 128"),
        (["learn", "shop", "first.npz", "--backbone", "x/y"], "made with backbone none"),
        (["learn", "shop", "first.npz", "--accelerator", "abacus"], "cannot use the accelerator"),
        (["learn", "new", "first.npz", "--backbone", "x/y"], "needs images"),
        (["learn", "new", "missing.npz"], "does not exist"),
        (["learn", ".", "first.npz"], "holds no model, and is not empty"),
        (["evaluate", "shop", "first.npz", "--calibrate"], "needs 20 images"),
        (["evaluate", "shop", "first.npz", "--out", "new"], "needs --calibrate"),
        (["predict", "shop", "first.npz", "--top", "0"], "top must be"),
        *(
            (words, "does not exist")
            for words in (["undo", "new"], ["info", "new"], ["forget", "new", "Fig"])
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_what_cannot_be_done_is_refused_and_nothing_changes(words, message, crwn_says):
    crwn.save(crwn.SLDA(16), "sums")
    crwn.learn("spelled", vectors("a.npz", ["kiwi"], seed=1, like=["Kiwi"]))
    crwn.learn("disagrees", vectors("b.npz", ["Plum"], like=["Fig"]))
    before = files(".")
    assert message in crwn_says(*words, status=1)
    assert files(".") == before and not Path("new").exists()


def test_only_new_images_of_the_models_classes_count_in_an_evaluation(crwn_says):
    parts = [
        np.load(file)
        for file in ("first.npz", vectors("a.npz", ["Fig", "Kiwi", "Plum"], 10, 1, ["Fig", "Fig", "Plum"]))
    ]
    parts[1] = {"x": parts[1]["x"] + np.arange(30)[:, None] / 1000, "y": parts[1]["y"]}
    np.savez("mixed.npz", **{key: np.concatenate([part[key] for part in [*parts, parts[1]]]) for key in "xy"})
    result = crwn.evaluate("shop", "mixed.npz")
    assert (result.accuracy, result.examples, result.learned, result.training_accuracy) == (0.5, 20, 60, 1)
    assert {name: each["accuracy"] for name, each in result.per_class.items()} == {"Fig": 1, "Kiwi": 0}
    assert result.other_classes == {"Plum": {"accuracy": 0, "examples": 10, "flagged": 1}}
    assert "no accuracy to give" in crwn_says("evaluate", "shop", "first.npz")


def test_calibrating_fits_data_that_has_drifted_and_outlasts_learning():
    for seed in (1, 2):
        data = dict(np.load(vectors(f"{seed}.npz", NAMES[:3], 200, seed)))
        np.savez(f"{seed}.npz", x=data["x"] + np.random.default_rng(seed).normal(size=(600, 16)), y=data["y"])
    assert crwn.evaluate("shop", "1.npz", calibrate=True).flagged > 0.5
    crwn.learn("shop", vectors("more.npz", ["Fig"], 3, seed=3))
    result, confidences = (
        crwn.evaluate("shop", "2.npz"),
        [each.confidence for each in crwn.predict("shop", "2.npz")],
    )
    assert 0.02 < result.flagged < 0.09 and abs(np.mean(confidences) - result.accuracy) < 0.04
    assert crwn.info("shop").calibrated_by == "evaluate"
    crwn.forget("shop", "Fig")
    assert crwn.info("shop").calibrated_by == "model"


@pytest.mark.parametrize("kind", ["CentroidNet", "NCM", "FlyNet"])
def test_near_copies_do_not_flatter_the_estimate(kind):
    """The classes mean nothing, so only a near copy could tell an example's."""
    draws = np.random.default_rng(0)
    x = np.repeat(draws.normal(size=(100, 200)), 4, 0) + 0.1 * draws.normal(size=(400, 200))
    np.savez("sittings.npz", x=x, y=np.arange(400) // 40)
    update = crwn.learn(getattr(crwn, kind)(200), "sittings.npz", task="a" if kind == "FlyNet" else None)
    assert update.estimate.examples == 4 * update.estimate.groups >= 80 and update.estimate.accuracy < 0.3


def test_an_estimate_comes_with_its_basis_and_not_from_three_images(crwn_says):
    said = crwn_says("learn", "shop", vectors("more.npz", NAMES, seed=1))
    assert "Held-out accuracy: 100.0% on " in said and "examples (95% interval: " in said
    for folder in ("shop", "new"):
        assert "%" not in crwn_says("learn", folder, vectors("three.npz", NAMES[:3], 1, seed=2))


def test_a_tiny_model_has_no_estimate_and_a_tiny_test_split_gives_way_to_the_models_own():
    crwn.learn("new", vectors("four.npz", NAMES[:2], 2))
    assert crwn.info("new").estimate is None
    train, test = np.load(vectors("a.npz", NAMES[:2], seed=1)), np.load(vectors("b.npz", NAMES, 1, seed=2))
    np.savez("split.npz", x_train=train["x"], y_train=train["y"], x_test=test["x"], y_test=test["y"])
    update = crwn.learn("shop", "split.npz")
    assert (update.tested, update.accuracy, update.estimate.examples) == (3, 1, 100)


def test_a_second_change_does_not_go_on_from_the_first_ones_out(crwn_says):
    crwn_says("forget", "shop", "Fig", "--out", "less")
    assert "holds a model already" in crwn_says("forget", "shop", "Kiwi", "--out", "less", status=1)


def test_an_output_does_not_take_the_number_that_a_forgotten_class_has_passed_on():
    model, x = crwn.CentroidNet(4, 3), torch.eye(4)
    model.partial_fit(x[:3], torch.arange(3))
    crwn.forget(model, 0)
    model.partial_fit(x[3:], torch.tensor([2]))
    assert crwn.info(model).classes == {"1": 1, "2": 1, "output 2": 1}


def test_a_model_of_the_last_release_can_be_renamed_and_undone():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1-additions/SLDA", "old")
    before = crwn.load("old")
    crwn.rename("old", before.catalog.class_names(None)[0], "Fig")
    assert crwn.load("old").catalog.class_names(None)[0] == "Fig"
    crwn.undo("old")
    assert same_state(after := crwn.load("old"), before) and after.metadata == before.metadata
