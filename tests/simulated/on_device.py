"""Every model, strategy and command on the simulated device, against the CPU.

The device cannot be taken out of torch again, so test_second_device.py runs these in a process of their own.
"""

import copy
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from lightning.fabric import Fabric
from lightning.fabric.strategies import SingleDeviceStrategy
from networks import Transformer, convolutional, photographs, transformers_folder
from PIL import Image
from simulated.simulated_device import DEVICE
from support import BASELINES, blobs, evaluator, largest_difference, learn, results_of, same_state
from torch.utils.data import TensorDataset

import crwn_avalanche as crwn
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.avalanche.strategies import hardware
from crwn_avalanche.avalanche.strategies.adopted import build_adopted
from crwn_avalanche.cli import main
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.closed_form.base import ClosedFormModel

pytestmark = pytest.mark.filterwarnings("error:This state")

THERE = {"accelerator": "simulated"}
RECIPE = crwn.Recipe(optimizer="sgd", lr=0.05, momentum=0.5, steps=2, batch_size=8)
SHAPE = (1, 8, 8)
X, Y = torch.rand(40, *SHAPE, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 2


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    """Fabric puts any accelerator that is not its own on the CPU."""

    def fabric(accelerator, **arguments):
        strategy = SingleDeviceStrategy(DEVICE) if accelerator == "simulated" else "auto"
        return Fabric(accelerator="cpu", strategy=strategy, **arguments)

    monkeypatch.setattr(hardware, "Fabric", fabric)


def images(**options):
    return crwn.DatasetTasks([(X, Y), (1 - X.flip(2) / 2, Y + 2)], **options)


def small(cls, **options):
    sizes = {
        k: v for k, v in {"width": 8, "units": 48}.items() if k in inspect.signature(cls.__init__).parameters
    }
    return cls(SHAPE, 4, **sizes, **options)


def on_cpu(model):
    return {key: tensor.cpu() for key, tensor in model.state_dict().items()}


def assert_as_on_the_cpu(make, benchmark, folder):
    """On the device, the run is also saved and resumed before its last task."""
    here, first, there = make(), make(**THERE), make(**THERE)
    expected = learn(here, benchmark)
    learn(first, benchmark, stop=-1)
    first.save(folder)
    result = learn(there, benchmark, there.resume(folder))
    assert there.model.device == DEVICE and there.memory_bytes() == here.memory_bytes()
    # A closed-form model's sample is sorted by the digests of its features, which any rounding changes.
    states = (
        {k: t for k, t in on_cpu(s.model).items() if not k.startswith("sample.")} for s in (there, here)
    )
    assert largest_difference(*states) < 1e-4
    assert result["accuracy_matrix"] == expected["accuracy_matrix"]
    there.save(folder)
    x, label = benchmark.data.test[0].inputs(torch.arange(4)), 0 if here.model.takes_task_labels else None
    loaded = crwn.load(
        folder, DEVICE, backbone=here.model.backbone and copy.deepcopy(here.model.backbone.network)
    )
    torch.testing.assert_close(
        loaded(x.to(DEVICE), label).cpu(), here.model.eval()(x, label), atol=1e-3, rtol=1e-3
    )


def pooling():
    return torch.nn.AvgPool2d(2)


def test_the_device_refuses_what_a_real_one_would():
    there = torch.arange(3.0, device=DEVICE)
    assert (there + torch.tensor(1.0))[torch.tensor([2])].tolist() == [3]
    for fault in (
        lambda: there + torch.ones(3),
        lambda: torch.ones(3)[there.long()],
        lambda: there.double(),
        lambda: there.numpy(),
        lambda: torch.ones(3).to(DEVICE, non_blocking=True),
        lambda: there.normal_(generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match="simulated"):
            fault()


VARIANTS = {name: (cls, {}) for name, cls in registered("model").items()}
VARIANTS |= {f"FlyNet-{name}": (crwn.FlyNet, {"encoder": name}) for name in ("local", "pooled", "gaussian")}
VARIANTS |= {"ModulatedNet": (crwn.ModulatedNet, {"network": convolutional(1), "layers": ["0", "5"]})}
VARIANTS |= {"NetworkBaseline": (crwn.NetworkBaseline, {"network": convolutional(1), "method": "supsup"})}
VARIANTS |= {
    name: (VARIANTS[name][0], {"backbone": Transformer(1)}) for name in ("APER", "SLCA", "EASE", "CODAPrompt")
}
VARIANTS |= {"SharedNet": (crwn.SharedNet, {"backbone": convolutional(1)})}
VARIANTS |= {"PSPNet-binary": (crwn.PSPNet, {"context": "binary"})}
VARIANTS |= {
    f"{cls.__name__}-backbone": (cls, {"backbone": pooling()}) for cls in (crwn.MLP, crwn.ClosedFormNet)
}


def strategy_for(model, **options):
    if isinstance(model, ClosedFormModel):
        return crwn.ClosedForm(
            model=model, recipe=RECIPE if model.adapt else None, evaluator=evaluator(), **options
        )
    cls = crwn.ICaRL if isinstance(model, crwn.ICaRLNet) else crwn.CRWN
    return cls(model=model, recipe=RECIPE, evaluator=evaluator(), **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_model(name, tmp_path, monkeypatch):
    if name == "FlyNet-pooled":  # its two kernels round differently, which decides a tie on these tiny images
        monkeypatch.setattr(Encoder, "kernel", "dense")
    cls, options = VARIANTS[name]
    model = small(cls, **options)
    assert_as_on_the_cpu(lambda **where: strategy_for(copy.deepcopy(model), **where), images(), tmp_path)


STRATEGIES = {name: (cls, {}) for name, cls in registered("strategy").items()}
STRATEGIES |= {
    "router": (crwn.CRWN, {"router": {"size": 16}}),
    "blend": (crwn.CRWN, {"plugins": [crwn.BlendPlugin(8)]}),
    "inferred by batch": (crwn.SupSup, {"infer_task": "batch"}),
    "inferred by image": (crwn.SupSup, {"infer_task": "image"}),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy(name, tmp_path):
    cls, options = STRATEGIES[name]
    model = small(cls.default_model)
    options = {"recipe": None if isinstance(model, ClosedFormModel) else RECIPE, **options}

    def make(**where):
        return cls(model=copy.deepcopy(model), evaluator=evaluator(), **options, **where)

    assert_as_on_the_cpu(make, images(), tmp_path)


@pytest.mark.parametrize("name", BASELINES)
def test_every_baseline(name, tmp_path):
    from avalanche.training import supervised

    def make(**where):
        parts = {"model": small(crwn.MLP), "recipe": RECIPE, "evaluator": evaluator()}
        return build_adopted(getattr(supervised, name), BASELINES[name], **parts, **where)

    assert_as_on_the_cpu(make, images(return_task_id=False), tmp_path)


def online(benchmark):
    return split_online_stream(benchmark.train_stream, 16, seed=0)


def one_by_one():
    from avalanche.benchmarks import nc_benchmark

    return nc_benchmark(*[TensorDataset(X, Y)] * 2, 2, True, seed=0, train_transform=torch.neg).train_stream


@pytest.mark.parametrize(
    ("make", "stream"),
    [
        (lambda **w: strategy_for(small(crwn.FlyNet), router={"size": 16}, **w), lambda: online(images())),
        (lambda **w: strategy_for(small(crwn.FlyNet), **w), one_by_one),
        (
            lambda **w: crwn.MTL(model=small(crwn.MLP), joint=True, recipe=RECIPE, evaluator=None, **w),
            lambda: images().train_stream,
        ),
    ],
    ids=["online", "transforms", "joint"],
)
def test_other_ways_to_feed_it(make, stream):
    here, there = make(), make(**THERE)
    for strategy in (here, there):
        strategy.train(stream())
    # A closed-form model's sample is sorted by the digests of its features, which any rounding changes.
    states = (
        {k: t for k, t in on_cpu(s.model).items() if not k.startswith("sample.")} for s in (there, here)
    )
    assert largest_difference(*states) < 1e-4


@pytest.mark.parametrize(
    "make", [lambda **o: crwn.RotationMNIST(2, **o), crwn.AugmentMNIST, crwn.SplitDigits]
)
def test_transforms(make, tiny_root):
    rows = torch.arange(8)
    for task in make(dataset_root=tiny_root).data.train:
        torch.testing.assert_close(task.inputs(rows.to(DEVICE)).cpu(), task.inputs(rows), atol=1e-4, rtol=0)


def test_a_nan_that_is_noticed_late_leaves_the_model_as_it_was():
    class Spoil(SupervisedPlugin):
        def after_forward(self, strategy, **kwargs):
            if strategy.clock.train_exp_counter:
                strategy.mb_output = strategy.mb_output * torch.nan

    strategy = strategy_for(crwn.PSPNet(12, 6, width=8), plugins=[Spoil()], **THERE)
    strategy.train(blobs().train_stream[0])
    before = on_cpu(strategy.model)
    with pytest.raises(crwn.CRWNError, match="loss is NaN"):
        strategy.train(blobs().train_stream[1])
    assert strategy.clock.train_iterations == 4 and same_state(on_cpu(strategy.model), before)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Two tasks of two classes, in the current folder."""
    monkeypatch.chdir(tmp_path)
    for number in range(48):
        path = Path("photos", "ab"[number % 2], "xy"[number // 2 % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8), dtype="uint8")).save(path)


def config(name, **keys):
    Path(name).write_text(
        json.dumps({"data": {"name": "FolderTasks", "path": "photos"}, "report": False, **keys})
    )
    return name


def command(*words):
    assert main(list(words)) == 0


def test_the_commands(photos, capsys):
    """The first run draws its figures and its page from the model on the device."""
    keys = {"model": {"name": "FlyNet", "units": 40}, "recipe": {"steps": 2}}
    file = config("fly.yaml", strategy={"name": "CRWN", "router": {"size": 16}}, **keys)
    command("run", file, "--out=there", "--accelerator=simulated", "--tasks=1")
    command("run", file, "--out=there", "--accelerator=simulated", "--resume", "--report=true")
    command("run", file, "--out=here")
    there, here = results_of(Path("there")), results_of(Path("here"))
    assert there["hardware"]["device"] == "simulated" and there["accuracy_matrix"] == here["accuracy_matrix"]
    assert Path("there/report.html").exists()
    command("compare", file, "--out=compared", "--accelerator=simulated", "--report=false")
    assert results_of(Path("compared/fly/seed-0"))["accuracy_matrix"] == here["accuracy_matrix"]
    capsys.readouterr()
    command("predict", "there", "photos/a/x", "--format=csv")
    assert capsys.readouterr().out.count(".png") == 12
    command("learn", "there", "photos/a", "--task=c", "--out=grown")
    assert crwn.load("grown").task_labels == [0, 1, 2]


def test_the_table_of_networks_that_learn(photos, monkeypatch):
    """The manual's command for a GPU, with a tiny vision transformer and a few images."""
    transformers_folder(Path("vit"), "vit")
    monkeypatch.setitem(crwn.RanPAC.__init__.__kwdefaults__, "units", 50)
    x, y = photographs(10, 5)
    np.savez("few.npz", x=x.numpy(), y=y.numpy())
    page = (
        (Path(__file__).parents[2] / "docs" / "networks.md").read_text(encoding="utf-8").replace("\\\n", " ")
    )
    ((names, flags),) = re.findall(r"crwn compare cifar100/\{(\S+)\} (.*google/vit-base.*)", page)
    short = {"--model.backbone": "./vit", "--accelerator": "simulated", "--recipe.epochs": "1", "--tune": "1"}
    flags = dict(zip(*[iter(flags.split())] * 2, strict=True))
    assert short.keys() <= flags.keys()
    flags |= short | {
        "--data.source": "few.npz",
        "--data.n_experiences": "2",
        "--data.validation_size": "0.25",
    }
    command(
        "compare",
        *(f"cifar100/{name}" for name in names.split(",")),
        *map("=".join, flags.items()),
        "--out=table",
    )
    runs = [results_of(path.parent) for path in Path("table").glob("*/seed-0/results.json")]
    assert len(runs) == 7 and {run["hardware"]["device"] for run in runs} == {"simulated"}


def test_a_model_that_lies_there_predicts_grows_and_exports(photos):
    file = config("closed.yaml", strategy="ClosedForm", model={"name": "ClosedFormNet", "units": 40})
    command("run", file, "--out=closed", "--accelerator=simulated")
    here, there = crwn.load("closed"), crwn.load("closed", DEVICE)
    for model in (here, there):
        model.partial_fit(X, Y)
    states = on_cpu(there), on_cpu(here)
    for state in states:  # a sample is sorted by the digests of its features, whose last bits differ
        for key in ("sample.features", "sample.copies"):
            state[key] = state[key].sort(0).values
        del state["sample.digests"]
    assert largest_difference(*states) < 1e-4
    names = [[p.class_name for p in crwn.predict(model, ["photos/a"])] for model in (here, there)]
    assert names[0] == names[1]
    runtime = pytest.importorskip("onnxruntime")
    crwn.export_onnx(there, "closed.onnx")
    assert runtime.InferenceSession("closed.onnx").get_outputs()[0].shape[1] == 2 and there.device == DEVICE


def test_a_model_is_kept_up_to_date_there(photos):
    for where in ("cpu", "simulated"):
        command("learn", where, "photos/a", "--backbone=none", f"--accelerator={where}")
        Path("photos/a/x").rename("photos/a/z")
        command("learn", where, "photos/a", "--relabel", f"--accelerator={where}")
        Path("photos/a/z").rename("photos/a/x")
    here, there = crwn.load("cpu"), crwn.load("simulated", DEVICE)
    assert largest_difference(on_cpu(there), on_cpu(here)) < 1e-4
    assert crwn.evaluate("cpu", "photos/b", accelerator="simulated") == crwn.evaluate("cpu", "photos/b")
    for model in (here, there):
        crwn.merge(model, "cpu")
        crwn.forget(model, "z")
    scores = [[each.score for each in crwn.predict(model, "photos/b")] for model in (here, there)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_tasks_are_blended_saved_and_loaded_there(tmp_path):
    strategy = strategy_for(small(crwn.FlyNet), **THERE)
    strategy.train(images().train_stream)
    model, x = strategy.model, X.to(DEVICE)
    crwn.save_task(model, 1, tmp_path / "task.safetensors")
    expected = model(x, 1).cpu()
    model.remove_task(1)
    crwn.load_task(model, tmp_path / "task.safetensors")
    assert torch.equal(model(x, 1).cpu(), expected)
    crwn.add_blend(model, 2, crwn.fit_blend(model, X, Y))
    assert model(x, 2).isfinite().all()
