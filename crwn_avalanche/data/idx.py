"""MNIST's four files, gzipped or not."""

import dataclasses
import gzip
import hashlib
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from crwn_avalanche.errors import CRWNError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclasses.dataclass(frozen=True)
class Digits:
    """Images ``(n, height, width)`` as uint8, and their labels as int64."""

    images: Tensor
    labels: Tensor

    def digest(self) -> str:
        return hashlib.sha256(self.images.numpy().tobytes() + self.labels.numpy().tobytes()).hexdigest()


def find_files(root: Path) -> dict[str, Path]:
    """Those of the four files that lie in ``root/MNIST/raw``, or else in ``root/raw`` or ``root``."""
    for folder in (root / "MNIST" / "raw", root / "raw", root):
        found = {}
        for name in FILES:
            dotted = name.replace("-idx", ".idx")  # as some archivers unpack them
            candidates = (folder / spelling for spelling in (name, f"{name}.gz", dotted))
            if path := next((path for path in candidates if path.is_file()), None):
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


def read_digits(images_file: Path, labels_file: Path, num_classes: int) -> Digits:
    images, labels = read_idx(images_file, 3), read_idx(labels_file, 1).long()
    if len(images) != len(labels):
        raise CRWNError(f"{images_file} has {len(images):,} images but {labels_file} {len(labels):,} labels")
    if labels.max() >= num_classes:
        raise CRWNError(
            f"{labels_file} has the label {int(labels.max())}, out of range for {num_classes} classes. "
            "If the data has more classes, set num_classes."
        )
    return Digits(images, labels)
