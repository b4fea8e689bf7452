"""A ``CentroidNet`` as a scikit-learn estimator."""

import contextlib
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.images import in_threads
from crwn_avalanche.data.preprocessing import DEVIATION, MEAN, Preprocessing
from crwn_avalanche.models.closed_form.centroid_net import CENTROIDS, CentroidNet
from crwn_avalanche.serving.answers import BATCH
from crwn_avalanche.serving.classes import forget_outputs
from crwn_avalanche.serving.folder import opened
from crwn_avalanche.serving.inputs import inputs_in
from crwn_avalanche.serving.new_model import new_model
from crwn_avalanche.training.snapshot import Snapshot


class CRWNClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns new classes at any time, and can forget them and merge with another.

    Each class is kept as a few centroids. Features should have comparable scales, as for any kernel method.

    Args:
        centroids: How many a class keeps at most.
        backbone: The name or folder of a pretrained network. ``X`` is then images, as ``predict`` takes them.
        backbone_size: The side of the images that it gets, in place of its own.
        accelerator: Where it runs, as for ``learn``.

    Attributes:
        classes_: The labels, sorted, in the order of ``predict_proba``'s columns.
        model_: The ``CentroidNet``.

    Examples:
        >>> classifier = crwn.CRWNClassifier().fit([[0, 1], [1, 0]], ["fig", "kiwi"])
        >>> classifier.partial_fit([[5, 5]], ["plum"]).predict([[4, 6]]).tolist()
        ['plum']
        >>> classifier.forget("kiwi").classes_.tolist()
        ['fig', 'plum']
    """

    model_: CentroidNet
    classes_: np.ndarray
    _labels: list[Any]  # of the model's outputs

    def __init__(
        self,
        *,
        centroids: int = CENTROIDS,
        backbone: str | Path | None = None,
        backbone_size: int | None = None,
        accelerator: str = "cpu",
    ) -> None:
        self.centroids = centroids
        self.backbone = backbone
        self.backbone_size = backbone_size
        self.accelerator = accelerator

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn these examples in place of all earlier ones."""
        before = dict(vars(self))  # validate_data notes the new features at once
        try:
            return self._learn(X, y, sample_weight, None, reset=True)
        except BaseException:
            self.__dict__ = before
            raise

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn more examples, of old or new classes. ``classes`` is never needed, but gives each a column."""
        return self._learn(X, y, sample_weight, classes, reset=not hasattr(self, "model_"))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the calibrated probabilities ``(n_samples, n_classes)``."""
        check_is_fitted(self)
        model, outputs = self.model_, {label: output for output, label in enumerate(self._labels)}
        with torch.no_grad():
            scores = model.classify(self._encoded(model, self._checked(X, reset=False))[0], None).cpu()
        probabilities = model.catalog.probabilities(scores.double()).numpy()
        columns = [outputs.get(label, len(outputs)) for label in self.classes_.tolist()]
        return np.pad(probabilities, ((0, 0), (0, 1)))[:, columns]

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest label of each example."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. scikit-learn's own takes only numbers and text as labels."""
        predicted, y = _labels_of(self.predict(X)), _labels_of(y)
        check_consistent_length(predicted, y)
        return float(np.average(list(map(operator.eq, predicted, y)), weights=sample_weight))

    def forget(self, *labels: Any) -> Self:
        """Remove these classes, as if they had never been learned."""
        check_is_fitted(self)
        known = self.classes_.tolist()
        gone = [
            each
            for label in labels
            for each in (label if isinstance(label, list | set | np.ndarray) else [label])
        ]
        for label in gone:
            if label not in known:
                raise CRWNError(f"there is no class {label!r}. {suggest(label, list(map(str, known)))}")
        if not (left := [label for label in self._labels if label not in gone]):
            raise CRWNError("the classifier would have no class left")
        with _atomic(self.model_):
            forget_outputs(
                self.model_, [output for output, label in enumerate(self._labels) if label in gone]
            )
        self._labels, self.classes_ = left, _sorted([label for label in known if label not in gone])
        return self

    def merge(self, other: "CRWNClassifier") -> Self:
        """Add all that ``other`` has learned, and leave it as it is. An example that both have counts once."""
        check_is_fitted(self)
        if not isinstance(other, CRWNClassifier):
            raise CRWNError(f"merge needs another CRWNClassifier, not a {type(other).__name__}")
        check_is_fitted(other)
        ours, theirs = (list(getattr(each, "feature_names_in_", ())) for each in (self, other))
        if ours and theirs and ours != theirs:
            raise CRWNError("the two classifiers have different features: their columns have other names")
        labels = list(dict.fromkeys([*self._labels, *other._labels]))
        with _atomic(self.model_):
            self.model_.merge(other.model_, dict(enumerate(map(labels.index, other._labels))), strict=False)
        self._labels, self.classes_ = labels, _sorted([*self.classes_.tolist(), *other.classes_.tolist()])
        return self

    def _learn(self, X: Any, y: Any, sample_weight: Any, classes: Any, reset: bool) -> Self:
        if y is None:
            raise CRWNError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X, y = self._checked(X, reset), _labels_of(y)
        weights = _weights_of(sample_weight, len(y))
        model = self._new_model(X) if reset else self.model_
        if model.centroids != self.centroids:
            raise CRWNError(
                f"centroids was {model.centroids} when the classifier was fitted: call fit to change it"
            )
        with _atomic(model):
            features, digests = self._encoded(model, X, remember=True)
            check_consistent_length(features, y)
            given = [label for label, weight in zip(y, weights, strict=True) if weight]
            labels = list(dict.fromkeys([*([] if reset else self._labels), *_sorted(given).tolist()]))
            outputs, used = {label: output for output, label in enumerate(labels)}, weights > 0
            targets = torch.tensor([outputs[label] for label in given])
            model.learn_weighted(features[used.to(features.device)], targets, digests[used], weights[used])
        announced = [
            *([] if reset else self.classes_.tolist()),
            *(() if classes is None else _labels_of(classes)),
        ]
        self.model_, self._labels, self.classes_ = model, labels, _sorted([*announced, *y])
        return self

    def _checked(self, X: Any, reset: bool) -> Any:
        if self.backbone is not None:
            return X
        return torch.tensor(validate_data(self, X, reset=reset, dtype=np.float32, order="C").copy())

    def _new_model(self, X: Any) -> CentroidNet:
        if self.backbone is None:
            inputs = Preprocessing((X.shape[1],), pixels=False)
        elif isinstance(self.backbone, str | Path):
            inputs = Preprocessing((3, 1, 1), (MEAN,), (DEVIATION,))  # the network decides the size
        else:
            raise CRWNError("backbone must be a name or a folder. Give a module's features as X instead.")
        model = new_model(inputs, self.backbone, self.backbone_size, self.centroids)
        opened(model, self.accelerator)
        # In float32, an example's probabilities would depend a little on the rest of its batch.
        return model.double() if self.backbone is None and model.device.type == "cpu" else model

    def _encoded(self, model: CentroidNet, X: Any, remember: bool = False) -> tuple[Tensor, Any]:
        """Return the features of the examples, and with ``remember`` their digests."""
        preprocessing = model.catalog.inputs
        if self.backbone is None:
            batches: Any = X.split(4096)
        else:
            inputs = inputs_in(X, preprocessing)
            runs = (inputs[start : start + BATCH] for start in range(0, len(inputs), BATCH))
            batches = (
                preprocessing.normalise(torch.stack([*in_threads(lambda each: each.read(), run)]))
                for run in runs
            )
        features, digests = [], []
        for x in batches:
            features.append(model.encode(x.to(model.device)))
            digests += [image_digests(x, preprocessing)] if remember else []
        if not features:
            raise CRWNError("X has no images")
        return torch.cat(features), torch.cat(digests) if remember else None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")


