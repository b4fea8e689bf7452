"""What docs/results.md says of adapting and of plain networks: python adapting.py JOB CIFAR100_FOLDER

speed   the time of a step with each adapter, and of a pass through the adapted and the frozen network
replay  Replay on SlimResNet18 from scratch, here and in plain Avalanche
"""

import copy
import statistics
import sys
import time

import torch
from avalanche.models import SlimResNet18
from avalanche.training import Replay

import crwn_avalanche as crwn
from crwn_avalanche.avalanche.plugins import without_loggers
from crwn_avalanche.avalanche.strategies.adopted import build_adopted
from crwn_avalanche.features.backbones.backbone import Backbone
from crwn_avalanche.models.adapters.kinds import KINDS


def speed(folder):
    frozen, x = Backbone("facebook/dinov2-small", (3, 32, 32), 112, False), torch.rand(24, 3, 32, 32)
    adapters = {kind: KINDS[kind](frozen, torch.Generator()) for kind in ("gains", "lora")}
    adapters["gains"].install(adapted := copy.deepcopy(frozen))

    def step(adapter):
        with adapter.applied(frozen.network):
            frozen.run(x).square().sum().backward()

    jobs = {f"a step with {kind}": lambda kind=kind: step(adapters[kind]) for kind in adapters}
    jobs |= {"a frozen pass": lambda: frozen.run(x), "an adapted pass": lambda: adapted.run(x)}
    seconds = {name: [] for name in jobs}
    for job in jobs.values():
        job()  # the first call is slow, whichever job makes it
    for _ in range(15):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.3f} s")
    for ours, other in (("a step with gains", "a step with lora"), ("an adapted pass", "a frozen pass")):
        ratios = [a / b for a, b in zip(seconds[ours], seconds[other], strict=True)]
        print(f"{ours} / {other}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def replay(folder):
    recipe = crwn.Recipe(optimizer="sgd", lr=0.05, epochs=1, batch_size=16)
    tasks = crwn.SplitClasses(
        folder, 20, order_seed=1993, scenario="class", train_per_class=150, mean=0.5, std=0.25
    )
    tests, classes = tasks.data.test[:3], torch.tensor(tasks.data.class_order[:15])
    for seed in range(3):
        for name in ("here", "plain Avalanche"):
            torch.manual_seed(seed)
            network = SlimResNet18(100)
            with without_loggers():
                if name == "here":
                    parts = {"model": network, "recipe": recipe, "evaluator": None, "seed": seed}
                    strategy = build_adopted(Replay, {"mem_size": 1000}, **parts)
                else:
                    parts = {"optimizer": recipe.make_optimizer(network.parameters()), "evaluator": None}
                    strategy = Replay(
                        model=network, criterion=recipe.criterion, mem_size=1000, train_mb_size=16, **parts
                    )
            for experience in tasks.train_stream[:3]:
                strategy.train(experience)
            with torch.no_grad():
                logits = torch.cat([network.eval()(task.inputs(torch.arange(len(task)))) for task in tests])
            right = classes[logits[:, classes].argmax(1)] == torch.cat([task.targets for task in tests])
            print(f"{name}, seed {seed}: {100 * right.float().mean():.2f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"speed": speed, "replay": replay}[sys.argv[1]](sys.argv[2])
