"""Takes a sum of squared distances in the sweep that makes their centre, so that a variance reads once.

A share sums its elements' distances `d` from a pivot `p` of its own, and their squares. For any centre `c`,

    Σ (x - c)² = Σ d² + (p - c) * (2 * Σ d + n * (p - c))

which is Chan's update. It cancels only where the pivot is far from the share's mean. The pivot is the mean of
the share's first elements, and a share that finds it too far off goes over its elements once more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import Slice, defined_inside, terminator_of
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, dtype_of, extents_of, is_tile
from tilec.passes.rewriting import add_for, add_if, rename_extents
from tilec.passes.tile.split_reductions.accumulation import Accumulation

PARTS = 3  # the pivot, Σ d and Σ d²
_SHRUNK = 2.0**-40  # Σ d is kept times this, so that it is infinite only if an element is
_MOST_CANCELLED = 0.75  # of Σ d², by the pivot's distance from the mean: two bits


class Squares(NamedTuple):
    """A loop's variable that adds up `(elements - centre) ** 2` by `steps`, which are sums and views."""

    variable: int
    elements: SSAValue
    centre: SSAValue
    steps: list[tile.ReduceOp | tile.ViewOp]

    def summed(self, builder: Builder, value: SSAValue) -> SSAValue:
        for step in self.steps:
            is_view = isinstance(step, tile.ViewOp)
            op = (
                tile.ViewOp(value, step.axes.data) if is_view else tile.ReduceOp("add", value, step.axis.data)
            )
            value = builder.add(op).result
        return value

    @property
    def axes(self) -> list[int]:
        """For each axis of the total, that of the elements, or -1."""
        axes = list(range(len(extents_of(self.elements))))
        for view in (step for step in self.steps if isinstance(step, tile.ViewOp)):
            axes = [axes[axis] if axis >= 0 else -1 for axis in view.axes.data]
        return axes

    def like_the_elements(self, builder: Builder, total: SSAValue) -> SSAValue:
        axes, rank = self.axes, len(extents_of(self.elements))
        return builder.view(total, [axes.index(axis) if axis in axes else -1 for axis in range(rank)])

    def terms_between(self, builder: Builder, low: SSAValue, high: SSAValue) -> SSAValue:
        """How many elements one total has between these positions."""
        reduced = (extents_of(x.source)[x.axis.data] for x in self.steps if isinstance(x, tile.ReduceOp))
        symbols = tile.symbols_of(tile.kernel_of(self.steps[0]))
        count = builder.map("max", builder.map("sub", high, low), 0)
        for extent in (extent for extent in reduced if not isinstance(extent, Axis)):
            count = builder.map("mul", count, builder.map("max", builder.size(Size.of(extent), symbols), 0))
        return builder.cast(count, dtype_of(self.elements))


def squares_in(later: Accumulation, first: Accumulation) -> list[Squares]:
    """Those of a later loop that the first could take over."""
    is_alike = (later.range.low, later.range.high) == (first.range.low, first.range.high)
    is_free = all(x.range.axis.data.size is None and x.range.number.has_one_use() for x in (first, later))
    if not is_alike or not is_free or later.needs != [first.loop]:
        return []
    found = (_squares(later, variable) for variable, join in enumerate(later.joins) if join == "add")
    return [x for x in found if x and first.loop not in _needed_for(x.elements)]


def _needed_for(value: SSAValue) -> set[object]:
    needed = Slice([])
    needed.extend(values=[value])
    return {*needed.ops}


def _squares(found: Accumulation, variable: int) -> Squares | None:
    body = found.loop.body.block
    total, terms = body.args[1 + variable], tile.operands_of(terminator_of(body).operands[variable], "add")
    if total not in terms or dtype_of(total) not in (dtypes.f32, dtypes.f64):
        return None
    value, steps = terms[terms[0] is total], list[tile.ReduceOp | tile.ViewOp]()
    if value.type != total.type:
        return None
    while isinstance(op := value.owner, tile.ViewOp) or (
        isinstance(op, tile.ReduceOp) and op.kind.data == "add"
    ):
        value, steps = op.source, [op, *steps]
    factors = tile.operands_of(value, "mul")
    sides = tile.operands_of(factors[0], "sub") if factors and factors[0] is factors[1] else ()
    reduced = [extents_of(x.source)[x.axis.data] for x in steps if isinstance(x, tile.ReduceOp)]
    if not sides or [e for e in reduced if isinstance(e, Axis)] != [found.range.axis.data]:
        return None
    elements, centre = sides[::-1] if defined_inside(sides[1], found.loop) else sides
    if defined_inside(centre, found.loop) or extents_of(elements) != extents_of(value):
        return None
    squares = Squares(variable, elements, centre, steps)
    kept = {axis for axis, extent in zip(squares.axes, extents_of(total)) if extent != 1}
    return squares if all(e == 1 or axis in kept for axis, e in enumerate(extents_of(centre))) else None


