"""Captions: the conditions that the rows of a comparison share, and those in which they differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.compare.comparison import Row, data_labels

_UNTUNED = "none"


def _class_order(run: Mapping[str, Any]) -> str:
    order = run.get("class_order") or []
    return ", ".join(map(str, order[:10])) + (", ..." if len(order) > 10 else "")


def _first_task(run: Mapping[str, Any]) -> str:
    seen = run.get("classes_seen")
    return f"{seen[0]} of {seen[-1]} classes" if seen and seen[0] < seen[-1] else ""


def _backbone(run: Mapping[str, Any]) -> str:
    if "backbone" not in run:
        return ""
    if (backbone := run["backbone"]) is None:
        return "none"
    size = " at {} x {}".format(*backbone["size"]) if backbone["size"] else ""
    return f"{backbone['name']}{size} in {backbone['precision']}"


def _backbone_output(run: Mapping[str, Any]) -> str:
    return (run.get("backbone") or {}).get("output", "")


def _budget(run: Mapping[str, Any]) -> str:
    if "budget" not in run:
        return ""
    if (budget := run["budget"]) is None:
        return "one pass, in closed form"
    if "anytime_curve" in run:
        return f"online, {counted(budget['epochs'], 'step')} on each batch of {budget['batch_size']}"
    length = counted(budget["epochs"], "epoch") if budget["epochs"] else counted(budget["steps"], "step")
    first = [
        counted(budget[key], unit) for unit in ("epoch", "step") if (key := f"first_task_{unit}s") in budget
    ]
    other = f" ({first[0]} for the first)" if first else ""
    return f"{length} a task{other}, in batches of {budget['batch_size']}"


# What must be alike for a fair comparison, and how to say it from a run's results.
ASPECTS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "scenario": lambda run: run.get("scenario") or "",
    "class_order": _class_order,
    "first_task": _first_task,
    "backbone": _backbone,
    "backbone_output": _backbone_output,
    "budget": _budget,
}
# Runs to which one of these does not apply differ in their data or backbone, and that is said already.
_DETAILS = ("first_task", "backbone_output")


def described(runs: Sequence[Mapping[str, Any]], aspect: str) -> str:
    """Return an aspect of these runs in words: empty where it does not apply, or was not recorded."""
    texts = list(dict.fromkeys(filter(None, map(ASPECTS[aspect], runs))))
    return "one for each seed" if aspect == "class_order" and len(texts) > 1 else " / ".join(texts)


def has_mixed_data(rows: list[Row]) -> bool:
    return len(set(data_labels(rows)) - {""}) > 1


def caption(rows: list[Row]) -> str:
    """Return the conditions that all rows share."""
    shared = {"data": set(data_labels(rows)) - {""}} | {
        aspect: set(_rows_by(aspect, rows)) for aspect in ASPECTS
    }
    said = {aspect: texts.pop() for aspect, texts in shared.items() if len(texts) == 1 and "" not in texts}
    if any(row.swept.get("protocol") for row in rows) and "data" not in said:
        names = {row.runs[0]["data"]["name"] for row in rows if row.runs}
        said = ({"data": names.pop()} if len(names) == 1 else {}) | said
    if len(tunings := _by_tuning(rows)) == 1 and _UNTUNED not in tunings:
        said["tuning"] = f"{next(iter(tunings))} for each method, on validation data"
    return " ".join(
        f"{a.replace('_', ' ').capitalize()}: {text.removesuffix('.')}." for a, text in said.items()
    )


def cautions(rows: list[Row]) -> Iterator[str]:
    """Yield a sentence for each thing that makes the table unfair or incomplete."""
    if has_mixed_data(rows):
        yield "These runs used different data, so only rows with the same data can be compared."
    for aspect in ASPECTS:
        if len(groups := _rows_by(aspect, rows)) > 1:
            listed = "; ".join(
                f"{text or 'not recorded'} ({', '.join(names)})" for text, names in groups.items()
            )
            yield f"These runs differ in {aspect.replace('_', ' ')}: {listed}."
    if len(tunings := _by_tuning(rows)) > 1:
        listed = "; ".join(f"{text} ({', '.join(names)})" for text, names in tunings.items())
        yield f"These runs differ in their tuning on validation data: {listed}."
    yield from _other_weights(rows)
    yield from _sweeps_on_test_data(rows)
    yield from _starved_bounds([row for row in rows if row.runs and row.runs[0].get("budget")])
    for row in rows:
        if row.apart:
            yield f"{row.name} differs from the config's other seeds in {row.apart}, so they are not averaged."
    yield from _failures(rows)


def _failures(rows: list[Row]) -> Iterator[str]:
    """Give each cause once, with the runs that it stopped."""
    causes: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        for seed, cause in row.errors.items():
            causes.setdefault(cause, {}).setdefault(row.name, []).append(str(seed))
    for cause, stopped in causes.items():
        runs = "; ".join(f"{name} failed, seed {', '.join(seeds)}" for name, seeds in stopped.items())
        yield f"{runs}: {cause}"


def _rows_by(aspect: str, rows: list[Row]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for row in rows:
        if row.runs and ((text := described(row.runs, aspect)) or aspect not in _DETAILS):
            groups.setdefault(text, []).append(row.name)
    return groups


def _other_weights(rows: list[Row]) -> Iterator[str]:
    """Name the rows whose networks have one name, but not the same weights."""
    networks: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        if backbone := next((b for run in row.runs if "digest" in (b := run.get("backbone") or {})), None):
            # A network's position embeddings may be resized with its input.
            name = _backbone({"backbone": backbone})
            networks.setdefault(name, {}).setdefault(backbone["digest"], []).append(row.name)
    for name, groups in networks.items():
        if len(groups) > 1:
            listed = "; ".join(f"{digest[:8]} ({', '.join(names)})" for digest, names in groups.items())
            yield f"These runs differ in the weights of {name}: {listed}."


def _sweeps_on_test_data(rows: list[Row]) -> Iterator[str]:
    tested = [row for row in rows if row.runs and row.runs[0]["data"]["split"] == "test"]
    keys = dict.fromkeys(key for row in tested for key in row.swept)
    if varied := [key for key in keys if len({row.swept.get(key) for row in tested}) > 1]:
        yield (
            f"The sweep of {', '.join(varied)} is ranked on test data, so its best row is too optimistic. "
            "Choose a value with --split valid or --tune."
        )


def _by_tuning(rows: list[Row]) -> dict[str, list[str]]:
    """Group the rows by their tuning, without those that had nothing to tune."""
    groups: dict[str, list[str]] = {}
    for row in rows:
        if row.runs and row.tuning is None:
            groups.setdefault(_UNTUNED, []).append(row.name)
        elif row.tuning and row.tuning["values"]:
            tasks = row.tuning.get("tasks")
            text = counted(row.tuning["trials"], "trial") + (f" of {counted(tasks, 'task')}" if tasks else "")
            groups.setdefault(text, []).append(row.name)
    return groups


def _starved_bounds(rows: list[Row]) -> Iterator[str]:
    """Name the upper bounds that had a smaller budget than a method which they should bound."""
    methods = {row.name: row.runs[0]["budget"] for row in rows if not row.runs[0].get("upper_bound")}
    for bound in (row for row in rows if row.name not in methods):
        own = bound.runs[0]["budget"]
        richer = [
            n for n, b in methods.items() if any(b[k] > own[k] for k in ("total_steps", "total_examples"))
        ]
        if richer:
            yield f"{bound.name} is no upper bound here: it has a smaller budget than {', '.join(richer)}."
