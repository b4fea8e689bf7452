"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: os.PathLike | str) -> Path:
    """As in a shell, ``~name`` is an ordinary name unless there is such a user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises instead)
