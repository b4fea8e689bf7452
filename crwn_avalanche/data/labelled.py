"""Labelled data for a model that exists: read as a run reads it, with nothing held out."""

from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import natural_key
from crwn_avalanche.data.loading import StreamedTask
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.sources import Subset, read_source, with_test_split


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
        if source.pixels != preprocessing.pixels:
            kinds = {True: "pixels", False: "vectors or normalised images"}
            raise CRWNError(
                f"{source.where} holds {kinds[source.pixels]}, but the model learned from "
                f"{kinds[preprocessing.pixels]}"
            )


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
        for task, splits in with_test_split(read_source(given, settings), settings).items()
    }
