"""Atomic updates of a stored model, with their history and the version that ``undo`` goes back to."""

import contextlib
import copy
import dataclasses
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.devices import device_of
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.seeding import using_threads
from crwn_avalanche.features.chunks import cores
from crwn_avalanche.features.store import remove_from_stores
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.lock import write_lock
from crwn_avalanche.storage.model import files_of, load, read_model, store_model, stored_images
from crwn_avalanche.training.snapshot import Snapshot, changing_tensors

ModelOrFolder = ContinualModel | str | Path


@dataclasses.dataclass
class Edit:
    """A model that is being updated.

    Attributes:
        recipe: The one that it was trained with.
        is_new: Whether it was made for this update.
        changed: Set it to False if the update had nothing to do, so that the one before can still be undone.
    """

    model: ContinualModel
    recipe: Recipe
    is_new: bool = False
    changed: bool = True


def opened(model: ModelOrFolder, accelerator: str | None = None) -> ContinualModel:
    """Return a model, or load a folder's. It moves to ``accelerator`` if that is given."""
    device = None if accelerator is None else device_of(accelerator)
    model = model if isinstance(model, ContinualModel) else load(model)
    model.catch_up()
    return model if device is None else model.to(device)


@contextlib.contextmanager
def editing(
    model: ModelOrFolder,
    command: str,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    accelerator: str | None = None,
    create: Callable[[], ContinualModel] | None = None,
) -> Iterator[Edit]:
    """Yield a model to change, and store it afterwards. After a failure or a dry run, all is as it was.

    Args:
        command: What to call the update in the history. After ``forget``, no earlier version is kept.
        out: Where the changed model goes, if not into its own folder.
        create: Makes the model if its folder is new.
    """
    if isinstance(model, ContinualModel):
        if out is not None:
            raise CRWNError(
                "out goes with the folder of a model. Store a model in memory with save(model, folder)."
            )
        with _in_memory(opened(model, accelerator), dry_run):
            yield Edit(model, model.default_recipe)
        return
    device = device_of(accelerator or "cpu")
    source, folder = Checkpoint(model), model if out is None else out
    if create is not None and out is None and not source.exists():
        _check_unused(folder)
    elif (is_run := "state" in source.read_with(lambda document: None)[0]) and out is None and not dry_run:
        raise CRWNError(
            f"{model} is a run, which stays as it is: name a folder for the grown model with --out"
        )
    elif out is not None and command != "learn" and not is_run and _is_another(Checkpoint(out), source):
        raise CRWNError(f"{out} holds a model already: choose another --out")
    with contextlib.nullcontext() if dry_run else _locked(folder):
        target = Checkpoint(folder)
        if in_place := target.exists():
            current, document = read_model(target)
            if out is not None:
                _check_origin(
                    target, document, source, f"{folder} holds a run, or a model not grown from {model}"
                )
        elif create is not None and out is None:
            current, document = create(), {}
        else:
            _check_unused(folder)
            current, document = read_model(source)
            document["grown_from"] = source.digest
        current.metadata = copy.deepcopy(current.metadata)  # the document keeps its own, for `undo`
        recipe = document.get("recipe") or document.get("settings", {}).get("recipe")
        edit = Edit(current.to(device), Recipe(**recipe) if recipe else current.default_recipe, not document)
        with evaluating(current), using_threads(cores()):
            yield edit
        if dry_run or (in_place and not edit.changed):
            return
        # A new journal, since the old one would go on telling of classes that have been forgotten.
        writer = Checkpoint(folder)
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        writer.commit(
            {
                "previous": _kept(target, document, writer) if in_place and command != "forget" else None,
                "model": store_model(current, writer),
                "grown_from": document.get("grown_from"),
                "recipe": recipe,
                "updates": [*document.get("updates", ()), {"command": command, "time": time}],
            }
        )


def undo(folder: str | Path, *, dry_run: bool = False) -> str:
    """Take back the latest update of a stored model, and return the name of its command.

    Only one earlier version is kept, and none after ``forget``.

    Args:
        folder: The model's.
        dry_run: Return that name, and change nothing.
    """
    if isinstance(folder, ContinualModel):
        raise CRWNError("undo needs the folder of a model, since one in memory keeps no earlier version")
    Checkpoint(folder).read_with(lambda document: None)  # the lock would make a mistyped folder
    with write_lock(folder):
        checkpoint, writer = Checkpoint(folder), Checkpoint(folder)
        document = checkpoint.read()
        *earlier, latest = document.get("updates") or [{"command": None}]
        if not (previous := document.get("previous")):
            forgot = latest["command"] == "forget"
            cause = "forget keeps nothing of a class" if forgot else "it keeps no earlier version"
            raise CRWNError(f"there is nothing to undo in {folder}: {cause}")
        for name in files_of(previous):  # a damaged file must not take the place of a sound one
            checkpoint.get(name)
        if dry_run:
            return latest["command"]
        # Once the model has lost these digests, `forget` could no longer find their features.
        now, before = (stored_images(each, checkpoint) for each in (document["model"], previous))
        remove_from_stores(now.digests[~before.has(now.digests)])
        writer.keep(files_of(previous))
        writer.commit({**document, "model": previous, "previous": None, "updates": earlier})
    return latest["command"]


@contextlib.contextmanager
def _in_memory(model: ContinualModel, dry_run: bool) -> Iterator[None]:
    snapshot = Snapshot(model)
    snapshot.keep(changing_tensors(model, []))
    try:
        with evaluating(model), using_threads(cores()):
            yield
    except BaseException:
        snapshot.restore()
        raise
    if dry_run:
        snapshot.restore()


@contextlib.contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    """Hold the folder's lock. If the folder was made for it and got no model, remove it again."""
    path = user_path(folder)
    is_new = not path.exists()
    with write_lock(folder):
        try:
            if (checkpoint := Checkpoint(folder)).exists() and "state" not in (document := checkpoint.read()):
                # An update that was killed at its very end has left the files of the version before.
                checkpoint.keep([*files_of(document["model"]), *files_of(document.get("previous"))])
                checkpoint.sweep()
            yield
        finally:
            if is_new and not Checkpoint(folder).exists():
                with contextlib.suppress(OSError):
                    (path / ".lock").unlink()
                    path.rmdir()


def _check_unused(folder: str | Path) -> None:
    path = user_path(folder)
    names = {each.name for each in path.iterdir()} if path.is_dir() else set()
    if path.is_file() or {name for name in names if not name.startswith(".")} - {"checkpoint"}:
        raise CRWNError(f"{folder} holds no model, and is not empty: name a new folder for the model")


def _is_another(target: Checkpoint, source: Checkpoint) -> bool:
    return target.exists() and not target.folder.samefile(source.folder)


def _check_origin(target: Checkpoint, document: dict[str, Any], source: Checkpoint, refusal: str) -> None:
    if "state" in document or (_is_another(target, source) and document.get("grown_from") != source.digest):
        raise CRWNError(f"{refusal}: choose another --out")


def _kept(old: Checkpoint, document: dict[str, Any], writer: Checkpoint) -> dict[str, Any]:
    """Return the entry of the model that ``old`` holds, and have ``writer`` keep its files."""
    if not old.is_current:  # the files of one checkpoint all have one format
        return store_model(read_model(old)[0], writer)
    writer.keep(files_of(document["model"]))
    return document["model"]
