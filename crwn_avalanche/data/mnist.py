"""MNIST, and the streams of tasks made from it."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche.data.augment import AUGMENTATIONS, unchanged
from crwn_avalanche.data.download import cache_folder, download_mnist
from crwn_avalanche.data.idx import FILES, Digits, find_files, read_digits
from crwn_avalanche.data.preprocessing import DEVIATION, MEAN
from crwn_avalanche.data.rotation import rotate
from crwn_avalanche.data.tasks import OnDevices, TaskData, TaskStream, TaskSubset, stratified_split
from crwn_avalanche.errors import CRWNError, check_int, check_number
from crwn_avalanche.seeding import derive_seed, generator

SAMPLE = Path(__file__).parent / "sample"

Transform = Callable[[Tensor, Tensor], Tensor]


def read_mnist(
    root: str | Path | None, *, num_classes: int = 10, download: bool = False
) -> tuple[Digits, Digits]:
    """The training and test digits under ``root``; with None, in the cache folder, fetched if need be."""
    folder = cache_folder() if root is None else Path(root).expanduser()
    files, failure = find_files(folder), ""
    # A user's folder that has some of the files may hold other data, which MNIST's must not be mixed into.
    if (root is None and len(files) < len(FILES)) or (download and not files):
        try:
            download_mnist(folder / "MNIST" / "raw")
        except OSError as error:
            failure = f"The download failed ({error}). "
        files = find_files(folder)
    if missing := [name for name in FILES if name not in files]:
        place = next((path.parent for path in files.values()), folder / "MNIST" / "raw")
        raise CRWNError(
            f"MNIST is missing. {failure}Put {', '.join(missing)} (gzipped or not) in {place}, or point "
            "--data_root (in Python, dataset_root) at a folder that holds MNIST/raw."
        )
    paths = [files[name] for name in FILES]
    train, test = read_digits(paths[0], paths[1], num_classes), read_digits(paths[2], paths[3], num_classes)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise CRWNError(f"the images in {paths[0]} and {paths[2]} differ in size")
    return train, test


class DigitTask(TaskData):
    """Digits, transformed as they are fetched. All tasks of a stream share one copy of the images."""

    def __init__(self, images: OnDevices, targets: Tensor, transform: Transform) -> None:
        super().__init__(targets)
        self.images = images
        self.transform = transform

    def inputs(self, indices: Tensor) -> Tensor:
        images = self.images.on(indices.device).index_select(0, indices).float().div_(255)
        return self.transform(images, indices).sub_(MEAN).div_(DEVIATION)[:, None]


class _Source:
    """The splits of MNIST that a stream's tasks are made from."""

    def __init__(
        self,
        root: str | Path | None,
        *,
        seed: int = 0,
        validation_size: float = 0.0,
        sample: bool = False,
        num_classes: int = 10,
        download: bool = False,
    ) -> None:
        check_int("seed", seed, 0)
        check_int("num_classes", num_classes, 2)
        check_number("validation_size", validation_size, zero=True, below=1)
        if sample and root is not None:
            raise CRWNError("sample and a data folder were both given: choose one of them")
        train, test = read_mnist(SAMPLE if sample else root, num_classes=num_classes, download=download)
        self.seed, self.sample, self.num_classes = seed, sample, num_classes
        self.splits = {"train": train, "test": test}
        if validation_size:
            rows = stratified_split(train.labels, validation_size, generator(seed, "validation"))
            for name, kept in zip(("train", "valid"), rows, strict=True):
                self.splits[name] = Digits(train.images[kept], train.labels[kept])
        self.images = {name: OnDevices(digits.images) for name, digits in self.splits.items()}

    def task(self, split: str, transform: Transform) -> TaskData:
        return DigitTask(self.images[split], self.splits[split].labels, transform)

    def stream(
        self,
        name: str,
        task_names: Sequence[str],
        make: Callable[[str, int], TaskData],
        settings: object = None,
        task_labels: Sequence[int] | None = None,
    ) -> TaskStream:
        tasks = {split: [make(split, i) for i in range(len(task_names))] for split in self.splits}
        shape = (1, *self.splits["train"].images.shape[1:])
        identity = repr((name, settings, [digits.digest() for digits in self.splits.values()]))
        return TaskStream(
            name=f"{name} (sample)" if self.sample else name,
            train=tasks["train"],
            test=tasks["test"],
            valid=tasks.get("valid"),
            input_shape=shape,
            task_names=task_names,
            class_names=[str(label) for label in range(self.num_classes)],
            fingerprints=[hashlib.sha256(identity.encode()).hexdigest()[:16]] * len(task_names),
            preprocessing={"shape": list(shape), "mean": [MEAN], "std": [DEVIATION]},
            task_labels=task_labels,
        )


def rotation_stream(
    dataset_root: str | Path | None, angles: Sequence[float] = range(0, 360, 10), **options: Any
) -> TaskStream:
    degrees = [float(angle) for angle in angles]
    if not degrees or not all(map(math.isfinite, degrees)):
        raise CRWNError(f"angles must be one or more finite numbers, not {list(angles)}")
    source = _Source(dataset_root, **options)

    def make(split: str, i: int) -> TaskData:
        return source.task(split, functools.partial(rotate, angle=degrees[i]))

    return source.stream("RotationMNIST", [f"{angle:g}°" for angle in degrees], make)


def augment_stream(dataset_root: str | Path | None, **options: Any) -> TaskStream:
    source = _Source(dataset_root, **options)
    names = list(AUGMENTATIONS)

    def make(split: str, i: int) -> TaskData:
        transform: Any = AUGMENTATIONS[names[i]]
        if isinstance(transform, type):
            transform = transform(
                *source.splits[split].images.shape, derive_seed(source.seed, split, names[i])
            )
        return source.task(split, transform)

    return source.stream("AugmentMNIST", names, make, settings=source.seed)


def split_stream(
    dataset_root: str | Path | None,
    n_experiences: int = 5,
    class_order: Sequence[int] | None = None,
    **options: Any,
) -> TaskStream:
    check_int("n_experiences", n_experiences)
    source = _Source(dataset_root, **options)
    classes = list(range(source.num_classes))
    order = classes if class_order is None else list(class_order)
    if sorted(order) != classes:
        raise CRWNError(f"class_order must hold each of the classes 0 to {classes[-1]} once, not {order}")
    if n_experiences > len(classes):
        raise CRWNError(f"n_experiences is {n_experiences}, but there are only {len(classes)} classes")
    groups = torch.tensor(order).tensor_split(n_experiences)

    def make(split: str, i: int) -> TaskData:
        whole = source.task(split, unchanged)
        return TaskSubset(whole, torch.isin(whole.targets, groups[i]).nonzero()[:, 0])

    names = [", ".join(map(str, group.tolist())) for group in groups]
    return source.stream("SplitDigits", names, make, task_labels=[0] * n_experiences)
