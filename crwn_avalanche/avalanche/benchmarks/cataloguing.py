"""Record an experience in a model's catalog, and refuse data that would overwrite what the model has learned.

Classes are matched by name, never by number. The strategies and the Lightning module both come through here.
"""

import dataclasses
import math
import unicodedata
from collections.abc import Collection
from typing import Any

import torch

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.benchmarks.loading import classes_by_task, examples_of, task_labels_in
from crwn_avalanche.avalanche.benchmarks.stream import Experience
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.streams import is_piece, unsliced
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.tasks import TaskStream
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.networks.shared import SharedNet

_SAMPLE = 16  # the examples that a signature reads


def aligned(model: ContinualModel, experience: Any, label: int | None = None) -> Any:
    """Return the experience with each class numbered as the model's output of that name.

    New names get free outputs.
    """
    if not isinstance(experience, Experience) or not model.tasks:
        return experience
    label = experience.task_label if label is None else label
    if model.needs_task_labels and model.router is None and not model.has_task(label):
        return experience  # a new task is free to give the outputs other meanings
    known, theirs = (
        [unicodedata.normalize("NFC", name) for name in names]
        for names in (model.catalog[label].class_names or model.catalog.common_names, experience.class_names)
    )
    if not model.catalog.by_name and known == [*map(str, range(len(theirs)))] and not {*known} & {*theirs}:
        return experience  # those were positions, which now get their names
    names = list(dict.fromkeys([*known, *theirs]))
    if names == theirs or len(set(known)) < len(known):
        return experience
    if len(names) <= model.num_classes or (model.grows and not model.catalog.heads):
        return experience.renumbered(names)
    if model.needs_task_labels and not model.has_task(label) and not {*known} & {*theirs}:
        return experience  # so is one behind a router, if it shares no class with the others
    raise CRWNError(
        f"the class {names[model.num_classes]!r} is new, but all {model.num_classes} outputs of the model have "
        f"names, such as {known[0]!r}. Build the model with a num_classes that leaves room for later classes, "
        "or if these are the same classes, give them the same names."
    )


def describe_data(
    model: ContinualModel,
    experience: Any,
    *,
    learning: bool = True,
    label: int | None = None,
    extended: bool | Collection[int] = False,
) -> Any:
    """Enter an experience in the model's catalog, and return it ``aligned``.

    Args:
        learning: Whether the model is about to train on it, and not only to be tested.
        label: The task that the model learns it as, which a router may have chosen.
        extended: The tasks that may go on with other data than they were learned from; True for all.
    """
    catalog, ours = model.catalog, isinstance(experience, Experience)
    if ours:
        _adopt_preprocessing(model, Preprocessing.from_json(experience.benchmark.data.preprocessing))
    if ours and learning and not model.tasks:
        _check_not_shrunk(model, experience.benchmark.data)
    experience = aligned(model, experience, label)
    # A head cannot grow under an optimiser that is at work: in a test during training, or in an online stream.
    if isinstance(model, SharedNet) and (not model.tasks or (learning and not is_piece(experience))):
        model.make_room(*_sizes(experience))
    if learning and (model.needs_task_labels or model.takes_task_labels):
        labels = task_labels_in(experience)
        for own in labels:
            task = own if label is None or len(labels) > 1 else label
            _sign(model, task, experience, own, extended if isinstance(extended, bool) else task in extended)
    if ours and learning:
        _enter(model, experience, experience.task_label if label is None else label)
    elif catalog.scenario == "task" or (catalog.scenario and learning):
        by_task = classes_by_task(experience)
        for own, classes in by_task.items():
            entry = catalog[own if label is None or len(by_task) > 1 else label]
            # A task is tested among its classes before it is learned.
            if learning or not model.has_task(entry.label):
                catalog.enter(dataclasses.replace(entry, classes=sorted({*classes, *(entry.classes or [])})))
    return experience


def _sizes(experience: Any) -> tuple[tuple[int, ...], int]:
    """Return the shape of an input, and the number of classes in all that can be seen of the experience's stream."""
    if isinstance(experience, Experience):
        return experience.benchmark.input_shape, len(experience.class_names)
    with seeded(0):  # a transform may draw from the generator that training is about to use
        shape = tuple(experience.dataset[0][0].shape)
    parts = [experience, *(unsliced(experience.origin_stream) or ())]
    return shape, 1 + max(
        max(classes) for part in parts for classes in classes_by_task(part).values() if classes
    )


def _adopt_preprocessing(model: ContinualModel, new: Preprocessing) -> None:
    """Give an untrained model this preprocessing. One that has learned takes no other than its own."""
    known = model.catalog.preprocessing
    if known is None or not (model.tasks or len(model.image_digests)):
        model.catalog.preprocessing = new
    # Inputs that the user has normalised pass through untouched, so there is nothing to compare.
    elif new != Preprocessing(new.shape, pixels=False) and _effect(new) != _effect(known):
        raise CRWNError(
            f"this data has {_in_words(new)}, but the model has learned from data with {_in_words(known)}. "
            "Give the benchmark the model's size, channels, mean and std."
        )


