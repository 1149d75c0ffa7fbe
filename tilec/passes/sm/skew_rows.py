"""Gives wide accesses to rows of narrow elements that start misaligned or have an odd length.

    %x = tile.load %x starts(%row, 0) lengths(%m, %n)
becomes
    %x = tile.load %x starts(%row, %positions) mask(%valid) skewed=8 body=768 aligned

Maps and reductions cannot tell in which order a tile holds a row. So each row's *body* begins at an aligned
element, which differs from row to row, and goes on in whole runs. The last run of each thread takes the rest,
from both ends, one element at a time. With 4 threads and runs of 4, a row of 39 that is aligned from 5 on is

    body:  5 6 7 8 | 9 10 11 12 | … | 29 30 31 32 | padding
    rest:  0 4 36 - | 1 33 37 - | 2 34 38 - | 3 35 - -

One access sets the order, and all that it meets in maps follow. `codegen/skewed.py` shifts their runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import IntAttr, ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import contiguous_axis, is_dense, stays_inside, widest_vector
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defining_op, written_tensors
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.rows import reduced_rows, row_layout, widest_share
from tilec.cost import tunables
from tilec.cost.row_timing import skewed_run
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import Layout
from tilec.dialects.syntax import IntsAttr
from tilec.dialects.types import dtype_of, is_tile, shape_of, tensor_of, value_type
from tilec.passes.rewriting import erase, kernels_in, move, ops_in, remove_dead_code, replace

_LEAST_THREADS = 4  # of a row. Their last runs hold its ends, of up to two runs each.
_LINE_BYTES = 128

Part = tuple[SSAValue, int]  # a tile, and its axis that runs along the row


class SkewRows(ModulePass):
    name = "skew-rows"
    needs = Form.LOWERED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            for stage in (stage for stage in tile.stages_in(kernel) if not ops_in(stage, sm.Accumulator)):
                if any(_is_narrow(access, polynomials) for access in ops_in(stage, tile.Access)):
                    _inline_single_trips(stage)
                    for rows in list(_rows_in(stage)):
                        _skew(rows, stage, polynomials)
                    remove_dead_code(stage)


def _is_narrow(access: tile.Access, polynomials: Polynomials) -> bool:
    dtype = dtype_of(access.tile)
    if dtype.bits not in (8, 16) or contiguous_axis(access) is None:
        return False
    return widest_vector(access, polynomials) * dtype.bytes < tunables.SKEWED_BELOW_BYTES


def _inline_single_trips(stage: tile.StageOp) -> None:
    """The loads of such a loop have been hoisted out of it, away from its reductions."""
    for loop in ops_in(stage, scf.ForOp):
        if [tile.constant_of(x) for x in (loop.lb, loop.ub, loop.step)] == [0, 1, 1]:
            for argument, value in zip(loop.body.block.args, (loop.lb, *loop.iter_args)):
                argument.replace_all_uses_with(value)
            *work, end = loop.body.block.ops
            for op in work:
                move(op, Builder.before(loop))
            replace(loop, list(end.operands))


@dataclass
class _Rows:
    """Reductions and stores of one block that share loads, and the tiles that they are made from."""

    shape: tuple[int, ...]
    axis: int
    sinks: list[tile.ReduceOp | tile.StoreOp]
    parts: list[Part]


def _rows_in(stage: tile.StageOp) -> Iterator[_Rows]:
    graph: nx.Graph[Operation] = nx.Graph()
    found: dict[Operation, _Rows] = {}
    for op in stage.walk():
        if isinstance(op, tile.ReduceOp | tile.StoreOp):
            value, axis = (
                (op.source, op.axis.data)
                if isinstance(op, tile.ReduceOp)
                else (op.value, contiguous_axis(op))
            )
            if axis is not None and shape_of(value)[axis] > 1:
                found[op] = _Rows(shape_of(value), axis, [op], _parts_of((value, axis)))
                loads = [x.owner for x, _ in found[op].parts if isinstance(x.owner, tile.LoadOp)]
                graph.add_edges_from((op, load) for load in loads if load.parent is op.parent)
    for component in nx.connected_components(graph):
        first, *others = (rows for op, rows in found.items() if op in component)
        if all((rows.shape, rows.axis) == (first.shape, first.axis) for rows in others):
            parts = dict.fromkeys(part for rows in (first, *others) for part in rows.parts)
            yield _Rows(first.shape, first.axis, [rows.sinks[0] for rows in (first, *others)], list(parts))


def _sources(part: Part) -> list[Part]:
    op, axis = part[0].owner, part[1]
    if isinstance(op, tile.ViewOp):
        return [(op.source, op.axes.data[axis])]
    operands = op.of if isinstance(op, tile.MapOp) else ()
    return [(x, axis) for x in operands if is_tile(x) and shape_of(x)[axis] > 1]


def _parts_of(root: Part) -> list[Part]:
    parts, waiting = {root: None}, [root]
    while waiting:
        found = [part for part in _sources(waiting.pop()) if part not in parts]
        parts |= dict.fromkeys(found)
        waiting += found
    return list(parts)


def _can_follow(part: Part, rows: _Rows, written: set[SSAValue]) -> bool:
    """Whether it can be made again in another order: as all the rows, or as a vector that they share."""
    (value, axis), op = part, part[0].owner
    is_vector = math.prod(shape_of(value)) == rows.shape[rows.axis]
    if not is_vector and ((shape_of(value), axis) != (rows.shape, rows.axis) or isinstance(op, tile.ViewOp)):
        return False
    if isinstance(op, tile.LoadOp):
        is_fresh = op.parent is rows.sinks[0].parent or op.base not in written
        return is_fresh and contiguous_axis(op) == axis and not is_tile(op.value)
    return isinstance(op, tile.MapOp | tile.ViewOp | tile.IotaOp | tile.ConstantOp)


def _is_a_plain_row(access: tile.Access, polynomials: Polynomials) -> bool:
    if not is_dense(access) or access.mask is not None or dtype_of(access.base).bits not in (8, 16, 32):
        return False
    return stays_inside(access, tensor_of(access.base).known.unit_axis or 0, polynomials)


def _length(access: tile.Access) -> SSAValue:
    return access.lengths[contiguous_axis(access) or 0]


def _skew(rows: _Rows, stage: tile.StageOp, polynomials: Polynomials) -> None:
    block, written = rows.sinks[0].parent, written_tensors(stage)
    stores = [op for op in rows.sinks if isinstance(op, tile.StoreOp)]
    loads = [x.owner for x, _ in rows.parts if isinstance(x.owner, tile.LoadOp)]
    accesses = [*stores, *sorted(loads, key=lambda load: -len(load.starts))]
    if not (
        any(_is_narrow(access, polynomials) for access in accesses)
        and all(_can_follow(part, rows, written) for part in rows.parts)
        and all(_is_a_plain_row(access, polynomials) for access in accesses)
        and len(set(map(_length, accesses))) == 1
    ):
        return
    anchor = accesses[0]  # a store has no quick way to cope with another alignment than its own
    first = next(op for op in block.ops if op in accesses) if block else anchor
    if shape_of(anchor.tile) != rows.shape or not all(
        _is_known_before(x, first) for x in (*anchor.starts, *anchor.lengths)
    ):
        return
    least = min(dtype_of(access.tile).bytes for access in accesses)
    is_reduced = (rows.shape, rows.axis) in reduced_rows(stage)
    run = skewed_run(rows.shape[rows.axis], least, is_reduced and bool(stores))
    run = widest_share(rows.shape, stage.warp_count, run)
    layout = Layout.coalesced(rows.shape, stage.warp_count, rows.axis, run)
    if is_reduced:
        layout = row_layout(rows.shape, stage.warp_count, rows.axis, run, least)
    threads = rows.shape[rows.axis] // layout.local_shape[rows.axis]
    has_body = layout.local_shape[rows.axis] > run == layout.run_length(rows.axis)
    if has_body and run * least >= tunables.SKEWED_BELOW_BYTES and threads >= _LEAST_THREADS:
        _Skewed(rows, anchor, first, run, threads).rewrite()


def _is_known_before(value: SSAValue, op: Operation) -> bool:
    owner = value.owner
    return not isinstance(owner, Operation) or owner.parent is not op.parent or owner.is_before_in_block(op)


class _Skewed:
    """Makes the tiles again in the new order. Vectors become whole tiles, since each row has its own."""

    def __init__(self, rows: _Rows, anchor: tile.Access, first: Operation, run: int, threads: int) -> None:
        self.rows, self.anchor, self.first, self.run = rows, anchor, first, run
        self.length, self.padded = _length(anchor), rows.shape[rows.axis]
        self.body = self.padded - run * threads
        self.made: dict[Part, SSAValue] = {}
        builder = Builder.before(first)
        do, places = builder.map, builder.iota(rows.shape, rows.axis)
        # Where the rest has room, a warp's runs begin at a cache line. A run's room stays on either side.
        alignment = min(run * threads // _LEAST_THREADS, _LINE_BYTES // dtype_of(anchor.tile).bytes)
        head = do("add", do("and", do("neg", do("add", self._address(builder), run)), alignment - 1), run)
        runs = do("shr", do("sub", do("sub", self.length, run), head), run.bit_length() - 1)
        taken = do("mul", do("min", do("max", runs, 0), self.body // run), run)
        # The rest is dealt to the threads in turn, so that each access to it coalesces.
        turn = do("mul", do("and", places, run - 1), threads)
        number = do("add", do("shr", places, run.bit_length() - 1), do("sub", turn, self.body // run))
        is_head = do("and", do("lt", turn, alignment + run), do("lt", number, head))
        rest = do("add", number, do("select", is_head, 0, taken))
        is_body, is_taken = do("lt", places, self.body), do("lt", places, taken)
        self.in_memory = builder.broadcast(do("select", is_body, do("add", places, head), rest), rows.shape)
        self.valid = do("select", is_body, is_taken, do("lt", rest, self.length))

    def _address(self, builder: Builder) -> SSAValue:
        """Of the first element of each of the anchor's rows."""
        base, unit = self.anchor.base, tensor_of(self.anchor.base).known.unit_axis
        address = builder.add(sm.AddressOp(base)).result
        for axis, index in enumerate(self.anchor.indices):
            is_one = axis == unit or index.axis < 0 or self.rows.shape[index.axis] == 1
            offset = index.start if is_one else builder.position(index, self.rows.shape)
            if axis != unit:
                offset = builder.map("mul", offset, builder.add(sm.StrideOp(base, axis)).result)
            address = builder.map("add", address, offset)
        return address

    def rewrite(self) -> None:
        order = {op: time for time, op in enumerate(tile.kernel_of(self.first).walk())}
        early = Builder.before(self.first)
        for value, axis in sorted(self.rows.parts, key=lambda part: order[defining_op(part[0])]):
            op = defining_op(value)
            builder = early if order[op] < order[self.first] else Builder.before(op)
            self.made[value, axis] = self._remade(op, axis, builder)
        for sink in self.rows.sinks:
            if isinstance(sink, tile.ReduceOp):
                sink.operands[0] = self.made[sink.source, self.rows.axis]
            else:
                self._access(sink, Builder.before(sink), self.made[sink.value, self.rows.axis])
                erase(sink)

    def _remade(self, op: Operation, axis: int, builder: Builder) -> SSAValue:
        dtype = dtype_of(op.results[0])
        if isinstance(op, tile.LoadOp):
            return self._access(op, builder, op.value).tile
        if isinstance(op, tile.ViewOp):
            return self.made[op.source, op.axes.data[axis]]
        if isinstance(op, tile.ConstantOp):
            return builder.constant(op.number, dtype, self.rows.shape)
        if not isinstance(op, tile.MapOp):
            return builder.cast(builder.map("select", self.valid, self.in_memory, self.padded), dtype)
        if op.kind.data == "lt" and isinstance(op.of[0].owner, tile.IotaOp) and op.of[1] is self.length:
            return self.valid

        def operand(x: SSAValue) -> SSAValue:
            if not is_tile(x) or (x, axis) in self.made:
                return self.made.get((x, axis), x)
            is_alike = len(shape_of(x)) == len(self.rows.shape)
            return x if is_alike else builder.view(x, [-1] * len(self.rows.shape))

        copy = tile.MapOp(op.kind.data, list(map(operand, op.of)), value_type(dtype, self.rows.shape))
        copy.attributes |= op.attributes
        copy.location = op.location
        return builder.add(copy).result

    def _access(self, old: tile.Access, builder: Builder, value: SSAValue) -> tile.Access:
        unit, shape = tensor_of(old.base).known.unit_axis or 0, self.rows.shape
        is_vector = shape_of(old.tile) != shape
        indices = [index._replace(axis=-1) if is_vector else index for index in old.indices]
        indices[unit] = tile.Index(
            builder.map("add", self.in_memory, indices[unit].start), indices[unit].step
        )
        lengths = list((self.anchor if is_vector else old).lengths)
        lengths[self.rows.axis] = builder.constant(self.padded)
        if isinstance(old, tile.StoreOp):
            new = tile.StoreOp(old.base, indices, value, self.valid, lengths)
        else:
            type = value_type(dtype_of(old.tile), shape)
            new = tile.LoadOp(old.base, indices, value, type, self.valid, lengths)
        new.inside = IntsAttr(tuple(sorted({unit, *(old.inside.data if old.inside else ())})))
        new.attributes |= tile.cache_hints_of(old)
        new.skewed, new.body = IntAttr(self.run), IntAttr(self.body)
        new.aligned, new.location = UnitAttr() if old is self.anchor else None, old.location
        return builder.add(new)
