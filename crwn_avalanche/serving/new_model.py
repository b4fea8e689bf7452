"""The model that ``learn`` and ``CRWNClassifier`` start from."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones import input_side
from crwn_avalanche.models.closed_form.centroid_net import CentroidNet


def new_model(
    inputs: Preprocessing,
    backbone: nn.Module | str | Path | None,
    size: int | None = None,
    centroids: int | None = None,
    adapt: str | None = None,
) -> CentroidNet:
    """Return a ``CentroidNet`` without classes, for data like ``inputs``.

    A named network gets each image whole, as a square of its own size. The size of the first photographs then
    limits no later ones, and any two models on that network can be merged.
    """
    options: dict[str, Any] = {
        key: value for key, value in (("centroids", centroids), ("adapt", adapt)) if value is not None
    }
    if isinstance(backbone, str | Path):
        if not inputs.takes_images:
            raise CRWNError(
                f"the backbone {backbone} needs images, but the data has vectors or normalised values"
            )
        side = input_side(backbone, size, crop=False)
        inputs = dataclasses.replace(inputs, shape=(3, side, side))
        options |= {"backbone_size": size, "backbone_crop": False}
    elif size is not None:
        raise CRWNError("backbone_size needs a named backbone")
    model = CentroidNet(inputs.shape, backbone=backbone, **options).eval()
    model.renumber([None] * model.num_classes)
    model.catalog.preprocessing, model.catalog.by_name = inputs, True
    return model
