"""Adding classes and examples to a closed-form model."""

import dataclasses
from collections.abc import Sequence

import torch

from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.features.chunks import cores
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, as_tensors
from crwn_avalanche.serving.new_task import free_label
from crwn_avalanche.training.features import encode_all


def add_examples(
    model: ClosedFormModel, examples: Sequence[Example], matcher: ClassMatcher, tasks_are_given: bool
) -> float | None:
    """Learn the examples, and return the model's own estimate of its accuracy.

    Args:
        tasks_are_given: Whether the examples' tasks were named on purpose, and not just after their folder.
    """
    names = matcher.outputs_with(sorted({each.name for each in examples}, key=natural_key))
    x, labels = as_tensors(examples, names)
    with using_threads(cores()):
        model.draw_filters(x)
        accuracy = model.learn_features(encode_all(model, TensorTask(x, labels)), labels)
    model.remember(torch.tensor([each.digest for each in examples]), labels)
    model.catalog.common_names = names
    for task in dict.fromkeys(each.task for each in examples):
        rows = torch.tensor([each.task == task for each in examples])
        label = _enter_classes(model, task, set(labels[rows].tolist()), tasks_are_given)
        if label is not None and model.router is not None and not model.router.has_task(label):
            model.router.fit_task(model, label, [(x[rows], labels[rows])])
    return accuracy


def _enter_classes(model: ClosedFormModel, name: str, classes: set[int], is_given: bool) -> int | None:
    """Give the classes to the task that they belong to, so that no other task answers with them.

    Returns that task's label, or None if every class has a task already.
    """
    catalog = model.catalog
    by_number = {str(label): label for label in model.task_labels} if is_given else {}
    label = (by_number | {catalog.name(label): label for label in model.task_labels}).get(name)
    if not model.tasks:
        classes = set(model.counts.nonzero()[:, 0].tolist())
    elif (
        label is None and len(model.tasks) == 1 and (not is_given or catalog.scenario in ("class", "domain"))
    ):
        (label,) = model.task_labels
    elif label is None and not is_given:
        classes &= set(catalog.absent(None).nonzero()[:, 0].tolist())
        if not classes:
            return None
    if label is None:
        label = free_label(model, name)
        catalog.enter(Task(label, name, sorted(classes)))
        model.add_task(label)
    elif known := catalog[label].classes:  # otherwise it has them all
        catalog.enter(dataclasses.replace(catalog[label], classes=sorted({*known, *classes})))
    return label
