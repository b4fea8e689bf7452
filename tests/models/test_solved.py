"""The closed-form learners against their definitions, written out plainly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import evaluator, learn, same_state

import crwn_avalanche as crwn
from crwn_avalanche import NCM, SLDA, ClosedForm, ClosedFormNet, FeCAM, RanPAC
from crwn_avalanche.models.calibration import calibrate
from crwn_avalanche.models.closed_form import ridge
from crwn_avalanche.models.closed_form.sums import Sums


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


def best_on_held_out(hidden, penalties):
    held = torch.arange(300) // 6 % 5 == 1
    errors = [
        hidden[held].double() @ regression(hidden[~held], Y[~held], p) - F.one_hot(Y[held]) for p in penalties
    ]
    return penalties[int(np.argmin([float(error.square().sum()) for error in errors]))]


def test_ranpac_chooses_its_ridge_as_17_solves_would():
    model = fitted(RanPAC(12, 6, units=400))
    hidden = (X @ model.weight).relu()
    assert model.catalog.ridge == pytest.approx(best_on_held_out(hidden, [10.0**k for k in range(-8, 9)]))
    expected = (NEW @ model.weight).relu().double() @ regression(hidden, Y, model.catalog.ridge)
    torch.testing.assert_close(model(NEW), expected.float(), atol=2e-3, rtol=0)


def test_held_out_sums_choose_the_ridge_that_the_examples_of_all_tasks_would():
    model = ClosedFormNet(12, 2, encoder="blocks", units=400, balance=0.0)
    for task in (2, 0, 1):
        fitted(model, X[task == Y // 2], Y[task == Y // 2])
    best = best_on_held_out(model.hidden(X), [10 ** (k / 2) for k in range(-6, 6)])
    assert model.catalog.ridge == pytest.approx(best)
    expected = model.hidden(NEW).double() @ regression(model.hidden(X), Y, best)
    torch.testing.assert_close(model(NEW), expected.float(), atol=1e-3, rtol=0)


def test_the_scores_for_calibration_are_those_of_a_read_out_without_the_example():
    sums = Sums(12, 6, torch.device("cpu"))
    sums.add(X, Y)
    expected = X[0].double() @ regression(X[1:], Y[1:], 3.0)
    torch.testing.assert_close(ridge.solve(sums, 3.0, X[:1], Y[:1])[1][0], expected)


@pytest.mark.parametrize("penalty", [30.0, 1e-3])
def test_the_solve_in_float32_equals_the_one_in_float64(penalty):
    wide = (X @ torch.randn(12, 600, generator=torch.Generator().manual_seed(0))).relu()
    sums = Sums(600, 6, torch.device("cpu"))
    sums.add(wide, Y)
    readout, scores = ridge.solve(sums, 100 * penalty, wide[:5], Y[:5], rough=True)
    torch.testing.assert_close(readout.T, regression(wide, Y, 100 * penalty), atol=1e-7, rtol=1e-4)
    torch.testing.assert_close(
        scores, ridge.solve(sums, 100 * penalty, wide[:5], Y[:5])[1], atol=1e-3, rtol=0
    )


def test_calibration_finds_the_scale_of_bent_scores():
    draws = torch.Generator().manual_seed(0)
    truth = (3 * torch.randn(2000, 20, generator=draws)).softmax(1)
    expected = (3 * (truth / 0.1).asinh()).softmax(1)
    labels = expected.multinomial(1, generator=draws)[:, 0]
    bent, straight = (calibrate(truth, labels, None, knee) for knee in (0.1, None))
    torch.testing.assert_close(bent.logits(truth).softmax(1), expected, atol=0.05, rtol=0)
    assert bent.logits(torch.tensor([-1e4]))[0] < -9e3 * bent.scale
    assert calibrate(truth, labels, straight, 0.1).scale == bent.scale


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
        torch.equal(second.model.image_digests, whole.model.image_digests)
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
def test_an_export_has_the_calibrated_read_out_and_no_sums(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    if torch.__version__ < "2.7":
        pytest.skip("export needs torch 2.7")
    model = fitted(MODELS[name]())
    crwn.export_onnx(model, tmp_path / "model.onnx")
    _, probabilities = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"inputs": NEW.numpy()}
    )
    np.testing.assert_allclose(probabilities, model.catalog.probabilities(model(NEW)), atol=1e-3)
    assert model.sums.gram.any() and b"sums.gram" not in (tmp_path / "model.onnx").read_bytes()
