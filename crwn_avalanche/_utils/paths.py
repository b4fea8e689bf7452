"""Paths as users type them."""

import os
from pathlib import Path

import platformdirs


def user_path(text: os.PathLike | str) -> Path:
    """Expand ``~`` in a path. As in a shell, ``~name`` is an ordinary name unless there is such a user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises instead)


def cache_folder() -> Path:
    """Return the folder for downloads and stored features."""
    return user_path(os.environ.get("CRWN_CACHE") or platformdirs.user_cache_dir("crwn-avalanche"))
