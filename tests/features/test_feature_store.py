"""An image is encoded once, whoever asks for it and whenever."""

import copy
import sqlite3
import threading

import pytest
import torch
from support import adopted, learn
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche import MLP, CRWNError
from crwn_avalanche.features.store import FeatureStore, feature_stores

X, Y = torch.rand(400, 1, 6, 6, generator=torch.Generator().manual_seed(0)), torch.arange(400) % 4


class Counting(nn.Conv2d):
    """Counts the images that it is given, apart from the two with which a backbone is probed."""

    images, fails_after = 0, None

    def forward(self, x):
        if Counting.fails_after is not None and Counting.images >= Counting.fails_after:
            raise KeyboardInterrupt
        Counting.images += len(x) * (len(x) != 2)
        return super().forward(x)


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setenv("CRWN_CACHE", str(tmp_path))
    monkeypatch.setattr(Counting, "images", 0)
    return Counting(1, 2, 3)


def tasks(*order):
    return crwn.DatasetTasks({str(i): (X[i == Y // 2], Y[i == Y // 2]) for i in order}, return_task_id=False)


def behind(network):
    return MLP((1, 6, 6), 4, width=8, backbone=copy.deepcopy(network))


def test_other_methods_and_orders_encode_nothing_and_get_the_same_features(network):
    learn(adopted("Replay", model=behind(network), mem_size=20), tasks(0, 1))
    assert Counting.images == 400
    learn(adopted("EWC", model=behind(network), ewc_lambda=1.0), tasks(1, 0))
    x = tasks(0, 1).data.train[0].inputs(torch.arange(9))
    model = behind(network)
    model.metadata["preprocessing"] = tasks(0, 1).data.preprocessing
    features = model.encode(x)
    assert Counting.images == 400
    torch.testing.assert_close(features, network(x).flatten(1))
    assert [store.summary()["images"] for store in feature_stores()] == [400]


def test_other_weights_or_pixels_are_encoded_anew_and_a_prediction_is_not_kept(network):
    model = behind(network)
    with model.storing():
        model.encode(X[:10])
        model.encode(X[:10] + 1e-3)
        model.load_state_dict(behind(Counting(1, 2, 3)).state_dict())
        torch.testing.assert_close(model.encode(X[:10]), model.backbone.network(X[:10]).flatten(1))
    model.encode(X[10:20])
    assert sorted(store.summary()["images"] for store in feature_stores()) == [10, 20]


def test_a_stopped_run_leaves_what_it_had_encoded(network, monkeypatch):
    monkeypatch.setattr("crwn_avalanche.training.features.cores", lambda: 1)
    strategy = crwn.CRWN(model=behind(network), train_steps=1, evaluator=None)
    monkeypatch.setattr(Counting, "fails_after", 128)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(tasks(0, 1).train_stream[0])
    Counting.fails_after = None
    crwn.CRWN(model=behind(network), train_steps=1, evaluator=None).train(tasks(0, 1).train_stream[0])
    assert Counting.images == 160


def test_two_writers_at_once(network):
    results = []

    def fill(model):
        with model.storing():
            results.append(torch.cat([model.encode(part) for part in X.split(10)]))

    threads = [threading.Thread(target=fill, args=[behind(network)]) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert torch.equal(*results) and feature_stores()[0].summary()["images"] == 400


def test_of_two_writers_that_round_differently_both_go_on_with_what_was_stored_first(tmp_path):
    store, x = FeatureStore(tmp_path / "features.sqlite"), X[:6]

    def overtaken(images):
        store.through(x[2:4], lambda others: others.flatten(1) + 1e-6, {})
        return images.flatten(1)

    expected = x.flatten(1) + 1e-6 * torch.tensor([0, 0, 1, 1, 0, 0])[:, None]
    assert torch.equal(store.through(x, overtaken, {}), expected)
    assert torch.equal(store.through(x, None, {}), expected)


def test_a_damaged_store_is_named_and_can_be_cleared(network):
    model = behind(network)
    with model.storing():
        expected = model.encode(X[:4])
    (store,) = feature_stores()
    store.path.write_bytes(b"damaged" * 100)
    with pytest.raises(CRWNError, match="crwn features --clear"):
        model.encode(X[:4])
    store.clear()
    assert torch.equal(model.encode(X[:4]), expected) and not feature_stores()


def test_weights_that_are_loaded_into_the_users_own_module_count(network):
    model = behind(network)
    with model.storing():
        model.encode(X[:4])
        model.backbone.network.load_state_dict(Counting(1, 2, 3).state_dict())
        torch.testing.assert_close(model.encode(X[:4]), model.backbone.network(X[:4]).flatten(1))


@pytest.mark.parametrize("damage", ["zeroblob(length(value))", "substr(value, 5)", "NULL"])
def test_a_damaged_entry_is_computed_again(network, damage):
    model = behind(network)
    with model.storing():
        expected = model.encode(X[:4])
        with sqlite3.connect(feature_stores()[0].path) as database:
            database.execute(f"UPDATE features SET value = {damage} WHERE rowid = 2")
        database.close()
        for _ in range(2):
            torch.testing.assert_close(model.encode(X[:4]), expected)
    assert Counting.images == 5


@pytest.mark.parametrize(
    "edit",
    [
        lambda network: network[0].weight.data.mul_(2),
        lambda network: network.__setitem__(1, nn.Tanh()),
        lambda network: network.register_forward_hook(lambda module, inputs, output: output + 1),
    ],
)
def test_an_edited_module_neither_reads_nor_fills_the_store_of_the_original(network, edit):
    original = nn.Sequential(network, nn.ReLU())
    model = behind(original)
    with model.storing():
        model.encode(X[:4])
        edit(model.backbone.network)
        torch.testing.assert_close(model.encode(X[:8]), model.backbone.network(X[:8]).flatten(1))
    torch.testing.assert_close(behind(original).encode(X[:8]), original(X[:8]).flatten(1))


def test_an_image_is_found_whatever_the_rounding_of_its_normalisation(network):
    model, values = behind(network), (X[:10] * 255).round()
    model.metadata["preprocessing"] = {"shape": [1, 6, 6], "mean": [0.1307], "std": [0.3081]}
    divided = (values / 255 - 0.1307) / 0.3081
    multiplied = (values * (1 / torch.tensor(255.0)) - 0.1307) * (1 / torch.tensor(0.3081))  # as on CUDA
    with model.storing():
        assert not torch.equal(divided, multiplied)
        assert torch.equal(model.encode(divided), model.encode(multiplied)) and Counting.images == 10
