"""Adding classes, examples or a task to a stored model, without its old data."""

from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.serving.update import Update, update_model
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.lock import write_lock
from crwn_avalanche.storage.model import read_model, store_model

# The keys of a config's `data` that say how to read a source. The others are settled by the model.
_READING = (
    *("path_column", "label_column", "task_column", "split_column", "prefer_folders", "check_names"),
    *("infer_splits", "class_names", "task_order", "channels_last", "max_value"),
)


def learn(
    model: ContinualModel | str | Path,
    images: str | Path,
    *,
    out: str | Path | None = None,
    task: str | None = None,
    choose_again: bool = False,
    **options: Any,
) -> Update:
    """Teach a model more labelled images, without the ones that it has learned from.

    A closed-form model takes new classes and more examples of old ones. One with a state for each task takes
    them as a new ``task``. If anything fails, the model stays as it was.

    Args:
        model: A model, which is changed in place, or the folder of one.
        images: Data in any layout that a run reads, or a folder of images that is named after their one class.
        out: Where the grown model of a folder goes. A later call with the same ``out`` goes on from there.
            Not needed for a folder that ``learn`` or ``save`` wrote, which is then updated itself.
        task: The name of the task that the images belong to. A model with a state for each task needs a new one.
        choose_again: Has no effect, since a closed-form model chooses its ridge anew at every update.
        **options: How to read the data, as for a benchmark: ``label_column`` and the other columns,
            ``prefer_folders``, ``check_names``, ``infer_splits``, ``class_names``, ``task_order``,
            ``channels_last`` and ``max_value``.
    """
    for name in options:
        check_choice("an option", name, _READING)
    if isinstance(model, ContinualModel):
        if out is not None:
            raise CRWNError(
                "out goes with the folder of a model. Store a model in memory with save(model, folder)."
            )
        return update_model(model, images, task, model.default_recipe, options)
    source = Checkpoint(model)
    if "state" in source.read_with(lambda document: None)[0] and out is None:
        raise CRWNError(
            f"{model} is a run, which stays as it is: name a folder for the grown model with --out"
        )
    folder = model if out is None else out
    with write_lock(folder):
        target = Checkpoint(folder)
        if target.exists():
            origin = _origin_of(target, source, f"{folder} holds a run, or a model not grown from {model}")
            grown, document = read_model(target)
        else:
            grown, document = read_model(source)
            origin = source.digest
        recipe = document.get("recipe") or document.get("settings", {}).get("recipe")
        update = update_model(
            grown, images, task, Recipe(**recipe) if recipe else grown.default_recipe, options
        )
        target.commit({"model": store_model(grown, target), "grown_from": origin, "recipe": recipe})
    return update


def _origin_of(target: Checkpoint, source: Checkpoint, refusal: str) -> str:
    """Return the digest of the checkpoint that ``target`` grew from, which must be ``source`` unless they are one."""
    document, itself = target.read(), target.folder.samefile(source.folder)
    if "state" in document or not (itself or document.get("grown_from") == source.digest):
        raise CRWNError(f"{refusal}: choose another --out")
    return document.get("grown_from", source.digest)
