"""How fast an online stream of 10 examples a piece trains, as a share of the whole task's speed.

Both take the same batches of 10. They run in turns and are timed in process CPU time, so other programs
matter little. The time of Avalanche's cutting is included. Exits with 1 if the paper's model is below a third.

Usage: python tests/benchmarks/online.py
"""

import statistics
import sys
import time

from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training.plugins import EvaluationPlugin

import crwn_avalanche as crwn
from crwn_avalanche.avalanche.plugins import without_loggers

ROUNDS = 3
MODELS = {
    "FlyNet 10d": crwn.FlyNet,
    "FlyNet, 1,000 local units": lambda: crwn.FlyNet(units=1000, encoder="local"),
    "MLP": crwn.MLP,
}


def pieces(experience):
    return split_online_stream([experience], 10, seed=0, access_task_boundaries=True)


WAYS = {
    "whole": lambda strategy, experience: strategy.train(experience),
    "one call": lambda strategy, experience: strategy.train(pieces(experience)),
    "a call a piece": lambda strategy, experience: [strategy.train(piece) for piece in pieces(experience)],
}


def seconds(model, way, experience):
    with without_loggers():
        evaluator = EvaluationPlugin(crwn.TaskMetrics(), loggers=[])
    strategy = crwn.CRWN(model=model(), train_epochs=1, train_mb_size=10, evaluator=evaluator)
    start = time.process_time()
    way(strategy, experience)
    return time.process_time() - start


def main():
    experience = crwn.RotationMNIST(1, sample=True, validation_size=0.85).train_stream[0]
    shares = {}
    for name, model in MODELS.items():
        rounds = [{way: seconds(model, WAYS[way], experience) for way in WAYS} for _ in range(ROUNDS)]
        for way in [*WAYS][1:]:
            shares[name, way] = statistics.median(times["whole"] / times[way] for times in rounds)
            print(f"{name:28}{way:16}{shares[name, way]:.2f} of the whole task's speed")
    return min(share for (name, _), share in shares.items() if name == "FlyNet 10d") < 1 / 3


if __name__ == "__main__":
    sys.exit(main())
