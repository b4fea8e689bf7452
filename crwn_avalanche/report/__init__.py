"""Figures, the HTML page, and their live versions in TensorBoard. Names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crwn_avalanche.report.callback import GeometryCallback
    from crwn_avalanche.report.page import write_report
    from crwn_avalanche.report.plugin import GeometryPlugin

_HOMES = {"GeometryCallback": "callback", "GeometryPlugin": "plugin", "write_report": "page"}
__all__ = ["GeometryCallback", "GeometryPlugin", "write_report"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
