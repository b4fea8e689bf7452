"""The tables of docs/avalanche.md, row by row. Kinds of stream are in test_stream_shapes.py."""

import functools
import importlib.util
import inspect
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from avalanche import logging
from avalanche.evaluation import metrics
from avalanche.training import plugins
from support import blobs, evaluator, learn, same_state, scalars

from crwn_avalanche import CRWN, MLP, CRWNError, FlyNet, Recipe

RECIPE = Recipe(optimizer="sgd", lr=0.3, epochs=2, batch_size=16)


def trained(plugin=None, measuring=(), model=None, **options):
    strategy = CRWN(
        model=model or MLP(12, 6, width=8),
        recipe=RECIPE,
        plugins=[plugin] if plugin else [],
        evaluator=evaluator(*measuring),
        **options,
    )
    learn(strategy, blobs(return_task_id=model is not None), stop=2)
    return strategy


plain = functools.cache(trained)

WORKING = {
    "ReplayPlugin": (12,),
    "GDumbPlugin": (12,),
    "EWCPlugin": (10.0,),
    "SynapticIntelligencePlugin": (10.0,),
    "MASPlugin": (1.0, 0.5, False),
    "RWalkPlugin": (1.0, 0.9, 2),
    "LwFPlugin": (),
    "AGEMPlugin": (12, 8),
    "MIRPlugin": (4, 12, 8),
    "FromScratchTrainingPlugin": (),
}
REFUSED = {
    "LFLPlugin": ((1.0,), "BaseModel"),
    "FeatureDistillationPlugin": ((), "FeatureExtractorModel"),
    "CurrentDataNCMUpdate": ((), "the model NCM"),
    "CurrentDataFeCAMUpdate": ((), "the model FeCAM"),
    "CoPEPlugin": ((), "embedding"),
    "BiCPlugin": ((), "older torch"),
    "GEMPlugin": ((4, 0.5), "pip install quadprog"),
}


@pytest.mark.parametrize("name", WORKING)
def test_a_plugin_changes_what_is_learned(name):
    model = trained(getattr(plugins, name)(*WORKING[name])).model
    assert not same_state(model, plain().model) and all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("name", REFUSED)
def test_a_plugin_that_cannot_work_is_refused_before_training(name):
    if name == "GEMPlugin" and importlib.util.find_spec("quadprog"):
        pytest.skip("its solver is installed")
    if (
        name == "BiCPlugin"
        and "verbose" in inspect.signature(torch.optim.lr_scheduler.MultiStepLR).parameters
    ):
        pytest.skip("this torch is old enough")
    arguments, reason = REFUSED[name]
    with pytest.raises(CRWNError, match=f"{name} cannot run with MLP: .*{reason}"):
        CRWN(model=MLP(12, 6, width=8), plugins=[getattr(plugins, name)(*arguments)], evaluator=None)


def test_cwr_star_finds_no_linear_layer():
    model = MLP(12, 6, width=8)
    with pytest.raises(ValueError, match="fc layer"):
        trained(plugins.CWRStarPlugin(model), model=model)


def last(result):
    return result["accuracy_matrix"][-1]


def class_accuracies(logits, y, result):
    return [float((logits[y == c].argmax(1) == c).float().mean()) for c in range(6)]


def top_two(logits, y, result):
    return [float((logits.topk(2).indices == y[:, None]).any(1).float().mean())]


# The arguments, the start of the keys, and their last values: from the final model's logits on all test
# examples, their labels and the result of TaskMetrics.
SCORES = {
    "accuracy_metrics": (
        {},
        "Top1_Acc_Stream",
        lambda logits, y, r: [float((logits.argmax(1) == y).float().mean())],
    ),
    "topk_acc_metrics": ({"top_k": 2}, "Topk_2_Acc_Stream", top_two),
    "class_accuracy_metrics": ({}, "Top1_ClassAcc_Stream", class_accuracies),
    "loss_metrics": ({}, "Loss_Stream", lambda logits, y, r: [float(F.cross_entropy(logits, y))]),
    "forgetting_metrics": ({}, "StreamForgetting", lambda logits, y, r: [r["forgetting"]]),
    "bwt_metrics": ({}, "StreamBWT", lambda logits, y, r: [r["backward_transfer"]]),
}
METRICS = [*SCORES, "timing_metrics", "cpu_usage_metrics", "ram_usage_metrics"]


