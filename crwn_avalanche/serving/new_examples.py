"""Adding classes and examples to a closed-form model."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.closed_form.base import BATCH, ClosedFormModel
from crwn_avalanche.models.closed_form.centroid_net import CentroidNet
from crwn_avalanche.models.estimate import FEWEST, Estimate, hold_out, similar_groups
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, Examples
from crwn_avalanche.serving.new_task import HELD_OUT, draw_filters, free_label
from crwn_avalanche.training.features import encode_all


def add_examples(
    model: ClosedFormModel,
    examples: Sequence[Example],
    matcher: ClassMatcher,
    tasks_are_given: bool,
    *,
    estimates: bool,
) -> Estimate | None:
    """Learn all the examples. Those that the model knows under another label leave their old class.

    Args:
        tasks_are_given: Whether the examples' tasks were named on purpose, and not just after their folder.
        estimates: Return an estimate of the accuracy, if there are examples enough.
    """
    names = matcher.outputs_with(sorted({each.name for each in examples}, key=natural_key))
    data, digests = Examples(examples, names), torch.tensor([each.digest for each in examples])
    model.adapt_to(ExperienceData.of(data, model.device))
    draw_filters(model, data)
    features, labels, had_examples = encode_all(model, data), data.targets, model.counts > 0
    estimates, estimate = estimates and len(examples) >= FEWEST, None
    if isinstance(model, CentroidNet):
        if (known := torch.tensor([bool(each.known_as) for each in examples])).any():
            model.take_out(features[known.to(features.device)], digests[known])
    elif estimates:
        estimate = _trial(model, features, labels)
    model.learn_features(features, labels, digests)
    model.catalog.common_names = names
    for task in dict.fromkeys(each.task for each in examples):
        rows = torch.tensor([each.task == task for each in examples]).nonzero()[:, 0]
        label = enter_classes(model, task, set(labels[rows].tolist()), tasks_are_given)
        if label is not None and model.router is not None and not model.router.has_task(label):
            model.router.fit_task(model, label, [(data.inputs(rows), labels[rows])])
    if not isinstance(model, CentroidNet):
        return estimate
    if emptied := (had_examples & (model.counts[: len(had_examples)] == 0)).nonzero()[:, 0].tolist():
        drop_outputs(model, dict.fromkeys(emptied))
        model.solve()
    return model.catalog.estimate if estimates else None


def _trial(model: ClosedFormModel, features: Tensor, labels: Tensor) -> Estimate | None:
    """Learn all but some groups of similar examples, score those, and take the update back."""
    groups = similar_groups(features, labels)
    held = hold_out(groups, labels, HELD_OUT, model.generator("held out"))
    if held.sum() < FEWEST:
        return None
    roll_back = model.savepoint()
    model.learn_features(features[~held.to(features.device)], labels[~held])
    batches = features[held.to(features.device)].split(BATCH)
    answers = torch.cat([model.classify(batch.to(model.device), None).argmax(1).cpu() for batch in batches])
    roll_back()
    right = answers == labels[held]
    return Estimate(float(right.double().mean()), len(right), len(groups[held].unique()))


def enter_classes(model: ClosedFormModel, name: str, classes: set[int], is_given: bool) -> int | None:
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


def drop_outputs(model: CentroidNet, heirs: Mapping[int, int | None]) -> None:
    """Remove these outputs, and number the others anew. An output's examples go to its heir, if it has one."""
    kept = [output for output in range(model.num_classes) if output not in heirs]
    numbers: dict[int | None, int] = {output: number for number, output in enumerate(kept)}
    outputs = [numbers.get(heirs.get(output, output)) for output in range(model.num_classes)]
    for label in model.catalog.renumber_classes(outputs, kept):
        model._drop_task(label)
    model.renumber(outputs)
