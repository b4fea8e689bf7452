"""A user's closed-form method, on the public contract alone."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import results_of

import crwn_avalanche as crwn
from crwn_avalanche.cli import main
from crwn_avalanche.testing import check_model

PAGE = Path(__file__).parents[2] / "docs" / "new-method.md"


class Means(crwn.ClosedFormModel):
    def __init__(self, input_shape=4, num_classes=2, *, fault=None, seed=0):
        super().__init__(input_shape, num_classes, seed=seed)
        self.fault, self.updates = fault, 0
        self.register_buffer("totals", torch.zeros(num_classes, self.size))

    def update(self, batches):
        x, y = next(batches) if self.fault == "stops" else map(torch.cat, zip(*batches, strict=True))
        self.updates += 1
        if self.fault == "in place":
            self.totals += 1e-3
        totals = torch.zeros(self.num_classes, self.size).index_add(0, y, x)
        if self.fault != "forgets":
            totals[: len(self.totals)] += self.totals
        self.totals = totals + (self.updates / 100 if self.fault == "attribute" else 0)
        self.totals = self.totals / 0 if self.fault == "infinite" else self.totals
        return self.scores(x), y

    def scores(self, features):
        return -(features[:, None] - self.totals / self.counts.clamp_min(1)[:, None]).square().sum(2)


def test_a_sound_method_passes():
    check_model(Means)


@pytest.mark.parametrize(
    ("fault", "promise"),
    [
        ("in place", "no tensor in place"),
        ("forgets", "earlier ones are kept"),
        ("attribute", "goes on learning"),
    ],
)
def test_the_checks_find_a_broken_promise(fault, promise):
    with pytest.raises(AssertionError, match=promise):
        check_model(Means, fault=fault)


def test_returned_scores_calibrate_and_give_the_mean_accuracy_of_the_classes():
    x, y = torch.tensor([[0.0], [0], [0], [0], [0], [9]]), torch.tensor([0, 0, 0, 0, 3, 3])
    model = Means(1)
    assert model.learn_features(x, y) == pytest.approx(0.75)
    assert model.counts.tolist() == [4, 0, 0, 2] and model.catalog.calibration.examples == 6


@pytest.mark.parametrize(
    ("fault", "label", "message"), [("infinite", 5, "no solution"), ("stops", 1, "to the end")]
)
def test_a_faulty_update_is_taken_back(fault, label, message):
    model = Means(fault=fault)
    with pytest.raises(crwn.CRWNError, match=message):
        model.partial_fit(torch.ones(3, 4), torch.tensor([0, 1, label]))
    assert model.num_classes == 2 and not model.counts.any() and not model.totals.any()


@pytest.mark.slow
def test_the_manuals_method_joins_a_comparison(tiny_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    code, config, command = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)[3:6]
    Path("centroids.py").write_text(code)
    Path("centroids.yaml").write_text(config)
    assert main([*shlex.split(command)[1:-1], str(tiny_root), "--tasks=2", "--report=false"]) == 0
    assert results_of(Path("runs/comparison/centroids/seed-0"))["final_accuracy"] > 0.8
    assert crwn.load("runs/comparison/centroids/seed-0").labels.tolist() == [0, 1, 2, 3]
