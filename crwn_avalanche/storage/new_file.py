"""Writing a file that the user named, without losing one that is there."""

from collections.abc import Callable
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.storage.files import write_atomically


def write_new(path: Path, content: Callable[[], bytes], *, overwrite: bool) -> None:
    """Write all of ``content()`` or nothing. A name that is taken is refused before the content is made."""
    path = user_path(path)
    if path.is_dir():
        raise CRWNError(f"{path} is a folder: name a file to write")
    if path.exists() and not overwrite:
        raise CRWNError(
            f"{path} exists. Choose another name, or pass --overwrite (in Python, overwrite=True)."
        )
    made = content()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, made)
    except OSError as error:
        raise CRWNError(f"cannot write {path}: {error}") from None
