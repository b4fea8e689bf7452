"""The strategies inside Avalanche, and the traps that it sets."""

import copy
import subprocess
import sys

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.classic import PermutedMNIST, SplitMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics, loss_metrics
from avalanche.logging import TensorboardLogger
from avalanche.models import SimpleMLP
from avalanche.training import Naive, Replay
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin, ReplayPlugin
from support import evaluator, learn, same_state, scalars
from torch.utils.data import TensorDataset

from crwn_avalanche import (
    CRWN,
    MLP,
    MTL,
    PSP,
    BatchEnsemble,
    CRWNError,
    FlyNet,
    Recipe,
    RotationMNIST,
    SupSup,
    SupSupNet,
)
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.strategies.adopted import adopt
from crwn_avalanche.data.batches import Batches
from crwn_avalanche.data.loading import KeptTask
from crwn_avalanche.models import guard
from crwn_avalanche.training import features


@pytest.fixture(scope="module")
def benchmark(tiny_root):
    return RotationMNIST(dataset_root=tiny_root, angles=[0, 90, 180])


def crwn(**options):
    budget = {} if "train_epochs" in options else {"train_steps": 12}
    return CRWN(**{"model": FlyNet(expansion=1), "evaluator": evaluator(), **budget, **options})


def tensors(x, y):
    return benchmark_from_datasets(train=[AvalancheDataset([TensorDataset(x, y)])]).train_stream[0]


class Watch(SupervisedPlugin):
    def __init__(self):
        self.rates, self.sizes = [], []

    def before_update(self, strategy, **kwargs):
        self.rates.append(strategy.optimizer.param_groups[0]["lr"])
        self.sizes.append(len(strategy.mb_x))


@pytest.mark.slow
def test_the_papers_recipe_on_real_mnist(mnist_root):
    results = learn(CRWN(evaluator=evaluator()), RotationMNIST(dataset_root=mnist_root, angles=[40]))
    assert results["mean_accuracy"] > 0.93


def test_avalanches_metrics_and_logger(benchmark, tmp_path):
    metrics = accuracy_metrics(minibatch=True, experience=True), forgetting_metrics(stream=True)
    plugin = evaluator(*metrics, loss_metrics(epoch=True))
    plugin.loggers = [TensorboardLogger(tmp_path)]
    results = learn(crwn(evaluator=plugin), benchmark)
    plugin.loggers[0].writer.flush()
    points = scalars(tmp_path)
    theirs = points["Top1_Acc_Exp/eval_phase/test_stream/Task001/Exp001"]
    assert [value for _, value in theirs] == pytest.approx([row[1] for row in results["accuracy_matrix"]])
    assert len(points["Top1_Acc_MB/train_phase/train_stream/Task002"]) == 12


def test_slicing_gives_the_examples_of_the_slow_loader(benchmark, monkeypatch):
    one, two = (experience.dataset for experience in benchmark.train_stream[:2])
    for dataset in (
        one,
        one.subset(range(9, 200, 3)),
        one.subset([5, 1, 3]).concat(two).subset([400, 2, 0, 7]),
    ):
        slow = batches_of(dataset.replace_current_transform_group(lambda x: x), 50, seed=1)
        fast = batches_of(dataset, 50, seed=1)
        assert isinstance(fast, Batches) and not isinstance(slow, Batches)
        for batch, expected in zip(fast, slow, strict=True):
            assert all(map(torch.equal, batch, expected))
    doubled = next(iter(batches_of(one.replace_current_transform_group(lambda x: 2 * x), 4)))[0]
    assert torch.equal(doubled, 2 * next(iter(batches_of(one, 4)))[0])
    monkeypatch.setattr(KeptTask, "__getitem__", None)
    assert learn(crwn(), benchmark)["mean_accuracy"] > 0.3


def test_batches_that_are_fetched_together_stay_apart(benchmark):
    dataset = benchmark.train_stream[1].dataset
    one_at_a_time = batches_of(dataset, 7, seed=1, lazy=True)
    for batch, expected in zip(batches_of(dataset, 7, seed=1), one_at_a_time, strict=True):
        assert all(map(torch.equal, batch, expected))
        assert torch.equal(batch.origin[1], expected.origin[1])
        for tensor in batch:  # as a plugin might
            tensor.fill_(9)
        assert batch.origin is None


