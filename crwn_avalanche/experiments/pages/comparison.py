"""Building the report of a comparison."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crwn_avalanche import analysis
from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche._utils.text import counted, matrix_rows
from crwn_avalanche.experiments.compare import conditions
from crwn_avalanche.experiments.compare.comparison import Row, by_protocol, summarize
from crwn_avalanche.experiments.compare.tables import cautions, legend, table_of
from crwn_avalanche.experiments.pages import confusion
from crwn_avalanche.experiments.pages.gallery import Gallery, Page, Section
from crwn_avalanche.experiments.pages.run import (
    classes_cards,
    cost_cards,
    curves_card,
    has_geometry,
    run_page,
    seen_accuracy,
)
from crwn_avalanche.experiments.pages.stored_run import StoredRun
from crwn_avalanche.report import geometry

_JOINS_NAMED = 8


def comparison_page(folder: Path, files: dict[str, bytes], columns: Sequence[str] | None = None) -> Page:
    rows = summarize(folder)
    finished = [row for row in rows if row.runs]
    runs = counted(sum(len(row.runs) for row in rows), "finished run")
    methods = {row.name for own in by_protocol(rows).values() for row in own}
    subtitle = " ".join(
        [f"{counted(len(methods), 'method')} · {runs}.", conditions.caption(rows), *legend(rows)]
    )
    page = Page("Comparison", subtitle, table=table_of(rows, columns), warnings=cautions(rows))
    if not finished:
        return page
    structure = Section(
        "Task vectors",
        "Whose task vectors carry structure? One matrix of cosines for each method.",
    )
    for number, (protocol, own) in enumerate(by_protocol(finished).items(), 1):
        gallery = Gallery(files, _subfolder(f"protocol-{number}", protocol) if protocol else "figures")
        by_class = [row for row in own if row.runs[0].get("scenario") == "class"]
        accuracy, classes = _accuracy(own, gallery), confusion.comparison_section(by_class, gallery)
        if protocol:
            accuracy.title, accuracy.lead = protocol, conditions.caption(own)
            accuracy.cards += classes.cards
        page.sections += [accuracy] if protocol else [accuracy, classes]
    page.sections.append(structure)
    for number, row in enumerate(finished, 1):
        if (
            "protocol" in row.swept
        ):  # so many pages would take minutes, and `crwn report` draws any one of them
            continue
        gallery = Gallery(files, _subfolder(str(number), row.name))
        first, *others = row.folders
        run = StoredRun(first)
        page.parts.append(run_page(run, gallery, alone=False))
        if not has_geometry(run.results):
            continue
        with structure.unless_inapplicable(row.name):
            matrix = analysis.context_matrix(run.model())
            figure = geometry.context_matrix_figure(matrix, row.name, stretch=True)
            numbers = matrix_rows("task", matrix.names, matrix.cosines)
            guide = "The redder a cell, the more alike two tasks; mind the scale, which ends at the strongest pair."
            structure.cards.append(
                gallery.card("task_vectors", figure, numbers, guide, _stable(matrix, others))
            )
    return page


def _subfolder(number: str, name: str) -> str:
    return f"figures/{number}-{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40]}"


def _accuracy(rows: list[Row], gallery: Gallery) -> Section:
    section = Section("Accuracy", "Means over the seeds that finished, in bands of one sample deviation.")
    section.cards += classes_cards(rows, gallery)
    if not section.cards:  # among all classes, what matters is mostly kept outside the tasks' own state
        section.cards += cost_cards("bytes_per_task", rows, gallery)
    section.cards += cost_cards("memory_bytes", rows, gallery)

    def add(name: str, title: str, curve: Callable[[dict[str, Any]], np.ndarray], guide: str) -> None:
        curves = {row.name: np.array([curve(run) for run in row.runs]) for row in rows}
        section.cards.append(curves_card(name, curves, title, guide, gallery))

    if any("anytime_curve" in row.runs[0] for row in rows):
        return section  # an online learner knows no tasks
    guide = "If the early tasks lie low, the method has forgotten them."
    add(
        "final_accuracy",
        "Each task at the end",
        lambda run: np.array(run["accuracy_matrix"][-1], dtype=float),
        guide,
    )
    if all(row.runs[0].get("scenario") == "class" for row in rows):
        return section  # accuracy against classes seen has shown the same lines
    guide = (
        "A line sinks when old tasks are forgotten, or new ones are learned less well. A run that tested "
        "old tasks only at its end has no line in between."
    )
    add("accuracy_curves", "Accuracy on all tasks so far", seen_accuracy, guide)
    return section


def _stable(first: analysis.ContextMatrix, others: list[Path]) -> str:
    """Return a sentence on the joins that the trees of all seeds have."""
    matrices = [first]
    for folder in others:
        with contextlib.suppress(NotApplicable):
            matrices.append(analysis.context_matrix(StoredRun(folder).model()))
    if len(matrices) < 2 or len(first.labels) < 3 or any(m.labels != first.labels for m in matrices):
        return ""
    joins = analysis.shared_joins([analysis.phylogeny(matrix) for matrix in matrices])
    text = f"{len(joins)} of the tree's {len(first.labels) - 2} inner joins hold in all {len(matrices)} seeds"
    if not joins or len(first.labels) > _JOINS_NAMED:
        return f"{text}."
    groups = (
        " + ".join(n for n, label in zip(first.names, first.labels, strict=True) if label in j) for j in joins
    )
    return f"{text}: {'; '.join(groups)}."
