"""Work that a plain strategy leaves out changes no result, and is done for whoever might notice."""

import pytest
import torch
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from support import blobs, evaluator, same_state
from torch import nn

from crwn_avalanche import CRWN, MTL, DatasetTasks, FlyNet, MTLNet, Recipe
from crwn_avalanche.models.contexts.direct import DirectGradients


class Stranger:
    """A plugin of which the strategy knows nothing."""


def images():
    x = torch.randn(50, 1, 4, 5, generator=torch.Generator().manual_seed(0))
    return DatasetTasks({name: (x, torch.arange(50) % 3) for name in "ab"})


def many_tasks(count):
    x, y = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 2
    return DatasetTasks({str(i): (x + i, y) for i in range(count)})


@pytest.fixture
def direct_steps(monkeypatch):
    steps, step = [], DirectGradients.__call__
    monkeypatch.setattr(DirectGradients, "__call__", lambda *given: steps.append(1) or step(*given))
    return steps


@pytest.mark.parametrize(
    ("encoder", "recipe"),
    [
        ("paper", Recipe(steps=5, batch_size=33)),
        ("local", Recipe(optimizer="adam", schedule="linear", warmup_steps=2, steps=5, batch_size=7)),
    ],
)
def test_gradients_without_autograd_are_autograds_bit_for_bit(encoder, recipe, direct_steps):
    benchmark, outcomes = images(), []
    for plugins in ([], [Stranger()]):
        metrics = evaluator(accuracy_metrics(minibatch=True, epoch=True), loss_metrics(minibatch=True))
        model = FlyNet((1, 4, 5), 3, encoder=encoder)
        CRWN(model=model, recipe=recipe, plugins=plugins, evaluator=metrics).train(benchmark.train_stream)
        outcomes.append((model, metrics.get_all_metrics()))
        assert len(direct_steps) == 10
    assert same_state(outcomes[0][0], outcomes[1][0]) and outcomes[0][1] == outcomes[1][1]


def note_forward(strategy, note):
    strategy.model.register_forward_hook(lambda *given: note())


def note_encoder(strategy, note):
    read = strategy.model.encoder.read_with_context
    strategy.model.encoder.read_with_context = lambda *given: note() or read(*given)


def note_gradient(strategy, note):
    strategy.model.add_task(0)
    strategy.model.task(0).v.register_hook(lambda gradient: note())


def note_step(strategy, note):
    strategy.optimizer.register_step_post_hook(lambda *given: note())


def note_backward(strategy, note):
    backward = strategy.backward
    strategy.backward = lambda: note() or backward()


@pytest.mark.parametrize("attach", [note_forward, note_encoder, note_gradient, note_step, note_backward])
def test_hooks_and_replaced_methods_hear_of_every_step(attach):
    strategy, notes = CRWN(model=FlyNet((1, 4, 5), 3), train_steps=3, evaluator=None), []
    attach(strategy, lambda: notes.append(1))
    strategy.train(images().train_stream[0])
    assert len(notes) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"criterion": nn.CrossEntropyLoss(label_smoothing=0.1)},
        {"criterion": nn.CrossEntropyLoss(ignore_index=1)},
        {"criterion": nn.MultiMarginLoss()},
        {"recipe": Recipe(loss="square")},
        {"precision": "bf16-mixed"},
    ],
)
def test_other_losses_and_precisions_go_through_autograd(options, direct_steps):
    CRWN(model=FlyNet((1, 4, 5), 3), train_steps=1, evaluator=None, **options).train(images().train_stream[0])
    assert not direct_steps


def test_a_task_among_its_own_classes_goes_through_autograd(direct_steps):
    CRWN(model=FlyNet(12, 6), train_steps=1, evaluator=None).train(blobs().train_stream[0])
    assert not direct_steps


def test_observers_and_the_caller_see_all_tasks_in_the_right_mode():
    class Observer:
        observer = True

        def after_training_exp(self, strategy):
            seen.append(len(list(strategy.model.tasks.children())))

    benchmark, seen, models = many_tasks(5), [], []
    for plugins in ([Observer()], [Stranger()]):
        strategy = MTL(model=MTLNet(4, 2, width=3), train_steps=2, evaluator=evaluator(), plugins=plugins)
        for position, experience in enumerate(benchmark.train_stream):
            strategy.model.train(position % 2 == 0)
            strategy.train(experience)
            strategy.eval(benchmark.test_stream[0])
            assert all(module.training for module in strategy.model.tasks.modules())
        assert all(p.requires_grad and p.grad is None for p in strategy.model.tasks.parameters())
        models.append(strategy.model)
    assert seen == [1, 2, 3, 4, 5] and same_state(*models)
