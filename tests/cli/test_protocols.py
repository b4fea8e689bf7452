"""Protocols, online runs, and the tables and figures of a comparison over them."""

import csv
import json
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import results_of, same_state, scalars

import crwn_avalanche
from crwn_avalanche.experiments.compare.layout import Column, Table
from crwn_avalanche.experiments.config.config import find_configs, read_config
from crwn_avalanche.experiments.run import online
from crwn_avalanche.experiments.run.runner import Run

ONLINE = ("--online=true", "--evaluate_every=40", "--recipe.batch_size=8")


@pytest.fixture(autouse=True)
def project(crwn):
    draws = np.random.default_rng(0)
    centres, y, tested = draws.normal(size=(12, 6)), np.arange(240) % 12, np.arange(120) % 12
    x, x_test = (centres[labels] + 0.8 * draws.normal(size=(len(labels), 6)) for labels in (y, tested))
    np.savez("all.npz", x_train=x, y_train=y, x_test=x_test, y_test=tested)
    data = {
        "name": "SplitClasses",
        "source": "all.npz",
        "n_experiences": 3,
        "scenario": "class",
        "order_seed": 5,
    }
    methods = {
        "ncm": {"strategy": "ClosedForm", "model": "NCM"},
        "slda": {"strategy": "ClosedForm", "model": "SLDA"},
        "replay": {
            "strategy": {"name": "Replay", "mem_size": 16},
            "model": {"name": "MLP", "width": 8},
            "recipe": {"epochs": 1},
        },
    }
    for name, keys in methods.items():
        Path(f"{name}.yaml").write_text(json.dumps({"data": data, "report": False, **keys}))
    Path("shots.yaml").write_text(
        "first_task: 6\nincrement: 3\nshots: 2\nmeasures: [final_accuracy, harmonic_accuracy]"
    )
    Path("tail.yaml").write_text("data: {increment: 4, imbalance: 0.1, order_seed: seed}")
    Path("stream.yaml").write_text(
        "n_experiences: 3\nblurry: 0.2\nonline: true\nevaluate_every: 50\nrecipe: {epochs: 2}"
    )


def run(crwn, *words, out="run"):
    status, printed = crwn("run", *words, f"--out={out}")
    assert status == 0, printed
    return results_of(Path(out))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_protocol_replaces_the_cut_and_a_flag_replaces_the_protocols():
    (path,) = find_configs("cifar100/replay")
    few, blurry = (
        read_config(path, {"protocol": name, "data.draw_seed": "3"}) for name in ("few-shot", "blurry")
    )
    assert few.data == {
        "name": "SplitClasses",
        "source": "CIFAR100",
        "first_task": 60,
        "increment": 5,
        "shots": 5,
        "draw_seed": "3",
    }
    assert (blurry.online, blurry.scenario, blurry.recipe["batch_size"], few.recipe["batch_size"]) == (
        True,
        "class",
        64,
        128,
    )
    assert "increment" not in read_config(path, {"protocol": "b50-inc10", "data.n_experiences": "3"}).data


def test_base_novel_frequent_and_rare_classes_are_scored_apart(crwn):
    def by_class(results):
        right = {true: count for true, answer, count in results["confusion"]["counts"] if true == answer}
        return [right.get(label, 0) / 10 for label in results["class_order"]]

    few, tail = (run(crwn, "ncm.yaml", f"--protocol={name}.yaml", out=name) for name in ("shots", "tail"))
    base, novel = statistics.fmean(by_class(few)[:6]), statistics.fmean(by_class(few)[6:])
    found = [few[f"{name}_accuracy"] for name in ("base", "novel", "harmonic")]
    assert found == pytest.approx([base, novel, 2 * base * novel / (base + novel)]) and base != novel
    thirds = [statistics.fmean(by_class(tail)[rows]) for rows in (slice(4), slice(8, None))]
    assert [tail["head_accuracy"], tail["tail_accuracy"]] == pytest.approx(thirds)
    assert "base_accuracy" not in tail and "tail_accuracy" not in few and few["protocol"] == "shots"
    Path("shots.yaml").unlink()
    assert crwn("run", "--out=shots", "--resume")[0] == 0


