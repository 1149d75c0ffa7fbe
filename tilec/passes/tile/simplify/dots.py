"""Rules of `simplify` around products, which use the language's leave to reorder sums and move scales.

The last four leave the scale of `exp(a @ b * scale - top)` a single use, which `fold-exponents` can take.
"""

from __future__ import annotations

import math

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import only_multiplied
from tilec.analysis.monotonic import Step, rising_step_to, step_to
from tilec.analysis.sensitivity import needing_exact
from tilec.analysis.twins import Twins
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.elementwise import OF_EXP
from tilec.dialects.types import dtype_of, extents_of, is_scalar, is_tile, value_type
from tilec.passes.rewriting import maker, ops_in, target_of

_LOG2_E = math.log2(math.e)


def rewritten(op: Operation) -> SSAValue | None:
    """What replaces the operation's result, by the first rule that applies."""
    if isinstance(op, tile.DotOp):
        return multiply_vectors(op) or widen_fp8(op) or convert_before_transposing(op)
    if isinstance(op, tile.MapOp) and (rule := _RULES_OF_MAPS.get(op.kind.data)):
        return rule(op)
    return scale_after_maximum(op) if isinstance(op, tile.ReduceOp) else None


def accumulate_in_dot(op: tile.MapOp) -> SSAValue | None:
    for product, other in (reversed(op.of), op.of):
        dot = product.owner
        if not isinstance(dot, tile.DotOp) or not _starts_from_zero(dot) or not product.has_one_use():
            continue
        # Hopper sums fp8 products in fewer bits than f32, so each tile's sum is added apart.
        is_coarse = dot.promoted or (_is_fp8(dot.a) and not target_of(op).has_f32_sums_of_fp8)
        if dot.parent is op.parent and product.type == other.type and not is_coarse and dot.unit is None:
            return _restarted(Builder.before(op), dot, None if tile.constant_of(other) == 0 else other)
    return None


def _starts_from_zero(dot: tile.DotOp) -> bool:
    """Itself, or as the last of a chain such as `a @ b + c @ d`."""
    if dot.addend is None:
        return True
    earlier = dot.addend.owner
    if not isinstance(earlier, tile.DotOp) or earlier.parent is not dot.parent or _is_fp8(earlier.a):
        return False
    return dot.addend.has_one_use() and _starts_from_zero(earlier)


def _restarted(builder: Builder, dot: tile.DotOp, start: SSAValue | None) -> SSAValue:
    addend = start if dot.addend is None else _restarted(builder, maker(dot.addend, tile.DotOp), start)
    return builder.add(tile.DotOp(dot.a, dot.b, addend, dot.scales)).result


def multiply_vectors(op: tile.DotOp) -> SSAValue | None:
    """A product with a vector reuses nothing, so it is a multiplication and a sum."""
    if 1 not in (*extents_of(op.a)[-2:], extents_of(op.b)[-1]):
        return None
    builder, rank = Builder.before(op), len(extents_of(op.a))
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    a, b = (builder.cast(operand, dtype_of(op.result)) for operand in (op.a, op.b))
    if extents_of(a)[-1] == 1:
        total = builder.map("mul", a, b)
    else:
        is_column = extents_of(b)[-1] == 1
        sides = (a, builder.view(b, swapped)) if is_column else (builder.view(a, swapped), b)
        terms = builder.map("mul", *sides)
        total = builder.add(tile.ReduceOp("add", terms, rank - 1 if is_column else rank - 2)).result
    return total if op.addend is None else builder.map("add", op.addend, total)


def widen_fp8(op: tile.DotOp) -> SSAValue | None:
    """Where the tensor cores lack fp8, f16 holds every value exactly."""
    if not _is_fp8(op.a) or target_of(op).has_fp8:
        return None
    if op.unit is not None:  # the stage's configuration counts on that instruction
        return None
    builder = Builder.before(op)
    a, b = (builder.cast(operand, dtypes.f16) for operand in (op.a, op.b))
    return builder.add(tile.DotOp(a, b, op.addend)).result


def convert_before_transposing(op: tile.DotOp) -> SSAValue | None:
    """A right operand then goes to shared memory as it lay in its tensor, in whole vectors."""
    if op.unit is not None or dtype_of(op.b).bits != 16:
        return None
    source = tile.operands_of(op.b, "cast")
    if not source or not isinstance(view := source[0].owner, tile.ViewOp) or not only_multiplied(op.b):
        return None
    if extents_of(view.result) != extents_of(op.b):
        return None
    builder = Builder.after_definition(op.b)
    b = builder.view(builder.cast(view.source, dtype_of(op.b)), view.axes.data)
    return Builder.before(op).add(tile.DotOp(op.a, b, op.addend)).result


