"""The options for reading users' data."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int, check_number
from crwn_avalanche.data.images import MAX_PIXELS

T = TypeVar("T")
ScenarioName = Literal["task", "domain", "class"]
SCENARIOS = get_args(ScenarioName)
DuplicatePolicy = Literal["refuse", "drop", "keep"]
TABLE_OPTIONS = ("prefer_folders", "path_column", "label_column", "task_column", "split_column")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options that all kinds of users' data share.

    Args:
        test: The test examples, if the source is a dataset or a tuple.
        channels_last: Where an array's channels are. Needed only where the shape leaves it open.
        max_value: An array's value of white. Needed only where the type and the range leave it open.
        task_order: The tasks to use, by name. By default all, in natural order.
        size: The side, or the height and width, that images are stretched to. By default the typical size.
        max_size: The longest side that the default size may have.
        min_size: The default size is not shrunk below this shorter side, whatever ``max_size`` says.
        channels: 1 or 3. By default 3 if any image is in colour.
        mean: Subtracted from values in [0, 1]; one number or one a channel. By default as for MNIST.
        std: What the result is divided by.
        class_names: All classes, in the order of the model's outputs. Integer labels count along it.
        test_size: The share of each class that is held out where a task has no test data.
        validation_size: The share of each training class that is held out as ``valid_stream``.
        duplicates: What to do about test or validation examples that are also training examples. ``refuse``
            accepts up to 1% of them, and ``drop`` leaves them out. ``keep`` accepts any number, and lets the
            copies of an example fall on both sides of a held-out split.
        infer_splits: Validation data is the test data if there is no other, and a table's column or paths give
            the splits if they name them.
        check_names: Refuse names of classes and tasks that look like mistakes, such as ``Cat`` beside ``cat``.
        prefer_folders: Ignore the tables that lie among several folders of images.
        path_column: The heading of a table's column of image files, if it is not a usual one.
        label_column: The same for its labels.
        task_column: The same for its tasks.
        split_column: The same for its splits.
        return_task_id: False gives every experience the task label 0, for class-incremental learning.
        memory_mb: How much decoded data is kept. The rest is read again for every batch.
        seed: Decides the validation split and the draws of random transforms.
        scenario: ``task`` gives each task a label. ``class`` gives all the label 0. With ``domain``, tasks that
            have no class in common share their outputs and the label 0.
        own_classes: Classes of the same name in different tasks are different classes.
        augment: Transforms of the training images, drawn anew in each epoch: a callable, a class of
            ``torchvision.transforms.v2`` as ``{"name": ..., **arguments}``, or a list of these. Each gets one
            image as ``(channels, height, width)`` in [0, 1].
        dataset_root: Where a named data set lies. By default, the user's cache folder.
        download: Fetch a named data set that is not there.
    """

    test: Any = None
    task_order: Sequence[str | int] | None = None
    channels_last: bool | None = None
    max_value: float | None = None
    size: int | Sequence[int] | None = None
    max_size: int = 64
    min_size: int | None = None
    channels: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    class_names: Sequence[str | int] | None = None
    test_size: float = 0.2
    validation_size: float = 0.0
    duplicates: DuplicatePolicy = "refuse"
    infer_splits: bool = True
    check_names: bool = True
    prefer_folders: bool = False
    path_column: str | None = None
    label_column: str | None = None
    task_column: str | None = None
    split_column: str | None = None
    return_task_id: bool = True
    memory_mb: float = 1024
    seed: int = 0
    scenario: ScenarioName | None = None
    own_classes: bool = False
    dataset_root: str | Path | None = None
    download: bool = True
    augment: Any = None

    def __post_init__(self) -> None:
        if self.scenario is not None:
            check_choice("scenario", self.scenario, SCENARIOS)
        if self.scenario == "task" and not self.return_task_id:
            raise CRWNError("the scenario task gives each task a label, but return_task_id is false")
        check_choice("duplicates", self.duplicates, get_args(DuplicatePolicy))
        if self.max_value is not None:
            check_number("max_value", self.max_value)
        if self.size is not None:
            sides = several(self.size)
            for side in sides:
                check_int("size", side)
            if len(sides) not in (1, 2) or sides[0] * sides[-1] > MAX_PIXELS:
                raise CRWNError(f"size must be a side or [height, width], of at most {MAX_PIXELS:,} pixels")
        check_int("max_size", self.max_size)
        if self.min_size is not None:
            check_int("min_size", self.min_size)
        if self.channels not in (None, 1, 3):
            raise CRWNError(f"channels must be 1 or 3, not {self.channels!r}")
        check_number("test_size", self.test_size, below=1)
        check_number("validation_size", self.validation_size, zero=True, below=1)
        check_number("memory_mb", self.memory_mb, zero=True)
        check_int("seed", self.seed, 0)


def several(value: Any) -> tuple:
    """Return a number or a list of them as a tuple."""
    return tuple(np.ravel(value).tolist())


def takes_options(*without: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Replace a function's last argument, a dataclass, by its fields, which callers and configs give by name."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        signature = inspect.signature(function)
        *own, last = signature.parameters.values()
        fields = inspect.signature(last.annotation).parameters.values()
        shared = [field for field in fields if field.name not in (*without, *signature.parameters)]

        @functools.wraps(function)
        def spelled_out(*arguments: Any, **named: Any) -> T:
            for name in named:
                check_choice("an option", name, [parameter.name for parameter in own + shared])
            options = {field.name: named.pop(field.name) for field in shared if field.name in named}
            return function(*arguments, **named, **{last.name: last.annotation(**options)})

        vars(spelled_out)["__signature__"] = signature.replace(parameters=own + shared)
        spelled_out.__doc__ = _with_entries(function, last.annotation, [field.name for field in shared])
        return spelled_out

    return decorate


def _with_entries(function: Callable, options: type, names: Sequence[str]) -> str:
    """Return the function's docstring, with the entries that it lacks from the options' ``Args``."""
    text = inspect.getdoc(function) or ""
    entries = re.findall(r"^    ((\w+): .*(?:\n {8}.*)*)", inspect.getdoc(options) or "", re.MULTILINE)
    added = "".join(
        f"\n    {entry}" for entry, name in entries if name in names and f"\n    {name}: " not in text
    )
    arguments, heading, examples = text.partition("\n\nExamples:")
    return arguments + added + heading + examples
