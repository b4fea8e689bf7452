"""A class-incremental report names the classes that are mistaken for each other."""

import csv
import io

import pytest

from crwn_avalanche.experiments.compare.comparison import Row
from crwn_avalanche.experiments.pages import confusion
from crwn_avalanche.experiments.pages.gallery import Gallery

pytestmark = pytest.mark.usefixtures("undrawn")


def results(*counts):
    return {"confusion": {"classes": ["cat", "dog", "=eel"], "counts": [list(cell) for cell in counts]}}


# More dogs than eels are mistaken, but a smaller share of them.
RUN = results((0, 0, 10), (1, 0, 20), (1, 1, 80), (2, 1, 3), (2, 2, 1))


def rows_of(gallery, name):
    return list(csv.reader(io.StringIO(gallery.files[f"figures/{name}.csv"].decode("utf-8-sig"))))[1:]


def test_pairs_and_classes_are_ranked_by_their_share_of_the_true_class():
    gallery = Gallery({})
    pairs, classes = confusion.run_section(RUN, gallery).cards
    assert rows_of(gallery, "confused_classes") == [
        ["'=eel", "dog", "3", "0.75"],
        ["dog", "cat", "20", "0.2"],
    ]
    assert rows_of(gallery, "class_accuracy") == [
        ["'=eel", "4", "0.25"],
        ["dog", "100", "0.8"],
        ["cat", "10", "1"],
    ]
    assert pairs.finding == "75% of the images of =eel were taken for dog." and "80%" in classes.finding


def test_a_comparison_sums_seeds_and_is_not_led_by_one_bad_method():
    second_seed = results((0, 0, 10), (1, 0, 40), (1, 1, 60), (2, 2, 4))
    forgetful = results((0, 2, 10), (1, 2, 100), (2, 2, 4))
    rows = [Row("a", [RUN, second_seed]), Row("b", [RUN]), Row("naive", [forgetful]), Row("old", [{}])]
    gallery = Gallery({})
    section = confusion.comparison_section(rows, gallery)
    assert rows_of(gallery, "confused_classes")[:2] == [
        ["'=eel", "dog", "0.375", "0.75", "0"],
        ["dog", "cat", "0.3", "0.2", "0"],
    ]
    assert [note.split(":")[0] for note in section.notes] == ["No confused classes for old"]


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"confusion": None}, "unfinished"),
        (results((0, 0, 5)), "every image was classified correctly"),
        (results((0, 7, 5)), "damaged"),
        ({"confusion": [1]}, "damaged"),
    ],
)
def test_without_mistakes_to_show_the_page_says_why(run, reason):
    section = confusion.run_section(run, Gallery({}))
    assert not section.cards and reason in section.notes[0]
