"""The MNIST benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from crwn_avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.augment import AUGMENTATIONS
from crwn_avalanche.data.mnist import augment_stream, rotation_stream, split_stream
from crwn_avalanche.errors import CRWNError, check_int, check_memory, check_number
from crwn_avalanche.registry import register


@register("benchmark")
def RotationMNIST(
    n_experiences: int | None = None,
    *,
    dataset_root: str | Path | None = None,
    seed: int = 0,
    validation_size: float = 0.0,
    step: float = 10.0,
    angles: Sequence[float] | None = None,
    sample: bool = False,
    num_classes: int = 10,
    download: bool = True,
) -> Benchmark:
    """Task ``t`` is MNIST turned ``step × t`` degrees counter-clockwise, under the task label ``t``.

    Args:
        n_experiences: How many tasks: by default one full turn, which is 36.
        dataset_root: A folder that holds ``MNIST/raw``. By default, the user's cache folder.
        seed: Decides which images are held out.
        validation_size: The share of each class that moves from ``train_stream`` to ``valid_stream``.
        angles: The angle of each task, in place of ``step``.
        sample: Use the 6,000 training and 1,000 test digits that come with the package.
        num_classes: For other data in MNIST's format.
        download: Fetch MNIST if ``dataset_root`` has none of it.
    """
    if n_experiences is not None:
        check_int("n_experiences", n_experiences)
    if angles is None:
        check_number("step", step)
        count = n_experiences or max(360 / step, 1)
        check_memory(f"the accuracy matrix of {count:,.0f} tasks", 8.0 * count * count)
        angles = [step * t for t in range(round(count))]
    elif n_experiences is not None and n_experiences > len(angles):
        raise CRWNError(f"n_experiences is {n_experiences}, but only {len(angles)} angles were given")
    stream = rotation_stream(
        dataset_root,
        angles[:n_experiences],
        seed=seed,
        validation_size=validation_size,
        sample=sample,
        num_classes=num_classes,
        download=download,
    )
    return Benchmark(stream)


@register("benchmark")
def AugmentMNIST(
    n_experiences: int = 8,
    *,
    dataset_root: str | Path | None = None,
    seed: int = 0,
    validation_size: float = 0.0,
    sample: bool = False,
    num_classes: int = 10,
    download: bool = True,
) -> Benchmark:
    """Eight tasks: original, horizontal flip, vertical flip, blur, perspective, erasing, invert, crop.

    ``seed`` also decides each image's draw. The other arguments are those of ``RotationMNIST``.
    """
    check_int("n_experiences", n_experiences)
    if n_experiences > len(AUGMENTATIONS):
        raise CRWNError(f"n_experiences is {n_experiences}, but AugmentMNIST has {len(AUGMENTATIONS)} tasks")
    options = {"validation_size": validation_size, "sample": sample, "num_classes": num_classes}
    return Benchmark(
        augment_stream(dataset_root, seed=seed, download=download, **options).first(n_experiences)
    )


@register("benchmark")
def SplitDigits(
    n_experiences: int = 5,
    *,
    dataset_root: str | Path | None = None,
    seed: int = 0,
    validation_size: float = 0.0,
    class_order: Sequence[int] | None = None,
    sample: bool = False,
    num_classes: int = 10,
    download: bool = True,
) -> Benchmark:
    """Class-incremental Split MNIST: the classes arrive a few at a time, all under the task label 0.

    ``class_order`` is 0 to 9 by default. The other arguments are those of ``RotationMNIST``.
    """
    options = {"validation_size": validation_size, "sample": sample, "num_classes": num_classes}
    return Benchmark(
        split_stream(dataset_root, n_experiences, class_order, seed=seed, download=download, **options)
    )
