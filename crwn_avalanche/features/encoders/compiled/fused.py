"""A sparse layer, its context and its read-out, fused into one autograd function that runs compiled loops."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.torch_internals import operations_are_intercepted
from crwn_avalanche.features.encoders.compiled import loops, machine_code

_MOST_OUTPUTS = 48  # beyond this, a matrix product of stored activations is as fast
_MOST_KEPT = 2**21  # units times examples, whose activations still fit a last-level cache
_WORK_FOR_A_THREAD = 2**19  # units times examples, for which starting one pays


class Taps(NamedTuple):
    """A sparse matrix: row ``i`` has the values ``factors[i]``, or ones, at ``columns[i]``."""

    columns: Tensor
    factors: Tensor | None = None

    @property
    def shape(self) -> loops.SparseShape:
        return loops.SparseShape(self.columns.shape[0], self.columns.shape[1], self.factors is not None)


def fusable(
    x: Tensor, inputs: int, taps: Taps, offset: Tensor | None, readout: Tensor, context: Tensor
) -> bool:
    """Return whether the compiled loops can replace torch's operations on these tensors.

    The loops are invisible to anything that traces or intercepts those operations, so they are not used then.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or operations_are_intercepted():
        return False
    fixed = [tensor for tensor in (taps.factors, offset, readout) if tensor is not None]
    return (
        all(map(_is_plain_cpu_tensor, (x, context, *fixed)))
        and _is_plain_cpu_tensor(taps.columns, torch.int32)
        and all(tensor.is_contiguous() for tensor in (taps.columns, *fixed))
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *fixed)))
        and x.shape[1:] == (inputs,)
        and readout.ndim == taps.columns.ndim == 2
        and readout.shape[1:] == context.shape == taps.columns.shape[:1]
        and (taps.factors is None or taps.factors.shape == taps.columns.shape)
        and (offset is None or offset.shape == x.shape[1:])
        and 0 < len(readout) <= _MOST_OUTPUTS
        and machine_code.can_run()
    )


