"""A ModulatedNet and its baselines in everything that a FlyNet can be part of."""

import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from networks import convolutional, styles, timm_folder, transformers_folder, with_tasks
from PIL import Image
from processes import finished, ranks, started
from scripts import in_network
from support import evaluator, learn, results_of, same_state
from trainers import BARE, SAVING

import crwn_avalanche as crwn
from crwn_avalanche import CRWN, CRWNError, ModulatedNet, NetworkBaseline
from crwn_avalanche.analysis import context_matrix, phylogeny
from crwn_avalanche.cli import main
from crwn_avalanche.experiments.config.config import shipped_names
from crwn_avalanche.features.backbones.backbone import Backbone

SHAPE = (3, 8, 8)
RECIPE = crwn.Recipe(optimizer="adam", lr=0.1, epochs=2, batch_size=8)
FLIPS = [{"name": "RandomHorizontalFlip"}, {"name": "RandomCrop", "size": 8, "padding": 1}]
ROUNDED = {"kernels": 2, "gain_storage": "float16"}


def strategy_for(benchmark, cls=ModulatedNet, router=False, recipe=RECIPE, **options):
    model = cls(SHAPE, benchmark.n_classes, **{"network": convolutional(), **options})
    return CRWN(model=model, recipe=recipe, evaluator=evaluator(), router=router)


def inputs(benchmark, task):
    data = benchmark.data.test[task]
    return data.inputs(torch.arange(len(data)))


