"""Showing each warning once, as one line, and hiding the libraries' notices."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNWarning, warn
from crwn_avalanche._utils.text import printable

# These address the programmer who calls them, so the user of a command can fix nothing that they warn of.
_LIBRARIES = ("avalanche", "lightning", "torchmetrics", "huggingface_hub", "transformers", "timm")
# Lightning resets its top loggers when it is imported, but not these, which announce devices and processes.
_LOGGERS = ("lightning.fabric.utilities", "lightning.pytorch.utilities")
_HUB_SETTINGS = {"HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@contextlib.contextmanager
def plain_notices(speaks: Callable[[], bool]) -> Iterator[None]:
    """Print warnings as single lines, if ``speaks()``. With ``PYTHONWARNINGS`` or ``-W``, none is hidden."""
    said: set[str] = set()

    def show(
        message: Warning | str, category: type[Warning], filename: str, *more: Any, **named: Any
    ) -> None:
        line = printable(" ".join(str(message).splitlines()))
        if speaks() and line not in said and (sys.warnoptions or _concerns_the_user(category, filename)):
            said.add(line)
            print(f"crwn: warning: {line}", file=sys.stderr)

    with warnings.catch_warnings(), contextlib.ExitStack() as cleanup:
        warnings.showwarning = show
        if not sys.warnoptions:
            for logger in map(logging.getLogger, _LOGGERS):
                cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
            for name in _HUB_SETTINGS.keys() - os.environ.keys():
                cleanup.callback(os.environ.pop, name, None)
                os.environ[name] = _HUB_SETTINGS[name]
        yield


def mention_idle_gpu(chosen: str | None, used: Iterable[str] = ("cpu",)) -> None:
    """Say how to use a GPU that the command would leave idle, unless the user has ``chosen`` an accelerator."""
    import torch

    if chosen is None and set(used) == {"cpu"} and torch.cuda.is_available():
        warn("this runs on the CPU, although there is a GPU: pass --accelerator gpu to use it")


def _concerns_the_user(category: type[Warning], filename: str) -> bool:
    if issubclass(category, CRWNWarning):  # it may well point at a line of Avalanche, which called us
        return True
    folders = [folder for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    internal = any(map(Path(filename).is_relative_to, folders))
    return not internal and not issubclass(category, DeprecationWarning | FutureWarning)
