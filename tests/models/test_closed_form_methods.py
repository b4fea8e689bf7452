"""The closed-form learners against their definitions, written out plainly."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import evaluator, learn, same_state

import crwn_avalanche as crwn
from crwn_avalanche import NCM, SLDA, ClosedForm, ClosedFormNet, FeCAM, RanPAC
from crwn_avalanche.models.calibration import calibrate
from crwn_avalanche.models.closed_form.algebra import ridge
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples


def clouds(count, classes=6, noise=1.0, seed=0):
    centres = torch.randn(20, 12, generator=torch.Generator().manual_seed(99))
    y = torch.arange(count) % classes
    return centres[y] + noise * torch.randn(count, 12, generator=torch.Generator().manual_seed(seed)), y


(X, Y), (NEW, NEW_Y) = clouds(300), clouds(120, seed=1)
MODELS = {
    "ncm": lambda: NCM(12, 2),
    "slda": lambda: SLDA(12, 2),
    "slda on an encoder": lambda: SLDA(12, 2, encoder="gaussian"),
    "fecam": lambda: FeCAM(12, 2),
    "ranpac": lambda: RanPAC(12, 2, units=80, ridge=100.0),
    "ours": lambda: ClosedFormNet(12, 2, encoder="blocks", units=80),
    "ours on squares": lambda: ClosedFormNet(12, 2, encoder="squares", units=80),
}


def fitted(model, x=X, y=Y):
    model.partial_fit(x, y)
    return model


def means(x):
    return torch.stack([x[c == Y].mean(0) for c in range(6)])


def distances(x, centre, covariance):
    return ((x - centre) @ covariance.inverse() * (x - centre)).sum(1)


def test_nearest_class_mean():
    expected = F.cosine_similarity(NEW[:, None], means(X), dim=2)
    torch.testing.assert_close(fitted(NCM(12, 6))(NEW), expected)


def test_streaming_lda():
    within = torch.cov((X - means(X)[Y]).T, correction=0)
    shrunk = 0.7 * within + 0.3 * within.diagonal().mean() * torch.eye(12)
    expected = torch.stack([-distances(NEW, centre, shrunk) / 2 for centre in means(X)], 1)
    torch.testing.assert_close(fitted(SLDA(12, 6, shrinkage=0.3))(NEW), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "tolerance"), [("slda", 0.02), ("ncm", 1e-6), ("fecam", 1e-5)])
def test_held_out_scores_are_those_of_a_model_without_the_example(name, tolerance):
    """With five examples a class, a fold has one of each. LDA's formula neglects terms of 1 / examples."""
    count = 300 if name == "slda" else 30
    model = fitted(MODELS[name](), X[:count], Y[:count])
    examples = model._examples()
    firsts = [0] if name == "slda" else [0, 5, 10, 15, 20, 25]
    others = (model.sample.features[firsts, None] != X[:count]).any(2).all(0)
    expected = fitted(MODELS[name](), X[:count][others], Y[:count][others])(model.sample.features[firsts])
    torch.testing.assert_close(model.solve(examples)[1][firsts].float(), expected, atol=1e-5, rtol=tolerance)


def test_fecam():
    unit, expected = F.normalize(X), []
    for c in range(6):
        covariance = torch.cov(unit[c == Y].T)
        covariance += 2 * covariance.diagonal().mean() * torch.eye(12)
        correlation = covariance / covariance.diagonal().outer(covariance.diagonal()).sqrt()
        expected.append(-distances(F.normalize(NEW), means(unit)[c], correlation))
    torch.testing.assert_close(fitted(FeCAM(12, 6, shrinkage=2.0))(NEW), torch.stack(expected, 1))


def regression(hidden, y, penalty):
    hidden = hidden.double()
    system = hidden.T @ hidden + penalty * torch.eye(hidden.shape[1])
    return torch.linalg.solve(system, hidden.T @ F.one_hot(y, 6).double())


def best_by_leaving_one_out(hidden):
    """The power of √10 with the least loss, by the textbook formula of the hat matrix."""
    hidden, targets = hidden.double(), F.one_hot(Y).double()

    def loss(penalty):
        kernel = hidden @ hidden.T
        hat = kernel @ (kernel + penalty * torch.eye(len(kernel))).inverse()
        return float(((targets - hat @ targets) / (1 - hat.diagonal())[:, None]).square().sum())

    return min((10 ** (k / 2) for k in range(-6, 12)), key=loss)


