"""Figures of what ``crwn_avalanche.analysis`` returns. Each function gives a matplotlib ``Figure``."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from crwn_avalanche.analysis import ContextMatrix, Phylogeny, Reconstruction, Similarity, TaskMap
from crwn_avalanche.report import style
from crwn_avalanche.report.figures import draw_matrix

_PAIRS = {
    "task": ("intra: same task, other class", "inter: same class, other task"),
    "class": ("intra: same class", "inter: other class"),
}
_BINS_A_BAR = 40


def similarity_figure(similarity: Similarity, by: str = "task") -> Figure:
    """Draw the two histograms of ``task_similarity``, or with ``by="class"`` of ``class_similarity``."""
    title = f"Separation by {by}: {similarity.separation:.3f}"
    figure, axes = style.new_axes(3.8, title, "cosine between two representations", "share of pairs (%)")
    edges = similarity.edges[::_BINS_A_BAR]
    bars = [counts.reshape(-1, _BINS_A_BAR).sum(1) for counts in (similarity.intra, similarity.inter)]
    handles = []
    for counts, colour in zip(bars, (style.BLUE, style.ORANGE), strict=True):
        shares = 100 * counts / counts.sum()
        handles.append(axes.stairs(shares, edges, fill=True, color=colour, alpha=0.6))
        axes.stairs(shares, edges, color=colour, linewidth=1)
    axes.set_xlim(min(edges[np.flatnonzero(bars[0] + bars[1])[0]], 0), 1)
    style.legend_below(figure, handles, _PAIRS[by])
    return figure


def context_matrix_figure(
    matrix: ContextMatrix, title: str = "Cosine between task vectors", *, stretch: bool = False
) -> Figure:
    """Draw the cosines between tasks: red is alike, white unrelated and blue opposite.

    The colours run from -1 to 1. With ``stretch`` they end at the strongest pair and leave out the diagonal,
    which shows a faint pattern too.
    """
    figure, axes = style.new_axes(4.6, title)
    cosines, limit = matrix.cosines, 1.0
    if stretch and len(cosines) > 1:
        cosines = np.where(np.eye(len(cosines), dtype=bool), np.nan, cosines)
        limit = max(np.abs(matrix.pairs).max(), 0.05)
    draw_matrix(axes, cosines, matrix.names, matrix.names, "RdBu_r", -limit, limit, 2)
    return figure


def task_map_figure(chart: TaskMap) -> Figure:
    """Draw a point for each task, from dark to light in the order of learning."""
    x, y = (f"axis {n} ({share:.0%} of the spread)" for n, share in enumerate(chart.explained, 1))
    figure, axes = style.new_axes(4.6, "Map of the tasks", x, y)
    colours = colormaps["viridis"](np.linspace(0, 0.95, len(chart.points)))
    size = 46 if len(chart.points) <= 60 else 12
    axes.scatter(
        chart.points[:, 0], chart.points[:, 1], size, colours, edgecolors="white", linewidths=size / 80
    )
    low, high = chart.points.min(0), chart.points.max(0)
    reach = max(0.66 * (high - low).max(), 0.01)
    axes.update_datalim([(low + high) / 2 - reach, (low + high) / 2 + reach])
    axes.margins(0)
    axes.set_aspect("equal", adjustable="datalim")
    axes.locator_params(nbins=5)
    style.label_points(figure, axes, chart.points, chart.names)
    return figure


def tree_figure(tree: Phylogeny) -> Figure:
    """Draw the dendrogram, with its leaves in the order of the sorted matrix."""
    count = len(tree.order)
    figure, axes = style.new_axes(
        float(np.clip(1.2 + 0.42 * count, 2.6, 4.6 if count < 24 else 6.2)), "Tree of the tasks"
    )
    # Drawn from the linkage, since scipy's dendrogram imports pyplot and recurses once for each level.
    nodes = {row: (0.0, float(place)) for place, row in enumerate(tree.order)}
    brackets = []
    for number, (left, right, height, _) in enumerate(tree.linkage, count):
        first, second = nodes[int(left)], nodes[int(right)]
        brackets.append([first, (height, first[1]), (height, second[1]), second])
        nodes[number] = (height, (first[1] + second[1]) / 2)
    axes.add_collection(LineCollection(brackets, colors=style.BLUE, linewidths=1.6 if count <= 60 else 0.6))
    # Where all tasks are far apart, an axis from zero would press the joins into its last tenth.
    lowest, highest = tree.linkage[:, 2].min(), tree.linkage[:, 2].max()
    start = max(lowest - max(highest - lowest, 0.05), 0)
    axes.set(xlim=(start, start + max(1.04 * (highest - start), 0.01)), ylim=(count - 0.5, -0.5))
    axes.set_xlabel("distance at the join (1 − cosine)")
    # Left to itself, the axis chooses other ticks after the layout, and the last may stick out of the figure.
    axes.locator_params(axis="x", nbins=4)
    style.name_ticks(axes.yaxis, tree.sorted_matrix.names, room=36)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color=style.FAINT)
    return figure


def reconstruction_figure(result: Reconstruction, rows: Sequence[int], classes: dict[int, str]) -> Figure:
    """Draw each version of the reconstructions of ``classes`` (number: name) on the tasks in ``rows``."""
    shown = _versions(result)
    columns = [(row, target) for target in classes for row in rows]
    room = 54 // len(columns) - 1
    titles = [
        f"{style.shorten(classes[target], room)}\n{style.shorten(result.names[row], room)}"
        for row, target in columns
    ]
    grid = [[images[column] for column in columns] for images in shown.values()]
    return _mosaic(grid, list(shown), titles, "Reconstructions")


def all_classes_figure(result: Reconstruction, rows: Sequence[int], classes: dict[int, str]) -> Figure:
    """Draw reconstructions by task (rows) and class (columns), denoised if there was data for that."""
    images = _versions(result).get("noise\nremoved", result.paper)
    title = "By task and class, " + ("the paper's way" if result.denoised is None else "noise removed")
    grid = [[images[row, target] for target in classes] for row in rows]
    names = [style.shorten(result.names[row], 16) for row in rows]
    return _mosaic(grid, names, [style.shorten(name, 16) for name in classes.values()], title, turn=True)


def _versions(result: Reconstruction) -> dict[str, np.ndarray]:
    versions = {"paper's way": result.paper}
    if result.mean_inputs is not None:
        versions["noise\nremoved"] = result.mean_inputs + result.denoised
        versions["class mean"] = result.mean_inputs + result.class_means
    return versions


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) in (2, 3) and min(shape[-2:]) > 1


def _mosaic(
    grid: Sequence[Sequence[np.ndarray]], rows: list[str], columns: list[str], title: str, turn: bool = False
) -> Figure:
    """Draw all tiles as one image, since an axes for each would take seconds to lay out."""
    tiles = np.array([[_tile(image) for image in row] for row in grid])
    height, width = tiles.shape[2:4]
    canvas = tiles.transpose(0, 2, 1, 3, 4).reshape(len(rows) * height, len(columns) * width, 3)
    turn = turn and len(columns) * (max(map(style.breadth, columns)) + 1) > 42
    tall = min(4.2 / len(columns), 1.2) * height / width * len(rows)
    figure, axes = style.new_axes(min(tall, 6) + (1.9 if turn else 0.9), title)
    axes.imshow(canvas, interpolation="nearest")
    _name_tiles(axes, rows, columns, height, width, turn)
    return figure


def _name_tiles(axes: Axes, rows: list[str], columns: list[str], height: int, width: int, turn: bool) -> None:
    centres = (np.arange(len(columns)) + 0.5) * width - 0.5
    axes.set_xticks(centres, columns, rotation=90 if turn else 0, **style.literal())
    axes.set_yticks((np.arange(len(rows)) + 0.5) * height - 0.5, rows, **style.literal())
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _tile(image: np.ndarray) -> np.ndarray:
    """Return an image as ``(height, width, 3)`` with a white rim, and a contrast that ignores outliers."""
    image = image.reshape(-1, *image.shape[-2:])
    image = image if len(image) == 3 else image.mean(0, keepdims=True).repeat(3, 0)
    colours = np.full((*image.shape[1:], 3), 0.92)
    if np.isfinite(image).all():
        low, high = np.quantile(image, (0.05, 0.995))
        colours = ((image - low) / max(high - low, 1e-30)).clip(0, 1).transpose(1, 2, 0)
    rim = max(round(min(image.shape[1:]) / 28), 1)
    return np.pad(colours, ((rim, rim), (rim, rim), (0, 0)), constant_values=1)
