"""Lightning's callbacks and loggers over a stream."""

import csv
import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger, Logger
from support import blobs, evaluator, learn, same_state, scalars
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainers import BARE, QUIET, SAVING, Steps, small_module

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, StreamDataModule, fit_stream


def stream(module=None, **options):
    module, steps = module or small_module(), Steps()
    given = [*options.pop("callbacks", []), steps]
    fit_stream(module, StreamDataModule(blobs(validation_size=0.2)), callbacks=given, **{**BARE, **options})
    return module.model, steps.taken


@pytest.fixture(scope="module")
def plain():
    return stream()


class Impatient(Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        trainer.should_stop = self.batches >= 4

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.points, self.events = [], []

    def log_metrics(self, metrics, step=None):
        self.points += [(tag, step) for tag in metrics]

    def log_hyperparams(self, params):
        self.events.append("hyperparameters")

    def finalize(self, status):
        self.events.append(status)

    def steps(self, tag):
        return [step for name, step in self.points if name == tag]


@pytest.mark.parametrize("make", [lambda: callbacks.EarlyStopping("val/loss", 100, 2), Impatient])
def test_a_callback_that_stops_starts_afresh_on_each_task(make):
    module, steps, shared = small_module(epochs=9), Steps(), make()
    data = StreamDataModule(blobs(validation_size=0.2))
    for data.position in range(3):
        Trainer(max_epochs=9, callbacks=[shared, steps], **BARE).fit(module, data)
    assert steps.taken == steps.taken[:1] * 3 and steps.taken[0] < 12
    assert stream(small_module(epochs=9), callbacks=[make()])[1] == steps.taken


@pytest.mark.parametrize("as_callback", [False, True])
def test_each_task_has_the_whole_of_a_time_limit(monkeypatch, as_callback):
    ticks = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: next(ticks), time=time.time)
    monkeypatch.setattr(callbacks.timer, "time", clock)
    options = (
        {"callbacks": [callbacks.Timer({"seconds": 5})]} if as_callback else {"max_time": {"seconds": 5}}
    )
    first, *later = stream(small_module(epochs=9), **options)[1]
    assert 1 < first < 9 and later == [first, first]


def test_the_users_list_is_left_as_it_was(tmp_path):
    given = [Steps()]
    fit_stream(
        small_module(), StreamDataModule(blobs()), callbacks=given, default_root_dir=tmp_path, **SAVING
    )
    assert len(given) == 1 and len(given[0].taken) == 3
    (file,) = tmp_path.rglob("*.ckpt")
    assert crwn.load(file).task_labels == [0, 1, 2]


@pytest.mark.parametrize(
    "options", [{}, {"monitor": "val/loss", "filename": "best"}, {"every_n_train_steps": 3}]
)
@pytest.mark.parametrize("shared", [True, False])
def test_model_checkpoint_keeps_the_latest_task(tmp_path, options, shared):
    def make():
        return [callbacks.ModelCheckpoint(tmp_path, save_last=True, **options)]

    module, data = small_module(steps=3), StreamDataModule(blobs(validation_size=0.2))
    trainer = fit_stream(module, data, callbacks=make() if shared else make, **SAVING)
    for file in (tmp_path / "last.ckpt", trainer.checkpoint_callback.best_model_path):
        assert same_state(crwn.load(file), module.model)
    assert len(list(tmp_path.iterdir())) == (2 if shared else 4)


def test_on_exception_checkpoint_resumes_and_the_stream_goes_on(tmp_path, plain):
    def fail(trainer, module, batch, index):
        if module.task_labels == [1] and trainer.current_epoch == index == 1:
            raise OSError("interrupted")

    def savers():
        return [
            callbacks.OnExceptionCheckpoint(tmp_path),
            callbacks.ModelCheckpoint(tmp_path, save_last=True),
        ]

    failing = callbacks.LambdaCallback(on_train_batch_start=fail)
    with pytest.raises(OSError, match="interrupted"):
        stream(callbacks=[failing, *savers()], enable_checkpointing=True)
    model, taken = stream(callbacks=savers(), enable_checkpointing=True)
    assert len(taken) == 2 and same_state(model, plain[0])


@pytest.mark.parametrize("name", ["TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary"])
def test_displays_change_nothing(name, plain, capsys):
    model, _ = stream(callbacks=[getattr(callbacks, name)()], enable_progress_bar="Bar" in name)
    assert same_state(model, plain[0])


def test_monitors_log_at_steps_that_run_forward(plain):
    monitors = [callbacks.LearningRateMonitor(), callbacks.DeviceStatsMonitor(cpu_stats=True)]
    model, taken = stream(callbacks=monitors, logger=(logger := Recorder()), log_every_n_steps=1)
    assert same_state(model, plain[0])
    for tag in ("train/loss", "lr-RMSprop", "DeviceStatsMonitor.on_train_batch_end/cpu_percent"):
        assert logger.steps(tag) == list(range(sum(taken)))
    assert logger.events == ["hyperparameters", "success"] and logger.steps("forgetting") == [2, 3]


def test_gradient_accumulation_follows_its_schedule_in_each_task(plain):
    assert plain[1] == [6, 6, 6]
    assert stream(callbacks=[callbacks.GradientAccumulationScheduler({1: 3})])[1] == [4, 4, 4]


