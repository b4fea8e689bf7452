"""Benchmarks from users' own data."""

from functools import partial
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.assembly import build_stream
from crwn_avalanche.data.images import existing
from crwn_avalanche.data.options import TABLE_OPTIONS, Options, takes_options
from crwn_avalanche.data.sources import read_source
from crwn_avalanche.data.sources.arrays import read_datasets
from crwn_avalanche.data.sources.folders import read_folder
from crwn_avalanche.data.sources.manifest import read_manifest
from crwn_avalanche.data.sources.named import name_of
from crwn_avalanche.data.sources.npz import read_npz
from crwn_avalanche.data.splitters.transformed import named_transforms, transformed

_OF_NAMED_DATA = ("dataset_root", "download")


@register("benchmark")
@takes_options("test", "channels_last", "max_value", *_OF_NAMED_DATA)
def FolderTasks(path: Path | str, *, options: Options) -> Benchmark:
    """Read tasks from ``path/task/class/image``, with or without ``train`` and ``test`` folders.

    Args:
        path: That folder, or a manifest: a table with the columns path, label, and perhaps task and split.
    """
    path = existing(path)
    read = read_folder if path.is_dir() else read_manifest
    return Benchmark(build_stream(name_of(path), read(path, options), options))


@register("benchmark")
@takes_options("test", *_OF_NAMED_DATA, *TABLE_OPTIONS)
def NpzTasks(path: Path | str, *, options: Options) -> Benchmark:
    """Read tasks from a folder with an ``.npz`` file for each, or from one file with an array of tasks.

    The arrays are ``x``, ``y`` and optionally ``task``, or the same with ``_train`` and ``_test``.

    Args:
        path: That folder or file.
    """
    path = existing(path)
    return Benchmark(build_stream(name_of(path), read_npz(path, options), options))


@takes_options(*_OF_NAMED_DATA, *TABLE_OPTIONS)
def DatasetTasks(train: Any, test: Any = None, *, options: Options) -> Benchmark:
    """Make tasks of torch datasets or ``(inputs, labels)`` tuples: a list of them, or a dict by task name.

    Args:
        train: The training examples.
        test: The test examples, in the same form. By default they are held out.

    Examples:
        >>> x, y = torch.rand(20, 3, 8, 8), torch.arange(20) % 2
        >>> benchmark = crwn.DatasetTasks({"day": (x, y), "night": (x / 4, y)})
        >>> benchmark.task_names, benchmark.input_shape, benchmark.n_classes
        (['day', 'night'], (3, 8, 8), 2)
    """
    return Benchmark(build_stream("DatasetTasks", read_datasets(train, test, options), options))


@register("benchmark")
@takes_options("task_order", *_OF_NAMED_DATA)
def TransformTasks(
    base: Path | Any, transforms: dict[str | int, Any] | list[Any], *, options: Options
) -> Benchmark:
    """Make a task for each of several transforms of one dataset.

    Args:
        base: A dataset, an ``(inputs, labels)`` tuple, or the path of an ``.npz`` file, of a folder of
            classes or of a folder that holds ``MNIST/raw``.
        transforms: A list, or a dict by task name. Each is None (no change), a callable, a class of
            ``torchvision.transforms.v2`` as ``{"name": ..., **arguments}``, or a list of these. It gets one
            image as ``(channels, height, width)`` in [0, 1].
    """
    splitter = partial(transformed, transforms=named_transforms(transforms))
    tasks = read_source(base, options)
    name = f"{name_of(base)} (transformed)" if isinstance(base, Path | str) else "TransformTasks"
    return Benchmark(build_stream(name, tasks, options, splitter))
