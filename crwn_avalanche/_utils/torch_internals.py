"""The calls to torch's private members. Each has a test, and pyproject.toml bounds torch's version for them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def operations_are_intercepted() -> bool:
    """Return whether autocast, a ``torch.func`` transform or a dispatch mode, such as the FLOP counter, is active.

    Compiled loops bypass torch's dispatcher, so these would miss them. torch has no public query for the last
    two, nor one for autocast that works on every supported version.
    """
    state: Any = torch._C
    return bool(
        state._is_any_autocast_enabled()
        or state._are_functorch_transforms_active()
        or state._len_torch_dispatch_stack()
    )


def has_hooks(part: nn.Module | Tensor) -> bool:
    """Return whether anybody watches a module's passes or a tensor's gradient. torch has no public list of hooks.

    FlyNet's gradients without autograd would not call them.
    """
    if isinstance(part, Tensor):
        return bool(part._backward_hooks or part._post_accumulate_grad_hooks)
    own = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
    return bool(own or module._global_forward_hooks or module._global_forward_pre_hooks)


def write_count(tensor: Tensor | None) -> int:
    """Return how often a tensor has been changed in place; 0 for None and for inference tensors, which keep no count.

    A batch so notices that a plugin has edited it, without a copy to compare with. torch has no public counter.
    """
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def log_softmax_backward(gradient: Tensor, logs: Tensor) -> Tensor:
    """Return the gradient of ``log_softmax(1)``'s input by autograd's own kernel, and so with its rounding."""
    return torch.ops.aten._log_softmax_backward_data.default(gradient, logs, 1, logs.dtype)


def skip_gpu_probe(optimizer: torch.optim.Optimizer) -> None:
    """Keep this optimiser, if its parameters are on the CPU, from looking for a GPU at every step.

    torch does so in case it is recording a graph there. Once Lightning is imported, each look searches the
    disk for a driver, which makes a step of FlyNet take 1.3 times as long.
    """
    if all(parameter.is_cpu for group in optimizer.param_groups for parameter in group["params"]):
        for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
            setattr(optimizer, name, _nothing)


def unprofiled_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """Return ``optimizer.step`` without torch's marks for a profiler, which take a twentieth of a FlyNet step.

    The same wrapper calls an optimiser's hooks, so one with hooks, or whose steps a scheduler counts, keeps it.
    """
    step: Any = type(optimizer).step
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)) or "step" in vars(optimizer):
        return optimizer.step
    return functools.partial(step.__wrapped__, optimizer) if hasattr(step, "hooked") else optimizer.step


def _nothing() -> None:
    pass
