"""Parsing a CSV, text or JSON file that lists images, and telling what its columns mean."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.data.images import image_suffixes, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.splits import could_tell_splits, names_splits, split_in, split_named

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *_JSON)

# The usual headings of each column, without case, spaces or punctuation.
_HEADINGS = {
    "path": r"(image|img|photo)?(file)?(path|name)s?(?<!^name)|(image|img|photo|file)s?|imagefile",
    "label": r"(label|class|category|target)(e?s|id|name|index)?|y",
    "task": r"(task|experience|domain)(s|id|name|label)?",
    "split": r"(split|set|subset|partition|phase|usage)s?",
}
_ID = r"(image|img|photo|file)?id|name"
# Not 1.000, which may be a thousand.
_NUMBER = r"[+-]?(\d{1,15}([.,]00?)?|\d([.,]\d+)?[eE]\+?(0?\d|1[0-4]))"
_MISSING = r"(?i)|n/a|nan|null|-?inf|#n/a|#[a-z/0]+[!?]"  # what programs write in a cell without a value
_SEPARATORS = ",;\t| "
_ADVICE = "Give it a first line that names the columns: path and label, and perhaps task and split."

_Rows = list[tuple[int, list[str]]]  # each with the number of its line


@dataclasses.dataclass(frozen=True)
class Table:
    """The columns of a file that lists images.

    Attributes:
        lines: The line number of each row.
        columns: The values of ``path``, and of those among ``label``, ``task`` and ``split`` that it has.
        unused: The headings of its other columns.
    """

    path: Path
    lines: list[int]
    columns: dict[str, list[Any]]
    unused: list[str]

    def no_labels(self) -> str:
        if self.unused:
            return f"{self.path} has no label column, but {self.unused}. Name one with label_column."
        return f"{self.path} lists images without labels. {_ADVICE}"


def read_table(path: Path, options: Options) -> Table:
    """Read a table, and find its columns by the names in ``options``, by their headings or by their values."""
    given = {role: name for role in _HEADINGS if (name := getattr(options, f"{role}_column")) is not None}
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() in _JSON:
            headings, rows = _from_json(text, path)
        else:
            headings, rows = _with_header(text, given) or _without_header(text, path)
    except UnicodeDecodeError:
        raise CRWNError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error, json.JSONDecodeError) as error:
        raise CRWNError(f"cannot read {path}: {error}") from None
    if not rows:
        raise CRWNError(f"{path} lists no images")
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise CRWNError(f"line {line} of {path} has more cells than the columns {headings}: {cells}")
    padded = (cells + [""] * (len(headings) - len(cells)) for _, cells in rows)
    grid = _Grid(path, headings, [line for line, _ in rows], list(zip(*padded, strict=False)), given)
    columns = {
        "path": grid.paths(),
        "task": grid.tasks(options),
        "split": grid.splits(options),
        "label": grid.labels(options),
    }
    unused = [headings[position] for position in grid.unused()]
    return Table(path, grid.lines, {role: cells for role, cells in columns.items() if cells}, unused)


@dataclasses.dataclass
class _Grid:
    """A table's cells by column. Each role takes its column, which is then no candidate for the next."""

    path: Path
    headings: list[str]
    lines: list[int]
    cells: list[tuple[str, ...]]
    given: dict[str, str]
    taken: set[int] = dataclasses.field(default_factory=set)

    def unused(self) -> list[int]:
        return [
            position for position, name in enumerate(self.headings) if name and position not in self.taken
        ]

    def paths(self) -> list[str]:
        found = (
            self._headed("path")
            or [position for position in self.unused() if _is_image(self.cells[position][0])]
            or [position for position in self.unused() if re.fullmatch(_ID, _bare(self.headings[position]))]
        )
        if not found:
            raise CRWNError(
                f"{self.path} has no column of image files among {self.headings}. Name one with path_column."
            )
        # A spreadsheet may have turned the id 12 into 12.0.
        return [re.sub(r"^(\d+)\.0$", r"\1", name.replace("\\", "/")) for name in self._take("path", found)]

    def tasks(self, options: Options) -> list[str]:
        return list(map(str, self._values(self._take("task", self._headed("task")), options)))

    def splits(self, options: Options) -> list[str]:
        found = self._headed("split")
        if not found and options.infer_splits:
            found = [position for position in self.unused() if names_splits(self.cells[position])]
            for name in (self.headings[position] for position in self.unused() if not found):
                if could_tell_splits(name) and name not in self.given.values():
                    raise CRWNError(
                        f"the column {name!r} of {self.path} may say which images are held out. Name it with "
                        "split_column if it does, or set infer_splits to false."
                    )
        cells = self._take("split", found)
        marked = cells and split_named(re.sub(r"(?i)^is", "", self.headings[found[0]]))
        if marked and _are_flags(cells):  # as in is_test
            other = "test" if marked == "train" else "train"
            return [marked if _flag(cell) else other for cell in cells]
        splits = split_in(set(cells))
        for line, cell in zip(self.lines, cells, strict=False):
            if cell not in splits:
                raise CRWNError(f"line {line} of {self.path} has the split {cell!r}. Use train, test or val.")
        return [splits[cell] for cell in cells]

    def labels(self, options: Options) -> list[Any]:
        found, unused = self._headed("label"), self.unused()
        if "label" not in self.given:
            if (
                sum(len(self.headings[position]) == 1 for position in unused) > 1
            ):  # y as a coordinate or a letter
                found = [position for position in found if len(self.headings[position]) > 1]
            flags = [position for position in unused if _are_flags(self.cells[position])]
            if set(found) <= set(flags) and len(flags) >= (3 if found else 2):
                rows = zip(*(self.cells[position] for position in flags), strict=True)
                marked = [[p for p, cell in zip(flags, row, strict=True) if _flag(cell)] for row in rows]
                if all(len(classes) == 1 for classes in marked):  # a column for each class
                    self.taken.update(flags)
                    return self._values([self.headings[classes[0]] for classes in marked], options)
                if not found:
                    row = next(row for row, classes in enumerate(marked) if len(classes) != 1)
                    cells = {self.headings[position]: self.cells[position][row] for position in unused}
                    raise CRWNError(
                        f"line {self.lines[row]} of {self.path} must mark one class with 1 and the others with 0, "
                        f"but has {cells!s:.200}. "
                        "If a single column holds the labels, name it with label_column."
                    )
        return self._values(self._take("label", found), options)

    def _headed(self, role: str) -> list[int]:
        if (name := self.given.get(role)) is not None:
            found = [position for position, heading in enumerate(self.headings) if _same(heading, name)]
            if not found:
                raise CRWNError(f"{self.path} has no {role}_column {name!r}. {suggest(name, self.headings)}")
            return found
        free = [p for p in self.unused() if not any(_same(self.headings[p], n) for n in self.given.values())]
        found = [
            position for position in free if re.fullmatch(_HEADINGS[role], _bare(self.headings[position]))
        ]
        return [position for position in found if _bare(self.headings[position]) == role] or found

    def _take(self, role: str, found: list[int]) -> list[str]:
        if len(found) > 1:
            names = [self.headings[position] for position in found]
            raise CRWNError(f"{self.path} has the columns {names}. Choose one with {role}_column.")
        self.taken.update(found)
        cells = list(self.cells[found[0]]) if found else []
        for line, cell in zip(self.lines, cells, strict=False):
            if re.fullmatch(_MISSING, cell):
                raise CRWNError(f"line {line} of {self.path} has no {role}")
            if self.path.suffix.lower() in _JSON and cell.startswith(("[", "{")):
                raise CRWNError(f"line {line} of {self.path} needs one {role}, not {cell}")
        return cells

    def _values(self, cells: list[str], options: Options) -> list[Any]:
        """Return whole numbers if all cells are, and otherwise text."""
        values = {cell: _whole_number(cell) for cell in set(cells)}
        texts = [cell for cell in cells if isinstance(values[cell], str)]
        if not texts:
            return [values[cell] for cell in cells]
        if 10 * len(texts) < len(cells) and options.check_names:
            raise CRWNError(
                f"line {self.lines[cells.index(texts[0])]} of {self.path} has {texts[0]!r} in a column of "
                "numbers. Correct it, or set check_names to false if it is a name."
            )
        return [plain_name(cell) for cell in cells]