def test_an_online_run_has_a_point_for_each_evaluation_and_solves_only_for_those(crwn, monkeypatch):
    solved, update = [], crwn_avalanche.NCM.update
    monkeypatch.setattr(crwn_avalanche.NCM, "update", lambda *given: solved.append(1) or update(*given))
    results = run(crwn, "ncm.yaml", *ONLINE)
    examples, accuracies = zip(*results["anytime_curve"], strict=True)
    assert examples == (40, 80, 120, 160, 200, 240) and len(solved) == 6
    assert results["anytime_accuracy"] == pytest.approx(statistics.fmean(accuracies))
    assert scalars(Path("run"))["accuracy/anytime"] == [
        pytest.approx(point) for point in zip(examples, accuracies, strict=True)
    ]
    offline = run(crwn, "ncm.yaml", out="offline")
    assert results["accuracy_matrix"] == offline["accuracy_matrix"] and [*accuracies[1::2]] == pytest.approx(
        offline["seen_accuracy"]
    )
    assert crwn_avalanche.info("run").classes == crwn_avalanche.info("offline").classes


def test_online_batches_hold_each_example_once_and_mark_no_boundary():
    benchmark = Run(read_config(Path("ncm.yaml"), {"protocol": "stream.yaml"})).benchmark
    pieces = [*online.batches_of_task(benchmark, 1, 8, 0, before=50, skip=0)]
    seen = sorted(float(x.sum()) for piece in pieces for x, *_ in piece.dataset)
    assert seen == sorted(float(x.sum()) for x, *_ in benchmark.train_stream[1].dataset)
    assert not any(
        p.is_first_subexp or p.is_last_subexp or p.origin_experience or p.sub_stream_length for p in pieces
    )


@pytest.mark.parametrize("name", ["slda", "replay"])
def test_a_stopped_online_run_resumes_to_the_same_curve(name, crwn, monkeypatch):
    words = f"{name}.yaml", "--protocol=stream.yaml"
    run(crwn, *words, out="whole")
    monkeypatch.setattr("crwn_avalanche.experiments.run.runner._PATIENCE", -1)
    accuracy_on, resumed_at = online.accuracy_on, []

    def second_fails(*arguments):
        if len(calls := [*resumed_at[-1]]) == 1:
            raise KeyboardInterrupt(calls)
        resumed_at[-1].append(1)
        return accuracy_on(*arguments)

    monkeypatch.setattr(online, "accuracy_on", second_fails)
    for _ in range(5):
        resumed_at.append([])
        status, printed = crwn("run", *words, "--out=broken", "--resume")
    assert status == 0, printed
    assert results_of(Path("broken"), timings=False) == results_of(Path("whole"), timings=False)
    assert scalars(Path("broken")) == scalars(Path("whole"))
    assert same_state(crwn_avalanche.load("broken"), crwn_avalanche.load("whole"))


def test_an_online_buffer_draws_from_the_whole_stream():
    run = Run(read_config(Path("replay.yaml"), {"online": "true", "recipe.batch_size": "4"}))
    run.execute(Path("run"))
    (buffer,) = (
        plugin.storage_policy.buffer for plugin in run.strategy.plugins if hasattr(plugin, "storage_policy")
    )
    tasks = {run.benchmark.data.class_order.index(label) // 4 for label in buffer.targets}
    assert len(buffer) == 16 and tasks == {0, 1, 2}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["replay.yaml", *ONLINE, "--strategy=EWC", "--strategy.ewc_lambda=1"],
            "EWC cannot learn online: it anchors the weights",
        ),
        (["replay.yaml", *ONLINE, "--strategy=CRWN", "--model=FlyNet"], "must be told which task"),
        (["replay.yaml", *ONLINE, "--scenario=task"], "gives no task labels"),
        (["replay.yaml", *ONLINE, "--recipe.steps=5"], "no budget for a task"),
        (["ncm.yaml", "--protocol=b50-inc10"], "first_task is 50 classes, but the data has only 12"),
        (["ncm.yaml", "--protocol=fewshot"], "Did you mean 'few-shot'"),
        (["ncm.yaml", "--protocol=slda.yaml"], "a key of the protocol slda.yaml cannot be"),
        (["exp.yaml", "--protocol=blurry"], "add --data SplitClasses"),
    ],
)
def test_what_cannot_run_is_refused_before_training(words, message, crwn):
    status, printed = crwn("run", *words, "--out=run")
    assert status == 1 and message in printed and not Path("run").exists()


