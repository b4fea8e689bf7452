"""torch's private members still do what the package relies on."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from crwn_avalanche._utils.torch_internals import (
    has_hooks,
    log_softmax_backward,
    operations_are_intercepted,
    skip_gpu_probe,
    unprofiled_step,
    write_count,
)


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), lambda: FlopCounterMode(display=False)], ids=["autocast", "flops"]
)
def test_autocast_and_dispatch_modes_are_noticed(mode):
    with mode():
        assert operations_are_intercepted()
    assert not operations_are_intercepted()


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_function_transforms_are_noticed(transform):
    seen = []

    def total(x):
        seen.append(operations_are_intercepted())
        return x.sum()

    total(torch.ones(2))
    transform(total)(torch.ones(2))
    assert seen == [False, True]


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(print),
        lambda layer: layer.register_forward_pre_hook(print),
        lambda layer: layer.register_full_backward_hook(print),
        lambda layer: torch.nn.modules.module.register_module_forward_hook(print),
        lambda layer: layer.weight.register_hook(print),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(print),
    ],
)
def test_hooks_are_noticed(attach):
    layer = torch.nn.Linear(1, 1)
    with attach(layer):
        assert has_hooks(layer) or has_hooks(layer.weight)
    assert not has_hooks(layer) and not has_hooks(layer.weight)


def test_the_gradient_of_log_softmax_is_autograds():
    logits, pull = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    logs = logits.requires_grad_().log_softmax(1)
    assert torch.equal(log_softmax_backward(pull, logs.detach()), torch.autograd.grad(logs, logits, pull)[0])


def test_an_optimizer_on_the_cpu_stops_looking_for_a_gpu(monkeypatch):
    looks, weight = [], torch.nn.Parameter(torch.ones(1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(looks.append(1)))
    optimizer, weight.grad = torch.optim.RMSprop([weight]), torch.ones(1)
    skip_gpu_probe(optimizer)
    optimizer.step()
    assert not looks and weight < 1


def test_writes_in_place_are_counted_also_through_a_view():
    tensor = torch.zeros(3)
    before = write_count(tensor)
    tensor.add(1)
    assert write_count(tensor) == before
    tensor[:1].add_(1)
    assert write_count(tensor) == before + 1


def test_an_unprofiled_step_is_the_optimisers_own_and_calls_its_hooks():
    weights, calls = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)], []
    plain, bare = (torch.optim.RMSprop([weight]) for weight in weights)
    for weight in weights:
        weight.grad = torch.arange(3.0)
    plain.step()
    step = unprofiled_step(bare)
    assert step != bare.step
    step()
    assert torch.equal(*weights) and weights[0][2] < 1
    bare.register_step_post_hook(lambda *arguments: calls.append(1))
    unprofiled_step(bare)()
    assert calls == [1]
