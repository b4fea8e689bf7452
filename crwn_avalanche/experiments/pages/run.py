"""Building the report of one run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from crwn_avalanche._utils.text import counted, matrix_rows, percent
from crwn_avalanche.experiments.compare.comparison import Row
from crwn_avalanche.experiments.compare.conditions import ASPECTS, described
from crwn_avalanche.experiments.config.measures import OF_PROTOCOLS
from crwn_avalanche.experiments.pages import confusion
from crwn_avalanche.experiments.pages.gallery import Card, Gallery, Page, Section, Tile
from crwn_avalanche.experiments.pages.geometry import geometry_sections
from crwn_avalanche.experiments.pages.stored_run import StoredRun
from crwn_avalanche.report import figures

_COSTS = {
    "bytes_per_task": (
        "accuracy_against_bytes",
        "Accuracy against storage",
        "bytes a task",
        "what each new task adds to the stored model",
    ),
    "memory_bytes": (
        "accuracy_against_memory",
        "Accuracy against memory",
        "bytes in memory",
        "all that a learner keeps, with its replay buffer and without a frozen backbone",
    ),
}


def run_page(run: StoredRun, gallery: Gallery, *, alone: bool = True) -> Page:
    """Build a run's page. Unless ``alone``, it is part of a comparison, which has the curves and costs of all."""
    results, data = run.results, run.results["data"]
    accuracy, by_class = Section("Accuracy"), results.get("scenario") == "class"
    if alone:
        rows = [Row(results["name"], [results])]
        hint = " The command “crwn compare” sets other methods beside it."
        cost = cost_cards("memory_bytes" if by_class else "bytes_per_task", rows, gallery, hint)
        first, last = ([*classes_cards(rows, gallery), *cost], []) if by_class else ([], cost)
        accuracy.cards += [*first, *_by_task(run, gallery), *_loss(run, gallery), *last]
    else:
        accuracy.cards += _by_task(run, gallery)
    sections = [accuracy, *([confusion.run_section(results, gallery)] if by_class else [])]
    if alone or has_geometry(results):
        sections += geometry_sections(run, gallery)
    tasks = len(results["task_names"])
    cautions = []
    if not results["complete"]:
        cautions.append(f"This run is not finished: it has learned {len(run.accuracy)} of {tasks} tasks.")
    if data.get("sample"):
        cautions.append("This run used a small sample of MNIST, so its accuracy is lower than on all of it.")
    if data.get("split", "test") != "test":
        cautions.append("Accuracy was measured on validation data, not on the test set.")
    method = f"{results['strategy']} with {results['model']}"
    return Page(
        title=results["name"],
        subtitle=f"{method} · {data['name']} · {counted(tasks, 'task')} · seed {results['seed']}",
        tiles=list(_tiles(results)),
        warnings=cautions,
        sections=sections,
        facts=_facts(results),
    )


def has_geometry(results: Mapping[str, Any]) -> bool:
    """Return whether the model may have a geometry to draw: in the class scenario, only with a state per task."""
    return results.get("scenario") != "class" or bool(results.get("bytes_per_task"))


def published(results: Mapping[str, Any]) -> float | None:
    return None if results.get("published") is None else results["published"] / 100


def seen_accuracy(results: Mapping[str, Any]) -> np.ndarray:
    """Return the accuracy over all test examples so far, after each task; NaN where it was not measured."""
    return np.array(results["seen_accuracy"], dtype=float)


def cost_cards(key: str, rows: Sequence[Row], gallery: Gallery, more: str = "") -> list[Card]:
    """Plot final accuracy against ``bytes_per_task`` or ``memory_bytes``, if any row has both."""
    name, title, unit, meaning = _COSTS[key]
    points = [
        (row.name, size, accuracy, published(row.runs[0]))
        for row in rows
        if (size := row.mean(key)) is not None and (accuracy := row.mean("final_accuracy")) is not None
    ]
    guide = f"Up and to the left is better: more accuracy for {meaning}.{more}"
    if key == "memory_bytes" and any(row.runs[0].get("upper_bound") for row in rows):
        guide += " Joint and cumulative training also need all the training data, which is not counted."
    numbers = [("run", unit, "accuracy", "published accuracy"), *points]
    return [gallery.card(name, figures.cost_figure(points, unit, title), numbers, guide)] if points else []


