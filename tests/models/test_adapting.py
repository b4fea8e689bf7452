"""Closed-form models that adapt their backbone on the first task."""

import copy

import numpy as np
import pytest
import torch
from networks import Transformer, convolutional, photographs, timm_folder, transformers_folder
from support import evaluator, learn, same_state
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.models.adapters import first_task
from crwn_avalanche.models.adapters.kinds import KINDS
from crwn_avalanche.models.steps import minimise

SHAPE = (3, 8, 8)
RECIPE = crwn.Recipe(optimizer="adam", lr=0.01, epochs=2, batch_size=16)


def model_with(adapt="gains", cls=crwn.CentroidNet, **options):
    return cls(SHAPE, 12, **{"backbone": Transformer(), "adapt": adapt, "adapt_always": True, **options})


def strategy_for(model, recipe=RECIPE):
    return crwn.ClosedForm(model=model, recipe=recipe, evaluator=evaluator())


def stream(train=None, test=None, tasks=2, **options):
    test = test or photographs(each=3, seed=1)
    return crwn.SplitClasses(train or photographs(), tasks, test=test, scenario="class", **options)


def network(name, folder):
    if name in ("dinov2", "vit"):
        transformers_folder(folder, name)
    elif name == "timm":
        timm_folder(folder, "test_vit")
    return {"own": Transformer(), "convolutional": convolutional()}.get(name, folder)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((n, k) for n in ("own", "dinov2") for k in KINDS),
        ("vit", "adaptformer"),
        ("timm", "adaptformer"),
        ("timm", "lora"),
        ("convolutional", "gains"),
    ],
)
def test_an_adapter_starts_as_no_change_and_is_installed_as_it_was_trained(name, kind, tmp_path):
    backbone, x = Backbone(network(name, tmp_path), SHAPE, precision="float32"), photographs()[0][:4]
    adapter, frozen = KINDS[kind](backbone, torch.Generator().manual_seed(0)).eval(), backbone.run(x)
    with adapter.applied(backbone.network):
        torch.testing.assert_close(backbone.run(x), frozen)
    for parameter in adapter.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
    with adapter.applied(backbone.network), torch.no_grad():
        wanted = backbone.run(x)
    assert torch.equal(backbone.run(x), frozen) and not torch.allclose(wanted, frozen, atol=1e-3)
    adapter.install(adapted := copy.deepcopy(backbone))
    torch.testing.assert_close(adapted(x), wanted, atol=1e-4, rtol=1e-4)
    assert (adapted.state_dict().keys() == backbone.state_dict().keys()) == (kind != "adaptformer")


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapted_run_resumes_loads_and_counts_its_adapter(kind, tmp_path):
    own = Transformer()
    whole, first, second = (strategy_for(model_with(kind, backbone=own)) for _ in range(3))
    expected = learn(whole, stream())
    learn(first, stream(), stop=1)
    first.save(tmp_path)
    assert learn(second, stream(), second.resume(tmp_path)) == expected and same_state(
        second.model, whole.model
    )
    second.save(tmp_path)
    x = photographs()[0]
    assert torch.equal(crwn.load(tmp_path, backbone=Transformer())(x), whole.model(x))
    assert same_state(own, Transformer()) and not same_state(whole.model.backbone, model_with(kind).backbone)
    frozen = strategy_for(model_with(None), None)
    learn(frozen, stream())
    weights = sum(p.nbytes for p in KINDS[kind](frozen.model.backbone, torch.Generator()).parameters())
    assert whole.memory_bytes() - frozen.memory_bytes() == pytest.approx(weights + 8 * 60, abs=600)


def test_only_the_first_tasks_training_images_shape_the_adapter(tmp_path, monkeypatch):
    def adapted(name, train=None, test=None):
        monkeypatch.setenv("CRWN_CACHE", str(tmp_path / name))  # so that each is trained anew
        learn(strategy := strategy_for(model_with()), stream(train, test))
        return strategy.model.backbone

    (x, y), other = photographs(), photographs(seed=5)[0]
    later = torch.where((y >= 6)[:, None, None, None], other, x)
    plain = adapted("plain")
    assert same_state(adapted("later", (later, y), photographs(each=3, seed=7)), plain)
    assert not same_state(adapted("first", (other, y)), plain)


