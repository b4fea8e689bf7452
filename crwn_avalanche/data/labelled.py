"""Labelled data for a model that exists: read as a run reads it, with nothing held out."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.assembly import preprocessing_of
from crwn_avalanche.data.images import image_suffixes, natural_key
from crwn_avalanche.data.loading import StreamedTask
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.sources import Source, SplitsByTask, Subset, read_source, with_test_split
from crwn_avalanche.data.sources.npz import read_one

# The keys of a config's `data` that say how to read a source. The others are settled by the model.
_READING = (
    *("path_column", "label_column", "task_column", "split_column", "prefer_folders", "check_names"),
    *("infer_splits", "class_names", "task_order", "channels_last", "max_value"),
)


class LabelledExamples(StreamedTask):
    """One split of one task. ``values(indices)`` reads a batch, and ``inputs(indices)`` also normalises it.

    Attributes:
        class_names: The classes that occur here, in natural order. ``targets`` are positions in this list.
        labels: The name of each example's class.
        files: The path of each example, or None if the examples are rows of an array.
    """

    def __init__(self, subset: Subset, preprocessing: Preprocessing) -> None:
        source = subset.source
        self.labels = [(source.names or {}).get(label, str(label)) for label in subset.labels.tolist()]
        self.class_names = sorted(set(self.labels), key=natural_key)
        self.files = None if source.paths is None else [source.paths[row] for row in subset.rows.tolist()]
        numbers = {name: number for number, name in enumerate(self.class_names)}
        targets = np.array([numbers[name] for name in self.labels], np.int64)
        super().__init__(subset._replace(labels=targets), preprocessing)
        check_kind(source, preprocessing)


def check_kind(source: Source, preprocessing: Preprocessing) -> None:
    """Refuse pixels for a model of other values, and other values for a model of pixels."""
    if source.pixels != preprocessing.pixels:
        kinds = {True: "pixels", False: "vectors or normalised images"}
        raise CRWNError(
            f"{source.where} holds {kinds[source.pixels]}, but the model learned from "
            f"{kinds[preprocessing.pixels]}"
        )


def check_reading_options(options: Iterable[str]) -> None:
    for name in options:
        check_choice("an option", name, _READING)


def natural_preprocessing(given: Any, **options: Any) -> Preprocessing:
    """Return the preprocessing that a run would choose for this data."""
    settings = Options(**options)
    tasks = _read(given, settings)
    if not all("train" in splits for splits in tasks.values()):
        raise CRWNError(
            "a new model needs training examples, but the data has only test or validation examples"
        )
    return preprocessing_of(tasks, settings)


def read_labelled(
    given: Any, preprocessing: Preprocessing, **options: Any
) -> dict[str, dict[str, LabelledExamples]]:
    """Return the examples by task and by split (``train``, ``valid`` or ``test``), to be read in batches.

    Data without splits is ``train``. Data without tasks is one task, named after its folder or file.

    Args:
        given: Any source of a benchmark, or a folder of images that is named after their one class.
        preprocessing: The model's.
        options: Fields of ``Options`` that say how to read it, such as ``label_column``.
    """
    settings = Options(**options)
    return {
        task: {split: LabelledExamples(subset, preprocessing) for split, subset in splits.items()}
        for task, splits in with_test_split(_read(given, settings), settings).items()
    }


def _read(given: Any, options: Options) -> SplitsByTask:
    if isinstance(given, str | os.PathLike) and (path := user_path(given)).is_file():
        if path.suffix.lower() == ".npz":
            return read_one(path, options)
        if path.suffix.lower() in image_suffixes():
            raise CRWNError(
                f"{path} is one image, without a label: put it in a folder that is named after its class"
            )
    return read_source(given, options)
