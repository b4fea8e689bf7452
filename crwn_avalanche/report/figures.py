"""Figures of accuracy and cost. Each function returns a matplotlib ``Figure`` and shows nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from crwn_avalanche.report import style

Matrix = Sequence[Sequence[float | None]]


def accuracy_matrix_figure(matrix: Matrix, task_names: Sequence[str]) -> Figure:
    """Draw the accuracy on each task (columns) after each task (rows). What was not measured (None) is grey."""
    figure, axes = style.new_axes(4.6, "Accuracy (%)", "tested on", "after learning")
    values = 100 * np.array(matrix, dtype=float)
    measured = values[np.isfinite(values)]
    # At least ten points of range, so that noise between tasks does not look like forgetting.
    low = min(10 * math.floor(measured.min() / 10), 90) if measured.size else 0
    rows, columns = task_names[: len(values)], task_names[: values.shape[1]]
    if 8 < len(columns) <= 12 and max(map(style.breadth, columns)) <= 8:  # whole numbers still fit
        draw_matrix(axes, values, rows, columns, "viridis", low, 100, 0, numbers=True)
    else:
        draw_matrix(axes, values, rows, columns, "viridis", low, 100, 1)
    return figure


def draw_matrix(
    axes: Axes,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    colours: str,
    low: float,
    high: float,
    decimals: int,
    numbers: bool = False,
) -> None:
    """Draw a heat map with names and a colour bar. It shows its numbers if it is small, or with ``numbers``."""
    scale = colormaps[colours].with_extremes(bad=style.FAINT)
    image = axes.imshow(values, cmap=scale, vmin=low, vmax=high, interpolation="nearest", aspect="auto")
    style.name_ticks(axes.xaxis, columns)
    style.name_ticks(axes.yaxis, rows)
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(image, ax=axes, fraction=0.05, pad=0.03, aspect=30)
    bar.outline.set_visible(False)  # type: ignore[operator]
    bar.ax.tick_params(color=style.GREY, labelcolor=style.INK, labelsize=9)
    if numbers or max(values.shape) <= (8 if max(map(style.breadth, rows)) <= 16 else 5):
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            dark = np.dot(scale((value - low) / (high - low))[:3], (0.3, 0.59, 0.11)) < 0.55
            text = f"{round(value, decimals) + 0.0:.{decimals}f}"
            size = 9 if len(values) <= 5 else 6.5 if decimals else 8
            axes.text(column, row, text, ha="center", va="center", size=size, color="w" if dark else "k")


def spread(seeds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the sample deviation of a curve with a row for each seed. One seed gives NaN."""
    rows = np.atleast_2d(np.array(seeds, dtype=float))
    return rows.mean(0), rows.std(0, ddof=1) if len(rows) > 1 else np.full(rows.shape[1], np.nan)


def curves_figure(
    curves: Mapping[str, Any],
    title: str,
    unit: str,
    positions: Mapping[str, Any] | None = None,
    task_names: Sequence[str] = (),
    across: str = "task, in the order of learning",
) -> Figure:
    """Plot named series over the number of tasks learned, or over each one's ``positions``. None leaves a gap.

    A series with a row for each seed gets a band. ``task_names`` replace the tasks' numbers if they fit side by side.
    """
    figure, axes = style.new_axes(4 + style.legend_height(list(curves)), title, across, unit)
    lines, ends = [], []
    for number, (name, values) in enumerate(curves.items()):
        y, deviation = spread(values)
        x = positions[name][: len(y)] if positions else np.arange(1, len(y) + 1)
        # With a few series, the first is the widest, so that it shows behind one that equals it.
        width = 3.2 if number == 0 and 1 < len(curves) <= 3 else 1.4
        size = 2.4 + width if np.isfinite(y).sum() <= 40 else 0
        look = style.series_style(number)
        lines += axes.plot(x, y, linewidth=width, markersize=size, **look)
        if np.isfinite(deviation).any():
            axes.fill_between(x, y - deviation, y + deviation, color=look["color"], alpha=0.18, linewidth=0)
        ends += [x[0], x[-1]]
    first, last = min(ends), max(ends)
    margin = max(0.025 * (last - first), 0.3)
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if task_names and len(task_names) * (max(map(style.breadth, task_names)) + 1) <= 54:
        names = [style.one_line(name) for name in task_names[:last]]
        axes.set_xticks(range(1, len(names) + 1), names, **style.literal())
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color=style.FAINT)
    if unit.endswith("(%)"):
        _percent_limits(axes)
    if len(curves) > 1:
        style.legend_below(figure, lines, list(curves))
    return figure


def cost_figure(
    points: Sequence[tuple[str, float, float, float | None]],
    unit: str = "bytes a task",
    title: str = "Accuracy against storage",
) -> Figure:
    """Plot accuracy against storage, from ``(name, bytes, accuracy, published accuracy or None)``."""
    names = [point[0] for point in points]
    figure, axes = style.new_axes(4 + style.legend_height([*names, ""]), title, unit, "final accuracy (%)")
    powers = [math.log10(size) for _, size, _, _ in points if size > 0]
    first, last = (math.floor(min(powers)), math.floor(max(powers)) + 1) if powers else (1, 0)
    steps = (1, 2, 5) if last - first < 3 else (1,)
    sizes = [step * 10.0**power for power in range(first, last + 1) for step in steps]
    ticks = {math.log10(size): format_bytes(size) for size in sizes}
    if len(powers) < len(points):
        ticks[first - 1] = "0"  # a logarithmic axis has no zero, so it gets a place of its own
    handles: list[Any] = []
    places = []
    for number, (_, size, accuracy, published) in enumerate(points):
        x, look = math.log10(size) if size > 0 else first - 1, style.series_style(number)
        handles += axes.plot(x, 100 * accuracy, linestyle="", markersize=7, zorder=3, **look)
        places.append((x, 100 * accuracy))
        if published is not None:
            axes.plot(x, 100 * published, markersize=10, markerfacecolor="none", **look)
    if any(point[3] is not None for point in points):
        handles.append(Line2D([], [], linestyle="", marker="o", markersize=9, mfc="none", color=style.GREY))
        names.append("hollow: published")
    low, high = min(x for x, _ in places), max(x for x, _ in places)
    margin = max(0.07 * (high - low), (0.8 - (high - low)) / 2)  # so that two ticks are in sight
    shown = [power for power in sorted(ticks) if low - margin <= power <= high + margin]
    shown = shown[:: math.ceil(len(shown) / 7) or 1]
    axes.set_xticks(shown, [ticks[power] for power in shown])
    axes.set_xlim(low - margin, high + margin)
    axes.grid(color=style.FAINT)
    _percent_limits(axes)
    style.legend_below(figure, handles, names)
    if len(points) > 1:
        style.label_points(figure, axes, np.array(places), names[: len(points)])
    return figure


def format_bytes(size: float) -> str:
    return EngFormatter("B", usetex=False, useMathText=False)(float(f"{size:.3g}"))


def _percent_limits(axes: Axes) -> None:
    """Show at least four points, and next to nothing outside 0 to 100."""
    low, high = axes.dataLim.intervaly
    if math.isfinite(low):
        margin = max((high - low) * 0.08, (4 - (high - low)) / 2)
        axes.set_ylim(max(low - margin, -margin / 3), min(high + margin, 100 + margin / 3))
