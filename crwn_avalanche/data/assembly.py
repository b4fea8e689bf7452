"""From a source's tasks to a ``TaskStream``: splits, class numbers, one input shape, a memory budget."""

import copy
import functools
import hashlib
import json
import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.options import Options, several
from crwn_avalanche.data.preprocessing import DEVIATION, MEAN, Preprocessing
from crwn_avalanche.data.scenarios import Base, Scenario
from crwn_avalanche.data.serving import KeptTask, StreamedTask
from crwn_avalanche.data.sources import Part, Parts, Tasks, typical_shape
from crwn_avalanche.data.tasks import TaskData, TaskStream, stratified_split
from crwn_avalanche.errors import CRWNError
from crwn_avalanche.seeding import generator


def build_stream(name: str, tasks: Tasks, options: Options, cut: Scenario | None = None) -> TaskStream:
    """The source's own tasks, or those that a scenario cuts from its only one."""
    if not tasks:
        raise CRWNError("the data has no tasks")
    tasks = {task: _complete(task, parts, options) for task, parts in tasks.items()}
    if 0 < len(lacking := [task for task, parts in tasks.items() if "valid" not in parts]) < len(tasks):
        raise CRWNError(f"only some tasks have validation data: {lacking} do not. Set validation_size.")
    return assemble(name, tasks, options, cut)


def assemble(
    name: str, tasks: Tasks, options: Options, cut: Scenario | None, fingerprint: str = ""
) -> TaskStream:
    """``build_stream`` for tasks that have all their splits, and perhaps a ``fingerprint`` of their own."""
    class_names, preprocessing = _class_names(tasks, options), _preprocessing(tasks, options)
    named = [
        (task, {split: _numbered(part, class_names, options) for split, part in parts.items()})
        for task, parts in tasks.items()
    ]
    if cut is not None:
        if len(tasks) > 1:
            raise CRWNError(f"the base of the new tasks must be one task, but it has the tasks {list(tasks)}")
        named = list(cut(Base(named[0][1], class_names, preprocessing.shape, options.seed)))
    names = [task for task, _ in named]
    splits = _serve([parts for _, parts in named], preprocessing, options.memory_mb * 2**20)
    settings = [class_names, preprocessing.to_json(), options.return_task_id]
    contents = [] if fingerprint else [_contents(parts, preprocessing.shape) for _, parts in named]
    fingerprints = functools.partial(_fingerprints, settings, contents)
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
        task_labels=None if options.return_task_id else [0] * len(names),
        renamed=None if cut or len(names) > 1 else fingerprints,
    )


def _serve(tasks: Sequence[Parts], preprocessing: Preprocessing, budget: float) -> dict[str, list[TaskData]]:
    splits: dict[str, list[TaskData]] = {}
    shared: dict[tuple, StreamedTask] = {}  # parts that differ only in their view are kept once
    for split in ("test", "valid", "train"):  # tests are read after every task, so they get memory first
        for part in (parts[split] for parts in tasks if split in parts):
            if (key := (id(part.source), id(part.rows), id(part.labels))) not in shared:
                if 4 * len(part.rows) * math.prod(preprocessing.shape) <= budget:
                    shared[key] = kept = KeptTask(part, preprocessing)
                    budget -= kept.kept.tensor.nbytes
                else:
                    shared[key] = StreamedTask(part, preprocessing)
            task = copy.copy(shared[key])
            task.view = part.view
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


def _class_names(tasks: Tasks, options: Options) -> list[str]:
    if options.class_names is None:
        found = {str(label) for parts in tasks.values() for label in np.unique(parts["train"].labels)}
        names = sorted(found, key=natural_key)
    else:
        names = [str(name) for name in options.class_names]
        if isinstance(options.class_names, str) or len(set(names)) < len(names):
            raise CRWNError(f"class_names must be a list of different names, not {options.class_names!r}")
    if len(names) < 2:
        raise CRWNError(f"the data needs at least two classes, but has only {names}")
    return names


def _numbered(part: Part, class_names: Sequence[str], options: Options) -> Part:
    present, inverse = np.unique(part.labels, return_inverse=True)
    numbered = options.class_names is not None and present.dtype.kind == "i"
    positions = {str(position) if numbered else name: position for position, name in enumerate(class_names)}
    for label in present.tolist():
        if str(label) not in positions:
            raise CRWNError(
                f"{part.source.where} has the label {label!r}, for which class_names has no class"
            )
    return part._replace(
        labels=np.array([positions[str(label)] for label in present.tolist()], np.int64)[inverse]
    )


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
    shape = typical_shape([parts["train"].source.shape for parts in tasks.values()])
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
    scale = min(1.0, options.max_size / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    if scale < 1:
        warnings.warn(
            f"images of about {height} x {width} pixels are shrunk to {size[0]} x {size[1]}. "
            "Set size to choose for yourself; a pretrained backbone wants about 224.",
            stacklevel=2,
        )
    return size
