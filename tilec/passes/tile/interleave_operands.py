"""Permutes the K axis of a quantised GEMM, so that each thread dequantises whole words of operand A.

    %c = tile.dot %a, %b     ─►     %c = tile.dot shuffled(%a), shuffled(%b)

An MMA wants a thread to hold columns 0, 1, 8, 9, 16, 17, 24, 25 of every 32: of fp4, four bytes far apart.
The order of the sum is free, so it gets columns 0 to 7 instead, and operand B is written to shared
memory to match. Both must therefore pass through registers. The shuffle only renames them.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.cost.live_tiles import stays_in_registers
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, is_tile, shape_of
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import ops_in

_DIGITS = (4, 4, 2)  # of a column among 32: the lane, the pair within it, and the element within that


class InterleaveOperands(ModulePass):
    name = "interleave-operands"
    needs = Form.PADDED.up_to(Form.SCHEDULED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            shuffled: dict[tuple[SSAValue, int], SSAValue] = {}
            for dot in ops_in(stage, tile.DotOp) if stage.warps_across == 1 else ():
                if _gains(dot):
                    rank = len(shape_of(dot.a))
                    dot.operands[0] = _shuffled(dot.a, rank - 1, shuffled)
                    dot.operands[1] = _shuffled(dot.b, rank - 2, shuffled)


def _gains(dot: tile.DotOp) -> bool:
    depth = shape_of(dot.a)[-1]
    from_registers = dot.runs_on in (MmaUnit.WGMMA, MmaUnit.MMA_SYNC) and stays_in_registers(dot.a)
    return from_registers and depth >= 32 and depth.bit_count() == 1 and all(map(_is_decoded, (dot.a, dot.b)))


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


def _shuffled(value: SSAValue, axis: int, made: dict[tuple[SSAValue, int], SSAValue]) -> SSAValue:
    if (value, axis) not in made:
        builder, shape = Builder.after_definition(value), shape_of(value)
        if isinstance(view := value.owner, tile.ViewOp):  # it stays last, for `lower-to-sm` to see
            return builder.view(_shuffled(view.source, view.axes.data[axis], made), view.axes.data)
        split = (*shape[:axis], shape[axis] // 32, *_DIGITS, *shape[axis + 1 :])
        order = [*range(axis + 1), axis + 2, axis + 1, *range(axis + 3, len(split))]
        swapped = builder.view(builder.add(tile.ReshapeOp(value, split)).result, order)
        made[value, axis] = builder.add(tile.ReshapeOp(swapped, shape)).result
    return made[value, axis]
