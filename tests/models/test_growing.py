"""A closed-form model that grows ends as one that learned everything at once."""

import copy
from pathlib import Path

import pytest
import torch
from support import same_state

import crwn_avalanche as crwn
from crwn_avalanche.experiments.config.config import read_stored_config
from crwn_avalanche.experiments.config.sections import complete

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {"NCM": {}, "SLDA": {}, "FeCAM": {}, "RanPAC": {"units": 100}, "ClosedFormNet": {}}
each_model = pytest.mark.parametrize("name", OPTIONS)


def clouds(labels, seed=0, size=12):
    centres = torch.randn(20, size, generator=torch.Generator().manual_seed(99))
    return centres[labels] + torch.randn(len(labels), size, generator=torch.Generator().manual_seed(seed))


Y = torch.arange(8).repeat_interleave(torch.tensor([150, 5, 60, 1, 60, 30, 30, 64]))
X = clouds(Y)
SHUFFLED = torch.randperm(400, generator=torch.Generator().manual_seed(0))
UPDATES = {
    "class by class": [(label == Y).nonzero()[:, 0] for label in reversed(range(8))],
    "a few first and last": SHUFFLED.split([1, 1, 1, 7, 380, 9, 1]),
}


def grown(name, updates, x=X, y=Y, **options):
    model = getattr(crwn, name)(12, 2, **OPTIONS[name], **options)
    for rows in updates:
        model.partial_fit(x[rows], y[rows])
    return model


@each_model
@pytest.mark.parametrize("updates", UPDATES)
@pytest.mark.parametrize("size", [101, 1000])
def test_updates_of_any_size_and_order_end_the_same(name, updates, size):
    whole, parts = (grown(name, rows, sample_size=size) for rows in ([SHUFFLED], UPDATES[updates]))
    assert same_state(whole.sample, parts.sample) and len(whole.sample.labels) == min(size, 400)
    assert whole.catalog.ridge == parts.catalog.ridge
    for field in ("scale", "floor", "examples"):
        expected = whole.metadata["calibration"][field]
        assert parts.metadata["calibration"][field] == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(parts(X), whole(X), atol=1e-3, rtol=1e-3)


def test_the_sample_is_shared_evenly_among_the_classes():
    sample = grown("NCM", [SHUFFLED], sample_size=126).sample
    assert sample.labels.bincount().tolist() == [20, 5, 20, 1, 20, 20, 20, 20]
    assert torch.equal(Y[torch.cdist(sample.features, X).argmin(1)], sample.labels)


@each_model
def test_one_in_twenty_is_flagged_and_the_confidence_is_right_after_many_updates(name):
    y, new_y = torch.arange(10).repeat_interleave(80), torch.arange(4000) % 10
    model = grown(name, torch.arange(800).split(40), clouds(y), y)
    scores = model(clouds(new_y, seed=1))
    confidence, answers = model.catalog.probabilities(scores).max(1)
    assert 0.03 < model.catalog.calibration.is_unknown(scores).float().mean() < 0.08
    assert abs(confidence.mean() - (answers == new_y).float().mean()) < 0.05


@each_model
def test_copies_of_an_example_do_not_flatter_the_held_out_accuracy(name):
    noise, y = torch.randn(60, 12, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 6
    model = grown(name, [torch.arange(60)] * 2, noise, y)
    assert model.learn_features(noise, y) < 0.3 and model.sample.copies.tolist() == [3] * 60


def test_many_examples_of_one_class_spare_the_others(tiny_root):
    data = crwn.SplitDigits(1, dataset_root=tiny_root).data.train[0]
    fours, nines = (data.inputs((data.targets == digit).nonzero()[:, 0]) for digit in (4, 9))
    recalls = []
    for balance in (0.0, None):
        model = crwn.ClosedFormNet(units=600, balance=balance)
        model.partial_fit(torch.cat([fours[:3], nines]), torch.tensor([4] * 3 + [9] * len(nines)))
        recalls.append((model(fours[3:]).argmax(1) == 4).float().mean())
    assert recalls[1] > recalls[0] + 0.1


def test_without_a_sample_no_example_is_kept_and_nothing_is_calibrated():
    model = grown("SLDA", [SHUFFLED], sample_size=0)
    assert not model.sample.features.numel() and model.catalog.calibration is None
    assert torch.equal(model(X), grown("SLDA", [SHUFFLED])(X))
    with pytest.raises(crwn.CRWNError, match="give the ridge a number"):
        crwn.RanPAC(12, units=10, sample_size=0)


@each_model
def test_an_update_that_fails_while_solving_leaves_no_trace(name):
    before = copy.deepcopy(model := grown(name, [SHUFFLED]))

    def fail(examples):
        type(model).solve(model, examples)
        raise KeyboardInterrupt

    model.solve = fail
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(1000 * X, Y + 8)
    assert same_state(model, before) and (model.metadata, model.num_classes) == (before.metadata, 8)


@pytest.mark.parametrize("name", ["NCM", "SLDA", "FeCAM", "RanPAC", "blocks"])
def test_a_model_stored_without_a_sample_keeps_its_choices_until_it_has_one(name):
    model = crwn.load(FIXTURES / "format-1-additions" / name)
    ridge, calibration, first = model.catalog.ridge, model.catalog.calibration, model.num_classes
    y = torch.tensor([first] * 3)
    model.partial_fit(clouds(y, size=model.in_features), y)
    assert (model.catalog.ridge, model.catalog.calibration) == (ridge, calibration)

    y = first + torch.arange(600) % 10
    model.partial_fit(clouds(y, seed=1, size=model.in_features), y)
    flagged = model.catalog.calibration.is_unknown(model(clouds(y, seed=2, size=model.in_features)))
    assert model.catalog.calibration.examples == 603 and 0.02 < flagged.float().mean() < 0.1


def test_a_stored_run_goes_on_with_the_defaults_that_it_began_with(tmp_path):
    def config(model):
        (file := tmp_path / "config.yaml").write_text(
            f"format_version: 1\nstrategy: ClosedForm\nmodel: {model}"
        )
        return read_stored_config(file.parent)

    stored = config("{name: ClosedFormNet, encoder: pooled, ridge: 30.0}")
    for given in (stored, config("{name: ClosedFormNet}")):
        model = complete(given, stored).model
        assert [model[key] for key in ("encoder", "ridge", "balance")] == ["pooled", 30.0, 0.0]
    assert complete(stored).model["balance"] == 0.5
