"""Closed-form models that are solved from sums over their examples."""

from collections.abc import Iterator, Sequence
from typing import Unpack

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import check_int
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples
from crwn_avalanche.models.closed_form.base import BATCH, ClosedFormModel, ClosedFormOptions
from crwn_avalanche.models.closed_form.sample import Sample

SAMPLE_SIZE = 1000
_FOLDS = 10


class SummedModel(ClosedFormModel):
    """A model that follows from ``ClassSums`` and a ``Sample``, and so ends the same in any order of examples.

    A method implements ``read`` and either ``fit`` or ``solve``, and calls ``_start`` once it knows its ``size``.

    Args:
        sample_size: How many examples' features are kept, to calibrate on. With 0 none are.

    Attributes:
        products: Which products of the vectors the method needs, as for ``ClassSums``.
        float32: Whether those may be taken, and solved, in float32.
    """

    products = "shared"
    float32 = False

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_int("sample_size", sample_size, 0)
        self.sample = Sample(sample_size)

    def _start(self, **readout: Tensor) -> None:
        """Make the sums, and register what ``fit`` would return for a model that has learned nothing."""
        self.sums, self._readout_names = self._new_sums(), list(readout)
        for name, tensor in readout.items():
            self.register_buffer(name, tensor)

    # What a method implements.

    def fit(self, sums: ClassSums) -> dict[str, Tensor]:
        """Return the read-out's tensors by name. Classes without examples may get anything finite."""
        raise NotImplementedError

    def read(self, vectors: Tensor, readout: dict[str, Tensor]) -> Tensor:
        """Return the scores that a result of ``fit`` gives these vectors."""
        raise NotImplementedError

    def solve(self, examples: SummedExamples) -> tuple[dict[str, Tensor], Tensor]:
        """Return the read-out, and the scores of ``examples`` by cross-validation."""
        # A fold takes about a tenth of a class at most, so a sample of ample data is a single fold.
        labels = examples.labels.cpu()
        copies = examples.copies.cpu()
        before = copies.cumsum(0) - copies
        place_in_class = before - before[torch.searchsorted(labels, labels)] + copies / 2
        folds = (place_in_class * _FOLDS / self.counts.cpu()[labels]).long()
        scores = self.sums.by_class.new_zeros(len(labels), self.num_classes)
        for fold in folds.unique():
            rows = (folds == fold).nonzero()[:, 0].to(scores.device)
            left_out = self._new_sums()
            for batch in rows.repeat_interleave(examples.copies[rows]).split(BATCH):
                left_out.add(examples.vectors[batch], examples.labels[batch])
            scores[rows] = self.read(
                examples.vectors[rows].double(), self.fit(left_out.neg_().add_(self.sums))
            )
        return self.fit(self.sums), scores

    # What every method gets.

    def update(self, batches: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        sums, sample = self._new_sums(), self.sample
        for features, labels in batches:
            sums.add(self.vectors(features), labels, float32=self.float32)
            sample = sample.with_batch(features, labels)
        self.sums, self.sample = sums.add_(self.sums), sample
        examples = self._examples()
        readout, scores = self.solve(examples)
        for name, tensor in readout.items():
            setattr(self, name, tensor.to(self.placeholder.dtype).to(self.device).contiguous())
        return scores, examples.labels

    def scores(self, features: Tensor) -> Tensor:
        return self.read(self.vectors(features), {name: getattr(self, name) for name in self._readout_names})

    def learning_state(self) -> list[Tensor]:
        return [*self.sums.buffers(), *self.sample.buffers()]

    def _new_sums(self) -> ClassSums:
        return ClassSums(self.size, self.num_classes, self.device, self.products)

    def _examples(self) -> SummedExamples:
        """Return the sample beside the sums, but for any example that is the only one of its class."""
        sample, device = self.sample, self.sums.gram.device
        rows = (sample.copies < self.counts[sample.labels]).nonzero()[:, 0]
        if len(rows):
            vectors = self.vectors(sample.features[rows].to(self.placeholder.dtype))
        else:
            vectors = torch.zeros(0, self.size)
        return SummedExamples(
            vectors.to(device), sample.labels[rows].to(device), sample.copies[rows].to(device)
        )

    def _recalibrates(self) -> bool:
        return self.catalog.calibration is None or self.sample.represents(self.counts)
