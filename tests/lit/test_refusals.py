"""What a Trainer must not do to a model."""

import copy

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from support import blobs, evaluator, learn, same_state
from torch import nn
from trainers import BARE, Steps, small_module

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, StreamDataModule, fit_stream
from crwn_avalanche.models import guard


@pytest.mark.parametrize("deferred", [False, True], ids=["cpu", "as on other devices"])
@pytest.mark.parametrize(
    ("model", "position", "column", "value", "message"),
    [
        (crwn.PSPNet, 1, 0, torch.nan, "NaN"),
        (crwn.MLP, 1, 1, 6, "out of range"),
        (crwn.SupSupNet, 0, 0, torch.inf, "NaN"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(monkeypatch, deferred, model, position, column, value, message):
    def spoil(trainer, module, batch, index):
        if index == 2:
            batch[column][0] = value

    if deferred:
        monkeypatch.setattr(guard, "_immediate", lambda tensor: False)
    module = small_module(model(12, 6, width=8))
    Trainer(max_epochs=1, **BARE).fit(module, StreamDataModule(blobs()))
    untouched, data = copy.deepcopy(module), StreamDataModule(blobs(), position=position)
    trainer = Trainer(max_epochs=1, callbacks=[LambdaCallback(on_train_batch_start=spoil)], **BARE)
    with pytest.raises(CRWNError, match=message):
        trainer.fit(module, data)
    assert trainer.global_step == 2 and same_state(module.model, untouched.model)
    assert (module.model.task_labels, module.model.metadata) == ([0], untouched.model.metadata)
    for learner in (module, untouched):
        Trainer(max_epochs=1, **BARE).fit(learner, data)
    assert same_state(module.model, untouched.model)


def two_benchmarks(**options):
    draws, y = torch.Generator().manual_seed(0), torch.arange(40) % 6
    first, second = (torch.rand(40, 1, 5, 5, generator=draws) for _ in range(2))
    return crwn.DatasetTasks([(first, y)]), crwn.DatasetTasks([(second, y)], **options)


@pytest.mark.parametrize("resumed", [False, True], ids=["in memory", "from a checkpoint"])
@pytest.mark.parametrize(("options", "cause"), [({}, "from other data"), ({"mean": 0.9, "std": 3}, "std")])
def test_other_data_under_a_learned_label_is_refused(tmp_path, resumed, options, cause):
    (first, second), module = two_benchmarks(**options), small_module(crwn.FlyNet((1, 5, 5), 6))
    fit_stream(module, StreamDataModule(first), **BARE).save_checkpoint(file := tmp_path / "a.ckpt")
    module, start = (small_module(crwn.FlyNet((1, 5, 5), 6)), file) if resumed else (module, None)
    before = copy.deepcopy(module.model)
    with pytest.raises(CRWNError, match=cause):
        Trainer(max_epochs=3, **BARE).fit(module, StreamDataModule(second), ckpt_path=start)
    assert same_state(module.model, before) and module.model.metadata == before.metadata
    if options:
        with pytest.raises(CRWNError, match=cause):
            Trainer(**BARE).test(module, StreamDataModule(second), ckpt_path=start)
    Trainer(max_epochs=3, **BARE).fit(module, StreamDataModule(first), ckpt_path=start)
    assert not same_state(module.model, before)


def test_a_task_takes_more_data_if_asked_to():
    module = crwn.CRWNModule(crwn.FlyNet((1, 5, 5), 6), recipe={"steps": 2}, extend_tasks=True)
    states = []
    for benchmark in two_benchmarks():
        fit_stream(module, StreamDataModule(benchmark), **BARE)
        states.append(copy.deepcopy(module.model))
    assert module.model.task_labels == [0] and not same_state(*states)


def test_true_half_precision_is_refused_before_any_weight_is_rounded():
    module = small_module()
    with pytest.raises(CRWNError, match="16-true"):
        fit_stream(module, StreamDataModule(blobs()), precision="16-true", **BARE)
    assert same_state(module.model, small_module().model) and module.model.readout.dtype == torch.float32


def test_a_trainer_that_was_stopped_early_is_refused_for_the_next_task_unless_given_more():
    module, steps, data = small_module(), Steps(), StreamDataModule(blobs())
    trainer = Trainer(max_epochs=3, callbacks=[EarlyStopping("train/loss", 100, 1), steps], **BARE)
    trainer.fit(module, data)
    data.position = 1
    with pytest.raises(CRWNError, match="new Trainer"):
        trainer.fit(module, data)
    trainer.fit_loop.max_epochs += 2
    trainer.fit(module, data)
    assert steps.taken[1] == 2 * steps.taken[0]


def test_a_frozen_backbone_stays_frozen_without_a_warning(recwarn):
    backbone = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8))
    before, module = copy.deepcopy(backbone), small_module(crwn.FlyNet(12, 6, backbone=backbone))
    trainer = Trainer(max_epochs=1, **BARE)
    trainer.fit(module, StreamDataModule(blobs()))
    assert same_state(backbone, before) and not backbone.training and trainer.limit_val_batches == 1
    assert [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)] == []


def test_a_scenario_binds_the_module_as_it_binds_the_strategy():
    with pytest.raises(CRWNError, match="withholds the task label"):
        fit_stream(crwn.CRWNModule(crwn.FlyNet(12, 6), scenario="class"), StreamDataModule(blobs()), **BARE)
    options = {"recipe": crwn.Recipe(steps=4, batch_size=8), "scenario": "class"}
    module, data = crwn.CRWNModule(crwn.MLP(12, 6, width=8), **options), StreamDataModule(blobs())
    expected = learn(crwn.CRWN(model=crwn.MLP(12, 6, width=8), evaluator=evaluator(), **options), blobs())
    scores = fit_stream(module, data, **BARE).test(module, data, verbose=False)[0]
    assert scores["test/accuracy/mean"] == pytest.approx(expected["mean_accuracy"])
    assert module.model.catalog.scenario == "class"
