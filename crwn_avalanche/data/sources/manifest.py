"""Tasks from a manifest: a table of image files and their labels, and perhaps their tasks and splits."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import list_folders, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import SplitsByTask, reads
from crwn_avalanche.data.sources.files import Entry, tasks_of
from crwn_avalanche.data.sources.tables import SUFFIXES, Table, read_table
from crwn_avalanche.data.splits import split_named, splits_among


class FileIndex:
    """Finds images by the end of their path, with or without the suffix."""

    def __init__(self, files: Mapping[Path, Sequence[str]]) -> None:
        self.by_name: dict[str, list[str]] = {}
        for folder, names in files.items():
            for name in names:
                file = os.path.normpath(f"{folder}{os.sep}{name}")
                for key in {plain_name(name), plain_name(name.rpartition(".")[0] or name)}:
                    self.by_name.setdefault(key, []).append(file)

    def spelling_of(self, file: str) -> str:
        """Return the path under which a file is indexed, which a table may give as an absolute one."""
        namesakes = self.by_name.get(plain_name(file.rpartition(os.sep)[2]), [])
        return file if file in namesakes else next(filter(Path(file).samefile, namesakes), file)

    def find(self, name: str) -> list[str]:
        *above, last = plain_name(name).removeprefix("./").split("/")
        found = self.by_name.get(last, [])
        return [f for f in found if plain_name(f).split(os.sep)[-1 - len(above) : -1] == above]  # noqa: PTH206


@reads(
    "manifest", lambda given: isinstance(given, Path) and given.suffix.lower() in SUFFIXES and given.is_file()
)
def read_manifest(path: Path, options: Options) -> SplitsByTask:
    """Read the images that one table lists. Without a column of tasks, they are one task."""
    table = read_table(path, options)
    if "label" not in table.columns:
        raise CRWNError(table.no_labels())
    entries = entries_of(table)
    if options.infer_splits:
        entries = with_splits_of_folders(entries, path.parent)
    return tasks_of(entries, path, plain_name(path.stem), options)


def entries_of(table: Table, index: FileIndex | None = None) -> list[Entry]:
    """Find the file of each row: from the table's folder, or else in ``index`` or below that folder."""
    path, names = table.path, table.columns["path"]
    is_direct = any(_file_at(path.parent, name) for name in names[:20])
    index = index or FileIndex({} if is_direct else list_folders(path.parent)[0])
    others = (table.columns.get(role, [None] * len(names)) for role in ("label", "task", "split"))
    entries = []
    seen: dict[tuple, int] = {}
    for line, name, label, task, split in zip(table.lines, names, *others, strict=True):
        if is_direct:
            found = [index.spelling_of(file) for file in _file_at(path.parent, name)]
        else:
            found = _nearest(index.find(name), path, split)
        if not found:
            raise CRWNError(
                f"line {line} of {path} names {name!r}, but there is no file {path.parent / name}"
            )
        if len(found) > 1:
            raise CRWNError(
                f"line {line} of {path} names {name!r}, which could be {found[0]} or {found[1]}. "
                "Give paths from the table's folder."
            )
        if (first := seen.setdefault((task, found[0]), line)) != line:
            raise CRWNError(f"lines {first} and {line} of {path} both name {name!r}. Keep one.")
        entries.append(Entry(found[0], label, task, split))
    return entries


def with_splits_of_folders(entries: list[Entry], root: Path) -> list[Entry]:
    """Give the entries that have no split that of their folder, if any folder is one of held-out data."""
    folders = {os.path.dirname(entry.file) for entry in entries}  # noqa: PTH120
    levels = {folder: levels_of(folder, root) for folder in folders}
    known = splits_among({name for names in levels.values() for name in names})
    splits = {
        folder: next((known[name][0] for name in names if name in known), None)
        for folder, names in levels.items()
    }
    if not set(splits.values()) & {"train", None}:  # the user has chosen a table of these images
        return entries
    return [e._replace(split=e.split or splits[os.path.dirname(e.file)]) for e in entries]  # noqa: PTH120


def levels_of(folder: str | Path, root: Path) -> list[str]:
    """Return the names of the folders that lead from ``root`` to ``folder``."""
    return [plain_name(name) for name in Path(os.path.relpath(folder or ".", root)).parts if name != ".."]


def _file_at(folder: Path, name: str) -> list[str]:
    # A name with accents may have been typed in another Unicode form than its file has.
    spellings: Iterable[str] = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    places = (os.path.normpath(folder / spelling) for spelling in spellings)
    return [file] if (file := next(filter(os.path.isfile, places), None)) else []


def _nearest(files: list[str], table: Path, split: str | None) -> list[str]:
    """Among files of one name, prefer those below the table's folder, and then those of its split."""
    if len(files) > 1:
        files = [file for file in files if not os.path.relpath(file, table.parent).startswith("..")] or files
        if split := split or split_named(table.stem):
            files = [
                file for file in files if split in map(split_named, levels_of(file, table.parent)[:-1])
            ] or files
    return files