def classes_cards(rows: Sequence[Row], gallery: Gallery) -> list[Card]:
    """Plot accuracy against the examples that online rows have seen, and against the classes for the others."""
    online = {row.name: _anytime(row) for row in rows if all(run.get("anytime_curve") for run in row.runs)}
    by_class = {
        row.name: (
            np.mean([run["classes_seen"] for run in row.runs], 0),
            np.array([*map(seen_accuracy, row.runs)]),
        )
        for row in rows
        if row.name not in online
        and all(run.get("scenario") == "class" and run["accuracy_matrix"] for run in row.runs)
    }
    kinds = (online, "examples", "anytime"), (by_class, "classes", "average incremental")
    return [_seen_card(curves, unit, mean, gallery) for curves, unit, mean in kinds if curves]


def _anytime(row: Row) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples seen and each seed's accuracies. A seed's batches may end a little later than another's."""
    curves = [np.array(run["anytime_curve"]).T for run in row.runs]
    return curves[0][0], np.array([np.interp(curves[0][0], *curve) for curve in curves])


def _seen_card(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]], unit: str, mean: str, gallery: Gallery
) -> Card:
    # The lines of good methods end close together, so the legend gives each one's last value.
    last = {name: 100 * seeds[:, -1].mean() for name, (_, seeds) in curves.items()}
    labels = {name: f"{name}: {value:.1f}" if np.isfinite(value) else name for name, value in last.items()}
    shown = {labels[name]: 100 * seeds for name, (_, seeds) in curves.items()}
    across = {labels[name]: x for name, (x, _) in curves.items()}
    figure = figures.curves_figure(
        shown, f"Accuracy against {unit} seen", "accuracy (%)", across, across=f"{unit} seen"
    )
    numbers = (
        [name, *point]
        for name, (x, seeds) in curves.items()
        for point in zip(x, *figures.spread(seeds), strict=False)
    )
    guide = (
        "On all test images of the classes so far. Lines tend to sink, since there are more classes to choose "
        f"among; the mean of a line is the {mean} accuracy."
    )
    header = ["run", f"{unit} seen", "accuracy", "deviation"]
    return gallery.card(f"accuracy_against_{unit}", figure, [header, *numbers], guide)


def curves_card(
    name: str,
    curves: Mapping[str, np.ndarray],
    title: str,
    guide: str,
    gallery: Gallery,
    is_accuracy: bool = True,
    task_names: Sequence[str] = (),
) -> Card:
    """Plot a value for each task. A curve may have a row for each seed."""
    shown = {label: values * (100 if is_accuracy else 1) for label, values in curves.items()}
    figure = figures.curves_figure(
        shown, title, "accuracy (%)" if is_accuracy else "loss", task_names=task_names
    )
    spreads = {label: figures.spread(values) for label, values in curves.items()}
    columns = [(label, mean) for label, (mean, _) in spreads.items()]
    columns += [(f"{label} deviation", own) for label, (_, own) in spreads.items() if np.isfinite(own).any()]
    titles, values = zip(*columns, strict=True)
    rows = ([step, *cells] for step, cells in enumerate(itertools.zip_longest(*values), 1))
    return gallery.card(name, figure, [["task number", *titles], *rows], guide)


def _by_task(run: StoredRun, gallery: Gallery) -> list[Card]:
    return [_matrix(run, gallery), _curves(run, gallery)] if run.accuracy.size else []


def _matrix(run: StoredRun, gallery: Gallery) -> Card:
    names = shown = run.results["task_names"]
    more = ""
    # A task of many classes is named after its first few, which tells the reader of an axis nothing.
    ends = run.results.get("classes_seen") or [0]
    if run.results.get("class_order") and run.results.get("scenario") != "domain" and ends[0] > 3:
        shown = [f"{start + 1}–{end}" for start, end in itertools.pairwise([0, *ends])]
        more = " The axes count the classes in the order of their arrival."
    return gallery.card(
        "accuracy_matrix",
        figures.accuracy_matrix_figure(run.results["accuracy_matrix"], shown),
        matrix_rows("after task", names, run.accuracy),
        "Follow a column down to see how one task fares as others are learned: a steady colour means that "
        f"nothing is forgotten. Grey was not measured.{more}",
    )


