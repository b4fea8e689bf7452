"""Examples held in arrays, tensors and torch datasets."""

import bisect
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import derive_seed, seeded
from crwn_avalanche.data.images import pixels_of, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import conform
from crwn_avalanche.data.sources import (
    Source,
    SplitsByTask,
    Subset,
    chunks,
    keys_of,
    reads,
    select_tasks,
    typical_shape,
)

_SLACK = 1e-3  # rounding in a blur or a resize takes pixels slightly out of [0, 1]


def _channels_first(batch: np.ndarray, last: bool | None, where: str) -> np.ndarray:
    if batch.dtype.kind not in "buif":
        raise CRWNError(f"{where} must hold numbers, not values of type {batch.dtype}")
    if not 2 <= batch.ndim <= 4 or 0 in batch.shape[1:]:
        raise CRWNError(f"{where} has examples of shape {batch.shape[1:]}; they must be vectors or images")
    if batch.ndim < 4:
        return batch if batch.ndim == 2 else batch[:, None]
    if last is None:
        first, last = batch.shape[1] <= 4, batch.shape[3] <= 4
        if first == last:
            raise CRWNError(
                f"{where} has images of shape {batch.shape[1:]}, and either end could be the channels. "
                "Set channels_last to true or false."
            )
    return batch.transpose(0, 3, 1, 2) if last else batch


class _Numbers(Source):
    """A source of raw numbers, whose type and range must show which value is white."""

    options: Options

    def _survey(self, batches: Iterable[np.ndarray]) -> None:
        """Go over all values once, for ``shape``, ``white``, ``pixels``, ``keys`` and ``digest``."""
        digest, types, shapes, keys = hashlib.sha256(), set(), [], []
        low, high, whole, seen = math.inf, -math.inf, True, 0
        for batch in batches:
            shapes.append(batch.shape[1:])
            if len(shapes[-1]) != len(shapes[0]):
                raise CRWNError(
                    f"example {seen} of {self.where} has shape {shapes[-1]}, but the first {shapes[0]}"
                )
            digest.update(np.ascontiguousarray(batch).tobytes())
            types.add(batch.dtype.name)
            if batch.dtype != np.uint8:
                values = _floats(batch).numpy()
                finite = np.isfinite(values).reshape(len(values), -1).all(1)
                if not finite.all():
                    raise CRWNError(f"example {seen + finite.argmin()} of {self.where} holds NaN or infinity")
                low, high = min(low, values.min()), max(high, values.max())
                whole = whole and bool((values == values.round()).all())
            keys += keys_of(batch)
            seen += len(batch)
        self.keys = np.array(keys, np.int64)
        self.shape = typical_shape(shapes)
        self.white = self._white(types, low, high, whole)
        self.pixels = self.white is not None and len(self.shape) == 3
        self.digest = f"{digest.hexdigest()} {self.shape} {self.white}"

    def _white(self, types: set[str], low: float, high: float, whole: bool) -> float | None:
        """Return the value of white, or None for features and for images that are already normalised."""
        if len(types) > 1 and types & {"uint8", "uint16"}:
            raise CRWNError(f"{self.where} mixes examples of the types {sorted(types)}. Use one type.")
        if self.options.max_value is not None:
            return self.options.max_value
        if types == {"uint8"}:
            return 255
        if len(self.shape) != 3 or low < -_SLACK:
            return None
        if types == {"uint16"}:
            return 65535
        if high <= 1 + _SLACK:
            return 1
        if whole and 128 <= high <= 255:
            return 255
        raise CRWNError(
            f"{self.where} has values from {low:g} to {high:g}, which do not say what white is. "
            "Set max_value, for example to 255."
        )


