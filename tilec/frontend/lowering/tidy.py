"""Last touches to a kernel's IR."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from tilec.dialects import tile


def hoist_requirements(body: Block) -> None:
    """Moves the requirements, and the arithmetic that they need, before the first stage."""
    ops = list(body.ops)
    first = next((i for i, op in enumerate(ops) if tile.stages_in(op)), len(ops))
    late, movable = set(ops[first:]), set()
    for op in ops[first:]:
        if isinstance(op, tile.ConstantOp | tile.MapOp | tile.RequireOp) and all(
            operand.owner in movable or operand.owner not in late for operand in op.operands
        ):
            movable.add(op)
    needed: set[Operation | Block] = {op for op in movable if isinstance(op, tile.RequireOp)}
    for op in reversed(ops[first:]):
        if op in needed:
            needed.update(operand.owner for operand in op.operands)
    for op in ops[first:]:
        if op in needed:
            op.detach()
            body.insert_op_before(op, ops[first])


def remove_unused(block: Block) -> None:
    """Removes what lowering made on the chance that it was needed: constants, and the results of an `if`."""
    for op in reversed(list(block.ops)):
        if isinstance(op, tile.ConstantOp | tile.MapOp | tile.IotaOp | tile.ViewOp):
            if op.result.first_use is None:
                block.erase_op(op)
            continue
        if isinstance(op, scf.IfOp):
            op = _without_unused_results(op)
        for region in op.regions:
            remove_unused(region.block)


def _without_unused_results(op: scf.IfOp) -> scf.IfOp:
    used = [i for i, result in enumerate(op.results) if result.first_use is not None]
    if len(used) == len(op.results):
        return op
    for region in op.regions:
        end = region.block.last_op
        assert end is not None
        end.operands = [end.operands[i] for i in used]
    regions = [op.detach_region(region) for region in tuple(op.regions)]
    new = scf.IfOp(op.cond, [op.results[i].type for i in used], regions[0], regions[1])
    new.location = op.location
    results = dict(zip(used, new.results))
    Rewriter.replace_op(op, new, [results.get(i) for i in range(len(op.results))])
    return new
