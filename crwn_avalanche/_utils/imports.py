"""Faster imports of torch, Avalanche and Lightning."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


def gc_seldom() -> None:
    """Collect garbage seldom, and not at exit, in a command whose imports come while it works."""
    if "torch" not in sys.modules:
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)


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
        atexit.register(gc.unfreeze)  # or a solver that Avalanche imports prints 170 lines of leaks at exit
