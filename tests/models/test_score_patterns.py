"""Blended scores follow their formula, and flatter no held-out example."""

import pytest
import torch
import torch.nn.functional as F

from crwn_avalanche import ClosedFormNet
from crwn_avalanche.models.closed_form.algebra import ridge
from crwn_avalanche.models.closed_form.algebra.balance import pattern_matched
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples

DRAWS = torch.Generator().manual_seed(0)
# Class 2 has no examples, and the others have very different numbers.
Y = torch.tensor([0] * 30 + [1] * 2 + [3] * 9 + [4] * 5)
X = torch.randn(5, 12, generator=DRAWS)[Y] + torch.randn(len(Y), 12, generator=DRAWS)
NEW, SEEN = torch.randn(7, 12, generator=DRAWS), [0, 1, 3, 4]


def fitted(**settings):
    model = ClosedFormNet(12, 5, **{"encoder": "squares", "units": 40, "ridge": 1.0, **settings})
    model.partial_fit(X, Y)
    return model


def solved(rows, held):
    sums = ClassSums(12, 5, torch.device("cpu"))
    sums.add(X[rows], Y[rows])
    examples = SummedExamples(X[held], Y[held], torch.tensor([rows.count(row) for row in held]))
    solution = ridge.solve(sums, 3.0, examples)
    return pattern_matched(sums, solution.readout, examples, solution.scores, 0.75)


def test_a_blend_is_the_projection_of_the_scores_on_the_pattern_of_a_class():
    plain = fitted(blend=False, balance=0.0)
    totals = torch.stack([plain(X[label == Y]).sum(0) for label in SEEN])[:, SEEN]
    patterns = F.normalize(totals / totals.diagonal().sqrt())
    counts = Y.bincount()[SEEN]
    weights = (counts / (counts + 100) / (30 / 130)) ** -0.75
    scores = fitted()(NEW)
    torch.testing.assert_close(scores[:, SEEN], plain(NEW)[:, SEEN] * weights @ patterns.T, atol=1e-4, rtol=0)
    assert (scores.argmin(1) == 2).all()


@pytest.mark.parametrize("row", [0, 31, 45])
@pytest.mark.parametrize("copies", [1, 3])
def test_a_held_out_example_is_scored_as_by_a_model_that_never_saw_it(row, copies):
    others = [other for other in range(len(Y)) if other != row]
    readout, _ = solved(others, [1])
    torch.testing.assert_close(solved(others + copies * [row], [5, row])[1][1], readout @ X[row].double())


def test_only_squares_blend_unless_asked():
    assert [fitted(encoder=name).blend for name in ("squares", "blocks", "gaussian")] == [True, False, False]
    assert not torch.allclose(fitted(encoder="blocks", blend=True)(NEW), fitted(encoder="blocks")(NEW))
