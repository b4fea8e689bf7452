"""Reading a comparison's list of runs, and grouping them into the rows of its table."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.run.results import read_results
from crwn_avalanche.storage.files import read_json, unless_damaged, write_json

FORMAT_VERSION = 1
_NETWORK = ("name", "size", "precision", "output", "digest")
# What the seeds of one config must share to be averaged. Their examples are compared before they are run.
_SHARED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "its number of tasks": lambda run: run["data"]["tasks"],
    "its scenario": lambda run: run["scenario"] if run.get("scenario_enforced") else None,
    "its backbone": lambda run: run["backbone"] and [run["backbone"].get(key) for key in _NETWORK],
    "its code": lambda run: sorted(run["code"].items()),
}


@dataclasses.dataclass
class Method:
    """A config and its seeds, which a command asks to run for one row.

    Attributes:
        swept: The keys that a sweep has set for this row, with their values as they were typed.
        tuning: Once it is tuned, its ``trials``, the ``tasks`` that these learned and the ``values`` chosen.
    """

    config: Config
    seeds: list[int]
    swept: dict[str, str]
    tuning: dict[str, Any] | None = None

    @classmethod
    def of(cls, config: Config, seeds: Sequence[int] | None, swept: dict[str, str]) -> "Method":
        if swept:
            config = dataclasses.replace(config, name=config.name + _suffix(swept))
        method = cls(config, list(dict.fromkeys(seeds or [config.seed])), swept)
        method.runs()  # which checks the seeds
        return method

    def runs(self) -> list[Config]:
        return [dataclasses.replace(self.config, seed=seed) for seed in self.seeds]


def _suffix(swept: dict[str, str]) -> str:
    return "".join(f" {key}={value}" for key, value in swept.items())


@dataclasses.dataclass
class Row:
    """The runs of one config: the results of those that are complete, and why the others are not.

    Attributes:
        apart: What sets these runs apart from other seeds of the config, if those have another row.
        swept: As for ``Method``.
        tuning: As for ``Method``.
    """

    name: str
    runs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    folders: list[Path] = dataclasses.field(default_factory=list)
    errors: dict[int, str] = dataclasses.field(default_factory=dict)  # by seed
    apart: str = ""
    swept: dict[str, str] = dataclasses.field(default_factory=dict)
    tuning: dict[str, Any] | None = None

    @property
    def method(self) -> str:
        """The name without the swept values, for a table that has columns for those."""
        return self.name.replace(_suffix(self.swept), "")

    def by_seed(self, key: str) -> dict[int, Any]:
        """Return each seed's value, or none if one lacks it: a mean over some would pass for one over all."""
        values = {run["seed"]: run.get(key) for run in self.runs}
        return {} if None in values.values() else values

    def mean(self, key: str) -> float | None:
        return statistics.fmean(values.values()) if (values := self.by_seed(key)) else None

    def deviation(self, key: str) -> float | None:
        """Return the sample standard deviation over seeds."""
        return statistics.stdev(values.values()) if len(values := self.by_seed(key)) > 1 else None

    @property
    def data(self) -> str:
        if not self.runs:
            return ""
        data = self.runs[0]["data"]
        return f"{data['name']}, {counted(data['tasks'], 'task')}" + ", validation" * (
            data["split"] != "test"
        )


def by_protocol(rows: list[Row]) -> dict[str, list[Row]]:
    """Group the rows by their protocol, or under ``""``. Within a group, their names no longer say it."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        swept = dict(row.swept)
        protocol = swept.pop("protocol", "")
        name = row.name.replace(_suffix({"protocol": protocol}), "") if protocol else row.name
        groups.setdefault(protocol, []).append(dataclasses.replace(row, name=name, swept=swept))
    return groups


def read_comparison(folder: Path) -> list[dict[str, Any]]:
    with unless_damaged(path := folder / "comparison.json"):
        entries = list(read_json(path, FORMAT_VERSION)["runs"])
        for entry in entries:
            is_below = re.fullmatch(rf"[\w-][\w.-]*/seed-{entry['seed']:d}", entry["folder"])
            if not (is_below and isinstance(entry["name"], str) and isinstance(entry["error"], str | None)):
                raise ValueError(f"{entry} is no run in a folder NAME/seed-N")
            "".join(entry.get("swept", {}).values())  # all text?
            if tuning := entry.get("tuning"):
                entry["tuning"] = {
                    **tuning,
                    "trials": int(tuning["trials"]),
                    "values": dict(tuning["values"]),
                }
    return entries


def write_comparison(folder: Path, entries: list[dict[str, Any]]) -> None:
    write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, "runs": entries})


def summarize(folder: Path) -> list[Row]:
    rows: dict[str, Row] = {}
    for entry in read_comparison(folder):
        row, error = rows.setdefault(entry["name"], Row(entry["name"])), entry["error"]
        row.swept = entry.get("swept", row.swept)
        try:
            results = read_results(folder / entry["folder"])  # if complete, a later failure does not undo it
        except CRWNError as damage:
            results = {}
            error = str(damage) if (folder / entry["folder"] / "results.json").exists() else error
        if results.get("complete"):
            # All seeds have the same values, so those are the best of the longest search that chose them.
            tunings = filter(None, (row.tuning, entry.get("tuning")))
            row.tuning = max(tunings, key=lambda tuning: tuning["trials"], default=None)
            row.runs.append(results)
            row.folders.append(folder / entry["folder"])
        else:
            row.errors[entry["seed"]] = error or "not finished"
    return [part for row in rows.values() for part in _alike(row)]


def _alike(row: Row) -> list[Row]:
    """Return the row, or one for each kind of run if its seeds do not belong together."""
    # Older results record less of their backbone or nothing, but a seed is added only with the same config.
    fullest = max((run.get("backbone") or {} for run in row.runs), key=len, default={})
    backbones = [run.get("backbone", fullest) for run in row.runs]
    kinds = [
        {what: value(run | {"backbone": fullest | own if own else None}) for what, value in _SHARED.items()}
        for run, own in zip(row.runs, backbones, strict=True)
    ]
    apart = [what for what in _SHARED if any(kind[what] != kinds[0][what] for kind in kinds)]
    if not apart:
        return [row]
    parts: dict[str, Row] = {}
    for run, folder, kind in zip(row.runs, row.folders, kinds, strict=True):
        part = parts.setdefault(
            str(kind), Row(row.name, apart=" and ".join(apart), swept=row.swept, tuning=row.tuning)
        )
        part.runs.append(run)
        part.folders.append(folder)
    for part in parts.values():
        part.name += f" (seed {', '.join(str(run['seed']) for run in part.runs)})"
    first, *others = parts.values()
    return [dataclasses.replace(first, errors=row.errors, apart=""), *others]


def data_labels(rows: list[Row]) -> list[str]:
    """Return a label for each row's data. Rows share one only if, seed by seed, they had the same examples."""
    groups: list[tuple[str, dict[int, Any]]] = []
    labels = []
    for row in rows:
        mine = {run["seed"]: (run["data"]["fingerprint"], run["task_names"]) for run in row.runs}
        alike = [seen for name, seen in groups if name == row.data]
        matches = [i for i, seen in enumerate(alike) if all(seen.get(s, mine[s]) == mine[s] for s in mine)]
        if matches:
            alike[matches[0]].update(mine)
        else:
            groups.append((row.data, mine))
        variant = matches[0] if matches else len(alike)
        labels.append(f"{row.data} (other examples {variant})" if variant else row.data)
    return labels
