"""A frozen network in front of a model."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones import describe_network, open_network, stored_view
from crwn_avalanche.features.backbones.from_transformers import renamed
from crwn_avalanche.features.chunks import in_chunks
from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.features.store import FeatureStore

# On a CPU, eight images of 224 px at a time are the fastest: their activations stay in the cache.
_CPU_PIXELS, _GPU_PIXELS = 8 * 224 * 224, 128 * 224 * 224


class BackboneOptions(TypedDict, total=False):
    """What every model takes to put a frozen network in front of itself. ``ContinualModel`` describes them."""

    backbone: nn.Module | str | Path | None
    backbone_size: int | None
    backbone_crop: bool | float | None
    backbone_output: str
    backbone_precision: str


class Backbone(nn.Module):
    """Turns ``(batch, *input_shape)`` into flat features and never trains, batch statistics included.

    Features are looked up in the feature store, and added to it within ``storing``.

    Attributes:
        widths: The features are these many from each of the network's outputs, side by side.
        seconds: The time that the network has run for.
    """

    def __init__(
        self,
        network: nn.Module | str | Path,
        input_shape: Sequence[int],
        size: int | None = None,
        crop: bool | float | None = None,
        output: str = "pooled",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        check_choice("backbone_output", output, ("pooled", "blocks"))
        check_choice("backbone_precision", precision, ("auto", "float32", "bfloat16"))
        self.name = type(network).__name__ if isinstance(network, nn.Module) else str(network)
        self.name = Path(self.name).name if Path(self.name).is_absolute() else self.name
        self.source = open_network(network, size)
        if self.source.view is None and (size, crop) != (None, None):
            raise CRWNError(
                "backbone_size and backbone_crop need a named network: a module gets inputs as they are"
            )
        if self.source.view is not None:
            if len(input_shape) != 3 or input_shape[0] not in (1, 3):
                raise CRWNError(
                    f"{self.name} takes grey or RGB images, not inputs of shape {tuple(input_shape)}"
                )
            self.source = dataclasses.replace(self.source, view=self.source.view.overridden(size, crop))
        self.network, self.input_shape = self.source.module, tuple(input_shape)
        self.wanted_precision, self.seconds, self._storing = precision, 0.0, False
        self.eval()
        try:
            self.widths = [part.shape[1] for part in self._probe()][: 1 if output == "pooled" else None]
        except (RuntimeError, ValueError, AssertionError) as error:
            raise CRWNError(
                f"the backbone cannot take inputs of shape {self.input_shape}: {error}"
            ) from error
        self.output_shape = (sum(self.widths),)
        self.requires_grad_(False)
        self._identity, self._identified = self._identify(), self._edits()

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    @property
    def precision(self) -> str:
        """bfloat16 features lose no accuracy, and come twice as fast where the processor has that type."""
        if self.wanted_precision != "auto":
            return self.wanted_precision
        return "bfloat16" if self.source.view is not None and _has_bfloat16(self._device) else "float32"

    def describe(self) -> dict[str, Any] | None:
        """What a checkpoint needs besides the weights, as JSON values."""
        description = describe_network(self.source)
        return description and {**description, "precision": self.wanted_precision}

    def restore(self, description: Mapping[str, Any] | None) -> None:
        """A stored model keeps the preprocessing that it was trained with, whatever the network's config says now."""
        if self.source.view is not None:
            self.source = dataclasses.replace(self.source, view=stored_view(self.source, description))
            self.wanted_precision = description["precision"] if description else "float32"

    @contextmanager
    def storing(self) -> Iterator[None]:
        """For images that will come again. Random augmentations, or a stranger's photographs, would not."""
        before, self._storing = self._storing, True
        try:
            yield
        finally:
            self._storing = before

    @torch.no_grad()
    def forward(self, x: Tensor, preprocessing: Preprocessing | None = None) -> Tensor:
        """``preprocessing`` is what ``x`` went through. Where that is unknown, its values are left alone."""
        pixels = self.source.view is not None and preprocessing is not None and preprocessing.pixels
        if preprocessing is not None and pixels:
            x = preprocessing.restore(x)
        # A graph for any batch size can neither count chunks nor look anything up.
        if exporting() or torch.compiler.is_compiling() or x.shape[0] == 0:
            return torch.cat(self._read(x, pixels), 1)[:, : self.output_shape[0]]
        about = {"network": self.name, "precision": self.precision}
        if self.source.view is not None:
            about["size"] = " × ".join(map(str, self.source.view.shape[1:]))
        if self._identified != (edits := self._edits()):
            self._identity, self._identified = self._identify(), edits
        view = self.source.view and dataclasses.asdict(self.source.view)
        settings = [self._identity, view, list(x.shape[1:]), pixels, self.precision]
        store, kept = FeatureStore.of(tensors_digest({}, settings)), about if self._storing else None
        features = store.through(x, lambda new: self._compute(new, pixels), kept)
        return features[:, : self.output_shape[0]].contiguous()

    def _compute(self, x: Tensor, pixels: bool) -> Tensor:
        def features(chunk: Tensor) -> Tensor:
            rough = self.precision == "bfloat16"
            precision = torch.autocast(x.device.type, torch.bfloat16) if rough else without_autocast(x.device)
            with torch.no_grad(), precision:
                return torch.cat([part.float() for part in self._read(chunk, pixels)], 1)

        start, view = time.perf_counter(), self.source.view
        if view is None:  # a user's module may keep state that threads would share
            result = features(x)
        else:
            pixels_at_once = _CPU_PIXELS if x.is_cpu else _GPU_PIXELS
            result = in_chunks(features, x, max(1, pixels_at_once // (view.shape[1] * view.shape[2])))
        self.seconds += time.perf_counter() - start
        return result

    def _read(self, x: Tensor, pixels: bool) -> list[Tensor]:
        if self.source.view is not None:
            x = self.source.view(x, pixels)
            x = x if exporting() else x.contiguous(memory_format=torch.channels_last)
        return self.source.read(self.network, x)

    @torch.no_grad()
    def _probe(self) -> list[Tensor]:
        ramp = torch.linspace(0, 1, 2 * torch.Size(self.input_shape).numel()).view(2, *self.input_shape)
        return self._read(ramp.to(self._device), pixels=False)

    def _identify(self) -> str:
        """A module of the user's has no name that stands for its code, so it is also known by what it does."""
        if self.source.view is not None:
            return tensors_digest(self.network.state_dict(), None)
        return tensors_digest({**self.network.state_dict(), "": self._probe()[0]}, repr(self.network))

    @property
    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self.network.parameters()), torch.device("cpu"))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        start = f"{prefix}network."
        stored = {key.removeprefix(start): state_dict[key] for key in state_dict if key.startswith(start)}
        if self.source.library == "transformers" and stored.keys() - self.network.state_dict().keys():
            for key in stored:
                del state_dict[start + key]
            state_dict.update({start + key: value for key, value in renamed(self.network, stored).items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _edits(self) -> list[tuple[int, int]]:
        """Changes when weights are loaded, moved or edited, which a user may do to a module of their own."""
        tensors = [*self.network.parameters(), *self.network.buffers()]
        return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Without these instructions torch emulates the type, which is slower than float32.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
