"""From a source's tasks to a ``TaskStream``: splits, class numbers, one input shape, a memory budget."""

import copy
import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.classes import apply_scenario, class_names_of, match_by_name, numbered
from crwn_avalanche.data.options import Options, several
from crwn_avalanche.data.preprocessing import DEVIATION, MEAN, Preprocessing
from crwn_avalanche.data.serving import KeptTask, StreamedTask
from crwn_avalanche.data.sources import Parts, Tasks, typical_shape
from crwn_avalanche.data.splits import splits_among
from crwn_avalanche.data.splitters import Base, Scenario
from crwn_avalanche.data.tasks import TaskData, TaskStream, stratified_split
from crwn_avalanche.data.transforms import Augmentation, steps_of


def build_stream(
    name: str, tasks: Tasks, options: Options, cut: Scenario | None = None, *, lazy: bool = False
) -> TaskStream:
    """The source's own tasks, or those that a scenario cuts from its only one.

    Args:
        lazy: Read a task's examples when it is first used. Not for scenarios with views, which share them.
    """
    if not tasks:
        raise CRWNError("the data has no tasks")
    if len(splits := splits_among(tasks)) > 1 and options.task_order is None:
        raise CRWNError(
            f"{list(splits)} would be trained on as tasks, but sound like splits. Give them as a task's training "
            "and test data, or name them in task_order if they are tasks."
        )
    tasks, spelled = match_by_name(tasks, options)
    tasks = {task: _complete(task, parts, options) for task, parts in tasks.items()}
    if 0 < len(lacking := [task for task, parts in tasks.items() if "valid" not in parts]) < len(tasks):
        raise CRWNError(f"only some tasks have validation data: {lacking} do not. Set validation_size.")
    return assemble(name, tasks, options, cut, spelled=spelled, lazy=lazy)


def assemble(
    name: str,
    tasks: Tasks,
    options: Options,
    cut: Scenario | None,
    fingerprint: str = "",
    *,
    spelled: Mapping[str, str] = {},
    lazy: bool = False,
) -> TaskStream:
    """``build_stream`` for tasks that have all their splits, and perhaps a ``fingerprint`` of their own.

    Args:
        spelled: What to call classes that are labelled by number.
    """
    labels, preprocessing = class_names_of(tasks, options), _preprocessing(tasks, options)
    steps = steps_of(options.augment)
    named = [
        (task, {split: numbered(part, labels, options) for split, part in parts.items()})
        for task, parts in tasks.items()
    ]
    base = Base(
        named[0][1], [spelled.get(label, label) for label in labels], preprocessing.shape, options.seed
    )
    if cut is not None:
        if len(tasks) > 1:
            raise CRWNError(f"the base of the new tasks must be one task, but it has the tasks {list(tasks)}")
        named = list(cut(base))
    named, class_names, labelled = apply_scenario(named, base.class_names, base.class_order, options)
    names = [task for task, _ in named]
    splits = _serve([parts for _, parts in named], preprocessing, options.memory_mb * 2**20, lazy)
    # Stored fingerprints know a dataset's classes by their numbers.
    settings = [labels if class_names == base.class_names else class_names, preprocessing.to_json(), labelled]
    contents = [] if fingerprint else [_contents(parts, preprocessing.shape) for _, parts in named]
    fingerprints = functools.partial(_fingerprints, settings, contents)
    found = _typical_shape(tasks)[1:]
    return TaskStream(
        name=name,
        train=splits["train"],
        test=splits["test"],
        valid=splits.get("valid"),
        input_shape=preprocessing.shape,
        task_names=names,
        class_names=class_names,
        fingerprints=[fingerprint] * len(names) if fingerprint else fingerprints(names),
        preprocessing=preprocessing.to_json(),
        task_labels=None if labelled else [0] * len(names),
        scenario=options.scenario,
        class_order=base.class_order,
        augmentation=Augmentation(steps, preprocessing) if steps else None,
        shrunk_from=found if options.size is None and found != preprocessing.shape[1:] else None,
        renamed=None if cut or len(names) > 1 else fingerprints,
    )


