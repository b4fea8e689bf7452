"""What all figures share: size, colours, and labels that stay text and keep out of each other's way."""

import functools
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.transforms import Bbox

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, FAINT = "#1F2933", "#66727F", "#E9ECEF"
_COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, INK)
_MARKERS = "os^Dv"

WIDTH = 5.2  # inches: still legible when a phone shows it at 340 pixels
DPI = 170
_LONGEST_NAME = 24
_WIDER_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode MS")


def new_figure(height: float, width: float = WIDTH) -> Figure:
    figure = Figure(figsize=(width, height), dpi=100, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def new_axes(height: float, title: str, x: str = "", y: str = "") -> tuple[Figure, Axes]:
    figure = new_figure(height)
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", color=INK, **literal())
    axes.set_xlabel(x, color=INK)
    axes.set_ylabel(y, color=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=INK, labelsize=9)
    axes.set_axisbelow(True)
    return figure, axes


def series_style(number: int) -> dict[str, Any]:
    """Colour and marker together tell 35 series apart."""
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


@functools.cache
def literal() -> dict[str, Any]:
    """Text properties for what users wrote: ``$`` starts no formula, and other scripts find a font."""
    installed = {font.name for font in fontManager.ttflist}
    family = ["DejaVu Sans", *(name for name in _WIDER_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": family}


def shorten(name: str, longest: int = _LONGEST_NAME) -> str:
    """One line that fits a figure. The middle goes, since names tend to differ at their ends."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    half = (longest - 1) // 2
    return name if len(name) <= longest else f"{name[:half]}…{name[-half:]}"


def name_ticks(axis: Axis, names: Sequence[str], room: int = 18) -> None:
    """Put names at 0, 1, 2, ...: all of them, or every n-th if there are more than ``room``."""
    positions = range(0, len(names), math.ceil(len(names) / room))
    labels = [shorten(names[position]) for position in positions]
    turned: dict[str, Any] = {}
    if axis.axis_name == "x" and len(labels) * (max(map(len, labels)) + 1) > 32:  # type: ignore[attr-defined]
        turned = {"rotation": 90}
    axis.set_ticks(positions, labels, fontsize=9 if len(labels) <= 20 else 8, **turned, **literal())


def legend_below(figure: Figure, handles: Sequence[Any], names: Sequence[str], columns: int = 2) -> None:
    # The names go in afterwards because matplotlib drops those that start with an underscore.
    legend = figure.legend(
        handles, ["-"] * len(names), loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=shorten(name, 64 // columns - 2), color=INK, **literal())


def label_points(figure: Figure, axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Name each point on a free side of it, outwards first. A name with no room is left out.

    This fixes the layout, so it is the last thing done to a figure.
    """
    with _quiet_fonts():
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        pixels = axes.transData.transform(points)
        taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in pixels]
        frame = axes.get_window_extent()
        for row in range(0, len(names), math.ceil(len(names) / 40)):
            outward = pixels[row] - pixels.mean(0)
            sides = [(x, y) for x in (1, 0, -1) for y in (1, 0, -1) if x or y]
            for x, y in sorted(sides, key=lambda side: -(outward @ side) / math.hypot(*side)):
                text = axes.annotate(
                    shorten(names[row]),
                    points[row],
                    xytext=(6 * x, 6 * y),
                    textcoords="offset points",
                    ha=("center", "left", "right")[x],
                    va=("center", "bottom", "top")[y],
                    fontsize=8.5,
                    color=INK,
                    **literal(),
                )
                box = text.get_window_extent().padded(1.5)
                if frame.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                    taken.append(box)
                    break
                text.remove()


def render(figure: Figure, kind: str) -> bytes:
    """The figure as ``png`` or ``pdf``, without a date, so that the same figure gives the same bytes."""
    buffer = io.BytesIO()
    with _quiet_fonts():
        figure.savefig(buffer, format=kind, dpi=DPI, metadata={"CreationDate": None} if kind == "pdf" else {})
    figure.set_layout_engine("none")  # the layout is the dearer half of drawing, and is now settled
    return buffer.getvalue()


def to_pixels(figure: Figure) -> np.ndarray:
    """The figure as ``(3, height, width)`` bytes for ``SummaryWriter.add_image``."""
    canvas = FigureCanvasAgg(figure)
    with _quiet_fonts():
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].transpose(2, 0, 1).copy()


@contextmanager
def _quiet_fonts() -> Iterator[None]:
    """matplotlib warns once for every letter that no font has, at every drawing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield
