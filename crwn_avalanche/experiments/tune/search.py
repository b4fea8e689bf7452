"""Reading and writing ``search.json``, and the table of its trials. Needs neither torch nor Optuna."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import MISSING, csv_bytes, percent
from crwn_avalanche.experiments.compare.layout import Column, Table
from crwn_avalanche.experiments.config.space import Space, plain_space, read_space
from crwn_avalanche.storage.files import read_json, unless_damaged, write_json
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_search

FILE = "search.json"
_STATES = ("waiting", "complete", "pruned", "failed")
_MEASURES = ("final_accuracy", "mean_unless_class")


@dataclasses.dataclass(kw_only=True)
class Trial:
    """One choice of values, and its outcome.

    Attributes:
        scores: Pairs of the tasks learned and the validation accuracy on them all.
    """

    number: int
    values: dict[str, Any]
    state: str = "waiting"
    scores: list[list[Any]] = dataclasses.field(default_factory=list)
    seconds: float | None = None
    error: str | None = None

    @property
    def accuracy(self) -> float | None:
        """The validation accuracy after the last task, or None unless the trial is complete."""
        return self.scores[-1][1] if self.state == "complete" else None

    @property
    def outcome(self) -> str:
        if self.state == "pruned":
            return f"pruned after {self.scores[-1][0]} tasks, at {percent(self.scores[-1][1])}%"
        return f"failed: {self.error}" if self.state == "failed" else self.state


@dataclasses.dataclass(kw_only=True)
class Search:
    """All that is stored of a search.

    Attributes:
        experiment: What decides a trial's score besides its values: config keys, and the data's fingerprint.
        code: The digests of the user's own code, as ``Run`` has them.
        measure: ``final_accuracy``, or ``mean_unless_class``: outside the class scenario, the mean over tasks.
        wanted: The number of trials that was last asked for. Later ones are kept, but do not count.
        kept_defaults: As for a run's config.
    """

    name: str
    experiment: dict[str, Any]
    code: dict[str, str]
    measure: str = "final_accuracy"
    space: Space
    wanted: int
    trials: list[Trial] = dataclasses.field(default_factory=list)
    kept_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials[: self.wanted] if trial.state != "waiting"]

    @property
    def best(self) -> Trial | None:
        return best_of(self.finished)


def best_of(trials: list[Trial]) -> Trial | None:
    """Return the best complete trial: of equals the first, so that a config's own values win a tie."""
    complete = [trial for trial in trials if trial.state == "complete"]
    return max(complete, key=lambda trial: trial.accuracy or 0, default=None)


def read_search(folder: Path) -> Search | None:
    if not (path := folder / FILE).exists():
        return None
    with unless_damaged(path):
        document = upgrade_search(read_json(path, FORMAT_VERSION))
        try:
            space = read_space(document["space"])
        except CRWNError as error:
            raise ValueError(error) from None
        trials = [Trial(**trial) for trial in document["trials"]]
        for number, trial in enumerate(trials):
            math.fsum([trial.seconds or 0, *(tasks + score for tasks, score in trial.scores)])  # all numbers?
            is_scored = bool(trial.scores) == (trial.state in ("complete", "pruned"))
            if (trial.number, trial.values.keys()) != (number, space.keys()) or not (
                trial.state in _STATES and is_scored
            ):
                raise ValueError(f"trial {number} does not fit the search")
        if document["measure"] not in _MEASURES:
            raise ValueError(f"{document['measure']!r} is no measure")
        return Search(
            name=document["name"],
            experiment=dict(document["experiment"]),
            code=dict(document["code"]),
            measure=document["measure"],
            space=space,
            wanted=int(document["wanted"]),
            trials=trials,
            kept_defaults=dict(document["kept_defaults"]),
        )


def write_search(folder: Path, search: Search) -> None:
    document = dataclasses.asdict(search) | {"space": plain_space(search.space)}
    write_json(folder / FILE, {"format_version": FORMAT_VERSION, **document})


def shown(value: Any) -> str:
    """Return a value as a config would spell it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {shown(value)}" for key, value in values.items())


def trial_cells(search: Search) -> tuple[list[str], list[list[str]]]:
    """Return the header and the body of the table of trials. The first two columns are text."""
    best = search.best
    body = [
        [
            str(trial.number),
            "best" if trial is best else trial.outcome,
            *(shown(trial.values[key]) for key in search.space),
            percent(trial.accuracy),
            MISSING if trial.seconds is None else f"{trial.seconds:,.1f}",
        ]
        for trial in search.finished
    ]
    return ["trial", "outcome", *search.space, "validation %", "seconds"], body


def trial_tables(search: Search) -> dict[str, bytes]:
    lines: list[list[Any]] = [["trial", "state", *search.space, "accuracy", "tasks", "seconds", "error"]]
    for trial in search.finished:
        values = (trial.values[key] for key in search.space)
        cells = (value if type(value) in (int, float) else shown(value) for value in values)
        tasks = trial.scores[-1][0] if trial.scores else None
        lines.append([trial.number, trial.state, *cells, trial.accuracy, tasks, trial.seconds, trial.error])
    header, body = trial_cells(search)
    columns = [Column(title, [row[i] for row in body], is_text=i < 2) for i, title in enumerate(header)]
    markdown = Table(columns).markdown([])
    return {"trials.csv": csv_bytes(lines), "trials.md": markdown.encode()}
