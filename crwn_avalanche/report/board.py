"""Sending the geometry of a model to TensorBoard, for the Avalanche plugin and the Lightning callback."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from crwn_avalanche import analysis
from crwn_avalanche.analysis import views
from crwn_avalanche.analysis.contexts import coordinates
from crwn_avalanche.analysis.examples import by_task
from crwn_avalanche.errors import NotApplicable, check_int
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.report import choices, geometry, style

_DRAWINGS = 4
_PROJECTOR_NUMBERS = 500_000


class Board:
    """Decides when to draw, and draws. Steps count the experiences learned, from 1."""

    def __init__(self, every: int | None) -> None:
        if every is not None:
            check_int("every", every)
        self.every = every
        self._said: set[tuple[str, str]] = set()

    def due(self, step: int, total: int | None) -> bool:
        """At the end, and before it four times a stream; without a known end, at every power of two."""
        every = self.every or (total and math.ceil(total / _DRAWINGS))
        return step == total or (step % every == 0 if every else step & (step - 1) == 0)

    def draw(self, writer: Any, model: nn.Module, data: Any, step: int, last: bool) -> None:
        """``data`` is as the analyses take it. Reconstructions cost most, and come only ``last``."""
        with self._or_say_why(writer, "model", step):
            model = views.continual(model)
            with self._or_say_why(writer, "contexts", step):
                self._contexts(writer, model, step)
            labels = views.chosen_tasks(model, None, by_task(data, model))
            self._similarities(writer, model, labels, data, step)
            if last:
                with self._or_say_why(writer, "reconstructions", step):
                    _reconstructions(writer, model, labels, data, step)
        writer.flush()

    def _contexts(self, writer: Any, model: ContinualModel, step: int) -> None:
        matrix = analysis.context_matrix(model)
        labels = matrix.labels
        _send(writer, "context_matrix", geometry.context_matrix_figure(matrix), step)
        if len(labels) < 2:
            return
        _send(writer, "task_map", geometry.task_map_figure(analysis.task_map(matrix)), step)
        _send(writer, "tree", geometry.tree_figure(analysis.phylogeny(matrix)), step)
        if len(labels) * model.task_vector(labels[0]).numel() <= _PROJECTOR_NUMBERS:
            points = torch.stack([model.task_vector(label) for label in labels]).float().cpu().numpy()
        else:  # the projector reads text files; these few coordinates have the same cosines
            points = coordinates(matrix.cosines)
        # A tab or a line break would shift the rows of its metadata file, and it skips blank rows.
        names = [style.shorten(name, 200).strip() or "(no name)" for name in matrix.names]
        writer.add_embedding(points, metadata=names, tag="contexts", global_step=step)

    def _similarities(
        self, writer: Any, model: ContinualModel, labels: list[int], data: Any, step: int
    ) -> None:
        labels = choices.at_random(labels, 12)
        count = choices.examples_per_task(model, len(labels), 480)
        for by, measure in (("task", analysis.task_similarity), ("class", analysis.class_similarity)):
            with self._or_say_why(writer, f"{by}_similarity", step):
                similarity = measure(model, data, tasks=labels, examples=count)
                writer.add_scalar(f"geometry/{by}_separation", similarity.separation, step)
                _send(writer, f"{by}_similarity", geometry.similarity_figure(similarity, by), step)

    @contextmanager
    def _or_say_why(self, writer: Any, what: str, step: int) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            if (what, str(reason)) not in self._said:
                self._said.add((what, str(reason)))
                # Indented, so that TensorBoard's Markdown leaves a task's name alone.
                writer.add_text(
                    f"geometry/{what}", f"    Not drawn: {style.shorten(str(reason), 500)}.", step
                )


def _reconstructions(writer: Any, model: ContinualModel, labels: list[int], data: Any, step: int) -> None:
    if not geometry.is_image(model.input_shape):
        raise NotApplicable("the inputs are not images")
    choices.check_invertible(model)
    result = choices.some_reconstructions(model, data, labels, 3)
    _send(
        writer,
        "reconstructions",
        geometry.reconstruction_figure(result, *choices.close_up(model, result)),
        step,
    )


def _send(writer: Any, name: str, figure: Figure, step: int) -> None:
    writer.add_image(f"geometry/{name}", style.to_pixels(figure), step)
