"""Decoded operands: those that elementwise work makes from a tile of integers or of narrow floats."""

from __future__ import annotations

import math

from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import without_views
from tilec.analysis.slices import operand_slice
from tilec.dialects import sm, tile
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, extents_of, is_tile


def decode_of(operand: SSAValue) -> list[Operation]:
    """The loads and the work on tiles that make it, as far as they are in its block, in their order.

    There are none unless it is a matrix of 16-bit floats that no other product or reduction goes into.
    """
    block = operand.owner.parent if isinstance(operand.owner, Operation) else None
    if block is None or dtype_of(operand) not in (dtypes.f16, dtypes.bf16) or len(extents_of(operand)) != 2:
        return []

    def is_made_here(value: SSAValue) -> bool:
        return is_tile(value) and isinstance(value.owner, Operation) and value.owner.parent is block

    made = {x.owner for x in operand_slice([operand], is_made_here) if is_made_here(x)}
    ops = [op for op in block.ops if op in made]
    is_local = all(
        op.has_trait(Elementwise) or isinstance(op, tile.LoadOp | tile.Regrouping | sm.FromSharedOp)
        for op in ops
    )
    return ops if is_local and any(map(reads_codes, ops)) else []


def reads_codes(op: Operation) -> bool:
    """Whether it reads a matrix of integers or of narrow floats from a tensor, or from a ring."""
    if not (isinstance(op, sm.FromSharedOp) or (isinstance(op, tile.LoadOp) and not is_tile(op.base))):
        return False
    dtype, extents = dtype_of(op.result), extents_of(op.result)
    is_narrow = dtype.is_integer or (dtype.is_float and dtype.bits < 16)
    return is_narrow and sum(extent != 1 for extent in extents) > 1


def copies_read(load: tile.LoadOp) -> int:
    """How often it takes each element, as a gather at `k.index // 8` does eight times."""
    starts = (without_views(start) for start in load.starts if is_tile(start))
    divisors = (sides[1] for start in starts if (sides := tile.operands_of(start, "floordiv")))
    return math.prod(max(1, int(tile.constant_of(divisor) or 1)) for divisor in divisors)


def is_decoded(operand: SSAValue) -> bool:
    return bool(decode_of(operand))


def is_a_gemms(loop: Operation) -> bool:
    """Whether it has `wgmma`s, and none of them takes another's result, as attention's do."""
    mmas = [op for region in loop.regions for op in region.ops if isinstance(op, sm.WgmmaOp)]
    return bool(mmas) and all(not is_tile(mma.a) or is_decoded(mma.a) for mma in mmas)
