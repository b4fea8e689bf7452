"""Few-shot, long-tailed and blurry streams."""

import numpy as np
import pytest
import torch
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from hypothesis import given
from hypothesis import strategies as st

import crwn_avalanche as crwn


def source(sizes, start=0):
    """Each example is its own number."""
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return (start + torch.arange(len(y), dtype=torch.float32))[:, None].repeat(1, 2), y


def split(sizes, *arguments, **keys):
    return crwn.SplitClasses(source(sizes), *arguments, test=source([2] * len(sizes), 10**6), **keys)


def numbers(tasks):
    return [task.inputs(torch.arange(len(task)))[:, 0].long().tolist() for task in tasks]


def counts(benchmark):
    return torch.cat([task.targets for task in benchmark.data.train]).bincount().tolist()


KEYS = st.one_of(
    st.fixed_dictionaries({"shots": st.integers(1, 4), "first_task": st.just(4)}),
    st.fixed_dictionaries({"imbalance": st.floats(0.3, 0.9), "shuffle_ranks": st.booleans()}),
    st.fixed_dictionaries({"blurry": st.floats(0, 0.7), "disjoint": st.floats(0, 0.9)}),
    st.fixed_dictionaries({"train_per_class": st.integers(1, 12)}),
)


@given(
    st.lists(st.integers(8, 20), min_size=8, max_size=12),
    st.integers(2, 4),
    KEYS,
    st.integers(0, 99),
    st.booleans(),
)
def test_no_example_is_lost_doubled_relabelled_or_leaked(sizes, tasks, keys, seed, validates):
    data = split(sizes, tasks, order_seed="seed", seed=seed, validation_size=0.2 * validates, **keys).data
    train, test, valid = (
        [n for task in numbers(part or []) for n in task] for part in (data.train, data.test, data.valid)
    )
    assert len({*train, *valid}) == len(train) + len(valid) and max(train) < sum(sizes)
    assert sorted(test) == [10**6 + n for n in range(2 * len(sizes))]
    labels = torch.cat([task.targets for task in data.train])
    assert torch.equal(source(sizes)[1][train], labels) and len(labels.unique()) == len(sizes)
    assert "blurry" not in keys or len(train) + len(valid) == sum(sizes)


def test_few_shot_sessions_are_those_of_tao_et_al():
    benchmark = split([20] * 100, first_task=60, increment=5, shots=5)
    sessions = [experience.classes_in_this_experience for experience in benchmark.train_stream]
    assert sessions == [[*range(60)], *([*range(start, start + 5)] for start in range(60, 100, 5))]
    assert counts(benchmark) == [20] * 60 + [5] * 40


def test_a_long_tail_has_the_counts_of_liu_et_al():
    ordered, shuffled = (
        split([500] * 100, 10, imbalance=0.01, order_seed=3, shuffle_ranks=s) for s in (False, True)
    )
    along = [counts(ordered)[label] for label in ordered.data.class_order]
    assert (along[:3], along[-2:], sum(along)) == ([500, 477, 455], [5, 5], 10_847)
    assert sorted(counts(shuffled)) == sorted(along) and counts(shuffled) != counts(ordered)


def test_a_blurry_stream_moves_a_tenth_of_half_the_classes():
    benchmark = split([50] * 100, 5, blurry=0.1)
    table = np.array([task.targets.bincount(minlength=100) for task in benchmark.data.train])
    assert ((table > 0).sum(0)[:50] == 1).all() and (table.sum(0) - table.max(0))[50:].sum() == 250
    assert [set(task.targets.tolist()) for task in benchmark.data.test] == [
        set(np.flatnonzero(row > 25)) for row in table
    ]
    assert len(set(table.sum(1))) > 1 and benchmark.data.scenario == "class"


@pytest.mark.parametrize("keys", [{"shots": 2}, {"imbalance": 0.2}, {"blurry": 0.3}])
def test_draws_follow_the_seed_unless_they_have_their_own(keys):
    def drawn(**seeds):
        return numbers(split([10] * 8, 2, **keys, **seeds).data.train)

    assert drawn(seed=1) == drawn(seed=1) == drawn(seed=2, draw_seed=1) != drawn(seed=2)


def test_avalanches_own_strategy_runs_on_a_stream_whose_tasks_all_have_every_class():
    benchmark, model = split([30] * 4, 2, blurry=0.4, disjoint=0), SimpleMLP(4, 2, 4)
    assert all(len(experience.classes_in_this_experience) == 4 for experience in benchmark.train_stream)
    theirs = Naive(model=model, optimizer=torch.optim.SGD(model.parameters(), 1e-6), train_mb_size=20)
    ours = crwn.ClosedForm(model=crwn.NCM(2, 4), evaluator=None)
    for strategy in (theirs, ours):
        strategy.train(benchmark.train_stream)
    assert theirs.clock.train_exp_counter == 2 and ours.scenario == "class"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"first_task": 10, "increment": 5, "shots": 5},
            "shots is 5, but the class '19' has only 3 .* 1 of 10",
        ),
        ({"first_task": 50, "increment": 10}, "first_task is 50 classes, but the data has only 20"),
        ({"increment": 3}, "20 classes do not divide into a first task of 3 and later ones of 3"),
        (
            {"increment": 5, "imbalance": 0.01},
            "largest class has 9 training examples, so 10 of the 20 classes",
        ),
        ({"increment": 5, "imbalance": 100}, "imbalance, the size of the rarest"),
        ({"n_experiences": 11, "blurry": 0.1}, "11 tasks, 10 disjoint classes and 10 blurry"),
        ({"n_experiences": 2, "blurry": 0.1, "scenario": "task"}, "has the scenario class"),
        ({"n_experiences": 2, "blurry": 0.1, "first_task": 5}, "random sizes"),
        ({"n_experiences": 2, "disjoint": 0.1}, "give blurry too"),
        ({"n_experiences": 1, "shots": 1}, "only one task"),
    ],
)
def test_what_the_data_cannot_serve_is_refused_with_its_numbers(keys, message):
    with pytest.raises(crwn.CRWNError, match=message):
        split([9] * 19 + [3], **keys)
