"""The measures of an accuracy matrix, against their plain formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crwn_avalanche.training.accuracy import AccuracyMatrix


def test_a_task_that_rises_and_falls_has_forgotten():
    measures = AccuracyMatrix.from_lists([[0.05], [0.3, 0.5], [0.07, 0.5, 0.9]], [60, 5, 5]).measures()
    assert measures["forgetting"] == pytest.approx(-0.01)
    assert measures["max_forgetting"] == pytest.approx(0.115)
    assert measures["seen_accuracy"] == pytest.approx([0.05, 20.5 / 65, 11.2 / 70])


@given(st.integers(2, 7), st.integers(0, 1000))
def test_the_curves_end_at_the_measures_and_both_follow_the_formulas(tasks, seed):
    draws = np.random.default_rng(seed)
    values, sizes = draws.random((tasks, tasks)), draws.integers(1, 50, tasks)
    growing = AccuracyMatrix(sizes=dict(enumerate(sizes)))
    for step in range(1, tasks + 1):
        growing.order.append(step - 1)
        growing.rows[step] = dict(enumerate(values[step - 1]))  # with the tasks that are still to come
        curves, last = growing.curves(), values[step - 1]
        falls = [values[task : step - 1, task].max() - last[task] for task in range(step - 1)]
        assert curves["max_forgetting"] == (pytest.approx(np.mean(falls)) if falls else None)
        assert curves["accuracy/seen"] == pytest.approx(np.average(last[:step], weights=sizes[:step]))
    measures = AccuracyMatrix.from_lists(values.tolist(), sizes).measures()
    assert measures["final_accuracy"] == measures["seen_accuracy"][-1] == curves["accuracy/seen"]
    assert measures["max_forgetting"] == curves["max_forgetting"]
    assert measures["average_incremental_accuracy"] == pytest.approx(np.mean(measures["seen_accuracy"]))


def test_a_best_accuracy_that_was_never_measured_is_not_guessed():
    matrix = AccuracyMatrix.from_lists([[0.9], [0.8, 0.9], [0.5, 0.6, 0.9]], [1, 1, 1])
    assert matrix.curves()["max_forgetting"] == pytest.approx(0.35)
    del matrix.rows[2][0]
    measures = matrix.measures()
    assert measures["max_forgetting"] is measures["average_incremental_accuracy"] is None
    assert measures["forgetting"] == pytest.approx(0.35)


def test_a_task_that_comes_again_last_is_not_an_earlier_task():
    rows = {1: {0: 0.9}, 2: {0: 0.2, 1: 0.8}, 3: {0: 0.7, 1: 0.5}}
    assert AccuracyMatrix([0, 1, 0], rows).max_forgetting() == pytest.approx(0.3)
