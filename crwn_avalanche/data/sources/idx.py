"""MNIST's four files, gzipped or not."""

import gzip
import math
import os
import struct
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import cache_folder, user_path
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Splits, SplitsByTask, Subset, reads
from crwn_avalanche.data.sources.arrays import ArraySource
from crwn_avalanche.data.sources.downloads import open_dataset

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class Digits(NamedTuple):
    """Images ``(n, height, width)`` as uint8, and their labels as int64."""

    images: Tensor
    labels: Tensor


def find_idx_files(root: Path) -> dict[str, Path]:
    """Find those of the four files that lie in ``root/MNIST/raw``, or else in ``root/raw`` or ``root``."""
    for folder in (root / "MNIST" / "raw", root / "raw", root):
        found = {}
        for name in FILES:
            dotted = name.replace("-idx", ".idx")  # as some archivers unpack them
            candidates = (folder / spelling for spelling in (name, f"{name}.gz", dotted))
            if path := next(filter(os.path.isfile, candidates), None):
                found[name] = path
        if found:
            return found
    return {}


def read_idx(path: Path, dimensions: int) -> Tensor:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise CRWNError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None
    header = 4 + 4 * dimensions
    if len(content) < header:
        raise CRWNError(f"{path} is cut off: it has only {len(content)} bytes. Fetch it again.")
    if content[:4] != bytes([0, 0, 8, dimensions]):
        raise CRWNError(f"{path} is not an IDX file of {'images' if dimensions > 1 else 'labels'}")
    shape = struct.unpack(f">{dimensions}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise CRWNError(
            f"{path} is cut off or damaged: its header promises {math.prod(shape):,} bytes and it has "
            f"{len(content) - header:,}. Fetch it again."
        )
    if not math.prod(shape):
        raise CRWNError(f"{path} is empty: it holds no examples")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape)


@reads("idx", lambda given: isinstance(given, Path) and find_idx_files(given))
def read_idx_folder(root: Path, options: Options) -> SplitsByTask:
    return {"base": as_splits(*read_mnist(root, num_classes=256), options, str(root))}


def as_splits(train: Digits, test: Digits, options: Options, where: str) -> Splits:
    named = (("train", train), ("test", test))
    return {
        split: Subset.whole(ArraySource(*digits, options, f"{where} ({split})")) for split, digits in named
    }


def read_mnist(
    root: str | Path | None, *, num_classes: int = 10, download: bool = False
) -> tuple[Digits, Digits]:
    """Read the training and test digits under ``root`` or the cache folder, and fetch them if need be."""
    folder = cache_folder() if root is None else user_path(root)
    files, failure = find_idx_files(folder), ""
    # A user's folder that has some of the files may hold other data, which MNIST's must not be mixed into.
    if (root is None and len(files) < len(FILES)) or (download and not files):
        try:
            _download(folder / "MNIST" / "raw")
        except OSError as error:
            failure = f"The download failed ({error}). "
        files = find_idx_files(folder)
    if missing := [name for name in FILES if name not in files]:
        place = next((path.parent for path in files.values()), folder / "MNIST" / "raw")
        raise CRWNError(
            f"MNIST is missing. {failure}Put {', '.join(missing)} (gzipped or not) in {place}, or point "
            "--data_root (in Python, dataset_root) at a folder that holds MNIST/raw."
        )
    paths = list(files.values())
    train, test = _read_split(paths[0], paths[1], num_classes), _read_split(paths[2], paths[3], num_classes)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise CRWNError(f"the images in {paths[0]} and {paths[2]} differ in size")
    return train, test


def _download(folder: Path) -> None:
    """Fetch the four files. They get their names only when all are whole, since other runs may be looking."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        raw = Path(open_dataset("MNIST", Path(staging), download=True).raw_folder)
        for name in FILES:
            (raw / name).replace(folder / name)


def _read_split(images_file: Path, labels_file: Path, num_classes: int) -> Digits:
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1).long()
    if len(images) != len(labels):
        raise CRWNError(f"{images_file} has {len(images):,} images but {labels_file} {len(labels):,} labels")
    if labels.max() >= num_classes:
        raise CRWNError(
            f"{labels_file} has the label {int(labels.max())}, out of range for {num_classes} classes. "
            "If the data has more classes, set num_classes."
        )
    return Digits(images, labels)
