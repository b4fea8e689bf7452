"""The uses of Avalanche's private members, each with its reason.

Each has a test, and pyproject.toml bounds Avalanche's version for them. Beyond these, the strategies only
override the underscored hooks of its template, as its own strategies do.
"""

import contextlib
import copy
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from avalanche.benchmarks.utils import data_loader
from avalanche.benchmarks.utils.flat_data import FlatData
from avalanche.logging import base_logger
from avalanche.models import utils
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate, base
from torch import Tensor, nn

from crwn_avalanche.models.base import ContinualModel

_ONE_PROCESS = types.SimpleNamespace(is_distributed=False, is_main_process=True)
_is_multi_task_module = utils.is_multi_task_module


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Change two answers of Avalanche's while one of our strategies is at work, and put them back afterwards.

    Plugins such as EWC give task labels only to a ``MultiTaskModule``. Our models cannot be one, since they
    must load without Avalanche. And a process group would make it shard and pad every loader and stop
    reshuffling, where each of our processes needs the whole batch.
    """
    changes: list[tuple[Any, str, Any]] = [(utils, "is_multi_task_module", _takes_task_labels)]
    changes += [(module, "DistributedHelper", _ONE_PROCESS) for module in (data_loader, base_logger, base)]
    before = [(module, name, getattr(module, name)) for module, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)


def _takes_task_labels(model: nn.Module) -> bool:
    return model.takes_task_labels if isinstance(model, ContinualModel) else _is_multi_task_module(model)


# Datasets. Avalanche's public interface gives one example at a time, which would take most of a run's time.


class Node(NamedTuple):
    """One level of a dataset: the ``rows`` of its concatenated ``parts``, or all of them, and its transforms."""

    parts: Sequence[Any]
    rows: Sequence[int] | None
    transforms: list[Any]


def root_of(dataset: Any) -> tuple[Any, str]:
    """Return the top level of a dataset, and the name of its active group of transforms."""
    return dataset._flat_data, dataset._flat_data._transform_groups.current_group


def node_of(data: Any, group: str = "") -> Node | None:
    """Return what a level of a dataset is made of, or None if it is no subset or concatenation of Avalanche's."""
    if not isinstance(data, FlatData):
        return None
    groups = (getattr(data, name, None) for name in ("_frozen_transform_groups", "_transform_groups"))
    transforms = [each[group] for each in groups if each is not None and each[group] is not None]
    return Node(data._datasets, data._indices, transforms)


def extra_columns(dataset: Any) -> list[str]:
    """Return the names of what each example has after its input and its label."""
    return [name for name, values in dataset._data_attributes.items() if values.use_in_getitem]


def batch_rows(loader: data_loader.ReplayDataLoader) -> Iterable[list[int]]:
    """Return the rows that a replay loader chooses for each batch, without reading their examples."""
    return loader._get_loader().batch_sampler


# Streams


def whole_stream(stream: Any) -> Any:
    """Return the stream that this one is a slice of. A slice has no public link to it."""
    return stream._make_slice(None)


def with_dataset(experience: Any, dataset: Any) -> Any:
    """Return a copy of an experience with other examples. Its ``dataset`` has no setter."""
    experience = copy.copy(experience)
    experience._dataset = dataset
    return experience


# Strategies and plugins


def periodic_streams(strategy: SupervisedTemplate) -> Any:
    """Return what periodic evaluation looks at, as lists of experiences. It is None outside ``train``."""
    return strategy._eval_streams


def set_periodic_streams(strategy: SupervisedTemplate, streams: Sequence[Any]) -> None:
    """Name what periodic evaluation looks at. Avalanche does that in the ``train`` that ours replaces."""
    strategy._eval_streams = base._group_experiences_by_stream(streams)


def loss_function(strategy: SupervisedTemplate) -> Any:
    """Return the strategy's loss function. Its public ``criterion`` takes only the current batch."""
    return strategy._criterion


def clear_queue(evaluator: EvaluationPlugin) -> None:
    """Drop the values that the evaluator would give its loggers at the next hook."""
    evaluator._metric_values = []


def distillation_loss(lwf: Any, now: Tensor, before: Tensor, classes: list[int]) -> Tensor:
    """Return LwF's penalty for one task. Its public one distils only task 0 of a model like ours."""
    return lwf._distillation_loss(now, before, classes)
