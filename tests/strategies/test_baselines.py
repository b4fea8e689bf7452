"""Avalanche's strategies on our loop: each does what it should, and resumes."""

import functools

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import SynapticIntelligencePlugin
from support import BASELINES, adopted, blobs, evaluator, learn, same_state
from torch.utils.data import TensorDataset

from crwn_avalanche import CRWN, MLP, CRWNError, DatasetTasks, ICaRL, ICaRLNet, Recipe, load
from crwn_avalanche.avalanche.strategies.icarl import herd

pytestmark = pytest.mark.filterwarnings("error:This state", "error:A run of")


@pytest.mark.parametrize("name", BASELINES)
def test_a_resumed_baseline_equals_an_unbroken_one(name, tmp_path):
    benchmark = blobs(return_task_id=False)
    unbroken, first, second = (adopted(name, **BASELINES[name]) for _ in range(3))
    expected = learn(unbroken, benchmark)
    learn(first, benchmark, stop=2)
    first.save(tmp_path)
    assert second.resume(tmp_path) == 2
    assert learn(second, benchmark, 2) == expected
    assert same_state(second.model, unbroken.model)


def test_cumulative_stores_no_examples_and_has_the_steps_of_all_its_tasks(tmp_path):
    strategy = adopted("Cumulative", Recipe(steps=5))
    learn(strategy, blobs(return_task_id=False))
    strategy.save(tmp_path)
    assert strategy.clock.train_iterations == 5 + 10 + 15
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_der_keeps_its_default_replay_batch_and_our_budget():
    strategy = adopted("DER", Recipe(steps=5, batch_size=16))
    learn(strategy, blobs(return_task_id=False))
    assert (strategy.batch_size_mem, strategy.clock.train_iterations) == (16, 15)


def test_synaptic_intelligence_weighs_by_the_path_that_the_weights_took():
    model, plugin = MLP(12, 6, width=8), SynapticIntelligencePlugin(1.0, eps=10.0)
    start, recipe = model.weights.layer0.detach().clone(), Recipe(optimizer="sgd", lr=0.1, steps=1)
    strategy = CRWN(model=model, recipe=recipe, plugins=[plugin], evaluator=None)
    strategy.train(blobs(return_task_id=False).train_stream[0])
    moved = (model.weights.layer0.detach() - start).flatten()
    expected = (moved**2 / 0.1 / (moved**2 + 10.0)).clamp(max=0.001)  # one step of SGD is -0.1 × the gradient
    assert expected.max() > 0
    torch.testing.assert_close(plugin.ewc_data[1]["weights.layer0"].data, expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("AR1", "network of a class of its own"), ("JointTraining", "mtl-joint"), ("PackNet", "of its own")],
)
def test_what_cannot_work_is_refused_before_it_is_built(name, reason):
    with pytest.raises(CRWNError, match=reason):
        adopted(name)


def test_a_strategy_that_fails_inside_avalanche_names_its_failure():
    strategy = adopted("CWRStar", cwr_layer_name=None)
    with pytest.raises(CRWNError, match="fc layer"):
        strategy.train(blobs(return_task_id=False).train_stream[0])


def test_a_method_of_avalanches_that_lost_state_is_not_resumed(tmp_path):
    strategy = adopted("Replay", mem_size=20)
    strategy.train(blobs().train_stream[0])
    strategy.plugins[0].batches = iter([1, 2])
    with pytest.warns(UserWarning, match="could not be saved"):
        strategy.save(tmp_path)
    with pytest.raises(CRWNError, match=r"lacks state that training needs: ReplayPlugin\.batches"):
        adopted("Replay", mem_size=20).resume(tmp_path)


def test_replay_of_random_transforms_says_first_that_it_cannot_resume(tmp_path):
    data = TensorDataset(torch.randn(60, 12), torch.arange(60) % 6)
    benchmark = nc_benchmark(data, data, 3, False, train_transform=lambda x: x + torch.rand(12), seed=0)
    strategy = adopted("Replay", mem_size=20)
    with pytest.warns(UserWarning, match="cannot be resumed: it replays examples with random transforms"):
        strategy.train(benchmark.train_stream[0])
    with pytest.warns(UserWarning, match="could not be saved"):
        strategy.save(tmp_path)
    with pytest.raises(CRWNError, match="lacks examples to replay"):
        adopted("Replay", mem_size=20).resume(tmp_path)


LONG = Recipe(optimizer="adam", lr=0.02, steps=40, batch_size=8)


def same_classes():
    x = torch.randn(3, 60, 12, generator=torch.Generator().manual_seed(0))
    return DatasetTasks([(part, torch.arange(60) % 2) for part in x])


