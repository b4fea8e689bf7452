"""Adapt a frozen backbone to a model's first task, if classes that the adapter has not seen gain by it."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import warn
from crwn_avalanche._utils.seeding import derive_seed, generator, seeded
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.features.store import FeatureStore
from crwn_avalanche.models.adapters.kinds import KINDS, Adapter
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.layers import cosine_logits
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.steps import minimise

# It is part of a stored adapter's key: raise it when the same inputs would train another adapter.
_VERSION = 1
# Of these, two are held out and three are trained on.
_FEWEST_CLASSES = 5
# A CPU takes a batch in parts of so many pixels, whose activations fill about 1.3 GB in DINOv2-S.
_CPU_PIXELS = 2**19
# Runs some work in one process, and gives its result to all.
Once = Callable[[Callable[[], Tensor]], Tensor]


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """One way to adapt one backbone, which stays as it is.

    Attributes:
        always: Whether to skip the check on held-out classes.
    """

    backbone: Backbone
    preprocessing: Preprocessing | None
    kind: str
    always: bool
    recipe: Recipe
    seed: int

    def result(self, data: ExperienceData, once: Once) -> tuple[Backbone, dict[str, Any]]:
        """Return the backbone to use from now on, and the catalog's entry on it."""
        about: dict[str, Any] = {"kind": self.kind, "bytes": 0, "gain": None}
        counts = data.targets.unique(return_counts=True)[1]
        if not self.always and (found := int((counts > 1).sum())) < _FEWEST_CLASSES:
            warn(
                f"The network stays frozen: to check that adapting helps, the first task needs {_FEWEST_CLASSES} "
                f"classes of two images or more, and it has {found}."
            )
            return self.backbone, about
        stored = once(lambda: self._stored(data)).to(data.device)
        about["gain"], weights = None if self.always else float(stored[0]), stored[1:]
        if not len(weights):
            warn(
                "The network stays frozen: classes that were held out of the first task did not clearly gain by "
                f"adapting ({100 * about['gain']:+z.1f} points)."
            )
            return self.backbone, about
        adapter, adapted = self._new_adapter(data), copy.deepcopy(self.backbone)
        vector_to_parameters(weights, adapter.parameters())
        with torch.no_grad():
            adapter.install(adapted)
        return adapted, about | {"bytes": weights.nbytes}

    def _stored(self, data: ExperienceData) -> Tensor:
        """Return the gain and then the adapter's weights, if it is kept. The feature store holds them as one row."""
        guard, seen = Guard(), []
        # The first epoch stands for the images and for their augmentation.
        with seeded(self.seed, data.device):
            for x, y in data.batches(self.recipe.batch_size, self.seed):
                guard.inputs(x)
                seen += [
                    image_digests(x, self.preprocessing),
                    torch.searchsorted(data.targets.unique(), y.cpu()),
                ]
        guard.settle()
        inputs = self.preprocessing and self.preprocessing.to_json()
        settings = [
            _VERSION,
            self.backbone.identity(),
            inputs,
            self.kind,
            self.always,
            vars(self.recipe),
            self.seed,
        ]
        key = tensors_digest({"seen": torch.cat(seen)}, settings)
        about = {"network": f"{self.kind} for {self.backbone.name}", "images": len(data.targets)}
        store = FeatureStore.of(key)
        return store.through(torch.zeros(1), lambda _: self._trained(data)[None], about, [key.encode()])[0]

    def _trained(self, data: ExperienceData) -> Tensor:
        gain, error = (math.inf, 0.0) if self.always else self._held_out_gain(data)
        kept = (
            [parameters_to_vector(self.train(data).parameters()).detach().cpu()] if gain > 2 * error else []
        )
        return torch.cat([torch.tensor([gain]), *kept])

    def _held_out_gain(self, data: ExperienceData) -> tuple[float, float]:
        """Train without three tenths of the classes. Return their gain in ``separation``, and its standard error."""
        classes, counts = data.targets.unique(return_counts=True)
        classes = classes[counts > 1]
        order = torch.randperm(len(classes), generator=generator(self.seed, "held-out classes"))
        is_held = torch.isin(data.targets, classes[order[: min(round(0.3 * len(classes)), 20)]])
        held, adapter = data.only(is_held).at_most(50), self.train(data.only(~is_held))
        before = separation(self._features(held), held.targets)
        with adapter.applied(self.backbone.network):
            gains = separation(self._features(held), held.targets) - before
        return float(gains.mean()), float(gains.std() / len(gains) ** 0.5)

    def train(self, data: ExperienceData) -> Adapter:
        """Train a new adapter under a cosine head, which starts from the class means and is then thrown away."""
        adapter, some, classes = self._new_adapter(data), data.at_most(16), data.targets.unique()
        members = (classes[:, None] == some.targets).float()
        head = F.normalize(members @ F.normalize(self._features(some))).to(data.device).requires_grad_()
        classes = classes.to(data.device)

        def loss_of(batch: Sequence[Tensor]) -> Tensor:
            with adapter.applied(self.backbone.network):
                logits = cosine_logits(self.backbone.run(batch[0], self.preprocessing), head)
            return self.recipe.criterion(logits, torch.searchsorted(classes, batch[1]))

        at_once, transform = None, self.backbone.source.transform
        if transform is not None and head.is_cpu:
            at_once = max(1, _CPU_PIXELS // math.prod(transform.shape[1:]))
        with seeded(derive_seed(self.seed, "adapting"), data.device):
            batches = data.batches(self.recipe.batch_size, self.seed)
            minimise(
                loss_of, [*adapter.parameters(), head], batches, self.recipe, head=[head], at_once=at_once
            )
        return adapter.eval()

    def _new_adapter(self, data: ExperienceData) -> Adapter:
        return KINDS[self.kind](self.backbone, generator(self.seed, "adapter")).to(data.device)

    @torch.no_grad()
    def _features(self, data: ExperienceData) -> Tensor:
        with seeded(self.seed, data.device):
            return torch.cat([self.backbone.run(x, self.preprocessing).cpu() for x, _ in data.batches(32)])


def separation(features: Tensor, labels: Tensor) -> Tensor:
    """Return for each example the chance that a random one of its class is nearer than a random one of another.

    Unlike an accuracy among two or three classes, this leaves room to gain.
    """
    cosines, same = F.normalize(features) @ F.normalize(features).T, labels[:, None] == labels
    own = same & ~torch.eye(len(labels), dtype=torch.bool)
    rows = zip(cosines, own, same, strict=True)
    return torch.stack([(row[mates][:, None] > row[~kin]).float().mean() for row, mates, kin in rows])
