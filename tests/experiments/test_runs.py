"""``crwn run`` and ``crwn compare``."""

import csv
import json

import pytest
from support import results_of, same_state, scalars

from crwn_avalanche import load
from crwn_avalanche.cli import main
from crwn_avalanche.data.mnist import SAMPLE
from crwn_avalanche.experiments.run.folder import locked


@pytest.fixture
def crwn(few_root, tmp_path, capsys, monkeypatch, undrawn):
    """Runs a command on three tiny tasks. Returns its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*words, **flags):
        flags = {"data_root": few_root, "tasks": 3, "recipe.steps": 4, "report": "false", **flags}
        status = main([*map(str, words), *(f"--{k}={v}" for k, v in flags.items() if v is not None)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return command


@pytest.mark.parametrize("undrawn", [None], ids=["drawn"])  # in place of the fixture
def test_a_run_folder_and_its_config_reruns(crwn, tmp_path):
    status, printed = crwn("run", "paper/flynet-10d", out="a")
    results, points = results_of(tmp_path / "a"), scalars(tmp_path / "a")
    assert status == 0 and " left" in printed and f"{100 * results['mean_accuracy']:.2f}" in printed
    assert results["mean_accuracy"] == pytest.approx(sum(results["accuracy_matrix"][-1]) / 3)
    assert (results["forgetting"], results["forward_transfer"], results["bytes_per_task"]) == (0, None, 31364)
    assert points["accuracy/mean"][-1] == (3, pytest.approx(results["mean_accuracy"]))
    assert [step for step, _ in points["accuracy/task_001"]] == [2, 3]
    assert {
        "forgetting",
        "loss/train",
        "loss/eval",
        "accuracy/matrix",
        "_hparams_/session_start_info",
    } <= set(points)
    rows = list(csv.reader((tmp_path / "a" / "accuracy.csv").open(encoding="utf-8-sig")))
    assert rows[2] == ["10°", *map(str, results["accuracy_matrix"][1][:2]), ""]
    assert main(["run", "a/config.yaml", "--out", "b"]) == 0
    assert results_of(tmp_path / "b", timings=False) == results_of(tmp_path / "a", timings=False)


def test_evaluation_is_selectable_and_changes_nothing(crwn, tmp_path):
    shapes = {"all": ["xxx", "xxx", "xxx"], "seen": ["x..", "xx.", "xxx"], "current": ["x..", ".x.", "xxx"]}
    for mode, shape in shapes.items():
        crwn("run", "paper/neuromodnet-256", out=mode, evaluate=mode)
        matrix = results_of(tmp_path / mode)["accuracy_matrix"]
        assert ["".join("." if cell is None else "x" for cell in row) for row in matrix] == shape
        assert same_state(load(mode), load("all"))


def test_no_config_is_the_sample_with_a_report(crwn, tmp_path):
    status, printed = crwn("run", data_root=None, report=None, tasks=2, **{"model.units": 100})
    assert status == 0 and "sample of MNIST" in printed
    assert results_of(tmp_path / "runs" / "sample")["data"]["sample"]
    assert (tmp_path / "runs" / "sample" / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"data_root": "nowhere"}, "train-images-idx3-ubyte"),
        ({"data_root": None}, "download failed"),
        ({"recipe.lrr": 1}, "Did you mean 'lr'"),
        ({"recipe.lr": -1}, "lr must be"),
        ({"model.expansion": "ten"}, "whole number"),
        ({"model.expansion": 10**9}, "GiB"),
        ({"tasks": 37}, "the data has 36"),
        ({"split": "valid"}, "validation_size"),
        ({"accelerator": "abacus"}, "abacus"),
        ({"strategy.router.sise": 4}, "Did you mean 'size'"),
        ({"strategy.router.size": "few"}, "whole number"),
        ({"strategy": "JointTraining"}, "mtl-joint"),
        ({"precision": "8"}, "bf16-mixed"),
        ({"strategy": "Replay", "parallel": "task"}, "ReplayPlugin carries state"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(crwn, tmp_path, flags, cause):
    status, printed = crwn("run", "paper/flynet-10d", **flags)
    assert status == 1 and cause in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_run_is_never_overwritten_unasked(crwn, tmp_path):
    crwn("run", "paper/mtl", out="a", tasks=1)
    (tmp_path / "a" / "notes.txt").write_text("mine")
    before = results_of(tmp_path / "a")
    assert "--overwrite" in crwn("run", "paper/mtl", out="a")[1]
    assert "seed was 0 and is now 1" in crwn("run", "paper/mtl", "--resume", out="a", seed=1)[1]
    with locked(tmp_path / "a"):
        assert "another run is writing" in crwn("run", "paper/mtl", "--overwrite", out="a")[1]
    assert "other data" in crwn("run", "paper/mtl", "--resume", out="a", data_root=SAMPLE)[1]
    assert results_of(tmp_path / "a") == before
    assert crwn("run", "paper/mtl", "--overwrite", out="a", seed=1, tasks=1)[0] == 0
    assert results_of(tmp_path / "a")["seed"] == 1
    assert (tmp_path / "a" / "notes.txt").exists()


@pytest.mark.parametrize("name", ["figures/thesis.pdf", "config.yaml", "checkpoint/mine.pt", "results.json"])
def test_the_users_files_under_a_runs_names_are_never_removed(crwn, tmp_path, name):
    path = tmp_path / "mine" / name
    path.parent.mkdir(parents=True)
    path.write_text("format_version: 1")
    for flags in ([], ["--overwrite"]):
        status, printed = crwn("run", "paper/mtl", *flags, out="mine")
        assert status == 1 and "no part of a run" in printed and "--overwrite" not in printed
    assert crwn("run", "paper/mtl", "--resume", out="mine")[0] == 1
    assert path.read_text() == "format_version: 1"


@pytest.mark.parametrize("config", ["paper/batch-ensemble", "replay", "ewc"])
def test_raising_tasks_extends_a_run(crwn, tmp_path, config):
    flags = {"model.width": 16} | ({"strategy.mem_size": 20} if config == "replay" else {})
    crwn("run", config, out="whole", **flags)
    crwn("run", config, out="parts", tasks=2, **flags)
    status, printed = crwn("run", config, "--resume", out="parts", **flags)
    assert status == 0 and "task 2/3" not in printed and "warning" not in printed
    assert results_of(tmp_path / "parts", timings=False) == results_of(tmp_path / "whole", timings=False)
    assert scalars(tmp_path / "parts") == scalars(tmp_path / "whole")


OWN_STRATEGY = """
from avalanche.training import Naive

