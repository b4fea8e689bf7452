"""What known contexts give a new rotation: from 10 labelled images, and as the start of training.

    python tests/benchmarks/transfer.py RUN --data_root data

RUN is a run of local-10d, or of router, whose contexts are the same. Every third task stays known.
"""

import argparse
import copy
import statistics

import torch

import crwn_avalanche as crwn

ANGLES = (15, 75, 135, 195, 255, 315)  # midway between known ones, which is the hardest place
NEW = 99


def everything(task):
    return task.inputs(torch.arange(len(task))), task.targets


@torch.no_grad()
def score_and_forget(model, test):
    accuracy = (model(test[0], NEW).argmax(1) == test[1]).double().mean().item()
    model.remove_task(NEW)
    return accuracy


def train_fresh(model, x, y, steps=100):
    model.add_task(NEW)
    optimizer = model.default_recipe.make_optimizer(model.task_parameters(NEW))
    for _ in range(steps):
        optimizer.zero_grad()
        model.default_recipe.criterion(model(x, NEW), y).backward()
        optimizer.step()


def few_examples(model, root, draws):
    data = crwn.RotationMNIST(angles=ANGLES, dataset_root=root).data
    generator, scores = torch.Generator().manual_seed(0), {}
    for angle, train, test in zip(ANGLES, data.train, map(everything, data.test), strict=True):
        before, after = (angle - 15) // 10, (angle + 15) // 10 % 36
        for name, weights in {"one neighbour": {before: 1}, "both": {before: 0.5, after: 0.5}}.items():
            crwn.add_blend(model, NEW, weights)
            scores.setdefault(f"no images, {name}", []).append(score_and_forget(model, test))
        for _ in range(draws):
            rows = torch.randperm(len(train), generator=generator)[:10]
            x, y = train.inputs(rows), train.targets[rows]
            crwn.add_blend(model, NEW, crwn.fit_blend(model, x, y))
            scores.setdefault("10 images, fitted blend", []).append(score_and_forget(model, test))
            train_fresh(model, x, y)
            scores.setdefault("10 images, fresh context", []).append(score_and_forget(model, test))
    for name, values in scores.items():
        print(f"{name:26}{100 * statistics.fmean(values):6.2f} ± {100 * statistics.stdev(values):.2f}")


def warm_start(known, root):
    benchmark = crwn.RotationMNIST(angles=[0, ANGLES[2]], dataset_root=root)  # the label 1 is free
    x, y = everything(benchmark.data.test[1])
    for steps in (10, 100, 1407):
        for name, plugins in {"zero": [], "blend": [crwn.BlendPlugin()]}.items():
            model = copy.deepcopy(known)
            strategy = crwn.CRWN(model=model, train_steps=steps, plugins=plugins, evaluator=None)
            strategy.train(benchmark.train_stream[1])
            with torch.no_grad():
                accuracy = (model(x, 1).argmax(1) == y).double().mean()
            print(f"{ANGLES[2]}°, {steps:4} steps from {name:6}{100 * accuracy:6.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--data_root", required=True)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = crwn.load(arguments.run)
    model.router = None
    for label in model.task_labels:
        if label % 3:
            model.remove_task(label)
    few_examples(model, arguments.data_root, arguments.draws)
    warm_start(model, arguments.data_root)


if __name__ == "__main__":
    main()
