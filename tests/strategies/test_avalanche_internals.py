"""Avalanche's private members still do what the package relies on, and Avalanche is left as it was."""

import pytest
import torch
from avalanche.benchmarks.utils import data_loader
from avalanche.distributed import DistributedHelper
from avalanche.evaluation.metric_results import MetricValue
from avalanche.models import utils
from avalanche.training.plugins import EvaluationPlugin, LwFPlugin
from support import blobs

from crwn_avalanche import CRWN, MLP, FlyNet
from crwn_avalanche.avalanche import internals


def test_avalanche_is_patched_only_while_a_strategy_works():
    class Witness:
        def before_training_exp(self, strategy, **kwargs):
            seen.extend([utils.is_multi_task_module(strategy.model), data_loader.DistributedHelper])
            raise KeyboardInterrupt

    strategy, seen = CRWN(model=FlyNet(12, 6), plugins=[Witness()], evaluator=None), []
    with pytest.raises(KeyboardInterrupt):
        strategy.train(blobs().train_stream[0])
    assert seen[0] and seen[1] is not DistributedHelper
    assert (
        not utils.is_multi_task_module(strategy.model) and data_loader.DistributedHelper is DistributedHelper
    )


def test_a_users_plugin_keeps_its_class_and_gets_the_state_of_the_fixed_one():
    plugin = LwFPlugin()
    strategy = CRWN(model=MLP(12, 6, width=4), plugins=[plugin], train_steps=1, evaluator=None)
    strategy.train(blobs().train_stream[0])
    assert type(plugin) is LwFPlugin is not type(strategy.plugins[0]) and plugin.lwf.expcount == 1
    now, before = torch.tensor([[0.0, 1, 9]]), torch.tensor([[0.0, 1, -9]])
    losses = [float(internals.distillation_loss(plugin.lwf, now, before, own)) for own in ([0, 1], [1, 2])]
    assert losses[0] == pytest.approx(0, abs=1e-6) and losses[1] > 1


def test_a_subset_shows_its_rows_and_columns():
    dataset = blobs().train_stream[0].dataset.subset([5, 2])
    node = internals.node_of(*internals.root_of(dataset))
    assert list(node.rows) == [5, 2] and not node.transforms and internals.node_of([1]) is None
    assert internals.extra_columns(dataset) == ["targets_task_labels"]


def test_a_replay_loader_tells_its_rows():
    new, old = (experience.dataset for experience in blobs().train_stream[:2])
    loader = data_loader.ReplayDataLoader(new, old, batch_size=3, batch_size_mem=2)
    assert list(next(iter(internals.batch_rows(loader)))) == [0, 1, 2, len(new), len(new) + 1]


def test_streams_and_experiences():
    stream = blobs().train_stream
    assert [experience.current_experience for experience in internals.whole_stream(stream[2:])] == [0, 1, 2]
    shorter = internals.with_dataset(whole := stream[0], whole.dataset.subset([0]))
    assert (len(shorter.dataset), len(whole.dataset)) == (1, 48)


def test_a_strategy_and_its_evaluator():
    class Logger(list):
        log_metrics = list.extend

    loss, logger, benchmark = torch.nn.MSELoss(), Logger(), blobs()
    strategy = CRWN(model=FlyNet(12, 6), criterion=loss, evaluator=EvaluationPlugin(loggers=[logger]))
    assert internals.loss_function(strategy) is loss and internals.periodic_streams(strategy) is None
    internals.set_periodic_streams(strategy, [benchmark.test_stream, benchmark.train_stream[0]])
    assert [len(stream) for stream in internals.periodic_streams(strategy)] == [3, 1]
    strategy.evaluator.publish_metric_value(MetricValue(None, "dropped", 1, 0))
    internals.clear_queue(strategy.evaluator)
    strategy.evaluator.publish_metric_value(MetricValue(None, "kept", 1, 0))
    strategy.evaluator.after_eval(strategy)
    assert [value.name for value in logger] == ["kept"]