def round_in_the_load(op: tile.MapOp) -> SSAValue | None:
    """TMA can round to tf32 as it fetches, so an f32 operand need not pass through registers."""
    if dtype_of(op.result) is not dtypes.tf32:
        return None
    view = op.of[0].owner if isinstance(op.of[0].owner, tile.ViewOp) else None
    load = (op.of[0] if view is None else view.source).owner
    if not isinstance(load, tile.LoadOp) or is_tile(load.base) or dtype_of(load.base) is not dtypes.f32:
        return None
    if tile.constant_of(load.value) != 0 or not only_multiplied(op.result):
        return None
    builder, type = Builder.before(load), value_type(dtypes.tf32, extents_of(load.result))
    zero = builder.constant(0, dtypes.tf32)
    loaded = builder.add(tile.LoadOp(load.base, load.indices, zero, type, load.mask, load.lengths)).result
    return loaded if view is None else builder.view(loaded, view.axes.data)


def _is_fp8(value: SSAValue) -> bool:
    return dtype_of(value).is_float and dtype_of(value).bits == 8


def _is_infinite(value: SSAValue) -> bool:
    return math.isinf(tile.constant_of(value) or 0)


def _is_score(value: SSAValue) -> bool:
    """A product, perhaps scaled and masked with infinities."""
    if choices := tile.operands_of(value, "select")[1:]:
        return any(map(_is_infinite, choices)) and _is_score(choices[_is_infinite(choices[0])])
    if step := step_to(value):
        return _is_score(step.source)
    dot = value.owner
    return isinstance(dot, tile.DotOp) and _starts_from_zero(dot) and dtype_of(value) is dtypes.f32


def _last_step_of_score(value: SSAValue) -> Step | None:
    return rising_step_to(value) if _is_score(value) else None


def multiply_by_reciprocal(op: tile.MapOp) -> SSAValue | None:
    if not is_scalar(op.of[1]) or not _is_score(op.of[0]) or not _is_moderate(op.of[1]):
        return None
    formula = Twins(kernel := tile.kernel_of(op))
    quotients = (x for x in ops_in(kernel, tile.MapOp) if x.kind.data == "div")
    twins = [x for x in quotients if formula(x.result).number == formula(op.result).number]
    if needing_exact(twins, kernel) or not all(_is_moderate(x.of[1]) for x in twins):
        return None
    products = {x: Builder.before(x).map("mul", x.of[0], 1 / (tile.constant_of(x.of[1]) or 1)) for x in twins}
    for twin in (x for x in twins if x is not op):  # now, or the maximum of one would not cancel in another
        twin.result.replace_all_uses_with(products[twin])
    return products[op]


def scale_after_mask(op: tile.MapOp) -> SSAValue | None:
    for side in (1, 2):
        if _is_infinite(op.of[3 - side]) and (step := _last_step_of_score(op.of[side])):
            builder = Builder.before(op)
            operands = [step.source if i == side else operand for i, operand in enumerate(op.of)]
            return step.applied_to(builder, builder.map("select", *operands))
    return None


def scale_after_maximum(op: tile.ReduceOp) -> SSAValue | None:
    if op.kind.data == "max" and (step := _last_step_of_score(op.source)):
        builder = Builder.before(step.op)  # or the scores would be held both scaled and unscaled
        return step.applied_to(builder, builder.add(tile.ReduceOp("max", step.source, op.axis.data)).result)
    return None


def use_base_two(op: tile.MapOp) -> SSAValue | None:
    """A constant scale joins log2(e). In f64, `exp` may not lose what rounding that product does."""
    if dtype_of(op.result) is dtypes.f64:
        return None
    exponent, slope, builder = op.of[0], _LOG2_E, Builder.before(op)
    if exponent.has_one_use() and (step := step_to(exponent)) and _is_moderate(step.scale):
        exponent, slope = step.source, slope * (tile.constant_of(step.scale) or 1)
    power = builder.map("exp2", builder.map("mul", exponent, slope))
    if slope != _LOG2_E and isinstance(power.owner, tile.MapOp):
        power.owner.attributes[OF_EXP] = UnitAttr()
    return power


def _is_moderate(scalar: SSAValue | None) -> bool:
    return 1e-30 < abs(tile.constant_of(scalar) or 0) < 1e30


_RULES_OF_MAPS = {
    "add": accumulate_in_dot,
    "cast": round_in_the_load,
    "div": multiply_by_reciprocal,
    "select": scale_after_mask,
    "exp": use_base_two,
}
