"""Finding image files and decoding them."""

import functools
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.preprocessing import as_floats, conform, on_white

MAX_PIXELS = 64_000_000

T = TypeVar("T")
R = TypeVar("R")

# Pillow recognises these but does not decode them itself. For EPS it would run the file in Ghostscript.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Pictures that Pillow reads only with a plugin. Leaving them out would change the data, so they are errors.
_OTHER_PICTURES = {".heic", ".heif", ".avif", ".jxl", ".svg", ".dcm", ".dng", ".cr2", ".nef"}
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262  # tags of a TIFF file
_NUMBER, _DIGITS = re.compile(r"-?[0-9]+(\.[0-9]+)?"), re.compile(r"([0-9]+)")
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx"}


def _formats() -> list[str]:
    """Return the formats to try, the commonest first. A plugin for Pillow may add one at any time."""
    Image.init()
    return ["JPEG", "PNG", *(name for name in Image.ID if name not in _NOT_DECODED)]


def image_suffixes() -> frozenset[str]:
    """Return the suffixes of image files."""
    known, formats = Image.registered_extensions(), {*_formats(), "MPO"}
    return frozenset({suffix for suffix, name in known.items() if name in formats} | _OTHER_PICTURES)


def existing(path: os.PathLike | str) -> Path:
    if not os.path.exists(path := user_path(path)):  # noqa: PTH110 (Path.exists raises for some names)
        raise CRWNError(f"{path} does not exist")
    return path


def plain_name(name: object) -> str:
    """Return a name in Unicode's form NFC, which macOS does not use, with invalid bytes escaped."""
    return unicodedata.normalize("NFC", str(name)).encode(errors="backslashreplace").decode()


def natural_key(name: str) -> tuple:
    """Return a key that sorts ``task2`` before ``task10`` and ``-5`` before ``3``, on every system."""
    name = unicodedata.normalize("NFC", name)
    if _NUMBER.fullmatch(name):
        return ("", float(name)), name
    parts: list = _DIGITS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts), name


def find_files(folder: Path, suffixes: frozenset[str] | None = None, *, strict: bool = True) -> list[Path]:
    """Return the images under a folder, or its files with ``suffixes``, in natural order. Warn of the others."""
    found, left_out = list_folders(folder, suffixes, strict=strict)
    warn_of_left_out(folder, left_out)
    return _in_order([place / name for place, names in found.items() for name in names])


def list_folders(
    folder: Path, suffixes: frozenset[str] | None = None, *, strict: bool = True
) -> tuple[dict[Path, list[str]], list[Path]]:
    """Return the names of the images (or files with ``suffixes``) by folder, and the paths of everything else.

    Unless ``strict``, a dangling link is listed too, and fails only when it is read.
    """
    found: dict[Path, list[str]] = {}
    left_out: list[Path] = []
    endings = suffixes or image_suffixes()

    def visit(place: Path, above: Sequence[Path]) -> None:
        if place.resolve() in above:
            raise CRWNError(f"{place} is a link to a folder that contains it")
        try:
            with os.scandir(place) as listing:
                entries = [entry for entry in listing if not _is_clutter(entry.name, endings)]
        except OSError as error:
            raise CRWNError(f"cannot read the folder {place}: {error.strerror}") from None
        if above and not entries:
            left_out.append(place)
        folders, names = [], []
        for entry in entries:
            if entry.is_dir():
                folders.append(entry.name)
            elif "." not in entry.name and suffixes is None and _holds_image(place / entry.name):
                names.append(entry.name)
            elif entry.name[entry.name.rfind(".") :].lower() not in endings or entry.name.startswith("."):
                left_out.append(place / entry.name)
            elif entry.is_file() or not strict:
                names.append(entry.name)
            else:
                raise CRWNError(f"{entry.path} is not a file, or is a link to one that does not exist")
        if names:
            found[place] = names
        for name in sorted(folders, key=natural_key):
            visit(place / name, [*above, place.resolve()])

    visit(folder, [])
    return found, _in_order(left_out)


def _holds_image(path: Path) -> bool:
    try:
        with open_image(path):
            return True
    except CRWNError:
        return False


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [natural_key(name) for name in path.parts])


def warn_of_left_out(folder: Path, left_out: Sequence[Path]) -> None:
    if left_out:
        names = ", ".join(plain_name(path.relative_to(folder)) for path in left_out[:10])
        more = f" and {len(left_out) - 10:,} more" if len(left_out) > 10 else ""
        warn(f"in {folder}, left out as empty, hidden or of another kind: {names}{more}")


