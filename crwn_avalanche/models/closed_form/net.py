"""A read-out of fixed random features that is solved, not trained, and so forgets nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from crwn_avalanche._utils.errors import check_memory, check_number
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.features.encoders import count_units
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.closed_form import ridge as regression
from crwn_avalanche.models.closed_form.base import BATCH, CALIBRATED_ON, SolvedModel
from crwn_avalanche.models.closed_form.blend import blended, support
from crwn_avalanche.models.closed_form.sums import Portion, Sums, add_products

_OF_BLOCKS = ("squares", "blocks")
# These encoders bring defaults of their own, which were chosen on validation data. The square loss, by which
# `auto` chooses, wants four times the ridge that is most accurate for patches.
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "blocks": {"units": 7000, "ridge": "auto", "balance": 0.5},
    "squares": {"units": 7000, "ridge": "auto", "balance": 0.75, "blend": True},
    "patches": {"units": 14_336, "ridge": 300.0, "balance": 0.5},
}


@register("model", formerly={"balance": 0.0, "blend": False})
class ClosedFormNet(SolvedModel):
    """``y = W h(x)`` with ``Wᵀ = (HᵀH + λI)⁻¹ HᵀY`` over all examples so far.

    The sums add up, so examples in any order and any portions give the jointly trained read-out. Train it
    with the ``ClosedForm`` strategy or with ``partial_fit``. ``num_classes`` grows when higher labels arrive.

    Args:
        expansion: Units for each input. Memory grows with the square of the units.
        units: The number of units, in place of ``expansion``.
        encoder: As for ``FlyNet``. By default ``pooled``, and behind a backbone ``blocks``, which brings
            defaults of its own: 7,000 units, ``ridge="auto"``, ``balance=0.5`` and ``backbone_output="blocks"``.
            ``squares`` brings the same, but with ``balance=0.75`` and ``blend=True``.
            ``patches`` brings 14,336 units, ``ridge=300`` and ``balance=0.5``.
        ridge: ``λ``, by default 30. ``auto`` chooses it again as the examples grow, from a fifth of each class.
        balance: Each class's scores are divided by this power of its strength, which keeps a rare class from being
            drowned: the score of its own mean, times ``n / (n + 100)`` for its ``n`` examples. By default 0.
        blend: Whether a class's score draws on those of the classes that it resembles. Its strength is then
            ``n / (n + 100)`` alone. By default false.
    """

    knee = regression.KNEE
    encoder: Encoder
    readout: Tensor
    held_gram: Tensor
    held_by_class: Tensor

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
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        given: dict[str, Any] = {
            "units": units,
            "encoder": encoder,
            "ridge": ridge,
            "balance": balance,
            "blend": blend,
            **options,
        }
        given |= _defaults({"expansion": expansion, **given})
        self.arguments |= self.dependent_defaults(self.arguments)
        self.ridge, self.balance, self.blend = given.pop("ridge"), given.pop("balance"), given.pop("blend")
        name, units = given.pop("encoder"), given.pop("units")
        super().__init__(input_shape, num_classes, seed=seed, **given)
        regression.check_ridge(self.ridge)
        check_number("balance", self.balance, zero=True, below=2)
        units = count_units(self.feature_shape, expansion, units)
        # Solving holds four such matrices: the old sums, the new, the system and its factor.
        check_memory(f"the Gram matrix of {units:,} units", 4 * 8 * units**2)
        self._add_encoder(name, units)
        self.units, self.rough_products = self.size, name in _OWN_DEFAULTS
        check_memory(
            f"the Gram matrix of {self.units:,} units", (4 + (self.ridge == "auto")) * 8 * self.units**2
        )
        self._start(readout=torch.zeros(num_classes, self.units))
        if self.ridge == "auto":
            self.register_buffer("held_gram", torch.zeros(self.units, self.units))
            self.register_buffer("held_by_class", torch.zeros(num_classes, self.units))
            self._growing.append("held_by_class")

    @classmethod
    def dependent_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Empty for a subclass with a constructor of its own, which need not take these arguments."""
        return _defaults(given) if cls.__init__ is ClosedFormNet.__init__ else {}

    def hidden(self, features: Tensor) -> Tensor:
        """The units' activations ``(batch, units)``, from the result of ``encode``."""
        return self.encoder(features)

    def vectors(self, features: Tensor) -> Tensor:
        return self.hidden(features)

    def absorb(self, new: Sums) -> None:
        """Add sums from ``new_sums`` and solve. Without their examples, ridge and confidence are not revised."""
        self.solve(new, Portion(lambda rows: rows, torch.zeros(0, dtype=torch.long)), choose=False)

    def _read(self, features: Tensor) -> Tensor:
        """Scores near 1 for the right class and near 0 for the others."""
        return self.encoder.read(features, self.readout)

    @torch.no_grad()
    def solve(self, sums: Sums, portion: Portion, choose: bool | None = None) -> float | None:
        total, held, ridge = sums.merge(self.sums), {}, self.ridge
        if ridge == "auto":
            held, ridge = self._held_with(portion, len(total.counts)), self.catalog.ridge
            if ridge is None or (_has_grown(self.sums, total) if choose is None else choose):
                ridge = regression.choose(total, held["held_gram"], held["held_by_class"], ridge)
        rows = portion.held_rows(CALIBRATED_ON)
        vectors, labels = self.vectors_of(portion, rows), portion.labels[rows]
        readout, scores = regression.solve(total, ridge, vectors, labels, rough=self.rough_products)
        if self.blend and total.counts.any():
            readout, scores = blended(total, readout, self.balance, vectors, labels, scores)
        elif self.balance:
            strength = (total.means * readout).sum(1) * support(total.counts)
            weights = strength.clamp_min(1e-3) ** -self.balance
            readout, scores = readout * weights[:, None], scores * weights
        accuracy = self._adopt(total, {"readout": readout}, scores, labels)
        for name, tensor in held.items():
            self.register_buffer(name, tensor.to(self.device))
        self.catalog.ridge = ridge if self.ridge == "auto" else None
        return accuracy

    def _held_with(self, portion: Portion, classes: int) -> dict[str, Tensor]:
        """The held-out sums, with this portion's. They only choose the ridge, for which float32 is enough."""
        device = self.sums.gram.device
        gram = self.held_gram.to(device, torch.float32, copy=True)
        by_class = F.pad(self.held_by_class.to(gram), (0, 0, 0, classes - len(self.held_by_class)))
        for rows in portion.held_rows().split(BATCH):
            vectors = self.vectors_of(portion, rows).float()
            add_products(gram, vectors)
            by_class = by_class.index_add(0, portion.labels[rows].to(device), vectors)
        return {"held_gram": gram, "held_by_class": by_class}

    def learning_state(self) -> list[Tensor]:
        return [
            *super().learning_state(),
            *((self.held_gram, self.held_by_class) if self.ridge == "auto" else ()),
        ]


def _has_grown(before: Sums, now: Sums) -> bool:
    """Whether the examples have passed a power of 1.5. The best ridge moves slowly, and a search is dear."""
    old, new = (int(math.log(max(int(sums.counts.sum()), 1), 1.5)) for sums in (before, now))
    return new > old


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    behind = given.get("backbone") is not None
    defaults: dict[str, Any] = {
        "encoder": "blocks" if behind else "pooled",
        "ridge": 30.0,
        "balance": 0.0,
        "blend": False,
    }
    encoder = given.get("encoder") or defaults["encoder"]
    defaults |= _OWN_DEFAULTS.get(encoder, {})
    if given.get("expansion", 3) != 3:
        defaults.pop("units", None)
    if behind and encoder in _OF_BLOCKS:
        defaults["backbone_output"] = "blocks"
    return {name: value for name, value in defaults.items() if given.get(name) is None}
