"""Tasks from a manifest: a CSV or text file of image paths and labels, and perhaps tasks and splits."""

import csv
import io
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche.data.images import IMAGE_SUFFIXES, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Tasks, reads
from crwn_avalanche.data.sources.files import tasks_of
from crwn_avalanche.data.splits import splits_among

SUFFIXES = (".csv", ".tsv", ".txt", ".lst")

# The headings of each column, without case, spaces or punctuation.
_HEADINGS = {
    "path": r"(image|img|photo)?(file)?(path|name)s?(?<!^name)|(image|img|photo|file)s?|imagefile",
    "label": r"(label|class|category|target)(e?s|id|name|index)?|y",
    "task": r"(task|experience|domain)(s|id|name|label)?",
    "split": r"(split|set|subset|partition|phase|usage)s?",
}
_IMAGE = rf"(?i)(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(\"?\s*[,;|]|\"?\s+)(.*)"
# Not 1.000, which may be a thousand.
_NUMBER = r"[+-]?(\d{1,15}([.,]00?)?|\d([.,]\d+)?[eE]\+?(0?\d|1[0-4]))"
_MISSING = r"(?i)|n/a|nan|null|-?inf|#n/a|#[a-z/0]+[!?]"  # what programs write in a cell without a value
_ADVICE = "Give it a first line that names the columns: path and label, and perhaps task and split."

_Rows = list[tuple[int, list[str]]]  # each with the number of its line


@reads(
    "manifest", lambda given: isinstance(given, Path) and given.suffix.lower() in SUFFIXES and given.is_file()
)
def read_manifest(path: Path, options: Options) -> Tasks:
    """Paths count from the manifest's folder. Without a column of tasks there is one."""
    lines, columns, left_out = read_columns(path)
    if left_out:
        warn(f"in {path}, left out as neither path, label, task nor split: {left_out}")
    owners = map(str, _values(columns.get("task", [path.stem] * len(lines)), path))
    given = columns.get("split", ["train"] * len(lines))
    splits = splits_among({"train", "val", *given})  # so that every name has a partner
    listing: dict[str, dict[str, list]] = {}
    seen: dict[tuple[str, str], int] = {}
    for line, name, label, task, split in zip(
        lines, columns["path"], _values(columns["label"], path), owners, given, strict=True
    ):
        if split not in splits:
            raise CRWNError(f"line {line} of {path} has the split {split!r}. Use train, test or val.")
        # A name with accents may have been typed in another Unicode form than its file has.
        spellings = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        places = (os.path.normpath(path.parent / spelling) for spelling in spellings)
        if (file := next(filter(os.path.isfile, places), None)) is None:
            raise CRWNError(
                f"line {line} of {path} names {name!r}, but there is no file {path.parent / name}"
            )
        if (first := seen.setdefault((task, file), line)) != line:
            raise CRWNError(f"lines {first} and {line} of {path} both name {name!r}. Keep one.")
        listing.setdefault(task, {}).setdefault(splits[split][0], []).append((file, label))
    return tasks_of(listing, path, options)


def read_columns(path: Path) -> tuple[list[int], dict[str, list[str]], list[str]]:
    """The number of each line of data, the cells of each known column, and the other headings."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        headings, rows = _with_header(text) or _without_header(text, path)
    except UnicodeDecodeError:
        raise CRWNError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise CRWNError(f"cannot read {path}: {error}") from None
    if not rows:
        raise CRWNError(f"{path} lists no images")
    positions = {}
    for role, found in _roles(headings).items():
        found = [position for position in found if _bare(headings[position]) == role] or found
        if len(found) > 1:
            raise CRWNError(
                f"{path} has the columns {[headings[i] for i in found]}. Call just one of them {role}."
            )
        positions[role] = found[0]
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise CRWNError(f"line {line} of {path} has more cells than the columns {headings}: {cells}")
        for role, position in positions.items():
            if position >= len(cells) or re.fullmatch(_MISSING, cells[position]):
                raise CRWNError(f"line {line} of {path} has no {role}: {cells}")
    columns = {role: [cells[position] for _, cells in rows] for role, position in positions.items()}
    columns["path"] = [name.replace("\\", "/") for name in columns["path"]]
    left_out = [name for position, name in enumerate(headings) if name and position not in positions.values()]
    return [line for line, _ in rows], columns, left_out


def _with_header(text: str) -> tuple[list[str], _Rows] | None:
    """The header is the first line that names a path and a label. What stands above it is a title."""
    for separator in ",;\t| ":
        rows = _rows(text, separator)
        for position, (_, cells) in enumerate(rows[:20]):
            if {"path", "label"} <= _roles(cells).keys() and not _is_title(rows, position):
                return cells, [row for row in rows[position + 1 :] if row[1] != cells]
    return None


def _is_title(rows: _Rows, position: int) -> bool:
    """Words such as "image labels" are no header if they do not line up with the row below."""
    return any(len(cells) == 1 for _, cells in rows[position + 1 : position + 2])


def _without_header(text: str, path: Path) -> tuple[list[str], _Rows]:
    """A path, a label, and then a task or a split or both."""
    lines = _rows(text, "\n")
    if not lines or not (first := re.fullmatch(_IMAGE, lines[0][1][0])):
        raise CRWNError(f"{path} begins with neither a header nor an image's path and a label. {_ADVICE}")
    if separator := first[2].strip('" ')[-1:]:
        rows = _rows(text, separator)
    else:  # spaces, which a path may hold too
        matches = [(line, cell, re.fullmatch(_IMAGE, cell)) for line, (cell,) in lines]
        rows = [(line, [m[1].strip('"'), *m[3].split()] if m else [cell]) for line, cell, m in matches]
    more = [
        "split" if cell in splits_among(["train", "val", cell]) else "task" for cell in rows[0][1][2:] if cell
    ]
    if len(set(more)) < len(more):
        raise CRWNError(f"cannot tell what the columns of {path} mean. {_ADVICE}")
    return ["path", "label", *more], rows


def _rows(text: str, separator: str) -> _Rows:
    """Without empty rows and comments. The separator ``\\n`` keeps each line whole."""
    if separator == "\n":
        rows = [(number, [line]) for number, line in enumerate(text.split("\n"), 1)]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, cells) for cells in reader]
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    return [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells, separator)]


def _is_comment(cells: list[str], separator: str) -> bool:
    """A lone ``#`` may also head a spreadsheet's column of row numbers."""
    return cells[0].startswith("# ") or (cells[0] == "#" and (separator == " " or len(cells) == 1))


def _roles(headings: list[str]) -> dict[str, list[int]]:
    found = {
        role: [position for position, name in enumerate(headings) if re.fullmatch(pattern, _bare(name))]
        for role, pattern in _HEADINGS.items()
    }
    return {role: positions for role, positions in found.items() if positions}


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _values(cells: list[str], path: Path) -> list[Any]:
    """Whole numbers if all are, however a spreadsheet wrote them (``03``, ``3.0``, ``3E+00``); else text."""
    numbers = {
        cell: number
        for cell in set(cells)
        if re.fullmatch(_NUMBER, cell) and (number := float(cell.replace(",", "."))).is_integer()
    }
    texts = [cell for cell in cells if cell not in numbers]
    if not texts:
        return [int(numbers[cell]) for cell in cells]
    if 10 * len(texts) < len(cells):
        warn(f"{path} has {texts[0]!r} in a column of numbers. It is taken as a name.")
    return [plain_name(cell) for cell in cells]
