"""The pieces of an online stream add up to their experience."""

import copy
import itertools

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_continuous_linear_decay_stream, split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import forgetting_metrics
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import LRSchedulerPlugin, ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from support import blobs, evaluator, same_state

import crwn_avalanche as crwn
from crwn_avalanche import CRWN, MLP, CRWNError, DatasetTasks, FlyNet, Recipe

pytestmark = pytest.mark.filterwarnings("error:This state")

RECIPE = Recipe(optimizer="adam", lr=0.02, schedule="linear", warmup_steps=2, epochs=1, batch_size=8)
MODELS = {
    "flynet": lambda: FlyNet(12, 6),
    "supsup": lambda: crwn.SupSupNet(12, 6, width=8),
    "batch-ensemble": lambda: crwn.BatchEnsembleNet(12, 6, width=8),
    "mlp": lambda: MLP(12, 6, width=8),
}


def build(model="flynet", **options):
    model = MODELS[model]() if isinstance(model, str) else model
    return CRWN(**{"model": model, "recipe": RECIPE, "evaluator": evaluator(), **options})


def pieces(experiences, size=8, **options):
    """Each task of ``blobs`` has 48 training examples."""
    return list(split_online_stream(experiences, size, **{"shuffle": False, "seed": 0, **options}))


def measured(strategy):
    return strategy.evaluator.metrics[0].result()


class Rates(SupervisedPlugin):
    def __init__(self):
        self.seen = []

    def before_update(self, strategy, **kwargs):
        self.seen.append(strategy.optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(("size", "boundaries"), [(8, True), (32, False)])
@pytest.mark.parametrize("model", MODELS)
def test_the_same_batches_teach_and_measure_the_same(model, size, boundaries):
    benchmark = blobs()
    whole, online = (build(model, evaluator=evaluator(forgetting_metrics(stream=True))) for _ in range(2))
    for experience in benchmark.train_stream:
        whole.train(experience, shuffle=False)
        for piece in pieces([experience], size, access_task_boundaries=boundaries):
            if piece.current_experience == 1:
                online.eval(benchmark.test_stream[0])
            online.train(piece, shuffle=False)
        expected, got = whole.eval(benchmark.test_stream), online.eval(benchmark.test_stream)
        assert got == pytest.approx(expected)
    assert same_state(online.model, whole.model) and online.model.metadata == whole.model.metadata
    assert measured(online) == measured(whole) and None not in [*measured(online).values()][:4]
    assert online.evaluator.get_all_metrics()["loss/train"][0] == [1, 2, 3]
    assert not online.model.held_parameters and online.memory_bytes() == whole.memory_bytes()


@pytest.mark.parametrize("labelled", [False, True])
def test_the_router_has_seen_the_pieces_so_far_and_no_more(labelled):
    benchmark = blobs(return_task_id=labelled)
    whole, online, half = (build(router=True) for _ in range(3))
    whole.train(benchmark.train_stream, shuffle=False)
    stream = pieces(benchmark.train_stream)
    online.train(stream[:3], shuffle=False)
    task = benchmark.data.train[0]
    half.model.router.fit_task(half.model, 0, [(task.inputs(torch.arange(24)), task.targets[:24])])
    assert same_state(online.model.router, half.model.router)
    online.train(stream[3:], shuffle=False)
    x = task.inputs(torch.arange(8))
    assert torch.equal(online.model(x), whole.model(x)) and same_state(online.model, whole.model)


def scheduled(**options):
    model, rates = MLP(12, 6, width=8), Rates()
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 8, momentum=0.5)
    plugin = LRSchedulerPlugin(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), **options)
    recipe = Recipe(epochs=2, batch_size=16)
    return build(model, recipe=recipe, optimizer=optimizer, plugins=[plugin, rates]), rates.seen


