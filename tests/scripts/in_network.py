"""A ModulatedNet, run on two processes by test_in_network.py. Usage: in_network.py OUT"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from networks import convolutional, styles
from support import evaluator, learn

import crwn_avalanche as crwn


def run(**hardware):
    benchmark = styles(own_classes=True, augment="RandomHorizontalFlip")
    model = crwn.ModulatedNet(
        benchmark.input_shape, benchmark.n_classes, network=convolutional(), gain_storage="float16"
    )
    strategy = crwn.CRWN(model=model, router=True, train_mb_size=8, evaluator=evaluator(), **hardware)
    return {"scores": learn(strategy, benchmark), "mode": strategy.parallel, "state": model.state_dict()}


if __name__ == "__main__":
    outcome = run(devices=2)
    torch.save(outcome, Path(sys.argv[1]) / f"rank-{torch.distributed.get_rank()}.pt")
