"""The tables of docs/avalanche.md, row by row. Kinds of stream are in tests/strategies."""

import functools
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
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


# The arguments, the start of a key, and what its last value must be, from the result of TaskMetrics.
METRICS = {
    "accuracy_metrics": ({"stream": True}, "Top1_Acc_Stream", lambda r: sum(last(r)) / 3),
    "topk_acc_metrics": ({"top_k": 6, "stream": True}, "Topk_6_Acc_Stream", lambda r: 1),
    "forgetting_metrics": ({"stream": True}, "StreamForgetting", lambda r: r["forgetting"]),
    "bwt_metrics": ({"stream": True}, "StreamBWT", lambda r: r["backward_transfer"]),
    "class_accuracy_metrics": ({"stream": True}, "Top1_ClassAcc_Stream", None),
    "loss_metrics": ({"minibatch": True, "epoch": True, "stream": True}, "Loss_Stream", None),
    "timing_metrics": ({"epoch": True}, "Time_Epoch", None),
    "cpu_usage_metrics": ({"experience": True}, "CPUUsage_Exp", None),
    "ram_usage_metrics": ({"every": 0.01, "stream": True}, "MaxRAMUsage_Stream", None),
}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_reports_and_changes_nothing(name):
    arguments, key, expected = METRICS[name]
    strategy = trained(measuring=[getattr(metrics, name)(**arguments)])
    values = [value for tag, value in strategy.evaluator.get_last_metrics().items() if tag.startswith(key)]
    assert same_state(strategy.model, plain().model)
    if expected is None:
        assert values and min(values) >= 0
    else:
        assert values[-1] == pytest.approx(expected(strategy.evaluator.metrics[0].result()))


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
