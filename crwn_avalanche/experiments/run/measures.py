"""Gathering what a run reports in ``results.json``."""

import dataclasses
import functools
import importlib.metadata
import itertools
import math
import operator
import platform
import statistics
from typing import Any

import torch
from avalanche.training.supervised import Cumulative

from crwn_avalanche.data.tasks import classes_of
from crwn_avalanche.experiments.run.confusion import accuracy_of
from crwn_avalanche.experiments.run.experiment import Experiment
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.training.accuracy import base_and_novel, mean_of_all

_LIBRARIES = ("crwn-avalanche", "torch", "torchvision", "lightning", "avalanche-lib", "numpy", "llvmlite")
_version = functools.cache(importlib.metadata.version)


@dataclasses.dataclass
class RunRecord:
    """The state of a run beyond its strategy's, which its checkpoint also holds.

    Attributes:
        network: The backbone's provenance before training, which may change its weights.
        examples: How many an online run has learned.
        classes: Those that it has met.
        curve: The examples and the accuracy at each of its evaluations.
    """

    fingerprint: str = ""
    task_names: list[str] = dataclasses.field(default_factory=list)
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    encode_seconds: float = 0.0
    evaluations: int = 0
    confusion: dict[str, Any] | None = None
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    network: dict[str, Any] = dataclasses.field(default_factory=dict)
    event_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    examples: int = 0
    classes: list[int] = dataclasses.field(default_factory=list)
    curve: list[list[float]] = dataclasses.field(default_factory=list)


def results_of(run: Experiment, strategy: Any, progress: RunRecord, complete: bool) -> dict[str, Any]:
    config, model, data = run.config, run.model, run.benchmark.data
    (metrics,) = strategy.evaluator.metrics
    measured = metrics.result()
    matrix = [row + [None] * (run.tasks - len(row)) for row in measured["accuracy_matrix"]]
    losses = dict(zip(*strategy.evaluator.all_metric_results.get("loss/train", ((), ())), strict=True))
    shared_bytes = model.stored_bytes(None)
    task_bytes = sum(tensor.nbytes for tensor in model.state_dict().values()) - shared_bytes
    return {
        "name": config.name,
        "complete": complete,
        "strategy": config.strategy["name"],
        "model": config.model["name"],
        "seed": config.seed,
        "code": run.code,
        **measured,
        **_of_protocol(run, matrix, progress),
        "accuracy_matrix": matrix,
        "confusion": progress.confusion,
        "train_loss": [losses.get(learned + 1) for learned in range(len(matrix))],
        "task_names": list(data.task_names),
        "task_labels": data.labels,
        "parameters_per_task": round(statistics.fmean(map(model.parameters_per_task, model.task_labels))),
        "bytes_per_task": round(task_bytes / len(model.tasks)),
        "shared_bytes": shared_bytes,
        "memory_bytes": strategy.memory_bytes(),
        "adaptation": model.catalog.adaptation,
        "encode_seconds": progress.encode_seconds,
        "train_seconds": progress.train_seconds,
        "eval_seconds": progress.eval_seconds,
        "published": config.published,
        "published_deviation": config.published_deviation,
        **_conditions(run, strategy, progress),
        "data": {
            "name": data.name,
            "fingerprint": progress.fingerprint,
            "tasks": run.tasks,
            "split": config.split,
            "sample": bool(config.data.get("sample")),
            "duplicates": data.duplicates,
        },
        "hardware": {
            "device": strategy.device.type,
            "processes": strategy.fabric.world_size,
            "parallel": strategy.parallel,
            "threads": config.threads,
        },
        "versions": {
            "python": platform.python_version(),
            **{n: _version(n) for n in _LIBRARIES},
        },
    }


def _of_protocol(run: Experiment, matrix: list[list[float | None]], progress: RunRecord) -> dict[str, Any]:
    """Return the measures that only some streams have."""
    config, data = run.config, run.benchmark.data
    found: dict[str, Any] = {"protocol": config.protocol_name, "measures": config.measures}
    if config.online:
        found["anytime_accuracy"] = mean_of_all(accuracy for _, accuracy in progress.curve)
        found["anytime_curve"] = progress.curve
    base, *novel = classes_of(data.train)
    is_larger = novel and len(base) > max(map(len, novel)) and config.data.get("blurry") is None
    # Classes that do not divide evenly make no base task, and few shots make one of any size.
    is_meant = config.data.get("first_task") or len(base) > 1 + max(map(len, novel), default=0)
    if (is_larger and is_meant) or config.data.get("shots"):
        found |= base_and_novel(matrix[-1][: len(matrix)], run.test_sizes)
    if config.data.get("imbalance") and progress.confusion:
        sizes = torch.cat([task.targets for task in data.train]).bincount()
        ranked = sorted(
            (c for c in data.class_order or () if c < len(sizes) and sizes[c]), key=lambda c: -sizes[c]
        )
        third, counts = max(len(ranked) // 3, 1), progress.confusion["counts"]
        found |= {
            "head_accuracy": accuracy_of(counts, ranked[:third]),
            "tail_accuracy": accuracy_of(counts, ranked[-third:]),
        }
    return found


def _conditions(run: Experiment, strategy: Any, progress: RunRecord) -> dict[str, Any]:
    """Return what must be alike for two runs to be compared fairly."""
    data = run.benchmark.data
    seen = itertools.accumulate(classes_of(data.train), operator.or_)
    sizes = [*map(len, data.train)]
    if isinstance(run.model, ClosedFormModel):  # only an adapter takes steps, and only on the first task
        sizes = sizes[: bool(run.model.adapt)]
    return {
        "scenario": run.model.catalog.effective_scenario,
        "scenario_enforced": run.model.catalog.scenario is not None,
        "class_order": None if data.class_order is None else list(data.class_order),
        "classes_seen": [len(so_far) for so_far in seen],
        "test_sizes": run.test_sizes,
        "backbone": None if run.model.backbone is None else _backbone(run.model) | progress.network,
        "budget": _budget(run.config.recipe, sizes) if sizes else None,
        "upper_bound": bool(getattr(strategy, "joint", False)) or isinstance(strategy, Cumulative),
    }


def _backbone(model: Any) -> dict[str, Any]:
    backbone, transform = model.backbone, model.backbone.source.transform
    widths = getattr(model, "widths", None) or backbone.widths  # a model may read only some of the outputs
    return {
        "name": backbone.name,
        "size": None if transform is None else list(transform.shape[1:]),
        "precision": backbone.precision,
        "output": "pooled" if len(widths) == 1 else "blocks",
    }


def _budget(recipe: dict[str, Any], sizes: list[int]) -> dict[str, Any]:
    """Return the recipe's budget, and its totals over the tasks' own examples, without replayed ones."""
    steps, epochs, batch = recipe["steps"], recipe["epochs"], recipe["batch_size"]
    tasks = [(Recipe(**recipe).for_task(not place), size) for place, size in enumerate(sizes)]
    first = {key: recipe[key] for key in ("first_task_steps", "first_task_epochs") if recipe[key]}
    return {
        "steps": steps,
        "epochs": epochs,
        "batch_size": batch,
        "total_steps": sum(own.steps or (own.epochs or 1) * math.ceil(size / batch) for own, size in tasks),
        "total_examples": sum(
            own.steps * min(batch, size) if own.steps else (own.epochs or 1) * size for own, size in tasks
        ),
        **first,
    }
