"""Blended scores follow their formula, and flatter no held-out example."""

import pytest
import torch
import torch.nn.functional as F

from crwn_avalanche import ClosedFormNet
from crwn_avalanche.models.closed_form import ridge
from crwn_avalanche.models.closed_form.blend import blended
from crwn_avalanche.models.closed_form.sums import Sums

DRAWS = torch.Generator().manual_seed(0)
# Class 2 has no examples, and the others have very different numbers.
Y = torch.tensor([0] * 30 + [1] * 2 + [3] * 9 + [4] * 5)
X = torch.randn(5, 12, generator=DRAWS)[Y] + torch.randn(len(Y), 12, generator=DRAWS)
NEW, SEEN = torch.randn(7, 12, generator=DRAWS), [0, 1, 3, 4]


def fitted(**settings):
    model = ClosedFormNet(12, 5, **{"encoder": "squares", "units": 40, "ridge": 1.0, **settings})
    model.partial_fit(X, Y)
    return model


def solved(x, y, held):
    sums = Sums(12, 5, torch.device("cpu"))
    sums.add(x, y)
    readout, scores = ridge.solve(sums, 3.0, x[held], y[held])
    return blended(sums, readout, 0.75, x[held], y[held], scores)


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
def test_a_held_out_example_is_scored_as_by_a_model_that_never_saw_it(row):
    others = torch.arange(len(Y)) != row
    readout, _ = solved(X[others], Y[others], [0])
    torch.testing.assert_close(solved(X, Y, [5, row])[1][1], readout @ X[row].double())


def test_only_squares_blend_unless_asked():
    assert [fitted(encoder=name).blend for name in ("squares", "blocks", "gaussian")] == [True, False, False]
    assert not torch.allclose(fitted(encoder="blocks", blend=True)(NEW), fitted(encoder="blocks")(NEW))


def test_sums_without_examples_are_blended_too():
    model = ClosedFormNet(12, 5, encoder="squares", units=40, ridge=1.0)
    sums = model.new_sums()
    model.absorb(model.new_sums())
    model.accumulate(sums, model.encode(X), Y)
    model.absorb(sums)
    torch.testing.assert_close(model(NEW), fitted()(NEW))
