"""Training speed, side by side: the strategies, bare tensor loops, and the direct way in Avalanche.

Usage: python tests/benchmarks/speed.py --data_root data [--accelerator cuda] [--release 9065777]

The contenders take turns, and the median of the rounds' ratios counts, so that a busy moment falls on both alike.
"""

import argparse
import contextlib
import gzip
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from avalanche.benchmarks.classic import RotatedMNIST
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from released import checkout, worker

import crwn_avalanche as ca
from crwn_avalanche._utils.torch_internals import skip_gpu_probe
from crwn_avalanche.data.sources.idx import find_idx_files
from crwn_avalanche.models.phases import start_training

BATCH = 128


def evaluator():
    accuracy = accuracy_metrics(epoch=True, experience=True, stream=True)
    return EvaluationPlugin(accuracy, forgetting_metrics(experience=True, stream=True), loggers=[])


def timed(action, *arguments):
    start = time.perf_counter()
    result = action(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def medians(rows):
    return map(statistics.median, zip(*rows, strict=True))


def bare_loop(model, label, x, y, steps):
    """Images that are already rotated and normalised, no checks, no metrics."""
    optimizer = model.default_recipe.make_optimizer(start_training(model, [label]))
    skip_gpu_probe(optimizer)
    task = model.task(label)
    for rows in torch.randint(len(y), (steps, BATCH), device=y.device):
        optimizer.zero_grad()
        F.cross_entropy(model.forward_task(x.index_select(0, rows), task), y[rows]).backward()
        optimizer.step()


class DenseFlyNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        model = ca.FlyNet()
        model.add_task(0)
        self.register_buffer("projection", model.projection())
        self.register_buffer("readout", model.readout)
        self.alpha, self.v = model.task(0).alpha, model.task(0).v

    def forward(self, x):
        return self.alpha * F.linear(self.v * F.linear(x.flatten(1), self.projection).relu(), self.readout)


class StopAfter:
    def __init__(self, steps):
        self.steps = steps

    def before_training_epoch(self, strategy, **kwargs):
        self.start = time.perf_counter()  # its long set-up for an experience is left out, in its favour

    def after_training_iteration(self, strategy, **kwargs):
        if strategy.clock.train_exp_iterations + 1 == self.steps:
            self.seconds = time.perf_counter() - self.start
            strategy.stop_training()


def direct_rate(experience, device, steps=40):
    model, stop = DenseFlyNet(), StopAfter(steps)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    options = {"train_mb_size": BATCH, "plugins": [stop], "evaluator": evaluator(), "device": device}
    Naive(model=model, optimizer=optimizer, **options).train(experience)
    return steps * BATCH / stop.seconds


def streams(root, tasks):
    """Ours and Avalanche's."""
    with tempfile.TemporaryDirectory() as unpacked:
        raw = Path(unpacked, "MNIST", "raw")
        raw.mkdir(parents=True)
        for name, path in find_idx_files(root).items():
            (raw / name).write_bytes(gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes())
        our_seconds, stream = timed(lambda: list(ca.RotationMNIST(dataset_root=unpacked).train_stream))
        angles = list(range(-170, 181, 10))[:tasks]
        their_seconds, theirs = timed(
            lambda: RotatedMNIST(tasks, rotations_list=angles, dataset_root=unpacked)
        )
    print(f"36 tasks built in {our_seconds:.2f} s; Avalanche builds {tasks} in {their_seconds:.1f} s")
    return stream, theirs.train_stream


def measure(args, stream, theirs, release):
    data, images, direct = stream[0].benchmark.data.train[4], args.steps * BATCH, []
    print(
        "| method | images/s | bare loop, images/s | time against the bare loop |\n| --- | --- | --- | --- |"
    )
    for cls in (getattr(ca, name) for name in args.methods):
        strategy = cls(evaluator=evaluator(), train_steps=args.steps, accelerator=args.accelerator)
        model = cls.default_model().to(strategy.device)
        x, y = data.inputs(torch.arange(len(data))).flatten(1).to(model.device), data.targets.to(model.device)
        rounds = []
        for task in range(args.rounds + 1):
            seconds = timed(strategy.train, stream[task])[0]
            bare_seconds = timed(bare_loop, model, task, x, y, args.steps)[0]
            rounds.append((images / seconds, images / bare_seconds, seconds / bare_seconds))
            if cls is ca.CRWN:
                old = [release("training_seconds", args.data_root, args.steps, task)] if release else []
                if task % 3 == 1:
                    slow = direct_rate(theirs[task % len(theirs)], strategy.device)
                    direct.append((slow, *(images / each / slow for each in (seconds, *old))))
        rate, bare_rate, ratio = medians(rounds[1:])  # the first round warms up
        print(f"| {cls.__name__} | {rate:,.0f} | {bare_rate:,.0f} | {ratio:.2f} |", flush=True)
    if direct:
        slow, ratio, *old = medians(direct)
        print(f"the direct way: {slow:,.0f} images/s; CRWN is {ratio:.1f} times as fast")
        print(*(f"the release is {each:.1f} times as fast" for each in old))


def main():
    methods = ["CRWN", "SupSup", "PSP", "BatchEnsemble", "MTL"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--release", help="a commit whose CRWN takes its turn too, on the CPU")
    parser.add_argument("--their_tasks", type=int, default=2, help="36 compares the time to build the stream")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        tree = args.release and stack.enter_context(checkout(args.release))
        release = tree and stack.enter_context(worker(tree, tree))
        measure(args, *streams(args.data_root, args.their_tasks), release)


if __name__ == "__main__":
    main()
