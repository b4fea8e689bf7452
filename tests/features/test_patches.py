"""The encoder whose filters are drawn from the first task."""

import pytest
import torch
import torch.nn.functional as F
from support import evaluator, learn, same_state

import crwn_avalanche as crwn
from crwn_avalanche.features.encoders import patches
from crwn_avalanche.features.store import feature_stores

SHAPE = (3, 12, 10)


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    for name, value in {"_FIRST_FILTERS": 8, "_DIRECTIONS": 16, "_PATCHES": 500}.items():
        monkeypatch.setattr(patches, name, value)


def images(seed, count=12):
    """Each class has a colour of its own."""
    y = torch.arange(count) % 2
    noise = torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(seed))
    return (noise + F.one_hot((y + seed) % 3, 3)[:, :, None, None]) / 2, y


def stream(first=0, second=1, test=3):
    train, tests = {"a": images(first), "b": images(second)}, {"a": images(test), "b": images(4)}
    return crwn.DatasetTasks(train, tests, mean=0.5, std=0.25, channels_last=False)


def fly():
    return crwn.FlyNet(SHAPE, 2, encoder="patches", units=50)


def contexts(**arguments):
    return crwn.CRWN(
        model=fly(), recipe=crwn.Recipe(optimizer="adam", lr=0.3, steps=6), evaluator=evaluator(), **arguments
    )


def test_the_features_are_those_of_the_plain_formula():
    model, x = crwn.FlyNet(SHAPE, 2, encoder="patches", units=28).double(), images(0, 121)[0].double()
    model.draw_filters(x)
    encoder = model.encoder

    def both_signs(responses, threshold):
        pooled = [F.avg_pool2d((sign * responses - threshold).relu(), 5, 3) for sign in (1, -1)]
        return torch.cat(pooled, 1)

    def plain(x):
        x = F.interpolate(x, (32, 32), mode="bilinear", antialias=True)
        below = (both_signs(F.conv2d(x, encoder.first, encoder.first_bias), 0.25) + 1e-4).sqrt()
        reduced, parts = F.conv2d(below, encoder.directions, encoder.directions_bias), []
        for filters, grid in zip(encoder.second, [(1, 1), (2, 1), (2, 2)], strict=True):
            cells = F.adaptive_avg_pool2d(both_signs(F.conv2d(reduced, filters.T[..., None, None]), 0), grid)
            roots = (cells + 1e-4).sqrt() / (grid[0] * grid[1]) ** 0.5
            parts.append(roots.unflatten(1, (2, -1)).permute(0, 3, 4, 2, 1).flatten(1))
        return torch.cat(parts, 1)

    expected = (plain(x) + plain(x.flip(3))) / 2
    expected = expected - expected.mean(0)
    expected = expected / (expected.square().mean() + 1e-4).sqrt()
    left, deviations, right = torch.linalg.svd(expected, full_matrices=False)
    level = max(deviations[3], 121**0.5)  # 121 images have three directions turned down
    assert deviations[0] > 1.1 * level
    expected = left * deviations.clamp_max(level) @ right
    torch.testing.assert_close(model.encode(x), expected, atol=1e-4, rtol=1e-4)


def test_the_first_task_alone_shapes_the_filters():
    strategies = [contexts() for _ in range(3)]
    for strategy, benchmark in zip(strategies, [stream(), stream(second=5, test=6), stream(9)], strict=True):
        learn(strategy, benchmark)
    same, later_changed, first_changed = (strategy.model.encoder for strategy in strategies)
    assert same.drawn and same_state(same, later_changed) and not same_state(same, first_changed)


def test_an_evaluation_before_the_first_task_leaves_no_trace_and_a_run_resumes(tmp_path):
    whole, first, second = contexts(), contexts(), contexts()
    benchmark = stream()
    whole.eval(benchmark.test_stream)
    assert whole.model.awaits_filters
    expected = learn(whole, benchmark)
    learn(first, benchmark, stop=1)
    first.save(tmp_path)
    resumed = learn(second, benchmark, second.resume(tmp_path))
    assert expected["final_accuracy"] == 1 and resumed["accuracy_matrix"] == expected["accuracy_matrix"]
    assert same_state(second.model, whole.model)
    assert any("patches" in store.summary().get("network", "") for store in feature_stores())


def test_a_refused_first_task_leaves_the_filters_undrawn():
    strategy = contexts(criterion=lambda logits, y: logits.sum() * torch.nan)
    with pytest.raises(crwn.CRWNError):
        strategy.train(stream().train_stream[0])
    assert strategy.model.awaits_filters and same_state(strategy.model, fly())


def test_training_without_filters_says_how_to_get_them():
    model = fly()
    model.add_task(0)
    with pytest.raises(crwn.CRWNError, match="draw_filters"):
        model(images(0)[0], 0)


@pytest.mark.parametrize("count", [1, 130])
def test_blank_images_give_finite_features(count):
    model = fly()
    model.draw_filters(torch.zeros(count, *SHAPE))
    assert not model.awaits_filters and model.encode(images(0)[0]).isfinite().all()


def test_two_images_that_repeat_stay_apart():
    model, x = fly(), images(0, 2)[0]
    model.draw_filters(x.repeat(60, 1, 1, 1))
    assert torch.dist(*model.encode(x)).item() == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("cls", [crwn.MTLNet, crwn.MLP, crwn.SupSupNet, crwn.BatchEnsembleNet])
def test_the_baselines_get_the_very_same_features(cls):
    ours, theirs, x = fly(), cls(SHAPE, 2, width=4, encoder="patches", encoder_units=50), images(0)[0]
    for model in (ours, theirs):
        model.draw_filters(x)
    theirs.add_task(0)
    assert torch.equal(theirs.encode(x), ours.encode(x)) and theirs(x, 0).shape == (12, 2)


def test_lightning_draws_the_same_filters(tmp_path):
    strategy, module = contexts(), crwn.CRWNModule(fly(), recipe=crwn.Recipe(steps=2))
    learn(strategy, stream())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    crwn.fit_stream(module, crwn.StreamDataModule(stream()), default_root_dir=tmp_path, **quiet)
    assert same_state(module.model.encoder, strategy.model.encoder)


@pytest.mark.slow
def test_a_closed_form_model_loads_and_exports_with_its_filters(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, (x, y) = crwn.ClosedFormNet(SHAPE, 2, encoder="patches", units=40), images(0, 20)
    model.partial_fit(x, y)
    crwn.save(model, tmp_path)
    new, answers = images(3, 5)
    scores = crwn.load(tmp_path)(new)
    assert torch.equal(scores, model(new)) and torch.equal(scores.argmax(1), answers)
    crwn.export_onnx(model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(str(tmp_path / "model.onnx"))
    logits, probabilities = session.run(None, {session.get_inputs()[0].name: new.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), scores, atol=1e-3, rtol=0)
    expected = model.catalog.probabilities(scores)
    torch.testing.assert_close(torch.from_numpy(probabilities), expected, atol=1e-3, rtol=0)
