"""Unlabelled inputs as callers have them: paths, PIL images, the bytes of files, and arrays."""

import functools
import io
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.images import find_files, pixels_of, read_conformed
from crwn_avalanche.data.labelled import check_kind
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import Preprocessing, as_floats, conform
from crwn_avalanche.data.sources.arrays import ArraySource, as_array
from crwn_avalanche.data.sources.npz import read_inputs

# Inputs are read in threads, and a caller may give one image twice, which Pillow decodes only at first use.
_PILLOW = threading.Lock()


class Input(NamedTuple):
    """One input. ``read()`` returns its values in the model's shape, not yet normalised."""

    name: str
    read: Callable[[], Tensor]


def inputs_in(given: Any, preprocessing: Preprocessing) -> list[Input]:
    """List the inputs in one thing or in a list of them. A folder, an ``.npz`` file and a batch hold several."""
    is_array = isinstance(given, Tensor | np.ndarray) and as_array(given).dtype.kind not in "OUS"
    single = (
        is_array or isinstance(given, str | bytes | bytearray | io.IOBase) or not isinstance(given, Iterable)
    )
    items = [given] if single else list(given)
    if items and all(isinstance(item, numbers.Real) for item in items):  # one vector
        items = [items]
    return [each for number, item in enumerate(items) for each in _inputs(item, number, preprocessing)]


def _inputs(item: Any, number: int, preprocessing: Preprocessing) -> Iterator[Input]:
    name, shape = f"input {number}", preprocessing.shape
    item = item.read() if isinstance(item, io.IOBase) else item
    if isinstance(item, Tensor | np.ndarray | list | tuple):
        yield from _rows(_as_batch(as_array(item), shape, name), name, preprocessing)
    elif isinstance(item, str | os.PathLike) and (path := user_path(item)).suffix.lower() == ".npz":
        yield from _rows(read_inputs(path), str(path), preprocessing)
    elif not isinstance(item, str | os.PathLike | bytes | bytearray | Image.Image):
        raise CRWNError(f"{name} is a {type(item).__name__}, and not a path, an image, bytes or an array")
    elif not preprocessing.takes_images:
        raise CRWNError(
            "the model does not say how an image file becomes its input: it learned from features, from "
            "values that were normalised already, or from a benchmark of another library. Give it arrays or an "
            ".npz file, or set model.metadata['preprocessing'] to the shape, mean and std of its images."
        )
    elif isinstance(item, Image.Image):
        yield Input(name, functools.partial(_converted, item, shape, name))
    elif isinstance(item, bytes | bytearray):
        yield Input(name, functools.partial(read_conformed, Path(name), shape, bytes(item)))
    else:
        files = find_files(path, strict=False) if path.is_dir() else [path]
        if not files:
            raise CRWNError(f"there are no images in {path}")
        yield from (Input(str(file), functools.partial(read_conformed, file, shape)) for file in files)


def _converted(image: Image.Image, shape: tuple[int, ...], name: str) -> Tensor:
    try:
        with _PILLOW:
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            pixels = pixels_of(ImageOps.exif_transpose(image) if turned else image, name)
    except (OSError, SyntaxError) as error:
        raise CRWNError(f"cannot read the image {name}: {error}") from None
    return conform(pixels[None], shape, name)[0]


def _as_batch(values: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return an array with a first axis for its inputs, which a single one lacks."""
    if len(shape) == 1 or values.ndim != 3:
        return values[None] if values.ndim <= min(len(shape), 2) else values
    if shape[0] == 1 and len(values) in (2, 3, 4) and values.shape[1:] == shape[1:]:
        raise CRWNError(
            f"{name} has the shape {values.shape}, which could be one colour image or several grey ones. "
            "Give it the shape (images, channels, height, width)."
        )
    return values[None] if min(values.shape[0], values.shape[2]) <= 4 else values


def _rows(values: Any, name: str, preprocessing: Preprocessing) -> Iterator[Input]:
    if not values.shape[0]:
        return
    # Channels are first if the array has the model's very shape, however narrow that is.
    options = Options(channels_last=False if values.shape[1:] == preprocessing.shape else None)
    source = ArraySource(values, np.zeros(values.shape[0], np.int64), options, name)
    check_kind(source, preprocessing)

    def read(row: int) -> Tensor:
        return as_floats(source.read(np.array([row]), preprocessing.shape))[0]

    read(0)  # a wrong shape is one error, and not one for each row
    for row in range(values.shape[0]):
        yield Input(f"{name}[{row}]" if values.shape[0] > 1 else name, functools.partial(read, row))
