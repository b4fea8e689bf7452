import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from support import blobs, evaluator, learn, same_state
from torch.utils.data import DataLoader, TensorDataset

from crwn_avalanche import (
    CRWN,
    MLP,
    BatchEnsembleNet,
    CRWNError,
    CRWNModule,
    FlyNet,
    MTLNet,
    NeuroModNet,
    PSPNet,
    Recipe,
    RotationMNIST,
    Router,
    SplitDigits,
    StreamDataModule,
    SupSupNet,
    fit_stream,
)

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
QUIET["enable_model_summary"] = False
MODELS = {
    "flynet": lambda: FlyNet(expansion=1, seed=3),
    "local": lambda: FlyNet(expansion=1, encoder="local"),
    "neuromodnet": lambda: NeuroModNet(width=16),
    "supsup": lambda: SupSupNet(width=16),
    "psp": lambda: PSPNet(width=16, context="binary"),
    "batch-ensemble": lambda: BatchEnsembleNet(width=16),
    "mtl": lambda: MTLNet(width=16),
}


@pytest.fixture(scope="module")
def benchmark(tiny_root):
    return RotationMNIST(dataset_root=tiny_root, angles=[0, 45], validation_size=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_what_the_strategy_learns_and_keeps_it_in_a_checkpoint(few_root, name, tmp_path):
    benchmark = RotationMNIST(dataset_root=few_root, angles=[0, 45], validation_size=0.1)
    recipe = MODELS[name]().default_recipe.replace(steps=9, batch_size=16)
    strategy = CRWN(model=MODELS[name](), recipe=recipe, evaluator=evaluator())
    expected = learn(strategy, benchmark)["accuracy_matrix"][-1]
    module, data = CRWNModule(MODELS[name](), recipe=recipe), StreamDataModule(benchmark)
    trainer = fit_stream(module, data, **QUIET)
    assert same_state(module.model, strategy.model)
    assert "val/accuracy/task_001" in trainer.callback_metrics

    scores = trainer.test(module, data, verbose=False)[0]
    assert [scores["test/accuracy/task_000"], scores["test/accuracy/task_001"]] == pytest.approx(expected)

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["crwn"]["format_version"] == 2
    loaded = CRWNModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert same_state(loaded.model, module.model)
    assert (loaded.recipe, loaded.model.metadata["task_names"]) == (recipe, {"0": "0°", "1": "45°"})


def test_a_second_fit_is_refused(benchmark):
    module, trainer = CRWNModule(MODELS["flynet"]()), Trainer(max_epochs=1, **QUIET)
    trainer.fit(module, StreamDataModule(benchmark))
    with pytest.raises(CRWNError, match="new Trainer"):
        trainer.fit(module, StreamDataModule(benchmark, position=1))
    assert module.model.task_labels == [0]


def test_joint_training(benchmark):
    module, data = (
        CRWNModule(MLP(width=64), recipe=Recipe(lr=0.003, steps=15)),
        StreamDataModule(benchmark, joint=True),
    )
    trainer = fit_stream(module, data, **QUIET)
    assert trainer.global_step == 30
    assert trainer.test(module, data, verbose=False)[0]["test/accuracy/mean"] > 0.5


def test_a_loader_of_the_users():
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1), torch.tensor([4, 6] * 16)), batch_size=32)
    module = CRWNModule(FlyNet(8, 3), recipe=Recipe(lr=0.05))
    with pytest.raises(CRWNError, match="task_labels"):
        Trainer(max_epochs=1, **QUIET).fit(module, loader)
    module.task_labels = [4, 6]
    trainer = Trainer(max_epochs=40, **QUIET)
    trainer.fit(module, loader)
    scores = trainer.test(module, loader, verbose=False)[0]
    assert min(scores["test/accuracy/task_004"], scores["test/accuracy/task_006"]) > 0.8


def test_a_stream_starts_at_its_beginning_unless_told(benchmark):
    data = StreamDataModule(benchmark)
    for options, learned in [({}, [0, 1]), ({}, [0, 1]), ({"start": 1}, [1])]:
        module = CRWNModule(MODELS["flynet"](), recipe=Recipe(steps=1))
        fit_stream(module, data, **QUIET, **options)
        assert module.model.task_labels == learned


def test_validation_and_checkpoints_have_the_routers_last_task(benchmark, tmp_path):
    module = CRWNModule(MODELS["local"]())
    module.model.router = Router()
    options = {**QUIET, "enable_checkpointing": True, "default_root_dir": tmp_path}
    trainer = fit_stream(module, StreamDataModule(benchmark), **options)
    loaded = CRWNModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.model.router.task_labels == [0, 1] and same_state(loaded.model, module.model)
    with pytest.raises(CRWNError, match="router needs task labels"):
        data = StreamDataModule(SplitDigits(sample=True), position=1)
        fit_stream(CRWNModule(MODELS["local"](), router=True), data, start=1, **QUIET)


def test_fit_stream_warns_of_nothing_that_is_our_doing(tiny_root, recwarn):
    data = StreamDataModule(RotationMNIST(1, dataset_root=tiny_root))
    fit_stream(CRWNModule(FlyNet(expansion=1)), data, max_steps=1, **QUIET)
    assert [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)] == []


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_a_trainer_of_the_users_warns_of_nothing_either(held_out, recwarn):
    module = CRWNModule(FlyNet(12, 6))
    for position in range(2):
        data = StreamDataModule(blobs(validation_size=held_out), position=position)
        trainer = Trainer(max_steps=2, **QUIET)
        trainer.fit(module, data)
    trainer.test(module, data, verbose=False)
    trainer.predict(module, data)
    assert [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)] == []


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16-mixed"}, {"precision": "bf16-true"}, {"precision": "64-true"}, {"fast_dev_run": 2}],
)
def test_other_settings_of_the_trainer_reach_the_end_of_the_stream(options, tmp_path):
    module = CRWNModule(FlyNet(12, 6), recipe=Recipe(steps=2, batch_size=16))
    trainer = fit_stream(
        module, StreamDataModule(blobs()), **{**QUIET, "logger": CSVLogger(tmp_path), **options}
    )
    assert (module.model.task_labels, trainer.global_step) == ([0, 1, 2], 2)
    assert all(tensor.isfinite().all() for tensor in module.state_dict().values())