def reported(key, measuring):
    """The last value of each tag that starts with the key. Measuring must not change what is learned."""
    strategy = trained(measuring=[measuring])
    assert same_state(strategy.model, plain().model)
    return [
        value for tag, value in sorted(strategy.evaluator.get_last_metrics().items()) if tag.startswith(key)
    ]


@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_that_of_the_final_model(name):
    arguments, key, expected = SCORES[name]
    tests = blobs().data.test
    x, y = (
        torch.cat([task.inputs(torch.arange(len(task))) for task in tests]),
        torch.cat([t.targets for t in tests]),
    )
    wanted = expected(plain().model(x).detach(), y, plain().evaluator.metrics[0].result())
    assert reported(key, getattr(metrics, name)(stream=True, **arguments)) == pytest.approx(wanted, rel=1e-5)


def test_an_epochs_time_spans_its_steps(monkeypatch):
    now, step = [0.0], CRWN.optimizer_step

    def slow_step(strategy):
        now[0] += 5
        step(strategy)

    monkeypatch.setattr(metrics.timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(CRWN, "optimizer_step", slow_step)
    assert reported("Time_Epoch", metrics.timing_metrics(epoch=True)) == [15]  # 48 examples in batches of 16


def test_cpu_usage_is_the_systems_for_each_experience(monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_percent", lambda process: 42.0)
    assert reported("CPUUsage_Exp", metrics.cpu_usage_metrics(experience=True)) == pytest.approx([42] * 3)


def test_ram_usage_is_the_systems_in_mebibytes(monkeypatch):
    read = threading.Event()

    def memory_info(process):
        read.set()
        return SimpleNamespace(rss=7 * 2**20)

    def after_a_reading(strategy, epoch=CRWN.eval_epoch):
        for _ in range(2):  # its thread has stored the first once it makes the second
            read.clear()
            assert read.wait(60)
        epoch(strategy)

    plain()
    monkeypatch.setattr(psutil.Process, "memory_info", memory_info)
    monkeypatch.setattr(CRWN, "eval_epoch", after_a_reading)
    assert reported("MaxRAMUsage_Stream", metrics.ram_usage_metrics(every=0.01, stream=True)) == [7]


def test_the_confusion_matrix_counts_every_example():
    strategy = trained(measuring=[metrics.confusion_matrix_metrics(6, save_image=False, stream=True)])
    matrix = strategy.evaluator.get_last_metrics()["ConfusionMatrix_Stream/eval_phase/test_stream"]
    right = 12 * sum(last(strategy.evaluator.metrics[0].result()))
    assert (matrix.sum(), matrix.trace()) == (36, round(right))


def test_forward_transfer_follows_periodic_evaluation():
    measuring, benchmark = (
        evaluator(metrics.forward_transfer_metrics(stream=True)),
        blobs(return_task_id=False),
    )
    strategy = CRWN(model=MLP(12, 6, width=8), recipe=RECIPE, evaluator=measuring, eval_every=0)
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream])
    before, after = (measuring.metrics[0].accuracy[step][1] for step in (0, 1))
    theirs = measuring.get_last_metrics()["StreamForwardTransfer/eval_phase/test_stream"]
    assert theirs == pytest.approx(after - before)


def test_the_loggers(tmp_path):
    measuring = evaluator(metrics.accuracy_metrics(epoch=True, experience=True))
    with (tmp_path / "log.txt").open("w") as file:
        board, table = logging.TensorboardLogger(tmp_path), logging.CSVLogger(str(tmp_path))
        measuring.loggers = [logging.InteractiveLogger(), logging.TextLogger(file), board, table]
        learn(CRWN(model=FlyNet(12, 6), recipe=RECIPE, evaluator=measuring), blobs(), stop=1)
        board.writer.close()
        table.close()
    assert "accuracy/mean" in scalars(tmp_path) and "Top1_Acc_Exp" in (tmp_path / "log.txt").read_text()
    assert len((tmp_path / "eval_results.csv").read_text().splitlines()) == 4


def test_the_tables_list_these():
    page = (Path(__file__).parents[2] / "docs" / "avalanche.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \| (works|refused)", page, re.MULTILINE)
    verdicts = {name: verdict for names, verdict in rows for name in re.findall(r"`(\w+)`", names)}
    assert {name: verdicts.get(name) for name in (*WORKING, *METRICS, *REFUSED)} == {
        **dict.fromkeys([*WORKING, *METRICS], "works"),
        **dict.fromkeys(REFUSED, "refused"),
    }
