"""Fixed random encoders."""

import math
from collections.abc import Callable, Sequence

import torch

from crwn_avalanche.errors import check_choice, check_int
from crwn_avalanche.models.encoders.base import Encoder
from crwn_avalanche.models.encoders.gaussian import GaussianEncoder
from crwn_avalanche.models.encoders.local import LocalEncoder
from crwn_avalanche.models.encoders.pooled import PooledEncoder
from crwn_avalanche.models.encoders.sparse import paper_encoder

_ENCODERS: dict[str, Callable[[Sequence[int], int, torch.Generator], Encoder]] = {
    "paper": paper_encoder,
    "local": LocalEncoder,
    "pooled": PooledEncoder,
    "gaussian": GaussianEncoder,
}


def count_units(shape: Sequence[int], expansion: int, units: int | None) -> int:
    """``units`` if it is given, or else ``expansion`` for each input."""
    check_int("expansion", expansion)
    units = expansion * math.prod(shape) if units is None else units
    check_int("units", units, 2)
    return units


def make_encoder(name: str, shape: Sequence[int], units: int, generator: torch.Generator) -> Encoder:
    check_choice("encoder", name, _ENCODERS)
    return _ENCODERS[name](shape, units, generator)
