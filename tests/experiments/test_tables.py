"""A comparison's table, from results that are written by hand."""

import csv
import statistics

import pytest

from crwn_avalanche.experiments.compare.comparison import summarize, write_comparison
from crwn_avalanche.experiments.compare.tables import table_cells, table_notes, write_tables
from crwn_avalanche.experiments.run.results import write_results

BUDGET = {"steps": None, "epochs": 5, "batch_size": 10, "total_steps": 100, "total_examples": 1000}
PROTOCOL = {
    "scenario": "class",
    "scenario_enforced": True,
    "class_order": [3, 1, 0, 2],
    "backbone": {"name": "a/net", "size": [224, 224], "precision": "bfloat16"},
    "budget": BUDGET,
    "memory_bytes": 1234,
}


def tabulate(folder, *runs):
    """Each run is its name, its seed, its accuracy, and the keys that the first release lacked."""
    entries = []
    for name, seed, accuracy, newer in runs:
        entries.append({"name": name, "seed": seed, "folder": f"{name}/seed-{seed}", "error": None})
        (place := folder / entries[-1]["folder"]).mkdir(parents=True)
        results = {"name": name, "seed": seed, "complete": True, "strategy": "S", "model": "M"}
        results |= {"mean_accuracy": accuracy, "accuracy_matrix": [[accuracy]], "task_names": ["t"]}
        data = {"name": "D", "fingerprint": f"f{seed}", "tasks": 1, "split": "test"}
        write_results(place, {**results, "data": data, **newer})
    write_comparison(folder, entries)
    rows = summarize(folder)
    write_tables(folder, rows)
    header, body = table_cells(rows)
    return {cells[0]: dict(zip(header, cells, strict=True)) for cells in body}, table_notes(rows)


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_differences_from_the_best_are_paired_by_seed(tmp_path):
    scores = {"weak": {2: 0.85, 1: 0.6, 0: 0.4, 7: 0.1}, "best": {0: 0.5, 1: 0.8, 2: 0.9}}
    runs = [(name, seed, score, PROTOCOL) for name in scores for seed, score in scores[name].items()]
    table, notes = tabulate(tmp_path, *runs)
    gaps = [-0.1, -0.2, -0.05]
    weak, _ = read_csv(tmp_path / "table.csv")
    assert float(weak["from_best"]) == pytest.approx(statistics.fmean(gaps))
    assert float(weak["from_best_deviation"]) == pytest.approx(statistics.stdev(gaps))
    assert (table["weak"]["from best"], table["best"]["memory bytes"]) == ("-11.67 ± 7.64", "1,234")
    seeds = read_csv(tmp_path / "seeds.csv")
    assert [(row["run"], int(row["seed"]), float(row["final_accuracy"])) for row in seeds] == [
        r[:3] for r in runs
    ]
    assert notes == [
        "Data: D, 1 task. Scenario: class. Class order: 3, 1, 0, 2. Backbone: a/net at 224 x 224 in bfloat16. "
        "Budget: 5 epochs a task, in batches of 10."
    ]
    assert all(notes[0] in (tmp_path / f"table.{kind}").read_text(encoding="utf-8") for kind in ("md", "tex"))


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"scenario": "task"}, "differ in scenario: class (a); task (b)"),
        ({"backbone": None}, "differ in backbone: a/net at 224 x 224 in bfloat16 (a); none (b)"),
        ({"budget": None}, "one pass, in closed form (b)"),
        ({"upper_bound": True, "budget": {**BUDGET, "total_steps": 99}}, "b is no upper bound here"),
        ({"upper_bound": True, "budget": {**BUDGET, "total_examples": 999}}, "smaller budget than a."),
        ({"upper_bound": True}, None),
    ],
)
def test_what_makes_a_comparison_unfair_is_said(tmp_path, change, note):
    _, (_, *cautions) = tabulate(tmp_path, ("a", 0, 0.5, PROTOCOL), ("b", 0, 0.6, PROTOCOL | change))
    assert [note in caution for caution in cautions] == [True] * (note is not None)


def test_older_results_tabulate_beside_newer_ones(tmp_path):
    unbound = {"scenario": "domain", "backbone": None, "memory_bytes": 8}
    table, notes = tabulate(tmp_path, ("old", 0, 0.5, {}), ("both", 0, 0.2, {}), ("both", 1, 0.4, unbound))
    assert (table["old"]["final %"], table["both"]["final %"]) == ("50.00", "30.00 ± 14.14")
    assert "memory bytes" not in table["both"] and "not recorded (old); domain (both)" in notes[1]


@pytest.mark.parametrize(
    "change",
    [
        {"scenario": "task", "scenario_enforced": True},
        {"backbone": PROTOCOL["backbone"]},
        {"data": {"name": "D", "fingerprint": "f", "tasks": 2, "split": "test"}},
    ],
)
def test_seeds_that_do_not_belong_together_are_not_averaged(tmp_path, change):
    table, notes = tabulate(tmp_path, ("a", 0, 0.2, {"backbone": None}), ("a", 1, 0.9, change))
    assert {name: row["final %"] for name, row in table.items()} == {
        "a (seed 0)": "20.00",
        "a (seed 1)": "90.00",
    }
    assert "not averaged" in notes[-1]


def test_a_seed_joins_older_ones_that_did_not_record_their_backbone(tmp_path):
    table, _ = tabulate(tmp_path, ("a", 0, 0.2, {}), ("a", 1, 0.4, {"backbone": PROTOCOL["backbone"]}))
    assert table["a"]["final %"] == "30.00 ± 14.14"


@pytest.mark.parametrize("task_bytes", [0, 8])
def test_storage_by_task_is_shown_only_if_a_method_has_any(tmp_path, task_bytes):
    costs = PROTOCOL | {"bytes_per_task": 0, "shared_bytes": 10**8, "train_seconds": 0.31}
    table, _ = tabulate(tmp_path, ("a", 0, 0.2, costs), ("b", 0, 0.4, costs | {"bytes_per_task": task_bytes}))
    assert ("shared bytes" in table["a"]) == ("bytes a task" in table["a"]) == bool(task_bytes)
    assert table["a"]["training s"] == "0.3"
    assert float(read_csv(tmp_path / "table.csv")[0]["shared_bytes"]) == 10**8


@pytest.mark.parametrize(("scenario", "seeds"), [("class", 1), ("task", 2)])
def test_the_table_says_how_to_read_it(tmp_path, scenario, seeds):
    keys = PROTOCOL | {"scenario": scenario, "forward_transfer": -0.1}
    tabulate(tmp_path, *((name, seed, 0.5, keys) for name in "ab" for seed in range(seeds)))
    text = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert ("deviation over seeds" in text) == ("paired by seed" in text) == (seeds > 1)
    assert ("untrained model's luck" in text) == (scenario == "class")
