"""Adding classes, examples or a task to a stored model, without its old data."""

import dataclasses
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_memory
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.images import find_files, natural_key, read_images
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.splits import SPLIT_NAMES
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.features.chunks import cores
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.closed_form.base import SolvedModel
from crwn_avalanche.models.closed_form.sums import Portion
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.lock import write_lock
from crwn_avalanche.storage.model import rebuild_model, restore_model, store_model
from crwn_avalanche.training.features import encode_all


@dataclasses.dataclass(frozen=True)
class Lesson:
    """What ``learn`` added.

    Attributes:
        images: For each class, how many images were learned.
        new_classes: Those of them that the model did not know.
        skipped: Images that it had learned before, or that were there twice.
        accuracy: On held-out images, from 0 to 1. None if there were too few to hold any out.
        task: The name of the new task, if one was added.
    """

    images: dict[str, int]
    new_classes: list[str]
    skipped: int
    accuracy: float | None
    task: str | None = None


def learn(
    model: ContinualModel | str | Path,
    images: str | Path,
    *,
    out: str | Path | None = None,
    task: str | None = None,
    choose_again: bool = False,
) -> Lesson:
    """Teach a model the images in ``images/CLASS/``, or those of a folder that is named after their one class.

    A closed-form model takes new classes and more examples of old ones. One with a state for each task takes
    them as a new ``task``. If anything fails, the model stays as it was.

    Args:
        model: A model, which is changed in place, or the folder of one.
        images: The folder of images.
        task: The name of the new task, for a model with a state for each task.
        out: Where the grown model of a folder goes. A later call with the same ``out`` goes on from there.
            Not needed for a folder that ``learn`` or ``save`` wrote, which is then updated itself.
        choose_again: Let the model choose anew the settings that it chose for itself, such as its ridge.
    """
    if isinstance(model, ContinualModel):
        if out is not None:
            raise CRWNError(
                "out goes with the folder of a model. Store a model in memory with save(model, folder)."
            )
        return _teach(model, user_path(images), task, choose_again, None)
    source = Checkpoint(model)
    document = source.read()
    if out is None and "state" in document:
        raise CRWNError(
            f"{model} is a run, which stays as it is: name a folder for the grown model with --out"
        )
    folder, origin = user_path(model if out is None else out), source.digest
    with write_lock(folder):
        target = Checkpoint(folder)
        if target.exists():
            document, source = target.read(), target
            itself = target.folder.resolve() == Checkpoint(model).folder.resolve()
            if "state" in document or not (itself or document.get("grown_from") == origin):
                raise CRWNError(
                    f"{folder} holds a run, or a model not grown from {model}: choose another --out"
                )
            origin = document.get("grown_from", origin)
        grown = rebuild_model(document["model"])
        restore_model(grown, document["model"], source)
        recipe = document.get("recipe") or document.get("settings", {}).get("recipe")
        lesson = _teach(grown.eval(), user_path(images), task, choose_again, recipe and Recipe(**recipe))
        target.commit({"model": store_model(grown, target), "grown_from": origin, "recipe": recipe})
    return lesson


def _teach(
    model: ContinualModel, folder: Path, task: str | None, choose: bool, recipe: Recipe | None
) -> Lesson:
    name, preprocessing = type(model).__name__, model.catalog.preprocessing
    if isinstance(model, SolvedModel):
        if task is not None:
            raise NotApplicable(f"{name} keeps one read-out for all classes, and no tasks: leave --task out")
    elif not (model.independent_tasks and model.needs_task_labels):
        raise NotApplicable(
            f"{name} shares its weights, so learning without the old data would make it forget"
        )
    elif task is None:
        raise NotApplicable(f"{name} learns new images as a new task: name it with --task")
    elif not task.strip() or unicodedata.normalize("NFC", task) in map(model.catalog.name, model.task_labels):
        raise CRWNError(
            f"the model cannot get a new task called {task!r}: choose a name that it does not have"
        )
    if preprocessing is None or not preprocessing.takes_images:
        raise CRWNError(
            "the model does not say how an image file becomes its input, so it cannot learn from files"
        )
    x, classes = _read(folder, preprocessing)
    numbers = image_digests(preprocessing.normalise(x), preprocessing)
    rows = _first_of_each(numbers, classes, set() if task else set(model.image_digests.digests.tolist()))
    skipped, x, classes = len(classes) - len(rows), x[rows], [classes[row] for row in rows]
    counts = {name: classes.count(name) for name in sorted(set(classes), key=natural_key)}
    known = set(map(model.catalog.class_names(None).__getitem__, _outputs_in_use(model)))
    new = [name for name in counts if name not in known]
    if not rows:
        return Lesson({}, [], skipped, None)
    if isinstance(model, SolvedModel):
        accuracy = _add_examples(model, preprocessing.normalise(x), classes, new, choose)
        model.remember(
            numbers[rows], torch.tensor([model.catalog.common_names.index(name) for name in classes])
        )
    else:
        accuracy = _add_task(model, str(task), x, classes, preprocessing, recipe)
    return Lesson(counts, new, skipped, accuracy, task)


