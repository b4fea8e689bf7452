"""Each encoder's fast path against its plain formula."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from crwn_avalanche import CRWNError, FlyNet, Recipe
from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche.data.mnist import SAMPLE, read_mnist
from crwn_avalanche.features.encoders import make_encoder
from crwn_avalanche.features.encoders.sparse import distinct

ENCODERS = ("paper", "local", "pooled", "gaussian")
SHAPE = (2, 9, 8)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def with_task(encoder, shape=SHAPE, **options):
    model = FlyNet(shape, 3, encoder=encoder, start="random", **options)
    model.add_task(0)
    return model


def plain_hidden(name, encoder, x):
    if name == "gaussian":
        return (x.flatten(1) @ encoder.weight.T).relu()
    if name == "paper":
        sums = x.flatten(1)[:, encoder.index.long()].sum(2)
        return (sums - sums.mean(1, keepdim=True)).relu()
    kernel = torch.tensor([1.0, 2, 1]).outer(torch.tensor([1.0, 2, 1])).expand(2, 1, 3, 3) / 16
    blurred = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="replicate"), kernel, groups=2)
    return (blurred.flatten(1)[:, encoder.index.long()] * encoder.signs).sum(2).relu()


@pytest.mark.parametrize("kernel", ["sparse", "dense"])
@pytest.mark.parametrize("name", ["paper", "local", "gaussian"])
def test_values_and_gradients_equal_the_formula(name, kernel):
    model = with_task(name, units=8200)  # like the batch, a little more than one tile
    model.encoder.kernel = kernel
    x, task = noise(131, *SHAPE).requires_grad_(), model.task(0)
    hidden = plain_hidden(name, model.encoder, x)
    torch.testing.assert_close(model.hidden(model.encode(x)), hidden, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close((x.flatten(1) @ model.projection().T).relu(), hidden, atol=1e-5, rtol=1e-5)
    results = []
    for logits in (model(x, 0), task.alpha * (task.v * hidden) @ model.readout.T):
        results.append([logits, *torch.autograd.grad(logits.square().sum(), [x, task.alpha, task.v])])
    for ours, plain in zip(*results, strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()


@given(st.integers(1, 3), st.integers(4, 45), st.integers(4, 45), st.integers(2, 150))
def test_the_pooled_kernel_equals_convolutions(channels, height, width, units):
    model, x = with_task("pooled", (channels, height, width), units=units), noise(3, channels, height, width)
    fast = model.encode(x)
    model.encoder.kernel = "dense"
    assert fast.shape == (3, units)
    torch.testing.assert_close(fast, model.encode(x), atol=1e-3, rtol=0)


def test_pooled_features_do_not_depend_on_the_batch():
    model, x = with_task("pooled", (1, 28, 28), units=1300), noise(70, 1, 28, 28)
    whole = model.encode(x)
    assert torch.equal(whole[5:6], model.encode(x[5:6])) and torch.equal(whole[37:], model.encode(x[37:]))
    model.encoder.kernel = "dense"  # these are enough units for several tiles
    torch.testing.assert_close(whole, model.encode(x), atol=1e-3, rtol=0)
    with pytest.raises(NotApplicable):
        model.projection()


def test_squares_are_those_of_the_first_two_outputs_with_all_outputs_beside_them():
    draws = torch.Generator().manual_seed(0)
    encoder = make_encoder("squares", (12,), 20_000, draws)
    encoder.take_parts([5, 4, 3])
    x = 7 * torch.randn(6, 12, generator=draws)
    first, second, third = (part / part.norm(dim=1, keepdim=True) for part in x.split([5, 4, 3], 1))
    random, linear = encoder(x).split([20_000, 12], 1)
    cosines = (first @ first.T + second @ second.T / 4) / 1.25
    # For standard normal projections, the mean product of two squares is 1 + 2 cos².
    torch.testing.assert_close(random @ random.T, (1 + 2 * cosines**2) / 3, atol=0.06, rtol=0)
    torch.testing.assert_close(linear, 1.5 * torch.cat([first, second, third], 1))


def test_the_default_is_the_papers_model():
    model = FlyNet()
    model.add_task(0)
    assert model.default_recipe == Recipe(optimizer="rmsprop", lr=0.01, steps=1000, batch_size=128)
    assert model.parameters_per_task(0) == 7841
    assert model.encoder.index.shape == (7840, 7) and model.encoder.index.diff().min() > 0
    assert model.readout.abs().max() == pytest.approx(7840**-0.5, rel=1e-3)
    assert model.task(0).v.var().item() == pytest.approx(2 / 7841, rel=0.05)


def test_subsets_are_drawn_evenly():
    subsets, counts = (
        distinct(20_000, 2, 5, torch.Generator()).sort().values.unique(dim=0, return_counts=True)
    )
    assert len(subsets) == 10 and (counts - 2000).abs().max() < 200


def test_local_units_are_balanced_and_near():
    encoder = FlyNet((3, 30, 50), encoder="local", units=9000).encoder
    pixels = encoder.index % 1500
    assert not encoder.signs.sum(1).any() and pixels.sort().values.diff().min() > 0
    assert (encoder.index // 1500).unique().tolist() == [0, 1, 2]
    for along in (pixels // 50, pixels % 50):
        assert along.float().var(1).mean().sqrt().item() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("paper", (2,)),
        ("paper", (7,)),
        ("gaussian", (1,)),
        ("local", (1, 2)),
        ("local", (5, 1, 9)),
        ("pooled", (4, 4)),
    ],
)
def test_tiny_inputs_give_live_units(name, shape):
    model = with_task(name, shape)
    assert model.hidden(model.encode(noise(9, *shape))).std(0).max() > 0.1
    assert model(noise(0, *shape), 0).shape == (0, 3)


@pytest.mark.parametrize("name", ["paper", "local", "pooled"])
def test_large_images_need_no_dense_matrix(name):
    shape = (3, 400, 300)  # with these units, C would take 27 GiB
    assert with_task(name, shape, units=20_000)(noise(1, *shape), 0).isfinite().all()


@pytest.mark.parametrize("name", ENCODERS)
def test_the_graph_for_export_takes_any_batch(name):
    model = with_task(name, expansion=1).requires_grad_(False)
    if not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("export needs a later torch")
    graph = torch.export.export(model, (noise(3, *SHAPE),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(graph.module()(noise(130, *SHAPE)), model(noise(130, *SHAPE)))


@pytest.mark.slow
def test_better_encoders_learn_digits_better():
    train, test = read_mnist(SAMPLE)
    x = (torch.cat([train.images[:1024], test.images[:500]]) / 255 - 0.1307) / 0.3081
    y, accuracy = torch.cat([train.labels[:1024], test.labels[:500]]).long(), {}
    for name in ENCODERS:
        model = FlyNet(encoder=name, expansion=2)
        model.add_task(0)
        assert bool(model.task_vector(0).any()) == (name == "paper")
        features, recipe = model.encode(x), model.default_recipe
        optimizer = recipe.make_optimizer(model.task_parameters(0))
        for rows in torch.arange(1024).repeat(8).split(128):
            optimizer.zero_grad()
            recipe.criterion(model.classify(features[rows], 0), y[rows]).backward()
            optimizer.step()
        accuracy[name] = (model.classify(features[1024:], 0).argmax(1) == y[1024:]).float().mean()
    assert accuracy["pooled"] > accuracy["local"] > accuracy["paper"] and accuracy["gaussian"] > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "locl"}, "Did you mean 'local'"),
        ({"encoder": "local", "input_shape": 20}, "needs images"),
        ({"encoder": "pooled", "input_shape": (1, 3, 9)}, "at least 4"),
        ({"input_shape": 1}, "at least 2 inputs"),
        ({"expansion": 0}, "expansion"),
        ({"units": 2.5}, "units"),
        ({"start": "one"}, "start"),
        ({"expansion": 10**9}, "GiB"),
        ({"encoder": "gaussian", "input_shape": 10**8, "units": 10**5}, "GiB"),
    ],
)
def test_impossible_models_are_refused(options, message):
    with pytest.raises(CRWNError, match=message):
        FlyNet(**options)
