"""Continual learning with fixed random weights and one small context per task.

Names are imported on first use, so that ``crwn --help`` needs no torch and ``load`` no Avalanche.
"""

import lazy_loader

__version__ = "0.2.0"

_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_package = lazy_loader.attach(__name__, ["analysis", "report", "testing"])[0]


def __getattr__(name: str) -> object:
    return _name(name) if name in __all__ else _package(name)