@functools.cache
def naive_accuracy():
    return learn(adopted("Naive", LONG), blobs(return_task_id=False))["final_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Cumulative", "Replay", "DER", "AGEM", "MIR", "ICaRL"])
def test_replay_keeps_old_classes_that_naive_loses(name):
    benchmark = blobs(return_task_id=False)
    if name == "ICaRL":
        strategy = ICaRL(model=ICaRLNet(12, 6, width=16), recipe=LONG, memory_size=20, evaluator=evaluator())
    else:
        strategy = adopted(name, LONG, **BASELINES[name])
    assert learn(strategy, benchmark)["final_accuracy"] > naive_accuracy() + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("EWC", {"ewc_lambda": 1e4}),
        ("SynapticIntelligence", {"si_lambda": 3000.0}),
        ("LwF", {"alpha": 5.0, "temperature": 2.0}),
        ("DER", {"mem_size": 20}),
    ],
)
def test_a_penalty_keeps_the_first_tasks_answers_nearer_than_naive(name, arguments, labelled):
    gentle = LONG.replace(lr=0.004)  # a task that is fitted perfectly leaves EWC no gradient to weigh by
    benchmark, drifts = blobs(return_task_id=labelled), []
    x = benchmark.data.train[0 if name != "LwF" else 1].inputs(torch.arange(40))
    for strategy in (adopted(name, gentle, **arguments), adopted("Naive", gentle)):
        strategy.train(benchmark.train_stream[0])
        before = strategy.model(x, 0)[:, :2].diff()
        strategy.train(benchmark.train_stream[1])
        drifts.append((strategy.model(x, 0)[:, :2].diff() - before).norm())
    assert drifts[0] < 0.8 * drifts[1]


@pytest.mark.parametrize("name", ["Replay", "AGEM", "MIR", "SynapticIntelligence", "EWC", "LwF", "DER"])
def test_baselines_work_with_a_head_for_each_task(name):
    strategy = adopted(name, **BASELINES[name])
    strategy._asked_scenario = "task"
    learn(strategy, same_classes())
    assert [*strategy.model.task(2).state_dict()] == ["head"] and strategy.model.takes_task_labels


def test_mir_replays_even_where_all_tasks_share_their_classes():
    benchmark = same_classes()
    mir, plain = (adopted(name, **BASELINES[name]) for name in ("MIR", "Naive"))
    for strategy in (mir, plain):
        strategy.train(benchmark.train_stream)
    assert not same_state(mir.model, plain.model)


def test_icarl_herds_resumes_and_predicts_by_its_means_when_loaded(tmp_path):
    assert herd(torch.tensor([[0.0], [10.0], [4.0], [7.0]]), 3) == [2, 3, 0]
    benchmark = blobs(return_task_id=False)
    unbroken, first, second = (
        ICaRL(model=ICaRLNet(12, 6, width=16), train_steps=5, memory_size=20, evaluator=evaluator())
        for _ in range(3)
    )
    expected = learn(unbroken, benchmark)
    learn(first, benchmark, stop=2)
    first.save(tmp_path)
    assert learn(second, benchmark, second.resume(tmp_path)) == expected
    assert [len(kept) for kept in second.exemplars.values()] == [3] * 6
    second.save(tmp_path)
    model, x = load(tmp_path), benchmark.data.test[0].inputs(torch.arange(12))
    assert torch.equal(model(x).argmax(1), torch.cdist(model.embed(x), model.means).argmin(1))


def test_memory_counts_buffers_and_plugins_state():
    benchmark, weights, example = blobs(return_task_id=False), 4 * (12 * 16 + 16 * 16 + 16 * 6), 4 * 12 + 16
    sizes = {}
    for name in ("Naive", "Replay", "Cumulative", "EWC", "LwF", "DER"):
        learn(strategy := adopted(name, **BASELINES[name]), benchmark)
        sizes[name] = strategy.memory_bytes() - weights
    assert sizes == {
        "Naive": 0,
        "Replay": 20 * example,
        "Cumulative": 144 * example,
        "EWC": 3 * 2 * weights,
        "LwF": weights,
        "DER": 20 * (example + 4 * 6),
    }


def test_der_replays_a_buffer_that_is_smaller_than_a_batch():
    recipe, benchmark = LONG.replace(steps=4, batch_size=32), blobs(return_task_id=False)
    der, plain = (adopted(name, recipe, **BASELINES[name]) for name in ("DER", "Naive"))
    for strategy in (der, plain):
        strategy.train(benchmark.train_stream)
    assert der.batch_logits.shape == (20, 6) and der.batch_size_mem == 32
    assert not same_state(der.model, plain.model)