@contextlib.contextmanager
def _atomic(model: CentroidNet) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        with torch.no_grad():
            yield
    except BaseException:
        snapshot.restore()
        raise


def _labels_of(y: Any) -> list[Any]:
    """Return the labels as Python values. NumPy would make text of mixed ones, and a matrix of tuples."""
    if isinstance(y, list | tuple) and not any(isinstance(each, list | np.ndarray | Tensor) for each in y):
        labels = [*y]
    else:
        labels = [*column_or_1d(y, warn=True)]
    # As a Python value, a date in nanoseconds would be a number.
    labels = [
        each.item() if isinstance(each, np.generic) and each.dtype.kind not in "mM" else each
        for each in labels
    ]
    if numbers := [label for label in labels if isinstance(label, float)]:
        check_classification_targets(check_array(numbers, ensure_2d=False, input_name="y"))
    return labels


def _weights_of(sample_weight: Any, count: int) -> Tensor:
    if sample_weight is None:
        return torch.ones(count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float32, input_name="sample_weight")
    if weights.shape != (count,):
        raise CRWNError(f"sample_weight has the shape {weights.shape}, but there are {count} labels")
    if weights.min() < 0 or not weights.any():
        raise CRWNError("sample_weight must have no negative weight, and at least one that is not zero")
    return torch.tensor(weights.copy())


def _sorted(labels: list[Any]) -> np.ndarray:
    """Return the distinct labels in order: as numbers or as text if they all are, and otherwise as objects."""
    distinct = list(dict.fromkeys(labels))
    try:
        distinct = sorted(distinct)
    except TypeError:
        distinct.sort(key=lambda label: (type(label).__name__, str(label)))
    is_plain = len(kinds := set(map(type, distinct))) == 1 and kinds <= {bool, int, float, str}
    if is_plain and (plain := np.array(distinct)).tolist() == distinct:
        return plain
    return np.fromiter(distinct, object, len(distinct))
