"""The contract of models that learn without gradients."""

import copy
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_choice
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.adapters.first_task import Adaptation, Once
from crwn_avalanche.models.adapters.kinds import KINDS
from crwn_avalanche.models.calibration import balanced_weights, calibrate
from crwn_avalanche.models.encoded import EncodedModel, EncoderOptions
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.layers import take_shapes
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState

# A label beyond this is an identifier or a mistake, and each class below it would take a row.
MOST_CLASSES = 100_000
BATCH = 512
_PUT_OFF_BYTES = 64_000_000
# Results of `encode`, their labels, and the digests of their inputs if those are known.
Batch = tuple[Tensor, Tensor, Tensor | None]
_RATES = {"gains": 0.01, "lora": 0.003, "full": 1e-5, "adaptformer": 0.008}


class AdaptOptions(BackboneOptions, total=False):
    """The keyword arguments for a backbone and its adapter. ``ClosedFormModel`` describes them."""

    adapt: str | None
    adapt_always: bool


class ClosedFormOptions(AdaptOptions, EncoderOptions, total=False):
    """The same, with those for an encoder."""


class ClosedFormModel(EncodedModel):
    """A classifier that learns without gradients. A method implements ``update`` and ``scores``.

    Train it with the ``ClosedForm`` strategy or with ``partial_fit``. ``num_classes`` grows when higher labels
    arrive. What a method learns lies in buffers, which may change their shapes.

    Args:
        adapt: Train an adapter of the backbone on the first task, by the recipe: ``gains``, ``lora`` or ``full``,
            which are then folded into its weights, or ``adaptformer``.
        adapt_always: Keep the adapter without checking that classes which it has not seen gain by it.

    Attributes:
        adapted_on: With ``adapt``, the digests of the images that have shaped the adapter.
        counts: The number of examples that each class has had.
        knee: Above it, scores count by their logarithm on their way to probabilities. None leaves them as they are.
    """

    independent_tasks = False
    needs_task_labels = False
    grows = True
    default_recipe = Recipe(epochs=1, batch_size=BATCH, loss="square")
    knee: float | None = None
    counts: Tensor
    adapted_on: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        adapt: str | None = None,
        adapt_always: bool = False,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        if adapt is not None:
            check_choice("adapt", adapt, KINDS)
            if options.get("backbone") is None:
                raise CRWNError("adapt needs a backbone to adapt, such as facebook/dinov2-small")
            if isinstance(options["backbone"], nn.Module):  # a checkpoint would fill it with adapted weights
                options["backbone"] = copy.deepcopy(options["backbone"])
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self._put_off: tuple[Batch, ...] = ()
        self.adapt, self.adapt_always, self.needs_boundaries = adapt, adapt_always, adapt is not None
        if adapt is not None:
            KINDS[adapt](self.backbone, self.generator())  # which refuses a network that has no layer for it
            self.register_buffer("adapted_on", torch.zeros(0, dtype=torch.int64))
            self.default_recipe = Recipe(
                optimizer="adam", lr=_RATES[adapt], schedule="cosine", warmup_steps=5, epochs=1, batch_size=24
            )
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.int64))

    # What a method implements.

    def update(self, batches: Iterator[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor] | None:
        """Learn from batches of ``encode``'s results and their labels, which can be read once.

        Read them all first: ``num_classes`` and ``counts`` then include them. Assign new tensors to the buffers,
        and change none in place, so that a failed update can be taken back.

        Returns:
            The scores ``(n, num_classes)`` of some examples by a model that lacks them, and their labels. They
            calibrate the confidence and the flag for unknown inputs. None leaves the model without either.
        """
        raise NotImplementedError

    def scores(self, features: Tensor) -> Tensor:
        """Return ``(batch, num_classes)``. The less an input is like any class, the lower its best score."""
        raise NotImplementedError

    # What every method gets.

    @property
    def awaits_adapter(self) -> bool:
        return self.adapt is not None and self.catalog.adaptation is None

    def adapt_to(
        self,
        data: ExperienceData,
        recipe: Recipe | None = None,
        seed: int | None = None,
        once: Once = lambda work: work(),
    ) -> None:
        """Adapt the backbone to the first task, if that is still to do. ``once`` lets one process train for all."""
        if self.adapt is None or self.backbone is None or not self.awaits_adapter:
            return
        seed, preprocessing = self.seed if seed is None else seed, self.catalog.preprocessing
        how = Adaptation(
            self.backbone, preprocessing, self.adapt, self.adapt_always, recipe or self.default_recipe, seed
        )
        self.backbone, self.catalog.adaptation = how.result(data, once)
        if self.backbone is not how.backbone:
            self.adapted_on = torch.cat([image_digests(x, preprocessing) for x, _ in data.batches()]).to(
                self.device
            )

    @torch.no_grad()
    def partial_fit(self, x: Tensor, y: Tensor) -> None:
        """Fit incrementally on inputs ``(n, *input_shape)`` and their classes ``(n,)``.

        Each call solves the model again, so a few large calls are faster than many small ones.
        """
        y = _checked_labels(x, y)
        inputs, preprocessing = zip(x.split(BATCH), y.split(BATCH), strict=True), self.catalog.preprocessing
        with self.all_or_nothing():
            if self.awaits_adapter:
                images = self._checked_inputs(x).reshape(-1, *self.input_shape)
                self.adapt_to(ExperienceData.of(TensorTask(images, y), self.device))
            self.draw_filters(x)
            self.learn_batches(
                (self.encode(some.to(self.device)), labels, image_digests(some, preprocessing))
                for some, labels in inputs
            )
        self.catalog.add_classes(y.unique().tolist())

    def learn_features(self, features: Tensor, labels: Tensor, digests: Tensor | None = None) -> float | None:
        """Learn examples that are given as the result of ``encode``, and return the held-out accuracy.

        That is the mean over the classes of the accuracy of the scores that ``update`` returns, or None.

        Args:
            digests: The ``image_digests`` of their inputs, by which the model will know them again.
        """
        labels = _checked_labels(features, labels)
        runs = (slice(start, start + BATCH) for start in range(0, len(labels), BATCH))
        return self.learn_batches(
            (features[run], labels[run], None if digests is None else digests[run]) for run in runs
        )

    @torch.no_grad()
    def learn_batches(self, batches: Iterable[Batch]) -> float | None:
        """Do as ``learn_features`` with batches whose labels are checked. On failure the model stays as it was."""
        self.catch_up()
        if self.awaits_adapter:
            raise CRWNError(
                "with adapt, the first task must come as inputs and not as features: use partial_fit"
            )
        with self.all_or_nothing():
            with without_autocast(self.device):
                held_out = self._update(counted := self._counted(batches))
            if inspect.getgeneratorstate(counted) != inspect.GEN_CLOSED:
                raise CRWNError(f"{type(self).__name__}.update must read its batches to the end")
            if not all(tensor.isfinite().all() for tensor in self.buffers(recurse=False)):
                raise CRWNError(
                    f"{type(self).__name__} has no solution for this data: look for NaN and huge inputs"
                )
            return None if held_out is None else self._calibrate(*held_out)

    def put_off(self, batches: Iterable[Batch]) -> None:
        """Keep these batches, and learn them when the model next predicts or is stored, or once they take 64 MB."""
        self._put_off = (*self._put_off, *batches)
        if sum(features.nbytes for features, *_ in self._put_off) > _PUT_OFF_BYTES:
            self.catch_up()

    def catch_up(self) -> None:
        if waiting := self._put_off:
            features, labels, digests = zip(*waiting, strict=True)
            with self.all_or_nothing():
                self._put_off, known = (), [each for each in digests if each is not None]
                self.learn_features(
                    torch.cat(features), torch.cat(labels), torch.cat(known) if known else None
                )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.catch_up()
        return super().state_dict(*args, **kwargs)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Take back what is learned in this context if it fails."""
        roll_back = self.savepoint()
        try:
            yield
        except BaseException:
            roll_back()
            raise

    def _calibrate(self, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> float | None:
        """Fit the confidence to the scores of held-out examples, and return their mean accuracy over the classes."""
        if not len(labels):
            return None
        seen, present = self.counts.cpu() > 0, self.catalog.calibration
        scores, labels = scores.cpu()[:, seen], seen.cumsum(0)[labels.cpu()] - 1
        if seen.sum() > 1 and self._recalibrates() and not (present and present.external):
            self.catalog.calibration = calibrate(scores, labels, self.knee, weights)
        return float(balanced_weights(labels, weights)[scores.argmax(1) == labels].sum().clamp_max(1))

    def _update(self, batches: Iterator[Batch]) -> tuple[Tensor, ...] | None:
        """Call ``update``, and note the images' digests."""
        images: list[tuple[Tensor, Tensor]] = []

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for features, labels, digests in batches:
                images.extend([] if digests is None else [(digests, labels.cpu())])
                yield features, labels

        held_out = self.update(pairs())
        if images:
            self.image_digests = self.image_digests.extended(*map(torch.cat, zip(*images, strict=True)))
        return held_out

    def _counted(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Yield the batches on the model's device, and after the last one count their classes."""
        counts = self.counts.cpu()
        for features, labels, digests in batches:
            new = labels.cpu().bincount(minlength=len(counts))
            counts = F.pad(counts, (0, len(new) - len(counts))) + new
            yield features.to(self.device, self.placeholder.dtype), labels.to(self.device), digests
        self.counts, self.num_classes = counts.to(self.device), len(counts)

    def _recalibrates(self) -> bool:
        return True

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes back all later updates. No tensor is copied, since updates replace them."""
        state = {
            "num_classes": self.num_classes,
            "image_digests": self.image_digests,
            "_put_off": self._put_off,
        }
        state |= dict(self.named_buffers(recurse=False, remove_duplicate=False)) | dict(self.named_children())
        metadata = dict(self.metadata)

        def roll_back() -> None:
            for name, value in state.items():
                setattr(self, name, value)
            self.metadata = metadata

        return roll_back

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState()

    def task_parameters(self, label: int) -> list[nn.Parameter]:
        raise NotApplicable(
            f"{type(self).__name__} has nothing for gradients to train: use the ClosedForm strategy"
        )

    def forward_task(self, features: Tensor, task: None) -> Tensor:
        self.catch_up()
        return self.logits_so_far(features)

    def logits_so_far(self, features: Tensor) -> Tensor:
        """Return the ``scores`` as last solved, with the classes that have had no example below all others."""
        # Distances are small differences of large sums, which 16 bits would lose.
        with without_autocast(features.device):
            scores = self.scores(features.to(self.placeholder.dtype))
        seen = self.counts > 0
        return torch.where(seen, scores, scores.amin(1, keepdim=True) - seen.any().to(scores.dtype))

    def _worth_keeping(self, encoder: Encoder) -> bool:
        """Keep features only where encoding takes milliseconds an image, since there is just one pass."""
        return not encoder.drawn

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._put_off = ()
        take_shapes(self, state_dict, prefix)
        self.num_classes = len(self.counts)
        if self.adapt is not None and self.backbone is not None:
            self.backbone.adapter = None
            if any(key.startswith(f"{prefix}backbone.adapter.") for key in state_dict):
                KINDS[self.adapt](self.backbone, self.generator()).to(self.device).install(self.backbone)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _checked_labels(inputs: Tensor, labels: Tensor) -> Tensor:
    if not len(inputs) or len(inputs) != len(labels):
        raise CRWNError(f"learning needs inputs and as many labels, but got {len(inputs)} and {len(labels)}")
    guard = Guard()
    labels = guard.labels(labels.cpu(), MOST_CLASSES)
    guard.inputs(inputs)
    guard.settle()
    return labels