def sweep_once(
    first: Accumulation, later: Accumulation, squares: Sequence[Squares], low: SSAValue, high: SSAValue
) -> Sequence[SSAValue]:
    """Below both loops, a new one over a share. Gives the first's totals, and then the parts of each sum."""
    builder = Builder.after(later.loop)
    sums = [later.loop.res[x.variable] for x in squares for _ in range(PARTS)]
    initial = [*first.loop.iter_args, *(builder.constant(0, dtype_of(x), extents_of(x)) for x in sums)]
    # Three passes: over the first elements, over all, and over all again if a pivot was too far off.
    passes, body = add_for(builder, builder.constant(0), builder.constant(3), builder.constant(1), initial)
    number, *before = body.block.args
    sample = body.map("min", body.map("add", low, tunables.PIVOT_SAMPLE), high)
    last_stop = body.map("select", body.map("lt", number, 2), sample, high)
    is_needed, pivots = body.map("lt", number, 2), []
    for i, square in enumerate(squares):
        pivot, distances, squared = before[len(first.joins) + PARTS * i :][:PARTS]
        pivot, was_far = _better_pivot(
            body, pivot, distances, squared, square.terms_between(body, low, last_stop)
        )
        is_needed, pivots = body.map("or", is_needed, was_far), [*pivots, pivot]
    branch, then, otherwise = add_if(body, is_needed, before)
    stop = then.map("select", then.map("eq", number, 0), sample, high)
    then.add(scf.YieldOp(*_sweep(then, first, later, dict(zip(pivots, squares)), low, stop)))
    otherwise.add(scf.YieldOp(*before))
    body.add(scf.YieldOp(*branch.results))
    return passes.res


def _better_pivot(
    builder: Builder, pivot: SSAValue, distances: SSAValue, squares: SSAValue, count: SSAValue
) -> tuple[SSAValue, SSAValue]:
    """The mean, if it is finite, and whether any pivot was too far from its own."""
    shift = builder.map("mul", builder.map("div", distances, builder.map("max", count, 1)), 1 / _SHRUNK)
    mean = builder.map("add", pivot, shift)
    is_finite = _is_finite(builder, mean)
    cancelled = builder.map("mul", builder.map("mul", shift, shift), count)
    is_far = builder.map("ge", cancelled, builder.map("mul", squares, _MOST_CANCELLED))
    is_far = builder.map("and", builder.map("and", is_far, is_finite), builder.map("ne", mean, pivot))
    flags = builder.cast(is_far, dtypes.i32)
    for axis in (axis for axis, extent in enumerate(extents_of(flags)) if extent != 1):
        flags = builder.add(tile.ReduceOp("max", flags, axis)).result
    return builder.map("select", is_finite, mean, pivot), builder.map("gt", builder.view(flags, []), 0)


def _is_finite(builder: Builder, value: SSAValue) -> SSAValue:
    return builder.map("lt", builder.map("abs", value), math.inf)


def _sweep(
    builder: Builder,
    first: Accumulation,
    later: Accumulation,
    squares: dict[SSAValue, Squares],
    low: SSAValue,
    high: SSAValue,
) -> list[SSAValue]:
    """`squares` are by their pivots. The loop has both bodies, and CSE leaves one of each load."""
    axis, totals = first.range.axis.data, len(first.joins)
    zeros = [builder.constant(0, dtype_of(x), extents_of(x)) for x in squares for _ in range(2)]
    about = {pivot: square.like_the_elements(builder, pivot) for pivot, square in squares.items()}
    count = builder.add(tile.CountOp(low, high, axis)).result
    loop, body = add_for(
        builder, builder.constant(0), count, builder.constant(1), [*first.loop.iter_args, *zeros]
    )
    cut, carried = body.add(tile.RangeOp(low, high, body.block.args[0], axis)), iter(body.block.args[1:])
    copies: dict[SSAValue, SSAValue] = dict(zip(first.loop.body.block.args[1:], carried))
    copies |= zip(later.loop.body.block.args[1:], later.loop.iter_args)  # what follows from these is dead
    for found in (first, later):
        copies |= zip(found.range.results, cut.results)
        for op in (op for op in list(found.loop.body.ops)[:-1] if op is not found.range):
            body.add(op.clone(copies))
    rename_extents(loop, {later.range.axis.data: axis})
    updates = [copies.get(x, x) for x in terminator_of(first.loop.body.block).operands]
    for pivot, square in squares.items():
        distances = body.map("sub", copies[square.elements], about[pivot])
        for terms in (body.map("mul", distances, _SHRUNK), body.map("mul", distances, distances)):
            updates.append(body.map("add", next(carried), square.summed(body, terms)))
    body.add(scf.YieldOp(*updates))
    sums = iter(loop.res[totals:])
    return [*loop.res[:totals], *(x for pivot in squares for x in (pivot, next(sums), next(sums)))]


def about_the_centre(
    builder: Builder, square: Squares, parts: Sequence[SSAValue], count: SSAValue
) -> SSAValue:
    """A share's Σ (x - c)². About an infinite centre it is infinite, or NaN if an element is that too."""
    pivot, distances, squares = parts
    centre = square.centre
    if is_tile(centre):
        centre = builder.view(centre, [-1] * (len(extents_of(pivot)) - len(square.axes)) + square.axes)
    gap = builder.map("sub", pivot, centre)
    slope = builder.map("add", builder.map("mul", distances, 2 / _SHRUNK), builder.map("mul", count, gap))
    moved = builder.map("add", squares, builder.map("mul", gap, slope))
    finite = builder.map("select", _is_finite(builder, squares), moved, squares)
    infinite = builder.map("add", squares, builder.map("abs", builder.map("sub", distances, centre)))
    return builder.map("select", _is_finite(builder, centre), finite, infinite)
