"""Figures of the classes that a class-incremental run confuses at its end."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche.experiments.compare.comparison import Row
from crwn_avalanche.experiments.pages.gallery import Card, Gallery, Section
from crwn_avalanche.report import style
from crwn_avalanche.report.figures import draw_matrix

_SHOWN = 15
_TITLE = "Classes"


@dataclasses.dataclass
class Confusion:
    """A confusion matrix by the names of the classes, summed over some runs.

    Attributes:
        counts: How many images each pair ``(true, predicted)`` has.
        sizes: How many images each true class has.
    """

    counts: Counter[tuple[str, str]]
    sizes: Counter[str]

    @classmethod
    def of(cls, runs: Sequence[Mapping[str, Any]]) -> "Confusion":
        summed = cls(Counter(), Counter())
        for run in runs:
            if not (stored := run.get("confusion")):
                raise NotApplicable("the run is unfinished, or was made before mistakes were recorded")
            try:
                names = dict(enumerate(map(str, stored["classes"])))
                for true, predicted, count in stored["counts"]:
                    summed.counts[names[true], names[predicted]] += int(count)
                    summed.sizes[names[true]] += int(count)
            except (KeyError, TypeError, ValueError):
                raise NotApplicable("the key confusion of results.json is damaged") from None
        return summed

    def share(self, true: str, predicted: str) -> float:
        """Return the share of the images of ``true`` that were taken for ``predicted``; NaN if it has none."""
        return self.counts[true, predicted] / self.sizes[true] if self.sizes[true] else np.nan

    def mistakes(self) -> list[tuple[str, str]]:
        """Return the confused pairs, from the largest share of the true class to the smallest."""
        return sorted((pair for pair in self.counts if pair[0] != pair[1]), key=lambda p: -self.share(*p))


def run_section(results: Mapping[str, Any], gallery: Gallery) -> Section:
    section = Section(_TITLE, "The mistakes on the test images, after the last task.")
    with section.unless_inapplicable("No confused classes"):
        confusion = Confusion.of([results])
        if not confusion.mistakes():
            raise NotApplicable("every image was classified correctly")
        section.cards += [_pairs_card(confusion, gallery), _hardest_card(confusion, gallery)]
    return section


def comparison_section(rows: Sequence[Row], gallery: Gallery) -> Section:
    section = Section(_TITLE, "The mistakes on the test images after the last task, summed over the seeds.")
    methods = {}
    left_out: dict[str, list[str]] = {}
    for row in rows:
        try:
            methods[row.name] = Confusion.of(row.runs)
        except NotApplicable as reason:
            left_out.setdefault(str(reason), []).append(row.name)
    section.notes += [
        f"No confused classes for {', '.join(names)}: {why}." for why, names in left_out.items()
    ]
    pairs = list(dict.fromkeys(pair for confusion in methods.values() for pair in confusion.mistakes()))
    if not pairs:
        return section
    shares = np.array([[confusion.share(*pair) for confusion in methods.values()] for pair in pairs])
    # By the median, so that one method that forgets everything does not choose the pairs for all.
    order = np.lexsort((-np.nanmean(shares, 1), -np.nanmedian(shares, 1)))[:_SHOWN]
    pairs, shares = [pairs[row] for row in order], shares[order]
    figure = pairs_by_method_figure(100 * shares, pairs, list(methods))
    numbers = [("true", "predicted", *methods), *((*p, *row) for p, row in zip(pairs, shares, strict=True))]
    guide = (
        "“a → b” is the share of the images of a that a method took for b. These pairs are the worst for the "
        "median method. A pair that troubles all methods alike is hard for their features, whatever they forget."
    )
    section.cards.append(gallery.card("confused_classes", figure, numbers, guide))
    return section


def _pairs_card(confusion: Confusion, gallery: Gallery) -> Card:
    pairs = confusion.mistakes()
    shown = pairs[:_SHOWN]
    figure = bars_figure(
        [100 * confusion.share(*pair) for pair in shown],
        [_arrow(pair) for pair in shown],
        "Most confused classes",
        "share of the true class (%)",
    )
    numbers = [
        ("true", "predicted", "images", "share of the true class"),
        *((*pair, confusion.counts[pair], confusion.share(*pair)) for pair in pairs),
    ]
    guide = "“a → b” is the share of the images of a that were taken for b. The CSV file has every pair that occurred."
    true, predicted = pairs[0]
    finding = f"{confusion.share(true, predicted):.0%} of the images of {true} were taken for {predicted}."
    return gallery.card("confused_classes", figure, numbers, guide, finding)


def _hardest_card(confusion: Confusion, gallery: Gallery) -> Card:
    accuracy = {name: confusion.share(name, name) for name in confusion.sizes}
    names = sorted(accuracy, key=accuracy.__getitem__)
    shown = names[:_SHOWN]
    title = (
        "Accuracy of each class" if shown == names else f"The {len(shown)} hardest of {len(names)} classes"
    )
    figure = bars_figure(
        [100 * accuracy[name] for name in shown], list(map(style.shorten, shown)), title, "accuracy (%)", 100
    )
    numbers = [("class", "images", "accuracy"), *((n, confusion.sizes[n], accuracy[n]) for n in names)]
    finding = f"The median class has an accuracy of {np.median(list(accuracy.values())):.0%}."
    guide = "The share of each class's images that were classified correctly. The CSV file has every class."
    return gallery.card("class_accuracy", figure, numbers, guide, finding)


def bars_figure(
    values: Sequence[float], labels: Sequence[str], title: str, unit: str, end: float | None = None
) -> Figure:
    """Draw horizontal bars from the top down, on an axis up to ``end``. The labels must be short already."""
    figure, axes = style.new_axes(1.3 + 0.22 * len(values), title, unit)
    bars = axes.barh(range(len(values)), values, height=0.72, color=style.BLUE)
    axes.bar_label(bars, fmt="{:.0f}" if max(values) >= 10 else "{:.1f}", padding=3, size=9, color=style.INK)
    axes.set_yticks(range(len(labels)), labels, **style.literal())
    axes.set(xlim=(0, 1.14 * (end or max(values))), ylim=(len(values) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    return figure


def pairs_by_method_figure(
    percent: np.ndarray, pairs: Sequence[tuple[str, str]], methods: Sequence[str]
) -> Figure:
    """Draw a heat map with a row for each pair of classes and a column for each method."""
    figure, axes = style.new_axes(2.2 + 0.22 * len(pairs), "Most confused classes (% of the true class)")
    labels = [_arrow(pair) for pair in pairs]
    draw_matrix(
        axes, percent, labels, methods, "Oranges", 0, np.nanmax(percent), 0, numbers=len(methods) <= 10
    )
    axes.set_yticks(range(len(labels)), labels, **style.literal())  # each half is shortened on its own
    return figure


def _arrow(pair: tuple[str, str]) -> str:
    return " → ".join(style.shorten(name, 14) for name in pair)
