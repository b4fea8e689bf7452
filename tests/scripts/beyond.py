"""The methods past the paper, run on two processes by test_parallel_beyond.py. Usage: beyond.py DATA OUT"""

import sys
from pathlib import Path

import torch
from avalanche.training.plugins import EvaluationPlugin

import crwn_avalanche as ca

SGD = ca.Recipe(optimizer="sgd", lr=1.0, steps=4)


def run(root, **hardware):
    rotations, digits = ca.RotationMNIST(3, dataset_root=root), ca.SplitDigits(dataset_root=root)
    options = {"evaluator": lambda: EvaluationPlugin(ca.TaskMetrics(), loggers=[]), **hardware}
    pooled, local = (ca.FlyNet(encoder=name, units=300) for name in ("pooled", "local"))
    solved = ca.ClosedFormNet(num_classes=2, units=600)
    outcomes = {}
    for name, strategy, benchmark in [
        ("pooled", ca.CRWN(model=pooled, router=True, train_steps=4, **options), rotations),
        ("blend", ca.CRWN(model=local, recipe=SGD, plugins=[ca.BlendPlugin()], **options), rotations),
        # The first experience ends in a batch of one, which leaves a process without a share.
        (
            "solved",
            ca.ClosedForm(model=solved, train_mb_size=len(digits.data.train[0]) - 1, **options),
            digits,
        ),
    ]:
        strategy.train(benchmark.train_stream)
        strategy.eval(benchmark.test_stream)
        outcomes[name] = {"mode": strategy.parallel, "state": strategy.model.state_dict()}
        outcomes[name]["scores"] = strategy.evaluator.metrics[0].result()
    return outcomes


if __name__ == "__main__":
    outcomes = run(sys.argv[1], devices=2)
    torch.save(outcomes, Path(sys.argv[2]) / f"rank-{torch.distributed.get_rank()}.pt")
