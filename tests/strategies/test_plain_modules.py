"""Any network under any strategy, and the recipe's keys for it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.models import MTSimpleMLP, SimpleMLP
from avalanche.training import Replay
from networks import convolutional, photographs, styles
from support import BASELINES, adopted, evaluator, learn, same_state
from torch import nn
from torch.utils.data import TensorDataset

import crwn_avalanche as crwn

RECIPE = crwn.Recipe(optimizer="sgd", lr=0.1, epochs=2, batch_size=8)


def classifier(outputs=6):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(convolutional(), nn.Flatten(), nn.Linear(6, outputs))


def stream(classes=6, tasks=3):
    return crwn.SplitClasses(
        photographs(classes), tasks, test=photographs(classes, 3, seed=1), scenario="class"
    )


def strategy_for(name, module):
    if name == "ICaRL":
        return crwn.ICaRL(model=module, recipe=RECIPE, memory_size=20, evaluator=evaluator())
    return adopted(name, RECIPE, module, **BASELINES[name])


@pytest.mark.parametrize("name", ["Naive", "Replay", "DER", "EWC", "LwF", "ICaRL"])
def test_a_strategy_trains_a_module_in_place_and_resumes(name, tmp_path):
    module = classifier(2)
    whole, first, second = (strategy_for(name, each) for each in (module, classifier(2), classifier(2)))
    expected = learn(whole, stream())
    start = classifier(2).state_dict()
    assert module[2].out_features == 6 and whole.memory_bytes() >= sum(t.nbytes for t in start.values())
    assert all(
        not torch.equal(module.state_dict()[key], start[key]) for key in ("0.0.weight", "0.1.running_mean")
    )
    learn(first, stream(), stop=2)
    first.save(tmp_path)
    assert learn(second, stream(), second.resume(tmp_path)) == expected and same_state(
        second.model, whole.model
    )
    x = photographs(6)[0]
    assert torch.equal(crwn.load(tmp_path, backbone=classifier(2))(x), first.model.eval()(x))
    if name != "Naive":
        learn(naive := strategy_for("Naive", classifier(2)), stream())
        assert not same_state(naive.model.backbone, whole.model.backbone)


def test_the_steps_are_those_of_plain_torch():
    module, (x, y) = classifier(), photographs(6)
    module[0][3].p = 0
    plain = copy.deepcopy(module)
    recipe = RECIPE.replace(batch_size=60, head_lr=0.3, momentum=0.5)
    tasks = crwn.SplitClasses((x, y), 1, test=photographs(6, 2, seed=1), mean=0, std=1)
    crwn.CRWN(model=module, recipe=recipe, evaluator=None).train(tasks.train_stream)
    groups = [{"params": plain[0].parameters()}, {"params": plain[2].parameters(), "lr": 0.3}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_the_head_grows_for_a_later_benchmark_and_keeps_its_rows():
    strategy = crwn.CRWN(
        model=(module := classifier(2)), recipe=RECIPE.replace(head_lr=1e-30), evaluator=None
    )
    strategy.train(stream(4, 2).train_stream)
    before = module[2].weight.detach().clone()
    strategy.train(stream().train_stream[2])
    assert len(before) == 4 and module[2].weight.shape == (6, 6) and torch.equal(module[2].weight[:4], before)


def test_a_network_of_features_gets_a_head_and_tasks_that_share_classes_one_each():
    strategy = crwn.CRWN(model=convolutional(), recipe=RECIPE, scenario="task", evaluator=evaluator())
    learn(strategy, styles())
    model, x = strategy.model.eval(), photographs()[0][:2]
    assert model(x, 0).shape == (2, 3) and not torch.equal(model(x, 0), model(x, 1))


def test_avalanches_network_learns_avalanches_benchmark():
    x, y = photographs(4)
    (data := TensorDataset(x, y)).targets = y.tolist()
    benchmark = nc_benchmark(data, data, 2, task_labels=False, seed=0)
    strategy = adopted("Replay", RECIPE.replace(epochs=8), SimpleMLP(2, 192, 32), mem_size=20)
    assert learn(strategy, benchmark)["final_accuracy"] > 0.7


def test_a_last_batch_of_one_does_not_break_a_batch_norm():
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.BatchNorm1d(4), nn.Linear(4, 6))
    crwn.CRWN(model=module, recipe=RECIPE.replace(batch_size=19), evaluator=None).train(
        stream().train_stream[0]
    )
    assert module[2].num_batches_tracked == 2


@pytest.mark.parametrize("name", ["avalanche/SlimResNet18", "torchvision/resnet18"])
def test_a_named_network_is_drawn_from_the_seed_and_loads_by_itself(name, tmp_path):
    model, other = (crwn.SharedNet((3, 32, 32), 5, backbone=name, seed=seed).eval() for seed in (0, 1))
    crwn.save(model, tmp_path)
    x = torch.rand(2, 3, 32, 32)
    assert (
        model(x).shape == (2, 5)
        and torch.equal(crwn.load(tmp_path)(x), model(x))
        and not same_state(model, other)
    )


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(crwn.CRWNError, match="makes heads of its own"):
        crwn.CRWN(model=MTSimpleMLP())
    with pytest.raises(crwn.CRWNError, match="Did you mean 'resnet18'"):
        crwn.SharedNet((3, 8, 8), backbone="torchvision/resnet19")
    with pytest.raises(crwn.CRWNError, match=r"cannot take inputs of shape \(3, 8, 8\)"):
        crwn.CRWN(model=SimpleMLP(), evaluator=None).train(stream().train_stream)
    with pytest.raises(crwn.CRWNError, match="FlyNet trains none of its own"):
        crwn.CRWN(model=crwn.FlyNet((3, 8, 8), 3), recipe=RECIPE.replace(head_lr=0.1)).train(
            styles().train_stream
        )


class Rates(SupervisedPlugin):
    def before_training_exp(self, strategy, **kwargs):
        self.seen = [*getattr(self, "seen", []), []]

    def before_update(self, strategy, **kwargs):
        self.seen[-1].append([group["lr"] for group in strategy.optimizer.param_groups])


@pytest.mark.parametrize(
    ("keys", "first", "later"),
    [
        (
            {"schedule": "cosine", "steps": 4},
            *[[(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]] * 2,
        ),
        (
            {"schedule": "step", "steps": 4, "milestones": [0.25, 0.75], "gamma": 0.5},
            *[[1, 0.5, 0.5, 0.25]] * 2,
        ),
        ({"steps": 2, "first_task_epochs": 1, "first_task_lr": 0.2}, [2, 2, 2], [1, 1]),
        ({"epochs": 1, "first_task_steps": 1}, [1], [1, 1, 1]),
    ],
)
def test_schedules_and_the_first_task(keys, first, later):
    recipe, rates = RECIPE.replace(head_lr=0.5, **keys), Rates()
    crwn.CRWN(model=classifier(), recipe=recipe, plugins=[rates], evaluator=None).train(stream().train_stream)
    for seen, factors in zip(rates.seen, (first, later, later), strict=True):
        assert seen == [pytest.approx([0.1 * factor, 0.5 * factor]) for factor in factors]


def test_on_the_same_batches_replay_gives_the_weights_of_plain_avalanche():
    batches, sizes = [], []

    class Record(SupervisedPlugin):
        def before_forward(self, strategy, **kwargs):
            batches.append([part.clone() for part in strategy.mbatch])

    class Repeat(SupervisedPlugin):
        def before_forward(self, strategy, **kwargs):
            sizes.append(len(strategy.mb_y))
            strategy.mbatch = batches[len(sizes) - 1]

    theirs, ours = classifier(), classifier()
    theirs[0][3].p = ours[0][3].p = 0  # each loop would draw its own dropout
    parts = {"optimizer": RECIPE.make_optimizer(theirs.parameters()), "criterion": RECIPE.criterion}
    Replay(
        model=theirs,
        mem_size=12,
        train_mb_size=8,
        train_epochs=2,
        evaluator=None,
        plugins=[Record()],
        **parts,
    ).train(stream().train_stream)
    strategy = adopted("Replay", RECIPE, ours, mem_size=12)
    strategy.plugins.append(Repeat())
    strategy.train(stream().train_stream)
    assert sizes == [len(batch[1]) for batch in batches] and same_state(ours, theirs)
