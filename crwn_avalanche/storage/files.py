"""Writing files atomically, and reading JSON files that have a format version."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, warn


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # were it a link, opening it would write elsewhere
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        try:
            partial.replace(path)
        except PermissionError:
            # On Windows a spreadsheet locks the file that it shows. Every CSV only repeats what JSON holds.
            if path.suffix != ".csv":
                raise
            warn(f"{path} is open in another program, so it was not brought up to date")
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def unless_damaged(path: Path) -> Iterator[None]:
    """Report an error in parsing the content of ``path`` as damage to that file."""
    try:
        yield
    except CRWNError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CRWNError(f"{path} is damaged ({type(error).__name__}: {error})") from None


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a document whose ``format_version`` is at most ``newest``."""
    if not path.exists():
        raise CRWNError(f"{path} does not exist")
    with unless_damaged(path):
        document = json.loads(path.read_bytes())
        check_version(path, int(document["format_version"]), newest)
    return document


def check_version(path: Path | str, version: int, newest: int) -> None:
    if version > newest:
        raise CRWNError(
            f"{path} has format {version}, newer than this release reads ({newest}): upgrade crwn-avalanche"
        )
