"""The folder of a run: who may write it, and whether a config may continue it. Needs no torch."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from crwn_avalanche.errors import CRWNError, differences
from crwn_avalanche.experiment.config import SECTIONS, Config, read_run_config
from crwn_avalanche.experiment.yaml_file import read_yaml

# The config comes last: while it is there, a folder that is being cleared still counts as a run.
_CONTENTS = (
    "results.json",
    "accuracy.csv",
    "checkpoint",
    "tensorboard",
    "report.html",
    "figures",
    "config.yaml",
)
# These change where or how far a run goes, but not what it learns. The data is compared by its digest.
_FREE = (
    *("format_version", "name", "tasks", "data_root", "report", "published", "published_deviation"),
    *("accelerator", "devices", "num_nodes", "parallel"),
)


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] or "run"


def default_folder(name: str, existing: bool) -> Path:
    """``runs/NAME``, ``runs/NAME-2``, ...: the first free one, or with ``existing`` the last one in use."""
    folders = [Path("runs", folder_name(name))]
    while holds_run(folders[-1]):
        folders.append(Path("runs", f"{folder_name(name)}-{len(folders) + 1}"))
    return folders[-2] if existing and len(folders) > 1 else folders[-1]


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*_CONTENTS, "comparison.json"))


def _check_ours(folder: Path) -> None:
    """A run writes its config first and removes it last, so without that, the names are someone else's."""
    with contextlib.suppress(CRWNError, OSError):
        if {"format_version", "published_deviation", *SECTIONS} <= read_yaml(folder / "config.yaml").keys():
            return
    for name in (*_CONTENTS, "comparison.json"):
        if (folder / name).exists():
            raise CRWNError(
                f"{folder / name} is in the way, and is no part of a run: move it, or choose another --out"
            )


def check_free(folder: Path) -> None:
    if holds_run(folder):
        _check_ours(folder)
        raise CRWNError(
            f"{folder} already holds a run. Continue it with --resume, replace it with --overwrite, or choose "
            "another --out."
        )


def clear(folder: Path) -> None:
    """Remove the run, and nothing else that the folder holds."""
    _check_ours(folder)
    for path in (folder / name for name in _CONTENTS):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def check_continues(folder: Path, config: Config) -> None:
    """Refuse a complete ``config`` that is another experiment than the folder's."""
    old, new = (dataclasses.asdict(one) for one in (read_run_config(folder), config))
    for name in _FREE:
        del old[name], new[name]
    if changed := differences(old, new):
        raise CRWNError(f"{folder} holds a run with another config: {'; '.join(changed)}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock", timeout=0)
        lock.acquire()
    except filelock.Timeout:
        raise CRWNError(f"another run is writing {folder}: wait for it, or choose another --out") from None
    except OSError as error:
        raise CRWNError(f"cannot write {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()