def _is_clutter(name: str, suffixes: frozenset[str]) -> bool:
    """Return whether a system or a tool left this behind. A hidden picture is the user's."""
    hidden = name.startswith(".") and Path(name).suffix.lower() not in suffixes
    return hidden or name.startswith("._") or name.lower() in _CLUTTER


@contextmanager
def open_image(path: Path, content: bytes | None = None) -> Iterator[tuple[Image.Image, io.BytesIO]]:
    """Open an image, and its file's bytes. Whatever fails here or within the block is reported with its name.

    Args:
        content: Those bytes, if the caller has them. ``path`` is then only a name.
    """
    if content is None and not path.is_file():
        raise CRWNError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that is stored on its side.
        file = io.BytesIO(content := path.read_bytes() if content is None else content)
        image = Image.open(file, formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # The further frames of these are a camera's previews and Photoshop's layers.
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            raise CRWNError(f"{path} holds several frames or pages. Save each as a file of its own.")
        yield image, file
    except CRWNError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise CRWNError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        cause = "is damaged, or in a format that Pillow does not read" if content else "is empty"
        raise CRWNError(f"{path} {cause}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, IndexError) as error:
        raise CRWNError(f"cannot read the image {path}: {error}") from None  # Pillow raises all of these


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def read_image(path: Path, content: bytes | None = None) -> Tensor:
    """Read a file as ``(1 or 3, height, width)`` in [0, 1], upright, with transparent parts on white."""
    with open_image(path, content) as (image, _):
        return as_floats(torch.from_numpy(decode(image, str(path))))


def read_conformed(path: Path, shape: Sequence[int], content: bytes | None = None) -> Tensor:
    """Read a file, or its ``content``, as ``shape`` in [0, 1]."""
    return conform(read_image(path, content)[None], shape, str(path))[0]


def read_images(paths: Sequence[Path], shape: Sequence[int], *, threaded: bool = True) -> Tensor:
    """Read files as ``(len(paths), *shape)`` in [0, 1]."""

    read = functools.partial(read_conformed, shape=shape)
    batch = torch.empty(len(paths), *shape)
    for position, image in enumerate((in_threads if threaded else map)(read, paths)):
        batch[position] = image
    return batch


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Map on several threads, in order, with only a few results in memory at a time."""
    threads = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), 8 * threads):
            yield from pool.map(function, items[start : start + 8 * threads])


def decode(image: Image.Image, where: str) -> np.ndarray:
    """Return a file's upright pixels, channels first: as bytes if they are opaque 8-bit ones, else in [0, 1]."""
    ImageOps.exif_transpose(image, in_place=True)
    return _values(image, where)


def pixels_of(image: Image.Image, where: str) -> Tensor:
    """Return an image as ``(1 or 3, height, width)`` in [0, 1]."""
    return as_floats(torch.from_numpy(_values(image, where)))


def _values(image: Image.Image, where: str) -> np.ndarray:
    # Pillow's own conversion of deep images clips them at 255.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        tags = getattr(image, "tag_v2", {})
        values = np.array(image, dtype=np.float32)[None] / np.float32(
            2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
        )
        return 1 - values if tags.get(_PHOTOMETRIC) == 0 else values  # there, zero means white
    if image.mode in ("I", "F"):
        values = np.array(image, dtype=np.float32)[None]
        if image.mode == "I" or not 0 <= values.min() <= values.max() <= 1:
            raise CRWNError(
                f"{where} holds signed or 32-bit values from {values.min():g} to {values.max():g}, which "
                "do not say what white is. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
            )
        return values
    grey = is_grey(image)
    if not image.has_transparency_data:
        return _planes(image, "L" if grey else "RGB")
    planes = as_floats(torch.from_numpy(_planes(image, "RGBA")))
    alpha = planes[3:]
    flattened = on_white(planes[: 1 if grey else 3], alpha)
    if flattened.min() > 0.999 and alpha.min() < alpha.max():
        raise CRWNError(
            f"{where} is white on a transparent ground, so it would be blank. Give it a background."
        )
    return flattened.numpy()


def _planes(image: Image.Image, mode: str) -> np.ndarray:
    values = np.asarray(image if image.mode == mode else image.convert(mode))
    return values.reshape(image.height, image.width, -1).transpose(2, 0, 1).copy()
