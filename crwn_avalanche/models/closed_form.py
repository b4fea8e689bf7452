"""A read-out of fixed random features that is solved, not trained, and so forgets nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from crwn_avalanche.errors import CRWNError, NotApplicable, check_memory, check_number
from crwn_avalanche.models.backbone import BackboneOptions
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.encoders import count_units, make_encoder
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.tasks import TaskState
from crwn_avalanche.recipes import Recipe
from crwn_avalanche.registry import register

# A label beyond this is an identifier or a mistake, and each class below it would take a row.
MOST_CLASSES = 100_000
_BLOCK = 512


class Sums(nn.Module):
    """All that the square loss needs of features ``H`` and one-hot labels ``Y``, in float64.

    Attributes:
        gram: ``HᵀH``, of which only the lower triangle is kept up.
        by_class: ``YᵀH``.
        counts: The examples of each class.
    """

    gram: Tensor
    by_class: Tensor
    counts: Tensor

    def __init__(self, units: int, classes: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("gram", torch.zeros(units, units, dtype=torch.float64, device=device))
        self.register_buffer("by_class", self.gram.new_zeros(classes, units))
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.int64, device=device))

    def resize(self, classes: int) -> None:
        if extra := classes - len(self.counts):
            check_memory(f"a read-out for {classes:,} classes", 32 * classes * len(self.gram))
            self.by_class = F.pad(self.by_class, (0, 0, 0, extra))
            self.counts = F.pad(self.counts, (0, extra))

    def make_room(self, labels: Tensor) -> None:
        self.resize(max(len(self.counts), int(labels.max()) + 1))

    def add(self, hidden: Tensor, labels: Tensor) -> None:
        hidden = hidden.detach().double()
        for start in range(0, len(self.gram), _BLOCK):
            end = start + _BLOCK
            self.gram[start:end, :end].addmm_(hidden[:, start:end].T, hidden[:, :end])
        self.by_class.index_add_(0, labels, hidden)
        self.counts += labels.bincount(minlength=len(self.counts))

    def _apply(self, fn: Any, recurse: bool = True) -> "Sums":
        """Follow the model to another device but not to another type: ``model.float()`` would cost digits."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)


@register("model")
class ClosedFormNet(ContinualModel):
    """``y = W h(x)`` with ``Wᵀ = (HᵀH + λI)⁻¹ HᵀY`` over all examples so far.

    The sums add up, so examples in any order and any portions give the jointly trained read-out. Train it
    with the ``ClosedForm`` strategy or with ``partial_fit``. ``num_classes`` grows when higher labels arrive.

    Args:
        expansion: Units for each input. Memory grows with the square of the units.
        units: The number of units, in place of ``expansion``.
        encoder: As for ``FlyNet``.
        ridge: ``λ``.
    """

    independent_tasks = False
    needs_task_labels = False
    default_recipe = Recipe(epochs=1, batch_size=512, loss="square")
    readout: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 3,
        units: int | None = None,
        encoder: str = "pooled",
        ridge: float = 30.0,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_number("ridge", ridge)
        self.ridge = ridge
        self.units = count_units(self.feature_shape, expansion, units)
        # Solving holds four such matrices: the old sums, the new, the system and its factor.
        check_memory(f"the Gram matrix of {self.units:,} units", 4 * 8 * self.units**2)
        self.encoder = make_encoder(encoder, self.feature_shape, self.units, self.generator("encoder"))
        # One pass has no use for an encoder's wide features, so only a backbone's are kept.
        self.costly_encoding = self.backbone is not None
        self.sums = self.new_sums()
        self.register_buffer("readout", torch.zeros(num_classes, self.units))

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState()

    def task_parameters(self, label: int) -> list[nn.Parameter]:
        raise NotApplicable("ClosedFormNet has nothing for gradients to train: use the ClosedForm strategy")

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder.prepare(super().encode(x))

    def hidden(self, features: Tensor) -> Tensor:
        """The units' activations ``(batch, units)``, from the result of ``encode``."""
        return self.encoder(features)

    def forward_task(self, features: Tensor, task: None) -> Tensor:
        """Scores near 1 for the right class and near 0 for the others. A class never seen comes last."""
        scores, seen = self.encoder.read(features, self.readout), self.sums.counts > 0
        return torch.where(seen, scores, scores.amin(1, keepdim=True) - seen.any().to(scores.dtype))

    @torch.no_grad()
    def partial_fit(self, x: Tensor, y: Tensor) -> None:
        """Take in more examples and solve again, which costs ``units³``: give it large portions."""
        if not len(x) or len(x) != len(y):
            raise CRWNError(f"partial_fit needs inputs and as many labels, but got {len(x)} and {len(y)}")
        guard, sums = Guard(), self.new_sums()
        y = guard.labels(y.to(self.device), MOST_CLASSES)
        guard.inputs(x)
        guard.settle()
        sums.make_room(y)
        for inputs, labels in zip(x.split(_BLOCK), y.split(_BLOCK), strict=True):
            self.accumulate(sums, self.encode(inputs.to(self.device)), labels)
        self.solve(sums)

    def new_sums(self) -> Sums:
        return Sums(self.units, self.num_classes, self.device)

    def accumulate(self, sums: Sums, features: Tensor, labels: Tensor) -> None:
        sums.add(self.hidden(features), labels)

    def solve(self, new: Sums) -> None:
        """Add sums, which are used up, and solve. If that fails, the model is left as it was."""
        old = self.sums
        new.gram += old.gram
        new.by_class[: self.num_classes] += old.by_class
        new.counts[: self.num_classes] += old.counts
        system = new.gram.clone()
        system.diagonal().add_(self.ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        del system
        readout = torch.cholesky_solve(new.by_class.T, factor).T.to(self.readout.dtype).contiguous()
        if failed or not readout.isfinite().all():
            raise CRWNError(f"no read-out with ridge={self.ridge}: raise it, or look for NaN and huge inputs")
        self.sums, self.readout, self.num_classes = new, readout, len(readout)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}readout")) is not None:
            self.num_classes = len(stored)
            self.readout = self.readout.new_zeros(self.num_classes, self.units)
            self.sums.resize(self.num_classes)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
