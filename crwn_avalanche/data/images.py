"""Finding image files and decoding them."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.preprocessing import conform, on_white

MAX_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_FORMAT_NAMES = "PNG, JPEG, BMP, WebP, TIFF, GIF or PGM/PPM"
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".pgm", ".ppm"}
    # Pictures that we cannot decode: leaving them out would change the data, so they are errors.
    | {".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm", ".dng", ".cr2", ".nef"}
)
_NUMBER, _DIGITS = re.compile(r"-?[0-9]+(\.[0-9]+)?"), re.compile(r"([0-9]+)")
_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx"}


def existing(path: os.PathLike | str) -> Path:
    if not os.path.exists(path := user_path(path)):  # noqa: PTH110 (Path.exists raises for some names)
        raise CRWNError(f"{path} does not exist")
    return path


def plain_name(name: object) -> str:
    """In one Unicode form (macOS spells accents in two code points), with bytes that are no UTF-8 escaped."""
    return unicodedata.normalize("NFC", str(name)).encode(errors="backslashreplace").decode()


def natural_key(name: str) -> tuple:
    """Orders ``task2`` before ``task10`` and ``-5`` before ``3``, alike on every system."""
    name = unicodedata.normalize("NFC", name)
    if _NUMBER.fullmatch(name):
        return ("", float(name)), name
    parts: list = _DIGITS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts), name


def find_files(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files under a folder that have one of these suffixes, in natural order. Others get a warning."""
    found, left_out = list_folders(folder, suffixes)
    warn_of_left_out(folder, left_out)
    return _in_order([place / name for place, names in found.items() for name in names])


def list_folders(
    folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES
) -> tuple[dict[Path, list[str]], list[Path]]:
    """The folders that hold such files, in natural order, each with their names in any; and what else is there."""
    found: dict[Path, list[str]] = {}
    left_out: list[Path] = []
    endings = tuple(suffixes)

    def visit(place: Path, above: Sequence[Path]) -> None:
        if place.resolve() in above:
            raise CRWNError(f"{place} is a link to a folder that contains it")
        try:
            with os.scandir(place) as listing:
                entries = [entry for entry in listing if not _is_clutter(entry.name, suffixes)]
        except OSError as error:
            raise CRWNError(f"cannot read the folder {place}: {error.strerror}") from None
        if above and not entries:
            left_out.append(place)
        folders, names = [], []
        for entry in entries:
            if entry.is_dir():
                folders.append(entry.name)
            elif not entry.name.lower().endswith(endings) or entry.name.startswith("."):
                left_out.append(place / entry.name)
            elif entry.is_file():
                names.append(entry.name)
            else:
                raise CRWNError(f"{entry.path} is not a file, or is a link to one that does not exist")
        if names:
            found[place] = names
        for name in sorted(folders, key=natural_key):
            visit(place / name, [*above, place.resolve()])

    visit(folder, [])
    return found, _in_order(left_out)


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [natural_key(name) for name in path.parts])


def warn_of_left_out(folder: Path, left_out: Sequence[Path]) -> None:
    if left_out:
        names = ", ".join(plain_name(path.relative_to(folder)) for path in left_out[:10])
        more = f" and {len(left_out) - 10:,} more" if len(left_out) > 10 else ""
        warn(f"in {folder}, left out as empty, hidden or of another kind: {names}{more}")


def _is_clutter(name: str, suffixes: frozenset[str]) -> bool:
    """What operating systems and tools leave behind. A hidden picture is the user's, and is reported."""
    hidden = name.startswith(".") and Path(name).suffix.lower() not in suffixes
    return hidden or name.startswith("._") or name.lower() in _CLUTTER


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read a file's header. Whatever fails here or within the block is reported with the file's name."""
    if not path.is_file():
        raise CRWNError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    too_large = f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles one that is stored on its side.
        with path.open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
                image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise CRWNError(too_large)
            # Cameras append previews to a JPEG (MPO); its first frame is the photograph.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise CRWNError(f"{path} holds several frames or pages. Save each as a file of its own.")
            yield image
    except CRWNError:
        raise
    except Image.DecompressionBombError:
        raise CRWNError(too_large) from None
    except UnidentifiedImageError:
        cause = "is empty" if path.stat().st_size == 0 else f"is damaged, or is not a {_FORMAT_NAMES} image"
        raise CRWNError(f"{path} {cause}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:  # Pillow raises all of these
        raise CRWNError(f"cannot read the image {path}: {error}") from None


def is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def read_image(path: Path) -> Tensor:
    """A file as ``(1 or 3, height, width)`` in [0, 1], upright, with transparent parts on white."""
    with open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return pixels_of(image, str(path))


def read_images(paths: Sequence[Path], shape: Sequence[int]) -> Tensor:
    """The files as ``(len(paths), *shape)`` in [0, 1]."""
    return torch.cat([conform(read_image(path)[None], shape, str(path)) for path in paths])


def pixels_of(image: Image.Image, where: str) -> Tensor:
    # Pillow's own conversion of deep images clips them at 255.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return torch.from_numpy(np.array(image, dtype=np.float32))[None] / 65535
    if image.mode in ("I", "F"):
        values = torch.from_numpy(np.array(image, dtype=np.float32))[None]
        if image.mode == "I" or not 0 <= values.min() <= values.max() <= 1:
            raise CRWNError(
                f"{where} holds signed or 32-bit values from {values.min():g} to {values.max():g}, which "
                "do not say what white is. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
            )
        return values
    grey = is_grey(image)
    if not image.has_transparency_data:
        return _planes(image.convert("L" if grey else "RGB"))
    planes = _planes(image.convert("RGBA"))
    alpha = planes[3:]
    values = on_white(planes[: 1 if grey else 3], alpha)
    if values.min() > 0.999 and alpha.min() < alpha.max():
        raise CRWNError(
            f"{where} is white on a transparent ground, so it would be blank. Give it a background."
        )
    return values


def _planes(image: Image.Image) -> Tensor:
    values = np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
    return torch.from_numpy(values.astype(np.float32, order="C")).div_(255)
