"""Unrolls a loop that updates a tile a row at a time, as a triangular solve or a factorisation does.

    scf.for %r = 1 to 64 iter_args(%t) {                 scf.for %r = 1 to 64 iter_args(%t) {
      %new = tile.map select(iota == %r, …, %t)   ─►       …
    }                                                    } {unrolled}

Registers cannot be indexed, so each trip would compute every row and keep one. Code generation writes the
marked loop out with its counter as a constant, and each trip then touches only the registers of its own row.
"""

from __future__ import annotations

import math

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import constant_trips, without_views
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.forms import Form
from tilec.dialects.types import is_tile, layout_of
from tilec.passes.rewriting import ops_in


class UnrollSubstitutions(ModulePass):
    name = "unroll-substitutions"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            for loop in filter(_is_worth_unrolling, ops_in(stage, scf.ForOp)):
                loop.attributes[sm.UNROLLED] = UnitAttr()


def _elements(op: Operation) -> int:
    """In a thread."""
    tiles = () if isinstance(op, tile.ViewOp | tile.IotaOp | scf.YieldOp) else filter(is_tile, op.results)
    return max((math.prod(layout_of(x).local_shape) for x in tiles), default=0)


def _picks_a_register(op: Operation) -> bool:
    if not isinstance(op, tile.MapOp) or op.kind.data != "eq":
        return False
    return (
        isinstance(without_views(op.of[0]).owner, tile.IotaOp)
        and _elements(op) >= tunables.LEAST_UNROLLED_ROWS
    )


def _is_worth_unrolling(loop: scf.ForOp) -> bool:
    trips, ops = constant_trips(loop), list(loop.body.ops)
    if not trips or any(op.regions or isinstance(op, sm.Mma) for op in ops):
        return False
    counters: set[SSAValue] = {loop.body.block.args[0]}
    for op in ops:  # a loop that counts down has one of its own
        if isinstance(op, tile.MapOp) and op.kind.data in ("add", "sub") and not is_tile(op.result):
            is_known = all(x in counters or tile.constant_of(x) is not None for x in op.of)
            counters |= {op.result} if is_known else set()
    picks = any(_picks_a_register(use.operation) for counter in counters for use in counter.uses)
    return picks and len(trips) * sum(map(_elements, ops)) <= tunables.MOST_UNROLLED_ELEMENTS
