"""A comparison's table: a row for each method, and a group of columns for each protocol."""

import statistics
from collections.abc import Sequence

from crwn_avalanche._utils.text import MISSING, amount, percent
from crwn_avalanche.experiments.compare import conditions
from crwn_avalanche.experiments.compare.comparison import Row, by_protocol, data_labels
from crwn_avalanche.experiments.compare.layout import Column, Table
from crwn_avalanche.experiments.config.measures import OF_PROTOCOLS, TITLES
from crwn_avalanche.experiments.tune.search import settings

_COSTS = ("parameters_per_task", "bytes_per_task", "shared_bytes")
_MEANINGS = {
    "harmonic_accuracy": "Base is the first task's classes, novel all others, and harmonic their harmonic mean.",
    "tail_accuracy": "Frequent and rare are the thirds of the classes with the most and the fewest training examples.",
    "anytime_accuracy": "Anytime is the mean accuracy on the classes seen so far, over the evaluations of the stream.",
}


def table_of(rows: list[Row], keys: Sequence[str] | None = None) -> Table:
    """Return the table, without the columns that would be empty throughout.

    Args:
        keys: The measures to show. By default those of each protocol, or without protocols all that say something.
    """
    groups = by_protocol(rows)
    if set(groups) <= {""}:
        names, measures = _names(rows), _columns(rows, keys)
    else:
        methods = {row.name: row for own in groups.values() for row in own}
        names, measures = _names([*methods.values()], with_data=False), []
        for protocol, own in groups.items():
            found = {row.name: row for row in own}
            usual = next((run["measures"] for row in own for run in row.runs if run.get("measures")), None)
            usual = usual or ["final_accuracy", "average_incremental_accuracy", *OF_PROTOCOLS]
            for column in _columns([found.get(name, Row(name)) for name in methods], keys or usual):
                column.group = protocol or "no protocol"
                measures.append(column)
    return Table([names[0], *(each for each in (*names[1:], *measures) if set(each.cells) - {MISSING})])


def _names(rows: list[Row], with_data: bool = True) -> list[Column]:
    mixed = with_data and conditions.has_mixed_data(rows)
    return [
        Column("run", [row.method for row in rows], is_text=True),
        Column("data", [label or MISSING for label in data_labels(rows)] if mixed else [], is_text=True),
        *(
            Column(swept_title(key), [row.swept.get(key, MISSING) for row in rows])
            for key in swept_keys(rows)
        ),
    ]


def _columns(rows: list[Row], keys: Sequence[str] | None) -> list[Column]:
    if keys is not None:
        chosen = (_by_session(rows) if key == "seen_accuracy" else [_measure(rows, key)] for key in keys)
        return [column for some in chosen for column in some]
    # Where no method stores anything for a task, memory says it all, and without the backbone's bytes.
    by_task = any(row.mean("bytes_per_task") or not row.mean("memory_bytes") for row in rows if row.runs)
    left_out = {"final_accuracy", "forgetting", "encode_seconds", *(() if by_task else _COSTS)}
    left_out |= set() if _tasks_differ_in_size(rows) else {"mean_accuracy"}
    return [
        _measure(rows, "final_accuracy"),
        Column(
            "seeds", [f"{len(r.runs)}" + (f" ({len(r.errors)} failed)" if r.errors else "") for r in rows]
        ),
        Column("from best", [percent(*pair) for pair in from_best(rows)]),
        Column("published %", [percent(published(row), published(row, "_deviation")) for row in rows]),
        *(_measure(rows, key) for key in TITLES if key not in left_out),
        Column("tuned to", [tuned_to(row) or MISSING for row in rows]),
    ]


def _measure(rows: list[Row], key: str, title: str = "") -> Column:
    means = [row.mean(key) for row in rows]
    if key.endswith("_seconds"):
        return Column(TITLES[key], [MISSING if mean is None else f"{mean:,.1f}" for mean in means])
    if key.endswith(("_bytes", "_per_task")):
        return Column(TITLES[key], [*map(amount, means)])
    cells = [
        "failed"
        if row.errors and not row.runs and key == "final_accuracy"
        else percent(mean, row.deviation(key))
        for row, mean in zip(rows, means, strict=True)
    ]
    # Ranked as printed. An upper bound does not compete, and neither do runs on different data.
    sign, comparable = -1 if "forgetting" in key else 1, not conditions.has_mixed_data(rows)
    merits = [
        sign * float(percent(mean))
        if comparable and mean is not None and not row.runs[0].get("upper_bound")
        else None
        for row, mean in zip(rows, means, strict=True)
    ]
    return Column(title or TITLES[key], cells, merits)


