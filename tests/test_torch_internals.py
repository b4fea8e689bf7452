"""torch's private members still do what the package relies on."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from crwn_avalanche._utils.torch_internals import operations_are_intercepted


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
