"""Work that a program does once and the suite would do a thousand times. No result depends on this plugin."""

import contextlib
import functools
import gc
import inspect
import pkgutil
import sys
import types

import pytest
import torch

# With torch, Avalanche and Lightning loaded, a full collection walks through a million objects.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()
    # Autograd counts the devices at its first pass, so this must follow the import of the simulated one. After an
    # export it would count a pretended one too.
    torch.ones((), requires_grad=True).backward()


def _with_cached_signatures(module):
    return types.SimpleNamespace(**{**vars(module), "signature": functools.cache(inspect.signature)})


# For each library that the collected tests use: an attribute, and what makes its replacement.
_LOOKUPS = {
    # Every Fabric and every Trainer reads the entry points of all installed packages.
    "lightning": ("lightning.fabric.utilities.registry", "entry_points", functools.cache),
    # Every strategy parses the constructors of all its base classes, once for each of them.
    "avalanche": ("avalanche.training.templates.base", "inspect", _with_cached_signatures),
    # Every export compiles the translations of all of torch's operators.
    "onnxruntime": (
        "torch.onnx._internal.exporter._registration:ONNXRegistry",
        "from_torchlib",
        lambda build: staticmethod(functools.cache(build)),
    ),
}


@pytest.fixture(scope="session", autouse=True)
def libraries_look_up_once():
    with pytest.MonkeyPatch.context() as patch:
        for library, (path, name, replace) in _LOOKUPS.items():
            if library in sys.modules:
                with contextlib.suppress(ImportError, AttributeError):  # another version is merely slower
                    owner = pkgutil.resolve_name(path)
                    patch.setattr(owner, name, replace(getattr(owner, name)))
        yield
