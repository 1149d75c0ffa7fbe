"""Gives a block only some trips of a tile's main loop, for split-K within a cluster and for stream-K.

    %acc = scf.for %k = 0 to %n { … }           %part = scf.for %k = %from to %to { … }
    epilogue(%acc)                       ─►     %finishes, %acc = sm.cluster_sum parts(%part)
                                                scf.if %finishes { epilogue(%acc) }

The parts are added in a fixed order, so results repeat. `cost/shared_loops.py` says which stages allow this,
and `dealing.py` which trips each block gets.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import GRID_LOOP, defined_inside, inner_loops_around
from tilec.analysis.slices import operand_slice
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.syntax import place_of
from tilec.dialects.types import dtype_of
from tilec.errors import CompileError
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import add_if, kernels_in, move, ops_in, remove_dead_code, replace
from tilec.passes.sm.share_main_loops.dealing import Work, deal_in_clusters, deal_in_streams


class ShareMainLoops(ModulePass):
    name = "share-main-loops"
    needs = Form.SCHEDULED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                if stage.split_k or stage.stream_k:
                    remove_dead_code(stage)  # such as the grid's cursor
                    _share(stage, Bounds(kernel))


def _share(stage: tile.StageOp, bounds: Bounds) -> None:
    dots = [dot for dot in ops_in(stage, tile.DotOp) if dot.runs_on is not MmaUnit.FMA]
    loop = next((loops[-1] for dot in dots if (loops := inner_loops_around(dot))), None)
    grid = loop and loop.parent_op()
    if not (isinstance(loop, scf.ForOp) and isinstance(grid, scf.ForOp) and GRID_LOOP in grid.attributes):
        raise CompileError("the stage has no main loop that blocks could share", place_of(stage))
    host = _hoist_to_the_host(stage, [grid.ub, loop.lb, loop.ub])
    trips = host.map("max", host.cast(host.map("sub", loop.ub, loop.lb), dtype_of(grid.ub)), 0)
    deal = deal_in_clusters if stage.split_k else deal_in_streams
    share = deal(Work(stage, grid.ub, trips, bounds), Builder.before(grid))
    *work, _ = grid.body.block.ops
    known = bounds(number := grid.body.block.args[0])
    number.replace_all_uses_with(share.builder.add(tile.AssumeOp(share.tile, known.low, known.high)).result)
    for op in work:
        move(op, share.builder)
    replace(grid, [])
    _keep_to(loop, share.start, share.stop, share.is_first, bounds)
    after = Builder.after(loop)
    sums = after.add(share.add_up(after, loop.res))
    for part, total in zip(loop.res, sums.totals):
        part.replace_uses_with_if(total, lambda use: use.operation is not sums)
    _, finishing, otherwise = add_if(after, sums.finishes)
    for op in work[work.index(loop) + 1 :]:
        move(op, finishing)
    finishing.add(scf.YieldOp())
    otherwise.add(scf.YieldOp())


def _hoist_to_the_host(stage: tile.StageOp, values: list[SSAValue]) -> Builder:
    needed = operand_slice(values, lambda value: defined_inside(value, stage))
    host = Builder.before(stage)
    for op in [op for op in stage.walk() if not needed.isdisjoint(op.results)]:
        move(op, host)
    return host


def _keep_to(loop: scf.ForOp, start: SSAValue, stop: SSAValue, is_first: SSAValue, bounds: Bounds) -> None:
    """The first share starts from the loop's initial values, and the others from zero."""
    builder, counter = Builder.before(loop), bounds(loop.body.block.args[0])
    ends = [builder.map("add", loop.lb, builder.cast(end, dtype_of(loop.lb))) for end in (start, stop)]
    ends = [builder.add(tile.AssumeOp(end, counter.low, counter.high + 1)).result for end in ends]
    initial = [
        x if tile.constant_of(x) == 0 else builder.map("select", is_first, x, 0) for x in loop.iter_args
    ]
    loop.operands = [*ends, loop.step, *initial]
