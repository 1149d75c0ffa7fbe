"""Fuses products into the sums that take them. Nothing else does: the PTX spells out every other rounding.

    %p = tile.map mul(%x, %w)
    %y = tile.map add(%p, %b)           ─►      %y = tile.map fma(%x, %w, %b)
    %s = sm.warp_reduce %q                      %s = sm.warp_reduce %q {fused}

A product that rounds keeps its rounding
- unless it and its twins serve one sum alone, so that it has one value throughout;
- beside another such product, since the two may be equal;
- where a sum that may cancel leads to `exp`, a root, a logarithm, a divisor, a comparison, a whole number
  or a maximum that is stored.

A power of two moves into a sum with a constant, which rounds alike: `x / 2 * (y + 1)` is `x * fma(y, ½, ½)`.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue, Use
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.copies import copies_in
from tilec.analysis.masks import masked_terms
from tilec.analysis.sensitivity import Fate, Sensitivity
from tilec.analysis.signs import kind_of
from tilec.analysis.twins import Twins
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.collectives import FUSED
from tilec.dialects.tile.elementwise import RUNNING
from tilec.dialects.traits import ReadsTensor
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import erase, kernels_in, maker, ops_in, replace

_AMPLIFIED = Fate.DECIDES | Fate.EXPONENT | Fate.CANCELS | Fate.RECORD
_DIGITS = {dtypes.f32: 24, dtypes.f64: 53}
_MODEST = 2.0**16


class FormFmas(ModulePass):
    name = "form-fmas"
    needs = Form.EXCHANGED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for product in _Choice(kernel).products():
                _fuse(product)
            for stage in tile.stages_in(kernel):
                for product in ops_in(stage, tile.MapOp):
                    _move_scale_into_sum(product)


class _Choice:
    def __init__(self, kernel: func.FuncOp) -> None:
        self.kernel, self.fate, self.formula = kernel, Sensitivity(kernel), Twins(kernel)

    def products(self) -> list[tile.MapOp]:
        """Those to fuse into all their uses."""
        families: defaultdict[int, list[tile.MapOp]] = defaultdict(list)
        for op in ops_in(self.kernel, tile.MapOp):
            is_product = op.kind.data in ("mul", "fma") and self.formula(op.result).kind == "mul"
            if is_product and dtype_of(op.result) in _DIGITS:
                families[self.formula(op.result).number].append(op)
        safe = {op for family in families.values() if self._may_fuse(family) for op in family}
        return [
            op
            for stage in tile.stages_in(self.kernel)
            for op in ops_in(stage, tile.MapOp)
            if op.kind.data == "mul" and dtype_of(op.result) in _DIGITS
            if (op in safe or _is_exact(op)) and all(_can_fuse(op, use.operation) for use in _uses(op))
        ]

    def _may_fuse(self, family: list[tile.MapOp]) -> bool:
        uses = [(op, use) for op in family for use in _uses(op) if not _masks_a_sum(use)]
        if not all(_can_fuse(op, use.operation) and self._is_safe(op, use) for op, use in uses):
            return False
        return len({self._purpose(op, use) for op, use in uses}) == 1

    def _purpose(self, product: tile.MapOp, use: Use) -> Hashable:
        """Equal for the copies of one sum, and for the terms of a long one."""
        if _is_long_sum(use.operation):
            return self.formula(product.result).sign * (-1 if _subtracts(use) else 1)
        return self.formula(use.operation.results[0])

    def _is_safe(self, product: tile.MapOp, use: Use) -> bool:
        total = use.operation
        fate, is_long = self.fate(total.results[0]), _is_long_sum(total)
        if isinstance(total, tile.MapOp):
            if self.formula(total.of[1 - use.index]).kind == "mul":
                return False
            if is_long and self._scales_a_dot(product.result):  # whose rounding is open anyway
                return True
        if self.fate.signs.may_cancel(total):
            return not fate & (_AMPLIFIED | Fate.POLE)
        return is_long or not fate & _AMPLIFIED

    def _scales_a_dot(self, value: SSAValue) -> bool:
        factors = tile.operands_of(value, "mul")
        inner = (y for x in factors for y in tile.operands_of(x, "mul"))
        return any(self.formula(x).kind == "dot" for x in (*factors, *inner))


def _uses(product: tile.MapOp) -> list[Use]:
    """A reduction counts as one, though it masks the product."""

    def past_a_mask(use: Use) -> Use:
        later = use.operation.results[0].get_unique_use() if kind_of(use.operation) == "select" else None
        return later if later and use.index == 1 and masked_terms(later.operation) else use

    return list(map(past_a_mask, product.result.uses))


def _can_fuse(product: tile.MapOp, user: Operation) -> bool:
    if product.kind.data != "mul" or user.parent is not product.parent:
        return False
    if isinstance(user, sm.WarpReduceOp):
        return user.kind.data == "add"
    is_sum = isinstance(user, tile.MapOp) and user.kind.data in ("add", "sub")
    return is_sum and user.operands[0] is not user.operands[1] and user.results[0].type == product.result.type


def _subtracts(use: Use) -> bool:
    return kind_of(use.operation) == "sub" and use.index == 1


def _masks_a_sum(use: Use) -> bool:
    """The edge of a sum may round its terms though the rest does not."""
    return kind_of(use.operation) == "select" and all(
        isinstance(later.operation, sm.WarpReduceOp) and later.operation.kind.data == "add"
        for later in use.operation.results[0].uses
    )


def _is_long_sum(op: Operation) -> bool:
    """A reduction, or a step of a running sum that nothing looks at before its loop ends."""
    if isinstance(op, sm.WarpReduceOp) or RUNNING in op.attributes:
        return True
    user = op.results[0].get_user_of_unique_use()
    while user and len(user.results) == 1 and (kind_of(user) == "add" or isinstance(user, sm.AwaitOp)):
        op, user = user, user.results[0].get_user_of_unique_use()
    if not isinstance(user, scf.YieldOp) or not isinstance(loop := user.parent_op(), scf.ForOp):
        return False
    return loop.body.block.args[1 + user.operands.index(op.results[0])].has_one_use()


def _is_exact(product: tile.MapOp) -> bool:
    """Whether it never rounds, short of overflow and underflow."""
    digits = [_digits_of(factor) for factor in product.of]
    return min(digits) <= 1 or sum(digits) <= _DIGITS[dtype_of(product.result)]


def _digits_of(value: SSAValue) -> int:
    """At most how many significant bits it has."""
    while isinstance(op := value.owner, Operation) and not op.regions and not op.has_trait(ReadsTensor):
        sources = [source for source, copy in copies_in(op) if copy is value]
        if len(sources) != 1 or isinstance(op, sm.TakeOp):
            break
        value = sources[0]
    if (number := tile.constant_of(value)) is not None and math.isfinite(number):
        numerator = abs(number.as_integer_ratio()[0])
        return len(f"{numerator:b}".strip("0"))
    if (source := tile.operands_of(value, "cast")) and dtype_of(source[0]).bits <= 16:
        return 11 if dtype_of(source[0]).is_float else dtype_of(source[0]).bits
    return 53


def _fuse(product: tile.MapOp) -> None:
    for use in _uses(product):
        total = use.operation
        if isinstance(total, sm.WarpReduceOp):
            total.attributes[FUSED] = UnitAttr()
        elif _can_fuse(product, total):  # unless the sum has taken its other term already
            builder, other = Builder.before(total), total.operands[1 - use.index]
            small, large = sorted(product.of, key=lambda x: sum(extent != 1 for extent in extents_of(x)))
            if _subtracts(use):
                small = builder.map("neg", small)
            elif kind_of(total) == "sub":
                other = builder.map("neg", other)
            fused = tile.MapOp("fma", [large, small, other], product.result.type)
            replace(maker(total.results[0], tile.MapOp), builder.add(fused).results)
    if not product.result.uses:
        erase(product)


def _with_a_constant(value: SSAValue, kind: str) -> tuple[SSAValue, float] | None:
    """The other operand and the constant, of an operation that has one use and a constant of modest size."""
    operands = tile.operands_of(value, kind) if value.has_one_use() else ()
    for other, constant in itertools.permutations(operands, 2):
        if 1 / _MODEST <= abs(number := tile.constant_of(constant) or 0) <= _MODEST:
            return other, number
    return None


def _move_scale_into_sum(product: tile.MapOp) -> None:
    """The sum is 0 or far from subnormal, so the scale costs it no digit."""
    is_product = product.kind.data == "mul" and dtype_of(product.result) in _DIGITS
    for scaled, total in itertools.permutations(product.of, 2) if is_product else ():
        scaling, adding = _with_a_constant(scaled, "mul"), _with_a_constant(total, "add")
        if not (scaling and adding and total.owner.parent is product.parent):
            continue
        (factor, scale), (term, constant), builder = scaling, adding, Builder.before(product)
        if math.frexp(scale)[0] == 0.5 and scale < 1 and factor.type == scaled.type:
            numbers = [builder.constant(x, dtype_of(total)) for x in (scale, scale * constant)]
            fused = builder.add(tile.MapOp("fma", [term, *numbers], total.type)).result
            replace(product, builder.add(tile.MapOp("mul", [factor, fused], product.result.type)).results)
            erase(maker(scaled, tile.MapOp))
            erase(maker(total, tile.MapOp))
            return