@pytest.mark.parametrize("order", [(2, 0, 1), (0, 1, 2)])
@pytest.mark.parametrize("name", ["RanPAC", "ClosedFormNet"])
def test_the_ridge_is_the_best_for_the_examples_of_all_tasks(name, order):
    options = {} if name == "RanPAC" else {"encoder": "blocks", "balance": 0.0}
    model = getattr(crwn, name)(12, 2, units=400, **options)
    for task in order:
        fitted(model, X[task == Y // 2], Y[task == Y // 2])
    best = best_by_leaving_one_out(model.vectors(X))
    best = 10.0 ** math.floor(math.log10(best) + 1e-6) if name == "RanPAC" else best
    assert model.catalog.ridge == pytest.approx(best)
    expected = model.vectors(NEW).double() @ regression(model.vectors(X), Y, best)
    torch.testing.assert_close(model(NEW), expected.float(), atol=2e-3, rtol=0)


def summed(x, y):
    sums = ClassSums(x.shape[1], 6, torch.device("cpu"))
    sums.add(x, y)
    return sums


@pytest.mark.parametrize("copies", [1, 3])
def test_leave_one_out_scores_are_those_of_a_read_out_without_the_example_and_its_copies(copies):
    rows = [0] * copies + [*range(1, 300)]
    solution = ridge.solve(
        summed(X[rows], Y[rows]), 3.0, SummedExamples(X[:1], Y[:1], torch.tensor([copies]))
    )
    torch.testing.assert_close(solution.scores[0], X[0].double() @ regression(X[1:], Y[1:], 3.0))


def test_the_shift_of_the_ridge_is_the_gauss_newton_step_of_finite_differences():
    sums, examples = summed(X, Y), SummedExamples(X, Y, torch.ones_like(Y))
    here, there = (ridge.solve(sums, 300 * np.exp(step), examples, shift=True) for step in (0, 1e-5))
    slopes = (there.scores - here.scores) / 1e-5
    expected = ((F.one_hot(Y) - here.scores) * slopes).sum() / slopes.square().sum()
    assert here.shift == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("penalty", [3000.0, 0.1])
def test_the_solve_in_float32_equals_the_one_in_float64(penalty):
    wide = (X @ torch.randn(12, 600, generator=torch.Generator().manual_seed(0))).relu()
    sums, examples = summed(wide, Y), SummedExamples(wide[:5], Y[:5], torch.ones(5, dtype=torch.long))
    quick = ridge.solve(sums, penalty, examples, float32=True)
    torch.testing.assert_close(quick.readout.T, regression(wide, Y, penalty), atol=1e-7, rtol=1e-4)
    torch.testing.assert_close(quick.scores, ridge.solve(sums, penalty, examples).scores, atol=1e-3, rtol=0)


def test_calibration_finds_the_scale_of_bent_scores():
    draws = torch.Generator().manual_seed(0)
    truth = (3 * torch.randn(2000, 20, generator=draws)).softmax(1)
    expected = (3 * (truth / 0.1).asinh()).softmax(1)
    labels = expected.multinomial(1, generator=draws)[:, 0]
    bent = calibrate(truth, labels, 0.1)
    torch.testing.assert_close(bent.logits(truth).softmax(1), expected, atol=0.05, rtol=0)
    assert bent.logits(torch.tensor([-1e4]))[0] < -9e3 * bent.scale


@pytest.mark.parametrize("offset", [1e5, 1.2345e9])
def test_a_constant_feature_does_not_disturb_streaming_lda(offset):
    def scores(constant):
        model = fitted(SLDA(13, 6), F.pad(X, (0, 1), value=constant))
        return model(F.pad(NEW, (0, 1), value=constant))

    torch.testing.assert_close(scores(offset), scores(0.0), atol=0.05, rtol=0.01)


def test_the_defaults_follow_the_inputs():
    def encoder(*shape, **options):
        return ClosedFormNet(*shape, units=20, **options).arguments["encoder"]

    assert (encoder(12), encoder([12]), encoder((1, 8, 8))) == ("squares", "squares", "pooled")
    assert encoder((1, 8, 8), backbone=torch.nn.Flatten()) == "squares"
    assert ClosedFormNet(12).arguments["units"] == 78


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_defaults_learn_rare_classes_of_vectors_at_any_scale(scale):
    kept, (test, test_y) = (Y < 3) | (torch.arange(300) < 18), clouds(600, noise=0.5, seed=1)
    model = fitted(ClosedFormNet(12), scale * (clouds(300, noise=0.5)[0] + 2)[kept], Y[kept])
    assert (model(scale * (test + 2)).argmax(1) == test_y)[test_y >= 3].float().mean() > 0.9


def stream(order, test=(NEW, NEW_Y), train=(X, Y)):
    def tasks(x, y):
        return {str(t): (x[y // 2 == t], y[y // 2 == t]) for t in order}

    return crwn.DatasetTasks(tasks(*train), tasks(*test), scenario="class")


@pytest.mark.parametrize("name", MODELS)
def test_any_order_ends_the_same_and_resumes(name, tmp_path):
    whole, other, first, second = (ClosedForm(model=MODELS[name](), evaluator=evaluator()) for _ in range(4))
    expected = learn(whole, stream([0, 1, 2]))
    learn(other, stream([2, 0, 1]))
    assert expected["final_accuracy"] > 0.85
    torch.testing.assert_close(other.model(NEW), whole.model(NEW), atol=1e-3, rtol=1e-3)
    learn(first, stream([0, 1, 2]), stop=2)
    first.save(tmp_path)
    assert learn(second, stream([0, 1, 2]), second.resume(tmp_path)) == expected
    assert same_state(second.model, whole.model) and second.model.metadata == whole.model.metadata
    assert (
        torch.equal(second.model.image_digests.digests, whole.model.image_digests.digests)
        and len(whole.model.image_digests) == 300
    )


@pytest.mark.parametrize("name", ["ours", "ours on squares", "slda"])
def test_neither_a_later_task_nor_the_test_set_shapes_what_is_learned(name):
    later_changed = torch.where((Y < 2)[:, None], X, 5 * X.flip(0))
    strategies = [ClosedForm(model=MODELS[name](), evaluator=evaluator()) for _ in range(2)]
    learn(strategies[0], stream([0, 1, 2]), stop=1)
    learn(strategies[1], stream([0, 1, 2], (-NEW, NEW_Y), (later_changed, Y)), stop=1)
    one, other = (strategy.model for strategy in strategies)
    assert same_state(one, other) and one.metadata == other.metadata


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("each", [1, 2, 5])
def test_a_handful_of_examples_is_enough(name, each):
    x, y = clouds(6 * each, noise=0.3)
    test, test_y = clouds(120, noise=0.3, seed=1)
    assert (fitted(MODELS[name](), x, y)(test).argmax(1) == test_y).float().mean() > 0.9


@pytest.mark.parametrize("encoder", ["blocks", "squares"])
def test_a_rare_class_is_not_drowned(encoder):
    x, y = clouds(3000, noise=1.2)
    kept, (test, test_y) = (y > 0) | (torch.arange(3000) < 60), clouds(1200, noise=1.2, seed=1)
    recalls = []
    for balance in (0.0, None):
        model = fitted(ClosedFormNet(12, 6, encoder=encoder, units=200, balance=balance), x[kept], y[kept])
        recalls.append((model(test[test_y == 0]).argmax(1) == 0).float().mean())
    assert recalls[1] > recalls[0] + 0.1


def test_balance_divides_by_a_classs_own_score_and_by_how_few_examples_it_has():
    x, y = clouds(1200, noise=1.2)
    kept = (y > 0) | (torch.arange(1200) < 60)
    x, y = x[kept], y[kept]
    plain, balanced = (
        fitted(ClosedFormNet(12, 6, encoder="gaussian", units=50, balance=power), x, y) for power in (0, 0.5)
    )
    own = torch.stack([plain(x[y == label])[:, label].mean() for label in range(6)])
    support = y.bincount() / (y.bincount() + 100)
    assert torch.allclose(balanced(x), plain(x) / (own * support / support.max()).sqrt(), atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_confidence_matches_accuracy_and_strangers_are_flagged_more_often(name):
    model, (x, y) = fitted(MODELS[name](), *clouds(2400, noise=1.6)), clouds(3000, noise=1.6, seed=1)
    confidence, answers = model.catalog.probabilities(model(x)).max(1)
    accuracy = (answers == y).float().mean()
    assert accuracy < 0.93 and abs(confidence.mean() - accuracy) < 0.04

    model, (x, y) = fitted(MODELS[name](), *clouds(2400, noise=0.4)), clouds(4000, 20, noise=0.4, seed=1)
    flagged = model.catalog.calibration.is_unknown(model(x)).float()
    assert 0.01 < flagged[y < 6].mean() < 0.1 and flagged[y >= 6].mean() > 0.5


@pytest.mark.parametrize("name", ["ours", "slda", "fecam"])
def test_an_export_has_the_calibrated_read_out_and_neither_sums_nor_examples(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    if torch.__version__ < "2.7":
        pytest.skip("export needs torch 2.7")
    model = fitted(MODELS[name]())
    crwn.export_onnx(model, tmp_path / "model.onnx")
    _, probabilities = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"inputs": NEW.numpy()}
    )
    np.testing.assert_allclose(probabilities, model.catalog.probabilities(model(NEW)), atol=1e-3)
    assert model.sums.gram.any() and b"sums.gram" not in (stored := (tmp_path / "model.onnx").read_bytes())
    assert model.sample.features[0].numpy().tobytes() not in stored
