"""Building a ``TaskStream`` from a source: its splits, class numbers, input shape and memory budget."""

import copy
import hashlib
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.classes import apply_scenario, class_names_of, match_by_name, numbered
from crwn_avalanche.data.duplicates import GroupedHoldout, check_duplicates
from crwn_avalanche.data.loading import KeptTask, StreamedTask
from crwn_avalanche.data.options import Options, several
from crwn_avalanche.data.preprocessing import DEVIATION, MEAN, Preprocessing
from crwn_avalanche.data.sources import Splits, SplitsByTask, typical_shape, with_test_split
from crwn_avalanche.data.splits import sound_held_out, splits_among
from crwn_avalanche.data.splitters import Base, NamedTask, Splitter
from crwn_avalanche.data.tasks import TaskData, TaskStream
from crwn_avalanche.data.transforms import Augmentation, steps_of


def build_stream(
    name: str, tasks: SplitsByTask, options: Options, splitter: Splitter | None = None, *, lazy: bool = False
) -> TaskStream:
    """Build a stream of the source's own tasks, or of those that a splitter makes from its only one.

    Args:
        lazy: Read a task's examples when it is first used. Not for tasks that share them through transforms.
    """
    if not tasks:
        raise CRWNError("the data has no tasks")
    _check_task_names(list(tasks), options)
    tasks, spelled = match_by_name(with_test_split(tasks, options), options)
    holdouts = {split: GroupedHoldout(options) for split in ("test", "valid")}
    tasks = {task: _complete(task, splits, holdouts, options) for task, splits in tasks.items()}
    if 0 < len(lacking := [task for task, splits in tasks.items() if "valid" not in splits]) < len(tasks):
        raise CRWNError(f"only some tasks have validation data: {lacking} do not. Set validation_size.")
    return assemble(name, tasks, options, splitter, spelled=spelled, lazy=lazy)


def _check_task_names(names: list[str], options: Options) -> None:
    suspects = list(splits_among(names))
    if len(suspects) < 2:
        suspects = sound_held_out(names) if options.check_names and len(names) > 1 else []
    if suspects and options.task_order is None:
        raise CRWNError(
            f"{suspects} would be trained on as tasks, but sound like splits. Give them as a task's training "
            "and test data, or name them in task_order if they are tasks."
        )


def assemble(
    name: str,
    tasks: SplitsByTask,
    options: Options,
    splitter: Splitter | None,
    fingerprint: str = "",
    *,
    spelled: Mapping[str, str] = {},
    lazy: bool = False,
) -> TaskStream:
    """Build a stream of tasks that have all their splits, and perhaps a ``fingerprint`` of their own.

    Args:
        spelled: What to call classes that are labelled by number.
    """
    labels, preprocessing = class_names_of(tasks, options), preprocessing_of(tasks, options)
    tasks, duplicates = check_duplicates(tasks, options)
    steps = steps_of(options.augment)
    named = [
        (task, {split: numbered(subset, labels, options) for split, subset in splits.items()})
        for task, splits in tasks.items()
    ]
    base = Base(
        named[0][1], [spelled.get(label, label) for label in labels], preprocessing.shape, options.seed
    )
    if splitter is not None:
        if len(tasks) > 1:
            raise CRWNError(f"the base of the new tasks must be one task, but it has the tasks {list(tasks)}")
        named = list(splitter(base))
    named, class_names, labelled = apply_scenario(named, base.class_names, base.class_order, options)
    names = [task for task, _ in named]
    served = _load([splits for _, splits in named], preprocessing, options.memory_mb * 2**20, lazy)
    # Stored fingerprints know a dataset's classes by their numbers.
    settings = [labels if class_names == base.class_names else class_names, preprocessing.to_json(), labelled]
    found = _typical_shape(tasks)[1:]
    return TaskStream(
        name=name,
        train=served["train"],
        test=served["test"],
        valid=served.get("valid"),
        input_shape=preprocessing.shape,
        task_names=names,
        class_names=class_names,
        fingerprints=[fingerprint] * len(names)
        if fingerprint
        else _fingerprints(settings, named, preprocessing.shape),
        preprocessing=preprocessing.to_json(),
        task_labels=None if labelled else [0] * len(names),
        scenario=options.scenario,
        class_order=base.class_order,
        augmentation=Augmentation(steps, preprocessing) if steps else None,
        shrunk_from=found if options.size is None and found != preprocessing.shape[1:] else None,
        duplicates=duplicates,
    )