class ArraySource(_Numbers):
    """Examples along the first axis of an array, or of anything with ``shape`` that is indexed like one."""

    def __init__(self, values: Any, labels: Any, options: Options, where: str) -> None:
        self.values, self.options, self.where = values, options, where
        self.labels = as_labels(labels, where)
        if values.shape[:1] != self.labels.shape:
            raise CRWNError(f"{where} has {len(self.labels)} labels for inputs of shape {values.shape}")
        runs = chunks(len(self.labels), self._raw(np.arange(1)).shape[1:])
        self._survey(self._raw(np.arange(run.start, run.stop)) for run in runs)
        if self.white == 255 and self._raw(np.arange(1)).dtype == np.uint8:
            self.byte_shape = self.shape

    def _raw(self, rows: np.ndarray) -> np.ndarray:
        return _channels_first(as_array(self.values[rows]), self.options.channels_last, self.where)

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        if shape == self.byte_shape:
            return torch.from_numpy(np.ascontiguousarray(self._raw(rows)))
        batch = torch.empty(len(rows), *shape)
        for run in chunks(len(rows), self.shape):
            batch[run] = conform(_floats(self._raw(rows[run])) / (self.white or 1), shape, self.where)
        return batch


class DatasetSource(_Numbers):
    """A dataset of ``(input, label, ...)``. If it draws random numbers, each example keeps one draw."""

    def __init__(self, dataset: Any, options: Options, seed: int, where: str) -> None:
        self.dataset, self.options, self.seed, self.where = dataset, options, seed, where
        labels: list = []
        self._survey(self._inputs(labels))
        self.labels = as_labels(labels, where)
        self._find_names()

    def _find_names(self) -> None:
        """Find the names of the classes, which each dataset of a concatenation may number in its own way."""
        owners = [_owner(self.dataset, row) for row in range(len(self.labels))]
        known = {key: vocabulary_of(owner) for key, owner in {id(each): each for each in owners}.items()}
        spelled = [known[id(owner)].get(n) for owner, n in zip(owners, self.labels.tolist(), strict=True)]
        first, *others = known.values()
        if None in spelled:
            return
        if all(names == first for names in others):
            self.names = first
        else:
            self.labels = np.array(spelled)

    def _inputs(self, labels: list) -> Iterator[np.ndarray]:
        if not len(self.dataset):
            raise CRWNError(f"{self.where} has no examples")
        for batch, label in map(self._item, range(len(self.dataset))):
            labels.append(as_array(label).tolist())
            yield batch

    def _item(self, row: int) -> tuple[np.ndarray, Any]:
        with seeded(derive_seed(self.seed, "example", row)):
            item = self.dataset[row]
        where = f"example {row} of {self.where}"
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise CRWNError(f"{where} must be a pair (input, label), not a {type(item).__name__}")
        if isinstance(item[0], Image.Image):
            return pixels_of(item[0], where).numpy()[None] * (self.options.max_value or 1), item[1]
        return _channels_first(as_array(item[0])[None], self.options.channels_last, where), item[1]

    def example(self, row: int) -> Tensor:
        return _floats(self._item(row)[0][0]) / (self.white or 1)


def _owner(dataset: Any, row: int) -> Any:
    """Return the dataset that an example comes from, through subsets and concatenations."""
    if type(dataset) is torch.utils.data.Subset:
        return _owner(dataset.dataset, int(dataset.indices[row]) % len(dataset.dataset))  # type: ignore[arg-type]
    if type(dataset) is ConcatDataset:
        position = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _owner(dataset.datasets[position], row - [0, *dataset.cumulative_sizes][position])
    return dataset


def vocabulary_of(dataset: Any) -> dict[int, str]:
    """Return the name of each class number, unless the dataset has none or transforms its labels."""
    numbers, classes = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    if isinstance(numbers, Mapping):
        names = {number: name for name, number in numbers.items()}
    else:
        names = dict(enumerate(classes)) if isinstance(classes, list | tuple | np.ndarray) else {}
    usable = all(isinstance(name, str) for name in names.values()) and len(set(names.values())) == len(names)
    if not usable or getattr(dataset, "target_transform", None) is not None:
        return {}
    return {number: plain_name(name) for number, name in names.items()}


