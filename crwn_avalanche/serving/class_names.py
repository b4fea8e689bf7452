"""Which of a model's classes a label in new data means, by the rules of the run that made the model."""

import re
from collections.abc import Iterable, Sequence

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import plain_name
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.closed_form.base import ClosedFormModel

_NUMBER = re.compile(r"([0-9]{1,18})(\.0*)?")


class ClassMatcher:
    """Turns labels into class names: the model's own for the classes that it has, and new ones for the rest.

    Args:
        listed: The user's ``class_names``. Labels that are numbers count along it.
        check_names: Refuse a new name that looks like another spelling of a known one.

    Attributes:
        names: The name of each output that has a name or has had examples.
        learned: The names of those that have had examples.
        per_task: Whether each task has classes of its own.
    """

    def __init__(self, model: ContinualModel, listed: Sequence[str | int] | None, check_names: bool) -> None:
        catalog, self._check_names = model.catalog, check_names
        self._listed = [plain_name(name) for name in listed or ()]
        if isinstance(listed, str) or len(set(self._listed)) < len(self._listed):
            raise CRWNError(f"class_names must be a list of different names, not {listed!r}")
        self._outputs = catalog.class_names(None)
        used = _outputs_in_use(model)
        self.names = self._outputs[: max([len(catalog.common_names), *(output + 1 for output in used)])]
        self.learned = {self._outputs[output] for output in used}
        self._spellings = {_spelling(name): name for name in self.names}
        # The option `own_classes` calls a class TASK/CLASS, and the scenario domain calls an output "A / B".
        first = catalog.name(model.task_labels[0]) if model.tasks else None
        self.per_task = first is not None and any(name.startswith(f"{first}/") for name in self.names)
        joined = catalog.scenario == "domain" and all(" / " in name for name in self.names)
        joined = joined and not model.needs_task_labels
        self._shared = {part: name for name in self.names for part in name.split(" / ")} if joined else {}

    def name_of(self, label: str, task: str, task_is_given: bool) -> str:
        """Return the name of the class with this label in this task of the data.

        Args:
            task_is_given: False if ``task`` is merely the name of the folder that the user happened to choose.
        """
        label = self._spelled_out(label)
        if label in self.names:
            return label
        if self.per_task:
            label = self._within(task, label, task_is_given)
        if self._shared:
            if label not in self._shared:
                raise CRWNError(
                    f"the class {label!r} is new, but in the scenario domain all tasks share the outputs, such as "
                    f"{self.names[0]!r}. Give it the name of one of those."
                )
            return self._shared[label]
        if self._check_names and label not in self.names and label not in self._listed:
            self._check_new(label)
        return label

    def outputs_with(self, names: Iterable[str]) -> list[str]:
        """Return the outputs' names once these classes have been added."""
        names = list(names)
        # An output without a name goes by its number, so that is the place for a class of that name.
        reach = max(
            [len(self.names), *(self._outputs.index(name) + 1 for name in {*names} & {*self._outputs})]
        )
        return list(dict.fromkeys([*self._outputs[:reach], *names]))

    def _spelled_out(self, label: str) -> str:
        if not self._listed or label in self._listed:
            return label
        if not label.isdecimal() or int(label) >= len(self._listed):
            raise CRWNError(f"the data has the label {label!r}, for which class_names has no class")
        return self._listed[int(label)]

    def _within(self, task: str, label: str, task_is_given: bool) -> str:
        owners = [name.removesuffix(f"/{label}") for name in self.names if name.endswith(f"/{label}")]
        if owners and not task_is_given and not any(name.startswith(f"{task}/") for name in self.names):
            raise CRWNError(
                f"each task of this model has classes of its own, and {label!r} is one of "
                f"{', '.join(map(repr, owners))}: say with --task whose images these are"
            )
        return f"{task}/{label}"

    def _check_new(self, name: str) -> None:
        other = self._spellings.setdefault(_spelling(name), name)
        check_spelling(
            name,
            [other],
            "Spell them alike if they are one class, or set check_names to false if they are not.",
        )
        spelled = not any(map(_NUMBER.fullmatch, self.names))
        if spelled and (number := _NUMBER.fullmatch(name)) and int(number[1]) < len(self.names):
            raise CRWNError(
                f"the label {name} is a number, but the model's classes have names, such as {self.names[0]!r}. "
                "Use the names, say what each number means with --data.class_names, or set check_names to false "
                "if it is a new class."
            )


def check_spelling(name: str, others: Iterable[str], advice: str) -> None:
    """Refuse a name that looks like another spelling of one of ``others``."""
    if len(name) == 1 and name.isalpha():  # "a" and "A" are two of an alphabet's classes
        return
    for other in others:
        if other != name and _spelling(other) == _spelling(name):
            raise CRWNError(
                f"the class {name!r} differs from {other!r} only in case, spaces or zeros. {advice}"
            )


def _outputs_in_use(model: ContinualModel) -> list[int]:
    if isinstance(model, ClosedFormModel):
        return model.counts.nonzero()[:, 0].tolist()
    return (~model.catalog.absent(None)).nonzero()[:, 0].tolist() if model.tasks else []


def _spelling(name: str) -> str:
    """Return what is left of a name without its case, its spaces, and a number's leading or trailing zeros."""
    name = "".join(re.sub(r"(?<![0-9.])0+(?=[0-9])", "", name.casefold()).split())
    return str(int(number[1])) if (number := _NUMBER.fullmatch(name)) else name