def _load(
    tasks: Sequence[Splits], preprocessing: Preprocessing, budget: float, lazy: bool
) -> dict[str, list[TaskData]]:
    served: dict[str, list[TaskData]] = {}
    shared: dict[tuple, StreamedTask] = {}  # subsets that differ only in transform or labels are kept once
    targets: dict[int, torch.Tensor] = {}
    for split in ("test", "valid", "train"):  # tests are read after every task, so they get memory first
        for subset in (splits[split] for splits in tasks if split in splits):
            if (key := (id(subset.source), id(subset.rows))) not in shared:
                size = len(subset.rows) * math.prod(preprocessing.shape)
                size *= 1 if subset.source.byte_shape == preprocessing.shape else 4
                if size <= budget:
                    shared[key] = kept = KeptTask(subset, preprocessing)
                    budget -= size if lazy else kept.kept.tensor.nbytes
                else:
                    shared[key] = StreamedTask(subset, preprocessing)
            task = copy.copy(shared[key])
            task.transform = subset.transform
            task.targets = targets.setdefault(id(subset.labels), torch.from_numpy(subset.labels))
            served.setdefault(split, []).append(task)
    return served


def _fingerprints(settings: object, tasks: Sequence[NamedTask], shape: tuple[int, ...]) -> list[str]:
    """Return a digest of the data up to each task. It ignores later tasks, so that a run can be extended."""
    digest, fingerprints = hashlib.sha256(json.dumps(settings).encode()), []
    for task, splits in tasks:
        for split, subset in sorted(splits.items()):
            source = subset.source.digest + (subset.probe(shape) if subset.transform else "")
            digest.update(
                json.dumps([task, split, source]).encode() + subset.rows.tobytes() + subset.labels.tobytes()
            )
        fingerprints.append(digest.hexdigest()[:16])
    return fingerprints


def _complete(task: str, splits: Splits, holdouts: Mapping[str, GroupedHoldout], options: Options) -> Splits:
    """Hold out of the training data the splits that the task lacks."""
    if "train" not in splits:
        raise CRWNError(
            f"task {task!r} has no training data, only {next(iter(splits.values())).source.where}"
        )
    learned = set(np.unique(splits["train"].labels).astype(str).tolist())
    for subset in splits.values():
        if strangers := set(np.unique(subset.labels).astype(str).tolist()) - learned:
            raise CRWNError(
                f"{subset.source.where} has the class {min(strangers)!r}, "
                f"but the training data of task {task!r} does not"
            )
    splits = dict(splits)
    # Runs with different seeds are scored on the same test examples. The draw ignores the task, so that
    # tasks made from the same images hold out the same ones.
    for split, share, seed in (
        ("test", options.test_size, 0),
        ("valid", options.validation_size, options.seed),
    ):
        train = splits["train"]
        if split in splits:
            holdouts[split].note(train, splits[split])
        elif share:
            # Classes by first appearance, so that the draw is the same however their labels are spelled.
            _, first, inverse = np.unique(train.labels, return_index=True, return_inverse=True)
            kept, held = holdouts[split].split(train, first[inverse], share, generator(seed, split))
            if not len(held.rows):
                raise CRWNError(
                    f"task {task!r} has one example of each class, apart from copies and from what earlier tasks "
                    f"train on, so none can be held out as {split} data"
                )
            if lost := np.setdiff1d(held.labels, kept.labels).tolist():
                raise CRWNError(
                    f"the class {lost[0]!r} of task {task!r} has nothing to train on: each of its examples is a "
                    f"copy of one that is {split} data"
                )
            splits["train"], splits[split] = kept, held
    return splits


def preprocessing_of(tasks: SplitsByTask, options: Options) -> Preprocessing:
    """Return the shape and normalisation that the options ask for, or that suit the data."""
    first, *others = (subset.source for splits in tasks.values() for subset in splits.values())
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


def _typical_shape(tasks: SplitsByTask) -> tuple[int, ...]:
    return typical_shape([splits["train"].source.shape for splits in tasks.values()])
