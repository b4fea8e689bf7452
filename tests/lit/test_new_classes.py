"""Closed-form models, adapters, methods that train their network, and replay, under Lightning."""

import runpy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from networks import Transformer, photographs
from processes import finished, ranks, started
from scripts import new_classes
from support import largest_difference, same_state
from trainers import BARE, SAVING

import crwn_avalanche as crwn

RECIPE = crwn.Recipe(optimizer="adam", lr=0.01, schedule="cosine", epochs=2, batch_size=8)
FirstLoRA = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/first_lora.py"))["FirstLoRA"]
MODELS = {
    "frozen": lambda: crwn.SLDA((3, 8, 8), 6),
    "adapted": lambda: crwn.CentroidNet(
        (3, 8, 8), 6, backbone=Transformer(), adapt="gains", adapt_always=True
    ),
    "module": Transformer,
    "EASE": lambda: crwn.EASE((3, 8, 8), 6, backbone=Transformer()),
    "own": lambda: FirstLoRA((3, 8, 8), 6, backbone=Transformer()),
}
X = photographs(6, seed=2)[0]


def stream():
    return crwn.SplitClasses(photographs(6), 3, test=photographs(6, 3, seed=1), scenario="class")


def recipe_for(name):
    return None if name == "frozen" else RECIPE.replace(first_task_epochs=3)


@pytest.mark.parametrize("name", MODELS)
def test_lightning_learns_what_a_strategy_does_and_resumes(name, tmp_path):
    cls = crwn.ClosedForm if name in ("frozen", "adapted") else crwn.CRWN
    strategy = cls(model=MODELS[name](), recipe=recipe_for(name), evaluator=None)
    strategy.train(stream().train_stream)

    class Keep(Callback):
        def on_train_batch_end(self, trainer, module, *others):
            if trainer.datamodule.position == 1 and trainer.global_step == 1:
                trainer.save_checkpoint(tmp_path / "midway.ckpt")

    module, resumed = (crwn.CRWNModule(MODELS[name](), recipe=recipe_for(name)) for _ in range(2))
    trainer = crwn.fit_stream(
        module, crwn.StreamDataModule(stream()), callbacks=Keep(), default_root_dir=tmp_path, **SAVING
    )
    torch.testing.assert_close(module.eval()(X), strategy.model.eval()(X), atol=1e-4, rtol=1e-4)
    loaded = crwn.load(trainer.checkpoint_callback.best_model_path, backbone=Transformer())
    assert torch.equal(loaded(X), module(X)) and len(loaded.image_digests) == len(
        strategy.model.image_digests
    )
    crwn.fit_stream(resumed, crwn.StreamDataModule(stream()), ckpt_path=tmp_path / "midway.ckpt", **BARE)
    # A checkpoint does not hold the state of dropout's generator.
    assert largest_difference(resumed.model.state_dict(), module.model.state_dict()) <= (
        0.1 if name == "EASE" else 0
    )


def test_further_epochs_do_not_count_the_examples_again():
    module = crwn.CRWNModule(MODELS["frozen"]())
    Trainer(max_epochs=3, **BARE).fit(module, datamodule=crwn.StreamDataModule(stream()))
    assert module.model.counts.tolist() == [10, 10, 0, 0, 0, 0]


def test_the_buffer_is_balanced_and_takes_back_nothing_that_it_dropped():
    def replayed(position):
        data = crwn.StreamDataModule(stream(), position=position, batch_size=8, replay=8)
        batches = [*data.train_dataloader()]
        assert [len(y) for _, y, _ in batches] == [16, 16, 8]
        x, y = (torch.cat([batch[i] for batch in batches]) for i in (0, 1))
        assert y.bincount()[2 * position :].tolist() == [10, 10]
        return [{float(image.sum()) for image in x[y == label]} for label in range(2 * position)]

    early, late = replayed(1), replayed(2)
    assert [*map(len, early)] == [4, 4] and [*map(len, late)] == [2] * 4 and late[0] < early[0]


def test_replay_keeps_old_classes():
    def accuracy(replay):
        module, tasks = (
            crwn.CRWNModule(crwn.MLP((3, 8, 8), 6, width=32), recipe=RECIPE.replace(epochs=5)),
            stream(),
        )
        crwn.fit_stream(module, crwn.StreamDataModule(tasks, replay=replay), **BARE)
        old = tasks.data.test[0]
        return float((module(old.inputs(torch.arange(6))).argmax(1) == old.targets).float().mean())

    assert accuracy(0) < 0.2 and accuracy(12) > 0.8


@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    with started(new_classes.__file__, tmp_path, CRWN_CACHE=str(tmp_path)) as process:
        finished(process)
    one, (first, second) = new_classes.run(1), ranks(tmp_path)
    for name in one:
        assert same_state(first[name], second[name]), name
        assert name == "norms" or largest_difference(first[name], one[name]) < 1e-3, name
