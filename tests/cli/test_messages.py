"""What the commands print, and what starting one imports."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import results_of

from crwn_avalanche.experiments.run import build


def test_list(crwn):
    status, printed = crwn("list")
    words = set(printed.replace(",", " ").split())
    assert status == 0 and {"configs:", "encoders:", "sources:", "paper/flynet-10d", "pooled"} <= words
    assert {"CRWN", "Replay", "FlyNet", "RotationMNIST"} <= words


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "~nobody-at-all/exp.yaml"], "neither a file"),
        (["run", "exp.yaml", "--data.path", "~nobody-at-all/x.npz"], "~nobody-at-all"),
        (["report", "~nobody-at-all"], "is not a folder"),
        (["run", "exp.yaml", "--seed", 2**70], "seed must be at most"),
        (["compare", "exp.yaml", "--seeds", 2**70], "seed must be at most"),
        (["run", "exp.yaml", "--threads", 2**70], "threads must be at most"),
        (["run", "exp.yaml", "--recipe.batch_size", 2**70], "batch_size must be at most"),
        (["run", "--data.num_classes", 10**8], "100,000,000 classes would need"),
        (["run", "exp.yaml", "--out", "caf\udce9"], "is not UTF-8"),
        (["run", "exp.yaml", "--data.path", "a\x1b[2J\nb.npz"], r"a\x1b[2J\nb.npz"),
    ],
)
def test_an_error_is_one_line_with_its_cause(crwn, words, cause):
    status, printed = crwn(*words)
    assert status == 1 and cause in printed and printed.count("\n") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["exp.yaml", "tasks.npz"]


def test_running_out_of_memory_says_so(crwn, monkeypatch):
    def exhaust(*arguments):
        raise MemoryError

    monkeypatch.setattr(build, "build_untrained_model", exhaust)
    assert "out of memory" in crwn("run", "exp.yaml")[1]


@pytest.mark.parametrize(
    "runs",
    [
        "",
        ', "runs": 3',
        ', "runs": [3]',
        ', "runs": [{"name": [], "seed": 0, "folder": "a/seed-0", "error": null}]',
    ],
)
def test_a_damaged_comparison_is_named(crwn, runs):
    Path("comparison.json").write_text(f'{{"format_version": 1{runs}}}')
    for words in (["report", "."], ["compare", "exp.yaml", "--out", "."]):
        assert "comparison.json is damaged" in crwn(*words)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
def test_names_reach_the_terminal_as_text(crwn):
    name = os.fsdecode(b"caf\xe9\x1b[2J\x07")
    shutil.copy("exp.yaml", f"{name}.yaml")
    for command in ("run", "compare"):
        status, printed = crwn(command, f"{name}.yaml", "--out", command, "--tasks", 1)
        assert status == 0 and r"caf\udce9\x1b[2J\x07" in printed and not {"\x1b", "\x07"} & set(printed)
    assert results_of(Path("run"))["name"] == name and crwn("report", "compare")[0] == 0
    assert "\x1b" not in Path("compare/table.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "crwn_avalanche", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data_root" in done.stdout
    assert "crwn_avalanche.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.slow
def test_a_report_imports_nothing_from_the_folder_even_when_started_there(crwn):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)
    for module in ("quadprog", "yaml", "jinja2"):
        Path("r", f"{module}.py").write_text("open('ran', 'w')\nraise ImportError\n")
    subprocess.run([sys.executable, "-m", "crwn_avalanche", "report", "."], cwd="r", check=True)
    assert Path("r/report.html").exists() and not Path("r/ran").exists()
