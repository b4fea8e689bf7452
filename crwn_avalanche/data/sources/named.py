"""Data sets by name, which torchvision fetches and checks."""

import os
import re
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche._utils.paths import cache_folder, user_path
from crwn_avalanche.data.images import plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import SplitsByTask, Subset, idx, reads
from crwn_avalanche.data.sources.arrays import ArraySource, vocabulary_of
from crwn_avalanche.data.sources.downloads import open_dataset

NAMES = ("CIFAR10", "CIFAR100", "FashionMNIST", "KMNIST", "MNIST", "STL10", "SVHN", "USPS")


def _known_name(text: str) -> str | None:
    """Return torchvision's spelling of a name: ``CIFAR100`` for ``cifar-100``."""
    return {name.lower(): name for name in NAMES}.get(re.sub(r"[-_ ]", "", text.lower()))


def name_of(source: Any) -> str:
    """Return what results call a source: its known name, or that of its folder or file."""
    if not isinstance(source, str | os.PathLike):
        return "dataset"
    path = user_path(source)
    return (not path.exists() and _known_name(str(source))) or plain_name(path.resolve().name)


@reads("torchvision", lambda given: isinstance(given, str), last=True)
def read_named(text: str, options: Options) -> SplitsByTask:
    if (name := _known_name(text)) is None:
        raise CRWNError(
            f"{user_path(text)} does not exist, and is no data set's name. {suggest(text, NAMES)}"
        )
    if name == "MNIST":  # the copy that the MNIST benchmarks use
        train, test = idx.read_mnist(options.dataset_root, download=options.download)
        return {name: idx.as_splits(train, test, options, name)}
    root = cache_folder() if options.dataset_root is None else user_path(options.dataset_root)
    splits = {}
    for split in ("train", "test"):
        which = {"split": split} if name in ("STL10", "SVHN") else {"train": split == "train"}
        try:
            dataset = open_dataset(name, root, download=options.download, **which)
        except OSError as error:
            cause = (
                f"The download failed ({error})"
                if options.download
                else "It is not fetched into a given folder"
            )
            raise CRWNError(
                f"{name} is missing from {root}, or damaged. {cause}. Put torchvision's files there, point "
                "--data_root (in Python, dataset_root) at them, or give a folder of images as the source."
            ) from None
        labels = dataset.labels if "split" in which else dataset.targets
        source = ArraySource(dataset.data, labels, options, f"{name} ({split})")
        source.names = vocabulary_of(dataset)
        splits[split] = Subset.whole(source)
    return {name: splits}
