"""What a search tries, and when it gives a trial up."""

import math

import pytest

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.config import (
    Config,
    find_configs,
    read_config,
    shipped_names,
    with_values,
)
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.config.space import Range, read_space
from crwn_avalanche.experiments.tune.sampling import known_to, propose, pruning_bars
from crwn_avalanche.experiments.tune.search import Trial
from crwn_avalanche.experiments.tune.spaces import space_of
from crwn_avalanche.experiments.tune.trial import checks


def space(config, held=()):
    return space_of(config, complete(config), held)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_config_has_a_space_that_its_method_takes(name):
    config = read_config(find_configs(name)[0])
    found, completed = space(config), complete(config)
    assert bool(found) == (completed.model["name"] != "NCM")
    assert ("recipe.lr" in found) == (
        completed.strategy["name"] != "ClosedForm" or name.endswith(("adapted", "aper"))
    )
    for end in ("low", "high"):
        assert complete(with_values(config, {key: getattr(values, end) for key, values in found.items()}))


def test_a_default_space_lies_around_the_configs_values():
    config = Config(strategy={"name": "EWC", "ewc_lambda": 10}, recipe={"lr": 0.3})
    assert space(config) == {
        "recipe.lr": Range(0.001, 90, True),
        "strategy.ewc_lambda": Range(0.01, 1e4, True),
    }
    assert list(space(config, held=["recipe.lr"])) == ["strategy.ewc_lambda"]


def test_whole_bounds_give_whole_numbers_only_to_a_key_that_needs_them():
    bounds = {"low": 1, "high": 9}
    found = space(Config(search={"recipe": {"lr": bounds, "epochs": bounds}}))
    assert {key: values.whole for key, values in found.items()} == {"recipe.lr": False, "recipe.epochs": True}


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ({"lr": [1]}, "such as recipe.lr"),
        ({"data.step": [1]}, "would change the data"),
        ({"model.name": ["MLP"]}, "would change the method"),
        ({"recipe.lr": 0.1}, "a list of choices, or a range"),
        ({"recipe.lr": []}, "a list of choices, or a range"),
        ({"recipe.lr": [math.nan]}, "finite"),
        ({"recipe.lr": {"low": 1}}, "high must be a finite number"),
        ({"recipe.lr": {"low": 1, "hihg": 2}}, "Did you mean 'high'"),
        ({"recipe.lr": {"low": 2, "high": 1}}, "low below high"),
        ({"recipe.lr": {"low": 0, "high": 1, "log": True}}, "above 0 where log is true"),
        ({"recipe.lr": [1], "recipe": {"lr": [2]}}, "given twice"),
    ],
)
def test_a_malformed_space_is_refused(search, cause):
    with pytest.raises(CRWNError, match=cause):
        read_space(search)


def test_quoted_ends_of_a_range_are_numbers():
    search = {"recipe.lr": {"low": "1e-4", "high": "1", "log": "true"}}
    assert read_space(search) == {"recipe.lr": Range(0.0001, 1, True)}


def test_rounding_keeps_a_narrow_range_apart():
    assert Range(0.001, 10, True).rounded(0.123456) == 0.123
    assert len({Range(0.999, 0.9999).at(step / 10) for step in range(11)}) == 11


def searched(space, score, count, seed=0):
    trials = []
    while len(trials) < count and (values := propose(space, trials, seed)):
        trials.append(Trial(number=len(trials), values=values, state="complete", scores=[[1, score(values)]]))
    return trials


@pytest.mark.parametrize("peak", [0.008, 0.15, 100])
def test_trials_close_in_on_the_best_value(peak):
    def distance(values):
        return abs(math.log10(values["recipe.lr"] / peak))

    trials = searched({"recipe.lr": Range(1 / 300, 300.0, True)}, lambda values: -distance(values), 20)
    distances = [distance(trial.values) for trial in trials]
    assert min(distances) < math.log10(1.5) and sum(distances[7:]) / 13 < sum(distances[:7]) / 7


def test_a_finite_space_is_tried_once_and_in_full():
    trials = searched({"a": [[1], None, "x"], "b": Range(1, 4)}, lambda values: values["b"], 99)
    assert len(trials) == len({str(trial.values) for trial in trials}) == 12


def test_a_proposal_ignores_the_trials_that_may_still_be_running():
    rates = {"recipe.lr": Range(0.01, 100.0, True)}
    trials = searched(rates, lambda values: -abs(math.log(values["recipe.lr"])), 10)
    waiting = [t if t.number < known_to(10) else Trial(number=t.number, values=t.values) for t in trials]
    assert propose(rates, trials, 0) == propose(rates, waiting, 0) != propose(rates, trials, 1)


def test_the_bar_is_the_median_unless_the_best_trial_started_lower():
    def bars(*curves):
        return pruning_bars(
            [Trial(number=0, values={}, state="complete", scores=[[2, a], [4, b]]) for a, b in curves]
        )

    assert bars((0.9, 0.8)) == {}
    assert bars((0.9, 0.8), (0.7, 0.6), (0.2, 0.1)) == {2: pytest.approx(0.695)}
    assert bars((0.9, 0.3), (0.8, 0.4), (0.6, 0.5)) == {2: pytest.approx(0.595)}
    assert [sorted(checks(tasks)) for tasks in (1, 2, 5, 36)] == [[1], [2], [2, 5], [4, 9, 18, 36]]
