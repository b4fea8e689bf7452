"""One writer at a time for a folder and its checkpoint. Needs no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path


def checkpoint_folder(folder: str | Path) -> Path:
    """Return where the checkpoint of ``folder`` lies: in ``checkpoint/``, unless that is what was named."""
    folder = user_path(folder).absolute()
    return folder if (folder / "checkpoint.json").exists() else folder / "checkpoint"


@contextlib.contextmanager
def write_lock(folder: str | Path) -> Iterator[None]:
    """Hold the right to write ``folder``, or raise if someone else has it.

    All names of one checkpoint (its run's folder, its own, a link to either) lead to one lock file. The system
    frees the lock when its process ends, however that happens.
    """
    checkpoint = checkpoint_folder(folder).resolve()
    file = (checkpoint.parent if checkpoint.name == "checkpoint" else checkpoint) / ".lock"
    for path in (file, checkpoint / "tensors"):
        if path.is_symlink():
            raise CRWNError(f"{path} leads elsewhere through a link: put what it points to in its place")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(file, timeout=0).acquire()
    except filelock.Timeout:
        raise CRWNError(
            f"another run is writing {folder}, or another update: wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise CRWNError(f"cannot write {folder}: {error.strerror}") from None
    with lock:
        yield