def test_replay_is_sliced_too_and_learns_the_same(benchmark, monkeypatch):
    def run():
        strategy = PSP(model=MLP(width=8), plugins=[ReplayPlugin(30)], train_steps=7, evaluator=evaluator())
        strategy.train(benchmark.train_stream)
        return strategy.model

    with monkeypatch.context() as patch:
        patch.setattr(KeptTask, "__getitem__", None)
        fast = run()
    monkeypatch.setattr("crwn_avalanche.avalanche.strategies.base.sped_up", lambda loader, device: loader)
    assert same_state(fast, run())


def test_an_unseen_task_scores_at_chance_and_changes_nothing(benchmark):
    strategy = crwn()
    strategy.train(benchmark.train_stream[0])
    before = copy.deepcopy(strategy.model.state_dict())
    strategy.eval(benchmark.test_stream)
    assert same_state(strategy.model, before)
    assert strategy.evaluator.metrics[0].result()["accuracy_matrix"][0][1:] == pytest.approx(
        [0.1, 0.1], abs=0.04
    )


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.Adam(p, lr=0.01, weight_decay=0.1),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1),
    ],
)
def test_earlier_logits_stay_bit_identical(benchmark, make, replay):
    model, watch = FlyNet(expansion=1), Watch()
    plugins = [watch, *[ReplayPlugin(mem_size=16)] * replay]
    strategy = crwn(model=model, optimizer=make(model.parameters()), plugins=plugins, train_steps=3)
    x, logits = benchmark.data.test[0].inputs(torch.arange(16)), []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        logits.append(model(x, experience.task_label))
        assert all(torch.equal(model(x, label), old) for label, old in enumerate(logits))
    assert not torch.equal(model.task_vector(2), model.task_vector(2, initial=True))
    assert len(watch.sizes) == 9
    assert (watch.sizes[-1] > 128) == replay


def test_evaluation_and_global_seeds_change_nothing(benchmark):
    def run(evaluate, **options):
        torch.manual_seed(evaluate)
        strategy = crwn(plugins=[ReplayPlugin(mem_size=16)], train_steps=7, **options)
        learn(strategy, benchmark) if evaluate else strategy.train(benchmark.train_stream)
        return strategy.model

    assert same_state(run(True, eval_every=1), run(False))
    assert not same_state(run(False, seed=1), run(False))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["Top1_Acc_Exp", "Top1_Acc_Stream"])
@pytest.mark.parametrize("whole_stream", [False, True])
def test_early_stopping_watches_the_task_in_training(tiny_root, metric, whole_stream):
    benchmark = RotationMNIST(3, dataset_root=tiny_root, validation_size=0.2)
    plugin = evaluator(accuracy_metrics(experience=True, stream=True))
    stopping = EarlyStoppingPlugin(2, "valid_stream", metric)
    strategy = crwn(evaluator=plugin, plugins=[stopping], eval_every=1, train_epochs=100)
    strategy.eval(benchmark.valid_stream[::-1])
    for i, experience in enumerate(benchmark.train_stream):
        strategy.train(
            experience, eval_streams=[benchmark.valid_stream if whole_stream else benchmark.valid_stream[i]]
        )
        assert 2 < strategy.clock.train_exp_epochs < 100
    strategy.eval(benchmark.test_stream)
    assert min(plugin.metrics[0].result()["accuracy_matrix"][-1]) > 0.4


def test_what_was_not_measured_is_none_and_tags_are_stable(benchmark):
    strategy = crwn()
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    results = strategy.evaluator.metrics[0].result()
    assert results["mean_accuracy"] > 0.3
    assert results["forgetting"] is results["learning_accuracy"] is results["forward_transfer"] is None
    strategy = crwn()
    strategy.eval(benchmark.test_stream)
    assert learn(strategy, benchmark)["forward_transfer"] == 0
    curves = strategy.evaluator.get_all_metrics()
    assert (curves["accuracy/mean"][0], curves["forgetting"]) == ([1, 2, 3], ([2, 3], [0, 0]))