def test_a_model_that_has_put_off_solving_predicts_and_stores_all_it_has_seen():
    x, y = torch.eye(4), torch.arange(4)
    for use in (
        lambda model: model(x),
        lambda model: crwn_avalanche.save(model, "stored"),
        crwn_avalanche.info,
    ):
        (model := crwn_avalanche.NCM(4, 2)).put_off([(x, y, None)])
        assert not model.counts.any()
        use(model)
        assert model.counts.tolist() == [1] * 4


def test_methods_are_rows_and_protocols_are_groups_of_columns(crwn):
    words = "ncm.yaml", "slda.yaml", "replay.yaml", "--seeds", "0", "1", "--out=c"
    assert crwn("compare", *words, "--protocol", "shots.yaml", "tail.yaml")[0] == 0
    status, printed = crwn("compare", *words, "--protocol", "stream.yaml")
    assert status == 0 and "different data" not in printed and "ranked on test data" not in printed
    header, _, *lines = Path("c/table.md").read_text(encoding="utf-8").split("\n\n")[0].splitlines()
    assert (
        header.startswith("| run | shots: final % | shots: harmonic % | tail: final %")
        and "stream: anytime %" in header
    )
    means = {row["run"]: row for row in read_csv("c/table.csv")}
    ranked = sorted(
        ("ncm", "slda", "replay"),
        key=lambda name: -float(means[f"{name} protocol=shots"]["harmonic_accuracy"]),
    )
    cells = {line.split(" | ")[0][2:]: line.split(" | ")[2] for line in lines}
    assert [re.sub(r"[\d.]+", "0", cells[name]) for name in ranked] == ["**0 ± 0**", "<u>0 ± 0</u>", "0 ± 0"]
    assert crwn("report", "c", "--columns", "seen_accuracy")[0] == 0
    assert "| shots: after 3 | tail: after 1 |" in Path("c/table.md").read_text(encoding="utf-8")
    last = [
        row
        for row in read_csv("c/figures/protocol-1-shots/accuracy_against_classes.csv")
        if row["run"] == "ncm"
    ][-1]
    assert float(last["deviation"]) == pytest.approx(
        float(means["ncm protocol=shots"]["final_deviation"]), rel=1e-4
    )
    assert Path("c/figures/protocol-3-stream/accuracy_against_examples.csv").exists()


def test_equal_cells_share_a_rank_and_the_worst_has_none():
    assert Column("", [""] * 5, [1, 3, None, 3, 2]).ranks == [0, 1, 0, 1, 2]
    assert Column("", [""] * 2, [1, 2]).ranks == [0, 1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_whatever_the_names_are():
    names = [r"[a]_b & 50% #1 $x$ {y} ~^\z", "*Ünï-çödé ß α--β 猫 🙂 ą", '"q" <i>|`']
    table = Table(
        [Column("run", names, is_text=True), *(Column(n, ["1.00 ± 0.10"] * 3, [1, 2, 3], n) for n in names)]
    )
    Path("t.tex").write_text(table.latex(names), encoding="utf-8")
    article = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("a.tex").write_text(article + r"\begin{table}\input{t}\end{table}text\end{document}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout


def test_list_offers_no_strategy_that_is_then_refused(crwn):
    offered = re.search(r"strategies:\n(.*?)\nplugins:", crwn("list")[1], re.S)[1].replace(",", " ").split()
    assert {"Replay", "DER", "ClosedForm"} <= set(offered) and not {"BiC", "CoPE", "LFL"} & set(offered)


def test_the_notes_give_a_cause_of_failure_once(crwn):
    status, _ = crwn(
        "compare", "ncm.yaml", "slda.yaml", "--protocol", "few-shot", "--seeds", "0", "1", "--out=c"
    )
    notes = Path("c/table.md").read_text(encoding="utf-8")
    assert status == 1 and notes.count("has only 12") == 1 and "slda failed, seed 0, 1: " in notes
