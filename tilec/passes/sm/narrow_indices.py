"""Does position arithmetic in 32 bits, and divides cheaply, where the values' ranges allow.

    %h = tile.map floordiv(%i, %eight) : i64     ─►     %h = tile.map shr(%i32, %three) : i32

A comparison whose operands are far from overflow is marked `no_wrap`, so that code generation may move
constants from one side to the other: a mask then costs one instruction for each element.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import ancestors, defining_op
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of, is_tile, layout_of, retype, value_type
from tilec.passes.rewriting import kernels_in, ops_in, remove_dead_code, replace
from tilec.passes.tile.simplify import simplify

_SMALL = (1 << 30) - (1 << 24)  # the difference of two such values, and an offset, fit 32 bits
_LOW_BITS_SUFFICE = ("add", "sub", "mul", "neg", "and", "or", "xor", "select", "broadcast")
_NEEDS_WHOLE_OPERANDS = ("min", "max", "floordiv", "cdiv", "mod", "udiv", "urem", "shr", *tile.COMPARISONS)


class NarrowIndices(ModulePass):
    name = "narrow-indices"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds = Bounds(kernel)
            for stage in tile.stages_in(kernel):
                for candidate in ops_in(stage, tile.MapOp):
                    _clamp_limit(candidate, bounds)
                    _cheapen_division(candidate, Builder.before(stage), bounds)
            bounds = Bounds(kernel)
            for stage in tile.stages_in(kernel):
                for candidate in list(stage.body.walk()):
                    _narrow(candidate, bounds)
            simplify(kernel)
            bounds = Bounds(kernel)
            for candidate in ops_in(kernel, tile.MapOp):
                _compare_once(candidate, bounds)
            remove_dead_code(kernel)


def _clamp_limit(op: tile.MapOp, bounds: Bounds) -> None:
    """Positions compare with a scalar of any size as they do with the nearest small one."""
    if op.kind.data not in tile.COMPARISONS or dtype_of(op.of[0]) is not dtypes.i64:
        return
    for side, (limit, positions) in enumerate((op.of, op.of[::-1])):
        is_large = not is_tile(limit) and not bounds(limit).within(-_SMALL, _SMALL)
        if is_large and is_tile(positions) and bounds(positions).within(1 - _SMALL, _SMALL - 1):
            builder = Builder.before(op)
            op.operands[side] = builder.map("max", builder.map("min", limit, _SMALL), -_SMALL)
            return


def _compare_once(op: tile.MapOp, bounds: Bounds) -> None:
    """`0 <= x < n` is `x < n` without signs."""
    if op.kind.data != "and" or not is_tile(op.result):
        return
    above, below = tile.operands_of(op.of[0], "ge"), tile.operands_of(op.of[1], "lt")
    if not (above and below and above[0] is below[0] and dtype_of(below[0]) is dtypes.i32):
        return
    if tile.constant_of(above[1]) == 0 and bounds(below[1]).low >= 0:
        builder = Builder.before(op)
        replace(op, [builder.map("lt", *(builder.map("bitcast", x, dtype=dtypes.u32) for x in below))])


def _cheapen_division(op: tile.MapOp, host: Builder, bounds: Bounds) -> None:
    kind = op.kind.data
    if kind not in ("floordiv", "cdiv", "mod", "udiv", "urem"):
        return
    builder, (a, b), constant = Builder.before(op), op.of, tile.constant_of(op.of[1])
    if kind == "cdiv":
        if bounds(b).low < 1 or bounds(a).high + bounds(b).high > dtype_of(a).limits[1]:
            return
        a = builder.map("add", a, builder.map("sub", b, 1))
    elif kind in ("udiv", "urem") and bounds(a).high < _SMALL <= bounds(b).high:
        b = builder.map("min", b, _SMALL)  # any divisor above the dividend gives the same
    is_remainder = kind in ("mod", "urem")
    if isinstance(constant, int) and constant > 0 and constant.bit_count() == 1:
        kind, b = ("and", constant - 1) if is_remainder else ("shr", constant.bit_length() - 1)
    elif kind in ("udiv", "urem") or (bounds(a).low >= 0 and bounds(b).low > 0):
        kind = "urem" if is_remainder else "udiv"
    else:
        return
    cheaper = _by_reciprocal(builder, host, kind, a, b, bounds) or builder.map(kind, a, b)
    retype(cheaper, op.result.type)
    replace(op, [cheaper])


def _by_reciprocal(
    builder: Builder, host: Builder, kind: str, a: SSAValue, b: SSAValue | int, bounds: Bounds
) -> SSAValue | None:
    """`a * ceil(2³² / b) >> 32`, which is exact while `a * b < 2³²`. The host works the reciprocal out."""
    if kind not in ("udiv", "urem") or isinstance(b, int) or dtype_of(a) is not dtypes.i64:
        return None
    on_the_host = not any(isinstance(op, tile.StageOp) for op in ancestors(defining_op(b)))
    most = bounds(a).high
    if not on_the_host or not bounds(a).within(0, _SMALL) or most * bounds(b).high >= 1 << 32:
        return None
    reciprocal = host.map("cdiv", 1 << 32, host.map("max", b, 1))
    quotient = builder.map("shr", builder.map("mul", a, reciprocal), 32)
    if kind == "udiv":
        return quotient
    remainder = builder.map("sub", a, builder.map("mul", quotient, b))
    return builder.map("max", builder.map("min", remainder, bounds(b).high - 1), 0)  # tells its range


def _narrow(op: Operation, bounds: Bounds) -> None:
    def is_long(value: SSAValue) -> bool:
        return is_integral(value) and dtype_of(value) is dtypes.i64

    def is_small(value: SSAValue) -> bool:
        return not is_long(value) or bounds(value).within(-_SMALL, _SMALL)

    operands: range | list[int] = range(len(op.operands))
    results: list[SSAValue] = list(op.results)
    if isinstance(op, tile.MapOp):
        kind = op.kind.data
        narrows = kind in _LOW_BITS_SUFFICE or (kind in _NEEDS_WHOLE_OPERANDS and all(map(is_small, op.of)))
        narrows = narrows and is_small(op.result) and (kind != "shr" or bounds(op.of[1]).within(0, 31))
        if kind in tile.COMPARISONS and all(
            is_long(x) and bounds(x).within(-(1 << 60), 1 << 60) for x in op.of
        ):
            op.attributes[tile.NO_WRAP] = UnitAttr()
    elif isinstance(op, scf.ForOp):
        narrows, operands = all(map(is_small, op.operands[:3])), [0, 1, 2]
        results = [op.body.block.args[0]]
    elif isinstance(op, tile.Access | sm.FromSharedOp | sm.ZeroTailOp):
        positions = {*op.starts, *op.lengths} - {*op.data} if isinstance(op, tile.Access) else op.operands
        narrows, results = True, []
        operands = [i for i, x in enumerate(op.operands) if x in positions and is_small(x)]
    else:
        narrows = isinstance(op, tile.IotaOp | tile.ViewOp | tile.AssumeOp) and is_small(op.result)
    if not narrows:
        return
    for index in operands:
        if is_long(operand := op.operands[index]):
            op.operands[index] = _low_half(Builder.before(op), operand)
    for result in filter(is_long, results):
        bounds(result)  # settled before its definition changes
        users = {use.operation for use in result.uses}
        layout = layout_of(result) if is_tile(result) else None
        retype(result, value_type(dtypes.i32, extents_of(result), layout))
        wide = Builder.after_definition(result).cast(result, dtypes.i64)
        result.replace_uses_with_if(wide, lambda use, users=users: use.operation in users)


def _low_half(builder: Builder, value: SSAValue) -> SSAValue:
    source = tile.operands_of(value, "cast")
    return source[0] if source and dtype_of(source[0]) is dtypes.i32 else builder.cast(value, dtypes.i32)
