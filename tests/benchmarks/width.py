"""What an image costs FlyNet 30d against 10d, in training and in evaluation. The aim is at most 3.3 times.

    python tests/benchmarks/width.py [--rounds 15]

The widths take turns and the median round counts, so that a busy moment falls on both alike.
"""

import argparse
import statistics
import time

import torch

from crwn_avalanche import FlyNet

BATCH, STEPS = 128, 20


def jobs(encoder, expansion):
    model = FlyNet(encoder=encoder, expansion=expansion)
    model.add_task(0)
    recipe = model.default_recipe
    optimizer = recipe.make_optimizer(model.task_parameters(0))

    def train(x, y):
        optimizer.zero_grad()
        recipe.criterion(model(x, 0), y).backward()
        optimizer.step()

    @torch.no_grad()
    def evaluate(x, y):
        return (model(x, 0).argmax(1) == y).sum()

    return {"training": train, "evaluation": evaluate}


def microseconds(job):
    batches = [(torch.randn(BATCH, 1, 28, 28), torch.randint(10, (BATCH,))) for _ in range(STEPS)]
    start = time.process_time()
    for x, y in batches:
        job(x, y)
    return (time.process_time() - start) / (STEPS * BATCH) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for encoder in ("paper", "local"):
        widths = jobs(encoder, 10), jobs(encoder, 30)
        for work in widths[0]:
            times = [[microseconds(width[work]) for width in widths] for _ in range(rounds + 1)][1:]
            narrow, wide = map(statistics.median, zip(*times, strict=True))
            print(f"{encoder:6}{work:11} 10d {narrow:5.1f} µs  30d {wide:5.1f} µs  ratio {wide / narrow:.2f}")


if __name__ == "__main__":
    main()