@reads("dataset", lambda given: not isinstance(given, Path | str), last=True)
def read_dataset(data: Any, options: Options) -> SplitsByTask:
    return read_datasets({"base": data}, None if options.test is None else {"base": options.test}, options)


def read_datasets(train: Any, test: Any, options: Options) -> SplitsByTask:
    """Read one task, a list of them or a dict by name. ``test`` is None, or has the same tasks."""
    given = {split: _by_name(data) for split, data in (("train", train), ("test", test)) if data is not None}
    names = list(given.get("train", ()))
    if set(given.get("test", names)) != set(names):
        raise CRWNError(f"train has the tasks {names}, but test has {list(given['test'])}")
    tasks: SplitsByTask = {name: {} for name in select_tasks(names, options.task_order)}
    for name, splits in tasks.items():
        for split, named in given.items():
            seed, where = derive_seed(options.seed, name, split), f"the {split} data of task {name!r}"
            splits[split] = Subset.whole(_source_of(named[name], options, seed, where))
    return tasks


def _by_name(tasks: Any) -> dict[str, Any]:
    if isinstance(tasks, Mapping):
        return {str(name): data for name, data in tasks.items()}
    several = isinstance(tasks, list | tuple) and not _is_pair(tasks) and not any(map(_is_example, tasks[:1]))
    return {str(position): data for position, data in enumerate(tasks if several else [tasks])}


def _source_of(data: Any, options: Options, seed: int, where: str) -> Source:
    """Make a source from a pair ``(inputs, labels)`` or from a dataset."""
    if type(data) is TensorDataset and len(data.tensors) > 1:
        data = data.tensors[:2]
    if _is_pair(data):
        inputs, labels = data
        if hasattr(inputs, "shape"):
            return ArraySource(inputs, labels, options, where)
        if len(inputs) != len(labels):
            raise CRWNError(f"{where} has {len(labels)} labels for {len(inputs)} inputs")
        data = list(zip(inputs, labels, strict=True))
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not indexed or isinstance(data, IterableDataset | str | dict | Tensor | np.ndarray):
        raise CRWNError(
            f"{where} must be a tuple (inputs, labels) or a dataset with a length and indices, "
            f"not a {type(data).__name__}"
        )
    return DatasetSource(data, options, seed, where)


def _is_pair(data: Any) -> bool:
    """Return whether this is ``(inputs, labels)``, and not two tasks."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return hasattr(data[0], "shape") or (isinstance(data, tuple) and isinstance(data[0], list))


def _is_example(data: Any) -> bool:
    """Return whether this is ``(input, label, ...)`` with a single label, and not a task."""
    if not isinstance(data, tuple | list) or len(data) < 2:
        return False
    return np.isscalar(data[1]) or getattr(data[1], "ndim", None) == 0


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def as_labels(values: Any, where: str) -> np.ndarray:
    """Return one label for each example, as int64 or as text."""
    try:
        labels = as_array(values)
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        labels = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    except ValueError as error:
        raise CRWNError(f"cannot read the labels of {where}: {error}") from None
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.size == 0:
        raise CRWNError(f"{where} has no examples")
    if labels.ndim != 1:
        raise CRWNError(
            f"{where} has labels of shape {labels.shape}, but needs one for each example. "
            "For one-hot labels, take argmax(1)."
        )
    if labels.dtype.kind == "U":
        return np.array([plain_name(label) for label in labels.tolist()])
    if labels.dtype.kind not in "buif":
        raise CRWNError(f"the labels of {where} must all be whole numbers or all be text")
    if labels.dtype.kind == "f" and (bad := ~np.isfinite(labels) | (labels != labels.round())).any():
        raise CRWNError(f"label {bad.argmax()} of {where} is {labels[bad][0]}, not a whole number or text")
    return labels.astype(np.int64)


def _floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32, order="C"))
