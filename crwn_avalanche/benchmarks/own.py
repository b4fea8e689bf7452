"""Benchmarks from users' own data."""

from functools import partial
from pathlib import Path
from typing import Any

from crwn_avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.assembly import build_stream
from crwn_avalanche.data.images import existing
from crwn_avalanche.data.options import Options, takes_options
from crwn_avalanche.data.scenarios.transformed import named_transforms, transformed
from crwn_avalanche.data.sources import read_source
from crwn_avalanche.data.sources.arrays import read_datasets
from crwn_avalanche.data.sources.folders import read_folder
from crwn_avalanche.data.sources.manifest import read_manifest
from crwn_avalanche.data.sources.named import name_of
from crwn_avalanche.data.sources.npz import read_npz
from crwn_avalanche.registry import register

_OF_NAMED_DATA = ("dataset_root", "download")


@register("benchmark")
@takes_options("test", "channels_last", "max_value", *_OF_NAMED_DATA)
def FolderTasks(path: Path | str, *, options: Options) -> Benchmark:
    """Tasks from ``path/task/class/image``, with or without ``train`` and ``test`` folders.

    Args:
        path: That folder, or a manifest: a CSV file with the columns path, label, and perhaps task and split.
        task_order: The tasks to use, by name. By default all, in natural order.
        size: The side, or the height and width, that images are stretched to. By default the typical size.
        max_size: The longest side that the default size may have.
        channels: 1 or 3. By default 3 if any image is in colour.
        mean: Subtracted from values in [0, 1]; one number or one a channel. By default as for MNIST.
        std: What the result is divided by.
        class_names: All classes, in the order of the model's outputs. Integer labels count along it.
        test_size: The share of each class that is held out where a task has no test data.
        validation_size: The share of each training class that is held out as ``valid_stream``.
        return_task_id: False gives every experience the task label 0, for class-incremental learning.
        memory_mb: How much decoded data is kept. The rest is read again for every batch.
        seed: Decides the validation split and the draws of random transforms.
        scenario: ``task`` gives each task a label. ``class`` gives all the label 0. With ``domain``, tasks that
            have no class in common share their outputs and the label 0.
        own_classes: Classes of the same name in different tasks are different classes.
    """
    path = existing(path)
    read = read_folder if path.is_dir() else read_manifest
    return Benchmark(build_stream(name_of(path), read(path, options), options))


@register("benchmark")
@takes_options("test", *_OF_NAMED_DATA)
def NpzTasks(path: Path | str, *, options: Options) -> Benchmark:
    """Tasks from a folder with an ``.npz`` file for each, or from one file with an array of tasks.

    The arrays are ``x``, ``y`` and optionally ``task``, or the same with ``_train`` and ``_test``. Arguments
    that are not described here are those of ``FolderTasks``.

    Args:
        channels_last: Where the channels are. Needed only where the shape leaves it open.
        max_value: The value of white. Needed only where the type and the range leave it open.
    """
    path = existing(path)
    return Benchmark(build_stream(name_of(path), read_npz(path, options), options))


@takes_options(*_OF_NAMED_DATA)
def DatasetTasks(train: Any, test: Any = None, *, options: Options) -> Benchmark:
    """Tasks from torch datasets or ``(inputs, labels)`` tuples: a list of them, or a dict by task name.

    The other arguments are those of ``NpzTasks``.
    """
    return Benchmark(build_stream("DatasetTasks", read_datasets(train, test, options), options))


@register("benchmark")
@takes_options("task_order", *_OF_NAMED_DATA)
def TransformTasks(
    base: Path | Any, transforms: dict[str | int, Any] | list[Any], *, options: Options
) -> Benchmark:
    """One dataset under several transforms, a task each. Other arguments are those of ``NpzTasks``.

    Args:
        base: A dataset, an ``(inputs, labels)`` tuple, or the path of an ``.npz`` file, of a folder of
            classes or of a folder that holds ``MNIST/raw``.
        transforms: A list, or a dict by task name. Each is None (no change), a callable, a class of
            ``torchvision.transforms.v2`` as ``{"name": ..., **arguments}``, or a list of these. It gets one
            image as ``(channels, height, width)`` in [0, 1].
        test: The test examples, if ``base`` is a dataset or a tuple.
    """
    cut = partial(transformed, transforms=named_transforms(transforms))
    tasks = read_source(base, options)
    name = f"{name_of(base)} (transformed)" if isinstance(base, Path | str) else "TransformTasks"
    return Benchmark(build_stream(name, tasks, options, cut))
