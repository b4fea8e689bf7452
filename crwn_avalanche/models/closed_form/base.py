"""What all closed-form models share: they sum, solve, grow with their classes, and calibrate."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.errors import CRWNError, NotApplicable
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.features.store import image_numbers
from crwn_avalanche.models.calibration import calibrate
from crwn_avalanche.models.closed_form.sums import Portion, Sums
from crwn_avalanche.models.encoded import EncodedModel
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState

# A label beyond this is an identifier or a mistake, and each class below it would take a row.
MOST_CLASSES = 100_000
BATCH = 512
CALIBRATED_ON = 500


class SolvedModel(EncodedModel):
    """A classifier that is solved from sums, and so ends the same whatever the order of its examples.

    A method implements ``fit`` and ``scores``, and calls ``_start`` once it knows the size of its vectors. Train
    it with the ``ClosedForm`` strategy or with ``partial_fit``. ``num_classes`` grows when higher labels arrive.

    Attributes:
        products: Which products of the vectors the method needs, as for ``Sums``.
        knee: Where scores are bent on their way to probabilities, as for ``Calibration``.
    """

    independent_tasks = False
    needs_task_labels = False
    default_recipe = Recipe(epochs=1, batch_size=BATCH, loss="square")
    products = "pooled"
    rough_products = False
    knee: float | None = None

    def _worth_keeping(self, encoder: Encoder) -> bool:
        """There is only one pass, so keeping pays only where encoding takes milliseconds an image."""
        return not encoder.drawn

    def _start(self, **read_out: Tensor) -> None:
        """``read_out`` has what ``fit`` gives, for a model that has learned nothing."""
        self.sums, self._read_out, self._growing = self.new_sums(), list(read_out), list(read_out)
        for name, tensor in read_out.items():
            self.register_buffer(name, tensor)

    # What a method implements.

    def fit(self, sums: Sums) -> dict[str, Tensor]:
        """The read-out, by name, for these sums. Classes without examples may get anything finite."""
        raise NotImplementedError

    def scores(self, vectors: Tensor, **read_out: Tensor) -> Tensor:
        """``(batch, classes)``. The best score should be the lower, the less an input is like any class."""
        raise NotImplementedError

    # What every method gets.

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState()

    def task_parameters(self, label: int) -> list[nn.Parameter]:
        raise NotApplicable(
            f"{type(self).__name__} has nothing for gradients to train: use the ClosedForm strategy"
        )

    def forward_task(self, features: Tensor, task: None) -> Tensor:
        """A class that was never seen comes last."""
        scores = self._read(features)
        seen = (self.sums.counts > 0).to(scores.device)
        return torch.where(seen, scores, scores.amin(1, keepdim=True) - seen.any().to(scores.dtype))

    def _read(self, features: Tensor) -> Tensor:
        # Distances are small differences of large sums, which 16 bits would lose.
        with without_autocast(features.device):
            vectors = self.vectors(features.to(self.placeholder.dtype))
            return self.scores(vectors, **{name: self.get_buffer(name) for name in self._read_out})

    @torch.no_grad()
    def partial_fit(self, x: Tensor, y: Tensor) -> None:
        """Take in inputs ``(n, *input_shape)`` and classes ``(n,)``, and solve again. Give it large portions."""
        if not len(x) or len(x) != len(y):
            raise CRWNError(f"partial_fit needs inputs and as many labels, but got {len(x)} and {len(y)}")
        guard = Guard()
        y = guard.labels(y.cpu(), MOST_CLASSES)
        guard.inputs(x)
        guard.settle()
        self.draw_filters(x)
        portion = Portion(lambda rows: self.encode(x[rows.to(x.device)].to(self.device)), y)
        self.solve(self.sums_of(portion, torch.arange(len(y))), portion)
        self.remember(image_numbers(x))
        self.catalog.add_classes(y.unique().tolist())

    @torch.no_grad()
    def learn_features(self, features: Tensor, labels: Tensor) -> float | None:
        """Learn examples that are given as the result of ``encode``, and return the held-out accuracy."""
        portion = Portion(lambda rows: features[rows].to(self.device), labels)
        return self.solve(self.sums_of(portion, torch.arange(len(labels))), portion)

    @property
    def counts(self) -> Tensor:
        """The number of examples that each class has had."""
        return self.sums.counts

    def new_sums(self) -> Sums:
        return Sums(self.size, self.num_classes, self.device, self.products)

    def accumulate(self, sums: Sums, features: Tensor, labels: Tensor) -> None:
        sums.add(self.vectors(features), labels, rough=self.rough_products)

    def sums_of(self, portion: Portion, rows: Tensor) -> Sums:
        sums = self.new_sums()
        sums.make_room(portion.labels)
        for some in rows.split(BATCH) if len(rows) else ():
            self.accumulate(sums, portion.features(some), portion.labels[some])
        return sums

    def vectors_of(self, portion: Portion, rows: Tensor) -> Tensor:
        parts = [self.vectors(portion.features(some)) for some in rows.split(BATCH) if len(some)]
        return torch.cat(parts).to(self.sums.gram.device) if parts else self.sums.by_class[:0].float()

    @torch.no_grad()
    def solve(self, sums: Sums, portion: Portion, choose: bool | None = None) -> float | None:
        """Add the sums of ``portion``, which are used up. If that fails, the model is left as it was.

        Returns the accuracy on the portion's held-out examples, of a read-out that was solved without them.
        ``choose`` says whether the model chooses its own settings anew. None leaves that to the model.
        """
        rows, total = portion.held_rows(CALIBRATED_ON), sums.merge(self.sums)
        others = copy.deepcopy(total).merge(self.sums_of(portion, rows), -1)
        scores = self.scores(self.vectors_of(portion, rows).double(), **self._checked(self.fit(others)))
        return self._adopt(total, self.fit(total), scores, portion.labels[rows])

    def _checked(self, read_out: dict[str, Tensor]) -> dict[str, Tensor]:
        if not all(tensor.isfinite().all() for tensor in read_out.values()):
            raise CRWNError(
                f"{type(self).__name__} has no solution for this data: look for NaN and huge inputs"
            )
        return read_out

    def _adopt(self, sums: Sums, read_out: dict[str, Tensor], scores: Tensor, labels: Tensor) -> float | None:
        """``scores`` are those of held-out examples with these ``labels``."""
        read_out = self._checked(
            {name: t.to(self.placeholder.dtype).contiguous() for name, t in read_out.items()}
        )
        seen = sums.counts.cpu() > 0
        scores, labels = scores.cpu()[:, seen], seen.cumsum(0)[labels] - 1
        self.catalog.calibration = calibrate(scores, labels, self.catalog.calibration, self.knee)
        self.sums, self.num_classes = sums, len(seen)
        for name, tensor in read_out.items():
            self.register_buffer(name, tensor.to(self.device))
        return float((scores.argmax(1) == labels).double().mean()) if len(labels) else None

    def learning_state(self) -> list[Tensor]:
        return [self.sums.gram, self.sums.by_class]

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (counts := state_dict.get(f"{prefix}sums.counts")) is not None:
            self.num_classes = len(counts)
            self.sums.resize(self.num_classes)
        for name in self._growing:
            if (stored := state_dict.get(f"{prefix}{name}")) is not None:
                self.register_buffer(name, self.get_buffer(name).new_zeros(stored.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
