"""No command removes or replaces what it did not write, or writes outside its folder."""

import json
import shutil
from pathlib import Path

import pytest
from support import results_of

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1" / "comparison"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_overwrite_and_resume_spare_the_neighbour(crwn):
    shutil.copy("exp.yaml", "exp-2.yaml")
    crwn("run", "exp.yaml", "--tasks", 1)
    crwn("run", "exp-2.yaml", "--tasks", 1)
    before = contents("runs/exp-2")
    assert (
        crwn("run", "exp.yaml", "--overwrite", "--tasks", 2)[0] == crwn("run", "exp.yaml", "--resume")[0] == 0
    )
    assert contents("runs/exp-2") == before and len(results_of(Path("runs/exp"))["task_names"]) == 3


def test_files_among_a_runs_own_outlive_it(crwn):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 2, "--report", "true")
    names = [
        "figures/thesis.png",
        "figures/tree.csv",
        "checkpoint/mine.pt",
        "checkpoint/tensors/mine.safetensors",
    ]
    mine = {Path("r", name): b"mine" for name in (*names, "tensorboard/events.out.tfevents.1.host.1.0")}
    for path, content in mine.items():
        path.write_bytes(content)
    assert crwn("run", "exp.yaml", "--out", "r", "--resume")[0] == 0
    status, printed = crwn("report", "r")
    assert status == 1 and "tree.csv is in the way" in printed
    assert crwn("run", "exp.yaml", "--out", "r", "--overwrite", "--tasks", 1)[0] == 0
    left = contents("r")
    assert mine.items() <= left.items() and Path("r/report.html") not in left
    assert sorted(path.name for path in Path("r/figures").iterdir()) == ["thesis.png", "tree.csv"]
    assert len(list(Path("r/tensorboard").iterdir())) == 2


def test_a_users_page_is_kept(crwn):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)
    Path("r/report.html").write_text("mine")
    before = contents("r")
    for words in (["report", "r"], ["run", "exp.yaml", "--out", "r", "--overwrite", "--report", "true"]):
        assert "report.html is in the way" in crwn(*words)[1] and contents("r") == before
    assert crwn("run", "exp.yaml", "--out", "r", "--overwrite", "--tasks", 1)[0] == 0
    assert Path("r/report.html").read_text() == "mine"


def test_a_users_table_is_kept_and_so_is_an_edited_one(crwn):
    for folder in ("paper", "edited"):
        Path(folder).mkdir()
        if folder == "edited":
            assert crwn("compare", "exp.yaml", "--out", folder, "--tasks", 1)[0] == 0
        Path(folder, "table.tex").write_text("mine")
        status, printed = crwn("compare", "exp.yaml", "--out", folder, "--overwrite")
        assert status == 1 and "table.tex is in the way" in printed
        assert Path(folder, "table.tex").read_text() == "mine"


def test_what_the_first_release_wrote_counts_as_ours(crwn):
    run = shutil.copytree(RELEASED, Path("old")) / "flynet-10d" / "seed-0"
    (run / "figures").mkdir()
    for name in ("tree.png", "thesis.png"):
        (run / "figures" / name).write_text(name)
    page = '<meta name="generator" content="crwn-avalanche 0.1.0"><a href="figures/tree.png">PNG</a>'
    (run / "report.html").write_text(page)
    assert crwn("compare", "exp.yaml", "--name", "flynet-10d", "--out", "old", "--overwrite")[0] == 0
    assert [path.name for path in (run / "figures").iterdir()] == ["thesis.png"]
    assert [path.suffix for path in (run / "tensorboard").iterdir()] == [".crwn"]
    assert "tasks.npz" in (run / "config.yaml").read_text() and not (run / "report.html").exists()


@pytest.mark.parametrize(
    "name", ["exp", "exp/seed-0/checkpoint", "exp/seed-0/tensorboard", "table.md", ".lock"]
)
def test_nothing_is_written_through_a_link(crwn, name):
    crwn("compare", "exp.yaml", "--out", "c", "--tasks", 1)
    Path("outside").mkdir()
    Path("c", name).touch()
    Path("c", name).symlink_to(Path("c", name).rename("outside/moved").absolute())
    before = contents("outside")
    status, printed = crwn("compare", "exp.yaml", "--out", "c", "--overwrite")
    assert status == 1 and "through a link" in printed and contents("outside") == before


def test_neither_figures_nor_unfinished_files_follow_a_link(crwn):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)
    Path("outside").mkdir()
    Path("outside/notes").write_text("mine")
    Path("r/figures").symlink_to("../outside")
    Path("r/.results.json.partial").symlink_to("../outside/notes")
    assert crwn("run", "exp.yaml", "--out", "r", "--overwrite", "--tasks", 1)[0] == 0
    assert "through a link" in crwn("report", "r")[1]
    assert contents("outside") == {Path("outside/notes"): b"mine"}


@pytest.mark.parametrize("place", ["../other/seed-0", "../seed-0", "/other/seed-0"])
def test_a_comparison_cannot_point_outside(crwn, place):
    Path("c").mkdir()
    entry = {"name": "exp", "seed": 0, "folder": place, "error": None}
    Path("c/comparison.json").write_text(json.dumps({"format_version": 1, "runs": [entry]}))
    assert "comparison.json is damaged" in crwn("compare", "exp.yaml", "--out", "c", "--overwrite")[1]
    assert sorted(path.name for path in Path().iterdir()) == ["c", "exp.yaml", "tasks.npz"]