def test_read_outs_share_a_stored_adapter_and_its_features(monkeypatch):
    learn(strategy_for(first := model_with()), stream())
    trained = []
    train = first_task.Adaptation.train
    monkeypatch.setattr(first_task.Adaptation, "train", lambda *a: trained.append(1) or train(*a))
    learn(strategy_for(second := model_with(cls=crwn.NCM)), stream())
    assert not trained and same_state(second.backbone, first.backbone) and second.backbone.seconds == 0
    others = [(model_with(seed=1), RECIPE, {}), (model_with(), RECIPE.replace(lr=0.02), {})]
    for model, recipe, options in [*others, (model_with(), RECIPE, {"augment": "RandomHorizontalFlip"})]:
        strategy_for(model, recipe).train(stream(**options).train_stream[0])
    assert len(trained) == 3


def test_features_of_the_untrained_model_are_not_used_after_adapting():
    tested, plain = strategy_for(model_with()), strategy_for(model_with())
    tested.eval((benchmark := stream()).test_stream)
    assert learn(tested, benchmark)["accuracy_matrix"] == learn(plain, stream())["accuracy_matrix"]


def glaring():
    return stream(photographs(20, 20, glare=6), photographs(20, 10, glare=6, seed=1))


def test_an_adapter_that_helps_held_out_classes_is_kept_and_helps_later_ones():
    adapted = strategy_for(model_with("full", crwn.NCM, adapt_always=False), RECIPE.replace(epochs=6))
    frozen = strategy_for(model_with(None, crwn.NCM), None)
    later = [learn(each, glaring())["accuracy_matrix"][-1][1] for each in (adapted, frozen)]
    assert adapted.model.catalog.adaptation["gain"] > 0.05 and later[0] > later[1] + 0.1


@pytest.mark.parametrize(
    ("tasks", "lr", "reason"), [(3, 0.01, "needs 5 classes .* it has 4"), (1, 3.0, "did not clearly gain")]
)
def test_otherwise_the_network_stays_frozen_and_the_user_is_told(tasks, lr, reason):
    model, frozen = model_with("full", adapt_always=False), model_with(None)
    with pytest.warns(crwn.CRWNWarning, match=f"stays frozen.*{reason}"):
        learn(strategy_for(model, RECIPE.replace(lr=lr)), stream(tasks=tasks))
    learn(strategy_for(frozen, None), stream(tasks=tasks))
    assert torch.equal(model(photographs()[0]), frozen(photographs()[0])) and crwn.info(model).adapter is None


def test_separation_is_the_share_of_pairs_in_the_right_order():
    angles = torch.tensor([0.0, 0.5, 0.3, 1.5])
    found = first_task.separation(torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 1, 1]))
    assert found.tolist() == [0.5, 0.5, 0, 0.5]


def test_a_failed_first_task_leaves_the_network_frozen(monkeypatch):
    model, (x, y) = model_with(), photographs()
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(model, "_fit", lambda: 1 / 0)
    for attempt in (
        lambda: model.partial_fit(x, y),
        lambda: strategy_for(model).train(stream().train_stream),
    ):
        with pytest.raises(ZeroDivisionError):
            attempt()
        assert model.awaits_adapter and same_state(model, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model_with("lora", backbone=convolutional()), "LoRA needs an attention.* 2 Conv2d"),
        (
            lambda: model_with("adaptformer", backbone=convolutional()),
            "blocks of a transformer.* 2 BatchNorm2d",
        ),
        (lambda: model_with(backbone=nn.AvgPool2d(2)), "gains need .* 1 AvgPool2d"),
        (lambda: crwn.CODAPrompt(SHAPE, 4, backbone=convolutional()), "prompts need .* 2 Conv2d"),
        (lambda: crwn.EASE(SHAPE, 4, backbone=convolutional()), "blocks of a transformer"),
        (lambda: model_with(backbone=None), "adapt needs a backbone"),
        (lambda: model_with("gain"), "Did you mean 'gains'"),
        (lambda: model_with().learn_features(torch.ones(2, 12), torch.arange(2)), "use partial_fit"),
    ],
)
def test_what_cannot_be_adapted_is_refused(make, message):
    with pytest.raises(crwn.CRWNError, match=message):
        make()


def test_only_later_classes_can_be_forgotten_and_only_kin_merged():
    model, other = model_with(), model_with(seed=1)
    for each in (model, other):
        learn(strategy_for(each), stream())
    crwn.rename(model, "0", "zero")
    kin = copy.deepcopy(model)
    with pytest.raises(crwn.NotApplicable, match="'zero', whose images have shaped its adapter"):
        crwn.forget(model, "11", "zero")
    assert crwn.forget(model, "11") == {"11": 10}
    with pytest.raises(crwn.CRWNError, match="not adapted their network to the same images"):
        crwn.merge(model, other)
    assert crwn.merge(model, kin).new_classes == ["11"]