class Broken(Naive):
    def backward(self):
        raise RuntimeError("it broke")
"""


def test_compare(crwn, tmp_path):
    name = "=a_b%|<i>[/x]"
    (tmp_path / "own_strategy.py").write_text(OWN_STRATEGY)
    (tmp_path / "broken.yaml").write_text("strategy: own_strategy.Broken")
    (tmp_path / "odd.yaml").write_text(
        f"name: '{name}'\nmodel: NeuroModNet\npublished: 90.59\nrecipe: {{steps: 4}}"
    )
    words = ["compare", "broken.yaml", "odd.yaml", "--seeds", 0, 1]
    status, printed = crwn(*words, out="c", tasks=2, **{"recipe.steps": None})
    assert status == 1 and name in printed and "broken failed, seed 0, 1: RuntimeError: it broke" in printed

    broken, odd = csv.DictReader((tmp_path / "c" / "table.csv").open(encoding="utf-8-sig"))
    one, two = (results_of(folder)["mean_accuracy"] for folder in sorted(tmp_path.glob("c/a_b*/seed-*")))
    assert (broken["seeds"], broken["mean_accuracy"], odd["run"], odd["published"]) == (
        "0",
        "",
        f"'{name}",
        "0.9059",
    )
    assert [float(odd["mean_accuracy"]), float(odd["deviation"])] == pytest.approx(
        [(one + two) / 2, abs(one - two) / 2**0.5]
    )
    assert r"| =a\_b%\|&lt;i&gt;\[/x\] |" in (tmp_path / "c" / "table.md").read_text(encoding="utf-8")
    assert (
        r"=a\_b\%\textbar{}\textless{}i\textgreater{}{[}/x] &" in (tmp_path / "c" / "table.tex").read_text()
    )

    status, printed = crwn("compare", "odd.yaml", "naive", "mtl-joint", out="c", tasks=2)
    assert status == 0 and printed.count("already complete") == 1 and "different data" not in printed
    assert scalars(tmp_path / "c" / "naive").keys() == scalars(next(tmp_path.glob("c/a_b*/seed-0"))).keys()
    assert results_of(tmp_path / "c" / "mtl-joint" / "seed-0")["forgetting"] is None

    before = json.loads((tmp_path / "c" / "comparison.json").read_text())
    assert "recipe.steps was 4 and is now 5" in crwn("compare", "naive", out="c", **{"recipe.steps": 5})[1]
    assert json.loads((tmp_path / "c" / "comparison.json").read_text()) == before

    assert "different data" in crwn("compare", "paper/mtl", out="c", tasks=2, data_root=SAMPLE)[1]
    for kind in ("csv", "md", "tex"):
        assert "other examples" in (tmp_path / "c" / f"table.{kind}").read_text(encoding="utf-8")


def test_the_seeds_of_a_row_share_one_config_and_outlive_a_failed_command(crwn, tmp_path):
    def row(*words, **flags):
        status = crwn("compare", "paper/neuromodnet-256", *words, out="c", tasks=1, **flags)[0]
        entries = json.loads((tmp_path / "c" / "comparison.json").read_text())["runs"]
        assert len(entries) == 1 + ("0" in words and "1" in words)
        (cells,) = csv.DictReader((tmp_path / "c" / "table.csv").open(encoding="utf-8-sig"))
        return status, cells["seeds"], cells["mean_accuracy"]

    first, other = row(), {"recipe.lr": 1e-7}
    assert row("--seeds", "1", **other) == row("--seeds", "1", "--overwrite", **other) == (1, *first[1:])
    assert row("--overwrite", data_root="nowhere") == (1, *first[1:])
    assert row("--seeds", "1", "0", "--overwrite", **other)[:2] == (0, "2")
