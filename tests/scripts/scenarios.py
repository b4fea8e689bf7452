"""A user's script, run on several processes by test_parallel.py and on one for comparison.

Usage: scenarios.py DATA OUT LAUNCHER [NAME...]
"""

import datetime
import sys
import time
from pathlib import Path

import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin, ReplayPlugin
from lightning.fabric import Fabric

import crwn_avalanche as ca

SGD = ca.Recipe(optimizer="sgd", lr=0.05, momentum=0.5, epochs=2)


class Idle(SupervisedPlugin):
    """A user's plugin, of which the strategy cannot know that it keeps nothing."""


class Penalty(SupervisedPlugin):
    def before_backward(self, strategy, **kwargs):
        strategy.loss = strategy.loss + 0.1 * sum(p.square().sum() for p in strategy.model.task_parameters(0))


class Slow(SupervisedPlugin):
    """Makes the first task last longer than Fabric's process group would wait."""

    def before_training(self, strategy, **kwargs):
        self.allow(0.5)

    def after_training_exp(self, strategy, **kwargs):
        if strategy.fabric.world_size > 1 and strategy.experience.current_experience == 0:
            time.sleep(2)

    def after_training(self, strategy, **kwargs):
        self.allow(1800)

    def allow(self, seconds):
        if torch.distributed.is_initialized():
            torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds))


def fly():
    return ca.FlyNet(expansion=1)


def stopping(**more):
    plugins = [EarlyStoppingPlugin(1, "valid_stream", "Top1_Acc_Exp")]
    return {"plugins": plugins, "eval_every": 1, "train_epochs": 12, **more}


# Each gives the mode it should choose, and the strategy's arguments.
SCENARIOS = {
    "crwn": lambda: ("task", {"model": fly(), "recipe": ca.Recipe(epochs=2, first_task_lr=0.02)}),
    "one task": lambda: ("task", {"model": fly(), "train_epochs": 1}),
    "whole stream": lambda: ("task", {"model": ca.MTLNet(width=16), "train_steps": 7}),
    "changed settings": lambda: ("task", {"model": fly(), "train_steps": 3}),
    "supsup": lambda: ("task", {"model": ca.SupSupNet(width=16), "train_steps": 7}),
    "t-gsh": lambda: ("task", {"model": ca.TGSH(expansion=1), "train_steps": 3}),
    "router": lambda: ("task", {"model": fly(), "train_steps": 7, "router": True}),
    "stopping": lambda: ("task", stopping(model=fly())),
    "stopping on all": lambda: ("task", stopping(model=fly())),
    "psp": lambda: ("data", {"model": ca.PSPNet(width=16, context="binary"), "recipe": SGD}),
    "psp stopping": lambda: ("data", stopping(model=ca.PSPNet(width=16, context="binary"), recipe=SGD)),
    "batch-ensemble": lambda: ("data", {"model": ca.BatchEnsembleNet(width=16), "train_steps": 6}),
    "replay": lambda: ("data", {"model": ca.MLP(width=16), "recipe": SGD, "plugins": [ReplayPlugin(12)]}),
    "crwn replay": lambda: ("data", {"model": fly(), "recipe": SGD, "plugins": [ReplayPlugin(200)]}),
    "data asked for": lambda: ("data", {"model": fly(), "recipe": SGD, "parallel": "data"}),
    "task asked for": lambda: (
        "task",
        {"model": fly(), "train_steps": 3, "plugins": [Idle()], "parallel": "task"},
    ),
    "long task": lambda: (
        "task",
        {"model": fly(), "train_steps": 1, "plugins": [Slow()], "parallel": "task"},
    ),
    "tested every epoch": lambda: ("task", {"model": fly(), "train_epochs": 2, "eval_every": 1}),
    "online": lambda: ("task", {"model": fly(), "recipe": SGD}),
    "online, data": lambda: ("data", {"model": fly(), "recipe": SGD, "parallel": "data"}),
    "own plugin": lambda: ("data", {"model": fly(), "recipe": SGD, "plugins": [Penalty()]}),
}


def run(name, root, loggers=(), **hardware):
    options = {"validation_size": 0.25} if "stopping" in name else {}
    benchmark = ca.RotationMNIST(1 if name == "one task" else 3, dataset_root=root, step=50, **options)
    metrics = ca.TaskMetrics(), accuracy_metrics(epoch=True, experience=True), forgetting_metrics(stream=True)
    evaluator = EvaluationPlugin(
        *metrics[: 1 if name == "tested every epoch" else None], loggers=list(loggers)
    )
    strategy = ca.CRWN(evaluator=evaluator, **SCENARIOS[name]()[1], **hardware)
    steps_here = []
    strategy.optimizer.register_step_post_hook(lambda *args: steps_here.append(1))
    for i, experiences in enumerate(
        [benchmark.train_stream] if name == "whole stream" else benchmark.train_stream
    ):
        valid = getattr(benchmark, "test_stream" if name == "tested every epoch" else "valid_stream", None)
        if name.startswith("online"):
            experiences = split_online_stream([experiences], 256, seed=0)
        strategy.train(experiences, eval_streams=valid and [valid if name == "stopping on all" else valid[i]])
        strategy.eval(benchmark.test_stream)
        if name == "changed settings":
            strategy.train_steps += 1
    for logger in evaluator.loggers:
        logger.writer.close()
    curves = {
        key: (list(steps), list(values)) for key, (steps, values) in evaluator.get_all_metrics().items()
    }
    outcome = {"mode": strategy.parallel, "state": strategy.model.state_dict(), "curves": curves}
    return {**outcome, "steps here": len(steps_here), "clock": vars(strategy.clock)}


def run_lightning(root, **hardware):
    outcomes = {}
    # In float32, rounding now and then puts a ReLU on the other side of zero, which moves a weight by 1e-4.
    for name, model in (("flynet", fly()), ("psp", ca.PSPNet(width=16, context="binary").double())):
        module, data = (
            ca.CRWNModule(model, recipe=SGD),
            ca.StreamDataModule(ca.RotationMNIST(2, dataset_root=root)),
        )
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = ca.fit_stream(module, data, accelerator="cpu", **quiet, **hardware)
        outcomes[name] = {"state": model.state_dict(), "scores": trainer.test(module, data, verbose=False)[0]}
    return outcomes


def main(root, out, names, **hardware):
    # Made by every process before the launch, as in a user's script.
    loggers = [] if "fabric" in hardware else [TensorboardLogger(out / "events")]
    outcomes = {name: run(name, root, loggers if name == "crwn" else (), **hardware) for name in names}
    torch.save(outcomes, out / f"rank-{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    root, out, launcher, names = sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4:]
    if launcher == "lightning":
        outcomes = run_lightning(root, devices=2, strategy="ddp")
        torch.save(outcomes, out / f"rank-{torch.distributed.get_rank()}.pt")
    elif launcher == "notebook":
        Fabric(accelerator="cpu", strategy="ddp_notebook", devices=2).launch(
            lambda fabric: main(root, out, names, fabric=fabric)
        )
    else:
        main(root, out, names, **({"num_nodes": 2} if launcher == "nodes" else {"devices": 2}))
