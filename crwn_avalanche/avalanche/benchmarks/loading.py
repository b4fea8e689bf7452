"""Read the tasks of an experience from any library, and show them to a model's encoder and router."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.utils.utils import concat_datasets

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.streams import is_piece, unsliced
from crwn_avalanche.data.experience import ExperienceData
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.encoded import EncodedModel
from crwn_avalanche.models.routing.density import CHUNK, DensityFit


def task_labels_in(experience: Any) -> list[int]:
    """Return the task labels of an experience: 0 if it has none."""
    labels = getattr(experience, "task_labels", None)
    if labels is None:
        labels = getattr(getattr(experience.dataset, "targets_task_labels", None), "uniques", [0])
    return sorted({int(label) for label in labels})


def classes_by_task(experience: Any) -> dict[int, list[int]]:
    """Return the classes that each task of an experience has examples of."""
    labels, dataset = task_labels_in(experience), experience.dataset
    if len(labels) == 1 and hasattr(experience, "classes_in_this_experience"):
        return {labels[0]: sorted(map(int, experience.classes_in_this_experience))}
    parts = {label: dataset if len(labels) == 1 else examples_of(experience, label) for label in labels}
    return {label: sorted({int(target) for target in _targets(part)}) for label, part in parts.items()}


def _targets(dataset: Any) -> Iterable[int]:
    if hasattr(dataset, "targets"):
        return dataset.targets
    with seeded(0):  # a loader draws from the generator that training is about to use
        return [target for batch in batches_of(dataset.eval(), 1024) for target in batch[1].tolist()]


def labels_to_learn(model: ContinualModel, experience: Any) -> list[int]:
    """Return the tasks to train. If the model infers tasks, each experience of an unlabelled stream is one."""
    labels = task_labels_in(experience)
    infers = model.needs_task_labels and model.catalog.scenario in ("domain", "class")
    if (model.router is None and not infers) or labels != [0] or is_piece(experience):
        return labels
    labelled = any(task_labels_in(other) != [0] for other in unsliced(experience.origin_stream) or ())
    return labels if labelled else [experience.current_experience]


def examples_of(experience: Any, label: int) -> Any:
    """Return one task's part of an experience, without the transforms of training."""
    whole = experience.dataset.eval()
    if len(task_labels_in(experience)) == 1:
        return whole
    return whole.subset(whole.targets_task_labels.val_to_idx[label]).eval()


def data_of(experience: Any, device: torch.device) -> ExperienceData:
    """Return an experience's examples as a model gets them."""
    dataset = experience.dataset

    def load(rows: torch.Tensor, size: int, seed: int | None) -> Any:
        some = dataset.subset(rows.tolist())
        return batches_of(some.eval() if seed is None else some.train(), size, seed=seed)

    return ExperienceData(torch.tensor([int(target) for target in _targets(dataset)]), device, load)


def check_not_empty(experience: Any) -> None:
    if not len(experience.dataset):
        raise CRWNError(f"experience {experience.current_experience} is empty: it has no examples")


def merged(experiences: Sequence[Any]) -> Any:
    """Join several experiences into one, which has the last one's place in the stream."""
    dataset = concat_datasets([part.dataset for part in experiences])
    whole = DatasetExperience(dataset=dataset, current_experience=experiences[-1].current_experience)
    whole.origin_stream = experiences[-1].origin_stream
    whole.positions = [part.current_experience for part in experiences]
    whole.task_labels = sorted({label for part in experiences for label in task_labels_in(part)})
    return whole


@contextmanager
def filters_from(model: ContinualModel, experiences: Sequence[Any]) -> Iterator[None]:
    """Draw the filters that an encoder awaits from these experiences, and undo that if what follows fails."""
    if not isinstance(model, EncodedModel) or not model.awaits_filters:
        yield
        return
    for experience in experiences:
        check_not_empty(experience)
    data, before = (
        concat_datasets([part.dataset for part in experiences]).eval(),
        copy.deepcopy(model.encoder),
    )
    some = data.subset(model.rows_to_draw_from(len(data)).tolist()).eval()
    try:
        with seeded(model.seed):
            model.draw_filters(torch.cat([batch[0] for batch in batches_of(some, CHUNK)]))
        yield
    except BaseException:
        model.encoder = before
        raise


def fit_router(model: ContinualModel, experience: Any, labels: Sequence[int] | None = None) -> None:
    """Show the model's router each task of the experience."""
    assert model.router is not None
    for label in labels or task_labels_in(experience):
        model.add_task(label)
        model.router.fit_task(
            model, label, batches_of(examples_of(experience, label), CHUNK, device=model.device)
        )


def extend_router(
    model: ContinualModel, piece: Any, assigned: int | None, fits: dict[int, DensityFit]
) -> None:
    """Show the router one more piece of an online stream, as the task ``assigned`` if that is not None."""
    assert model.router is not None
    for label in task_labels_in(piece) if assigned is None else [assigned]:
        batches = batches_of(examples_of(piece, label), CHUNK, device=model.device)
        model.router.extend_task(model, label, batches, fits.setdefault(label, DensityFit()))
