"""A comparison's table, from results that are written by hand."""

import csv
import statistics

import pytest

from crwn_avalanche.experiments.compare.comparison import summarize, write_comparison
from crwn_avalanche.experiments.compare.files import write_tables
from crwn_avalanche.experiments.compare.tables import table_notes, table_of
from crwn_avalanche.experiments.run.results import read_results
from crwn_avalanche.storage.files import write_json

BUDGET = {"steps": None, "epochs": 5, "batch_size": 10, "total_steps": 100, "total_examples": 1000}
CONDITIONS = {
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
        write_json(place / "results.json", {"format_version": 1, **results, "data": data, **newer})
    write_comparison(folder, entries)
    rows = summarize(folder)
    write_tables(folder, rows)
    table = table_of(rows)
    return {cells[0]: dict(zip(table.header, cells, strict=True)) for cells in table.body}, table_notes(rows)


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_differences_from_the_best_are_paired_by_seed(tmp_path):
    scores = {"weak": {2: 0.85, 1: 0.6, 0: 0.4, 7: 0.1}, "best": {0: 0.5, 1: 0.8, 2: 0.9}}
    runs = [(name, seed, score, CONDITIONS) for name in scores for seed, score in scores[name].items()]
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
    _, (_, *cautions) = tabulate(tmp_path, ("a", 0, 0.5, CONDITIONS), ("b", 0, 0.6, CONDITIONS | change))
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
        {"backbone": CONDITIONS["backbone"]},
        {"backbone": None, "code": {"mine.Method": "0123"}},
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
    table, _ = tabulate(tmp_path, ("a", 0, 0.2, {}), ("a", 1, 0.4, {"backbone": CONDITIONS["backbone"]}))
    assert table["a"]["final %"] == "30.00 ± 14.14"


def network(**keys):
    return CONDITIONS | {"backbone": CONDITIONS["backbone"] | keys}


def test_networks_with_other_weights_are_not_averaged_and_are_named(tmp_path):
    one, newer, other = (network(digest=d, library_version=v) for d, v in ("a1", "a2", "b1"))
    runs = [("a", 0, 0.2, one), ("a", 1, 0.4, newer), ("b", 0, 0.5, one), ("b", 1, 0.7, other)]
    table, notes = tabulate(tmp_path, *runs)
    assert [row["final %"] for row in table.values()] == ["30.00 ± 14.14", "50.00", "70.00"]
    assert notes[1].endswith("weights of a/net at 224 x 224 in bfloat16: a (a, b (seed 0)); b (b (seed 1)).")


def test_the_caption_gives_the_first_task_and_the_backbones_output(tmp_path):
    pooled, blocks = (network(output=kind) | {"classes_seen": [50, 60, 100]} for kind in ("pooled", "blocks"))
    _, notes = tabulate(tmp_path / "same", ("a", 0, 0.2, pooled), ("b", 0, 0.4, pooled))
    assert "First task: 50 of 100 classes." in notes[0] and "Backbone output: pooled." in notes[0]
    _, notes = tabulate(tmp_path / "other", ("a", 0, 0.2, pooled), ("b", 0, 0.4, blocks))
    assert notes[1:] == ["These runs differ in backbone output: pooled (a); blocks (b)."]


def test_older_results_take_the_backbones_output_from_their_config(tmp_path):
    tabulate(tmp_path, ("a", 0, 0.2, CONDITIONS))
    (tmp_path / "a/seed-0/config.yaml").write_text("model: {backbone_output: blocks}")
    assert read_results(tmp_path / "a/seed-0")["backbone"]["output"] == "blocks"


def test_older_results_are_shown_by_todays_definitions_or_not_at_all(tmp_path):
    matrix = [[0.1, None, None], [0.3, 0.9, None], [0.2, 0.8, 0.8]]
    first = {"accuracy_matrix": matrix, "task_names": [*"abc"], "backward_transfer": 0.0}
    second = first | {"final_accuracy": 0.6, "test_sizes": [8, 1, 1], "scenario": "task"}
    sparse = second | {"accuracy_matrix": [matrix[0], [None, 0.9, None], matrix[2]]}
    runs = {"first": first, "second": second, "sparse": sparse}
    table, _ = tabulate(tmp_path, *((name, 0, 0.6, keys) for name, keys in runs.items()))
    assert [
        [row[key] for key in ("final %", "mean of tasks %", "max forgetting")] for row in table.values()
    ] == [
        ["–", "60.00", "10.00"],
        ["32.00", "60.00", "10.00"],
        ["32.00", "60.00", "–"],
    ]
    assert "evaluate: current" in (tmp_path / "table.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("split", ["test", "valid"])
def test_a_sweep_that_was_ranked_on_test_data_says_so(tmp_path, split):
    keys = {"data": {"name": "D", "fingerprint": "f", "tasks": 1, "split": split}}
    tabulate(tmp_path, ("a", 0, 0.2, keys), ("b", 0, 0.4, keys))
    rows = summarize(tmp_path)
    for row, rate in zip(rows, "12", strict=True):
        row.swept = {"recipe.lr": rate, "recipe.steps": "5"}
    assert ("The sweep of recipe.lr is ranked on test data" in table_notes(rows)[-1]) == (split == "test")


@pytest.mark.parametrize("task_bytes", [0, 8])
def test_storage_by_task_is_shown_only_if_a_method_has_any(tmp_path, task_bytes):
    costs = CONDITIONS | {"bytes_per_task": 0, "shared_bytes": 10**8, "train_seconds": 0.31}
    table, _ = tabulate(tmp_path, ("a", 0, 0.2, costs), ("b", 0, 0.4, costs | {"bytes_per_task": task_bytes}))
    assert ("shared bytes" in table["a"]) == ("bytes a task" in table["a"]) == bool(task_bytes)
    assert table["a"]["training s"] == "0.3"
    assert float(read_csv(tmp_path / "table.csv")[0]["shared_bytes"]) == 10**8


@pytest.mark.parametrize(("scenario", "seeds"), [("class", 1), ("task", 2)])
def test_the_table_says_how_to_read_it(tmp_path, scenario, seeds):
    keys = CONDITIONS | {"scenario": scenario, "forward_transfer": -0.1}
    tabulate(tmp_path, *((name, seed, 0.5, keys) for name in "ab" for seed in range(seeds)))
    text = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert ("deviation over seeds" in text) == ("paired by seed" in text) == (seeds > 1)
    assert ("untrained model's luck" in text) == (scenario == "class")
