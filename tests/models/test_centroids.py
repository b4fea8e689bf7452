"""``CentroidNet``: its linear algebra against plain formulas, and how it grows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from networks import transformers_folder
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.stats import binomtest

import crwn_avalanche as crwn
from crwn_avalanche.data.digests import image_digests
from crwn_avalanche.models.calibration import Calibration
from crwn_avalanche.models.closed_form.algebra import clustering, kernel
from crwn_avalanche.models.closed_form.centroids import UNRANKED, Centroids, compress
from crwn_avalanche.models.estimate import Estimate, hold_out, similar_groups
from crwn_avalanche.testing import check_model


def draws(seed):
    return torch.Generator().manual_seed(seed)


def clouds(y, seed=0, modes=4, size=32, noise=1.3):
    """Classes of several modes each, which no linear read-out separates well."""
    centres, generator = torch.randn(100, modes, size, generator=draws(99)), draws(seed)
    mode = torch.randint(modes, y.shape, generator=generator)
    return centres[y, mode] + noise * torch.randn(len(y), size, generator=generator)


def grown(x, y, parts=None, **options):
    model = crwn.CentroidNet(x.shape[1], 2, **options)
    for rows in parts or [slice(None)]:
        model.partial_fit(x[rows], y[rows])
    return model


def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


def test_with_wards_own_criterion_clear_clusters_are_those_of_scipy(monkeypatch):
    monkeypatch.setattr(clustering, "_SIZE_POWER", 1)
    x = clouds(torch.arange(60) % 2, noise=0.3)
    ours = clustering.cluster(x, torch.ones(60), 8)
    theirs = torch.from_numpy(fcluster(linkage(F.normalize(x - x.mean(0)), "ward"), 8, "maxclust"))
    assert torch.equal(ours[:, None] == ours, theirs[:, None] == theirs)


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 99))
def test_compressing_keeps_the_weight_and_the_mean_of_every_centroid(count, most, seed):
    x = torch.randn(count, 3, generator=draws(seed)).round()  # so that some are copies
    weights = torch.rand(count, generator=draws(seed)) + 0.1
    result, (places,) = compress([Centroids.of_examples(x, weights, image_digests(x, None))], most)
    assert len(result.weights) <= most
    for number, (vector, weight, rank) in enumerate(zip(*result, strict=True)):
        own = places == number
        torch.testing.assert_close(weight, weights[own].sum())
        torch.testing.assert_close(vector, weights[own] @ x[own] / weight)
        assert rank == UNRANKED or (x[own] == vector).all()


def test_a_large_class_is_clustered_in_pieces(monkeypatch):
    monkeypatch.setattr(clustering, "_AT_ONCE", 16)
    y = torch.arange(100) % 5
    clusters = clustering.cluster(clouds(y, modes=1, noise=0.1), torch.ones(100), 5)
    assert torch.equal(clusters[:, None] == clusters, y[:, None] == y)


@pytest.mark.parametrize("count", [12, 200])
def test_whitening_gives_the_mahalanobis_products_with_few_vectors_and_with_many(count):
    y, x = torch.arange(count) % 2, torch.randn(5, 32, generator=draws(1))
    rows = kernel.Rows(clouds(y), torch.ones(count), y, y < 0)
    means = torch.stack([rows.vectors[y == label].mean(0) for label in (0, 1)])
    covariance = (rows.vectors - means[y]).T.cov()
    covariance += 0.5 * covariance.diagonal().mean() * torch.eye(32)
    expected = (x - means.mean(0)) @ covariance.inverse() @ (x - means.mean(0)).T
    white = kernel.fit_sphere(rows, 0.5).whiten(x)
    torch.testing.assert_close(
        white @ white.T / white[0].square().sum(), expected / expected[0, 0], atol=1e-4, rtol=0
    )


def regression(points, weights, labels, rows, queries):
    system = kernel.kernel(points[rows].double(), points[rows].double()) + torch.diag(0.3 / weights[rows])
    targets = F.one_hot(labels)[rows].double()
    return (
        kernel.kernel(queries.double(), points[rows].double()) @ torch.linalg.solve(system, targets)
    ).float()


def test_the_solution_and_its_held_out_scores_equal_plain_kernel_ridge_regression():
    y, held = torch.arange(60) % 3, torch.arange(60) >= 48
    rows = kernel.Rows(clouds(y), torch.arange(60) // 3 % 2 * 1.0 + 0.5, y, held)
    anchors, probes = kernel.anchors_of(rows, kernel.fit_sphere(rows, 4)), torch.arange(50, 56)
    solution, plain = kernel.solve(rows, anchors, probes, 0.3), (anchors[:60], rows.weights, y)
    close = {"atol": 1e-4, "rtol": 0}
    for simple in (False, True):
        scores = kernel.combine(kernel.kernel(anchors, anchors[:9]), *solution[:2], plain=simple)
        torch.testing.assert_close(scores, regression(*plain, torch.arange(60), anchors[:9]), **close)
    torch.testing.assert_close(solution.held_out, regression(*plain, ~held, anchors[probes]), **close)
    lighter = [(rows.weights - 0.5 * (torch.arange(60) == row)).clamp_min(1e-9) for row in probes]
    left_out = [
        regression(anchors[:60], weights, y, torch.arange(60), anchors[row][None])
        for row, weights in zip(probes, lighter, strict=True)
    ]
    torch.testing.assert_close(solution.left_out, torch.cat(left_out), **close)


def test_solving_against_the_nearest_rows_alone_costs_little(monkeypatch):
    y, new_y = torch.arange(800) % 20, torch.arange(3000) % 20
    whole = accuracy(grown(clouds(y), y), clouds(new_y, 1), new_y)
    monkeypatch.setattr(kernel, "_NEAR", 250)
    model = grown(clouds(y), y)
    assert model.readout.neighbours.shape == (20, 310)
    assert 0.7 < whole < accuracy(model, clouds(new_y, 1), new_y) + 0.03


def test_any_order_of_classes_and_examples_gives_the_same_scores():
    y = torch.arange(300) % 6
    x, numbers, order = clouds(y), torch.tensor([3, 0, 5, 1, 4, 2]), torch.randperm(300, generator=draws(0))
    one = grown(x, y, centroids=16)
    other = grown(
        x[order], numbers[y[order]], [y[order] == label for label in (4, 1, 0, 5, 2, 3)], centroids=16
    )
    assert torch.equal(one(x), other(x)[:, numbers]) and one.catalog.estimate == other.catalog.estimate


def test_classes_that_come_in_ten_parts_end_about_as_accurate():
    y, new_y = torch.arange(2000) % 10, torch.arange(5000) % 10
    whole, parts = (grown(clouds(y), y, rows, centroids=32) for rows in (None, torch.arange(2000).chunk(10)))
    assert parts.memory.sizes.tolist() == [32] * 10 and parts.memory.weights.sum() == 2000
    assert accuracy(parts, clouds(new_y, 1), new_y) > accuracy(whole, clouds(new_y, 1), new_y) - 0.015


def test_a_class_costs_its_centroids_and_its_digests_however_many_examples_it_has():
    y = torch.arange(1200) % 2
    small, large = (grown(clouds(y)[:count], y[:count], centroids=8) for count in (100, 1200))
    assert crwn.info(large).bytes - crwn.info(small).bytes == 1100 * 16
    assert large.memory.codes.nbytes == 2 * 8 * 32


def test_small_classes_are_not_drowned_by_large_ones():
    y = torch.cat([torch.arange(8).repeat(60), torch.arange(8, 10).repeat(3)])
    model, new_y = grown(clouds(y, modes=1), y), torch.arange(1000) % 10
    right = (model(clouds(new_y, 1, modes=1)).argmax(1) == new_y).float()
    assert right[new_y >= 8].mean() > 0.7 and right[new_y < 8].mean() > 0.8


def test_after_many_updates_the_confidence_is_right_and_one_in_twenty_is_flagged():
    y, new_y = torch.arange(30).repeat_interleave(100), torch.arange(6000) % 30
    model = grown(clouds(y), y, torch.arange(3000).chunk(8))
    scores = model(clouds(new_y, 1))
    confidence, answers = model.catalog.probabilities(scores).max(1)
    assert 0.03 < model.catalog.calibration.is_unknown(scores).float().mean() < 0.08
    assert abs(confidence.mean() - (answers == new_y).float().mean()) < 0.03


def test_many_gaussian_classes_get_the_linear_discriminant_and_keep_it_when_stored(tmp_path):
    y, new_y = torch.arange(3000) % 60, torch.arange(3000) % 60
    x, new_x = (clouds(labels, seed, modes=1, noise=2.2) for seed, labels in enumerate((y, new_y)))
    x, new_x = (values * torch.logspace(-0.5, 0.5, 32) for values in (x, new_x))
    model, slda = grown(x, y), crwn.SLDA(32)
    slda.partial_fit(x, y)
    assert (
        not model.readout.sharpness and accuracy(model, new_x, new_y) > accuracy(slda, new_x, new_y) - 0.015
    )
    crwn.save(model, tmp_path)
    assert torch.equal(crwn.load(tmp_path)(new_x), model(new_x))
    model.catalog.calibration = Calibration(
        1, 0, 100, knee=0.1, external=True
    )  # one of the regression's scores
    model.solve()
    assert model.readout.sharpness


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_the_scale_and_offset_of_vectors_do_not_matter(scale, offset):
    y = torch.arange(200) % 4
    x, new_x = (clouds(y, seed, noise=0.8) * scale + offset for seed in (0, 1))
    assert accuracy(grown(x, y), new_x, y) > 0.95


def test_huge_inputs_are_refused_and_nothing_changes():
    y = torch.arange(20) % 2
    model = grown(x := clouds(y), y)
    before = model(x)
    with pytest.raises(crwn.CRWNError, match="huge inputs"):
        model.partial_fit(x * 1e30, y + 1)
    assert torch.equal(model(x), before) and model.counts.tolist() == [10, 10]


def test_taking_examples_out_of_their_centroids_leaves_the_means_of_the_others():
    y = torch.arange(200) % 2
    model = grown(x := clouds(y), y, torch.arange(200).chunk(3), centroids=16)
    digests = image_digests(x, None)
    model.take_out(x[:80], digests[:80])
    known, rows = model.image_digests, {digest: row for row, digest in enumerate(digests.tolist())}
    assert model.counts.tolist() == [60, 60] and len(known) == 120
    for label in (0, 1):
        for number, (vector, weight, _) in enumerate(
            zip(*model.memory.classes(2)[label].decoded(), strict=True)
        ):
            members = known[(known.labels == label) & (known.centroids == number)].digests.tolist()
            assert weight == pytest.approx(len(members), abs=1e-4)
            assert (vector - x[[rows[digest] for digest in members]].mean(0)).abs().max() < 0.2


@pytest.mark.parametrize("options", [{"encoder": "gaussian"}, {"encoder": "pooled"}, {"centroids": 1}])
def test_it_keeps_the_contract_with_an_encoder_and_with_one_centroid(options):
    check_model(crwn.CentroidNet, **options)


@pytest.mark.parametrize(("kind", "size"), [("dinov2", 8), ("resnet", 16)])
def test_it_reads_a_transformers_class_token_and_all_stages_of_a_resnet(kind, size, tmp_path):
    transformers_folder(tmp_path, kind)
    model = crwn.CentroidNet((3, 16, 16), backbone=tmp_path)
    assert model.encode(torch.rand(2, 3, 16, 16)).shape == (2, size)


def test_near_copies_form_groups_and_are_held_out_together():
    sitting, y = torch.arange(120) // 6, torch.arange(120) // 60
    x = torch.randn(20, 50, generator=draws(0))[sitting] + 0.2 * torch.randn(120, 50, generator=draws(1))
    groups = similar_groups(x, y)
    assert torch.equal(groups[:, None] == groups, sitting[:, None] == sitting)
    held = hold_out(groups, y, 0.2, draws(2))
    assert y[held].bincount().tolist() == [12, 12] and not torch.isin(sitting[held], sitting[~held]).any()
    assert len(similar_groups(torch.randn(120, 50, generator=draws(3)), y).unique()) > 100


@pytest.mark.parametrize(("right", "count"), [(0, 10), (12, 20), (300, 300)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    np.testing.assert_allclose(Estimate(right / count, 5 * count, count).interval, expected, atol=1e-4)
