"""The plain training loop, against the strategy and against a loop written out."""

import copy

import pytest
import torch
import torch.nn.functional as F
from networks import convolutional, styles
from torch import nn

import crwn_avalanche as crwn
from crwn_avalanche.data.batches import Batches, ChainedTasks, Order, order_seed
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.training.loop import train

SHAPE = (3, 8, 8)
X, Y = torch.randn(20, 4, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 3
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))


@pytest.mark.parametrize(
    "recipe",
    [
        crwn.Recipe(optimizer="sgd", momentum=0.9, steps=7, batch_size=10, first_task_lr=0.05),
        crwn.Recipe(
            optimizer="adam", epochs=2, batch_size=10, schedule="linear", warmup_steps=2, loss="square"
        ),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: crwn.FlyNet(SHAPE, 3, units=30),
        lambda: crwn.FlyNet(SHAPE, 3, units=30, backbone=convolutional()),
        lambda: crwn.ModulatedNet(SHAPE, 3, network=convolutional()),
        lambda: crwn.BatchEnsembleNet(SHAPE, 3, width=8),
        lambda: crwn.MLP(SHAPE, 3, width=8),
    ],
)
def test_it_gives_the_weights_that_the_strategy_gives(make, recipe):
    benchmark, theirs, ours = styles(), make(), make()
    crwn.CRWN(model=theirs, recipe=recipe, evaluator=None).train(benchmark.train_stream[:2])
    ours.catalog.preprocessing, ours.catalog.scenario = theirs.catalog.preprocessing, theirs.catalog.scenario
    for label, data in enumerate(benchmark.data.train[:2]):
        seed = order_seed(ours.seed, [label], 0)
        ours.catalog.enter(Task(label, classes=[0, 1, 2]))
        order = Order(len(data), recipe.batch_size, seed)
        train(ours, Batches(ChainedTasks([data]), label, order, lazy=True), recipe, task=label, seed=seed)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def module():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 5).requires_grad_(False), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3)
    )


def test_a_plain_module_trains_as_in_a_loop_written_out():
    ours, theirs = module().eval(), module()
    state = torch.get_rng_state()
    loss = train(ours, BATCHES, crwn.Recipe(optimizer="sgd", lr=0.1, steps=5), seed=3)
    assert torch.equal(torch.get_rng_state(), state) and not ours.training
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    torch.manual_seed(3)
    for x, y in (BATCHES * 2)[:5]:
        optimizer.zero_grad()
        (expected := F.cross_entropy(theirs(x), y)).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert loss == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("batches", "message"),
    [([(X, Y + 1)], "label 3 is out of range"), ([(X / 0, Y)], "NaN or infinity"), ([], "no batches")],
)
def test_bad_batches_are_refused_before_a_step(batches, message):
    model = nn.Linear(4, 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(crwn.CRWNError, match=message):
        train(model, batches, crwn.Recipe(steps=2))
    torch.testing.assert_close(model.state_dict(), before)


def test_a_frozen_module_and_a_diverging_one_are_refused():
    with pytest.raises(crwn.CRWNError, match="no parameter to train"):
        train(module().requires_grad_(False), BATCHES, crwn.Recipe())
    with pytest.raises(crwn.CRWNError, match="lower learning rate"):
        train(nn.Linear(4, 3), BATCHES, crwn.Recipe(optimizer="sgd", lr=1e30, steps=9, loss="square"))