def _has_storage(tensor: Tensor) -> bool:
    """Return False for a tensor without memory of its own, such as the batched gradient of a Jacobian."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _is_plain_cpu_tensor(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == dtype
        and _has_storage(tensor)
        and unpack_dual(tensor).tangent is None
    )


class FusedLayer:
    """Computes ``(relu(taps @ mix @ (x - x · offset)) * context) @ readout.T`` for ``fusable`` tensors.

    Only the context gets a gradient. An example's logits do not depend on the rest of its batch, and no result
    depends on the number of threads.
    """

    def __init__(
        self, inputs: int, offset: Tensor | None, mix: Taps | None, taps: Taps, readout: Tensor
    ) -> None:
        # The loops read wherever they are told to, and the index may come from anybody's file.
        lowest, highest = map(int, taps.columns.aminmax())
        if lowest < 0 or highest >= inputs:
            raise CRWNError(f"the encoder is damaged: its index points outside its {inputs} inputs")
        self.offset, self.mix, self.taps, self.readout = offset, mix, taps, readout
        self._sizes = loops.Sizes(inputs, taps.shape, len(readout), machine_code.lanes())

    def __call__(self, x: Tensor, context: Tensor) -> Tensor:
        if context.requires_grad and torch.is_grad_enabled():
            return _Read.apply(context, x, self)
        return self.logits(self.tables(x), context, x.shape[0])

    def tables(self, x: Tensor) -> Tensor:
        """Centre and mix ``x (batch, inputs)``, and return it as ``(tiles, inputs, lanes)``."""
        inputs, _, _, lanes = self._sizes
        x = self._padded(x, inputs)
        tables = x.new_empty(tiles := x.shape[0] // lanes, inputs, lanes)
        loops.table_loop(inputs, self.offset is not None, lanes)(tiles, *_addresses(x, tables, self.offset))
        if self.mix is None:
            return tables
        mixed, mix = torch.empty_like(tables), self.mix
        loops.mixing_loop(mix.shape, lanes)(tiles, *_addresses(tables, mixed, mix.columns, mix.factors))
        return mixed

    def room_for_units(self, tables: Tensor) -> Tensor | None:
        """Allocate a buffer in which ``logits`` saves the activations for ``gradient``.

        Returns None where recomputing them is faster.
        """
        shape = torch.Size([tables.shape[0], self._sizes.matrix.units, self._sizes.lanes])
        pays = shape.numel() <= _MOST_KEPT and not machine_code.has_wide_registers()
        return tables.new_empty(shape) if pays else None

    def logits(self, tables: Tensor, context: Tensor, count: int, hidden: Tensor | None = None) -> Tensor:
        """Return the logits ``(count, outputs)`` of the first ``count`` examples in ``tables``."""
        rows = tables.shape[0] * self._sizes.lanes
        logits = tables.new_empty(rows, self._sizes.outputs)
        loop = loops.forward_loop(self._sizes, hidden is not None)
        self._run(loop, [tables, tables if hidden is None else hidden, logits], context.contiguous())
        # Autograd would not let a plugin change a mere view of a custom function's result in place.
        return logits if count == rows else logits[:count].clone()

    def gradient(self, tables: Tensor, delta: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Return the context's gradient, given the logits' gradient ``delta``. ``hidden`` changes only the speed."""
        by_tile = tables.new_empty(tables.shape[0], self._sizes.matrix.units)
        loop = loops.gradient_loop(self._sizes, hidden is not None)
        source = tables if hidden is None else hidden
        self._run(loop, [source, self._padded(delta, self._sizes.outputs), by_tile])
        return by_tile.sum(0)

    def _padded(self, rows: Tensor, width: int) -> Tensor:
        if rows.shape[1:] != (width,) or rows.dtype != torch.float32 or not rows.is_cpu:
            raise CRWNError(f"expected rows of {width} floats on the CPU, not {rows.dtype} {[*rows.shape]}")
        missing = -rows.shape[0] % self._sizes.lanes
        return (F.pad(rows, (0, 0, 0, missing)) if missing else rows).contiguous()

    def _run(self, loop: loops.Loop, by_tile: list[Tensor], *others: Tensor) -> None:
        tiles, shared = by_tile[0].shape[0], _addresses(*self.taps, self.readout, *others)
        work = tiles * self._sizes.lanes * self._sizes.matrix.units
        if (threads := min(torch.get_num_threads(), tiles, work // _WORK_FOR_A_THREAD)) < 2:
            return loop(tiles, *_addresses(*by_tile), *shared)

        def share(thread: int) -> None:
            first, end = tiles * thread // threads, tiles * (thread + 1) // threads
            loop(end - first, *(t.data_ptr() + t.nbytes // tiles * first for t in by_tile), *shared)

        with ThreadPoolExecutor(threads) as pool:  # one that lived on would be dead in a forked process
            list(pool.map(share, range(threads)))


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: Tensor, x: Tensor, layer: FusedLayer) -> Tensor:
        ctx.layer, tables = layer, layer.tables(x)
        ctx.save_for_backward(tables, layer.readout, *layer.taps)  # so that autograd notices a change
        return layer.logits(tables, context, x.shape[0])

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor, None, None]:
        (delta,), (tables, readout, index, factors) = given, ctx.saved_tensors
        # Second and batched derivatives need torch's own operations.
        if torch.is_grad_enabled() or not _is_plain_cpu_tensor(delta) or operations_are_intercepted():
            rows = tables.transpose(0, 1).flatten(1)[:, : len(delta)].contiguous()
            hidden = F.embedding_bag(index, rows, mode="sum", per_sample_weights=factors).relu()
            return (hidden * (readout.T @ delta.T)).sum(1), None, None
        return ctx.layer.gradient(tables.contiguous(), delta), None, None
