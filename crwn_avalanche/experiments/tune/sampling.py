"""Sampling a trial's values, and the thresholds for pruning it.

Both depend only on the seed and on the trials that a trial may know, which are all but the last few before it.
So those few can run beside it, and a search takes one course with any number of jobs, stopped or not.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState, create_trial
from scipy.stats import qmc

from crwn_avalanche._utils.seeding import derive_seed
from crwn_avalanche.experiments.config.space import Range, Space
from crwn_avalanche.experiments.tune.search import Trial, best_of

_SPREAD_TRIALS = 7  # which Sobol's points put at each eighth of every range
_MARGIN = 0.005  # of accuracy, so that noise does not prune a trial


def known_to(number: int) -> int:
    """Return how many trials must have ended before this one starts. Four run at once, and more in a long search."""
    return max(0, number - max(3, number // 4))


def propose(space: Space, earlier: Sequence[Trial], seed: int) -> dict[str, Any] | None:
    """Return values that no ``earlier`` trial has, or None if the space seems to be exhausted."""
    tried = [trial.values for trial in earlier]
    candidates = _spread(space, len(earlier))
    if len(earlier) >= _SPREAD_TRIALS:
        candidates = itertools.chain(_promising(space, earlier, seed), candidates)
    return next((values for values in candidates if values not in tried), None)


def _spread(space: Space, skipped: int) -> Iterator[dict[str, Any]]:
    """Yield Sobol points, which cover the space evenly where a few random ones could miss whole decades."""
    points = qmc.Sobol(len(space), scramble=False).fast_forward(1 + skipped)
    for _ in range(4096):
        shares = points.random(1)[0].tolist()
        yield {
            key: values.at(share) if isinstance(values, Range) else values[int(share * len(values))]
            for (key, values), share in zip(space.items(), shares, strict=True)
        }


def _promising(space: Space, earlier: Sequence[Trial], seed: int) -> Iterator[dict[str, Any]]:
    """Yield samples of Optuna's tree-structured Parzen estimator. Choices go by index, as they may be lists.

    The study is built for each proposal. A lasting one would show the sampler whichever trials happen to have
    ended, and could neither take back a repeated sample nor run a failed trial again.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    kinds = {key: _distribution(values) for key, values in space.items()}
    sampler = optuna.samplers.TPESampler(
        seed=derive_seed(seed, "trial", len(earlier)) % 2**32,
        n_startup_trials=1,
        multivariate=True,
        constant_liar=True,
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in earlier:
        if all(trial.values[key] in values for key, values in space.items()):
            params = {
                key: trial.values[key] if isinstance(values, Range) else values.index(trial.values[key])
                for key, values in space.items()
            }
            outcome = (
                _outcome(trial) if trial.number < known_to(len(earlier)) else {"state": TrialState.RUNNING}
            )
            study.add_trial(create_trial(params=params, distributions=kinds, **outcome))
    for _ in range(8):
        params = study.ask(kinds).params
        yield {
            key: values.rounded(params[key]) if isinstance(values, Range) else values[params[key]]
            for key, values in space.items()
        }


def _distribution(values: Range | list[Any]) -> distributions.BaseDistribution:
    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(range(len(values)))
    if values.whole:
        return distributions.IntDistribution(int(values.low), int(values.high), log=values.log)
    return distributions.FloatDistribution(values.low, values.high, log=values.log)


def _outcome(trial: Trial) -> dict[str, Any]:
    """Describe a finished trial to Optuna. A failure counts as the worst score, or diverging rates would recur."""
    if trial.state == "pruned":
        return {"state": TrialState.PRUNED, "intermediate_values": dict(map(tuple, trial.scores))}
    if trial.state == "failed":
        return {"state": TrialState.PRUNED}
    return {"value": trial.accuracy}


def pruning_bars(known: list[Trial]) -> dict[int, float]:
    """Return the accuracy below which a trial is pruned, by the number of tasks learned.

    That is the median of the complete trials, unless the best of them was lower at that point: a method that
    forgets little often starts slowly. Optuna's pruners take a trial's best score so far, which on a stream is
    mostly its first, and so cannot see it forget.
    """
    curves = [dict(map(tuple, trial.scores)) for trial in known if trial.state == "complete"]
    if (best := best_of(known)) is None or len(curves) < 2:
        return {}
    return {
        tasks: min(score, statistics.median(curve.get(tasks, 0) for curve in curves)) - _MARGIN
        for tasks, score in best.scores[:-1]
    }
