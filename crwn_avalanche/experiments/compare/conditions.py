"""What the rows of a comparison have in common, and where comparing them would not be fair."""

from collections.abc import Callable, Iterator
from typing import Any

from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.compare.comparison import Row, data_labels

_UNTUNED = "none"


def _class_order(order: list | None) -> str:
    return ", ".join(map(str, order[:10])) + ", ..." * (len(order) > 10) if order else ""


def _backbone(backbone: dict[str, Any] | None) -> str:
    if backbone is None:
        return "none"
    size = " at {} x {}".format(*backbone["size"]) if backbone["size"] else ""
    return f"{backbone['name']}{size} in {backbone['precision']}"


def _budget(budget: dict[str, Any] | None) -> str:
    if budget is None:
        return "one pass, in closed form"
    length = counted(budget["epochs"], "epoch") if budget["epochs"] else counted(budget["steps"], "step")
    return f"{length} a task, in batches of {budget['batch_size']}"


# Keys of results.json, and how to say their values.
ASPECTS: dict[str, Callable[[Any], str]] = {
    "scenario": lambda scenario: scenario or "",
    "class_order": _class_order,
    "backbone": _backbone,
    "budget": _budget,
}


def described(runs: list[dict[str, Any]], aspect: str) -> str:
    """Empty where the aspect does not apply, or the results are older than it."""
    texts = list(dict.fromkeys(ASPECTS[aspect](run[aspect]) for run in runs if aspect in run))
    return "one for each seed" if aspect == "class_order" and len(texts) > 1 else " / ".join(texts)


def has_mixed_data(rows: list[Row]) -> bool:
    return len(set(data_labels(rows)) - {""}) > 1


def caption(rows: list[Row]) -> str:
    """The protocol, as far as all rows share it."""
    shared = {"data": set(data_labels(rows)) - {""}} | {
        aspect: set(_rows_by(aspect, rows)) for aspect in ASPECTS
    }
    said = {aspect: texts.pop() for aspect, texts in shared.items() if len(texts) == 1 and "" not in texts}
    if len(tunings := _by_tuning(rows)) == 1 and _UNTUNED not in tunings:
        said["tuning"] = f"{next(iter(tunings))} for each method, on validation data"
    return " ".join(
        f"{a.replace('_', ' ').capitalize()}: {text.removesuffix('.')}." for a, text in said.items()
    )


def cautions(rows: list[Row]) -> Iterator[str]:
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
    yield from _starved_bounds([row for row in rows if row.runs and row.runs[0].get("budget")])
    for row in rows:
        if row.apart:
            yield f"{row.name} differs from the config's other seeds in {row.apart}, so they are not averaged."
    yield from (f"{row.name} failed, {error}" for row in rows for error in row.errors)


def _rows_by(aspect: str, rows: list[Row]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for row in rows:
        if row.runs:
            groups.setdefault(described(row.runs, aspect), []).append(row.name)
    return groups


def _by_tuning(rows: list[Row]) -> dict[str, list[str]]:
    """Without the methods that had nothing to tune, which no number of trials would have helped."""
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
    """Joint and cumulative training bound the other methods only if they may train for as long."""
    methods = {row.name: row.runs[0]["budget"] for row in rows if not row.runs[0].get("upper_bound")}
    for bound in (row for row in rows if row.name not in methods):
        own = bound.runs[0]["budget"]
        richer = [
            n for n, b in methods.items() if any(b[k] > own[k] for k in ("total_steps", "total_examples"))
        ]
        if richer:
            yield f"{bound.name} is no upper bound here: it has a smaller budget than {', '.join(richer)}."
