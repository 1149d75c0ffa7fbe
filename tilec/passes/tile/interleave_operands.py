"""Permutes the K axis of a quantised GEMM, so that each thread dequantises whole words of operand A.

    %c = tile.dot %a, %b     ─►     %c = tile.dot shuffled(%a), shuffled(%b)

An MMA wants a thread to hold columns 0, 1, 8, 9, 16, 17, 24, 25 of every 32: of fp4, four bytes far apart.
The order of the sum is free, so it gets columns 0 to 7 instead, and operand B is written to shared
memory to match. Both must therefore pass through registers. The shuffle only renames them.

Or B comes from a temp that serves nothing else, and the stage that writes the temp shuffles it. A thread of
the GEMM then takes a quarter of each step: 16 bytes of fp4, with just two scales.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.accesses import is_dense
from tilec.analysis.bounds import Bounds
from tilec.cost import tunables
from tilec.cost.live_tiles import stays_in_registers
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import dtype_of, is_tile, shape_of, tensor_of
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import ops_in

_LANES, _GROUP = 4, 32  # that share a row of an operand; the fewest columns that are shuffled together


class InterleaveOperands(ModulePass):
    name = "interleave-operands"
    needs = Form.PADDED.up_to(Form.SCHEDULED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for temp in ops_in(op, tile.TempOp):
            _shuffle_temp(temp.result)
        for stage in tile.stages_in(op):
            shuffled: dict[tuple[SSAValue, int], SSAValue] = {}
            for dot in ops_in(stage, tile.DotOp):
                if _gains(dot) and _is_decoded(dot.b):
                    rank = len(shape_of(dot.a))
                    dot.operands[0] = _shuffled(dot.a, rank - 1, shuffled)
                    dot.operands[1] = _shuffled(dot.b, rank - 2, shuffled)


def _shuffle_temp(temp: SSAValue) -> None:
    """If one store writes whole groups of it, and all that is loaded of it goes into such products."""
    stores = [op for use in temp.uses if isinstance(op := use.operation, tile.StoreOp)]
    loads = [op for use in temp.uses if isinstance(op := use.operation, tile.LoadOp)]
    products = [(load, dot) for load in loads for dot in _products_of(load.result)]
    dots = [dot for _, dot in products if dot and _gains(dot)]
    if len(stores) != 1 or not dots or (len(dots), len(loads) + 1) != (len(products), len(list(temp.uses))):
        return
    store, bounds = stores[0], Bounds(tile.kernel_of(stores[0]))
    group = min(tunables.DECODED_K_STEP, *(shape_of(dot.a)[-1] for dot in dots))

    def takes_whole_groups(access: tile.Access) -> bool:
        (start, _, axis), rank = access.indices[-1], len(shape_of(access.tile))
        is_plain = is_dense(access) and not access.mask and axis >= 0 and rank == 2
        ends = (start, access.lengths[axis]) if is_plain else ()
        return (
            is_plain
            and shape_of(access.tile)[axis] % group == 0
            and all(bounds(x).divisible_by(group) for x in ends)
        )

    is_summed = all(dot and _axis_summed(dot) == load.indices[-1].axis for load, dot in products)
    has_whole_rows = all(factor % group == 0 for _, factor in tensor_of(temp).shape[-1].terms)
    are_zeros = all(tile.constant_of(load.value) == 0 for load in loads)
    if is_summed and has_whole_rows and are_zeros and all(map(takes_whole_groups, (store, *loads))):
        store.operands[-1] = _shuffled(store.value, store.indices[-1].axis, {}, group)
        for dot in dots:
            dot.operands[0] = _shuffled(dot.a, 1, {}, group)


def _products_of(value: SSAValue) -> Iterator[tile.DotOp | None]:
    """Those whose B it is, and None for any other user."""
    for use in value.uses:
        if isinstance(user := use.operation, tile.ViewOp):
            yield from _products_of(user.result)
        else:
            yield (
                user
                if isinstance(user, tile.DotOp) and use.index == 1 and len(shape_of(value)) == 2
                else None
            )


def _axis_summed(dot: tile.DotOp) -> int:
    """Of the tile that B is a view of."""
    value, axis = dot.b, 0
    while isinstance(view := value.owner, tile.ViewOp) and axis >= 0:
        value, axis = view.source, view.axes.data[axis]
    return axis


def _gains(dot: tile.DotOp) -> bool:
    depth, stage = shape_of(dot.a)[-1], stage_of(dot)
    if stage is None or stage.warps_across > 1:
        return False
    from_registers = dot.runs_on in (MmaUnit.WGMMA, MmaUnit.MMA_SYNC) and stays_in_registers(dot.a)
    return from_registers and depth >= _GROUP and depth.bit_count() == 1 and _is_decoded(dot.a)


def _is_decoded(value: SSAValue) -> bool:
    """Whether it is made, within each thread, from a load of bytes."""
    while isinstance(op := value.owner, tile.MapOp | tile.ViewOp | tile.RepackOp):
        whole = [
            x for x in op.operands if is_tile(x) and (len(op.operands) == 1 or shape_of(x) == shape_of(value))
        ]
        if not whole:
            return False
        value = whole[0]
    return isinstance(op, tile.LoadOp) and not is_tile(op.base) and dtype_of(value).bits == 8


def _shuffled(
    value: SSAValue, axis: int, made: dict[tuple[SSAValue, int], SSAValue], group: int = _GROUP
) -> SSAValue:
    if (value, axis) not in made:
        builder, shape = Builder.after_definition(value), shape_of(value)
        if isinstance(view := value.owner, tile.ViewOp):  # it stays last, for `lower-to-sm` to see
            return builder.view(_shuffled(view.source, view.axes.data[axis], made, group), view.axes.data)
        split = (*shape[:axis], shape[axis] // group, _LANES, group // _LANES // 2, 2, *shape[axis + 1 :])
        order = [*range(axis + 1), axis + 2, axis + 1, *range(axis + 3, len(split))]
        swapped = builder.view(builder.add(tile.ReshapeOp(value, split)).result, order)
        made[value, axis] = builder.add(tile.ReshapeOp(swapped, shape)).result
    return made[value, axis]
