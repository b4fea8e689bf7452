"""Saving and loading a model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.registry import registered
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.data.digests import KnownImages
from crwn_avalanche.features.backbones import rebuilding
from crwn_avalanche.models.adapters.base import NetworkModel
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.routing.router import Router
from crwn_avalanche.models.tasks import task_of_key
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.ckpt_file import read_ckpt
from crwn_avalanche.storage.files import unless_damaged
from crwn_avalanche.storage.lock import write_lock

_OWN_MODULE = "(a module of the user's)"


def load(
    folder: str | Path,
    device: torch.device | str = "cpu",
    *,
    backbone: nn.Module | None = None,
    network: nn.Module | None = None,
) -> ContinualModel:
    """Load the model of a run, of ``strategy.save`` or of a Lightning ``.ckpt`` file, in evaluation mode.

    Args:
        folder: That folder or file.
        device: Where the model is put.
        backbone: Only for a model that was built on a module of your own: one of the same architecture.
            Its weights are filled from the checkpoint.
        network: The same for a ``ModulatedNet``.

    Examples:
        >>> model = crwn.FlyNet(units=100)
        >>> model.add_task(3)
        >>> crwn.save(model, "stored")
        >>> crwn.load("stored").task_labels
        [3]
    """
    backbone = backbone if network is None else network
    if (path := user_path(folder)).suffix == ".ckpt" and not path.is_dir():
        with unless_damaged(path):
            stored, state = read_ckpt(path)
            model = rebuild_model(stored, backbone)
            _fill(model, stored, state, path)
            model.image_digests = KnownImages(
                **{key: each.clone() for key, each in stored.get("images", {}).items()}
            )
        return model.to(device).eval()
    return read_model(Checkpoint(folder), backbone)[0].to(device)


def read_model(
    checkpoint: Checkpoint, backbone: nn.Module | None = None
) -> tuple[ContinualModel, dict[str, Any]]:
    """Return a checkpoint's model, in evaluation mode, and its document. An update may be under way."""
    document, (state, images) = checkpoint.read_with(lambda read: _tensors(read["model"], checkpoint))
    model = rebuild_model(document["model"], backbone)
    _fill(model, document["model"], state, checkpoint.folder)
    model.image_digests = images
    return model.eval(), document


def save(model: ContinualModel, folder: str | Path, *, overwrite: bool = False) -> None:
    """Store a model by itself, for ``load``, ``crwn predict`` and ``crwn export``.

    Args:
        model: With all its tasks, its router and its backbone.
        folder: It is made if need be.
        overwrite: Replace a checkpoint that is there.
    """
    with write_lock(folder):
        checkpoint = Checkpoint(folder)
        if checkpoint.exists() and not overwrite:
            raise CRWNError(
                f"{folder} already holds a checkpoint: choose another folder, or pass overwrite=True"
            )
        checkpoint.commit({"model": store_model(model, checkpoint)})


def describe_model(model: ContinualModel) -> dict[str, Any]:
    """Return what ``rebuild_model`` needs, as JSON values."""
    arguments = {name: _plain(model, name, value) for name, value in model.arguments.items()}
    router = None if model.router is None else model.router.arguments
    network = None if model.backbone is None else model.backbone.describe()
    return {"class": _class_name(type(model)), "arguments": arguments, "router": router, "network": network}


def rebuild_model(description: dict[str, Any], backbone: nn.Module | None = None) -> ContinualModel:
    """Build the described model, without its tasks and stored weights."""
    arguments = dict(description["arguments"])
    for name in ("backbone", "network"):
        if arguments.get(name) == _OWN_MODULE:
            if backbone is None:
                raise CRWNError(f"this model was built on your own module: pass one like it as {name}=...")
            arguments[name] = backbone
    cls = _model_class(description["class"])
    try:
        with rebuilding(description["network"]), seeded(0):
            model = cls(**arguments)
        if description["router"] is not None:
            model.router = Router(**description["router"])
    except TypeError as error:
        raise CRWNError(
            f"the checkpoint's arguments do not fit this {cls.__name__} ({error}). If a newer release "
            "wrote it, upgrade crwn-avalanche."
        ) from error
    if model.backbone is not None:
        model.backbone.restore(description["network"])
    return model


