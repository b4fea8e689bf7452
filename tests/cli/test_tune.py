"""``crwn tune``, and ``crwn compare --tune``."""

import csv
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import results_of

from crwn_avalanche.experiments.tune import tuning

RATES = {"recipe.lr": {"low": 1e-5, "high": 1, "log": True}}


def write_data(tasks=4, test_seed=1, right=True):
    """Three clouds for each task. The test labels are ``right``, or all shifted by one."""

    def split(seed, name):
        y, task = np.arange(60 * tasks) % 3, np.arange(60 * tasks) // 60
        centres = np.random.default_rng(0).normal(size=(tasks, 3, 12))
        x = centres[task, y] + np.random.default_rng(seed).normal(size=(len(y), 12))
        y = y if right or name == "train" else (y + 1) % 3
        return {f"x_{name}": x.astype("float32"), f"y_{name}": y, f"task_{name}": task}

    np.savez("clouds.npz", **split(7, "train"), **split(test_seed, "test"))


@pytest.fixture
def config(crwn):
    write_data()

    def write(name="clouds", **keys):
        data = {"name": "NpzTasks", "path": "clouds.npz"}
        model, recipe = {"name": "FlyNet", "units": 60}, {"steps": 6, "lr": 1e-3}
        keys = {"data": data, "model": model, "recipe": recipe, "report": False} | keys
        Path(f"{name}.yaml").write_text(json.dumps(keys))
        return f"{name}.yaml"

    return write


def trials_of(folder):
    trials = json.loads(Path(folder, "search.json").read_text())["trials"]
    return [{key: value for key, value in trial.items() if key != "seconds"} for trial in trials]


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text())


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_search_improves_a_low_rate_and_its_best_config_scores_as_it_said(crwn, config):
    status, printed = crwn("tune", config(), "--trials", 12, "--out", "s", "--jobs", 1)
    assert status == 0, printed
    rows, best = read_csv("s/trials.csv"), read_yaml("s/best.yaml")
    top = max((row for row in rows if row["accuracy"]), key=lambda row: float(row["accuracy"]))
    assert (len(rows), rows[0]["recipe.lr"], best["recipe"]["lr"]) == (12, "0.001", float(top["recipe.lr"]))
    assert float(top["accuracy"]) > float(rows[0]["accuracy"]) + 0.1
    assert (best["split"], best["data"]["validation_size"], "search" in best) == ("test", 0, False)
    assert Path("s/trials.png").exists() and "| best |" in Path("s/trials.md").read_text(encoding="utf-8")
    assert crwn("run", "s/best.yaml", "--split", "valid", "--data.validation_size", 0.1, "--out", "r")[0] == 0
    assert results_of(Path("r"))["final_accuracy"] == float(top["accuracy"])


@pytest.mark.slow
def test_changing_the_test_set_changes_no_choice(crwn, config):
    for folder, test in {"a": {}, "b": {"test_seed": 2, "right": False}}.items():
        write_data(**test)
        assert crwn("tune", config(), "--trials", 10, "--out", folder, "--jobs", 1)[0] == 0
        assert crwn("run", f"{folder}/best.yaml", "--out", f"{folder}-run")[0] == 0
    assert (
        trials_of("a") == trials_of("b")
        and Path("a/best.yaml").read_text() == Path("b/best.yaml").read_text()
    )
    right, wrong = (results_of(Path(f"{folder}-run"))["final_accuracy"] for folder in "ab")
    assert right > 0.5 > 1 / 3 > wrong


@pytest.mark.slow
def test_jobs_stops_and_extensions_change_no_trial(crwn, config, monkeypatch):
    words = ["tune", config(search=RATES | {"recipe.optimizer": ["adam", "rmsprop"]}), "--trials"]
    assert (
        crwn(*words, 13, "--out", "one", "--jobs", 1)[0]
        == crwn(*words, 13, "--out", "two", "--jobs", 2)[0]
        == 0
    )
    calls, run_trial = [], tuning.run_trial

    def stopped_once(*arguments):
        calls.append(arguments)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return run_trial(*arguments)

    monkeypatch.setattr(tuning, "run_trial", stopped_once)
    status, printed = crwn(*words, 9, "--out", "parts", "--jobs", 1)
    assert status == 130 and "To continue" in printed and Path("parts/best.yaml").exists()
    assert crwn(*words[:2], "--out", "parts", "--jobs", 1, "--resume")[0] == 0 and len(calls) == 10
    monkeypatch.chdir(shutil.copytree(Path.cwd(), "../moved"))
    assert crwn(*words, 13, "--out", "parts", "--jobs", 1)[0] == 0 and len(calls) == 14
    assert trials_of("one") == trials_of("two") == trials_of("parts")


