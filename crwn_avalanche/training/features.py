"""Caching the results of an expensive encoder, so that an image is encoded once and not once an epoch."""

import math
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.memory import machine_memory
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.loading import KeptTask
from crwn_avalanche.features.chunks import cores
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel
from crwn_avalanche.models.guard import Guard

_CHUNK = 128
# Test sets come round again after every task, so small features are worth keeping for all of them.
_KEPT_BYTES = 2**29


def cached_origin(model: ContinualModel, batch: Sequence[Tensor]) -> tuple[Any, Tensor] | None:
    """Return the batch's data and rows if its features come from the cache, which has checked those inputs."""
    return getattr(batch, "origin", None) if model.costly_encoding and not model.awaits_filters else None


class FeatureCache:
    """Features of the data in use, and of earlier data up to 512 MiB. Too large for memory, they go to disk."""

    def __init__(self) -> None:
        self._features: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._digests: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._backbone: Any = None

    def __reduce__(self) -> tuple:
        return FeatureCache, ()

    def encode(self, model: ContinualModel, batch: Sequence[Tensor]) -> Tensor:
        """Return ``model.encode(batch[0])``, looked up if the batch says where it came from."""
        origin = cached_origin(model, batch)
        if origin is None:
            return model.encode(batch[0])
        data, rows = origin
        features = self._features_of(model, data)
        return moved(features.index_select(0, rows.to(features.device)), model.device)

    def digests(self, model: ContinualModel, batch: Sequence[Tensor]) -> Tensor:
        """Return the digests of a closed-form model's batch, as it was before augmentation. No file is read twice."""
        if plain := getattr(batch, "unaugmented", None):
            return image_digests(plain[0], model.catalog.preprocessing)
        if origin := cached_origin(model, batch):
            self._features_of(model, origin[0])
            return self._digests[origin[0]][origin[1].cpu()]
        return _digests_of(model, batch[0], *getattr(batch, "origin", None) or (None, None))

    def _features_of(self, model: ContinualModel, data: Any) -> Tensor:
        if model.backbone is not self._backbone:  # it has been adapted, or that has been taken back
            self._backbone = model.backbone
            self._features.clear()
        if data not in self._features:
            self._evict()
            digests: list[Tensor] | None = [] if isinstance(model, ClosedFormModel) else None
            self._features[data] = encode_all(model, data, digests)
            if digests:
                self._digests[data] = torch.cat(digests)
        return self._features[data]

    def logits(self, model: ContinualModel, batch: Sequence[Tensor], task_labels: Any) -> Tensor:
        if model.costly_encoding and (task_labels is not None or model.router is None):
            return model.classify(self.encode(model, batch), task_labels)
        return model(batch[0], task_labels)

    def _evict(self) -> None:
        """Drop the largest first: those are training sets, which do not come round again."""
        while sum(features.nbytes for features in self._features.values()) > _KEPT_BYTES:
            del self._features[max(self._features, key=lambda data: self._features[data].nbytes)]


@torch.inference_mode(False)
@torch.no_grad()
def encode_all(model: ContinualModel, data: Any, digests: list[Tensor] | None = None) -> Tensor:
    """Encode every example, and append the digests of each chunk to ``digests`` if that is given.

    The chunks never vary, so that an image's features do not depend on the batch that it is wanted in.
    """
    features, guard = torch.empty(0), Guard()
    step = _CHUNK if model.backbone is None else _CHUNK * math.ceil(cores() / 8)
    pause = 0.5 if sys.stderr.isatty() else 60  # a log gets a line a minute
    bar = tqdm(
        desc="encoding", total=len(data), unit=" images", delay=4 * pause, mininterval=pause, leave=False
    )
    with bar, model.storing():
        for start in range(0, len(data), step):
            rows = torch.arange(start, min(start + step, len(data)), device=model.device)
            x = data.inputs(rows).to(model.device)
            guard.inputs(x)
            if digests is not None:
                digests.append(_digests_of(model, x, data, rows))
            chunk = model.encode(x)
            if not start:
                features = _allocate(len(data), chunk)
            features[start : start + step] = chunk
            bar.update(len(x))
    guard.settle()
    return features


def _digests_of(model: ContinualModel, x: Tensor, data: Any, rows: Any) -> Tensor:
    """Return the digests of ``x``, which is ``data.inputs(rows)`` if ``data`` is not None."""
    if not x.is_cpu and isinstance(data, KeptTask):  # the device has normalised it, with rounding of its own
        x = data.inputs(rows.cpu())
    return image_digests(x, model.catalog.preprocessing)


def _allocate(count: int, like: Tensor) -> Tensor:
    shape, size = (count, *like.shape[1:]), count * like[0].nbytes
    if like.is_cuda and size <= torch.cuda.mem_get_info(like.device)[0] / 4:
        return like.new_empty(shape)
    if size <= machine_memory() / 4:
        return torch.empty(shape, dtype=like.dtype)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(like.dtype).view(shape)