@pytest.mark.parametrize("only", [{}, {"first_exp_only": True}, {"first_epoch_only": True}])
@pytest.mark.parametrize("granularity", ["epoch", "iteration"])
def test_a_scheduler_runs_over_the_experience(granularity, only):
    (whole, expected), (online, rates) = (scheduled(step_granularity=granularity, **only) for _ in range(2))
    whole.train(blobs().train_stream[:2])
    online.train(pieces(blobs().train_stream[:2], 16))
    assert rates == expected and len(set(rates)) > 1


def test_a_new_experience_starts_afresh_even_if_the_last_was_broken_off():
    (strategy, rates), stream = scheduled(step_granularity="iteration"), blobs().train_stream
    strategy.train(pieces(stream[:1], 16)[:2] + pieces(stream[1:2], 16)[:1])
    assert rates == [1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 8, 1 / 16]


@pytest.mark.parametrize(("steps", "size", "taken"), [(20, 20, 20), (20, 8, 20), (3, 8, 6)])
def test_a_budget_in_steps_is_shared_and_no_piece_is_passed_over(steps, size, taken):
    strategy = build(recipe=Recipe(lr=1, schedule="linear", steps=steps), plugins=[rates := Rates()])
    strategy.train(pieces(blobs().train_stream[:1], size))
    assert rates.seen == pytest.approx([1 - step / taken for step in range(taken)])


def test_pieces_of_several_tasks_may_take_turns():
    in_order, in_turns = build(router=True), build(router=True)
    stream = pieces(blobs().train_stream[:2])
    in_order.train(stream)
    in_turns.train(itertools.chain(*zip(stream[:6], stream[6:], strict=True)))
    assert same_state(in_turns.model, in_order.model)
    assert in_turns.evaluator.metrics[0].order == [0, 1]


def replaying():
    return build("mlp", plugins=[ReplayPlugin(12, storage_policy=ReservoirSamplingBuffer(12))])


@pytest.mark.parametrize(
    "make", [lambda: build(router=True), lambda: build("supsup"), replaying, lambda: scheduled()[0]]
)
def test_a_run_resumes_between_two_pieces(make, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "crwn_avalanche.models.routing.density.CHUNK", 20
    )  # so that some examples are in the sums
    unbroken, first, second = (make() for _ in range(3))
    unbroken.train(pieces(blobs().train_stream, shuffle=True))
    first.train(pieces(blobs().train_stream, shuffle=True)[:10])
    first.save(tmp_path)
    assert same_state(crwn.load(tmp_path), first.model)
    second.train(pieces(blobs().train_stream, shuffle=True)[second.resume(tmp_path) :])
    assert same_state(second.model, unbroken.model)
    assert second.eval(blobs().test_stream) == unbroken.eval(blobs().test_stream)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("bad", [0, 3])
def test_a_refused_piece_costs_nothing_that_came_before(monkeypatch, bad, deferred):
    monkeypatch.setattr("crwn_avalanche.models.guard._immediate", lambda tensor: not deferred)

    class Spoil(SupervisedPlugin):
        on = False

        def before_forward(self, strategy, **kwargs):
            if self.on:
                strategy.mbatch[0] = strategy.mb_x * torch.nan

    stream, spoil = pieces(blobs().train_stream[:1]), Spoil()
    clean, strategy = build("mlp", router=True), build("mlp", router=True, plugins=[spoil])
    clean.train(stream)
    strategy.train(stream[:bad])
    before, spoil.on = copy.deepcopy(strategy.model.state_dict()), True
    with pytest.raises(CRWNError, match="NaN"):
        strategy.train(stream[bad])
    assert same_state(strategy.model, before)
    spoil.on = False
    strategy.train(stream[bad:])
    assert same_state(strategy.model, clean.model)


