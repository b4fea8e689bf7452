"""``CRWNClassifier`` among scikit-learn's tools."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from networks import transformers_folder
from PIL import Image
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from crwn_avalanche import CRWNClassifier, CRWNError

X, Y = (values[:600] for values in load_digits(return_X_y=True))


def fitted(rows, **options):
    return CRWNClassifier(**options).fit(X[rows], Y[rows])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_the_checks_of_scikit_learn():
    results = check_estimator(CRWNClassifier(), on_fail=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in results) > 50


def test_it_works_in_a_pipeline_and_a_search_and_survives_pickling():
    pipeline = make_pipeline(StandardScaler(), CRWNClassifier())
    search = GridSearchCV(pipeline, {"crwnclassifier__centroids": [1, 32]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"crwnclassifier__centroids": 32} and search.best_score_ > 0.85
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict_proba(X), search.predict_proba(X))


def test_it_follows_a_curved_boundary_in_two_dimensions():
    assert cross_val_score(CRWNClassifier(), *make_moons(300, noise=0.1, random_state=0), cv=2).mean() > 0.95


def test_classes_come_without_notice_and_in_any_order():
    classifier = CRWNClassifier()
    for digits in ([7], [9, 2], [0, 1, 3, 4, 5, 6, 8]):
        classifier.partial_fit(X[np.isin(Y, digits)], Y[np.isin(Y, digits)])
    assert classifier.classes_.tolist() == list(range(10))
    np.testing.assert_allclose(classifier.predict_proba(X), fitted(slice(None)).predict_proba(X), atol=1e-9)


def test_an_announced_class_has_a_column_of_zeros():
    probabilities = CRWNClassifier().partial_fit(X[Y > 7], Y[Y > 7], classes=[3, 8, 9]).predict_proba(X)
    assert probabilities.shape == (600, 3) and not probabilities[:, 0].any()


@pytest.mark.parametrize(
    "names",
    [
        ["b", "a"],
        [10**12, -3],
        [True, False],
        [("x", 1), ("x", 2)],
        [1, "1"],
        [None, "a"],
        [2**63 + 1, -1],
        [np.datetime64(1, "ns"), np.datetime64(2, "ns")],
    ],
)
def test_labels_of_any_type_come_back_as_they_were_given(names):
    labels = [names[digit] for digit in Y[Y < 2]]
    classifier = CRWNClassifier().fit(X[Y < 2], labels)
    assert list(map(repr, classifier.predict(X[Y < 2]).tolist())) == list(map(repr, labels))
    assert classifier.score(X[Y < 2], labels) == 1
    assert classifier.forget(names[0]).classes_.tolist() == [names[1]]


def test_a_weight_decides_between_two_labels_of_one_example():
    x, y = np.concatenate([X[Y < 2], X[Y == 5][:1], X[Y == 5][:1]]), [*Y[Y < 2], 0, 1]
    for weights, expected in (([20, 0.05], 0), ([0.05, 20], 1)):
        classifier = CRWNClassifier().fit(x, y, sample_weight=[1] * (len(y) - 2) + weights)
        assert classifier.predict(x[-1:]) == expected


def test_after_forgetting_it_equals_one_that_never_saw_the_class():
    classifier, never = fitted(slice(None), centroids=16).forget(3), fitted(Y != 3, centroids=16)
    assert np.array_equal(classifier.predict_proba(X), never.predict_proba(X))
    with pytest.raises(CRWNError, match="no class 3"):
        classifier.forget(3)
    with pytest.raises(CRWNError, match="no class left"):
        classifier.forget(classifier.classes_)


@pytest.mark.parametrize("centroids", [8, 128])
def test_merging_counts_an_example_once_and_leaves_the_other_alone(centroids):
    one, other = fitted(slice(0, 400), centroids=centroids), fitted(slice(200, 600), centroids=centroids)
    before = other.predict_proba(X)
    merged = one.merge(other).model_
    assert merged.counts.tolist() == np.bincount(Y).tolist() and len(merged.image_digests) == 600
    assert float(merged.memory.weights.sum()) == pytest.approx(600) and one.score(X, Y) > 0.97
    assert np.array_equal(other.predict_proba(X), before)
    assert np.array_equal(other.merge(pickle.loads(pickle.dumps(other))).predict_proba(X), before)


def test_rows_that_repeat_with_noisy_labels_get_their_frequencies_and_can_be_merged():
    draws = np.random.default_rng(0)
    x = draws.integers(2, size=(2000, 4))
    y = x[:, 0] ^ x[:, 1] ^ (draws.random(2000) < 0.1)
    classifier = CRWNClassifier().fit(x[:1000], y[:1000])
    assert classifier.predict_proba(x).max(1).mean() == pytest.approx(0.9, abs=0.04)
    assert classifier.merge(CRWNClassifier().fit(x[1000:], y[1000:])).score(x, y) > 0.88


def test_a_refused_call_changes_nothing():
    classifier = fitted(Y < 3)
    before = classifier.predict_proba(X)
    for call, message in [
        (lambda: classifier.merge(CRWNClassifier().fit(X[:, :9], Y)), "different features"),
        (lambda: classifier.fit(X[:, :9], Y[1:]), "inconsistent numbers"),
        (lambda: classifier.partial_fit(X * 1e20, Y), "huge inputs"),
        (lambda: classifier.partial_fit(X, Y, sample_weight=-np.ones(600)), "negative"),
        (lambda: classifier.partial_fit(X, Y[1:]), "inconsistent numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert np.array_equal(classifier.predict_proba(X), before)


def test_with_a_backbone_it_takes_images_of_any_kind(tmp_path):
    transformers_folder(tmp_path / "network", "resnet")
    colours = np.eye(3)[np.arange(12) % 3, None, None] * 200
    pixels = (colours + np.random.default_rng(0).integers(50, size=(12, 20, 24, 3))).astype(np.uint8)
    classifier = CRWNClassifier(backbone=tmp_path / "network").fit(pixels[:9], list("rgb") * 3)
    Image.fromarray(pixels[9]).save(tmp_path / "red.png")
    Image.fromarray(pixels[10]).save(content := io.BytesIO(), "png")
    images = [tmp_path / "red.png", content.getvalue(), Image.fromarray(pixels[11])]
    again = pickle.loads(pickle.dumps(classifier))
    assert again.predict(images).tolist() == list("rgb")
    np.testing.assert_allclose(again.predict_proba(images), classifier.predict_proba(pixels[9:]), atol=1e-5)


@pytest.mark.slow
def test_it_imports_neither_framework():
    code = (
        "import sys, crwn_avalanche as crwn; crwn.CRWNClassifier().fit([[0], [1]], [0, 1]).predict([[1]]); "
        "crwn.learn, crwn.evaluate, crwn.info; print({'avalanche', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
