"""Ridge regression on fixed random features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders import count_units
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.closed_form.algebra.balance import pattern_matched, rescaled
from crwn_avalanche.models.closed_form.algebra.sums import SummedExamples
from crwn_avalanche.models.closed_form.base import AdaptOptions
from crwn_avalanche.models.closed_form.regression import RidgeModel
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE

_OF_BLOCKS = ("squares", "blocks")
_DEFAULTS: dict[str, Any] = {"ridge": "auto", "balance": 0.5, "blend": False}
# These encoders bring defaults of their own, which were chosen on validation data. The square loss, by which
# `auto` chooses, wants four times the ridge that is most accurate for patches.
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "blocks": {"units": 7000},
    "squares": {"units": 7000, "balance": 0.75, "blend": True},
    "patches": {"units": 14_336, "ridge": 300.0},
}


@register("model")
class ClosedFormNet(RidgeModel):
    """Ridge regression on fixed random features: ``y = W h(x)`` with ``Wᵀ = (HᵀH + λI)⁻¹ HᵀY``.

    Examples in any order, and in updates of any size, give the read-out of learning them all at once. Train it
    with the ``ClosedForm`` strategy or with ``partial_fit``. ``num_classes`` grows when higher labels arrive.

    Args:
        expansion: Units for each input. Memory grows with the square of the units.
        units: The number of units, in place of ``expansion``.
        encoder: As for ``FlyNet``. By default ``pooled`` for images, and ``squares`` for vectors and behind a
            backbone. ``squares`` and ``blocks`` bring 7,000 units and ``backbone_output="blocks"``.
            ``patches`` brings 14,336 units and ``ridge=300``.
        ridge: ``λ``. By default ``auto``, which chooses it at every update by leave-one-out validation.
        balance: Each class's scores are divided by this power of its strength, which keeps a rare class from being
            drowned: the score of its own mean, times ``n / (n + 100)`` for its ``n`` examples. By default 0.5,
            and with ``squares`` 0.75.
        blend: Whether a class's score draws on those of the classes that it resembles. Its strength is then
            ``n / (n + 100)`` alone. By default only with ``squares``.
        sample_size: How many examples' features are kept, to choose the ridge and to calibrate on.
    """

    encoder: Encoder
    readout: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 3,
        units: int | None = None,
        encoder: str | None = None,
        ridge: float | str | None = None,
        balance: float | None = None,
        blend: bool | None = None,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[AdaptOptions],
    ) -> None:
        given: dict[str, Any] = {
            "units": units,
            "encoder": encoder,
            "ridge": ridge,
            "balance": balance,
            "blend": blend,
            **options,
        }
        given |= self.dependent_defaults({"input_shape": input_shape, "expansion": expansion, **given})
        self.arguments |= self.dependent_defaults(self.arguments)
        self.balance, self.blend = given.pop("balance"), given.pop("blend")
        name, units = given.pop("encoder"), given.pop("units")
        super().__init__(input_shape, num_classes, sample_size=sample_size, seed=seed, **given)
        check_number("balance", self.balance, zero=True, below=2)
        units = count_units(self.feature_shape, expansion, units)
        # Solving holds four such matrices: the old sums, the new, the system and its factor.
        check_memory(f"the Gram matrix of {units:,} units", 4 * 8 * units**2)
        self._add_encoder(name, units)
        self.units, self.float32 = self.size, name in _OWN_DEFAULTS
        check_memory(f"the Gram matrix of {self.units:,} units", 4 * 8 * self.units**2)
        self._start(readout=torch.zeros(num_classes, self.units))

    @classmethod
    def dependent_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that follow from the encoder. They are None while the inputs have yet to decide it."""
        behind, shape = given.get("backbone") is not None, given.get("input_shape")
        encoder = given.get("encoder") or ("squares" if behind else None)
        if encoder is None and shape is None:
            defaults: dict[str, Any] = dict.fromkeys(["encoder", *_DEFAULTS])
        else:
            sides = list(shape) if isinstance(shape, Iterable) else [shape]
            name = encoder or ("squares" if len(sides) == 1 else "pooled")
            defaults = {"encoder": name, **_DEFAULTS, **_OWN_DEFAULTS.get(name, {})}
            if encoder is None and name == "squares" and isinstance(size := sides[0], int):
                # There are no more products of two inputs than these for the squares to span.
                defaults["units"] = min(defaults["units"], max(size * (size + 1) // 2, 2))
            if given.get("expansion", 3) != 3:
                defaults.pop("units", None)
            if behind and name in _OF_BLOCKS:
                defaults["backbone_output"] = "blocks"
        return {name: value for name, value in defaults.items() if given.get(name) is None}

    def hidden(self, features: Tensor) -> Tensor:
        """Return the units' activations ``(batch, units)``, from the result of ``encode``."""
        return self.encoder(features)

    def scores(self, features: Tensor) -> Tensor:
        """Return scores near 1 for the right class and near 0 for the others."""
        return self.encoder.read(features, self.readout)

    def solve(self, examples: SummedExamples) -> tuple[dict[str, Tensor], Tensor]:
        readout, scores = self._regress(examples)
        if self.blend:
            readout, scores = pattern_matched(self.sums, readout, examples, scores, self.balance)
        else:
            readout, scores = rescaled(self.sums, readout, scores, self.balance)
        return {"readout": readout}, scores