@pytest.mark.parametrize(
    ("cls", "forgets"),
    [(CRWN, False), (SupSup, False), (BatchEnsemble, False), (MTL, False), (PSP, True), (Naive, True)],
)
def test_forgetting_through_the_same_plugins(benchmark, cls, forgets):
    plugin, recipe = evaluator(forgetting_metrics(stream=True)), Recipe(lr=0.003, steps=12)
    if cls is Naive:
        model = MLP()
        naive = adopt(Naive, recipe=recipe, train_mb_size=None, train_epochs=None)
        strategy = naive(model=model, optimizer=recipe.make_optimizer(model.parameters()), evaluator=plugin)
    else:
        strategy = cls(recipe=recipe, evaluator=plugin)
    results = learn(strategy, benchmark)
    assert results["learning_accuracy"] > 0.25
    assert results["forgetting"] > 0 if forgets else results["forgetting"] == 0
    theirs = plugin.get_last_metrics()["StreamForgetting/eval_phase/test_stream"]
    assert theirs == pytest.approx(results["forgetting"]) == -results["backward_transfer"]


def test_joint_training_mixes_all_tasks(benchmark):
    strategy = MTL(joint=True, train_steps=15, evaluator=evaluator())
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream)
    assert strategy.clock.train_iterations == 45
    assert min(strategy.evaluator.metrics[0].result()["accuracy_matrix"][-1]) > 0.4


@pytest.mark.slow
def test_supsup_evaluates_without_task_labels(tiny_root):
    benchmark = RotationMNIST(dataset_root=tiny_root, angles=[0, 90])
    model = SupSupNet(extra_outputs=190)
    strategy = SupSup(model=model, train_steps=150, infer_task="batch", evaluator=evaluator())
    strategy.train(benchmark.train_stream)
    assert [model.infer_task(task.inputs(torch.arange(128))) for task in benchmark.data.test] == [0, 1]
    mislabelled = RotationMNIST(dataset_root=tiny_root, angles=[90, 0])
    strategy.eval(mislabelled.test_stream)
    assert strategy.evaluator.metrics[0].result()["mean_accuracy"] > 0.6


