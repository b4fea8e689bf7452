"""Fixed random encoders."""

import math
from collections.abc import Sequence

import torch

from crwn_avalanche._utils.errors import check_choice, check_int
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.features.encoders.base import Encoder


def count_units(shape: Sequence[int], expansion: int, units: int | None) -> int:
    """Return ``units`` if it is given, or else ``expansion`` times the number of inputs."""
    check_int("expansion", expansion)
    units = expansion * math.prod(shape) if units is None else units
    check_int("units", units, 2)
    return units


def make_encoder(name: str, shape: Sequence[int], units: int, generator: torch.Generator) -> Encoder:
    check_choice("encoder", name, registered("encoder"))
    return registered("encoder")[name](shape, units, generator)