def _curves(run: StoredRun, gallery: Gallery) -> Card:
    names = run.results["task_names"]
    curves = {
        "this task, when learned": run.accuracy.diagonal(),
        "this task, at the end": run.accuracy[-1, : len(run.accuracy)],
        "all tasks so far": seen_accuracy(run.results),
    }
    guide = (
        "The gap between a task's accuracy when it was learned and at the end is what it lost. Where "
        "nothing is forgotten, those two lines coincide."
    )
    return curves_card(
        "accuracy_curves", curves, "Accuracy as tasks arrive", guide, gallery, task_names=names
    )


def _loss(run: StoredRun, gallery: Gallery) -> list[Card]:
    losses = np.array(run.results.get("train_loss") or [], dtype=float)
    # A closed-form learner's loss is that of the model before the task, which says nothing of its fit.
    if (
        not np.isfinite(losses).any()
        or run.results.get("budget", {}) is None
        or run.results.get("adaptation")
    ):
        return []
    guide = "One value for each task. A task that stands out was harder to fit than the others."
    names = run.results["task_names"]
    return [
        curves_card(
            "train_loss",
            {"loss": losses},
            "Training loss",
            guide,
            gallery,
            is_accuracy=False,
            task_names=names,
        )
    ]


def _tiles(results: Mapping[str, Any]) -> Iterator[Tile]:
    def tile(name: str, key: str, show: Any, detail: str) -> Tile:
        value = results.get(key)
        return Tile(name, "–", "not measured") if value is None else Tile(name, show(value), detail)

    reference = published(results)
    by_class = results.get("scenario") == "class"
    detail = "over all test examples" if reference is None else f"published: {reference:.2%}"
    name = "Final accuracy" if results["complete"] else "Accuracy so far"
    yield tile(name, "final_accuracy", "{:.2%}".format, detail if results["complete"] else "not final")
    if percent(results["mean_accuracy"]) != percent(results["final_accuracy"]):
        yield tile("Mean of tasks", "mean_accuracy", "{:.2%}".format, "whatever their sizes")
    if by_class:
        yield tile("Incremental", "average_incremental_accuracy", "{:.2%}".format, "average over the steps")
    for key, title in OF_PROTOCOLS.items():
        if key in results:
            yield tile(title.removesuffix(" %").capitalize(), key, "{:.2%}".format, "accuracy")
    yield tile("Learning accuracy", "learning_accuracy", "{:.2%}".format, "right after each task")
    if results["max_forgetting"] is None and results.get("backward_transfer") is not None:
        yield tile("Backward transfer", "backward_transfer", percent, "points since a task was learned")
    else:
        yield tile("Max forgetting", "max_forgetting", percent, "points below an old task's best")
    if by_class:  # a replay buffer is no part of the model, so the model's own bytes would flatter it
        yield tile("Memory", "memory_bytes", figures.format_bytes, "all that is kept between tasks")
    else:
        parameters = counted(results.get("parameters_per_task") or 0, "parameter")
        yield tile("Stored a task", "bytes_per_task", figures.format_bytes, parameters)
        yield tile("Shared", "shared_bytes", figures.format_bytes, "stored once for all tasks")
    yield tile(
        "Training", "train_seconds", _duration, f"evaluation: {_duration(results.get('eval_seconds') or 0)}"
    )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _facts(results: Mapping[str, Any]) -> dict[str, str]:
    def listed(values: Mapping[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in values.items())

    backbone = results.get("backbone") or {}
    network = {key: backbone[key] for key in ("digest", "revision", "library_version") if backbone.get(key)}
    facts = {
        "Data": f"{results['data']['name']}, fingerprint {results['data']['fingerprint']}",
        **{aspect.replace("_", " ").capitalize(): described([results], aspect) for aspect in ASPECTS},
        "Network": listed(network),
        "Adapter": _adapter(results.get("adaptation")),
        "Own code": listed(results["code"]),
        "Hardware": listed(results.get("hardware", {})),
        "Versions": listed(results.get("versions", {})),
    }
    return {name: text for name, text in facts.items() if text}


def _adapter(about: Mapping[str, Any] | None) -> str:
    if about is None:
        return ""
    gain = "" if about["gain"] is None else f"; held-out classes gained {100 * about['gain']:.1f} points"
    return (
        f"{about['kind']}, {figures.format_bytes(about['bytes'])}" if about["bytes"] else "none was kept"
    ) + gain
