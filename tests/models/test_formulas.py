"""Each layer against its definition, written out plainly."""

import pytest
import torch

from crwn_avalanche import (
    MLP,
    BatchEnsembleNet,
    CRWNError,
    MTLNet,
    NeuroModNet,
    PSPNet,
    Recipe,
    SupSupNet,
)

X = torch.randn(5, 21, generator=torch.Generator().manual_seed(0))


def built(cls, **options):
    model = cls(21, 3, width=9, **options)
    model.add_task(0)
    return model, model.task(0)


def assert_matches(model, layer):
    """Values, and gradients with respect to everything that trains."""
    expected, actual = layer(2, layer(1, layer(0, X.T).relu()).relu()).T, model(X, 0)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(y.square().sum(), model.task_parameters(0)) for y in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_neuromodnet():
    model, task = built(NeuroModNet)
    assert_matches(
        model, lambda i, x: task[f"alpha{i}"] * model.weights[f"layer{i}"] @ task[f"v{i}"].diag() @ x
    )
    assert model.parameters_per_task(0) == 21 + 2 * 9 + 3


def test_dense_networks():
    model, task = built(MTLNet)
    assert_matches(model, lambda i, x: task[f"layer{i}"] @ x)
    shared, _ = built(MLP)
    assert_matches(shared, lambda i, x: shared.weights[f"layer{i}"] @ x)


@pytest.mark.parametrize("context", ["orthogonal", "binary"])
def test_psp(context):
    model, task = built(PSPNet, context=context)
    turns = [task[f"context{i}"].float() for i in range(3)]
    turns = [turn.diag() if context == "binary" else turn for turn in turns]
    assert_matches(model, lambda i, x: model.weights[f"layer{i}"] @ turns[i].T @ x)
    torch.testing.assert_close(turns[0] @ turns[0].T, torch.eye(21))
    assert not torch.equal(turns[0], torch.eye(21))


def test_batch_ensemble():
    model, task = built(BatchEnsembleNet)
    assert_matches(model, lambda i, x: (model.weights[f"layer{i}"] * task[f"s{i}"].outer(task[f"r{i}"])) @ x)
    assert model.task_vector(0).abs().eq(1).all()
    assert len(model.task_parameters(0)) == 9
    model.add_task(1)
    assert len(model.task_parameters(0)) == len(model.task_parameters(1)) == 6


def test_supsup_and_its_bits():
    model, task = built(SupSupNet)

    def layer(i, x):
        scores = task[f"scores{i}"]
        return (model.weights[f"layer{i}"] * ((scores >= 0).float() + (scores - scores.detach()))) @ x

    assert_matches(model, layer)
    torch.testing.assert_close(model.weights["layer0"].abs(), torch.full((9, 21), (2 / 21) ** 0.5))
    before = model(X, 0)
    model.finish_task(0)
    assert torch.equal(model(X, 0), before)
    assert model.stored_bytes(0) == 24 + 11 + 4  # 189, 81 and 27 bits


def test_supsup_infers_an_image_as_it_would_a_batch_of_one():
    model = SupSupNet(21, 3, width=9, extra_outputs=7).eval()
    for label in (4, 9, 2, 6, 5):
        model.add_task(label)
    inferred = model.infer_task(X, per_image=True).tolist()
    assert inferred == [model.infer_task(x[None]) for x in X]
    assert len(set(inferred)) > 1


def test_schedule_and_square_loss():
    recipe = Recipe(schedule="linear", warmup_steps=2, loss="square")
    assert [recipe.lr_factor(step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert recipe.criterion(torch.tensor([[1.0, 2.0], [0.0, 0.0]]), torch.tensor([0, 1])) == 2.5


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize("beta1", [0, 0.7])
def test_beta1_is_what_adam_keeps_of_the_mean_gradient(optimizer, beta1):
    weight = torch.zeros((), requires_grad=True)
    stepper = Recipe(optimizer=optimizer, lr=1, beta1=beta1).make_optimizer([weight])
    for gradient in (1.0, -1.0):
        weight.grad = torch.tensor(gradient)
        stepper.step()
    assert weight.item() == pytest.approx(-1 + (1 - beta1) / (1 + beta1), abs=1e-5)


@pytest.mark.parametrize(
    "bad",
    [
        *({"lr": 0}, {"lr": float("nan")}, {"steps": 0}, {"steps": 1, "epochs": 1}),
        *({"beta1": 1, "optimizer": "adam"}, {"beta1": 0.5, "optimizer": "sgd"}),
    ],
)
def test_impossible_recipes(bad):
    with pytest.raises(CRWNError, match=next(iter(bad))):
        Recipe(**bad)


def test_a_model_too_large_is_refused_before_it_is_built():
    with pytest.raises(CRWNError, match="GiB"):
        NeuroModNet(width=10**7)
