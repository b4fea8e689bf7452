"""The tables and lists that lie among a folder's images. Each is used, or the folder is refused."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import image_suffixes, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources.files import Entry
from crwn_avalanche.data.sources.manifest import FileIndex, entries_of, levels_of
from crwn_avalanche.data.sources.tables import SUFFIXES, Table, read_table
from crwn_avalanche.data.splits import could_tell_splits, parse_split, split_named

CURE = "To use one table alone, give its path. To use the folders alone, set prefer_folders to true."
_TEXT = (*SUFFIXES, ".xml", ".yaml", ".yml")
# Formats that are not read, and names which say that such a file holds labels or splits.
_BINARY = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".mat", ".npy", ".pkl")
_ANNOTATION = r"(?i)label|anno|metadata|class|split|setid|train|test|val(id|\b|_)"


def read_annotations(
    root: Path, files: Mapping[Path, Sequence[str]], others: Sequence[Path], options: Options
) -> dict[Path, list[Entry]]:
    """Return the entries of each table among ``others`` that is about the images ``files``.

    A table that says nothing but their names, or their bounding boxes, has no entries.
    """
    candidates = [path for path in others if path.suffix.lower() in _TEXT + _BINARY and path.is_file()]
    # Kaggle's example of an answer has labels, but they are made up.
    candidates = [path for path in candidates if "submission" not in path.stem.lower()]
    if not candidates:
        return {}
    index, tables, refused = FileIndex(files), [], {}
    for path in candidates:
        if index.find(path.stem) and not split_named(
            path.stem
        ):  # about one image, as its caption or its boxes
            if len(files) == 1:
                refused[path] = (
                    f"{path} may hold the label of an image, in a form that is not read. Use a table."
                )
        elif path.suffix.lower() in _BINARY:
            if re.search(_ANNOTATION, path.stem):
                refused[path] = (
                    f"{path} may hold labels or splits, in a format that is not read. Save it as CSV."
                )
        elif _is_named_as_split(path) or _mentions_images(path, index):
            try:
                tables.append(read_table(path, options))
            except CRWNError as error:
                refused[path] = str(error)
    read = {table.path.with_suffix("") for table in tables}
    for path, cause in refused.items():
        if path.with_suffix("") not in read:  # else it is a table that was read, in another format
            raise CRWNError(f"{cause.removesuffix('.')}. {CURE}")
    labelled = any("label" in table.columns for table in tables)
    if len(files) == 1 and not labelled:  # the folder's name would be taken for the class
        if tables:
            raise CRWNError(tables[0].no_labels())
        for path in candidates:
            if path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
                raise CRWNError(
                    f"{path} gives no label to the images beside it. Correct it, or move it away."
                )
    for table in tables:
        is_unlabelled_test = labelled and split_named(table.path.stem) == "test"
        if "label" not in table.columns and table.unused and not is_unlabelled_test:
            raise CRWNError(f"{table.no_labels()} {CURE}")
    tasks = _tasks_of(tables, root)
    return {table.path: _entries(table, index, tasks.get(table.path)) for table in tables}


def join_tables(tables: Mapping[Path, list[Entry]]) -> list[Entry]:
    """Join what several tables say about each image, such as its label in one and its split in another."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    joined: dict[str, tuple[Entry, Path]] = {}
    for path, entries in tables.items():
        for entry in entries:
            known, first = joined.setdefault(entry.file, (entry, path))
            for field, old, new in zip(Entry._fields, known, entry, strict=True):
                if None not in (old, new) and old != new:
                    raise CRWNError(
                        f"{first} gives {entry.file} the {field} {old!r}, but {path} gives it {new!r}. {CURE}"
                    )
            values = (new if old is None else old for old, new in zip(known, entry, strict=True))
            joined[entry.file] = Entry._make(values), first
    return [entry for entry, _ in joined.values()]


def _entries(table: Table, index: FileIndex, task: str | None) -> list[Entry]:
    split = split_named(table.path.stem)
    if not split and len(table.columns) == 1:
        return []
    try:
        entries = entries_of(table, index)
    except CRWNError as error:
        raise CRWNError(f"{str(error).removesuffix('.')}. {CURE}") from None
    return [entry._replace(task=entry.task or task, split=entry.split or split) for entry in entries]


def _tasks_of(tables: Sequence[Table], root: Path) -> dict[Path, str]:
    """Name the task of each table, if they differ as ``day_train.txt`` and ``night_train.txt`` do."""
    names = {
        table.path: (parse_split(table.path.stem) or ("", ""))[1]
        for table in tables
        if "label" in table.columns
    }
    if len(set(names.values())) < 2 or not all(re.search(r"[^\d_]", name) for name in names.values()):
        above = {
            path: [name for name in levels_of(path.parent, root) if not split_named(name)] for path in names
        }
        names = {path: "/".join(levels) for path, levels in above.items()}
    return names if len(set(names.values())) > 1 and all(names.values()) else {}


def _is_named_as_split(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and could_tell_splits(path.stem)


def _mentions_images(path: Path, index: FileIndex) -> bool:
    """Return whether the beginning of a text file names images of the folder, as a table of them would."""
    try:
        with path.open("rb") as file:
            lines = file.read(2**16).replace(b"\0", b"").decode("utf-8-sig", "ignore").splitlines()
    except OSError as error:
        raise CRWNError(f"cannot read {path}: {error.strerror}") from None
    lines = [line for line in lines if line.strip()]
    # A number names an image only where a header or the file's name says so.
    numbered = split_named(path.stem) or any(
        re.search(r"(?i)(\b|_|image)id\b|file|image", line) for line in lines[:3]
    )

    # In a table, the name of a missing image counts too, so that its mistake is reported.
    suffixes = tuple(image_suffixes()) if path.suffix.lower() in set(SUFFIXES) - {".json"} else ()

    def mentions(line: str) -> bool:
        cells = [cell.strip() for cell in re.split(r"""[,;|\t"<>/\\]""", plain_name(line))]
        # A name may hold spaces, and so may the gap after it.
        words = {word for cell in cells for word in (cell, *cell.split(), *re.findall(r".*?\.\w+", cell))}
        words = {word.removesuffix(".0") for word in words}
        found = any(word in index.by_name and (numbered or not word.isdigit()) for word in words)
        return found or any(word.lower().endswith(suffixes) for word in words)

    return sum(map(mentions, lines)) >= max(
        1, len(lines) / 3 if path.suffix.lower() in (".txt", ".lst") else 1
    )
