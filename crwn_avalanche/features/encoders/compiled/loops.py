"""The loops of a sparse layer with a context. Each takes a number of tiles, and the addresses of its arrays.

A tile of a batch has an example in each lane of a vector. Its table holds a vector for each input, so a unit
is the sum of a few rows of the table, and goes from there to the outputs without leaving the registers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from crwn_avalanche.features.encoders.compiled.machine_code import Function

Loop = Callable[..., None]
# Each group of outputs takes a pass over the units. A pass over kept units is cheap, so those groups are small
# enough for any processor's registers.
_OUTPUTS_AT_ONCE, _OUTPUTS_AT_ONCE_IF_KEPT = 12, 5


class SparseShape(NamedTuple):
    """The shape of a sparse matrix: ``units`` rows of ``taps`` entries, which are ones unless it is ``weighted``."""

    units: int
    taps: int
    weighted: bool


class Sizes(NamedTuple):
    """The sizes that a layer's loops are compiled for."""

    inputs: int
    matrix: SparseShape
    outputs: int
    lanes: int


def _unit(code: Function, matrix: SparseShape, table: Any, columns: Any, factors: Any, unit: Any) -> Any:
    """Emit the code that sums one unit's rows of the table."""
    total = None
    for tap in range(matrix.taps):
        row = code.load(code.at(table, code.position(code.at(columns, unit, matrix.taps, tap)), code.lanes))
        if matrix.weighted:
            factor = code.spread(code.at(factors, unit, matrix.taps, tap))
            total = code.multiply(row, factor) if total is None else code.multiply_add(row, factor, total)
        else:
            total = row if total is None else code.add(total, row)
    return total


def _column(code: Function, array: Any, width: int, column: Any) -> list[Any]:
    """Return the addresses of one column of ``array (lanes, width)``."""
    return [code.at(array, column, 1, lane * width) for lane in range(code.lanes)]


def _for_each_tile(code: Function, sizes: list[int], body: Callable[..., None]) -> Loop:
    """Compile a loop that runs ``body`` on each tile.

    The first arrays hold ``sizes[i]`` numbers for each tile, and ``body`` gets that tile's slice of them.
    """

    def tile(number: Any) -> None:
        own = [code.at(array, number, size) for array, size in zip(code.arrays, sizes, strict=False)]
        body(*own, *code.arrays[len(own) :])

    code.repeat(code.count, tile)
    return code.compile()


@functools.cache
def table_loop(inputs: int, centred: bool, lanes: int) -> Loop:
    """Compile the loop that fills ``table (inputs, lanes)`` with ``x.T``, less ``x @ offset`` if ``centred``."""
    code = Function(3, lanes)

    def body(x: Any, table: Any, offset: Any) -> None:
        def transpose(i: Any, mean: Any) -> list[Any]:
            code.store(row := code.collect(_column(code, x, inputs, i)), code.at(table, i, lanes))
            return [code.multiply_add(row, code.spread(code.at(offset, i)), mean) if centred else mean]

        def centre(i: Any) -> None:
            code.store(code.subtract(code.load(row := code.at(table, i, lanes)), mean), row)

        (mean,) = code.repeat(inputs, transpose, code.zeros)
        if centred:
            code.repeat(inputs, centre)

    return _for_each_tile(code, [inputs * lanes] * 2, body)


@functools.cache
def mixing_loop(matrix: SparseShape, lanes: int) -> Loop:
    """Compile the loop that fills ``mixed`` with the sparse matrix times ``table``, without a ReLU."""
    code = Function(4, lanes)

    def body(table: Any, mixed: Any, columns: Any, factors: Any) -> None:
        def one_row(i: Any) -> None:
            code.store(_unit(code, matrix, table, columns, factors, i), code.at(mixed, i, lanes))

        code.repeat(matrix.units, one_row)

    return _for_each_tile(code, [matrix.units * lanes] * 2, body)


@functools.cache
def forward_loop(sizes: Sizes, keeps: bool) -> Loop:
    """Compile the loop that fills ``logits (lanes, outputs)`` with ``(h ⊙ context) @ readout.T``.

    With ``keeps`` it also saves ``h`` in ``hidden (units, lanes)``, which it otherwise does not touch.
    """
    inputs, matrix, outputs, lanes = sizes
    code = Function(7, lanes)

    def body(
        table: Any, hidden: Any, logits: Any, columns: Any, factors: Any, readout: Any, context: Any
    ) -> None:
        def add_unit(group: range, unit: Any, *totals: Any) -> list[Any]:
            if keeps and group.start:
                active = code.load(code.at(hidden, unit, lanes))
            else:
                active = code.rectify(_unit(code, matrix, table, columns, factors, unit))
                if keeps:
                    code.store(active, code.at(hidden, unit, lanes))
            scaled = code.multiply(active, code.spread(code.at(context, unit)))
            return [
                code.multiply_add(
                    scaled, code.spread(code.at(readout, unit, 1, output * matrix.units)), total
                )
                for output, total in zip(group, totals, strict=True)
            ]

        at_once = _OUTPUTS_AT_ONCE_IF_KEPT if keeps else _OUTPUTS_AT_ONCE
        for first in range(0, outputs, at_once):
            group = range(outputs)[first : first + at_once]
            totals = code.repeat(matrix.units, functools.partial(add_unit, group), *[code.zeros] * len(group))
            for output, total in zip(group, totals, strict=True):
                code.scatter(total, _column(code, logits, outputs, output))

    return _for_each_tile(code, [inputs * lanes, matrix.units * lanes, lanes * outputs], body)


@functools.cache
def gradient_loop(sizes: Sizes, kept: bool) -> Loop:
    """Compile the loop that fills ``gradient (units,)`` with ``h ⊙ (delta @ readout)``, summed over the lanes.

    Its ``table`` holds ``h`` if that was ``kept``, and else the inputs, from which it computes ``h`` again.
    """
    inputs, matrix, outputs, lanes = sizes
    code = Function(6, lanes)

    def body(table: Any, delta: Any, gradient: Any, columns: Any, factors: Any, readout: Any) -> None:
        deltas = [code.collect(_column(code, delta, outputs, output)) for output in range(outputs)]

        def one_unit(unit: Any) -> None:
            back = code.zeros
            for output, each in enumerate(deltas):
                back = code.multiply_add(
                    code.spread(code.at(readout, unit, 1, output * matrix.units)), each, back
                )
            if kept:
                active = code.load(code.at(table, unit, lanes))
            else:
                active = code.rectify(_unit(code, matrix, table, columns, factors, unit))
            code.store(code.sum_of_lanes(code.multiply(active, back)), code.at(gradient, unit))

        code.repeat(matrix.units, one_unit)

    rows = matrix.units if kept else inputs
    return _for_each_tile(code, [rows * lanes, lanes * outputs, matrix.units], body)
