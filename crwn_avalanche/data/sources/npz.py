"""Tasks from ``.npz`` files, whose inputs stay on disk and are read row by row."""

import contextlib
import math
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.data.images import find_files, natural_key, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import SplitsByTask, Subset, reads, select_tasks
from crwn_avalanche.data.sources.arrays import ArraySource, as_labels
from crwn_avalanche.data.splits import SPLIT_NAMES, could_tell_splits, names_splits

_ROLES = {
    **dict.fromkeys(("x", "images", "inputs", "data", "features"), "x"),
    **dict.fromkeys(("y", "labels", "targets"), "y"),
    **dict.fromkeys(("t", "task", "tasks"), "task"),
}
_EXPECTED = "Name the arrays x and y, or x_train, y_train, x_test and y_test."


class _StoredArray:
    """One array of an archive. A memory map would do, but its pages count as the process's memory."""

    def __init__(self, archive: zipfile.ZipFile, path: Path, key: str) -> None:
        member = archive.getinfo(f"{key}.npy")
        self.where = f"{key!r} in {path}"
        with archive.open(member) as stream:
            short = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
            self.shape, self.by_column, self.dtype = read(stream)
            if self.dtype.hasobject:
                raise CRWNError(
                    f"{self.where} holds Python objects, which are never unpickled. "
                    "Save it as numbers, or as text with .astype(str)."
                )
            self.size = math.prod(self.shape) * self.dtype.itemsize
            if self.size > member.file_size - stream.tell():
                raise CRWNError(f"{self.where} is shorter than its shape {self.shape} needs")
            if member.compress_type == zipfile.ZIP_STORED:
                self.path, self.start = path.resolve(), _data_offset(path, member) + stream.tell()
                while stream.read(2**20):  # zipfile tests the checksum at the end
                    pass
            else:
                self.path, self.start = self._temporary_file(), 0
                with self.path.open("wb") as unpacked:
                    shutil.copyfileobj(stream, unpacked)

    def _temporary_file(self) -> Path:
        if self.size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise CRWNError(
                f"{self.where} unpacks to {self.size / 2**30:,.1f} GiB, more than the temporary folder "
                "has free. Save it with numpy.savez, which needs no unpacking, or set TMPDIR."
            )
        handle, name = tempfile.mkstemp(prefix="crwn-")
        os.close(handle)
        weakref.finalize(self, _remove, Path(name), os.getpid())
        return Path(name)

    def load(self) -> np.ndarray:
        check_memory(self.where, self.size)
        values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.start)
        return values.reshape(self.shape, order="F" if self.by_column else "C")

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        row_size = self.size // self.shape[0]
        batch = np.empty((len(rows), row_size), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for target, row in zip(batch, rows.tolist(), strict=True):
                file.seek(self.start + row * row_size)
                if file.readinto(target.data) != row_size:
                    raise CRWNError(f"{self.where} changed while it was in use")
        return batch.view(self.dtype).reshape(len(rows), *self.shape[1:])


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a loader's forked worker must leave it to the others
        path.unlink(missing_ok=True)


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """Return where a member's bytes begin: after 30 bytes that end in the lengths of two more fields."""
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


@reads("npz", lambda given: isinstance(given, Path) and given.is_file(), last=True)
def read_npz(path: Path, options: Options) -> SplitsByTask:
    """Read the tasks of a file, or of all the files in a folder. A file without task labels is one task."""
    files = find_files(path, frozenset({".npz"})) if path.is_dir() else [path]
    if not files:
        raise CRWNError(f"there are no .npz files in {path}")
    tasks: SplitsByTask = {}
    for file in files:
        if file.stem.lower() in SPLIT_NAMES:
            raise CRWNError(
                f"{file} would be a task called {file.stem!r}. Put a task's splits in one file. {_EXPECTED}"
            )
        with _reading(file):
            found = _read_file(file, options)
        if repeated := tasks.keys() & found.keys():
            raise CRWNError(f"{file} holds the task {min(repeated)!r}, and so does an earlier file")
        tasks.update(found)
    return {name: tasks[name] for name in select_tasks(sorted(tasks, key=natural_key), options.task_order)}


def read_one(path: Path, options: Options) -> SplitsByTask:
    """Read a file that the user has picked for one purpose, so that it may be called ``train`` or ``test``."""
    with _reading(path):
        tasks = _read_file(path, options)
    return {name: tasks[name] for name in select_tasks(sorted(tasks, key=natural_key), options.task_order)}


def read_inputs(path: Path) -> Any:
    """Return the one array of inputs in a file, whose rows are read by indexing it. Labels are ignored."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        inputs = keys if len(keys) == 1 else [key for key in keys if _role_of(key) == "x"]
        if len(inputs) != 1:
            raise CRWNError(f"{path} must have one array of inputs, called x, but it has the arrays {keys}")
        array = _StoredArray(archive, path, inputs[0])
        return np.atleast_2d(array.load()) if array.by_column or len(array.shape) < 2 else array


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CRWNError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise CRWNError(f"cannot read {path} as an .npz file: {error}") from None


def _role_of(key: str) -> str | None:
    return _ROLES.get("_".join(word for word in key.lower().split("_") if word not in SPLIT_NAMES))


def _read_file(path: Path, options: Options) -> SplitsByTask:
    name = plain_name(path.stem)
    tasks: SplitsByTask = {}
    with zipfile.ZipFile(path) as archive:
        for split, keys in _sort_keys(archive, path, options).items():
            arrays = {role: _StoredArray(archive, path, key) for role, key in keys.items()}
            inputs = arrays["x"]
            # An array in Fortran order has no rows on disk.
            values = inputs.load() if inputs.by_column else inputs
            labels = as_labels(arrays["y"].load(), arrays["y"].where)
            subset = Subset.whole(ArraySource(values, labels, options, inputs.where))
            if "task" not in arrays:
                tasks.setdefault(name, {})[split] = subset
                continue
            owners = as_labels(arrays["task"].load(), arrays["task"].where)
            if len(owners) != len(labels):
                raise CRWNError(f"{arrays['task'].where} has {len(owners)} values for {len(labels)} inputs")
            for owner in np.unique(owners):
                tasks.setdefault(str(owner), {})[split] = subset.only(owners == owner)
    return tasks


def _sort_keys(archive: zipfile.ZipFile, path: Path, options: Options) -> dict[str, dict[str, str]]:
    """Sort the archive's keys by split and role. ``x_train`` and ``train_images`` mean the same."""
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    splits: dict[str, dict[str, str]] = {}
    left_out = []
    for key in keys:
        words = key.lower().split("_")
        split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
        if (role := _role_of(key)) is None:
            left_out.append(key)
        elif (other := splits.setdefault(split, {}).setdefault(role, key)) != key:
            raise CRWNError(f"{path} has both {other!r} and {key!r}, which mean the same. Keep one.")
    if "train" not in splits or any(not {"x", "y"} <= roles.keys() for roles in splits.values()):
        raise CRWNError(f"{path} lacks inputs or labels: it has the arrays {keys}. {_EXPECTED}")
    if len({"task" in roles for roles in splits.values()}) > 1:
        raise CRWNError(f"{path} names the tasks of some splits only: it has the arrays {keys}")
    for key in left_out:
        if options.infer_splits and _may_tell_splits(archive, path, key):
            raise CRWNError(
                f"the array {key!r} in {path} may say which examples are held out. Save each split as arrays of "
                "its own, such as x_train and x_test, or set infer_splits to false."
            )
    return splits


def _may_tell_splits(archive: zipfile.ZipFile, path: Path, key: str) -> bool:
    if could_tell_splits(key):
        return True
    with contextlib.suppress(CRWNError):  # such as an array of objects, which is never read
        array = _StoredArray(archive, path, key)
        return array.dtype.kind in "SU" and names_splits(array.load().astype(str).ravel().tolist())
    return False
