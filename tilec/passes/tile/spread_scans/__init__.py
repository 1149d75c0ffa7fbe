"""A single-pass scan: gives each chunk of a long scan a block, where the grid would leave the GPU idle.

    scf.for %trip = 0 to %chunks iter_args(%earlier) {      tile.grid %chunks {
      %parts = tile.scan %x {chunked}                         %trip = tile.atomic %mailbox, 1 kind="add"
      %y = combine(%earlier, %parts)                 ─►       %parts = tile.scan %x
      scf.yield last of %y                                    %earlier = look back, with the last of %parts
    }                                                         %y = combine(%earlier, %parts)
    what follows                                              scf.if %trip is the last { what follows }

A block takes its chunk from a counter and waits only for earlier tickets, whose blocks have started. So they
need not all be resident. `chains.py` says which loops can be spread, and `look_back.py` how blocks look back.
"""

from __future__ import annotations

import math

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defining_op, terminator_of
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost import tunables
from tilec.cost.long_scans import Spread, spread_for
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import MAILBOX_ROW, stage_of
from tilec.dialects.types import Axis, Tensor, TensorType, extents_of
from tilec.passes.rewriting import add_if, erase, kernels_in, move, ops_in
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.spread_scans.chains import Sweep, sweep_in
from tilec.passes.tile.spread_scans.cuts import cut_off_first_sweep
from tilec.passes.tile.spread_scans.look_back import LookBack, words_of
from tilec.passes.tile.strip_mining import AxisNames, rename_axes


class SpreadScans(ModulePass):
    name = "spread-scans"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            stages = [
                x for x in tile.stages_in(kernel) if any(scan.chunked for scan in ops_in(x, tile.ScanOp))
            ]
            if any([_spread_each_sweep(stage) for stage in stages]):
                simplify(kernel)


def _spread_each_sweep(stage: tile.StageOp) -> bool:
    was_cut = False
    while cut_off_first_sweep(stage, _spread):
        was_cut = True
    return _spread(stage) or was_cut


def _spread(stage: tile.StageOp) -> bool:
    kernel = tile.kernel_of(stage)
    bounds, sweep = Bounds(kernel), sweep_in(stage, ScalarPolynomials(kernel))
    if sweep is None:
        return False
    grid = [(axis.extent, axis.span) for axis in sweep.grid]
    words = max(sum(map(words_of, chain.totals)) for chain in sweep.chains)
    if (spread := spread_for(stage, grid, sweep.axis, sweep.span, words, bounds)) is None:
        return False
    chunks = Size.call("cdiv", sweep.span, spread.sizes[sweep.axis])
    counts = [
        Size.call("cdiv", span, axis.size or spread.sizes[axis]) if axis else span for axis, span in grid
    ]
    totals = [total for chain in sweep.chains for total in chain.totals]
    row_words = chunks * sum(words_of(x) * spread.elements(extents_of(x), sweep.axis) for x in totals) + 1
    rows = math.prod((Size.call("max", count, 0) for count in counts), start=Size.of(1))
    size = Size.call("cdiv", rows * row_words, MAILBOX_ROW) * MAILBOX_ROW
    symbols, most = tile.symbols_of(kernel), tunables.MOST_MAILBOX_BYTES // dtypes.u64.bytes
    if bounds.of_size(size, symbols).high > most:
        host = Builder.before(stage)
        _keep_serial_unless(host.map("le", host.size(size, symbols), most), stage)
    type = TensorType(Tensor(dtypes.u64, (size,), TensorClass(0, 16)))
    mailbox = Builder.before(stage).add(tile.TempOp("mailbox", type, is_mailbox=True)).result
    mailbox.name_hint = "mailbox"
    _make_a_grid(sweep, spread, mailbox, row_words)
    stage.attributes.pop("split", None)  # which says why the loop stayed whole
    rename_axes(stage, {axis: Axis(axis.name, size) for axis, size in spread.sizes.items()})
    return True


def _keep_serial_unless(fits: SSAValue, stage: tile.StageOp) -> None:
    """The host picks between the stage and a copy that stays as it is."""
    _, then, otherwise = add_if(Builder.before(stage), fits)
    serial, names = otherwise.add(stage.clone()), AxisNames(tile.kernel_of(stage))
    move(stage, then)
    for side in (then, otherwise):
        side.add(scf.YieldOp())
    axes = (op.axis.data for op in ops_in(serial, tile.RangeOp))
    rename_axes(serial, {axis: names.new(f"{axis.name}_", 2, axis.size) for axis in axes})


def _make_a_grid(sweep: Sweep, spread: Spread, mailbox: SSAValue, row_words: Size) -> None:
    loop, symbols = sweep.loop, tile.symbols_of(tile.kernel_of(sweep.loop))
    assert loop.parent is not None
    ops, stage = list(loop.parent.ops), stage_of(loop)
    first = max((i + 1 for i, op in enumerate(ops) if isinstance(op, tile.RangeOp)), default=0)
    assert stage is not None
    # The chunks are the slowest axis, so that those before a block's own have had a start on it, and blocks
    # that run together read neighbouring columns.
    inner, outside = list(stage.body.block.ops), Builder(stage.body.block, None, loop.location)
    zero, one = outside.constant(0), outside.constant(1)
    count = outside.add(tile.CountOp(zero, outside.size(sweep.span, symbols), sweep.axis)).result
    chunks = outside.add(tile.GridOp(count)).body.block
    for op in inner:
        move(op, outside.inside(chunks))
    body, row = outside.inside(loop.parent), zero
    for axis in sweep.grid:
        row = body.map("add", body.map("mul", row, defining_op(axis.number).operands[0]), axis.number)
    counter = body.map("mul", row, body.size(row_words, symbols))
    ticket = body.add(tile.AtomicOp("add", mailbox, [tile.Index(counter, one)], body.constant(1, dtypes.u64)))
    # As a distance from the block's own number, which `prefetch-loads` takes for 0 in a later block.
    distance = body.map("sub", body.cast(ticket.result, dtypes.i64), chunks.args[0])
    trip = body.add(
        tile.AssumeOp(body.map("add", chunks.args[0], distance), 0, spread.most_chunks - 1)
    ).result
    is_last = body.map("eq", trip, body.map("sub", count, 1))
    look_back = LookBack(mailbox, body.map("add", counter, 1), trip, count, spread, sweep.axis)
    loop.body.block.args[0].replace_all_uses_with(trip)
    for chain in sweep.chains:
        chain.replace_variables(look_back, is_last)
    *work, _ = loop.body.ops
    for op in (*ops[first : ops.index(loop)], *work):
        move(op, body)
    for result, value in zip(loop.res, terminator_of(loop.body.block).operands):
        result.replace_all_uses_with(value)
    _, last, otherwise = add_if(body, is_last)
    for op in ops[ops.index(loop) + 1 :]:
        move(op, last)
    for side in (last, otherwise):
        side.add(scf.YieldOp())
    erase(loop)