@pytest.mark.slow
def test_importing_is_quiet():
    done = subprocess.run([sys.executable, "-c", "from crwn_avalanche import CRWN"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_schedules(benchmark):
    model, watch = FlyNet(expansion=1), Watch()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    crwn(model=model, optimizer=optimizer, plugins=[scheduler, watch], train_steps=6).train(
        benchmark.train_stream[:2]
    )
    assert watch.rates == [1, 1, 1, 1, 1, 0.5] * 2
    recipe, watch = Recipe(lr=0.5, first_task_lr=0.25, schedule="linear"), Watch()
    crwn(recipe=recipe, plugins=[watch], train_steps=2).train(benchmark.train_stream[:2])
    assert watch.rates == [0.25, 0.125, 0.5, 0.25]


def test_a_plugin_can_change_the_loss_and_the_batch(benchmark):
    class Shrink(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            strategy.loss = strategy.loss + 100 * strategy.model.task(0).v.square().sum()

    class Relabel(SupervisedPlugin):
        def before_eval_forward(self, strategy, **kwargs):
            strategy.mb_task_id.fill_(9)

    plain, changed = crwn(), crwn(plugins=[Shrink(), Relabel()])
    learn(plain, benchmark, stop=1)
    learn(changed, benchmark, stop=1)
    assert changed.model.task(0).v.norm() < plain.model.task(0).v.norm() / 2
    assert len(set(changed.evaluator.metrics[0].result()["accuracy_matrix"][0])) == 1


def test_avalanches_benchmarks(tiny_root):
    split = SplitMNIST(2, return_task_id=True, dataset_root=tiny_root, seed=0)
    assert learn(crwn(train_steps=20), split)["mean_accuracy"] > 0.5
    strategy = crwn(train_steps=2, extend_tasks=True)
    strategy.train(PermutedMNIST(3, dataset_root=tiny_root, seed=0).train_stream)
    assert (strategy.model.task_labels, strategy.clock.train_iterations) == ([0], 6)


@pytest.mark.parametrize("cls", [Naive, Replay])
def test_avalanches_strategies_on_our_benchmark(benchmark, cls):
    model = SimpleMLP(hidden_size=32, drop_rate=0)
    torch.manual_seed(0)
    options = {"criterion": torch.nn.CrossEntropyLoss(), "train_mb_size": 16, "eval_mb_size": 128}
    strategy = cls(
        model=model, optimizer=torch.optim.Adam(model.parameters(), 0.005), evaluator=evaluator(), **options
    )
    assert learn(strategy, benchmark, stop=2)["learning_accuracy"] > 0.4


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_costly_encoder_sees_each_image_once(benchmark, monkeypatch, on_disk):
    monkeypatch.setattr(features, "machine_memory", lambda: 0 if on_disk else 2**40)
    seen, pool = [], torch.nn.AvgPool2d(2)
    pool.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    cached, plain = (crwn(model=FlyNet(expansion=1, backbone=pool), train_epochs=3) for _ in range(2))
    plain.model.costly_encoding = False
    seen.clear()
    fetched, fetch = [], KeptTask.inputs
    monkeypatch.setattr(KeptTask, "inputs", lambda task, rows: fetched.append(len(rows)) or fetch(task, rows))
    results = learn(cached, benchmark)
    probes, signatures = 2 * seen.count(2), 3 * 16  # a backbone is checked on 2 images, a task signed by 16
    assert sum(seen) - probes == sum(fetched) - signatures == 3 * (513 + 129)
    assert learn(plain, benchmark) == results


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "lr", "cause"),
    [
        (torch.ones(4, 8), torch.tensor([0, 1, 2, 3]), 0.1, "out of range"),
        (torch.ones(4, 8), torch.tensor([0, 1, -100, 1]), 0.1, "out of range"),
        (torch.ones(4, 8) / torch.arange(8) * 0, torch.tensor([0, 1, 2, 1]), 0.1, "input holds NaN"),
        (torch.eye(4, 8), torch.tensor([0, 1, 2, 1]), 1e30, "loss is NaN"),
        (torch.ones(0, 8), torch.zeros(0).long(), 0.1, "empty"),
    ],
)
def test_bad_data_is_named_and_leaves_no_task(monkeypatch, x, y, lr, cause, deferred):
    monkeypatch.setattr(guard, "_immediate", lambda tensor: not deferred)  # as on a GPU
    strategy = crwn(model=FlyNet(8, 3), recipe=Recipe(lr=lr))
    with pytest.raises(CRWNError, match=cause):
        strategy.train(tensors(x, y))
    assert strategy.model.task_labels == []


def test_plain_tensors_without_task_labels():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    strategy = crwn(
        model=FlyNet(8, 3), evaluator=EvaluationPlugin(accuracy_metrics(epoch=True)), train_epochs=200
    )
    strategy.train(tensors(x, y))
    assert (strategy.model(x).argmax(1) == y).float().mean() > 0.8


def test_bf16(benchmark):
    rough, exact = crwn(precision="bf16-mixed"), crwn()
    accuracies = [learn(strategy, benchmark, stop=1)["mean_accuracy"] for strategy in (rough, exact)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.05)
    assert not same_state(rough.model, exact.model)


def test_metrics_follow_experiences_that_come_out_of_order_or_again(benchmark):
    strategy = crwn(model=MLP(width=16))
    for position in (2, 0, 2):
        strategy.train(benchmark.train_stream[position])
        strategy.eval(benchmark.test_stream)
    result = strategy.evaluator.metrics[0].result()
    _, second, last = result["accuracy_matrix"]
    assert result["mean_accuracy"] == pytest.approx((last[0] + last[2]) / 2)
    assert result["learning_accuracy"] == pytest.approx((second[0] + last[2]) / 2)
    assert result["forgetting"] == pytest.approx(second[0] - last[0]) != 0


def test_one_device_and_several_cannot_both_be_asked_for():
    with pytest.raises(CRWNError, match="accelerator and devices"):
        CRWN(device="cuda", devices=2)


def test_a_model_without_tasks_says_why_it_cannot_train(tiny_root):
    from avalanche.training import Naive

    model = FlyNet(expansion=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    strategy = Naive(model=model, optimizer=optimizer, train_mb_size=128, evaluator=None)
    with pytest.raises(CRWNError, match="no task to train"):
        strategy.train(RotationMNIST(1, dataset_root=tiny_root).train_stream[0])


@pytest.mark.parametrize("labels", ["10°", ["10°", "20°"], 0.5])
def test_task_labels_are_numbers(labels):
    with pytest.raises(CRWNError, match="whole number"):
        FlyNet(expansion=1)(torch.zeros(2, 1, 28, 28), labels)