def _serve(
    tasks: Sequence[Parts], preprocessing: Preprocessing, budget: float, lazy: bool
) -> dict[str, list[TaskData]]:
    splits: dict[str, list[TaskData]] = {}
    shared: dict[tuple, StreamedTask] = {}  # parts that differ only in view or labels are kept once
    targets: dict[int, torch.Tensor] = {}
    for split in ("test", "valid", "train"):  # tests are read after every task, so they get memory first
        for part in (parts[split] for parts in tasks if split in parts):
            if (key := (id(part.source), id(part.rows))) not in shared:
                size = len(part.rows) * math.prod(preprocessing.shape)
                size *= 1 if part.source.byte_shape == preprocessing.shape else 4
                if size <= budget:
                    shared[key] = kept = KeptTask(part, preprocessing)
                    budget -= size if lazy else kept.kept.tensor.nbytes
                else:
                    shared[key] = StreamedTask(part, preprocessing)
            task = copy.copy(shared[key])
            task.view = part.view
            task.targets = targets.setdefault(id(part.labels), torch.from_numpy(part.labels))
            splits.setdefault(split, []).append(task)
    return splits


def _contents(parts: Parts, shape: tuple[int, ...]) -> list[tuple[str, str, bytes]]:
    """For each split: its name, a digest of its source and its view, and its rows and classes."""
    return [
        (split, p.source.digest + (p.probe(shape) if p.view else ""), p.rows.tobytes() + p.labels.tobytes())
        for split, p in sorted(parts.items())
    ]


def _fingerprints(settings: object, contents: Sequence[list], names: Sequence[str]) -> list[str]:
    """A task's digest does not depend on later ones, so that a run can be extended by a new task."""
    digest, fingerprints = hashlib.sha256(json.dumps(settings).encode()), []
    for task, splits in zip(names, contents, strict=True):
        for split, source, examples in splits:
            digest.update(json.dumps([task, split, source]).encode() + examples)
        fingerprints.append(digest.hexdigest()[:16])
    return fingerprints


def _complete(task: str, parts: Parts, options: Options) -> Parts:
    """Hold out of the training data the splits that the task lacks."""
    if "train" not in parts:
        raise CRWNError(f"task {task!r} has no training data, only {next(iter(parts.values())).source.where}")
    learned = set(np.unique(parts["train"].labels).astype(str).tolist())
    for part in parts.values():
        if strangers := set(np.unique(part.labels).astype(str).tolist()) - learned:
            raise CRWNError(
                f"{part.source.where} has the class {min(strangers)!r}, "
                f"but the training data of task {task!r} does not"
            )
    parts = dict(parts)
    # Runs with different seeds are scored on the same test examples. The draw ignores the task, so that
    # tasks made from the same images hold out the same ones.
    for split, share, seed in (
        ("test", options.test_size, 0),
        ("valid", options.validation_size, options.seed),
    ):
        if split in parts or not share:
            continue
        train = parts["train"]
        # Classes by first appearance, so that the draw is the same however their labels are spelled.
        _, first, inverse = np.unique(train.labels, return_index=True, return_inverse=True)
        kept, held = stratified_split(torch.from_numpy(first[inverse]), share, generator(seed, split))
        if len(held) == 0:
            raise CRWNError(
                f"task {task!r} has one example of each class, so none can be held out as {split} data"
            )
        parts["train"], parts[split] = train.only(kept.numpy()), train.only(held.numpy())
    return parts


def _preprocessing(tasks: Tasks, options: Options) -> Preprocessing:
    first, *others = (part.source for parts in tasks.values() for part in parts.values())
    for source in others:
        if source.shape != first.shape and 1 in (len(source.shape), len(first.shape)):
            raise CRWNError(
                f"{source.where} has examples of shape {source.shape}, but {first.where} {first.shape}"
            )
        if source.pixels != first.pixels:
            plain, signed = (first, source) if first.pixels else (source, first)
            raise CRWNError(
                f"{plain.where} holds pixels, but {signed.where} has negative values, as if normalised. "
                "Bring both to one scale, and set max_value."
            )
    shape = _typical_shape(tasks)
    if len(shape) == 3:
        shape = (options.channels or shape[0], *_image_size(shape[1], shape[2], options))
    elif options.size is not None or options.channels is not None:
        raise CRWNError(f"size and channels are for images, but {first.where} holds vectors")
    mean, std = (MEAN, DEVIATION) if first.pixels and options.mean is options.std is None else (0.0, 1.0)
    return Preprocessing(
        shape,
        several(mean if options.mean is None else options.mean),
        several(std if options.std is None else options.std),
        first.pixels,
    )


def _image_size(height: int, width: int, options: Options) -> tuple[int, int]:
    if options.size is not None:
        sides = several(options.size)
        return sides[0], sides[-1]
    scale = min(1.0, max(options.max_size / max(height, width), (options.min_size or 0) / min(height, width)))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _typical_shape(tasks: Tasks) -> tuple[int, ...]:
    return typical_shape([parts["train"].source.shape for parts in tasks.values()])
