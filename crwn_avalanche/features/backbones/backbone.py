"""A frozen network in front of a model."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.devices import without_autocast, without_tf32
from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.data.digests import pixel_keys
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones import describe_network, open_network, rebuild_network
from crwn_avalanche.features.backbones.base import Network, agree, library, network_inputs
from crwn_avalanche.features.backbones.from_transformers import renamed
from crwn_avalanche.features.backbones.transform import ImageTransform
from crwn_avalanche.features.chunks import in_chunks
from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.features.store import FeatureStore

# On a CPU, eight images of 224 px at a time are the fastest: their activations stay in the cache.
_CPU_PIXELS, _GPU_PIXELS = 8 * 224 * 224, 128 * 224 * 224


class BackboneOptions(TypedDict, total=False):
    """The keyword arguments for a frozen network in front of a model. ``ContinualModel`` describes them."""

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
        adapter: One that cannot be folded into the weights, and is applied on every pass.
    """

    frozen = True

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
        self.wanted_precision = precision
        self.seconds, self._storing = 0.0, False
        self.adapter: Any = None
        self._identified: tuple[Any, str] = None, ""
        self.use(open_network(network, size, crop))
        if input_shape:  # that of a plain module is known only once it meets its data
            self.measure(tuple(input_shape), output)

    def measure(self, input_shape: tuple[int, ...], output: str = "pooled") -> None:
        """Check that the network takes such inputs, and note the widths of its features."""
        self.input_shape = shape = input_shape
        if self.source.transform is not None and (len(shape) != 3 or shape[0] not in (1, 3)):
            raise CRWNError(f"{self.name} takes grey or RGB images, not inputs of shape {self.input_shape}")
        try:
            parts = self._probe()
        except CRWNError:
            raise
        except (RuntimeError, ValueError, AssertionError, TypeError) as error:
            raise CRWNError(
                f"the backbone cannot take inputs of shape {self.input_shape}: {error}"
            ) from error
        if self.source.transform is None and not agree(self._probe(other=1)[0][0], parts[0][0]):
            raise CRWNError(
                f"{self.name} gives one input other features from batch to batch, even in evaluation mode. "
                "Look for random masks or dropout, and for batch norms without running statistics."
            )
        self.widths = [part.shape[1] for part in parts][: 1 if output == "pooled" else None]
        self.output_shape = (sum(self.widths),)

    def use(self, source: Network) -> None:
        """Freeze this network and put it in the place of the present one."""
        self.source, self.network = source, source.module.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    @property
    def precision(self) -> str:
        """The type that the network computes in: ``float32`` or ``bfloat16``.

        bfloat16 features lose no accuracy, and come twice as fast where the processor has that type.
        """
        if self.wanted_precision != "auto":
            return self.wanted_precision
        return "bfloat16" if self.source.transform is not None and _has_bfloat16(self._device) else "float32"

    def describe(self) -> dict[str, Any] | None:
        """Return what a checkpoint needs besides the weights, as JSON values."""
        description = describe_network(self.source)
        return description and {**description, "precision": self.wanted_precision}

    def provenance(self) -> dict[str, Any]:
        """Return what tells this network from another of the same name, as JSON values."""
        which, added = (
            self.source.library,
            {} if self.adapter is None else self.adapter.state_dict(prefix=" "),
        )
        return {
            "digest": tensors_digest(self.network.state_dict() | added, None)[:16],
            "revision": self.source.revision,
            "library": which,
            "library_version": which and library(which).__version__,
        }

    def restore(self, description: Mapping[str, Any] | None) -> None:
        """Take on a stored model's architecture, preprocessing and pooling, whatever the library says today."""
        if (now := describe_network(self.source)) is None or description is None:
            return
        # What a description does not say stays as it is.
        description = {**now, **description, "view": now["view"] | description["view"]}
        self.wanted_precision = description["precision"]
        if all(description[key] == now[key] for key in ("architecture", "pooling")):
            transform = ImageTransform.from_json(description["view"])
            self.use(dataclasses.replace(self.source, transform=transform, revision=description["revision"]))
            return
        source, ours = rebuild_network(description), self.network.state_dict()
        shapes = {key: tensor.shape for key, tensor in source.module.state_dict().items()}
        fitting = {key: tensor for key, tensor in ours.items() if tensor.shape == shapes.get(key)}
        source.module.to(self._device).load_state_dict(fitting, strict=False)
        self.use(source)

    def check_frozen(self) -> None:
        """Refuse parameters that a user has added or unfrozen, since they would never train."""
        if names := [name for name, parameter in self.network.named_parameters() if parameter.requires_grad]:
            raise CRWNError(
                f"the backbone's parameter {names[0]} asks for gradients, but a backbone is frozen. Put what "
                "should train into the model itself, use a ModulatedNet, or call requires_grad_(False) on it."
            )

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Write computed features to the feature store within this context.

        It is for images that will come again, which random augmentations and photographs to predict would not.
        """
        before, self._storing = self._storing, True
        try:
            yield
        finally:
            self._storing = before

    @torch.no_grad()
    def forward(self, x: Tensor, preprocessing: Preprocessing | None = None, adapted: bool = True) -> Tensor:
        """Return the features ``(batch, n)`` of inputs that went through ``preprocessing``.

        Where that is unknown, the values of ``x`` are left alone. Unless ``adapted``, so is the ``adapter``.
        """
        if self.adapter is None or not adapted:
            return self._look_up(x, preprocessing, self.identity)
        with self.adapter.applied(self.network):
            return self._look_up(
                x, preprocessing, lambda: tensors_digest(self.adapter.state_dict(), self.identity())
            )

    def run(self, x: Tensor, preprocessing: Preprocessing | None = None) -> Tensor:
        """Return the pooled features with their gradients, and without the feature store."""
        if not exporting() and not len(x):  # a transformer cannot reshape an empty batch
            return self.run(x.new_zeros(1, *self.input_shape), preprocessing)[:0]
        return self.source.read(network_inputs(self.source, x, preprocessing))[0]

    def _look_up(self, x: Tensor, preprocessing: Preprocessing | None, identity: Callable[[], str]) -> Tensor:
        named, images = self.source.transform is not None, None
        if preprocessing is not None and preprocessing.pixels:
            images = preprocessing.restore(x)
        x, pixels = (images, True) if named and images is not None else (x, False)
        # A graph for any batch size can neither count chunks nor look anything up.
        if exporting() or torch.compiler.is_compiling() or x.shape[0] == 0:
            return torch.cat(self._read(x, pixels), 1)[:, : self.output_shape[0]]
        about = {"network": self.name, "precision": self.precision}
        if self.source.transform is not None:
            about["size"] = " × ".join(map(str, self.source.transform.shape[1:]))
        # A named network sees the same values whatever the data's normalisation is.
        normalisation = None if named or preprocessing is None else preprocessing.to_json()
        settings = [identity(), list(x.shape[1:]), pixels, normalisation, self.precision]
        features = FeatureStore.of(tensors_digest({}, settings)).through(
            x,
            lambda new: self._compute(new, pixels),
            about if self._storing else None,
            keys=None if images is None else pixel_keys(images),
        )
        return features[:, : self.output_shape[0]].contiguous()

    @without_tf32()
    def _compute(self, x: Tensor, pixels: bool) -> Tensor:
        def features(chunk: Tensor) -> Tensor:
            halved = self.precision == "bfloat16"
            precision = (
                torch.autocast(x.device.type, torch.bfloat16) if halved else without_autocast(x.device)
            )
            with torch.no_grad(), precision:
                return torch.cat([part.float() for part in self._read(chunk, pixels)], 1)

        start, transform = time.perf_counter(), self.source.transform
        if transform is None:  # a user's module may keep state that threads would share
            result = features(x)
        else:
            pixels_at_once = _CPU_PIXELS if x.is_cpu else _GPU_PIXELS
            _, height, width = transform.shape
            result = in_chunks(features, x, max(1, pixels_at_once // (height * width)))
        self.seconds += time.perf_counter() - start
        return result

    def _read(self, x: Tensor, pixels: bool) -> list[Tensor]:
        if self.source.transform is not None:
            x = self.source.transform(x, pixels)
            x = x if exporting() else x.contiguous(memory_format=torch.channels_last)
        return self.source.read(x)

    @torch.no_grad()
    def _probe(self, other: float = 0) -> list[Tensor]:
        """Return the features of two fixed inputs, after adding ``other`` to the second."""
        x = torch.rand(2, *self.input_shape, generator=torch.Generator().manual_seed(0))
        x[1] += other
        like = next(self.network.parameters(), x)
        with without_autocast(like.device):
            return self._read(x.to(like), pixels=False)

    def identity(self) -> str:
        """Return a digest of all in the network that decides a feature.

        A user may edit a network at any time. Hashing its weights for every batch would cost as much as looking
        the batch up saves, so that is done again only when their sums or the layers have changed.
        """
        about = [repr(self.network), describe_network(self.source)]
        tensors = self.network.state_dict()
        if self.source.library is None:  # no name stands for its code, so it is also known by what it does
            tensors = {**tensors, "": self._probe()[0]}
        else:
            about.append(library(self.source.library).__version__)
        device = self._device
        sums = [tensor.sum().float().to(device) for tensor in tensors.values()]
        summary = about, torch.stack(sums).numpy(force=True).tobytes()
        if summary != self._identified[0]:
            self._identified = summary, tensors_digest(tensors, about)
        return self._identified[1]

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
        self._identified = None, ""
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Without these instructions torch emulates the type, which is slower than float32. An older torch cannot tell.
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):
        return False
    return torch.cpu.get_capabilities().get("avx512_bf16", False)
