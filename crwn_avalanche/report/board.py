"""Sending the geometry of a model to TensorBoard, for the Avalanche plugin and the Lightning callback."""

import math
from collections.abc import Iterator, Sized
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from crwn_avalanche import analysis
from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.analysis import inspection
from crwn_avalanche.analysis.contexts import coordinates
from crwn_avalanche.analysis.examples import by_task, training_data
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.report import choices, geometry, style
from crwn_avalanche.report.event_writer import EventWriter, keeping_embeddings

_DRAWINGS = 4
_PROJECTOR_NUMBERS = 100_000


class Board:
    """Draws the geometry of a model into TensorBoard when it is due. Steps count the experiences learned, from 1."""

    def __init__(self, writer: Any, every: int | None) -> None:
        if not (writer is None or isinstance(writer, str | Path) or hasattr(writer, "add_image")):
            raise CRWNError(f"writer must be a SummaryWriter or a folder, not a {type(writer).__name__}")
        if every is not None:
            check_int("every", every)
        self.writer, self.every = writer, every
        self._experiences: dict[int, Any] = {}
        self._said: set[tuple[str, str]] = set()

    def after(self, model: nn.Module, experience: Any, fallback: Any = None) -> None:
        """Take note of an experience just learned (None if unknown), and draw if it is time.

        ``fallback`` is the writer to use if this board was given none.
        """
        # Avalanche hides an experience's place in its stream from all but loggers.
        experience = experience.logging() if hasattr(experience, "logging") else experience
        position = getattr(experience, "current_experience", None)
        position = len(self._experiences) if position is None else position
        if experience is None:
            position = max(position, len(getattr(model, "tasks", ())) - 1)
        stream = getattr(getattr(experience, "benchmark", None), "data", None)
        self._experiences[position] = None if isinstance(stream, TaskStream) else experience
        step, total = position + 1, _end_of(getattr(experience, "origin_stream", None))
        if not self._due(step, total):
            return
        data: Any = [kept for kept in self._experiences.values() if kept is not None] or None
        if isinstance(stream, TaskStream):  # it also has the tasks from before a resumed run
            data = training_data(stream.first(max(self._experiences) + 1))
        whole = self.every is not None or total in (None, step)
        with ExitStack() as cleanup, using_threads(1):
            writer = fallback if self.writer is None else self.writer
            if isinstance(writer, str | Path):  # opened only now, so that other ranks write no event file
                writer = cleanup.enter_context(closing(EventWriter(user_path(writer))))
            with self._or_say_why(writer, "model", step):
                self._draw(writer, inspection.continual(model), data, step, whole)
            writer.flush()

    def _due(self, step: int, total: int | None) -> bool:
        """Return whether to draw: four times a stream or, if its end is unknown, at 1 to 4 and each power of two."""
        if every := self.every or (total and math.ceil(total / _DRAWINGS)):
            return step == total or step % every == 0
        return step <= _DRAWINGS or step.bit_count() == 1

    def _draw(self, writer: Any, model: ContinualModel, data: Any, step: int, whole: bool) -> None:
        """Draw the contexts and, if ``whole``, the more expensive figures that need data."""
        with self._or_say_why(writer, "contexts", step):
            self._contexts(writer, model, step, whole)
        if whole:
            labels = inspection.chosen_tasks(model, None, by_task(data, model) if data else model.task_labels)
            if data:
                self._similarities(writer, model, labels, data, step)
            with self._or_say_why(writer, "reconstructions", step):
                _reconstructions(writer, model, labels, data, step)

    def _contexts(self, writer: Any, model: ContinualModel, step: int, whole: bool) -> None:
        matrix = analysis.context_matrix(model)
        labels = matrix.labels
        _send(writer, "context_matrix", geometry.context_matrix_figure(matrix), step)
        if len(labels) < 2:
            return
        _send(writer, "task_map", geometry.task_map_figure(analysis.task_map(matrix)), step)
        _send(writer, "tree", geometry.tree_figure(analysis.phylogeny(matrix)), step)
        if whole and len(labels) * model.task_vector(labels[0]).numel() <= _PROJECTOR_NUMBERS:
            points = torch.stack([model.task_vector(label) for label in labels]).float().cpu().numpy()
        else:  # the projector reads text files, which are slow to write; these few coordinates have the same cosines
            points = coordinates(matrix.cosines)
        # A tab or a line break would shift the rows of its metadata file, and it skips blank rows.
        names = [style.one_line(name).strip() or "(no name)" for name in matrix.names]
        has_folder = isinstance(writer, SummaryWriter | EventWriter)
        with keeping_embeddings(Path(writer.get_logdir())) if has_folder else nullcontext():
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
                writer.add_text(f"geometry/{what}", f"    Not drawn: {style.one_line(str(reason))}.", step)


def _end_of(stream: Any) -> int | None:
    """Return the step of the last experience. A slice of a stream keeps the numbers that the whole stream gave."""
    if kept := getattr(stream, "slice_ids", None):
        return kept[-1] + 1
    return len(stream) if isinstance(stream, Sized) else None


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
