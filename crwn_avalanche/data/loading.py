"""Tasks that serve a source's examples, from memory or from where they are."""

import functools

import torch
from torch import Tensor

from crwn_avalanche.data.preprocessing import Preprocessing, as_floats
from crwn_avalanche.data.sources import Subset, chunks
from crwn_avalanche.data.tasks import OnDevices, TaskData


class StreamedTask(TaskData):
    """A task that reads every batch from its source. Shallow copies share its data."""

    def __init__(self, subset: Subset, preprocessing: Preprocessing) -> None:
        super().__init__(torch.from_numpy(subset.labels))
        self.subset, self.transform, self.preprocessing = subset, subset.transform, preprocessing

    def values(self, indices: Tensor) -> Tensor:
        """Return a new tensor of these examples, not yet normalised."""
        rows = self.subset.rows[indices.cpu().numpy()]
        return as_floats(self.subset.source.read(rows, self.preprocessing.shape))

    def inputs(self, indices: Tensor) -> Tensor:
        values = self.values(indices)
        return self.preprocessing.normalise_(
            self.transform(values, indices.to(values.device)) if self.transform else values
        )


class KeptTask(StreamedTask):
    """A task that reads its source at first use and keeps the values, as bytes if that loses nothing."""

    @functools.cached_property
    @torch.inference_mode(False)  # the first use may be an evaluation
    def kept(self) -> OnDevices:
        subset, preprocessing = self.subset, self.preprocessing
        values = torch.empty(len(self), *preprocessing.shape, dtype=torch.uint8)
        for run in chunks(len(self), preprocessing.shape):
            batch = subset.source.read(subset.rows[run], preprocessing.shape)
            if values.dtype == torch.uint8 and batch.dtype != torch.uint8:
                packed = (batch * 255).round_().clamp_(0, 255).byte()
                if torch.equal(as_floats(packed), batch):
                    batch = packed
                else:
                    values = as_floats(values)
            values[run] = batch if values.dtype == torch.uint8 else as_floats(batch)
        del self.subset  # the source may hold much memory, or a temporary file
        return OnDevices(values)

    def values(self, indices: Tensor) -> Tensor:
        return as_floats(self.kept.on(indices.device).index_select(0, indices))