def store_model(model: ContinualModel, checkpoint: Checkpoint) -> dict[str, Any]:
    """Write the tensors, and return the model's entry in the document.

    There is a file for each task, for a backbone, for the fixed tensors and for the trained shared ones.
    """
    trained = {name for name, _ in model.named_parameters()}
    # Sums of a gigabyte get files of their own, since writing a file takes twice its size in memory.
    sums = {tensor.data_ptr() for tensor in model.learning_state() if tensor.nbytes > 2**26}
    parts: dict[str, dict[str, Tensor]] = {"fixed": {}, "shared": {}}
    for key, tensor in model.state_dict().items():
        label = task_of_key(key)
        part = f"task {label}" if label is not None else "shared" if key in trained else "fixed"
        part = key if tensor.data_ptr() in sums else "backbone" if key.startswith("backbone.") else part
        parts.setdefault(part, {})[key] = tensor
    files = {part: checkpoint.put(part, tensors) for part, tensors in parts.items() if tensors}
    stored = {**describe_model(model), "metadata": model.metadata, "tasks": model.task_labels, "files": files}
    if len(model.image_digests):
        stored["images"] = checkpoint.put("images", vars(model.image_digests))
    return stored


def restore_model(model: ContinualModel, stored: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Fill a model that is built like the stored one."""
    state, images = _tensors(stored, checkpoint)
    _fill(model, stored, state, checkpoint.folder)
    model.image_digests = images


def _tensors(stored: dict[str, Any], checkpoint: Checkpoint) -> tuple[dict[str, Tensor], KnownImages]:
    state = {key: tensor for name in stored["files"].values() for key, tensor in checkpoint.get(name).items()}
    return state, stored_images(stored, checkpoint)


def stored_images(stored: dict[str, Any], checkpoint: Checkpoint) -> KnownImages:
    return KnownImages(**checkpoint.get(stored["images"])) if "images" in stored else KnownImages()


def files_of(stored: dict[str, Any] | None) -> list[str]:
    """Return the names of the files that a model's entry in the document needs."""
    if stored is None:
        return []
    return [*stored["files"].values(), *([stored["images"]] if "images" in stored else ())]


def _fill(model: ContinualModel, stored: dict[str, Any], state: dict[str, Tensor], source: Path) -> None:
    for label in model.task_labels:
        model._drop_task(label)
    model.metadata = stored["metadata"]
    if model.backbone is not None:
        model.backbone.restore(stored["network"])
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise CRWNError(f"the tensors in {source} do not fit this model: {error}") from None
    order_tasks(model, stored["tasks"])


def order_tasks(model: ContinualModel, labels: list[int]) -> None:
    """Give the model these tasks in this order. A ``state_dict`` loses that, and any task without a tensor."""
    for label in labels:
        if not model.has_task(label):
            model.add_task(label)
        for owner in (model, model.router):
            if owner is not None and owner.has_task(label):
                owner.tasks[str(label)] = owner.tasks.pop(str(label))


def _plain(model: ContinualModel, name: str, value: Any) -> Any:
    if name == "network" and isinstance(model, NetworkModel):
        # Its folder may move, and its weights are in the checkpoint.
        return _OWN_MODULE if isinstance(value, nn.Module) else model.backbone.name
    if name == "backbone" and isinstance(value, nn.Module):
        return _OWN_MODULE
    if isinstance(value, Path):
        return str(value)
    try:
        return json.loads(json.dumps(value, default=lambda number: number.tolist()))
    except AttributeError:
        raise CRWNError(
            f"{type(model).__name__}'s argument {name} cannot be saved: it is a {type(value).__name__}, and "
            "only numbers, text, lists and dicts can"
        ) from None


def _class_name(cls: type) -> str:
    """Return the name to store: for our own models the public one, which outlives a move between files."""
    ours = registered("model").get(cls.__name__) is cls
    return cls.__name__ if ours else f"{cls.__module__}.{cls.__qualname__}"


def _model_class(name: str) -> type[ContinualModel]:
    """Find a class by its stored name. A checkpoint never causes an import, so it must be defined already."""
    if name in registered("model"):
        return registered("model")[name]
    defined = list(_subclasses(ContinualModel))
    exact = [cls for cls in defined if _class_name(cls) == name]
    # A class that was defined in a script has another module name when that script is imported.
    matches = exact or [cls for cls in defined if name == f"__main__.{cls.__qualname__}"]
    if not matches:
        raise CRWNError(f"the checkpoint holds a {name}: import that class in Python, then load it")
    return matches[-1]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
