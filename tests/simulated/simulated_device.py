"""A second device, simulated on the CPU. Importing this registers it with torch for the life of the process.

It computes with the CPU's kernels, and refuses what a real one would: operands on two devices, a CPU generator,
NumPy's view of its memory, and, like Apple's, float64 and copies that do not wait.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("simulated", _Backend())
torch.autograd.set_multithreading_enabled(False)  # a thread for the device would hang the interpreter's exit
DEVICE, CPU = torch.device("simulated", 0), torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPYING = (aten.copy_, aten._to_copy)


class Simulated(torch.Tensor):
    """The numbers hang on its storage, so that they follow ``tensor.data = other``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        if numbers.dtype == torch.float64:
            raise TypeError("the simulated device has no float64")
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout
        )
        tensor.untyped_storage().numbers = numbers
        return tensor

    def __repr__(self):
        return f"Simulated({_numbers(self)})"

    def __format__(self, spec):
        return format(_numbers(self), spec)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("NumPy cannot read the simulated device's memory")
        return _numbers(self).numpy(force=True).copy()

    def tolist(self):
        return _numbers(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, operations such as `to` arrive whole
        _check(operation, args, kwargs)
        stays = torch.device(kwargs.get("device") or DEVICE) != CPU
        plain_args, plain_kwargs = tree_map(_on_cpu, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if operation.is_view:
            with torch.inference_mode(args[0].is_inference()):
                return tree_map_only(torch.Tensor, Simulated, result)
        plain = map(id, tree_leaves((plain_args, plain_kwargs)))
        given = dict(zip(plain, tree_leaves((args, kwargs)), strict=True))

        def returned(numbers):
            if (own := given.get(id(numbers))) is None:
                return Simulated(numbers) if stays else numbers
            if (own.shape, own.stride()) != (numbers.shape, numbers.stride()):  # resized in place
                own.data = Simulated(numbers)
            return own

        return tree_map_only(torch.Tensor, returned, result)


def _numbers(tensor):
    return tensor.untyped_storage().numbers


def _on_cpu(value):
    if isinstance(value, torch.Tensor) and value.device.type == DEVICE.type:
        return _numbers(value)
    return CPU if isinstance(value, torch.device) else value


def _check(operation, args, kwargs):
    if operation.overloadpacket in _COPYING:
        if kwargs.get("non_blocking") or args[2:] == (True,):
            raise RuntimeError("the simulated device may read pageable memory after it has been freed")
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} got a CPU generator for the simulated device")
    indexes = operation.overloadpacket in _INDEXING  # indices may lie on the CPU
    operands = tree_leaves((args[:1] + args[2:] if indexes else args, kwargs))
    written = args[0] if operation._schema.is_mutable else None
    for operand in operands:
        if isinstance(operand, torch.Tensor) and operand.is_cpu and (operand.ndim or operand is written):
            raise RuntimeError(f"{operation} expected all tensors on one device, but found simulated and cpu")


def _allocating(operation):
    def allocate(*args, **kwargs):
        return Simulated(operation(*args, **{**kwargs, "device": CPU}))

    return allocate


def _copy(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


# Tensors are born in these kernels, and `torch.tensor` copies without asking the subclass.
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("empty.memory_format", _allocating(aten.empty.memory_format), "PrivateUse1")
_KERNELS.impl("empty_strided", _allocating(aten.empty_strided.default), "PrivateUse1")
_KERNELS.impl("_copy_from", _copy, "PrivateUse1")
