"""A classifier that keeps a few centroids for each class, and can correct, join, forget and merge classes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int, check_number, differences
from crwn_avalanche._utils.registry import register
from crwn_avalanche.data.digests import KnownImages, image_digests
from crwn_avalanche.features.encoders.patches import PatchesEncoder
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.calibration import balanced_weights
from crwn_avalanche.models.closed_form.base import Batch, ClosedFormModel, ClosedFormOptions
from crwn_avalanche.models.closed_form.centroid_readout import CentroidReadout
from crwn_avalanche.models.closed_form.centroids import UNRANKED, CentroidMemory, Centroids, compress
from crwn_avalanche.models.estimate import Estimate

CENTROIDS = 128
# Beyond this, sums of squares would overflow float32.
_LARGEST = 1e15


@register("model")
class CentroidNet(ClosedFormModel):
    """Keeps a few centroids of each class's features, and classifies by kernel ridge regression on them.

    A class's centroids depend on its own examples alone, and all else is derived from them. So classes can come in
    any order, and ``forget``, ``rename`` and ``merge`` can remove, join and move them. Train it with the
    ``ClosedForm`` strategy, with ``partial_fit`` or with ``learn``.

    Args:
        centroids: How many a class keeps at most, at a byte for each feature. A class with no more examples than
            this keeps the features of each.
        ridge: The regression's penalty, for a centroid of the mean weight.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        centroids: int = CENTROIDS,
        ridge: float = 0.3,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        check_int("centroids", centroids, maximum=2000)
        check_number("ridge", ridge)
        given: dict[str, Any] = {**options, **self.dependent_defaults(options)}
        self.arguments |= self.dependent_defaults(options)
        super().__init__(input_shape, num_classes, seed=seed, **given)
        self.centroids, self.ridge, self.widths = centroids, ridge, []
        if self.backbone is not None and self.encoder is None:
            # The stages of a convolutional network all add to its last. A transformer's blocks add nothing.
            widths = self.backbone.widths
            self.widths = widths if len(set(widths)) > 1 else widths[:1]
            self.size = sum(self.widths)
        self.memory, self.readout = CentroidMemory(self.size, num_classes), CentroidReadout()
        self.register_load_state_dict_post_hook(_restore_readout)

    @classmethod
    def dependent_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        reads_blocks = given.get("backbone") is not None and given.get("encoder") in (
            None,
            "blocks",
            "squares",
        )
        return {"backbone_output": "blocks"} if reads_blocks and given.get("backbone_output") is None else {}

    @property
    def knee(self) -> float | None:  # type: ignore[override]
        return 0.1 if self.readout.sharpness else None

    def encode(self, x: Tensor) -> Tensor:
        features = super().encode(x)
        if not self.widths:
            return features
        return torch.cat([F.normalize(part) for part in features[:, : self.size].split(self.widths, 1)], 1)

    def scores(self, features: Tensor) -> Tensor:
        """Return scores near 1 for the right class and near 0 for the others."""
        return self.readout(self.vectors(features), self.num_classes)

    def learning_state(self) -> list[Tensor]:
        return list(self.memory.buffers())

    # Learning

    def _update(self, batches: Iterator[Batch]) -> tuple[Tensor, ...]:
        """Take the place of ``update``, which is not told the digests."""
        vectors, labels, digests = [], [], []
        for features, own_labels, own_digests in batches:
            vectors.append(self.vectors(features).cpu().float())
            labels.append(own_labels.cpu())
            digests.append(image_digests(features, None) if own_digests is None else own_digests)
        self._add(
            torch.cat(vectors), torch.cat(labels), torch.cat(digests), torch.ones(sum(map(len, labels)))
        )
        return self._fit()

    def learn_weighted(self, features: Tensor, labels: Tensor, digests: Tensor, weights: Tensor) -> None:
        """Do as ``learn_features``, with a weight above 0 for each example."""
        added = labels.bincount(minlength=self.num_classes)
        self._set_counts(F.pad(self.counts.cpu(), (0, len(added) - self.num_classes)) + added)
        self._add(self.vectors(features).cpu().float(), labels, digests, weights.float())
        self.solve()

    def solve(self) -> None:
        """Derive the read-out, its calibration and its estimate from the centroids."""
        with without_autocast(self.device):
            self._calibrate(*self._fit())

    def _add(self, vectors: Tensor, labels: Tensor, digests: Tensor, weights: Tensor) -> None:
        if not vectors.abs().max() < _LARGEST:
            raise CRWNError("CentroidNet has no solution for this data: look for NaN and huge inputs")
        classes, places = self.memory.classes(self.num_classes), {}
        placed = torch.zeros_like(labels)
        for label, rows in enumerate(labels.argsort(stable=True).split(labels.bincount().tolist())):
            if len(rows):
                parts = [
                    classes[label].decoded(),
                    Centroids.of_examples(vectors[rows], weights[rows], digests[rows]),
                ]
                joined, (places[label], placed[rows]) = compress(parts, self.centroids)
                classes[label] = joined.encoded()
        self.memory = self.memory.with_classes(classes)
        self.image_digests = _moved(self.image_digests, places).extended(digests, labels, placed)

    def _fit(self) -> tuple[Tensor, Tensor, Tensor]:
        """Solve the read-out, and return the held-out scores to calibrate on, with their labels and weights."""
        readout, calibration = CentroidReadout(), self.catalog.calibration
        # The user's calibration stays, and with it the kind of scores that it was fitted to.
        linear = calibration.knee is None if calibration and calibration.external else None
        with without_autocast(torch.device("cpu")):
            held_out, left_out, labels, weights, groups = readout.fit(self.memory, self.ridge, linear)
        self.readout = readout.to(self.device, self.placeholder.dtype)
        self.catalog.estimate = None
        if len(labels) and len(readout.classes) > 1:
            answers = held_out.masked_fill(self.counts.cpu() == 0, -torch.inf).argmax(1)
            accuracy = float(balanced_weights(labels, weights)[answers == labels].sum().clamp_max(1))
            self.catalog.estimate = Estimate(accuracy, len(labels), len(groups.unique()))
        if linear is None:
            self.catalog.calibration = None  # it may rest on classes that are gone
        # Photographs come in sittings, and new ones from another. Other data is taken to come one by one.
        return left_out if self.backbone is None else held_out, labels, weights

    def _set_counts(self, counts: Tensor) -> None:
        self.counts, self.num_classes = counts.to(self.device), len(counts)

    # Taking apart. After each of these but `merge`, call `solve` or learn more.

    def take_out(self, features: Tensor, digests: Tensor) -> None:
        """Remove learned examples from their centroids, given their results of ``encode`` and their digests."""
        known, vectors = self.image_digests, self.vectors(features).cpu().float()
        if not known.has(digests).all():
            raise CRWNError(
                "these images were learned under another preprocessing, so they cannot be taken out"
            )
        is_gone, order = torch.isin(known.digests, digests), digests.argsort()
        gone, classes = known[is_gone], self.memory.classes(self.num_classes)
        places = {}
        for label in gone.labels.unique().tolist():
            own, old = gone[gone.labels == label], classes[label].decoded()
            shares = _shares(known, own, label, len(old.weights))
            rows = own.centroids.long()
            taken = vectors[order[torch.searchsorted(digests[order], own.digests)]]
            sums = torch.zeros_like(old.vectors).index_add_(0, rows, taken - old.vectors[rows])
            # The mean of the others lies beyond the centroid, as seen from those that are taken out.
            steps = shares / (1 - shares) / rows.bincount(minlength=len(shares)).clamp_min(1)
            ranks = old.ranks.masked_fill(shares > 0, UNRANKED)
            new = Centroids(old.vectors - steps[:, None] * sums, old.weights * (1 - shares), ranks)
            classes[label], places[label] = new.only(shares < 1).encoded(), (shares < 1).cumsum(0) - 1
        self.memory, self.image_digests = self.memory.with_classes(classes), _moved(known[~is_gone], places)
        counts = self.counts.cpu() - gone.labels.bincount(minlength=self.num_classes)
        self._set_counts(counts * (self.memory.sizes.cpu() > 0))

    def renumber(self, outputs: Sequence[int | None]) -> None:
        """Give each class the output at its position. Classes with one output are joined, and with None removed."""
        sources: dict[int | None, list[int]] = {}
        for label, output in enumerate(outputs):
            sources.setdefault(output, []).append(label)
        sources.pop(None, None)
        old, classes = self.memory.classes(self.num_classes), []
        places: dict[int, Tensor] = {}
        for labels in (sources[output] for output in range(len(sources))):
            if len(labels) == 1:
                classes.append(old[labels[0]])
            else:
                joined, moves = compress([old[label].decoded() for label in labels], self.centroids)
                classes.append(joined.encoded())
                places |= dict(zip(labels, moves, strict=True))
        self.memory, self.readout = self.memory.with_classes(classes), CentroidReadout().to(self.device)
        self.image_digests = _relabelled(
            KnownImages(), _moved(self.image_digests, places), dict(enumerate(outputs))
        )
        counts = [int(self.counts[sources[output]].sum()) for output in range(len(sources))]
        self._set_counts(torch.tensor(counts, dtype=torch.int64))

    def merge(self, other: "CentroidNet", outputs: Mapping[int, int], *, strict: bool = True) -> None:
        """Add another model's classes, each under the output that ``outputs`` gives it. ``other`` stays as it is.

        An image that both have learned counts once: the centroid that holds it in ``other`` loses that weight.

        Args:
            strict: Refuse an image that has another label in each. Rows of a table may well have two.
        """
        if found := differences(self._features(), other._features()):
            if any((each.catalog.adaptation or {}).get("bytes") for each in (self, other)):
                raise CRWNError(
                    "the two models cannot be merged, because they have not adapted their network to the same "
                    "images. Teach one the other's images, or next time let both grow from one adapted model."
                )
            raise CRWNError(f"the two models have different features, so they cannot be merged: {found[0]}")
        ours, theirs = self.image_digests, other.image_digests
        is_shared = torch.zeros(len(theirs), dtype=torch.bool)
        for label, output in outputs.items():
            rows = theirs.labels == label
            is_shared[rows] = ours[ours.labels == output].has(theirs.digests[rows])
        shared = theirs[is_shared]
        if strict and (count := int(ours.has(theirs.digests[~is_shared]).sum())):
            raise CRWNError(
                f"the two models have learned the same images under different labels (images like this: {count:,}). "
                "Rename the class, or correct one model with `crwn learn --relabel`."
            )
        size = max(self.num_classes, *(output + 1 for output in outputs.values()))
        classes, their_classes = self.memory.classes(size), other.memory.classes(other.num_classes)
        counts = F.pad(self.counts.cpu(), (0, size - self.num_classes)).clone()
        our_places, their_places = {}, {}
        for label, output in outputs.items():
            both, new = shared[shared.labels == label], their_classes[label].decoded()
            shares = _shares(theirs, both, label, len(new.weights))
            if not (rows := shares < 1).any():
                continue
            if not counts[output] and len(rows) <= self.centroids:
                classes[output] = their_classes[label]  # as it is, which spares a second rounding
            else:
                new = new._replace(weights=new.weights * (1 - shares)).only(rows)
                joined, (our_places[output], moves) = compress(
                    [classes[output].decoded(), new], self.centroids
                )
                classes[output], their_places[label] = (
                    joined.encoded(),
                    moves[(rows.cumsum(0) - 1).clamp_min(0)],
                )
            counts[output] += int(other.counts[label]) - len(both)
        self.memory = self.memory.with_classes(classes)
        self.image_digests = _relabelled(
            _moved(ours, our_places), _moved(theirs[~is_shared], their_places), outputs
        )
        self._set_counts(counts)
        self.solve()

    def check_can_forget(self, outputs: Sequence[int]) -> None:
        known = self.image_digests
        shaping = (
            known.labels[torch.isin(known.digests, self.adapted_on.cpu())].unique() if self.adapt else ()
        )
        for output in (output for output in outputs if output in shaping):
            raise NotApplicable(
                f"this model cannot forget {self.catalog.class_names(None)[output]!r}, whose images have shaped its "
                "adapter. Make a new model without them. Classes that came later can be forgotten."
            )
        if isinstance(self.encoder, PatchesEncoder):
            raise NotApplicable(
                "this model cannot forget a class: the filters of its encoder were drawn from the first task's images"
            )

    def _features(self) -> dict[str, Any]:
        """Return all that decides an input's vector, as JSON values."""
        about: dict[str, Any] = {"the number of features": self.size}
        if self.backbone is not None:
            network = self.backbone.describe() or {}
            about["the backbone's weights"] = self.backbone.provenance()["digest"]
            about["the backbone's"] = {key: network.get(key) for key in ("view", "pooling")}
        about["the encoder"] = self.encoder and tensors_digest(self.encoder.state_dict(), None)[:16]
        return about | {"the inputs'": dataclasses.asdict(self.catalog.inputs)}


