"""Making a model from labelled images, and adding classes, examples or a task to it without its old data."""

from pathlib import Path
from typing import Any

from torch import nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.labelled import check_reading_options, natural_preprocessing
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.serving.folder import ModelOrFolder, editing
from crwn_avalanche.serving.new_model import new_model
from crwn_avalanche.serving.update import Update, update_model

DEFAULT_BACKBONE = "facebook/dinov2-small"


def learn(
    model: ModelOrFolder,
    images: Any,
    *,
    out: str | Path | None = None,
    task: str | None = None,
    relabel: bool = False,
    dry_run: bool = False,
    backbone: nn.Module | str | Path | None = None,
    backbone_size: int | None = None,
    centroids: int | None = None,
    adapt: str | None = None,
    accelerator: str | None = None,
    **options: Any,
) -> Update:
    """Teach a model labelled images or vectors, without the ones that it has learned from.

    A folder that is new gets a ``CentroidNet``. A closed-form model takes new classes and more examples of old
    ones. One with a state for each task takes them as a new ``task``. If anything fails, the model stays as it was.

    Args:
        model: A model, which is changed in place, or the folder of one.
        images: Data in any layout that a run reads, or a folder of images that is named after their one class.
        out: Where the grown model of a folder goes. A later call with the same ``out`` goes on from there.
            Needed only for a run, which is never changed.
        task: The name of the task that the images belong to. A model with a state for each task needs a new one.
        relabel: Images that a ``CentroidNet`` has learned under another label take their new one.
        dry_run: Return what would be learned, and change nothing.
        backbone: A new model's pretrained network, or ``"none"``. By default ``facebook/dinov2-small`` for images.
        backbone_size: The side of the images that this network gets, in place of its own.
        centroids: How many centroids a new model keeps for each class.
        adapt: Let a new model adapt its network to these first images: ``gains``, ``lora`` or ``full``.
        accelerator: ``cpu``, ``gpu``, ``auto``, or a device such as ``cuda:1``. A folder's model is on the CPU
            by default, and a model in memory stays where it is.
        **options: How to read the data, as for a benchmark: ``label_column`` and the other columns,
            ``prefer_folders``, ``check_names``, ``infer_splits``, ``class_names``, ``task_order``,
            ``channels_last`` and ``max_value``.

    Examples:
        >>> np.savez("fruit.npz", x=np.eye(4), y=["fig", "fig", "kiwi", "kiwi"])
        >>> crwn.learn("shop", "fruit.npz").new_classes
        ['fig', 'kiwi']
    """
    check_reading_options(options)

    def create() -> ContinualModel:
        inputs = natural_preprocessing(images, **options)
        default = DEFAULT_BACKBONE if inputs.takes_images else None
        return new_model(
            inputs, None if backbone == "none" else backbone or default, backbone_size, centroids, adapt
        )

    with editing(model, "learn", out=out, dry_run=dry_run, accelerator=accelerator, create=create) as edit:
        if not edit.is_new:
            _check_as_made(
                edit.model, backbone=backbone, backbone_size=backbone_size, centroids=centroids, adapt=adapt
            )
        update = update_model(edit, images, task, options, relabel=relabel, dry_run=dry_run)
        edit.changed = bool(update.images)
    return update


def _check_as_made(model: ContinualModel, **given: Any) -> None:
    """Refuse settings for a new model that differ from those of the one that exists."""
    transform = model.backbone and model.backbone.source.transform
    for name, value in given.items():
        own = model.arguments.get(name)
        alike = [own, *([transform.shape[1]] if name == "backbone_size" and transform else ())]
        if name == "backbone":
            alike += ["none"] if own is None else [str(own)]
            value = str(user_path(value)) if isinstance(value, Path) else value
        if value is not None and value not in alike:
            raise CRWNError(
                f"the model was made with {name} {alike[-1]}, which cannot become {value}: "
                "leave it out, or name a new folder"
            )
