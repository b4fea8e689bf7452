"""MNIST as a source. Its validation split and its fingerprint are its own, as stored runs hold them."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, check_int
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.assembly import assemble
from crwn_avalanche.data.duplicates import GroupedHoldout
from crwn_avalanche.data.options import DuplicatePolicy, Options, ScenarioName
from crwn_avalanche.data.sources.idx import as_splits, read_mnist
from crwn_avalanche.data.splitters import Splitter
from crwn_avalanche.data.tasks import TaskStream

SAMPLE = Path(__file__).parent / "sample"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MNIST:
    """The options of the MNIST benchmarks.

    Args:
        dataset_root: A folder that holds ``MNIST/raw``. By default, the user's cache folder.
        seed: Decides which images are held out.
        validation_size: The share of each class that moves from ``train_stream`` to ``valid_stream``.
        duplicates: As for ``FolderTasks``. MNIST itself has none.
        sample: Use the 6,000 training and 1,000 test digits that come with the package.
        num_classes: For other data in MNIST's format.
        download: Fetch MNIST if ``dataset_root`` has none of it.
        scenario: ``task`` or ``domain``: whether a method is told the task at test time.
    """

    dataset_root: str | Path | None = None
    seed: int = 0
    validation_size: float = 0.0
    duplicates: DuplicatePolicy = "refuse"
    sample: bool = False
    num_classes: int = 10
    download: bool = True
    scenario: ScenarioName | None = None

    def stream(self, name: str, splitter: Splitter, settings: object = None, **more: Any) -> TaskStream:
        """Build the stream. ``settings`` is whatever decides its examples, besides the digits and task names."""
        check_int("num_classes", self.num_classes, 2)
        check_memory(f"a model for {self.num_classes:,} classes", 4096 * self.num_classes)
        options = Options(
            scenario=self.scenario,
            seed=self.seed,
            duplicates=self.duplicates,
            validation_size=self.validation_size,
            memory_mb=2**30,
            **more,
        )
        if self.sample and self.dataset_root is not None:
            raise CRWNError("sample and a data folder were both given: choose one of them")
        root = SAMPLE if self.sample else self.dataset_root
        train, test = read_mnist(root, num_classes=self.num_classes, download=self.download)
        splits = as_splits(train, test, options, name)
        if self.validation_size:
            splits["train"], splits["valid"] = GroupedHoldout(options).split(
                splits["train"],
                train.labels.numpy(),
                self.validation_size,
                generator(self.seed, "validation"),
            )
        digests = []
        for split, subset in splits.items():
            images = (test if split == "test" else train).images.numpy()[subset.rows]
            digests.append(hashlib.sha256(images.tobytes() + subset.labels.tobytes()).hexdigest())
        digests += ["without duplicates"] if self.duplicates == "drop" else []
        fingerprint = hashlib.sha256(repr((name, settings, digests)).encode()).hexdigest()[:16]
        options = dataclasses.replace(
            options, class_names=range(self.num_classes), size=train.images.shape[1:]
        )
        return assemble(name + " (sample)" * self.sample, {name: splits}, options, splitter, fingerprint)
