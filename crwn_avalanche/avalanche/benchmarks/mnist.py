"""The MNIST benchmarks."""

from collections.abc import Sequence
from functools import partial

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.registry import register
from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
from crwn_avalanche.data.mnist import MNIST
from crwn_avalanche.data.options import takes_options
from crwn_avalanche.data.splitters.augment import AUGMENTATIONS, augmented
from crwn_avalanche.data.splitters.classes import by_class
from crwn_avalanche.data.splitters.permutation import permuted
from crwn_avalanche.data.splitters.rotation import angles_of, rotated


@register("benchmark")
@takes_options()
def RotationMNIST(
    n_experiences: int | None = None,
    *,
    step: float = 10.0,
    angles: Sequence[float] | None = None,
    mnist: MNIST,
) -> Benchmark:
    """Make Rotated MNIST: task ``t`` is turned ``step × t`` degrees counter-clockwise.

    Args:
        n_experiences: How many tasks: by default one full turn, which is 36.
        step: The degrees from one task to the next.
        angles: The angle of each task, in place of ``step``.

    Examples:
        >>> crwn.RotationMNIST(3, sample=True).n_experiences
        3
    """
    splitter = partial(rotated, angles=angles_of(n_experiences, step, angles))
    return Benchmark(mnist.stream("RotationMNIST", splitter))


@register("benchmark")
@takes_options()
def AugmentMNIST(n_experiences: int = 8, *, mnist: MNIST) -> Benchmark:
    """Make eight tasks of MNIST: original, two flips, blur, perspective, erasing, invert and crop.

    Args:
        n_experiences: How many of the eight.
        seed: Decides each image's draw, and which images are held out.
    """
    check_int("n_experiences", n_experiences)
    if n_experiences > len(AUGMENTATIONS):
        raise CRWNError(f"n_experiences is {n_experiences}, but AugmentMNIST has {len(AUGMENTATIONS)} tasks")
    return Benchmark(mnist.stream("AugmentMNIST", augmented, settings=mnist.seed).first(n_experiences))


@register("benchmark")
@takes_options()
def SplitDigits(
    n_experiences: int = 5, *, class_order: Sequence[int] | None = None, mnist: MNIST
) -> Benchmark:
    """Make class-incremental Split MNIST: the classes arrive a few at a time, under the task label 0.

    Args:
        n_experiences: How many tasks.
        class_order: The digits in the order in which they arrive: by default 0 to 9.
        scenario: As for ``SplitClasses``.
    """
    splitter = partial(by_class, n_experiences=n_experiences, class_order=class_order)
    settings = None if mnist.scenario == "class" else mnist.scenario  # `class` gives the default stream
    return Benchmark(mnist.stream("SplitDigits", splitter, settings, return_task_id=mnist.scenario == "task"))


@register("benchmark")
@takes_options()
def PermutedMNIST(n_experiences: int = 10, *, mnist: MNIST) -> Benchmark:
    """Make Permuted MNIST: every task, the first too, shuffles the pixels in a way of its own.

    Args:
        n_experiences: How many tasks.
        seed: Decides the shuffles, and which images are held out.
    """
    splitter = partial(permuted, n_experiences=n_experiences)
    return Benchmark(mnist.stream("PermutedMNIST", splitter, settings=mnist.seed))
