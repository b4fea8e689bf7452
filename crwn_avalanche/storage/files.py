"""Files that are whole or absent, and that say which format they have."""

import json
import os
from pathlib import Path
from typing import Any

from crwn_avalanche.errors import CRWNError


def user_path(text: str | Path) -> Path:
    """As in a shell, ``~name`` is an ordinary name unless there is such a user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises instead)


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False, ensure_ascii=False) + "\n")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """A document whose ``format_version`` is at most ``newest``."""
    try:
        document = json.loads(path.read_bytes())
        version = int(document["format_version"])
    except FileNotFoundError:
        raise CRWNError(f"{path} does not exist") from None
    except (ValueError, KeyError, TypeError) as error:
        raise CRWNError(f"{path} is damaged ({type(error).__name__}: {error})") from None
    check_version(path, version, newest)
    return document


def check_version(path: Path | str, version: int, newest: int) -> None:
    if version > newest:
        raise CRWNError(
            f"{path} has format {version}, newer than this release reads ({newest}): upgrade crwn-avalanche"
        )
