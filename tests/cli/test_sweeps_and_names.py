"""Each row of a table, and each run, has a name that says what it is."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from support import results_of

from crwn_avalanche.experiments.config.config import find_configs, read_config, shipped_names


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_sweep_gives_a_row_and_a_column_for_what_varies(crwn):
    words = ["compare", "exp.yaml", "--tasks", 1, "--jobs", 1, "--out", "c", "--sweep", "recipe.lr=0.1, 3e-1"]
    status, printed = crwn(*words, "--sweep=data.task_order=[0, 1],[1, 0]")
    assert status == 0, printed
    chosen = [(rate, order) for rate in ("0.1", "3e-1") for order in ("[0, 1]", "[1, 0]")]
    for table in ("table", "seeds"):
        assert [(row["recipe.lr"], row["data.task_order"]) for row in read_csv(f"c/{table}.csv")] == chosen
    entries = json.loads(Path("c/comparison.json").read_text())["runs"]
    stored = [yaml.safe_load(Path("c", entry["folder"], "config.yaml").read_text()) for entry in entries]
    assert [(run["recipe"]["lr"], str(run["data"]["task_order"])) for run in stored] == [
        (float(rate), order) for rate, order in chosen
    ]
    header, _, first, *_ = Path("c/table.md").read_text(encoding="utf-8").splitlines()
    assert "| recipe.lr |" in header and first.startswith("| exp |") and "| 0.1 |" in first


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--sweep", "recipe.lr"], "needs a key and its values"),
        (["--sweep", "recipe.lr=0.1,,0.3"], "needs a key and its values"),
        (["--sweep", "seed=1,2"], "use --seeds"),
        (["--sweep", "lr=1,2"], "Did you mean 'recipe.lr'"),
        (["--sweep", "recipe.lr=1,2", "--recipe.lr", 3], "a second time"),
        (["--trial_tasks", 2], "--tune, which is not given"),
    ],
)
def test_a_bad_sweep_is_refused(crwn, words, cause):
    status, printed = crwn("compare", "exp.yaml", *words)
    assert status == 1 and cause in printed and not Path("runs").exists()


def test_no_two_shipped_configs_share_a_name():
    names = {name: read_config(find_configs(name)[0]).name for name in shipped_names()}
    assert len(set(names.values())) == len(names)
    assert [names[key] for key in ("replay", "cifar100/replay", "cifar100/ncm")] == [
        "replay",
        "cifar100-replay",
        "ncm",
    ]


def test_a_run_on_other_data_is_named_after_that(crwn):
    words = ["run", "--data", "NpzTasks", "--data.path", "tasks.npz", "--model.encoder", "gaussian"]
    words += ["--recipe.steps", 1, "--report", "false"]
    assert crwn(*words, "--tasks", 1)[0] == 0 and results_of(Path("runs/NpzTasks"))["name"] == "NpzTasks"


def test_the_list_names_no_plugin_that_is_refused(crwn):
    names = set(crwn("list")[1].replace(",", " ").split())
    assert {"ReplayPlugin", "EWCPlugin", "LwFPlugin"} <= names
    assert not {"CoPEPlugin", "LFLPlugin", "SupervisedPlugin", "LRSchedulerPlugin"} & names
