"""From an experience to a model's catalog. Classes are matched by name, never by number."""

import dataclasses
import unicodedata
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche.avalanche.benchmarks.loading import classes_by_task
from crwn_avalanche.avalanche.benchmarks.stream import Experience
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.models.abilities import Solvable
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task


def aligned(model: ContinualModel, experience: Any, label: int | None = None) -> Any:
    """The experience with each class numbered as the model's output of that name. New names get free outputs."""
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
    if len(names) > model.num_classes and not isinstance(model, Solvable):
        if len(names) < len(known) + len(theirs):
            raise CRWNError(
                f"the class {names[model.num_classes]!r} is new, but all {model.num_classes} outputs of the model "
                "have names. Build the model with a num_classes that leaves room for later classes."
            )
        if not model.needs_task_labels:
            warn(
                f"none of the classes is one that the model knows, such as {known[0]!r}, and it has no room for "
                "them: they take over its outputs, in order"
            )
        return experience
    return experience.renumbered(names)


def describe_data(
    model: ContinualModel, experience: Any, *, learning: bool = True, label: int | None = None
) -> Any:
    """Tell the model's catalog of an experience, and return that ``aligned``.

    ``label`` is the task that the model learns it as, which a router may have chosen.
    """
    catalog, experience = model.catalog, aligned(model, experience, label)
    ours = isinstance(experience, Experience)
    if ours:
        preprocessing = Preprocessing.from_json(experience.benchmark.data.preprocessing)
        catalog.preprocessing = catalog.preprocessing or preprocessing
    if ours and learning:
        _enter(model, experience, experience.task_label if label is None else label, preprocessing)
    elif catalog.scenario == "task" or (catalog.scenario and learning):
        by_task = classes_by_task(experience)
        for own, classes in by_task.items():
            task = catalog[own if label is None or len(by_task) > 1 else label]
            if learning or not model.has_task(
                task.label
            ):  # a task is tested among its classes before it is learned
                catalog.enter(dataclasses.replace(task, classes=sorted({*classes, *(task.classes or [])})))
    return experience


def _enter(model: ContinualModel, experience: Experience, label: int, preprocessing: Preprocessing) -> None:
    catalog, data = model.catalog, experience.benchmark.data
    name, classes, labels = experience.task_name, experience.classes_in_this_experience, data.labels
    first = labels.index(experience.task_label)
    # Experiences that share a label add their classes to one task, in whatever order they come.
    begun = labels.count(label) > 1 and catalog[label].name == data.task_names[first]
    continues = label == experience.task_label and (first < experience.current_experience or begun)
    name = data.task_names[first] if continues else name
    if continues or (model.has_task(label) and not model.takes_task_labels):
        classes = sorted({*classes, *(catalog[label].classes or [])})
    if model.needs_task_labels and model.tasks:
        _spare_old_tasks(model, Task(label, name, classes, experience.class_names), preprocessing)
    catalog.enter(Task(label, name, classes))
    catalog.by_name = True
    catalog.common_names, catalog.preprocessing = experience.class_names, preprocessing


def _spare_old_tasks(model: ContinualModel, new: Task, preprocessing: Preprocessing) -> None:
    """Data other than the model has learned from must not change its tasks unnoticed."""
    catalog = model.catalog
    if catalog.common_names != (new.class_names or [])[: len(catalog.common_names)]:
        for old in map(catalog.__getitem__, model.task_labels):
            catalog.enter(dataclasses.replace(old, class_names=old.class_names or catalog.common_names))
    if model.has_task(new.label) and (was := catalog[new.label].name) not in (None, new.name):
        warn(
            f"the task {new.name!r} has the label {new.label}, under which the model has learned {was!r}, and "
            "trains over it. To add a task, put it after the old ones in one benchmark, and train on it alone."
        )
    if catalog.preprocessing != preprocessing and preprocessing.pixels:
        warn(
            f"this data has the preprocessing {preprocessing}, but the model's earlier tasks had "
            f"{catalog.preprocessing}. Give the benchmark that size, mean and std."
        )