def test_a_search_of_the_last_release_goes_on_as_that_would_have(crwn):
    """Its tasks differ in size, so that the mean over tasks, by which it is scored, is not the final accuracy."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "search-1", ".", dirs_exist_ok=True)
    begun, words = trials_of("begun"), ["tune", "uneven.yaml", "--trials", 5, "--out"]
    status, printed = crwn(*words, "begun")
    assert status == 0 and "2 of them done already" in printed, printed
    assert trials_of("begun")[:2] == begun and trials_of("begun") == trials_of("ended")
    assert crwn(*words, "begun", "--overwrite")[0] == 0 and trials_of("begun") != trials_of("ended")


def test_a_search_does_not_go_on_across_an_edit_of_the_users_code(crwn, config, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "tuned_plugin", raising=False)
    code = "from avalanche.core import SupervisedPlugin\nclass Mine(SupervisedPlugin): size = 1\n"
    Path("tuned_plugin.py").write_text(code)
    words = ["tune", config(strategy={"plugins": ["tuned_plugin.Mine"]}, tasks=1), "--trials"]
    assert crwn(*words, 1)[0] == 0
    Path("tuned_plugin.py").write_text(code.replace("1", "2"))
    del sys.modules["tuned_plugin"]  # as the next command would
    status, printed = crwn(*words, 2)
    assert status == 1 and "the code of tuned_plugin.Mine has been edited" in printed


def test_a_tuned_comparison_overwrites_only_a_search_that_no_longer_fits(crwn, config):
    words = ["compare", config(tasks=1), "--tune", 1, "--out", "c"]
    assert crwn(*words)[0] == 0
    assert "1 of them done already" in crwn(*words, "--overwrite")[1]
    assert "holds another search" in crwn(*words, "--recipe.steps", 7)[1]
    status, printed = crwn(*words, "--recipe.steps", 7, "--overwrite")
    assert status == 0 and "done already" not in printed
    assert read_yaml("c/clouds-tuned/search/best.yaml")["recipe"]["steps"] == 7


@pytest.mark.slow
def test_poor_trials_are_pruned_unless_that_is_switched_off(crwn, config):
    words = ["tune", config(search={"recipe.lr": [0.3, 0.2, 0.25, 0.35, 0.15, 0.4, 0.1, 1e-9]}), "--jobs", 1]
    assert crwn(*words, "--out", "a")[0] == crwn(*words, "--out", "b", "--no-pruning")[0] == 0
    pruned, whole = ({trial["values"]["recipe.lr"]: trial for trial in trials_of(f)} for f in "ab")
    assert len(trials_of("a")) == len(pruned) == 8  # each choice once, and then the search ends
    assert {trial["state"] for trial in whole.values()} == {"complete"}
    late = [rate for rate, trial in pruned.items() if trial["state"] == "pruned"]
    assert late and all(pruned[rate]["scores"] == whole[rate]["scores"][:1] for rate in late)


def test_a_failing_trial_is_shown_and_the_others_go_on(crwn, config):
    name = config(search={"model.units": [-1, 30]}, tasks=1)
    status, printed = crwn("tune", name, "--out", "s", "--jobs", 1)
    assert (
        status == 0
        and "failed: units must be" in printed
        and read_yaml("s/best.yaml")["model"]["units"] == 30
    )
    status, printed = crwn(
        "tune", name, "--out", "s", "--jobs", 1, "--search.model.units", "[-1]", "--overwrite"
    )
    assert status == 1 and "every trial of clouds failed" in printed and not Path("s/best.yaml").exists()


def test_a_folder_keeps_its_search_and_the_users_files(crwn, config):
    words = ["tune", config(tasks=1), "--trials", 1, "--out", "s"]
    assert crwn(*words)[0] == 0
    before = Path("s/search.json").read_text()
    assert "recipe.steps was 6 and is now 7" in crwn(*words, "--recipe.steps", 7)[1]
    assert "search.recipe.lr" in crwn(*words, "--search.recipe.lr", "[0.1]")[1]
    assert "search.json is in the way" in crwn("run", "s/best.yaml", "--out", "s", "--overwrite")[1]
    write_data(tasks=3)
    assert "fingerprint was" in crwn(*words)[1]
    Path("s/best.yaml").write_text("mine")
    assert "best.yaml is in the way" in crwn(*words, "--overwrite")[1]
    assert (Path("s/search.json").read_text(), Path("s/best.yaml").read_text()) == (before, "mine")
    for old, new, cause in [
        ('"format_version": 2', '"format_version": 99', "upgrade"),
        ("complete", "x", "damaged"),
    ]:
        Path("s/search.json").write_text(before.replace(old, new))
        assert cause in crwn(*words, "--overwrite")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--trials", 0], "--trials must be"),
        (["--jobs", 0], "--jobs must be"),
        (["--search.recipe.rl", "[1]"], "search.recipe.rl: unknown key recipe.rl"),
        (["--search.recipe.optimizer", "[adam, adma]"], "Did you mean 'adam'"),
        (["--search.recipe.epochs", "{low: 0.5, high: 3}"], "must be a whole number"),
        (["--search.recipe.lr", "{low: 0, high: 3}"], "lr must be a finite number above 0"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(crwn, words, cause):
    status, printed = crwn("tune", "exp.yaml", *words)
    assert status == 1 and cause in printed and not Path("runs").exists()


def test_a_search_says_what_to_install(crwn, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "optuna" else find(name, *a)
    )
    for words in (["tune", "exp.yaml"], ["compare", "exp.yaml", "--tune", 2]):
        assert "pip install optuna" in crwn(*words)[1]


@pytest.mark.slow
def test_a_comparison_gives_every_method_the_same_trials(crwn, config):
    ewc = {"name": "Naive", "plugins": [{"name": "EWCPlugin", "ewc_lambda": 1}]}
    names = [
        config(),
        config("ewc", strategy=ewc, model={"width": 8}),
        config("ncm", strategy="ClosedForm", model="NCM", recipe={}),
        config("broken", model={"expansion": 0}),
    ]
    words = ["compare", *names, "--tune", 4, "--trial_tasks", 2, "--out", "c", "--seeds", 0]
    status, printed = crwn(*words, 1, "--jobs", 2)
    assert status == 1 and "broken-tuned failed, seed 0, 1: expansion must be" in printed
    assert "Tuning: 4 trials of 2 tasks for each method, on validation data." in printed
    rows = {row["run"]: row for row in read_csv("c/table.csv")}
    assert (rows["ncm"]["tuned_to"], rows["ewc-tuned"]["trials"]) == ("nothing to tune", "4")
    for name in ("clouds-tuned", "ewc-tuned"):
        best, ran = read_yaml(f"c/{name}/search/best.yaml"), read_yaml(f"c/{name}/seed-1/config.yaml")
        assert len(trials_of(f"c/{name}/search")) == 4 and rows[name]["data"].endswith("4 tasks")
        assert (best["recipe"]["lr"], best["strategy"]) == (ran["recipe"]["lr"], ran["strategy"])
    assert "strategy.plugins.0.ewc_lambda" in rows["ewc-tuned"]["tuned_to"]

    status, printed = crwn(*words, 2)
    assert printed.count("4 of them done already") == 2 and printed.count("already complete") == 3
    printed = crwn("compare", "clouds.yaml", "--out", "c")[1]
    assert "4 trials of 2 tasks (clouds-tuned, ewc-tuned); none (clouds)" in printed
    assert crwn("report", "c")[0] == 0 and "tuned to" in Path("c/report.html").read_text(encoding="utf-8")
