"""A kernel's requirements are checked before anything runs."""

from __future__ import annotations

from xdsl.ir import Block, Operation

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
