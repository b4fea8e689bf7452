"""Adding a task to a model that has a state for each."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.batches import Batches, ChainedTasks, Order, order_seed
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.tasks import TaskData
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.encoded import EncodedModel
from crwn_avalanche.models.estimate import Estimate, hold_out, similar_groups
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.serving.answers import share_right
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, Examples
from crwn_avalanche.training.loop import train

HELD_OUT = 0.2
_ROUTER_BATCH = 256


def add_task(
    model: ContinualModel,
    name: str,
    examples: Sequence[Example],
    test: Sequence[Example],
    matcher: ClassMatcher,
    recipe: Recipe,
) -> Estimate | None:
    """Train a new task, and return its accuracy on ``test``, or without that on examples that it holds out."""
    catalog, own = model.catalog, sorted({each.name for each in examples}, key=natural_key)
    names = matcher.outputs_with(own)
    shares_names = len(names) <= model.num_classes
    if shares_names:
        catalog.common_names = names
    else:
        _check_own_outputs(model, own, matcher)
        names = own
    data, groups = Examples(examples, names), len(test)
    draw_filters(model, data)
    if not test:
        numbers = similar_groups(_looks(model, data), data.targets)
        held = hold_out(numbers, data.targets, HELD_OUT, model.generator("held out"))
        test, groups = list(itertools.compress(examples, held)), len(numbers[held].unique())
        data = Examples(list(itertools.compress(examples, ~held)), names)
    label = free_label(model, name)
    catalog.enter(Task(label, name, data.targets.unique().tolist(), None if shares_names else names))
    chained, seed = ChainedTasks([data]), order_seed(model.seed, [label], 0)
    with model.storing():
        batches = Batches(chained, label, Order(len(data), recipe.batch_size, seed), model.device)
        train(model, batches, recipe, task=label, seed=seed)
        if model.router is not None:
            model.router.fit_task(model, label, Batches(chained, label, Order(len(data), _ROUTER_BATCH)))
    with evaluating(model):
        return Estimate(share_right(model, test, label), len(test), groups) if test else None


def draw_filters(model: ContinualModel, data: TaskData) -> None:
    """Let an encoder that has no filters yet draw them from these examples."""
    if isinstance(model, EncodedModel) and model.awaits_filters:
        model.draw_filters(data.inputs(model.rows_to_draw_from(len(data))))


def _looks(model: ContinualModel, data: TaskData) -> Tensor:
    """Return vectors that tell which examples are similar: a backbone's features, or else the inputs."""
    batches = (data.inputs(rows) for rows in torch.arange(len(data)).split(_ROUTER_BATCH))
    if (backbone := model.backbone) is None:
        return torch.cat([x.flatten(1) for x in batches])
    with model.storing():
        return torch.cat([backbone(x.to(model.device), model.catalog.preprocessing).cpu() for x in batches])


def free_label(model: ContinualModel, name: str) -> int:
    """Return a label for a new task. Tasks that the model's stream has yet to bring keep theirs."""
    planned = model.catalog.named
    return planned.get(name, max([*model.task_labels, *planned.values()], default=-1) + 1)


def _check_own_outputs(model: ContinualModel, own: Sequence[str], matcher: ClassMatcher) -> None:
    """Refuse a task that cannot give the outputs meanings of its own."""
    if len(own) > model.num_classes:
        raise CRWNError(
            f"the task has {len(own)} classes, but each task of this model has {model.num_classes} outputs"
        )
    if model.router is not None and set(own) & set(matcher.names):
        new = next(name for name in own if name not in matcher.names)
        raise CRWNError(
            f"the class {new!r} is new, but all {model.num_classes} outputs of the model have names, and its "
            "router mixes the tasks' answers. Build the model with a num_classes that leaves room for it."
        )