def _from_json(text: str, path: Path) -> tuple[list[str], _Rows]:
    """Read an object on each line, or one list of objects, whose positions stand for line numbers."""
    if text.lstrip().startswith("["):
        records = list(enumerate(json.loads(text), 1))
    else:
        records = [(line, _record(each, line, path)) for line, each in _lines(text)]
    if not all(isinstance(record, dict) for _, record in records):
        raise CRWNError(f"{path} must hold a JSON object for each image, with the keys path and label")
    headings = list(dict.fromkeys(key for _, record in records for key in record))
    return headings, [(line, [_cell(record.get(key)) for key in headings]) for line, record in records]


def _record(text: str, line: int, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise CRWNError(f"line {line} of {path} is not a JSON object ({error.msg})") from None


def _cell(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _with_header(text: str, given: dict[str, str]) -> tuple[list[str], _Rows] | None:
    """Find the header among the first lines, and the separator. What stands above the header is a title."""
    start, candidates = "\n".join(text.split("\n", 200)[:200]), []
    for separator in _SEPARATORS:
        rows = _rows(start, separator)[:21]
        for position, (_, cells) in enumerate(rows):
            if any(map(_is_image, cells)):
                break
            below = rows[position + 1][1] if position + 1 < len(rows) else cells
            roles = {role for role in _HEADINGS for cell in cells if _heads(cell, role, given)}
            files = "path" in roles or any(re.fullmatch(_ID, _bare(cell)) for cell in cells)
            files = files or (len(cells) > 1 and any(map(_is_image, below)))
            # Words such as "image labels" are a title if they do not line up with the row below.
            if files and (len(cells) > 1) == (len(below) > 1):
                rank = "label" in roles and len(cells) > 1, len(cells) > 1, len(cells) == len(below)
                candidates.append((rank, separator, position))
    if not candidates:
        return None
    _, separator, position = max(candidates, key=lambda candidate: candidate[0])
    (_, headings), *rows = _rows(text, separator)[position:]
    return headings, [row for row in rows if row[1] != headings]


def _without_header(text: str, path: Path) -> tuple[list[str], _Rows]:
    """Read lines that begin with a path. A label, a task, a split and a bounding box may follow."""
    lines = [(line, each) for line, each in _lines(text) if not each.startswith("# ") and each != "#"]
    suffixes = "|".join(map(re.escape, image_suffixes()))
    pattern = re.compile(rf"(?i)(.*?(?:{suffixes}))(\"?\s*[,;|]|\"?\s+|\"?$)(.*)")
    if not lines or not (first := pattern.fullmatch(lines[0][1])):
        if lines and split_named(path.stem) and not re.search(f"[{_SEPARATORS}]", lines[0][1]):
            return ["path"], [(line, [each]) for line, each in lines]  # a split's images, without suffixes
        found = f" Its first line is {lines[0][1]!r:.100}." if lines else ""
        raise CRWNError(f"{path} names no column of image files, and begins with none.{found} {_ADVICE}")
    if separator := first[2].strip('" ')[-1:]:
        rows = _rows(text, separator)
    else:  # spaces, which a path may hold too
        matches = [(line, each, pattern.fullmatch(each)) for line, each in lines]
        rows = [(line, [m[1].strip('"'), *m[3].split()] if m else [each]) for line, each, m in matches]
    headings, more = ["path"], [cell for cell in rows[0][1][1:] if cell]
    box = 4 if len(more) >= 4 and all(re.fullmatch(r"[\d.]+", cell) for cell in more[-4:]) else 0
    for position in range(1, 1 + len(more) - box):
        cells = [cells[position] for _, cells in rows if position < len(cells)]
        is_split = names_splits(cells) or ("label" in headings and bool(split_in([cells[0]])))
        headings.append("split" if is_split else "task" if "label" in headings else "label")
    if len(set(headings)) < len(headings):
        raise CRWNError(f"cannot tell what the columns of {path} mean. {_ADVICE}")
    return headings + [""] * box, rows


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _rows(text: str, separator: str) -> _Rows:
    """Return the rows that are neither empty nor comments."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells, separator)]


def _is_comment(cells: list[str], separator: str) -> bool:
    # A lone # may also head a spreadsheet's column of row numbers.
    return cells[0].startswith("# ") or (cells[0] == "#" and (separator == " " or len(cells) == 1))


def _flag(cell: str) -> bool | None:
    """Return what a cell such as ``1``, ``0.0`` or ``True`` says, or None if it is no such cell."""
    value = _whole_number(cell.lower())
    return {1: True, "true": True, "yes": True, 0: False, "false": False, "no": False}.get(value)


def _are_flags(cells: Sequence[str]) -> bool:
    return None not in map(_flag, set(cells))


def _whole_number(cell: str) -> Any:
    """Return a whole number as an int, however a spreadsheet wrote it (``03``, ``3.0``, ``3E+00``), else the text."""
    is_whole = re.fullmatch(_NUMBER, cell) and (number := float(cell.replace(",", "."))).is_integer()
    return int(number) if is_whole else cell


def _is_image(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in image_suffixes() and "." in cell


def _heads(heading: str, role: str, given: dict[str, str]) -> bool:
    return (role in given and _same(heading, given[role])) or bool(
        re.fullmatch(_HEADINGS[role], _bare(heading))
    )


def _same(heading: str, name: str) -> bool:
    return plain_name(heading).casefold() == plain_name(name).casefold()


def _bare(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
