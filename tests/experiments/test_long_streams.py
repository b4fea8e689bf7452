"""Scores that are used again, and files that a long stream writes only now and then."""

import csv

import pytest
import torch
from support import results_of, same_state, scalars

from crwn_avalanche import load
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.cli import main
from crwn_avalanche.experiments.run import runner, scores
from crwn_avalanche.experiments.run.results import read_results


class Watcher:
    observer = True

    def after_eval_iteration(self, strategy, **kwargs):
        pass


@pytest.fixture
def run(few_root, tmp_path, monkeypatch, undrawn):
    """Runs four tiny tasks. Returns the status, and the positions in each evaluation."""
    monkeypatch.chdir(tmp_path)
    evaluations, evaluate = [], ContinualStrategy.eval

    def noting(strategy, stream, **kwargs):
        evaluations.append([experience.current_experience for experience in stream])
        return evaluate(strategy, stream, **kwargs)

    def command(out, *words, config="paper/flynet-10d", tasks=4):
        evaluations.clear()
        flags = [
            f"--data_root={few_root}",
            f"--tasks={tasks}",
            "--recipe.steps=2",
            "--report=false",
            f"--out={out}",
        ]
        return main(["run", config, *flags, *words]), list(evaluations)

    monkeypatch.setattr(ContinualStrategy, "eval", noting)
    return command


def before_task(monkeypatch, position, action):
    train = ContinualStrategy.train

    def patched(strategy, experience):
        if experience.current_experience == position:
            with torch.no_grad():
                action(strategy, experience)
        return train(strategy, experience)

    monkeypatch.setattr(ContinualStrategy, "train", patched)


ALL = [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("mode", "needed"), [("seen", [[0], [1], [2], ALL]), ("all", [ALL, ALL, [1], [2], ALL])]
)
def test_known_scores_are_not_measured_again_and_change_no_result(run, tmp_path, monkeypatch, mode, needed):
    assert run("reused", f"--evaluate={mode}") == (0, needed)
    monkeypatch.setattr(scores, "answers_by_label", lambda strategy: False)
    assert run("fresh", f"--evaluate={mode}")[1][-2] == (ALL if mode == "all" else [0, 1, 2])
    assert results_of(tmp_path / "reused", timings=False) == results_of(tmp_path / "fresh", timings=False)
    assert scalars(tmp_path / "reused") == scalars(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("change", "third"),
    [
        (lambda strategy, _: strategy.model.task(0).v.data.neg_(), [0, 2]),
        (lambda strategy, _: strategy.model.readout.data.neg_(), [0, 1, 2]),
        (lambda strategy, _: strategy.model.metadata["task_classes"]["1"].pop(), [1, 2]),
        (lambda strategy, _: strategy.plugins.append(Watcher()), [0, 1, 2]),
    ],
    ids=["a task", "the shared tensors", "the catalog", "a plugin that watches"],
)
def test_whatever_may_have_changed_is_evaluated(run, monkeypatch, change, third):
    before_task(monkeypatch, 2, change)
    assert run("a") == (0, [[0], [1], third, ALL])


@pytest.mark.parametrize("words", [["paper/psp", "--model.width=8"], ["router", "--evaluate=seen"]])
def test_methods_whose_tasks_depend_on_each_other_reuse_nothing(run, words):
    assert run("a", *words[1:], config=words[0], tasks=3) == (0, [[0], [0, 1], [0, 1, 2]])


def test_a_reused_score_that_proves_wrong_ends_the_run_and_is_taken_back(run, tmp_path, monkeypatch, capsys):
    def spoil(strategy, experience):
        test = experience.benchmark.data.test[1]
        test.targets = strategy.model(test.inputs(torch.arange(len(test))), 1).argmax(1)

    before_task(monkeypatch, 3, spoil)
    assert run("a")[0] == 1
    assert "task 1 scored" in (error := capsys.readouterr().err) and "and now 100.00%" in error
    assert not results_of(tmp_path / "a")["complete"]
    assert run("a", "--resume") == (0, [])
    matrix = results_of(tmp_path / "a")["accuracy_matrix"]
    assert ["".join("." if cell is None else "x" for cell in row) for row in matrix] == [
        *("x...", "xx..", "x.x.", "xxxx")
    ]


def test_a_long_stream_appends_rows_and_resumes_from_its_last_save(run, tmp_path, monkeypatch):
    def stop(strategy, experience):
        raise KeyboardInterrupt

    def rows(folder):
        with (tmp_path / folder / "accuracy.csv").open(encoding="utf-8-sig") as file:
            return list(csv.reader(file))

    run("whole")
    monkeypatch.setattr(runner, "_SHORT_STREAM", 1)
    monkeypatch.setattr(runner, "_PATIENCE", 10**9)
    with monkeypatch.context() as patch:
        before_task(patch, 3, stop)
        assert run("parts")[0] == 130
    assert rows("parts") == rows("whole")[:4]
    assert load("parts").task_labels == [0] and len(read_results(tmp_path / "parts")["accuracy_matrix"]) == 1
    assert run("parts", "--resume")[0] == 0
    assert results_of(tmp_path / "parts", timings=False) == results_of(tmp_path / "whole", timings=False)
    assert rows("parts") == rows("whole") and scalars(tmp_path / "parts") == scalars(tmp_path / "whole")
    assert same_state(load("parts"), load("whole"))


def test_the_class_scenario_records_which_classes_are_confused(run, tmp_path):
    words = ["--data=SplitDigits", "--data.scenario=class", "--model.width=8"]
    assert run("a", *words, config="naive", tasks=2)[0] == 0
    results = results_of(tmp_path / "a")
    counts = results["confusion"]["counts"]
    assert results["confusion"]["classes"] == load("a").catalog.class_names(None)
    assert sum(count for *_, count in counts) == sum(results["test_sizes"])
    right = sum(count for true, answer, count in counts if true == answer)
    assert right / sum(results["test_sizes"]) == pytest.approx(results["final_accuracy"])
    run("a", *words, "--resume", config="naive", tasks=2)
    assert results_of(tmp_path / "a")["confusion"] == results["confusion"]
