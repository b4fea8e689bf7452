"""The plot of a search."""

import itertools
import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from crwn_avalanche.experiments.config.space import Range
from crwn_avalanche.experiments.tune.search import Search, Trial, shown
from crwn_avalanche.report import style

_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": style.BLUE},
    "pruned, on its tasks so far": {"marker": "o", "color": style.GREY, "markerfacecolor": "none"},
    "failed": {"marker": "x", "color": style.RED, "clip_on": False},
    "best": {"marker": "*", "color": style.ORANGE, "markersize": 13, "markeredgecolor": style.INK},
}


def trials_figure(search: Search) -> Figure:
    """Plot the accuracy of each trial against its number, and against its value for each key."""
    trials, best = search.finished, search.best
    kinds = {name: [t for t in trials if name.startswith(t.state)] for name in _MARKS}
    kinds["best"] = [best] if best else []
    columns, rows = 2, math.ceil((1 + len(search.space)) / 2)
    figure = Figure(figsize=(1.6 * style.WIDTH, 0.8 + 2.7 * rows), layout="constrained", facecolor="white")
    figure.suptitle(f"Trials of {style.shorten(search.name, 60)}", weight="bold", **style.literal())
    progress = figure.add_subplot(rows, columns, 1)
    so_far = itertools.accumulate((100 * (trial.accuracy or 0) for trial in trials), max)
    progress.step([t.number for t in trials], [top or math.nan for top in so_far], style.ORANGE, where="post")
    progress.xaxis.set_major_locator(MaxNLocator(integer=True))
    _mark(progress, "trial", kinds, {trial.number: trial.number for trial in trials})
    for place, (key, values) in enumerate(search.space.items(), 2):
        axes = figure.add_subplot(rows, columns, place, sharey=progress)
        if isinstance(values, Range):
            axes.set_xscale("log" if values.log else "linear")
            # The config's own value may be a word, such as `auto`, which has no place on this axis.
            places = {t.number: t.values[key] for t in trials if t.values[key] in values}
        else:
            style.name_ticks(axes.xaxis, [shown(choice) for choice in values])
            places = {t.number: values.index(t.values[key]) for t in trials if t.values[key] in values}
        _mark(axes, key, kinds, places)
    figure.legend(*progress.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _mark(axes: Axes, title: str, kinds: dict[str, list[Trial]], places: dict[int, float]) -> None:
    axes.set_xlabel(style.shorten(title, 44), **style.literal())
    axes.set_ylabel("validation accuracy, %")
    axes.spines[["top", "right"]].set_visible(False)
    for name, trials in kinds.items():
        if drawn := [trial for trial in trials if trial.number in places]:
            heights = [100 * trial.scores[-1][1] if trial.scores else 0 for trial in drawn]
            # A failure has no score, so it sits on the axis, wherever that lies.
            on_axis: dict[str, Any] = {"transform": axes.get_xaxis_transform()} if name == "failed" else {}
            axes.plot(
                [places[t.number] for t in drawn], heights, ls="", label=name, **_MARKS[name], **on_axis
            )