def test_learn_adapts_a_new_model_once(tmp_path, monkeypatch):
    monkeypatch.setattr(first_task.Adaptation, "_held_out_gain", lambda *_: (0.1, 0.01))
    transformers_folder(tmp_path / "net")
    x, y = photographs()
    for name, rows in {"first": y < 6, "later": y >= 6}.items():
        np.savez(tmp_path / f"{name}.npz", x=(255 * x[rows]).byte().numpy(), y=y[rows].numpy())
    from crwn_avalanche.cli import main

    shop = tmp_path / "shop"
    assert (
        main(["learn", *map(str, (shop, tmp_path / "first.npz", "--adapt", "--backbone", tmp_path / "net"))])
        == 0
    )
    adapted = crwn.load(shop).backbone
    crwn.learn(shop, tmp_path / "later.npz")
    assert same_state(crwn.load(shop).backbone, adapted) and crwn.info(shop).adapter == "gains"
    assert not same_state(adapted, Backbone(tmp_path / "net", SHAPE))
    np.savez(tmp_path / "new.npz", x=(255 * photographs(seed=1)[0]).byte().numpy(), y=y.numpy())
    assert crwn.evaluate(shop, tmp_path / "new.npz").accuracy > 0.9
    with pytest.raises(crwn.NotApplicable, match="shaped its adapter"):
        crwn.forget(shop, "0")
    with pytest.raises(crwn.CRWNError, match="made with adapt gains"):
        crwn.learn(shop, tmp_path / "later.npz", adapt="lora")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gains", "APER", "EASE", "CODAPrompt", "SLCA"])
def test_an_exported_model_has_its_adapter(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = model_with() if name == "gains" else getattr(crwn, name)(SHAPE, 12, backbone=Transformer())
    cls = crwn.ClosedForm if isinstance(model, crwn.ClosedFormModel) else crwn.CRWN
    cls(model=model, recipe=RECIPE, evaluator=None).train(stream().train_stream)
    crwn.export_onnx(model, tmp_path / "model.onnx")
    x = photographs(seed=3)[0][:5]
    logits, _ = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": x.numpy()})
    torch.testing.assert_close(
        torch.tensor(logits), model.eval()(model.catalog.inputs.normalise(x)), atol=2e-3, rtol=1e-3
    )


def test_a_batch_that_is_taken_in_parts_trains_the_same_adapter(tmp_path, monkeypatch):
    folder, run, sizes = network("dinov2", tmp_path / "network"), Backbone.run, []

    def recorded(self, x, *arguments):
        if torch.is_grad_enabled():
            sizes.append(len(x))
        return run(self, x, *arguments)

    def adapted(name):
        sizes.clear()
        monkeypatch.setenv("CRWN_CACHE", str(tmp_path / name))  # so that each is trained anew
        recipe = crwn.Recipe(optimizer="sgd", lr=2.0, epochs=2, batch_size=16)
        learn(strategy := strategy_for(model_with(backbone=folder), recipe), stream(), stop=1)
        return strategy.model.backbone, max(sizes)

    monkeypatch.setattr(Backbone, "run", recorded)
    whole, most = adapted("whole")
    _, height, width = whole.source.transform.shape
    monkeypatch.setattr(first_task, "_CPU_PIXELS", 7 * height * width)
    parted, fewer = adapted("parts")
    assert (most, fewer) == (16, 7)
    torch.testing.assert_close(parted.state_dict(), whole.state_dict())
    x = photographs()[0]
    assert not torch.allclose(whole(x), model_with(backbone=folder).backbone(x), atol=1e-2)


@pytest.mark.parametrize("at_once", [None, 1, 3, 9])
def test_uneven_parts_give_the_step_of_the_mean_loss(at_once):
    x, weight = torch.tensor([1.0, 2.0, 3.0, 10.0]), torch.ones((), requires_grad=True)
    recipe = crwn.Recipe(optimizer="sgd", lr=0.1, steps=1)
    loss = minimise(lambda batch: (weight * batch[0]).mean(), [weight], [[x]], recipe, at_once=at_once)
    assert (loss, weight.item()) == pytest.approx((4.0, 1 - 0.1 * 4.0))