def _outputs_in_use(model: ContinualModel) -> list[int]:
    unused = model.sums.counts == 0 if isinstance(model, SolvedModel) else model.catalog.absent(None)
    return (~unused).nonzero()[:, 0].tolist()


def _read(folder: Path, preprocessing: Preprocessing) -> tuple[Tensor, list[str]]:
    files = find_files(folder) if folder.is_dir() else []
    if not files:
        raise CRWNError(f"{folder} is not a folder with images. Use FOLDER/CLASS/image.")
    depths = {len(file.relative_to(folder).parts) for file in files}
    classes = [unicodedata.normalize("NFC", file.absolute().parent.name) for file in files]
    if depths not in ({1}, {2}) or {name.lower() for name in classes} <= SPLIT_NAMES.keys():
        raise CRWNError(
            f"cannot tell the classes of the images in {folder}. Use FOLDER/CLASS/image, with no splits."
        )
    check_memory(f"{len(files):,} images at once", 12 * len(files) * torch.Size(preprocessing.shape).numel())
    return read_images(files, preprocessing.shape), classes


def _first_of_each(numbers: Tensor, classes: list[str], learned: set[int]) -> list[int]:
    first: dict[int, int] = {}
    for row, number in enumerate(numbers.tolist()):
        if classes[first.setdefault(number, row)] != classes[row]:
            raise CRWNError(
                f"one image is in the classes {classes[first[number]]!r} and {classes[row]!r}: keep one"
            )
    return [row for number, row in first.items() if number not in learned]


def _add_examples(
    model: SolvedModel, x: Tensor, classes: list[str], new: list[str], choose: bool
) -> float | None:
    catalog = model.catalog
    names = catalog.class_names(None)[
        : max([len(catalog.common_names), *(c + 1 for c in _outputs_in_use(model))])
    ]
    spelled = {name.casefold().strip(): name for name in names}
    for name in new:
        if (other := spelled.setdefault(name.casefold().strip(), name)) != name and name not in names:
            raise CRWNError(
                f"the class {name!r} differs from {other!r} only in case or spaces: rename its folder"
            )
    names += [name for name in new if name not in names]
    labels = torch.tensor([names.index(name) for name in classes])
    with using_threads(cores()):
        model.draw_filters(x)
        features = encode_all(model, TensorTask(x, labels))
        portion = Portion(lambda rows: features[rows].to(model.device), labels)
        accuracy = model.solve(model.sums_of(portion, torch.arange(len(labels))), portion, choose)
    catalog.common_names = names
    if not model.tasks:
        model.add_task(0)
        catalog.enter(Task(0, classes=_outputs_in_use(model)))
    catalog.add_classes(labels.unique().tolist())
    return accuracy


def _add_task(
    model: ContinualModel,
    task: str,
    x: Tensor,
    classes: list[str],
    preprocessing: Preprocessing,
    recipe: Recipe | None,
) -> float:
    # Avalanche takes seconds to import, and a closed-form model has no need of it.
    from crwn_avalanche.avalanche.benchmarks.own import DatasetTasks
    from crwn_avalanche.avalanche.benchmarks.stream import Benchmark
    from crwn_avalanche.avalanche.plugins import without_loggers
    from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
    from crwn_avalanche.avalanche.strategies.metrics import TaskMetrics

    common, own = model.catalog.common_names, sorted(set(classes), key=natural_key)
    names = list(dict.fromkeys([*common, *own]))
    names = names if len(names) <= model.num_classes else own
    if len(names) > model.num_classes:
        raise CRWNError(
            f"the task has {len(own)} classes, but each task of this model has {model.num_classes} outputs"
        )
    options: dict[str, Any] = {
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "size": preprocessing.shape[1:],
        "channels": preprocessing.shape[0],
    }
    data = DatasetTasks(
        {task: (x, classes)}, class_names=names, channels_last=False, max_value=1, **options
    ).data
    label = max([*model.task_labels, *model.catalog.named.values()], default=-1) + 1
    benchmark, metrics = Benchmark(dataclasses.replace(data, task_labels=[label])), TaskMetrics()
    with without_loggers():
        strategy = ContinualStrategy(model=model, recipe=recipe, device=model.device, evaluator=None)
    strategy.evaluator.metrics.append(metrics)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    model.eval()
    return metrics.result()["mean_accuracy"]
