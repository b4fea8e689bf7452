"""What a run records of its conditions, and what a comparison and a report make of it."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import results_of, scalars

from crwn_avalanche import load
from crwn_avalanche.features.store import FeatureStore

SOLVED = {"name": "ClosedFormNet", "units": 60, "encoder": "gaussian"}


def write_config(name, **keys):
    data = {"name": "NpzTasks", "path": "classes.npz", "return_task_id": False}
    config = {"data": data, "scenario": "class", "recipe": {"steps": 5, "batch_size": 16}, "report": False}
    Path(f"{name}.yaml").write_text(json.dumps(config | keys))
    return f"{name}.yaml"


def write_classes(shape=(16,)):
    """100 classes of five examples: 50, then 30, then 20."""
    draws, y = np.random.default_rng(0), np.arange(500) // 5
    x = 0.55 * draws.random((100, *shape))[y] + 0.45 * draws.random((500, *shape))
    np.savez("classes.npz", x=x.astype("float32"), y=y, task=np.digitize(y, [50, 80]))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_hundred_classes(crwn):
    write_classes()
    small = {"name": "MLP", "width": 8}
    configs = [
        write_config("solved", strategy="ClosedForm", recipe={}, model=SOLVED),
        write_config("naive", strategy="Naive", model=small),
        write_config("replay", strategy={"name": "Naive", "plugins": ["ReplayPlugin"]}, model=small),
        write_config("joint", strategy={"name": "MTL", "joint": True}, model=small, recipe={"steps": 1}),
    ]
    status, printed = crwn("compare", *configs, "--out", "c")
    assert status == 0, printed
    assert "Scenario: class." in printed and "one pass, in closed form (solved)" in printed
    assert "joint is no upper bound here: it has a smaller budget than naive, replay." in printed

    solved, naive, replay = (results_of(Path("c", name, "seed-0")) for name in ("solved", "naive", "replay"))
    sizes, matrix = [50, 30, 20], solved["accuracy_matrix"]
    steps = [np.average(matrix[i][: i + 1], weights=sizes[: i + 1]) for i in range(3)]
    assert solved["final_accuracy"] == pytest.approx(steps[-1])
    assert solved["mean_accuracy"] == pytest.approx(np.mean(matrix[-1])) != solved["final_accuracy"]
    assert solved["average_incremental_accuracy"] == pytest.approx(np.mean(steps))
    assert replay["memory_bytes"] >= naive["memory_bytes"] + 200 * 16

    assert crwn("report", "c")[0] == crwn("report", "c/solved/seed-0")[0] == 0
    for folder in ("c", "c/solved/seed-0"):
        points = read_csv(f"{folder}/figures/accuracy_against_classes.csv")[:3]
        assert [int(point["classes seen"]) for point in points] == [50, 80, 100]
        assert [float(point["accuracy"]) for point in points] == pytest.approx(steps, abs=1e-5)
        point = read_csv(f"{folder}/figures/accuracy_against_memory.csv")[0]
        assert float(point["bytes in memory"]) == pytest.approx(solved["memory_bytes"], rel=1e-5)
        assert not Path(folder, "figures", "accuracy_against_bytes.csv").exists()


def test_tasks_of_unequal_size_are_weighed_in_one_way_by_the_table_the_page_and_tensorboard(crwn):
    write_classes()
    data = {"name": "NpzTasks", "path": "classes.npz"}
    config = write_config("a", strategy="Naive", model={"width": 8}, data=data, scenario="task")
    status, printed = crwn("compare", config, "--out", "c", "--jobs", 1)
    assert status == 0 and "First task: 50 of 100 classes." in printed
    results, sizes = results_of(Path("c/a/seed-0")), [50, 30, 20]
    steps = [np.average(results["accuracy_matrix"][i][: i + 1], weights=sizes[: i + 1]) for i in range(3)]
    (row,) = read_csv("c/table.csv")
    assert float(row["final_accuracy"]) == pytest.approx(steps[-1]) != float(row["mean_accuracy"])
    assert float(row["average_incremental_accuracy"]) == pytest.approx(np.mean(steps))
    logged = scalars(Path("c/a/seed-0"))
    assert [value for _, value in logged["accuracy/seen"]] == pytest.approx(steps)
    assert logged["max_forgetting"][-1] == (3, pytest.approx(float(row["max_forgetting"])))
    assert crwn("report", "c")[0] == 0
    drawn = [float(point["a"]) for point in read_csv("c/figures/accuracy_curves.csv")]
    assert drawn == pytest.approx(steps, abs=1e-5)


def test_a_plugin_in_a_config_equals_its_strategy_and_resumes(crwn):
    write_classes()
    model, plugins = {"name": "MLP", "width": 8}, [{"name": "ReplayPlugin", "mem_size": 30}]
    crwn("run", write_config("a", strategy={"name": "Replay", "mem_size": 30}, model=model), "--out", "a")
    crwn(
        "run",
        write_config("b", strategy={"name": "Naive", "plugins": plugins}, model=model),
        "--out",
        "b",
        "--tasks",
        2,
    )
    assert crwn("run", "--out", "b", "--resume", "--tasks", 3)[0] == 0
    for key in ("train_loss", "accuracy_matrix"):
        assert results_of(Path("a"))[key] == results_of(Path("b"))[key]


def test_seeds_may_differ_in_their_draws_but_not_in_their_data(crwn):
    words = ["compare", "exp.yaml", "--out", "c", "--tasks", 1, "--data.validation_size", 0.2, "--seeds"]
    assert crwn(*words, 0, 1)[0] == 0
    first, second = (results_of(Path(f"c/exp/seed-{seed}"))["data"]["fingerprint"] for seed in (0, 1))
    assert first != second and read_csv("c/table.csv")[0]["seeds"] == "2"
    with np.load("tasks.npz") as stored:
        arrays = dict(stored)
    np.savez("tasks.npz", **{**arrays, "x": 1 - arrays["x"]})
    for more in ([2], [1, "--overwrite"]):
        status, printed = crwn(*words, *more)
        assert status == 1 and "on other data" in printed
    assert [entry["seed"] for entry in json.loads(Path("c/comparison.json").read_text())["runs"]] == [0, 1]
    assert crwn(*words, 0, 1, "--overwrite")[0] == 0


def test_seeds_may_differ_in_their_class_order(crwn):
    y = np.arange(120) % 6
    np.savez("six.npz", x=np.random.default_rng(0).random((120, 8), dtype="float32"), y=y)
    data = {"name": "SplitClasses", "source": "six.npz", "n_experiences": 2, "order_seed": "seed"}
    config = write_config("split", strategy="Naive", model={"width": 8}, data=data)
    status, printed = crwn("compare", config, "--seeds", 0, 1, "--out", "c")
    assert status == 0 and "Class order: one for each seed." in printed and "±" in printed
    orders = [results_of(Path(f"c/split/seed-{seed}"))["class_order"] for seed in (0, 1)]
    assert orders == [np.random.RandomState(seed).permutation(6).tolist() for seed in (0, 1)]


def test_a_backbone_is_recorded_timed_and_stored(crwn, monkeypatch, tmp_path):
    pytest.importorskip("timm")
    import safetensors.torch
    import timm

    monkeypatch.setenv("CRWN_CACHE", str(tmp_path / "cache"))
    network = timm.create_model("test_resnet", pretrained=False)
    Path("net").mkdir()
    safetensors.torch.save_file(network.state_dict(), "net/model.safetensors")
    about = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": network.pretrained_cfg}
    Path("net/config.json").write_text(json.dumps(about))
    write_classes((3, 8, 8))
    model = {**SOLVED, "backbone": "net", "backbone_size": 32}
    config = write_config("net", strategy="ClosedForm", recipe={}, model=model, report=True)
    status, printed = crwn("run", config, "--out", "r", "--model.backbone_precision", "float32", "--tasks", 2)
    assert status == 0, printed
    results = results_of(Path("r"))
    assert results["backbone"].items() >= {"name": "net", "precision": "float32"}.items()
    assert results["backbone"]["size"] == [32, 32]
    assert results["backbone"]["digest"] == load("r").backbone.provenance()["digest"]
    assert results["backbone"]["library_version"] == timm.__version__
    assert min(results[key] for key in ("encode_seconds", "train_seconds", "eval_seconds")) > 0
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    status, printed = crwn("run", "--out", "r", "--resume", "--tasks", 3)
    assert status == 0, printed
    assert crwn("report", "r")[0] == 0
    page = Path("r/report.html").read_text(encoding="utf-8")
    assert (
        "net at 32 x 32 in float32" in page
        and "cannot be read" not in page
        and "float32" in crwn("features")[1]
    )


def test_the_feature_store_is_listed_and_cleared(crwn, monkeypatch, tmp_path):
    monkeypatch.setenv("CRWN_CACHE", str(tmp_path / "cache"))
    assert crwn("features") == (0, "The feature store is empty.\n")
    stores = [FeatureStore.of(digit * 64) for digit in "abc"]
    for store in stores:
        store.put({b"image": torch.ones(3)}, {"network": "net\x1b", "precision": "float32"})
    assert crwn("features")[1].count(r"net\x1b") == 3
    stores[0].path.write_text("damaged " * 99)
    assert crwn("features", "--clear", "d")[0] == 1 and crwn("features", "--clear", "a" * 8)[0] == 0
    assert [store.path.exists() for store in stores] == [False, True, True]
    assert crwn("features", "--clear") == (0, "Removed 2 parts of the feature store.\n")
    assert not any(store.path.exists() for store in stores)


def test_a_task_without_test_examples_is_named_before_training(crwn):
    x, y = np.random.default_rng(0).random((40, 8), dtype="float32"), np.arange(40)
    np.savez("lacking.npz", x_train=x, y_train=y % 4, x_test=-x, y_test=y % 2)
    data = {"name": "SplitClasses", "source": "lacking.npz", "n_experiences": 2}
    status, printed = crwn("run", write_config("a", strategy="Naive", data=data), "--out", "a")
    assert status == 1 and "the task '2, 3' has no examples: the test data" in printed
    assert not Path("a").exists()


def test_the_list_names_data_sets_and_no_strategy_that_is_refused(crwn):
    names = crwn("list")[1].replace(",", " ").split()
    assert {"CIFAR100", "ICaRL", "DER"} <= set(names) and not {"AR1", "JointTraining"} & set(names)


def test_the_page_of_a_closed_form_run_claims_no_loss_and_no_single_task(crwn):
    write_classes()
    config = write_config("a", strategy="ClosedForm", recipe={}, model=SOLVED, report=True, tasks=2)
    status, printed = crwn("run", config, "--out", "a")
    assert status == 0 and "bytes a task" not in printed
    page = Path("a/report.html").read_text(encoding="utf-8")
    assert "Training loss" not in page and "the tasks all have one label" in page
