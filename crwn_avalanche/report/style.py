"""What all figures share: size, colours, and labels that stay text and keep out of each other's way."""

import functools
import io
import math
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
# Three more colours follow it, for comparisons of many methods.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, FAINT = "#1F2933", "#66727F", "#E9ECEF"
_COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, INK, "#882255", "#999933", "#8C8C8C")
_MARKERS = "os^DvPX"

WIDTH = 5.2  # inches: still legible when a phone shows it at 340 pixels
DPI = 170
_LONGEST_NAME = 24
_WIDER_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode MS")


def new_axes(height: float, title: str, x: str = "", y: str = "") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height), dpi=100, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot()
    figure.suptitle(shorten(title, 48), x=0.015, ha="left", size=11, weight="bold", color=INK, **literal())
    axes.set_xlabel(x, color=INK)
    axes.set_ylabel(y, color=INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=INK, labelsize=9)
    axes.set_axisbelow(True)
    return figure, axes


def series_style(number: int) -> dict[str, Any]:
    """Return a colour and a marker, which together tell 70 series apart."""
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


@functools.cache
def literal() -> dict[str, Any]:
    """Return text properties for what users wrote: ``$`` starts no formula, and other scripts find a font."""
    installed = {font.name for font in fontManager.ttflist}
    family = ["DejaVu Sans", *(name for name in _WIDER_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": family}


def breadth(text: str) -> float:
    """Return about how many lower-case letters would fill the same room."""
    wide = sum(letter in "MWmw@%<>=+#" or unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + 0.7 * wide + 0.2 * sum(map(str.isupper, text))


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def shorten(name: str, longest: int = _LONGEST_NAME) -> str:
    """Shorten a name to one line. The middle goes, since names tend to differ at their ends."""
    text = name = one_line(name)
    half = min(len(name), longest) // 2
    while breadth(text) > longest and half >= 0:
        text, half = f"{name[:half]}…{name[len(name) - half :]}", half - 1
    return text


def name_ticks(axis: Axis, names: Sequence[str], room: int = 18) -> None:
    """Put names at 0, 1, 2, ...: all of them, or every n-th if there are more than ``room``."""
    positions = range(0, len(names), math.ceil(len(names) / room))
    labels = [shorten(names[position]) for position in positions]
    turned: dict[str, Any] = {}
    if axis.axis_name == "x" and len(labels) * (max(map(breadth, labels)) + 1) > 32:  # type: ignore[attr-defined]
        turned = {"rotation": 90}
    axis.set_ticks(positions, labels, fontsize=9 if len(labels) <= 20 else 8, **turned, **literal())


def legend_height(names: Sequence[str]) -> float:
    """Return the inches that ``legend_below`` takes."""
    return 0.2 * math.ceil(len(names) / _columns(names))


def _columns(names: Sequence[str]) -> int:
    return 3 if max(map(breadth, names)) <= 16 else 2


def legend_below(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # The names go in afterwards because matplotlib drops those that start with an underscore.
    legend = figure.legend(
        handles,
        ["-"] * len(names),
        loc="outside lower center",
        ncols=_columns(names),
        frameon=False,
        fontsize=9,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=shorten(name, 30), color=INK, **literal())


def label_points(figure: Figure, axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Name each point on a free side of it, outwards first. A name with no room is left out.

    This fixes the layout, so it is the last thing done to a figure.
    """
    with _quiet_fonts():
        _settle(figure)
        axes.apply_aspect()
        pixels, to_data = axes.transData.transform(points), axes.transData.inverted().transform
        taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in pixels]
        frame = axes.get_window_extent()
        for row in range(0, len(names), 1 if len(names) <= 40 else math.ceil(len(names) / 24)):
            text = axes.text(0, 0, shorten(names[row]), size=8.5, color=INK, ha="center", va="center")
            text.set(**literal())
            size = np.add(text.get_window_extent().size, 3)
            for anchor, box, far in _places(pixels[row], pixels[row] - pixels.mean(0), size):
                leader = Bbox([np.minimum(pixels[row], anchor), np.maximum(pixels[row], anchor)])
                if frame.count_contains(box.corners()) < 4 or box.count_overlaps(taken):
                    continue
                if far and leader.padded(0.5).count_overlaps(taken[len(pixels) :]):
                    continue
                taken.append(box)
                text.set_position(tuple(to_data(box.corners().mean(0))))
                if far:
                    line = np.array([points[row], to_data(anchor)]).T
                    axes.add_artist(Line2D(*line, color=GREY, linewidth=0.6, zorder=0.9))
                    taken.append(leader.padded(0.5))
                break
            else:
                text.remove()


def _places(point: np.ndarray, outward: np.ndarray, size: np.ndarray) -> Iterator[tuple[Any, Bbox, bool]]:
    """Yield boxes of this size round a point, in pixels: where each touches, and whether it needs a line."""
    sides = [np.array([x, y]) for x in (1, 0, -1) for y in (1, 0, -1) if x or y]
    sides.sort(key=lambda side: -(outward @ side) / math.hypot(*side))
    for distance, choices in (7, sides[:3]), (7, sides[:2:-1]), (20, sides), (36, sides):
        for side in choices:
            anchor = point + distance * side / math.hypot(*side)
            yield anchor, Bbox.from_bounds(*(anchor + (side - 1) * size / 2), *size), distance > 7


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as ``png`` or ``pdf``, without a date, so that the same figure gives the same bytes.

    A PDF is for a paper, whose caption names it and whose publisher refuses Type 3 fonts. It takes the title off.
    """
    buffer = io.BytesIO()
    with _quiet_fonts(), rc_context({"pdf.fonttype": 42}):
        _settle(figure)
        if kind == "pdf":
            figure.suptitle("").set_visible(False)
            figure.savefig(
                buffer,
                format=kind,
                dpi=DPI,
                metadata={"CreationDate": None},
                bbox_inches="tight",
                pad_inches=0.02,
            )
        else:
            figure.savefig(buffer, format=kind, dpi=DPI)
    return buffer.getvalue()


def to_pixels(figure: Figure) -> np.ndarray:
    """Return the figure as ``(3, height, width)`` bytes for ``SummaryWriter.add_image``."""
    canvas = FigureCanvasAgg(figure)
    with _quiet_fonts():
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].transpose(2, 0, 1).copy()


def _settle(figure: Figure) -> None:
    """Lay the figure out once. While it has a layout engine, even ``"none"``, each save would draw it twice."""
    if (engine := figure.get_layout_engine()) is not None:
        engine.execute(figure)
        with rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)


@contextmanager
def _quiet_fonts() -> Iterator[None]:
    """Silence matplotlib's warning for each letter that no font has, which it repeats at every drawing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield
