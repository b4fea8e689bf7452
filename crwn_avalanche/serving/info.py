"""A summary of a model."""

import dataclasses
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.estimate import FEWEST, Estimate
from crwn_avalanche.serving.folder import ModelOrFolder, opened
from crwn_avalanche.storage.checkpoint import Checkpoint
from crwn_avalanche.storage.model import read_model


@dataclasses.dataclass(frozen=True)
class Info:
    """What ``info`` tells of a model. What the model does not know is None.

    Attributes:
        model: The name of its Python class.
        classes: By name, how many examples each class has had.
        examples: Their sum.
        tasks: The names of its tasks.
        bytes: Of its tensors and digests, without a frozen backbone.
        backbone: That network's name.
        adapter: The kind of adapter that it has, such as ``gains``.
        input_shape: The shape that inputs are brought to.
        threshold: An input whose best score is lower is unknown.
        calibrated_by: ``model`` on examples that it held out, or ``evaluate`` on labelled data.
        estimate: A ``CentroidNet``'s own estimate of its accuracy.
        updates: The ``command`` and ``time`` of each update of its folder.
        can_undo: Whether the latest one can be taken back.
    """

    model: str
    classes: dict[str, int | None]
    examples: int | None
    tasks: list[str]
    bytes: int
    backbone: str | None
    adapter: str | None
    input_shape: list[int]
    threshold: float | None
    calibrated_by: str | None
    estimate: Estimate | None
    updates: list[dict[str, str]]
    can_undo: bool


def info(model: ModelOrFolder) -> Info:
    """Return a model's classes, size, backbone and history.

    Args:
        model: A model, or its folder.
    """
    document: dict[str, Any] = {}
    if isinstance(model, str | Path) and not user_path(model).is_file():
        model, document = read_model(Checkpoint(model))
    model = opened(model)
    catalog, calibration = model.catalog, model.catalog.calibration
    classes: dict[str, int | None]
    if counted := isinstance(model, ClosedFormModel):
        pairs = zip(catalog.class_names(None), model.counts.tolist(), strict=False)
        classes = {name: count for name, count in pairs if count}
    else:
        classes = {name: None for label in model.task_labels for name in catalog.classes_of(label)}
    return Info(
        model=type(model).__name__,
        classes={name: classes[name] for name in sorted(classes, key=natural_key)},
        examples=sum(count or 0 for count in classes.values()) if counted else None,
        tasks=[catalog.name(label) for label in model.task_labels],
        bytes=model.memory_bytes(),
        backbone=None if model.backbone is None else model.backbone.name,
        adapter=adaptation["kind"] if (adaptation := catalog.adaptation) and adaptation["bytes"] else None,
        input_shape=list(model.input_shape),
        threshold=calibration.floor if calibration and calibration.flags else None,
        calibrated_by=None if calibration is None else "evaluate" if calibration.external else "model",
        estimate=catalog.estimate if catalog.estimate and catalog.estimate.examples >= FEWEST else None,
        updates=document.get("updates", []),
        can_undo=bool(document.get("previous")),
    )
