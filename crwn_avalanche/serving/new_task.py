"""Adding a task to a model that has a state for each."""

from collections.abc import Sequence

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.batches import Batches, ChainedTasks, Order, order_seed
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.encoded import EncodedModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.serving.class_names import ClassMatcher
from crwn_avalanche.serving.examples import Example, as_tensors
from crwn_avalanche.training.loop import train

_ROUTER_BATCH = 256


def add_task(
    model: ContinualModel, name: str, examples: Sequence[Example], matcher: ClassMatcher, recipe: Recipe
) -> int:
    """Train a new task on the examples, and return its label."""
    catalog, own = model.catalog, sorted({each.name for each in examples}, key=natural_key)
    names = matcher.outputs_with(own)
    shares_names = len(names) <= model.num_classes
    if shares_names:
        catalog.common_names = names
    else:
        _check_own_outputs(model, own, matcher)
        names = own
    x, labels = as_tensors(examples, names)
    label = free_label(model, name)
    catalog.enter(Task(label, name, labels.unique().tolist(), None if shares_names else names))
    if isinstance(model, EncodedModel):
        model.draw_filters(x)
    data, seed = ChainedTasks([TensorTask(x, labels)]), order_seed(model.seed, [label], 0)
    with model.storing():
        batches = Batches(data, label, Order(len(x), recipe.batch_size, seed), model.device)
        train(model, batches, recipe, task=label, seed=seed)
        if model.router is not None:
            model.router.fit_task(model, label, Batches(data, label, Order(len(x), _ROUTER_BATCH)))
    return label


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