def _check_not_shrunk(model: ContinualModel, data: TaskStream) -> None:
    """Refuse photographs that the default size has made smaller than a pretrained network wants them."""
    transform = model.backbone and model.backbone.source.transform
    if not transform or data.shrunk_from is None or max(data.input_shape[1:]) != Options.max_size:
        return
    # Without a size of its own, a `network` takes that of the data.
    follows_data = "network" in model.arguments and model.arguments.get("network_size") is None
    if follows_data or min(data.input_shape[1:]) < min(transform.resized):
        height, width = data.shrunk_from
        side = 224 if follows_data else max(transform.resized)
        raise CRWNError(
            f"images of about {height} x {width} pixels were shrunk to the default of {Options.max_size}, too small "
            f"for a pretrained network. Give the benchmark min_size={side}, or a size of your choice."
        )


def _effect(preprocessing: Preprocessing) -> tuple:
    """Return what a preprocessing does, whether its values are given once or for each channel."""
    values = (preprocessing.mean, preprocessing.std)
    return preprocessing.shape, *(each[:1] if len(set(each)) == 1 else each for each in values)


def _in_words(preprocessing: Preprocessing) -> str:
    return f"shape {preprocessing.shape}, mean {list(preprocessing.mean)} and std {list(preprocessing.std)}"


def _sign(model: ContinualModel, label: int, experience: Any, own: int, extended: bool) -> None:
    """Record that the task ``label`` learns the examples that the experience has under the label ``own``."""
    task, signature = model.catalog[label], _signature(experience, own)
    known = (task.signatures or []) if model.has_task(label) else []
    if _is_among(signature, known):
        return
    # A task from a blend, from `add_task` or from an earlier release has no signature, and at most a name.
    renamed = isinstance(experience, Experience) and task.name not in (None, *_names_under(experience, own))
    is_other = model.has_task(label) and (known or renamed)
    if is_other and not extended and not _returns(model, label, experience, own, known):
        called = "" if task.name is None else f" ({task.name!r})"
        raise CRWNError(
            f"the model has learned task {label}{called} from other data, which this would overwrite. For a new "
            "task, use a new label: put it after the old ones in one benchmark and train on it alone, give the "
            "benchmark task labels (return_task_id=True), or pass router=True. To give this task more data, "
            "pass extend_tasks=True."
        )
    model.catalog.enter(dataclasses.replace(task, signatures=[*known, signature]))


def _names_under(experience: Experience, label: int) -> list[str]:
    data = experience.benchmark.data
    return [name for name, each in zip(data.task_names, data.labels, strict=True) if each == label]


def _returns(model: ContinualModel, label: int, experience: Any, own: int, known: list[list[float]]) -> bool:
    """Whether a benchmark with task labels gives this label to data that the task has learned, too."""
    stream = [(other, task_labels_in(other)) for other in unsliced(experience.origin_stream) or ()]
    if len({each for _, labels in stream for each in labels}) < 2:
        return False
    others = (aligned(model, other, label) for other, labels in stream if own in labels)
    return any(_is_among(_signature(other, own), known) for other in others)


def _signature(experience: Any, label: int) -> list[float]:
    """Summarise a task's examples: their count, and weighted sums of a few evenly spaced labels and inputs.

    A hash would not do, since a resized or rotated image differs in its last bits between processors.
    """
    data = examples_of(experience, label)
    rows = torch.linspace(0, len(data) - 1, min(len(data), _SAMPLE), dtype=torch.float64).long()
    with seeded(0):  # a loader draws from the global generator, and so may a transform
        x, y, *_ = next(iter(batches_of(data.subset(rows.tolist()).eval(), len(rows))))
    sums = []
    for values in (x, y):
        flat = torch.as_tensor(values).cpu().double().flatten().nan_to_num(0, 0, 0)
        angles = torch.arange(1, len(flat) + 1, dtype=torch.float64).square()
        flat = torch.nn.functional.normalize(flat, dim=0) * (1 + flat.norm().log1p())
        sums += [round(float(flat @ weights), 6) for weights in (angles.sin(), angles.cos())]
    return [len(data), *sums]


def _is_among(signature: list[float], known: list[list[float]]) -> bool:
    return any(math.dist(signature, other) < 1e-3 for other in known)


def _enter(model: ContinualModel, experience: Experience, label: int) -> None:
    catalog, data, names = model.catalog, experience.benchmark.data, experience.class_names
    task, classes = catalog[label], experience.classes_in_this_experience
    # Experiences that share a label are one task, which has the first one's name and the classes of all.
    first = data.labels.index(label) if label == experience.task_label else experience.current_experience
    name = data.task_names[first]
    if model.has_task(label) or task.name == name:
        name, classes = task.name or name, sorted({*classes, *(task.classes or [])})
    if model.needs_task_labels and catalog.common_names != names[: len(catalog.common_names)]:
        for old in map(catalog.__getitem__, model.task_labels):  # their outputs keep their meanings
            catalog.enter(dataclasses.replace(old, class_names=old.class_names or catalog.common_names))
    catalog.enter(dataclasses.replace(task, name=name, classes=classes, class_names=None))
    catalog.by_name, catalog.common_names = True, names