def as_centroid_net(model: ContinualModel, action: str) -> CentroidNet:
    """Return the model if it can take its classes apart, and otherwise say why it cannot."""
    if not isinstance(model, CentroidNet):
        learned = "sums" if isinstance(model, ClosedFormModel) else "weights"
        raise NotApplicable(
            f"{type(model).__name__} cannot {action}: it mixes its examples into {learned}, and does not know where "
            "each went. A CentroidNet does, and `crwn learn NEW_FOLDER IMAGES` makes one."
        )
    if model.router is not None:
        raise NotApplicable(f"this model cannot {action}: its router mixes the examples of each task")
    return model


def _restore_readout(model: CentroidNet, keys: Any) -> None:
    with without_autocast(torch.device("cpu")):
        model.readout.restore(model.memory)
    model.readout.to(model.device, model.placeholder.dtype)


def _shares(known: KnownImages, some: KnownImages, label: int, size: int) -> Tensor:
    """Return the share that ``some`` of a class's images have of each of its centroids."""
    members = known.centroids[known.labels == label].bincount(minlength=size)
    return some.centroids.bincount(minlength=size) / members.clamp_min(1)


def _moved(known: KnownImages, places: Mapping[int, Tensor]) -> KnownImages:
    """Return the images with the new numbers of their centroids, which ``places`` lists for some classes."""
    centroids = known.centroids.clone()
    for label, numbers in places.items():
        if len(numbers):
            rows = known.labels == label
            centroids[rows] = numbers[centroids[rows].long()].int()
    return dataclasses.replace(known, centroids=centroids)


def _relabelled(known: KnownImages, more: KnownImages, outputs: Mapping[int, int | None]) -> KnownImages:
    """Return ``known``, extended by those of ``more`` whose labels have an output."""
    labels = torch.tensor(
        [-1 if (new := outputs.get(label)) is None else new for label in more.labels.tolist()]
    )
    more, labels = more[labels >= 0], labels[labels >= 0]
    return known.extended(more.digests, labels, more.centroids)