@pytest.mark.parametrize(("model", "labelled"), [("flynet", True), ("supsup", True), ("mlp", False)])
def test_a_stream_without_boundaries_has_one_schedule(model, labelled):
    benchmark, rates = blobs(return_task_id=labelled), Rates()
    strategy = build(model, recipe=RECIPE.replace(warmup_steps=0), plugins=[rates])
    strategy.train(split_continuous_linear_decay_stream(benchmark.train_stream, 8, 6, 4, True))
    assert rates.seen == pytest.approx([0.02 * (1 - step / 18) for step in range(18)])
    strategy.eval(benchmark.test_stream)
    assert measured(strategy)["mean_accuracy"] == pytest.approx(
        sum(measured(strategy)["accuracy_matrix"][2]) / 3
    )
    assert strategy.model.task_labels == ([0, 1, 2] if labelled else [0])
    assert model != "supsup" or all(hasattr(task, "bits0") for task in strategy.model.tasks.values())


def test_evaluation_after_every_piece_and_of_a_test_set_in_pieces():
    benchmark, strategy = blobs(), build(eval_every=1, router=True)
    strategy.train(pieces(benchmark.train_stream[:2], 24), eval_streams=[benchmark.test_stream])
    during = measured(strategy)
    strategy.evaluator.metrics[0].accuracy.pop(2)
    strategy.eval(pieces(benchmark.test_stream, 5))
    assert measured(strategy) == during and during["forgetting"] is not None


def test_a_score_from_between_two_pieces_does_not_pass_for_the_tasks():
    benchmark, strategy = blobs(), build()
    first, last = pieces(benchmark.train_stream[:1], 24)
    strategy.train(first)
    assert "accuracy/mean" in strategy.eval(benchmark.test_stream)
    strategy.train(last)
    assert measured(strategy)["mean_accuracy"] is None


def test_classes_are_matched_by_name_in_pieces_too():
    x, y = torch.randn(40, 12, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 2
    whole, online = build("mlp"), build("mlp")
    for names in (["cat", "dog"], ["dog", "eel"]):
        stream = DatasetTasks([(x, y)], class_names=names).train_stream
        whole.train(stream, shuffle=False)
        online.train(pieces(stream), shuffle=False)
    assert same_state(online.model, whole.model) and online.model.catalog.common_names == [
        "cat",
        "dog",
        "eel",
    ]


def test_an_observer_hears_of_each_experience_once():
    class Observer(SupervisedPlugin):
        observer = True

        def after_training_exp(self, strategy, **kwargs):
            heard.append((strategy.experience.current_experience, len(strategy.experience.dataset)))

    heard = []
    build(plugins=[Observer()]).train(pieces(blobs().train_stream))
    assert heard == [(0, 48), (1, 48), (2, 48)]


def test_task_metrics_follow_pieces_in_avalanches_own_strategy():
    model, benchmark = SimpleMLP(6, 12, hidden_size=8), blobs()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    strategy = Naive(
        model=model, optimizer=optimizer, train_mb_size=8, eval_mb_size=16, evaluator=evaluator()
    )
    for experience in benchmark.train_stream[:2]:
        strategy.train(pieces([experience]))
        strategy.eval(benchmark.test_stream)
    first, second = measured(strategy)["accuracy_matrix"]
    assert measured(strategy)["forgetting"] == first[0] - second[0]


def test_joint_training_refuses_pieces():
    with pytest.raises(CRWNError, match="online stream"):
        crwn.MTL(model=MLP(12, 6), joint=True, evaluator=None).train(pieces(blobs().train_stream))


def test_a_closed_form_model_ends_where_the_whole_experiences_take_it():
    whole, online = (crwn.ClosedForm(model=crwn.SLDA(12, 6), evaluator=evaluator()) for _ in range(2))
    whole.train(blobs().train_stream)
    online.train(pieces(blobs().train_stream, 10))
    x = blobs().data.test[1].inputs(torch.arange(12))
    torch.testing.assert_close(online.model(x, 1), whole.model(x, 1), atol=1e-3, rtol=1e-3)