def write_images(folder, benchmark, task):
    data = benchmark.data.train[task]
    pixels = (255 * data.values(torch.arange(len(data)))).byte().permute(0, 2, 3, 1)
    for number, (image, target) in enumerate(zip(pixels, data.targets.tolist(), strict=True)):
        (folder / str(target)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(folder / str(target) / f"{number}.png")


@pytest.fixture(scope="module")
def routed():
    """Three tasks with classes of their own, and a router."""
    benchmark = styles(own_classes=True)
    (strategy := strategy_for(benchmark, router=True)).train(benchmark.train_stream)
    return benchmark, strategy.model


@pytest.mark.slow
def test_tasks_are_learned_and_found_without_labels_or_stored_images():
    benchmark = styles(own_classes=True)
    strategy = strategy_for(benchmark, router=True, recipe=RECIPE.replace(epochs=12))
    model = strategy.model
    assert learn(strategy, benchmark)["mean_accuracy"] > 0.8
    for task in range(3):
        assert model.router.route(model, inputs(benchmark, task)).tasks.tolist() == [task] * 6
        assert model.router.task(task).means.shape == (3, 2 * (3 + 4))
    assert same_state(model.backbone.network, convolutional())
    tree = phylogeny(matrix := context_matrix(model))
    assert matrix.names == ["red", "green", "blue"] and len(tree.order) == 3
    cosine = torch.cosine_similarity(model.task(0).v, model.task(2).v, 0)
    assert matrix.cosines[0, 2] == pytest.approx(cosine.item(), abs=1e-5)


def test_a_task_stores_a_head_for_its_own_classes_alone(routed, tmp_path):
    benchmark, model = routed
    x = inputs(benchmark, 1)
    assert model.task(1).head.shape == (3 + 1, 6 + 1) and model.task(1).rows.tolist() == [
        0,
        0,
        0,
        1,
        2,
        3,
        0,
        0,
        0,
    ]
    torch.testing.assert_close(model.merge("green")(x), model(x, 1), atol=1e-4, rtol=0)
    crwn.save(model, tmp_path)
    with pytest.raises(CRWNError, match="pass one like it as network="):
        crwn.load(tmp_path)
    loaded = crwn.load(tmp_path, network=convolutional())
    assert same_state(loaded, model)
    loaded.add_task(1)
    assert loaded.task(1).head.shape == (9, 7) and torch.equal(loaded(x, 1), model(x, 1))


def test_a_task_file_goes_to_the_same_network_and_to_no_other(routed, tmp_path):
    benchmark, model = routed
    crwn.save_task(model, "blue", path := tmp_path / "blue")
    fresh, x = ModulatedNet(SHAPE, 9, network=convolutional(), seed=5), inputs(benchmark, 2)
    assert torch.equal(fresh(x, crwn.load_task(fresh, path)), model(x, 2)) and fresh.router.has_task(2)
    retrained = convolutional()
    retrained[1].running_mean += 1
    for options, message in [
        (
            {"network": convolutional()[:2]},
            r"on Sequential \(376 weights.*is a ModulatedNet on Sequential \(129 ",
        ),
        ({"network": retrained}, "the same network with the same weights"),
        ({"layers": "5"}, "10 gains on 2 layers.* built unlike .* 6 gains on 1 layer"),
        ({"layers": "Conv2d"}, "built unlike"),
    ]:
        other = ModulatedNet(SHAPE, 9, **{"network": convolutional(), **options})
        with pytest.raises(CRWNError, match=message):
            crwn.load_task(other, path)
        assert not other.tasks


@pytest.mark.parametrize("options", [{}, ROUNDED])
def test_earlier_logits_stay_bit_identical_and_a_resumed_run_is_the_same(options, tmp_path):
    benchmark = styles(own_classes=True, augment=FLIPS)
    whole, resumed = (strategy_for(benchmark, **options) for _ in range(2))
    x = inputs(benchmark, 0)
    learn(whole, benchmark, stop=1)
    before = whole.model(x, 0)
    whole.save(tmp_path)
    results = learn(whole, benchmark, start=1)
    assert torch.equal(whole.model(x, 0), before) and results["forgetting"] == 0
    assert learn(resumed, benchmark, start=resumed.resume(tmp_path)) == results
    assert same_state(resumed.model, whole.model)


@pytest.mark.parametrize("options", [{}, ROUNDED])
def test_lightning_learns_what_the_strategy_learns(options):
    benchmark = styles(own_classes=True, augment=FLIPS)
    strategy = strategy_for(benchmark, router=True, **options)
    module = crwn.CRWNModule(strategy_for(benchmark, **options).model, recipe=RECIPE, router=True)
    strategy.train(benchmark.train_stream)
    crwn.fit_stream(module, crwn.StreamDataModule(benchmark), **BARE)
    torch.testing.assert_close(module.model.state_dict(), strategy.model.state_dict())


@pytest.mark.parametrize("options", [{}, ROUNDED])
def test_lightning_resumes_within_a_task_whose_predecessor_has_a_smaller_head(options, tmp_path):
    benchmark = styles(own_classes=True, augment=FLIPS)
    whole, resumed = (
        crwn.CRWNModule(strategy_for(benchmark, **options).model, recipe=RECIPE) for _ in range(2)
    )
    Trainer(max_epochs=1, **BARE).fit(whole, crwn.StreamDataModule(benchmark))
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    Trainer(max_steps=6, callbacks=[saving], **SAVING).fit(
        whole, crwn.StreamDataModule(benchmark, position=1)
    )
    Trainer(max_steps=6, **BARE).fit(
        resumed, crwn.StreamDataModule(benchmark), ckpt_path=tmp_path / "step=4.ckpt"
    )
    assert same_state(resumed.model, whole.model) and len(resumed.model.task(1).head) == 4


@pytest.mark.slow
def test_one_batch_may_train_several_tasks():
    benchmark = styles()
    model = ModulatedNet(SHAPE, 3, network=convolutional())
    strategy = crwn.MTL(joint=True, model=model, recipe=RECIPE.replace(epochs=15), evaluator=evaluator())
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    assert strategy.evaluator.metrics[0].result()["mean_accuracy"] > 0.9
    assert len({tuple(model.task_vector(label).tolist()) for label in range(3)}) == 3


def test_a_refused_return_to_a_task_leaves_it_as_it_was():
    benchmark = styles(own_classes=True)
    strategy = strategy_for(benchmark)
    strategy.train(benchmark.train_stream[0])
    before = {key: tensor.clone() for key, tensor in strategy.model.state_dict().items()}
    calls = iter(range(100))
    spoiled = styles(own_classes=True, augment=lambda x: x if next(calls) < 10 else x / 0)
    with pytest.raises(CRWNError, match="NaN or infinity"):
        strategy.train(spoiled.train_stream[0])
    assert same_state(strategy.model, before)


@pytest.mark.parametrize(("augment", "images"), [(None, 24), (FLIPS, 2 * 24)])
def test_heads_alone_encode_an_image_once_unless_it_is_augmented(augment, images, monkeypatch):
    benchmark, seen, forward = styles(augment=augment), [], Backbone.forward
    strategy = strategy_for(benchmark, NetworkBaseline)
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x, *more: seen.append(len(x)) or forward(self, x, *more)
    )
    strategy.train(benchmark.train_stream[0])
    assert sum(seen) == images


