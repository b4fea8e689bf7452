"""Building a report's sections on the geometry of tasks, which are the paper's four experiments."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from crwn_avalanche import analysis
from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche._utils.text import matrix_rows
from crwn_avalanche.analysis import inspection
from crwn_avalanche.analysis.examples import by_task, training_data
from crwn_avalanche.experiments.pages.gallery import Gallery, Section
from crwn_avalanche.experiments.pages.stored_run import StoredRun
from crwn_avalanche.models.abilities import Represents
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.report import choices, geometry


def geometry_sections(run: StoredRun, gallery: Gallery) -> list[Section]:
    contexts = Section(
        "Contexts",
        "Each task has learned one vector: its context, or another method's masks or factors. "
        "The angle between two vectors says how related the tasks are.",
    )
    tree = Section("Phylogeny", "Join the two most alike tasks, then the next two, until one family is left.")
    similarity = Section(
        "Similarity", "What do the model's representations have in common: the task, or the class?"
    )
    images = Section("Reconstruction", "Run the model backwards to see what a task takes each class to be.")
    matrix = None
    with contexts.unless_inapplicable("No matrix or map"):
        matrix = analysis.context_matrix(run.model())
        _contexts(contexts, run.model(), matrix, gallery)
    with tree.unless_inapplicable("No tree"):
        _phylogeny(tree, analysis.phylogeny(matrix or analysis.context_matrix(run.model())), gallery)
    with similarity.unless_inapplicable("No histograms"):
        _similarity(similarity, run, gallery)
    with images.unless_inapplicable("No reconstructions"):
        _reconstruction(images, run, gallery)
    return [contexts, tree, similarity, images]


def _contexts(
    section: Section, model: ContinualModel, after: analysis.ContextMatrix, gallery: Gallery
) -> None:
    def add(name: str, matrix: analysis.ContextMatrix, title: str, guide: str) -> None:
        figure = geometry.context_matrix_figure(matrix, title)
        numbers = matrix_rows("task", matrix.names, matrix.cosines)
        section.cards.append(gallery.card(name, figure, numbers, guide, _closest_pair(matrix)))

    with section.unless_inapplicable("No matrix before training"):
        guide = "The vectors as first drawn. White is unrelated, so any pattern after training was learned."
        add("contexts_before", analysis.context_matrix(model, initial=True), "Cosines before training", guide)
    guide = (
        "Each cell compares two tasks: the redder, the more alike. Bands and blocks are families of tasks."
    )
    add("contexts_after", after, "Cosines after training", guide)
    with section.unless_inapplicable("No map"):
        chart = analysis.task_map(after)
        rows = zip(chart.names, *chart.points.T, [after.names[row] for row in after.nearest], strict=True)
        section.cards.append(
            gallery.card(
                "task_map",
                geometry.task_map_figure(chart),
                [["task", "axis 1", "axis 2", "nearest task"], *rows],
                "Alike tasks lie close together. Colour runs from dark to light in the order of learning. "
                "A name that has no room is left out; the CSV file has them all.",
                f"These two axes hold {chart.explained.sum():.0%} of the spread between the tasks.",
            )
        )


def _closest_pair(matrix: analysis.ContextMatrix) -> str:
    if len(matrix.labels) < 2:
        return "One task has nothing to be compared with."
    best = matrix.cosines[np.arange(len(matrix.labels)), matrix.nearest]
    first, second = matrix.names[best.argmax()], matrix.names[matrix.nearest[best.argmax()]]
    mean, highest = _fixed(matrix.pairs.mean()), _fixed(best.max())
    return f"The mean cosine is {mean}. Closest: {first} and {second}, at {highest}."


def _fixed(value: float) -> str:
    return f"{round(float(value), 2) + 0.0:.2f}"  # adding zero turns -0.0 into 0.0


def _phylogeny(section: Section, tree: analysis.Phylogeny, gallery: Gallery) -> None:
    ordered, names = tree.sorted_matrix, tree.matrix.names
    nodes = [*names, *(f"join {number}" for number in range(1, len(names)))]
    joins = [
        [nodes[number], nodes[int(left)], nodes[int(right)], height, int(size)]
        for number, (left, right, height, size) in enumerate(tree.linkage, len(names))
    ]
    section.cards += [
        gallery.card(
            "tree",
            geometry.tree_figure(tree),
            [["join", "first", "second", "distance", "tasks"], *joins],
            "Read from the left: the sooner two branches meet, the more alike their tasks are on average.",
            f"{joins[0][1]} and {joins[0][2]} join first.",
            newick=tree.newick,
        ),
        gallery.card(
            "contexts_sorted",
            geometry.context_matrix_figure(ordered, "Cosines in the tree's order", stretch=True),
            matrix_rows("task", ordered.names, ordered.cosines),
            "The same cosines with relatives side by side, so that a family is a block on the diagonal. "
            "The colours are stretched to the strongest pair.",
        ),
    ]


def _similarity(section: Section, run: StoredRun, gallery: Gallery) -> None:
    model = run.model()
    inspection.require(model, Represents, "hashed representation to compare")
    data = run.data()
    known = inspection.chosen_tasks(model, None, by_task(data, model))
    labels = choices.at_random(known, 36)
    options: dict[str, Any] = {
        "tasks": labels,
        "examples": choices.examples_per_task(model, len(labels), 1440),
    }
    source = f"Up to {options['examples']} examples of each task"
    source += f", on {len(labels)} of the {len(known)} tasks drawn at random." if labels != known else "."

    def add(by: str, result: analysis.Similarity, guide: str, more: str = "") -> None:
        rows = zip(result.edges, result.edges[1:], result.intra.tolist(), result.inter.tolist(), strict=False)
        numbers = [
            ["cosine from", "cosine to", "intra pairs", "inter pairs"],
            *(r for r in rows if r[2] or r[3]),
        ]
        finding = (
            f"An intra pair beats an inter pair {result.separation:.1%} of the time (mean cosines "
            f"{_fixed(result.intra_mean)} and {_fixed(result.inter_mean)}).{more}"
        )
        figure = geometry.similarity_figure(result, by)
        section.cards.append(gallery.card(f"{by}_similarity", figure, numbers, f"{guide} {source}", finding))

    with section.unless_inapplicable("No separation by task"):
        if len(known) == 1 < len(data.task_names):
            raise NotApplicable("the tasks all have one label, so the model does not tell them apart")
        result = analysis.task_similarity(model, data, **options)
        more = ""
        with section.unless_inapplicable("No control"):
            control = analysis.task_similarity(model, data, shuffle_tasks=True, **options)
            more = f" With task labels shuffled: {control.separation:.1%}."
        guide = (
            "Blue to the right of orange means that representations cluster by task, whatever their class. "
            "Related tasks lower it and random contexts raise it, so it does not measure what was learned."
        )
        add("task", result, guide, more)
    with section.unless_inapplicable("No separation by class"):
        guide = (
            "Within one task: blue to the right of orange means that each class forms a cluster of its own."
        )
        add("class", analysis.class_similarity(model, data, **options), guide)


def _reconstruction(section: Section, run: StoredRun, gallery: Gallery) -> None:
    model = run.model()
    choices.check_invertible(model)
    data = None
    with section.unless_inapplicable("The noise is not removed"):
        data = training_data(run.data())
    labels = inspection.chosen_tasks(model, None, by_task(data, model) if data else model.task_labels or [0])
    result = choices.some_reconstructions(model, data, labels, 12)
    finding = ""
    if data:
        count = int(np.isfinite(result.cosines().diagonal(axis1=1, axis2=2)).sum())
        finding = (
            f"Of {count} reconstructions made the paper's way, {result.nearest_share():.1%} lie nearest to "
            "the mean of their own class."
        )
    if not geometry.is_image(model.input_shape):
        section.notes.append(f"No pictures: the inputs are not images. {finding}")
        return
    rows, classes = choices.close_up(model, result)
    guide = "The paper's way uses the weights alone, and is noisy."
    if data:
        guide += (
            " The second row multiplies it by the covariance of the task's inputs and adds their mean, so "
            "it also draws on the data. The third is the truth to compare with."
        )
    figure = geometry.reconstruction_figure(result, rows, classes)
    section.cards.append(
        gallery.card("reconstructions", figure, _pixels(result, rows, classes), guide, finding)
    )
    rows = choices.spread(range(len(result.labels)), 6)
    classes = choices.named_classes(model, result, rows)
    guide = "Along a row the class changes, and down a column the task."
    figure = geometry.all_classes_figure(result, rows, classes)
    numbers = _pixels(result, rows, classes, only="denoised" if data else "paper")
    section.cards.append(
        gallery.card("reconstructions_all", figure, numbers, f"{guide} Each picture has a scale of its own.")
    )


def _pixels(
    result: analysis.Reconstruction, rows: Sequence[int], classes: dict[int, str], only: str | None = None
) -> Iterator[Sequence[Any]]:
    yield ["task", "class", "version", *(f"value {number}" for number in range(result.paper[0, 0].size))]
    for version in [only] if only else ["paper", "denoised", "class_means"]:
        if (images := getattr(result, version)) is not None:
            for row in rows:
                for target, name in classes.items():
                    yield [result.names[row], name, version, *images[row, target].ravel().tolist()]
