"""Networks that learn, run on two processes by lit/test_new_classes.py. Usage: new_classes.py OUT"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from networks import Transformer, convolutional, photographs
from trainers import BARE

import crwn_avalanche as crwn


def run(devices):
    tasks = crwn.SplitClasses(photographs(4), 2, test=photographs(4, 3, seed=1), scenario="class")
    recipe, states = crwn.Recipe(optimizer="sgd", lr=0.05, epochs=1, batch_size=10), {}

    def adapted():
        return crwn.NCM((3, 8, 8), 4, backbone=Transformer(), adapt="gains", adapt_always=True, sample_size=0)

    for name, model in {
        "solved": adapted(),
        "prompts": crwn.CODAPrompt((3, 8, 8), 4, backbone=Transformer()),
    }.items():
        module = crwn.CRWNModule(model, recipe=recipe)
        crwn.fit_stream(module, crwn.StreamDataModule(tasks), devices=devices, **BARE)
        states[name] = model.state_dict()
    for name, cls, model in [("adapted", crwn.ClosedForm, adapted()), ("norms", crwn.CRWN, convolutional())]:
        strategy = cls(model=model, recipe=recipe, devices=devices, evaluator=None)
        strategy.train(tasks.train_stream)
        states[name] = strategy.model.state_dict()
    return states


if __name__ == "__main__":
    outcome = run(2)
    torch.save(outcome, Path(sys.argv[1]) / f"rank-{torch.distributed.get_rank()}.pt")
