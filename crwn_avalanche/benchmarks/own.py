"""Benchmarks from users' own data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.own import Options, dataset_stream, folder_stream, npz_stream, transform_stream
from crwn_avalanche.registry import register


@register("benchmark")
def FolderTasks(
    path: Path | str,
    *,
    task_order: Sequence[str | int] | None = None,
    size: int | Sequence[int] | None = None,
    max_size: int = 64,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str | int] | None = None,
    test_size: float = 0.2,
    validation_size: float = 0.0,
    return_task_id: bool = True,
    memory_mb: float = 1024,
    seed: int = 0,
) -> Benchmark:
    """Tasks from ``path/task/class/image``, with or without ``train`` and ``test`` folders.

    Args:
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
    """
    return Benchmark(folder_stream(path, Options.among(locals())))


@register("benchmark")
def NpzTasks(
    path: Path | str,
    *,
    task_order: Sequence[str | int] | None = None,
    channels_last: bool | None = None,
    max_value: float | None = None,
    size: int | Sequence[int] | None = None,
    max_size: int = 64,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str | int] | None = None,
    test_size: float = 0.2,
    validation_size: float = 0.0,
    return_task_id: bool = True,
    memory_mb: float = 1024,
    seed: int = 0,
) -> Benchmark:
    """Tasks from a folder with an ``.npz`` file for each, or from one file with an array of tasks.

    The arrays are ``x``, ``y`` and optionally ``task``, or the same with ``_train`` and ``_test``. Arguments
    that are not described here are those of ``FolderTasks``.

    Args:
        channels_last: Where the channels are. Needed only where the shape leaves it open.
        max_value: The value of white. Needed only where the type and the range leave it open.
    """
    return Benchmark(npz_stream(path, Options.among(locals())))


def DatasetTasks(train: Any, test: Any = None, **options: Any) -> Benchmark:
    """Tasks from torch datasets or ``(inputs, labels)`` tuples: a list of them, or a dict by task name.

    ``options`` are those of ``NpzTasks``.
    """
    return Benchmark(dataset_stream(train, test, Options.of(options)))


@register("benchmark")
def TransformTasks(
    base: Path | Any,
    transforms: dict[str | int, Any] | list[Any],
    *,
    test: Any = None,
    channels_last: bool | None = None,
    max_value: float | None = None,
    size: int | Sequence[int] | None = None,
    max_size: int = 64,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str | int] | None = None,
    test_size: float = 0.2,
    validation_size: float = 0.0,
    return_task_id: bool = True,
    memory_mb: float = 1024,
    seed: int = 0,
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
    return Benchmark(transform_stream(base, test, transforms, Options.among(locals())))
