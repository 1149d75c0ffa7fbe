"""A loop over tiles that can `break` is a `while`. Here it becomes a `for` whose last trips do nothing."""

from __future__ import annotations

from xdsl.dialects import func, scf
from xdsl.ir import Block, Region, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import terminator_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import ops_in


def remove_breaks(kernel: func.FuncOp) -> None:
    for loop in list(ops_in(kernel, scf.WhileOp)):
        if cut := next((op for op in loop.after_region.block.ops if isinstance(op, tile.RangeOp)), None):
            count = next(op for op in ops_in(kernel, tile.CountOp) if op.axis == cut.axis)
            _count_trips(loop, cut, count.results[0])


def _count_trips(loop: scf.WhileOp, cut: tile.RangeOp, count: SSAValue) -> None:
    """The condition only reads the variables, so it stays false once it is."""
    test, body, builder = loop.before_region.block, loop.after_region.block, Builder.before(loop)
    trip = Block(arg_types=[count.type, *body.arg_types])
    number, *variables = trip.args
    cut.number.replace_all_uses_with(number)
    for block in (test, body):
        for argument, variable in zip(block.args, variables):
            argument.replace_all_uses_with(variable)
            variable.name_hint = argument.name_hint
    for in_range in [op for op in test.ops if count in op.operands]:
        in_range.results[0].replace_all_uses_with(builder.constant(1, dtypes.bool_))
        test.erase_op(in_range)
    trip.add_ops([body.detach_op(cut), *map(test.detach_op, list(test.ops)[:-1])])
    taken = Block([body.detach_op(op) for op in list(body.ops)])
    holds, skipped = terminator_of(test).operands[0], Block([scf.YieldOp(*variables)])
    inside = builder.inside(trip)
    branch = inside.add(scf.IfOp(holds, body.arg_types, Region(taken), Region(skipped)))
    inside.add(scf.YieldOp(*branch.results))
    counted = builder.add(scf.ForOp(builder.constant(0), count, builder.constant(1), loop.arguments, trip))
    for old, new in zip(loop.results, counted.results):
        old.replace_all_uses_with(new)
        new.name_hint = old.name_hint
    loop.detach()
    loop.erase()
