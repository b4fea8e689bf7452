"""What commit 9f6fad4 stored opens, answers as it did, and resumes with the splits that it began with.

tests/scripts/second_release_fixtures.py wrote the folder and its ``expected.json``. Never write them again.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support import results_of

import crwn_avalanche as crwn
from crwn_avalanche.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-second-release"
# For each run, the predictions of the "stored" model, and the predictions and results of an unbroken ("whole") run.
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
_LIBRARIES = {"timm": "timm", "modulated": "timm", "vit": "transformers", "grown": "transformers"}

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "project"))


def needs_library(name):
    if name in _LIBRARIES:
        pytest.importorskip(_LIBRARIES[name])


def assert_answers(model, expected):
    predictions = crwn.predict(model, expected["images"], expected["task"])
    assert [each.class_name for each in predictions] == expected["classes"]
    assert [each.confidence for each in predictions] == pytest.approx(expected["confidences"], abs=1e-3)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_answers_as_it_did_without_its_networks_folder(name):
    needs_library(name)
    for folder in ("resnet", "vit-weights"):
        shutil.rmtree(folder)
    assert_answers(crwn.load(name), EXPECTED[name]["stored"])


@pytest.mark.parametrize("name", ["half-done", "replay", "modulated", "timm", "vit"])
def test_a_stopped_run_ends_as_an_unbroken_one_did(name):
    needs_library(name)
    assert main(["run", "--out", name, "--resume"]) == 0
    results, model, expected = results_of(Path(name)), crwn.load(name), EXPECTED[name]
    assert results["complete"] and results["test_sizes"] == expected["test_sizes"]
    if name in ("timm", "vit"):  # the ridge and the confidences are chosen by today's rules
        assert model.counts.tolist() == [8] * 4
        assert results["accuracy_matrix"][0] == expected["accuracy_matrix"][0]
        classes = [each.class_name for each in crwn.predict(model, "photos/val")]
        assert classes == expected["whole"]["classes"]
    else:
        assert results["accuracy_matrix"] == expected["accuracy_matrix"]
        assert_answers(model, expected["whole"])


def test_a_grown_model_knows_its_images_and_grows_further():
    needs_library("grown")
    assert crwn.learn("grown", "more").skipped == 6
    shutil.copytree("more/eel", "renamed/elk")
    with pytest.raises(crwn.CRWNError, match="learned it as another class"):
        crwn.learn("grown", "renamed")
    update = crwn.learn("grown", "photos/train")
    assert (update.skipped, update.new_classes) == (EXPECTED["grown"]["known"], [])
    assert crwn.load("grown").counts.sum() == 32 + 6 + 40 - update.skipped
    assert crwn.learn("grown", "photos/train").skipped == 40


def test_a_task_file_goes_into_its_run_and_into_a_new_model():
    needs_library("modulated")
    for model in (crwn.load("modulated"), crwn.ModulatedNet((3, 8, 8), 6, network="./resnet")):
        assert crwn.load_task(model, "task-c.safetensors") == 2
        assert_answers(model, EXPECTED["modulated"]["whole"])


def test_a_comparison_keeps_its_runs_and_takes_another_seed():
    kept = results_of(Path("comparison/replay/seed-0"))
    words = "compare half-done.yaml replay.yaml --seeds 0 1 --tasks 2 --jobs 1 --out comparison"
    assert main(words.split()) == 0
    old, new = (results_of(Path(f"comparison/replay/seed-{seed}")) for seed in (0, 1))
    assert (old["accuracy_matrix"], old["train_seconds"]) == (kept["accuracy_matrix"], kept["train_seconds"])
    assert new["complete"] and new["data"]["fingerprint"] == kept["data"]["fingerprint"]


def test_a_stopped_search_keeps_its_trials_and_goes_on():
    pytest.importorskip("optuna")
    kept = [
        trial for trial in json.loads(Path("search/search.json").read_text())["trials"] if trial["scores"]
    ]
    assert main(["tune", "searched.yaml", "--trials", "4", "--jobs", "1", "--out", "search"]) == 0
    with Path("search/trials.csv").open(encoding="utf-8-sig") as file:
        rates = [float(row["recipe.lr"]) for row in csv.DictReader(file)]
    assert len(set(rates)) == 4 and len(kept) == 2
    assert rates[:2] == pytest.approx([trial["values"]["recipe.lr"] for trial in kept])


def test_a_lightning_checkpoint_goes_on_to_the_next_task():
    module = crwn.CRWNModule.load_from_checkpoint("lightning.ckpt")
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    # A checkpoint does not hold its data, so the script that resumes it asks for the splits of that release.
    benchmark = crwn.FolderTasks("tasks", duplicates="keep", infer_splits=False)
    crwn.fit_stream(module, crwn.StreamDataModule(benchmark), ckpt_path="lightning.ckpt", **quiet)
    assert_answers(module.model, EXPECTED["lightning.ckpt"]["whole"])
