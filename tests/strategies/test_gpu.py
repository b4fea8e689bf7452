"""All that must hold on a real GPU. Nothing is downloaded."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from networks import Transformer, photographs, transformers_folder
from support import evaluator, learn
from trainers import BARE

import crwn_avalanche as crwn
from crwn_avalanche import CRWN, MTL, PSP, AugmentMNIST, BatchEnsemble, RotationMNIST, SupSup, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_transforms_run_on_the_device(tiny_root):
    rows = torch.arange(64)
    for benchmark in (RotationMNIST(dataset_root=tiny_root), AugmentMNIST(dataset_root=tiny_root)):
        for task in benchmark.data.train:
            torch.testing.assert_close(task.inputs(rows.cuda()), task.inputs(rows).cuda(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("cls", [CRWN, SupSup, PSP, BatchEnsemble, MTL])
def test_the_gpu_learns_what_the_cpu_does(cls, precision, tmp_path):
    benchmark = RotationMNIST(2, sample=True)
    cpu = cls(train_steps=200, evaluator=evaluator())
    gpu = cls(train_steps=200, evaluator=evaluator(), accelerator="cuda", precision=precision)
    assert learn(gpu, benchmark)["mean_accuracy"] == pytest.approx(
        learn(cpu, benchmark)["mean_accuracy"], abs=0.03
    )
    gpu.save(tmp_path)
    assert load(tmp_path, "cuda").device.type == "cuda"


def test_a_step_does_not_wait_for_the_host():
    class Strict(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if strategy.clock.train_iterations < 8 else "default")

    strategy = CRWN(train_steps=10, evaluator=evaluator(), accelerator="cuda", plugins=[Strict()])
    try:
        strategy.train(RotationMNIST(1, sample=True).train_stream[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert strategy.clock.train_iterations == 10


SHAPE = (3, 8, 8)
RECIPE = crwn.Recipe(optimizer="sgd", lr=0.02, epochs=1, batch_size=16)
MODELS = {
    **{
        name: lambda name=name: getattr(crwn, name)(SHAPE, 12, backbone=Transformer())
        for name in ("NCM", "SLDA", "FeCAM", "CentroidNet", "APER", "SharedNet", "SLCA", "EASE", "CODAPrompt")
    },
    **{
        name: lambda name=name: getattr(crwn, name)(SHAPE, 12, backbone=Transformer(), units=200)
        for name in ("RanPAC", "ClosedFormNet")
    },
    **{
        kind: lambda kind=kind: crwn.NCM(SHAPE, 12, backbone=Transformer(), adapt=kind, adapt_always=True)
        for kind in ("gains", "lora", "full")
    },
}


def classes():
    return crwn.SplitClasses(photographs(each=20), 2, test=photographs(each=20, seed=1), scenario="class")


def recipe_for(model):
    return None if isinstance(model, crwn.ClosedFormModel) and not model.adapt else RECIPE


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.05)])
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_a_backbone_gives_the_cpus_features(kind, precision, tolerance, tmp_path):
    """TF32 would be off by about 1e-3."""
    transformers_folder(tmp_path, kind)
    here, there = (
        crwn.NCM(SHAPE, 12, backbone=tmp_path, backbone_precision=p) for p in ("float32", precision)
    )
    x = photographs()[0]
    expected, found = here.encode(x), there.cuda().encode(x.cuda()).cpu()
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_new_classes_are_learned_as_on_the_cpu(name, tmp_path, monkeypatch):
    def trained(accelerator):
        monkeypatch.setenv(
            "CRWN_CACHE", str(tmp_path / accelerator)
        )  # or the second would reuse the first's work
        cls = crwn.ClosedForm if isinstance(model := MODELS[name](), crwn.ClosedFormModel) else CRWN
        strategy = cls(model=model, recipe=recipe_for(model), evaluator=evaluator(), accelerator=accelerator)
        return learn(strategy, classes())["final_accuracy"], strategy

    (expected, _), (found, strategy) = trained("cpu"), trained("cuda")
    assert found == pytest.approx(expected, abs=0.05)
    strategy.save(tmp_path / "stored")
    x = photographs(seed=2)[0].cuda()
    torch.testing.assert_close(
        load(tmp_path / "stored", "cuda", backbone=Transformer())(x),
        strategy.model.eval()(x),
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("name", ["gains", "SharedNet", "CODAPrompt"])
def test_lightning_learns_as_on_the_cpu(name, tmp_path, monkeypatch):
    def logits(accelerator):
        monkeypatch.setenv("CRWN_CACHE", str(tmp_path / accelerator))
        module = crwn.CRWNModule(MODELS[name](), recipe=RECIPE)
        data = crwn.StreamDataModule(classes(), replay=24 * (name == "SharedNet"))
        crwn.fit_stream(module, data, **BARE | {"accelerator": accelerator})
        return module.cpu().eval()(photographs(seed=2)[0])

    torch.testing.assert_close(logits("cuda"), logits("cpu"), atol=1e-2, rtol=1e-2)
