"""A small JIT compiler for loops over SIMD vectors of floats, built on llvmlite.

llvmlite brings the compiler with it and takes some milliseconds for a loop, so nothing is kept on disk.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


@functools.cache
def can_run() -> bool:
    """Return whether this process may run generated code, which a hardened system can forbid."""
    try:
        binding.check_jit_execution()
    except OSError:
        return False
    return True


@functools.cache
def _features() -> str:
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # then the processor's name alone tells LLVM what it has
        return ""


def has_wide_registers() -> bool:
    """Return whether the processor has AVX-512, whose registers hold a dozen of our vectors instead of about five."""
    return "+avx512f" in _features()


def lanes() -> int:
    """Return the number of floats in a vector.

    A vector spans two registers, so that each number read from a matrix serves both.
    """
    return 32 if has_wide_registers() else 16


def _as_int64(number: Any) -> Any:
    return _INT64(number) if isinstance(number, int) else number


class Function:
    """A builder of one LLVM function, which takes a ``count`` and the addresses of ``arrays`` of 32-bit numbers.

    Each method adds instructions and returns a handle on their result. Positions count numbers, not bytes.
    """

    def __init__(self, arrays: int, lanes: int) -> None:
        self.lanes, self._vector = lanes, ir.VectorType(_FLOAT, lanes)
        self._module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_INT64, *[ir.PointerType()] * arrays])
        function = ir.Function(self._module, signature, "run")
        self.count, *self.arrays = function.args
        self._code = ir.IRBuilder(function.append_basic_block())
        self.zeros = self._vector(None)
        self.add, self.subtract, self.multiply = self._code.fadd, self._code.fsub, self._code.fmul

    def at(self, array: Any, row: Any, stride: int = 1, column: int = 0) -> Any:
        """Return the address of ``array[row * stride + column]``."""
        start = self._code.gep(array, [self._code.mul(_as_int64(row), _INT64(stride))], source_etype=_FLOAT)
        return self._code.gep(start, [_INT64(column)], source_etype=_FLOAT)

    def position(self, address: Any) -> Any:
        return self._code.zext(self._code.load(address, typ=_INT32), _INT64)

    def load(self, address: Any) -> Any:
        return self._code.load(address, typ=self._vector, align=4)

    def collect(self, addresses: Sequence[Any]) -> Any:
        """Gather the floats at these addresses into the first lanes of a vector."""
        vector = self.zeros
        for lane, address in enumerate(addresses):
            vector = self._code.insert_element(vector, self._code.load(address, typ=_FLOAT), _INT32(lane))
        return vector

    def spread(self, address: Any) -> Any:
        """Broadcast the float at this address to every lane."""
        return self._shuffle(self.collect([address]), [0] * self.lanes)

    def store(self, value: Any, address: Any) -> None:
        self._code.store(value, address, align=4)

    def scatter(self, vector: Any, addresses: Sequence[Any]) -> None:
        for lane, address in enumerate(addresses):
            self.store(self._code.extract_element(vector, _INT32(lane)), address)

    def multiply_add(self, one: Any, other: Any, to: Any) -> Any:
        return self.add(self.multiply(one, other, flags=["contract"]), to, flags=["contract"])

    def rectify(self, vector: Any) -> Any:
        """Apply a ReLU. Like torch's, it lets a NaN through."""
        return self._code.select(self._code.fcmp_ordered("<", vector, self.zeros), self.zeros, vector)

    def sum_of_lanes(self, vector: Any) -> Any:
        while half := vector.type.count // 2:
            vector = self.add(
                self._shuffle(vector, range(half)), self._shuffle(vector, range(half, 2 * half))
            )
        return self._code.extract_element(vector, _INT32(0))

    def _shuffle(self, vector: Any, order: Sequence[int]) -> Any:
        mask = ir.VectorType(_INT32, len(order))([*map(_INT32, order)])
        return self._code.shuffle_vector(vector, vector, mask)

    def repeat(self, count: Any, body: Callable[..., Any], *start: Any) -> Sequence[Any]:
        """Emit a loop of ``values = body(i, *values)`` for each ``i`` below ``count``, which must be at least 1."""
        code = self._code
        before, inside, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.branch(inside)
        code.position_at_end(inside)
        first = [_INT64(0), *start]
        current = [code.phi(value.type) for value in first]
        following = [code.add(current[0], _INT64(1)), *(body(*current) or ())]
        for value, at_first, then in zip(current, first, following, strict=True):
            value.add_incoming(at_first, before)
            value.add_incoming(then, code.block)
        code.cbranch(code.icmp_signed("<", following[0], _as_int64(count)), inside, after)
        code.position_at_end(after)
        return following[1:]

    def compile(self) -> Callable[..., None]:
        """Compile the function. The result takes raw addresses, checks none of them, and releases the GIL."""
        self._code.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(binding.get_host_cpu_name(), _features(), jit=True)
        self._module.triple = machine.triple
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine)
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(self.arrays))
        function: Any = signature(engine.get_function_address("run"))
        function.engine = engine  # which owns the code
        return function
