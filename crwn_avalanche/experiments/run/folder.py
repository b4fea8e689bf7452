"""Naming, locking and clearing the folder of a run. Needs no torch."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.config import SECTIONS, Config
from crwn_avalanche.experiments.config.yaml_file import read_yaml
from crwn_avalanche.experiments.run.outputs import inside, own_outputs
from crwn_avalanche.storage.lock import write_lock

EVENTS_SUFFIX = ".crwn"
_FILES = ("config.yaml", "results.json", "accuracy.csv", "comparison.json", "search.json")
_CONTENTS = (*_FILES, "checkpoint", "tensorboard", "report.html", "figures")
_JOURNALS = f"checkpoint/journal-{'[0-9a-f]' * 8}.jsonl"
_EMBEDDINGS = f"tensorboard/{'[0-9]' * 5}/contexts"
# In the order of removal, such that a folder cleared halfway is a run that has not begun.
_PROGRESS = (
    *("results.json", "accuracy.csv", "checkpoint/checkpoint.json", _JOURNALS),
    f"checkpoint/tensors/{'[0-9a-f]' * 32}.safetensors",
    *("tensorboard/projector_config.pbtxt", f"{_EMBEDDINGS}/tensors.tsv", f"{_EMBEDDINGS}/metadata.tsv"),
)


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] or "run"


def default_folder(config: Config, resume: bool, overwrite: bool) -> Path:
    """Return the first free one of ``runs/NAME``, ``runs/NAME-2``, ..., or to resume or overwrite the last used."""
    *taken, free = _numbered(config.name)
    ours = [folder for folder in taken if run_name(folder) == config.name]
    return ours[-1] if ours and (resume or overwrite) else free


def _numbered(name: str) -> list[Path]:
    folders = [Path("runs", folder_name(name))]
    while holds_run(folders[-1]):
        folders.append(Path("runs", f"{folder_name(name)}-{len(folders) + 1}"))
    return folders


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _CONTENTS)


def run_name(folder: Path) -> str | None:
    """Return the name of the folder's run, or None: without a complete config, its files are someone else's."""
    with contextlib.suppress(CRWNError, OSError):
        stored = read_yaml(folder / "config.yaml")
        if {"name", "format_version", "published_deviation", *SECTIONS} <= stored.keys():
            return stored["name"]
    return None


def check_free(folder: Path, *, or_run: bool = False) -> None:
    """Refuse a folder with files under a run's names, or with ``or_run`` only if they are not a run's."""
    taken = [folder / name for name in _CONTENTS if (folder / name).exists()]
    if taken and run_name(folder) is None:
        raise CRWNError(
            f"{taken[0]} is in the way, and is no part of a run: move it, or choose another --out"
        )
    if taken and not or_run:
        raise CRWNError(
            f"{folder} already holds a run. Continue it with --resume, replace it with --overwrite, or choose "
            "another --out."
        )


def own_events(folder: Path) -> list[Path]:
    """Return the run's event files. Those of release 0.1 lack the suffix, but the journal names them."""
    journals = "".join(path.read_text("latin-1") for path in folder.glob(_JOURNALS))
    found = sorted(folder.glob("tensorboard/events.out.tfevents.*"))
    return [path for path in found if path.suffix == EVENTS_SUFFIX or f'"{path.name}"' in journals]


def _own_files(folder: Path) -> list[Path]:
    found = [*(path for pattern in _PROGRESS for path in folder.glob(pattern)), *own_events(folder)]
    return [inside(folder, path.relative_to(folder)) for path in found]


def clear(folder: Path) -> None:
    """Remove what the run wrote and nothing else. Its config stays until the next run replaces it."""
    check_free(folder, or_run=True)
    for path in [*_own_files(folder), *(folder / name for name in own_outputs(folder))]:
        path.unlink()
        with contextlib.suppress(OSError):  # at the first folder that is not empty
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the right to write a run's folder, none of whose files may lead elsewhere."""
    for name in (*_FILES, "checkpoint/tensors", "tensorboard"):
        inside(folder, name)
    _own_files(folder)
    str(folder).encode()  # TensorBoard cannot write where this fails
    with write_lock(folder):
        yield
