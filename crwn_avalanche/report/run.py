"""The page of one run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from crwn_avalanche.report import figures
from crwn_avalanche.report.experiments import experiments
from crwn_avalanche.report.gallery import Card, Gallery, Page, Section, Tile
from crwn_avalanche.report.stored_run import StoredRun
from crwn_avalanche.text import counted, matrix_rows


def run_page(run: StoredRun, gallery: Gallery, *, alone: bool = True) -> Page:
    """Unless ``alone``, the page is part of a comparison, which has the curves and costs of all runs."""
    results, data = run.results, run.results["data"]
    accuracy = Section("Accuracy")
    if run.accuracy.size:
        accuracy.cards += [_matrix(run, gallery), _curves(run, gallery)]
    if alone:
        accuracy.cards += _loss(run, gallery)
        if results.get("mean_accuracy") is not None and results.get("bytes_per_task") is not None:
            point = (results["name"], results["bytes_per_task"], results["mean_accuracy"], published(results))
            accuracy.cards.append(
                cost_card([point], gallery, " The command “crwn compare” sets other methods beside it.")
            )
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
        sections=[accuracy, *experiments(run, gallery)],
        facts=_facts(results),
    )


def published(results: Mapping[str, Any]) -> float | None:
    return None if results.get("published") is None else results["published"] / 100


def mean_so_far(accuracy: np.ndarray) -> np.ndarray:
    """After each task, the mean over it and all before it; NaN unless all of them were measured."""
    return np.array([row[: learned + 1].mean() for learned, row in enumerate(accuracy)])


def cost_card(
    points: Sequence[tuple[str, float, float, float | None]], gallery: Gallery, more: str = ""
) -> Card:
    guide = "Up and to the left is better: more accuracy for what each new task adds to the stored model."
    numbers = [("run", "bytes a task", "accuracy", "published accuracy"), *points]
    return gallery.card("accuracy_against_bytes", figures.cost_figure(points), numbers, guide + more)


def curves_card(
    name: str,
    curves: Mapping[str, np.ndarray],
    title: str,
    guide: str,
    gallery: Gallery,
    percent: bool = True,
) -> Card:
    shown: Any = {label: values * (100 if percent else 1) for label, values in curves.items()}
    figure = figures.curves_figure(shown, title, "accuracy (%)" if percent else "loss")
    steps = range(max(map(len, curves.values())))
    rows = ([step + 1, *(v[step] if step < len(v) else None for v in curves.values())] for step in steps)
    return gallery.card(name, figure, [["task number", *curves], *rows], guide)


def _matrix(run: StoredRun, gallery: Gallery) -> Card:
    names = run.results["task_names"]
    return gallery.card(
        "accuracy_matrix",
        figures.accuracy_matrix_figure(run.results["accuracy_matrix"], names),
        matrix_rows("after task", names, run.accuracy),
        "Follow a column down to see how one task fares as others are learned: a steady colour means that "
        "nothing is forgotten. Grey was not measured.",
    )


def _curves(run: StoredRun, gallery: Gallery) -> Card:
    curves = {
        "this task, when learned": run.accuracy.diagonal(),
        "this task, at the end": run.accuracy[-1, : len(run.accuracy)],
        "mean of the tasks so far": mean_so_far(run.accuracy),
    }
    guide = (
        "The gap between a task's accuracy when it was learned and at the end is what it lost. Where "
        "nothing is forgotten, those two lines coincide."
    )
    return curves_card("accuracy_curves", curves, "Accuracy as tasks arrive", guide, gallery)


def _loss(run: StoredRun, gallery: Gallery) -> list[Card]:
    losses = np.array(run.results.get("train_loss") or [], dtype=float)
    if not np.isfinite(losses).any():
        return []
    guide = "One value for each task. A task that stands out was harder to fit than the others."
    return [curves_card("train_loss", {"loss": losses}, "Training loss", guide, gallery, percent=False)]


def _tiles(results: Mapping[str, Any]) -> Iterator[Tile]:
    def tile(name: str, key: str, show: Any, detail: str) -> Tile:
        value = results.get(key)
        return Tile(name, "–", "not measured") if value is None else Tile(name, show(value), detail)

    reference = published(results)
    detail = "mean over all tasks" if reference is None else f"published: {reference:.2%}"
    name = "Final accuracy" if results["complete"] else "Accuracy so far"
    yield tile(name, "mean_accuracy", "{:.2%}".format, detail if results["complete"] else "not final")
    yield tile("Learning accuracy", "learning_accuracy", "{:.2%}".format, "right after each task")
    yield tile("Forgetting", "forgetting", lambda value: f"{100 * value:.2f}", "points lost on old tasks")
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

    facts = {
        "Data": f"{results['data']['name']}, fingerprint {results['data']['fingerprint']}",
        "Hardware": listed(results.get("hardware", {})),
        "Versions": listed(results.get("versions", {})),
    }
    return {name: text for name, text in facts.items() if text}
