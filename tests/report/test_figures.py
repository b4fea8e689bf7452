"""Figures stay legible from 1 task to 360, and show users' names as they are."""

import itertools
import sys

import numpy as np
import pytest

from crwn_avalanche.analysis import ContextMatrix, Reconstruction, phylogeny, task_map
from crwn_avalanche.experiments.pages import confusion
from crwn_avalanche.report import figures, geometry, style

ODD = ["<b>a, (b)</b>", "$x_1", r"$\nonsense$", "_hidden", "数字\nline", "W" * 300]


def ring(names):
    angles = np.linspace(0, 2 * np.pi, len(names), endpoint=False)
    return ContextMatrix(np.exp(4 * np.cos(angles[:, None] - angles) - 4), list(range(len(names))), names)


def all_figures(names):
    matrix, count = ring(names), len(names)
    accuracy = [[0.9 if column <= row else None for column in range(count)] for row in range(count)]
    yield figures.accuracy_matrix_figure(accuracy, names)
    yield geometry.context_matrix_figure(matrix)
    pairs = list(zip(names, names[::-1], strict=True))[:15]
    yield confusion.pairs_by_method_figure(np.full((len(pairs), len(names[:9])), 99.0), pairs, names[:9])
    yield confusion.bars_figure([100] * len(pairs), [*map(style.shorten, names[:15])], "Bars", "%", 100)
    if count <= 2:
        yield figures.curves_figure({"loss": [1.0] * count}, "Curve", "loss", task_names=names)
    if count > 1:
        yield geometry.task_map_figure(task_map(matrix))
        yield geometry.tree_figure(phylogeny(matrix))
    if count <= len(ODD):
        images = np.random.default_rng(0).normal(size=(count, count, 3, 8, 8))
        result = Reconstruction(images, images, images, images[:, :1], matrix.labels, names)
        yield geometry.reconstruction_figure(result, range(min(count, 3)), dict(enumerate(names[:2])))
        yield geometry.all_classes_figure(result, range(count), dict(enumerate(names)))
        yield figures.cost_figure([(name, 1000 * row, 0.9, 0.91) for row, name in enumerate(names)])
        yield figures.curves_figure({name: [90, None, 80] for name in names}, "Curves", "accuracy (%)")


def drawn_texts(figure, monkeypatch):
    """Each text that reaches the canvas, with its box and whether it was read as a formula."""
    from matplotlib.backends.backend_agg import RendererAgg

    seen, draw = [], RendererAgg.draw_text

    def record(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        seen.append((text, mtext, ismath))
        return draw(self, gc, x, y, text, prop, angle, ismath, mtext)

    with monkeypatch.context() as patch:
        patch.setattr(RendererAgg, "draw_text", record)
        style.to_pixels(figure)
    return seen


@pytest.mark.filterwarnings("error", "ignore:Glyph")
@pytest.mark.parametrize("names", [["one"], ODD[:2], ODD, [f"{n}°" for n in range(360)]], ids=len)
def test_labels_are_literal_inside_the_figure_and_apart(names, monkeypatch):
    for figure in all_figures(names):
        seen, title = drawn_texts(figure, monkeypatch), figure.get_suptitle()
        assert not any(ismath for _, _, ismath in seen), title
        if names == ODD and "Reconstructions" not in title:
            assert set(ODD[:4]) <= {text for text, _, _ in seen}, title
        ticks = [*figure.axes[0].get_xticklabels(), *figure.axes[0].get_yticklabels()]
        texts = {mtext for _, mtext, _ in seen if mtext} | {tick for tick in ticks if "\n" in tick.get_text()}
        boxes = {text: text.get_window_extent().padded(-0.5) for text in texts}
        for text, box in boxes.items():
            assert figure.bbox.count_contains(box.corners()) == 4, (title, text)
        for first, second in itertools.combinations(boxes, 2):
            assert not boxes[first].overlaps(boxes[second]), (title, first, second)


def test_the_tree_joins_leaves_at_their_distance():
    cosines = np.array([[1, 0.2, 0.9], [0.2, 1, 0.4], [0.9, 0.4, 1]])
    axes = geometry.tree_figure(phylogeny(ContextMatrix(cosines, [0, 1, 2], ["a", "b", "c"]))).axes[0]
    leaves = [label.get_text() for label in axes.get_yticklabels()]
    first, root = axes.collections[0].get_segments()
    assert {leaves[int(y)] for y in first[:, 1]} == {"a", "c"}
    assert (first[1, 0], root[1, 0]) == pytest.approx((0.1, 0.7))


def test_what_was_not_measured_is_not_drawn_as_zero():
    image = figures.accuracy_matrix_figure([[0.5, None], [0.0, 0.75]], ["a", "b"]).axes[0].images[0]
    assert image.get_array().tolist() == [[50, None], [0, 75]]


def test_a_figure_gives_the_same_bytes_twice_without_pyplot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    first, second = (geometry.tree_figure(phylogeny(ring(["a", "b"]))) for _ in range(2))
    assert style.render(first, "pdf") == style.render(second, "pdf")


def test_the_joins_of_unrelated_tasks_fill_the_axis():
    cosines = np.array([[1, 0.2, 0.1], [0.2, 1, 0.1], [0.1, 0.1, 1]])
    axes = geometry.tree_figure(phylogeny(ContextMatrix(cosines, [0, 1, 2], ["a", "b", "c"]))).axes[0]
    assert axes.get_xlim() == pytest.approx((0.7, 0.908))


@pytest.mark.parametrize("sizes", [[7e6], [2.6e6, 7.2e6], [1.1e6, 1.2e6], [9.9e5], [1e3, 9e8], [0, 5e3]])
def test_an_axis_of_bytes_has_ticks_to_read_it_by(sizes):
    axes = figures.cost_figure([(str(size), size, 0.9, None) for size in sizes]).axes[0]
    assert len(axes.get_xticks()) >= 2