@pytest.mark.parametrize("method", ["head", "copy", "shared", "supsup", "batch-ensemble"])
def test_of_the_baselines_only_the_shared_network_forgets(method):
    benchmark = styles()
    strategy, x = strategy_for(benchmark, NetworkBaseline, method=method), inputs(benchmark, 0)
    strategy.train(benchmark.train_stream[0])
    before, features = strategy.model(x, 0), strategy.model.merge(0).network(x)
    strategy.train(benchmark.train_stream[1])
    assert torch.equal(strategy.model(x, 0), before) == (method != "shared")
    assert torch.equal(features, convolutional().eval()(x)) == (method == "head")


@pytest.mark.slow
def test_two_processes_learn_tasks_side_by_side_with_the_results_of_one(tmp_path):
    with started(in_network.__file__, tmp_path) as process:
        finished(process)
    one = in_network.run()
    for rank in ranks(tmp_path):
        assert rank["mode"] == "task" and rank["scores"] == one["scores"]
        assert same_state(rank["state"], one["state"])


@pytest.mark.slow
def test_the_commands_run_learn_and_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    benchmark = styles()
    timm_folder(tmp_path / "net")
    for task, folder in enumerate(["data/red", "data/green", "blue"]):
        write_images(tmp_path / folder, benchmark, task)
    flags = ["--data.path=data", "--data.size=16", "--model.network=net", "--strategy.router=true"]
    flags += [f"--data.augment={json.dumps(FLIPS)}", "--model.layers=[layer4.*, bn1]"]
    assert main(["run", "pacs/contexts", *flags, "--tasks=1", "--report=false", "--out=run"]) == 0
    assert main(["run", "pacs/contexts", *flags, "--out=run", "--resume"]) == 0
    assert results_of(tmp_path / "run")["backbone"]["size"] == [16, 16]
    assert "Tree of the tasks" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    (tmp_path / "net").rename("gone")
    assert main(["learn", "run", "blue", "--task", "blue", "--out", "grown"]) == 0
    old, grown = crwn.load("run"), crwn.load("grown")
    assert same_state(grown.task_state(0), old.task_state(0)) and grown.task_vector(2).any()
    answers = crwn.predict(grown, "blue")
    assert {(answer.task, answer.task_from) for answer in answers} == {("blue", "router")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in shipped_names() if name.startswith(("pacs/", "omniglot/"))]
)
def test_the_shipped_configs_run_on_any_folder(name, tmp_path):
    timm_folder(tmp_path / "net")
    for task in range(2):
        write_images(tmp_path / "data" / str(task), styles(), task)
    flags = [f"--data.path={tmp_path / 'data'}", "--data.size=16", f"--model.network={tmp_path / 'net'}"]
    assert main(["run", name, *flags, "--report=false", f"--out={tmp_path / 'run'}"]) == 0
    results, model = results_of(tmp_path / "run"), crwn.load(tmp_path / "run")
    assert results["scenario"] == "task" and (name == "pacs/naive" or results["forgetting"] == 0)
    assert model.task_labels == [0, 1] and model.num_classes == (3 if name.startswith("pacs/") else 6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own", "rounded", "routed", "timm", "transformers", "supsup", "head"])
def test_onnx_agrees_with_the_model(kind, routed, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    if kind == "routed":
        model = routed[1]
    elif kind in ("supsup", "head"):
        model = with_tasks(NetworkBaseline(SHAPE, 9, network=convolutional(), method=kind))
    elif kind == "rounded":
        model = with_tasks(ModulatedNet(SHAPE, 9, network=convolutional(), **ROUNDED))
        for label in (0, 1):
            model.finish_task(label)
    elif kind == "own":
        model = with_tasks(ModulatedNet(SHAPE, 9, network=convolutional(), layers=["Conv2d", "BatchNorm2d"]))
        model.task(0).head.data[:5] = 0  # so that the two heads are stored with different numbers of rows
    else:
        (timm_folder if kind == "timm" else transformers_folder)(tmp_path / "net")
        model = with_tasks(ModulatedNet(SHAPE, 9, network=tmp_path / "net", network_size=16))
    model.metadata["preprocessing"] = routed[1].metadata["preprocessing"]
    crwn.export_onnx(model, tmp_path / "model.onnx", routed=kind == "routed")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    x = torch.cat([inputs(routed[0], task) for task in range(3)])
    for task in [None] if kind == "routed" else [0, 1]:
        given = {"inputs": model.catalog.inputs.restore(x).numpy()}
        logits = session.run(None, given | ({} if task is None else {"task": np.array(task)}))[0]
        np.testing.assert_allclose(logits, model(x, task).detach(), rtol=0, atol=1e-4)
