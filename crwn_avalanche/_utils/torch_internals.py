"""The calls to torch's private members. Each has a test, and pyproject.toml bounds torch's version for them."""

from typing import Any

import torch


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