def _by_session(rows: list[Row]) -> list[Column]:
    """Return a column for the accuracy after each task."""
    spread = [
        Row(
            row.name,
            [
                run | {f"after {n}": value for n, value in enumerate(run["seen_accuracy"], 1)}
                for run in row.runs
            ],
        )
        for row in rows
    ]
    count = max((len(run["seen_accuracy"]) for row in rows for run in row.runs), default=0)
    return [_measure(spread, f"after {number}", f"after {number}") for number in range(1, count + 1)]


def from_best(rows: list[Row]) -> list[tuple[float | None, float | None]]:
    """Return each row's final accuracy less that of the best row on the same data, seed by seed.

    Returns the mean and the sample deviation of these differences, where the two share two seeds or more.
    """
    labels = data_labels(rows)
    pairs: list[tuple[float | None, float | None]] = []
    for row, label in zip(rows, labels, strict=True):
        peers = [other for other, theirs in zip(rows, labels, strict=True) if theirs == label]
        best = max(peers, key=lambda peer: peer.mean("final_accuracy") or 0).by_seed("final_accuracy")
        gaps = [value - best[seed] for seed, value in row.by_seed("final_accuracy").items() if seed in best]
        paired = len(gaps) > 1 and len(peers) > 1
        pairs.append((statistics.fmean(gaps), statistics.stdev(gaps)) if paired else (None, None))
    return pairs


def table_notes(rows: list[Row]) -> list[str]:
    return [note for note in (conditions.caption(rows), *cautions(rows)) if note]


def cautions(rows: list[Row]) -> list[str]:
    """Return what makes the table unfair or incomplete within a protocol, with its name unless it holds in all."""
    groups, found = by_protocol(rows), dict[str, list[str]]()
    for protocol, own in groups.items():
        for sentence in conditions.cautions(own):
            found.setdefault(sentence, []).append(protocol or "no protocol")
        if protocol and len({tuple(sorted(row.by_seed("seed"))) for row in own if row.runs}) > 1:
            seeds = "; ".join(
                f"{', '.join(map(str, row.by_seed('seed')))} ({row.name})" for row in own if row.runs
            )
            found.setdefault(f"These runs differ in their seeds: {seeds}.", []).append(protocol)
    return [
        text if len(names) == len(groups) else f"{', '.join(names)}: {text}" for text, names in found.items()
    ]


def legend(rows: list[Row]) -> list[str]:
    """Return the definitions without which a reader would misread the table."""
    sentences = []
    if any(len(row.runs) > 1 for row in rows):
        sentences.append("± is the sample deviation over seeds.")
    if any(by_protocol(rows)):
        shown = (text for key, text in _MEANINGS.items() if any(row.mean(key) is not None for row in rows))
        return list(filter(None, [" ".join([*sentences, *shown])]))
    if _tasks_differ_in_size(rows):
        sentences.append(
            "Final and average incremental accuracy are over all test examples; the mean of tasks is not "
            "weighted by their sizes."
        )
    if any(row.mean("backward_transfer") is not None for row in rows):
        sentences.append("Max forgetting is a task's best earlier accuracy less its last.")
    if any(row.mean("backward_transfer") is not None and row.mean("max_forgetting") is None for row in rows):
        sentences.append(
            "It is missing where earlier tasks were not tested after each task (evaluate: current)."
        )
    if any(gap is not None for gap, _ in from_best(rows)):
        sentences.append("The difference from the best is in points, and paired by seed.")
    if any(
        run.get("forward_transfer") is not None
        and run.get("scenario") == "class"
        and run["scenario_enforced"]
        for row in rows
        for run in row.runs
    ):
        sentences.append(
            "In the class scenario a class cannot be the answer before it is learned, so forward transfer shows "
            "only the untrained model's luck."
        )
    return [" ".join(sentences)] if sentences else []


def _tasks_differ_in_size(rows: list[Row]) -> bool:
    """Return whether the mean over tasks says something that the final accuracy does not."""
    return any(percent(row.mean("final_accuracy")) != percent(row.mean("mean_accuracy")) for row in rows)


def swept_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.swept))


def swept_title(key: str) -> str:
    """Return the title of a swept key's column, which must differ from those of the other columns."""
    return f"{key} (swept)" if key in ("data", "published", *conditions.ASPECTS) else key


def tuned_to(row: Row) -> str:
    return "" if row.tuning is None else settings(row.tuning["values"]) or "nothing to tune"


def published(row: Row, suffix: str = "") -> float | None:
    return (figure := row.mean(f"published{suffix}")) and round(figure / 100, 6)
