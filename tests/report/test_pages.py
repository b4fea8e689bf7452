"""The page and its files, from real runs of the command line."""

import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml

from crwn_avalanche import CRWNError, load
from crwn_avalanche.analysis import context_matrix
from crwn_avalanche.cli import main
from crwn_avalanche.report import write_report

NAMES = ["$x_1", "<b>a, (b)</b>", "=1+1"]
TITLE = "<script>alert(1)</script>"
FIGURES = {
    *("accuracy_matrix", "accuracy_curves", "train_loss", "accuracy_against_bytes"),
    *("contexts_before", "contexts_after", "task_map", "tree", "contexts_sorted"),
    *("task_similarity", "class_similarity", "reconstructions", "reconstructions_all"),
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.sources, self.links = "", set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.figures = {
            link.split("/")[-1].removesuffix(".png") for link in self.links if link.endswith(".png")
        }

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [
            value for name, value in attributes if name == "src" or (tag, name) == ("link", "href")
        ]
        self.links += [value for name, value in attributes if (tag, name) == ("a", "href")]

    def handle_data(self, data):
        self.text += data


def write_data(path, shape=(6, 6), seed=0):
    draws = np.random.default_rng(seed)
    y, task = np.arange(180) % 3, np.repeat(NAMES, 60)
    x = 0.7 * draws.random((3, *shape))[y] + 0.3 * draws.random((180, *shape))
    np.savez(path, x=x.astype("float32"), y=y, task=task)


def write_config(folder, file="run", **values):
    if not (folder / "tasks.npz").exists():
        write_data(folder / "tasks.npz")
    data = {"name": "NpzTasks", "path": "tasks.npz"}
    config = {"data": data, "recipe": {"steps": 30}, "report": False, **values}
    (folder / f"{file}.yaml").write_text(yaml.safe_dump(config))
    return str(folder / f"{file}.yaml")


def run(folder, **values):
    assert main(["run", write_config(folder, **values), "--out", str(folder / "out")]) == 0
    return folder / "out"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_run_gives_one_page_that_stands_alone_and_keeps_names_as_text(tmp_path, capsys):
    folder = run(tmp_path, name=TITLE)
    assert main(["report", str(folder)]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == str(folder / "report.html")
    page = Page(folder / "report.html")
    assert page.figures == FIGURES
    assert all(source.startswith("data:") for source in page.sources)
    assert all(link.startswith("#") or (folder / link).is_file() for link in page.links)
    assert not {"script", "b"} & page.tags and "url(" not in page.text
    assert TITLE in page.text and sum(name in page.text for name in NAMES) >= 2
    assert f"{json.loads((folder / 'results.json').read_text())['mean_accuracy']:.2%}" in page.text
    figures = folder / "figures"
    for name in FIGURES:
        assert (figures / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert len(read_csv(figures / f"{name}.csv")) > 1
    assert all(f"'{name}':" in (figures / "tree.nwk").read_text() for name in NAMES)
    header, *rows = read_csv(figures / "contexts_after.csv")
    assert header == ["task", "$x_1", "<b>a, (b)</b>", "'=1+1"]
    cosines = np.array([row[1:] for row in rows], dtype=float)
    np.testing.assert_allclose(cosines, context_matrix(load(folder)).cosines, atol=1e-5)
    assert read_csv(figures / "accuracy_matrix.csv")[1][2:] == ["", ""]


def test_what_is_gone_or_changed_is_said_on_the_page(tmp_path, undrawn):
    folder = run(tmp_path)
    write_data(tmp_path / "tasks.npz", seed=1)
    page = Page(write_report(folder))
    assert "has changed since the run" in page.text and "The noise is not removed" in page.text
    assert page.figures == FIGURES - {"task_similarity", "class_similarity"}

    (tmp_path / "tasks.npz").unlink()
    assert "the run's data cannot be read" in Page(write_report(folder)).text

    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["data"] = {"name": "os.mkdir", "path": str(tmp_path / "made")}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert "runs no code" in Page(write_report(folder)).text and not (tmp_path / "made").exists()

    shutil.rmtree(folder / "checkpoint")
    results = json.loads((folder / "results.json").read_text())
    results.update(complete=False, accuracy_matrix=results["accuracy_matrix"][:1], forgetting=None)
    (folder / "results.json").write_text(json.dumps(results))
    page = Page(write_report(folder))
    assert "the run's model cannot be read" in page.text and "accuracy_matrix" in page.figures
    assert (
        "learned 1 of 3 tasks" in page.text and "not measured" in page.text and "Final acc" not in page.text
    )


@pytest.mark.parametrize(
    ("values", "shape", "missing", "reason"),
    [
        ({"tasks": 1}, (6, 6), {"task_map", "tree", "contexts_sorted", "task_similarity"}, "at least two"),
        (
            {"tasks": 2, "evaluate": "current"},
            (12,),
            {"reconstructions", "reconstructions_all"},
            "not images",
        ),
        (
            {"model": {"encoder": "local", "name": "FlyNet"}},
            (3, 16, 16),
            {"contexts_before"},
            "start at zero",
        ),
        ({"model": "GSH"}, (6, 6), {n for n in FIGURES if n.startswith(("con", "tree", "task_m"))}, "alike"),
    ],
    ids=["one task", "vectors", "colour", "shared"],
)
def test_what_does_not_apply_is_left_out_with_its_reason(values, shape, missing, reason, tmp_path, undrawn):
    write_data(tmp_path / "tasks.npz", shape)
    page = Page(write_report(run(tmp_path, **values)))
    assert page.figures == FIGURES - missing and reason in page.text


def test_a_comparison_shows_every_method_and_every_failure(tmp_path, undrawn):
    configs = [
        write_config(tmp_path, "supsup", name="a/../b", strategy="SupSup", model={"width": 8}),
        write_config(tmp_path, "naive", strategy="Naive", model={"width": 8}),
        write_config(tmp_path, "broken", model={"expansion": 0}),
    ]
    out = tmp_path / "out"
    assert main(["compare", *configs, "--seeds", "0", "1", "--out", str(out)]) == 1
    page = Page(write_report(out))
    assert "broken failed, seed 0, 1: expansion must be" in page.text
    assert "inner joins hold in all 2 seeds" in page.text and "naive: MLP treats all tasks alike" in page.text
    assert all(link.startswith("#") or (out / link).is_file() for link in page.links)
    assert sorted(path.name for path in (out / "figures").iterdir() if path.is_dir()) == ["1-a-b", "2-naive"]
    _, supsup, naive = read_csv(out / "figures" / "accuracy_against_bytes.csv")
    seeds = [json.loads(path.read_text())["mean_accuracy"] for path in out.glob("naive/*/results.json")]
    assert (supsup[0], naive[1], float(naive[2])) == ("a/../b", "0", pytest.approx(np.mean(seeds), abs=1e-5))

    for path in out.glob("*/*/results.json"):
        path.write_text("{")
    page = Page(write_report(out))
    assert "0 finished runs" in page.text and "is damaged" in page.text and not page.figures


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "", "neither results.json nor comparison.json"),
        ("results.json", "{", "damaged"),
        ("results.json", '{"format_version": 1}', "damaged"),
        ("results.json", '{"format_version": 99}', "upgrade"),
        ("comparison.json", '{"format_version": 1, "runs": [{}]}', "damaged"),
    ],
)
def test_a_folder_without_results_is_refused_and_left_alone(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(CRWNError, match=message):
        write_report(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]
