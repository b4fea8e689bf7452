"""Prediction, the Tuner and the command line."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from support import blobs, evaluator, learn, same_state, scalars
from torch.utils.data import DataLoader, TensorDataset
from trainers import BARE, small_module

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, StreamDataModule, fit_stream
from crwn_avalanche.experiments.config.config import shipped_names

CONFIG = Path(crwn.__file__).with_name("lit") / "sample.yaml"
MODELS = [lambda: crwn.SupSupNet(12, 6, width=8), lambda: crwn.PSPNet(12, 6, width=8)]


def test_predict_gives_the_logits_of_each_task():
    module, benchmark = small_module(), blobs()
    trainer = fit_stream(module, data := StreamDataModule(benchmark, eval_batch_size=5), **BARE)
    for label, (task, part) in enumerate(
        zip(benchmark.data.test, trainer.predict(module, data), strict=True)
    ):
        x = task.inputs(torch.arange(len(task)))
        torch.testing.assert_close(torch.cat(part), module(x, label))
    own = DataLoader(TensorDataset(x, task.targets, torch.full([len(x)], 2)), len(x))
    torch.testing.assert_close(Trainer(**BARE).predict(module, own)[0], module(x, 2))
    with pytest.raises(CRWNError, match="has no router"):
        Trainer(**BARE).predict(module, DataLoader(TensorDataset(x, task.targets)))


@pytest.mark.parametrize("wrap", [lambda x: x, TensorDataset])
def test_a_router_predicts_from_inputs_alone(wrap):
    module = crwn.CRWNModule(crwn.FlyNet(12, 6), recipe=crwn.Recipe(steps=2), router={"components": 2})
    fit_stream(module, StreamDataModule(blobs()), **BARE)
    x = blobs().data.test[1].inputs(torch.arange(4))
    torch.testing.assert_close(Trainer(**BARE).predict(module, DataLoader(wrap(x), 4))[0], module(x))


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_leaves_nothing_behind_but_its_result(make, tool, tmp_path):
    tuned, untuned = (small_module(make(), schedule="linear", batch_size=6) for _ in range(2))
    for module in (tuned, untuned):
        module.model.router = crwn.Router(components=2)
        Trainer(max_epochs=1, **BARE).fit(module, StreamDataModule(blobs()))
    data, trainer = (
        StreamDataModule(blobs(), position=1),
        Trainer(max_epochs=2, default_root_dir=tmp_path, **BARE),
    )
    if tool == "lr_find":  # up to rates at which the loss is no number
        found = Tuner(trainer).lr_find(
            tuned, data, num_training=20, min_lr=1e-30, max_lr=1e30, early_stop_threshold=None
        )
        assert tuned.recipe.lr == found.suggestion() != untuned.lr
        assert tuned.hparams.recipe["lr"] == tuned.hparams_initial.recipe["lr"] == tuned.lr
        tuned.lr = untuned.lr = 0.003
    else:
        size = Tuner(trainer).scale_batch_size(tuned, datamodule=data, steps_per_trial=1, init_val=16)
        assert size == data.batch_size == 64
    assert same_state(tuned.model, untuned.model) and tuned.model.metadata == untuned.model.metadata
    trainer.fit(tuned, data)
    Trainer(max_epochs=2, **BARE).fit(
        untuned, StreamDataModule(blobs(), position=1, batch_size=data.batch_size)
    )
    assert same_state(tuned.model, untuned.model)


@pytest.fixture
def words(few_root, tmp_path, monkeypatch):
    """The shipped config, made small."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what Lightning sets is taken back
        monkeypatch.setenv(name, "0")
    return [
        f"--config={CONFIG}",
        "--model.model.units=100",
        "--data.benchmark.sample=false",
        f"--data.benchmark.dataset_root={few_root}",
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
    ]


def test_the_strategy_fit_stream_and_the_command_line_give_the_same_figures(words, few_root, tmp_path):
    benchmark = crwn.RotationMNIST(3, dataset_root=few_root)
    strategy = crwn.CRWN(model=crwn.FlyNet(encoder="local", units=100), evaluator=evaluator())
    expected = learn(strategy, benchmark)
    fit_stream(
        module := crwn.CRWNModule(crwn.FlyNet(encoder="local", units=100)),
        StreamDataModule(benchmark),
        **BARE,
    )
    cli = crwn.StreamCLI(args=["fit", *words])
    assert same_state(module.model, strategy.model) and same_state(cli.model.model, strategy.model)
    (run,) = (tmp_path / "lightning_logs").iterdir()
    assert scalars(run)["accuracy/mean"][-1] == (3, pytest.approx(expected["mean_accuracy"]))

    again = [f"--config={run / 'config.yaml'}", f"--ckpt_path={run / 'checkpoints' / 'last.ckpt'}"]
    longer = crwn.StreamCLI(args=["fit", *again, "--data.benchmark.n_experiences=4"]).model.model
    assert longer.task_labels == [0, 1, 2, 3] and same_state(longer.task_state(2), module.model.task_state(2))
    scores = crwn.StreamCLI(args=["test", *again]).trainer.callback_metrics
    assert float(scores["test/accuracy/mean"]) == pytest.approx(expected["mean_accuracy"])


def test_a_key_of_the_recipe_leaves_the_models_other_defaults_alone(words):
    options = ["--model.model=crwn_avalanche.SupSupNet", "--model.recipe.steps=5"]
    module = crwn.StreamCLI(args=[words[0], *words[2:], *options], run=False).model
    assert module.recipe == crwn.SupSupNet.default_recipe.replace(steps=5) != crwn.Recipe(steps=5)
    with pytest.raises(crwn.CRWNError, match="Did you mean 'lr'"):
        crwn.CRWNModule(module.model, recipe={"lrr": 1})


def test_lightnings_own_command_line_fits_one_task(words):
    options = ["--data.position=1", "--trainer.max_steps=2", "--model.recipe.lr=0.2"]
    module = LightningCLI(crwn.CRWNModule, StreamDataModule, args=["fit", *words, *options]).model
    assert (module.model.task_labels, module.lr) == ([1], 0.2)
    assert not any("lit" in Path(name).parts for name in shipped_names())
