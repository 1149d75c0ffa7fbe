"""Sums over all rows, as a norm's weights and a bias have for gradients, in the stage that has those rows.

Each block walks a share of the rows and keeps partial sums, which a small second launch adds up.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from tilec import dtypes
from tilec.cost import tunables
from tilec.ir import Range, Value
from tilec.torch_backend.operations import Foreign, Map, Reduce, View
from tilec.torch_backend.sizes import Size, typical
from tilec.torch_backend.space import Access
from tilec.torch_backend.stages.loop_nest import Body, LoopNest, Tile
from tilec.torch_backend.writer import Stage, Writer


@dataclass(eq=False)
class ColumnSums:
    """All its loop nests have the same two axes. The first takes rows whole, and the others columns."""

    rows: LoopNest
    sums: list[LoopNest]

    @property
    def loads(self) -> Sequence[View]:
        others = (view for nest in self.sums for view in nest.loads if view not in self.rows.stores)
        return [*self.rows.loads, *others]

    @property
    def stores(self) -> Sequence[View]:
        return [view for nest in (self.rows, *self.sums) for view in nest.stores]

    @property
    def origins(self) -> Sequence[str]:
        return [origin for nest in (self.rows, *self.sums) for origin in nest.origins]

    @property
    def long_sizes(self) -> Collection[Size]:
        return ()

    def write(self, writer: Writer) -> None:
        k, (height, width) = writer.k, map(writer.size, _shape(self.rows))
        resident = 2 * (tunables.PARTIAL_ROW_ELEMENTS // 2 // typical(_shape(self.rows)[1]))
        shares = tunables.PARTIAL_ROWS * max(1, min(resident, tunables.SPLIT_BLOCKS_PER_MULTIPROCESSOR))
        parts = [k.temp("parts", dtypes.f32, [shares, width]) for _ in self.sums]

        def step(m: Range, totals: tuple[Value, ...]) -> tuple[Value, ...]:
            stored = Body(self.rows, writer, {self.rows.tiled[0]: m}).write()
            return tuple(x + _terms(nest, writer, m, stored).sum(0) for x, nest in zip(totals, self.sums))

        with k.grid() as grid:
            share, each = grid.range(shares), (height + (shares - 1)) // shares
            start, zeros = share * each, tuple(k.zeros([width]) for _ in parts)
            totals = k.for_tiles(k.call("minimum", start + each, height), zeros, step, start=start, name="m")
            for part, total in zip(parts, totals):
                part[share, :] = total
        with k.grid() as grid:
            n = grid.tiles(width, name="n")
            for part, nest in zip(parts, self.sums):
                total = Tile(part[:, n].sum(0), (*nest.tiled,))
                Body(nest, writer, {nest.tiled[0]: n}, {_sum_in(nest)[0]: total}).store()


def _shape(nest: LoopNest) -> list[Size]:
    return [axis.length for axis in nest.axes.values()]


def _sum_in(nest: LoopNest) -> tuple[Access, Access]:
    return next((result, operands[0]) for op, result, operands in nest.members if isinstance(op, Reduce))


def _terms(nest: LoopNest, writer: Writer, m: Range, stored: dict[View, Value]) -> Value:
    """What it sums, for these rows."""
    turned, axes = copy.copy(nest), tuple(nest.axes)
    turned.tiled, turned.whole = nest.whole, nest.tiled
    k, extents = writer.k, [m, writer.size(_shape(nest)[1])]
    views = [(x, nest.view(x)) for x in nest.growth.loads]
    known = {
        x: Tile(k.call("broadcast_to", stored[view], extents), axes) for x, view in views if view in stored
    }
    body = Body(turned, writer, {turned.tiled[0]: m}, known)
    return body.broadcast(body.tile(_sum_in(nest)[1]), axes)


def _takes_rows(nest: LoopNest) -> bool:
    if len(nest.whole) != 1 or [*nest.tiled, *nest.whole] != list(nest.axes) or len(nest.axes) != 2:
        return False
    height, width = _shape(nest)
    fits = width.is_Integer and width <= tunables.PARTIAL_ROW_ELEMENTS
    is_tall = not height.is_Integer or height > tunables.SHORT_COLUMN
    return bool(fits and is_tall) and len(nest.copies) == len(nest.stores)


def _sums_columns(nest: LoopNest) -> bool:
    others = [op for op, _, _ in nest.members if not isinstance(op, Map)]
    if len(others) != 1 or not isinstance(others[0], Reduce) or len(nest.axes) != 2:
        return False
    return (
        (others[0].function, others[0].result.dtype) == ("sum", torch.float32)
        and [*nest.whole, *nest.tiled] == list(nest.axes)
        and all(nest.moving(target) == nest.tiled for _, target in nest.copies)
    )


def _can_join(steps: Sequence[Foreign | Stage], first: int, second: int, rows: LoopNest) -> bool:
    """Whether the sum at `second` reads what the rows at `first` have on the chip, and can move there."""
    nest, host = steps[second], steps[first]
    assert isinstance(nest, LoopNest) and not isinstance(host, Foreign)
    matrices = {view for view in nest.loads if list(view.shape) == _shape(rows)}
    if _shape(nest) != _shape(rows) or matrices.isdisjoint([*rows.loads, *rows.stores]):
        return False
    handed = {rows.view(target) for _, target in rows.copies if len(rows.moving(target)) == 2}
    handed &= {nest.view(x) for x in nest.growth.loads} if first < second else set()
    read = {x.buffer for x in nest.growth.loads if nest.view(x) not in handed}
    written = {view.buffer for view in nest.stores}
    for step in (steps[n] for n in range(min(first, second), max(first, second) + 1) if n != second):
        if isinstance(step, Foreign) or any(view.buffer in read | written for view in step.stores):
            return False
        if any(view.buffer in written for view in step.loads):
            return False
    return True


def join_column_sums(steps: Sequence[Foreign | Stage]) -> list[Foreign | Stage]:
    hosts = {n: step for n, step in enumerate(steps) if isinstance(step, LoopNest) and _takes_rows(step)}
    joined, moved = list(steps), set[int]()
    for second, nest in enumerate(steps):
        if isinstance(nest, LoopNest) and _sums_columns(nest):
            near = sorted(hosts, key=lambda first: abs(first - second))
            if (first := next((n for n in near if _can_join(joined, n, second, hosts[n])), None)) is not None:
                earlier = host.sums if isinstance(host := joined[first], ColumnSums) else []
                joined[first] = ColumnSums(hosts[first], [*earlier, nest])
                moved.add(second)
    return [step for number, step in enumerate(joined) if number not in moved]
