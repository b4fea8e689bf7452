"""Faster imports of torch, Avalanche and Lightning."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection during a command's imports, and exempt what they created from later collections.

    The libraries create a million objects that live as long as the process, and every full collection visits them.
    """
    if "torch" in sys.modules:  # a larger program, whose garbage must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