@pytest.mark.parametrize(
    "finder",
    [
        lambda: callbacks.LearningRateFinder(num_training_steps=15, early_stop_threshold=None),
        lambda: callbacks.BatchSizeFinder(init_val=3, max_trials=2, steps_per_trial=1),
    ],
)
def test_a_finder_runs_before_each_task(finder, tmp_path):
    model, taken = stream(small_module(steps=4), callbacks=[finder()], default_root_dir=tmp_path)
    assert taken == [4, 4, 4] and not same_state(model, stream(small_module(steps=4))[0])


def test_a_prediction_writer_gets_every_batch():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            written.append(prediction)

    written, module, data = [], small_module(), StreamDataModule(blobs())
    parts = fit_stream(module, data, callbacks=[Writer()], **BARE).predict(module, data)
    assert torch.equal(torch.cat(written), torch.cat([batch for part in parts for batch in part]))


REWRITING = {
    "StochasticWeightAveraging": {"swa_lrs": 0.01, "swa_epoch_start": 1},
    "WeightAveraging": {},
    "ModelPruning": {"pruning_fn": "l1_unstructured", "parameter_names": ["weight"]},
}


@pytest.mark.parametrize("name", REWRITING)
def test_what_rewrites_weights_is_refused(name):
    if not hasattr(callbacks, name):
        pytest.skip("this release of Lightning lacks it")
    with pytest.raises(CRWNError, match=f"{name} cannot be used with this FlyNet"):
        stream(module := small_module(), callbacks=[getattr(callbacks, name)(**REWRITING[name])])
    assert module.model.task_labels == []


@pytest.mark.parametrize("name", ["StochasticWeightAveraging", "WeightAveraging"])
def test_a_shared_network_is_averaged_anew_in_each_task(name):
    if not hasattr(callbacks, name):
        pytest.skip("this release of Lightning lacks it")

    def learned(given):
        module = small_module(crwn.MLP(12, 6, width=8), epochs=3)
        fit_stream(module, StreamDataModule(blobs()), callbacks=given, **BARE)
        return module.model

    def make():
        return [getattr(callbacks, name)(**REWRITING[name])]

    averaged = learned(make())
    assert same_state(averaged, learned(make)) and not same_state(averaged, learned([]))


def test_tensorboard_gets_one_run_with_the_strategys_curves(tmp_path):
    module = small_module(crwn.MLP(12, 6, width=8), lr=0.05)
    logged = []
    watcher = evaluator()
    watcher.loggers.append(SimpleNamespace(log_metrics=logged.extend))
    strategy = crwn.CRWN(model=crwn.MLP(12, 6, width=8), recipe=module.recipe, evaluator=watcher)
    result = learn(strategy, blobs(scenario="class"))
    assert result["forgetting"] > 0
    fit_stream(
        module,
        StreamDataModule(blobs(scenario="class")),
        default_root_dir=tmp_path,
        log_every_n_steps=1,
        **QUIET,
    )
    (file,) = tmp_path.rglob("events.*")
    curves = scalars(tmp_path)
    for value in logged:
        if not value.name.startswith("accuracy/task") or int(value.name[-3:]) < value.x_plot:
            assert dict(curves[value.name])[value.x_plot] == pytest.approx(value.value, abs=1e-5), value.name
    assert {value.name for value in logged} >= {
        *("accuracy/seen", "accuracy/mean", "max_forgetting", "forgetting", "loss/train", "loss/eval")
    }
    assert [step for step, _ in curves["train/loss"]] == list(range(strategy.clock.train_iterations))
    assert [image.step for image in EventAccumulator(str(file)).Reload().Images("accuracy/matrix")] == [3]


def test_the_headline_figure_is_over_all_test_examples(tmp_path):
    draws = torch.Generator().manual_seed(0)
    x, y = torch.randn(120, 12, generator=draws), torch.arange(120) % 2
    x[:90, 0] += 9 * y[:90]  # the large task is easy, and the small one is noise
    tasks = crwn.DatasetTasks([(x[:90], y[:90]), (x[90:], y[90:])])
    module, data = small_module(crwn.FlyNet(12, 2), epochs=9), StreamDataModule(tasks)
    trainer = fit_stream(module, data, default_root_dir=tmp_path, **QUIET)
    last = {tag: points[-1][1] for tag, points in scalars(tmp_path).items()}
    expected = pytest.approx(0.75 * last["accuracy/task_000"] + 0.25 * last["accuracy/task_001"])
    assert last["accuracy/seen"] == expected != last["accuracy/mean"]
    assert trainer.test(module, data, verbose=False)[0]["test/accuracy/seen"] == expected


def test_a_resumed_stream_goes_on_with_its_curves(tmp_path):
    def rows(name, **options):
        logger, module = CSVLogger(tmp_path, name, ""), small_module(crwn.MLP(12, 6, width=8), lr=0.05)
        saver = callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)
        data = StreamDataModule(blobs(scenario="class"))
        fit_stream(module, data, logger=logger, callbacks=[saver], log_every_n_steps=1, **QUIET, **options)
        with (tmp_path / name / "metrics.csv").open(newline="") as file:
            return [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]

    whole = rows("whole")
    resumed = rows("resumed", ckpt_path=tmp_path / "whole" / "epoch=0-v1.ckpt")
    assert (
        resumed == whole[-len(resumed) :] and len(resumed) < len(whole) and float(whole[-1]["forgetting"]) > 0
    )
