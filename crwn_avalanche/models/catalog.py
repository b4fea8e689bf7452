"""What a model knows of its tasks: their labels, names, classes and preprocessing."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.models.calibration import Calibration
from crwn_avalanche.models.estimate import Estimate
from crwn_avalanche.models.recipe import ruled_out

_FIELDS = {
    "name": "task_names",
    "classes": "task_classes",
    "class_names": "task_class_names",
    "signatures": "task_signatures",
}


@dataclasses.dataclass(frozen=True)
class Task:
    """One entry of the catalog. What nobody told the model is None.

    Attributes:
        classes: The outputs that the task had examples of.
        class_names: A name for each output, if the task does not use the model's common ones.
        signatures: A few numbers for each set of examples that it was trained on, to tell them from others.
    """

    label: int
    name: str | None = None
    classes: list[int] | None = None
    class_names: list[str] | None = None
    signatures: list[list[float]] | None = None


class Catalogued(Protocol):
    """What the catalog reads of the model that owns it."""

    metadata: dict[str, Any]
    input_shape: tuple[int, ...]
    num_classes: int
    needs_task_labels: bool

    @property
    def task_labels(self) -> list[int]: ...

    def has_task(self, label: int) -> bool: ...

    def task(self, label: int) -> Any: ...


def _entry(key: str) -> Any:
    def put(catalog: "TaskCatalog", value: object) -> None:
        catalog._stored.pop(key, None)
        catalog._stored.update({key: value} if value else {})

    return property(lambda catalog: catalog._stored.get(key), put)


def _mention(name: str) -> str:
    """Return a pattern for a class's name within a task's. A short one or a number counts only as an item of a list."""
    if len(name) > 2 and not name.isdecimal():
        return rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])"
    return rf"(^|(?<=, )){re.escape(name)}(?=$|, | and [0-9]+ more$)"


class TaskCatalog:
    """Reads and writes ``model.metadata``, the JSON that is stored with a model. Nothing else touches it."""

    # The scenario that binds training and evaluation. With None, every output may answer.
    scenario: str | None = _entry("scenario")
    # The scenario that the model's results amount to, also where none binds it.
    effective_scenario: str | None = _entry("protocol")
    # Whether a network that all tasks share has a last layer for each.
    heads: bool | None = _entry("heads")

    # The ridge that a closed-form model has chosen for itself.
    ridge: float | None = _entry("ridge")
    # What came of a closed-form model's `adapt`: the `kind`, the adapter's `bytes`, which are 0 if the network
    # stayed frozen, and the `gain` of held-out classes, if that was measured.
    adaptation: dict[str, Any] | None = _entry("adaptation")
    # The shape of the inputs of a `SharedNet`, which may have been built without one.
    input_shape: list[int] | None = _entry("input_shape")
    # Whether it has begun an experience that it has not ended.
    in_experience: bool | None = _entry("in_experience")
    # Whether the classes' names are known to be the data's own. Format 1 numbered those of a torch dataset.
    by_name: bool | None = _entry("by_name")

    def __init__(self, model: Catalogued) -> None:
        self._model, self._stored = model, model.metadata

    def __getitem__(self, label: int) -> Task:
        return Task(
            label, **{name: self._stored.get(key, {}).get(str(label)) for name, key in _FIELDS.items()}
        )

    @property
    def common(self) -> dict[str, Any]:
        """The entries that belong to no single task, as JSON values."""
        return {key: value for key, value in self._stored.items() if key not in _FIELDS.values()}

    def enter(self, task: Task) -> None:
        for name, key in _FIELDS.items():
            if (value := getattr(task, name)) is None:
                self._stored.get(key, {}).pop(str(task.label), None)
            else:
                self._stored.setdefault(key, {})[str(task.label)] = value

    def add_classes(self, classes: list[int]) -> None:
        """Count classes that came outside any task as the latest task's, or ``absent`` would rule them out."""
        for task in map(self.__getitem__, self._model.task_labels[-1:]):
            if task.classes:  # otherwise it has them all
                self.enter(dataclasses.replace(task, classes=sorted({*task.classes, *classes})))

    def remove(self, label: int) -> None:
        self.enter(Task(label))

    @property
    def preprocessing(self) -> Preprocessing | None:
        stored = self._stored.get("preprocessing")
        return Preprocessing.from_json(stored) if stored else None

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        self._stored["preprocessing"] = preprocessing.to_json()

    @property
    def inputs(self) -> Preprocessing:
        """The ``preprocessing``, or one that does nothing if the model's stream did not say."""
        return self.preprocessing or Preprocessing(self._model.input_shape, pixels=False)

    @property
    def calibration(self) -> Calibration | None:
        return Calibration(**self._stored["calibration"]) if "calibration" in self._stored else None

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self._put("calibration", calibration)

    @property
    def estimate(self) -> Estimate | None:
        """A ``CentroidNet``'s own estimate of its accuracy."""
        return Estimate(**self._stored["estimate"]) if "estimate" in self._stored else None

    @estimate.setter
    def estimate(self, estimate: Estimate | None) -> None:
        self._put("estimate", estimate)

    def _put(self, key: str, value: Calibration | Estimate | None) -> None:
        self._stored.pop(key, None)
        self._stored.update({key: dataclasses.asdict(value)} if value else {})

    def probabilities(self, logits: Tensor) -> Tensor:
        return (self.calibration.logits(logits) if self.calibration else logits).softmax(1)

    @property
    def common_names(self) -> list[str]:
        """The outputs' names, for every task that has none of its own. Later outputs may have no name yet."""
        return self._stored.get("class_names", [])

    @common_names.setter
    def common_names(self, names: list[str]) -> None:
        self._stored["class_names"] = list(names)

    def rename_class(self, old: str, new: str) -> None:
        if old in (common := self.class_names(None)):
            named = common[: max(len(self.common_names), common.index(old) + 1)]  # the others stay free
            self.common_names = [new if name == old else name for name in named]
        for task in map(self.__getitem__, self._model.task_labels):
            names = task.class_names and [new if name == old else name for name in task.class_names]
            self.enter(dataclasses.replace(task, class_names=names))
        for name, label in self.named.items():
            if (renamed := re.sub(_mention(old), lambda _: new, name)) not in self.named:
                self.enter(dataclasses.replace(self[label], name=renamed))

    def renumber_classes(self, outputs: Sequence[int | None], kept: Sequence[int]) -> list[int]:
        """Follow a model whose outputs get these numbers, and return the tasks that are left without a class.

        Args:
            outputs: The new number of each output, or None if it goes.
            kept: For each new number, the output whose name it has.
        """
        names, emptied = self.class_names(None), []
        self.common_names = [names[output] for output in kept]
        for task in map(self.__getitem__, self._model.task_labels):
            classes = task.classes and sorted({new for c in task.classes if (new := outputs[c]) is not None})
            emptied += [task.label] if task.classes and not classes else []
            # Signatures are sums over examples, which may be those of a class that goes.
            self.enter(Task(task.label, task.name, classes))
        for name, label in self.named.items():  # a task that is called after a class that goes loses its name
            if any(re.search(_mention(gone), name) for gone in set(names) - set(self.common_names)):
                self.enter(dataclasses.replace(self[label], name=None))
        return emptied

    @property
    def named(self) -> dict[str, int]:
        """The label of each task that has a name, whether or not it has been learned."""
        return {name: int(label) for label, name in self._stored.get("task_names", {}).items()}

    def name(self, label: int) -> str:
        name = self[label].name
        return str(label) if name is None else name

    def find(self, task: str | int) -> int:
        """Return the label of a learned task. Text is a name first, and a label only if no task has that name."""
        if not isinstance(task, str):
            self._model.task(task)
            return int(task)
        names = {self.name(label): label for label in self._model.task_labels}
        task = unicodedata.normalize("NFC", task)
        if task in names:
            return names[task]
        if task in self.named:
            raise CRWNError(f"the task {task!r} has not been learned yet")
        if re.fullmatch(r"-?[0-9]+", task) and self._model.has_task(int(task)):
            return int(task)
        raise CRWNError(f"the model has no task with the name or label {task!r}. {suggest(task, names)}")

    def class_names(self, label: int | None) -> list[str]:
        """Return a name for each output. One that was given none goes by its number, unless that is a name."""
        names = (label is not None and self[label].class_names) or self.common_names
        taken = set(names) if len(names) < self._model.num_classes else set()
        numbers = map(str, range(len(names), self._model.num_classes))
        return [*names, *(f"output {number}" if number in taken else number for number in numbers)]

    def classes_of(self, label: int | None) -> list[str]:
        """Return the names of the classes that the task, or with None any task, has had examples of."""
        return [
            name
            for name, absent in zip(self.class_names(label), self.absent(label), strict=False)
            if not absent
        ]

    @property
    def shares_classes(self) -> bool:
        """Whether each output means the same class in every task."""
        return len({tuple(self.class_names(label)) for label in self._model.task_labels}) <= 1

    def absent(self, label: int | None) -> Tensor:
        """Return a mask of the outputs that may not answer: those that the task had no examples of.

        With None, those that no learned task had examples of. The result is ``(classes,)`` on the CPU.
        """
        labels = self._model.task_labels if label is None else [label]
        absent = torch.full((self._model.num_classes,), bool(labels))
        for each in labels:
            classes = self[each].classes  # a model that grows learns of a class before it has its output
            absent[[c for c in classes if c < len(absent)] if classes else slice(None)] = False
        return absent

    @property
    def masks_by_task(self) -> bool:
        """Whether a task answers among its own classes alone, in the loss as in evaluation."""
        return self.scenario == "task" or (self.scenario == "class" and self._model.needs_task_labels)

    def restrict(self, logits: Tensor, label: int | None) -> Tensor:
        """Rule the ``absent`` outputs out of ``logits``. Outputs that are no classes are left alone."""
        absent = F.pad(self.absent(label), (0, logits.shape[1] - self._model.num_classes))
        return ruled_out(logits, absent.to(logits.device))

    def among_seen(self, logits: Tensor) -> Tensor:
        """Restrict ``logits`` to the classes seen so far, as evaluation in the class scenario does."""
        return self.restrict(logits, None) if self.scenario == "class" else logits
