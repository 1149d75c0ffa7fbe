"""Decodes an MMA's operand two elements to an instruction, wherever that loses no accuracy.

    %q = tile.map and(shr(%words, %shifts), 15)          %a = tile.map field(%words, %shifts, 15, 0x4300)
    %w = tile.map mul(cast(sub(%q, %z)), cast(%s))  ─►   %b = tile.map field(%z, 0, 15, 0x4300)
    %y = tile.map cast(%w) : bf16                        %y = tile.map mul(sub(%a, %b), %s) : bf16

A product, sum or difference of two 16-bit floats rounds to their type just as it would by way of f32, which
has more than twice their digits. So the last operation of a decode needs no f32 if 16 bits hold its operands.
They hold small integers, which come from bit fields without a conversion (`fields.py`). `q * s + b` becomes
one FMA, which rounds once where f32 might round twice. Before that, a gather that takes each word several
times becomes a plain load (`quotients.py`), and a table of values moves to shared memory (`tables.py`).
"""

from __future__ import annotations

import math

import ml_dtypes
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import without_views
from tilec.analysis.decodes import decode_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of, shape_of
from tilec.hardware.targets import MmaUnit
from tilec.passes.rewriting import kernels_in, maker, ops_in, remove_dead_code, replace
from tilec.passes.tile.decode_in_pairs.fields import Integers, is_rearranged, rearranged
from tilec.passes.tile.decode_in_pairs.quotients import load_each_once
from tilec.passes.tile.decode_in_pairs.tables import keep_tables
from tilec.reference.elementwise import typed

_NARROW_FLOATS = (dtypes.f4e2m1, dtypes.f8e4m3, dtypes.f8e5m2)  # f16 and bf16 both hold all their values
_ARITHMETIC = ("add", "sub", "mul", "div", "fma", "select")


class DecodeInPairs(ModulePass):
    name = "decode-in-pairs"
    needs = Form.PADDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            dots = [dot for dot in ops_in(kernel, tile.DotOp) if dot.runs_on is not MmaUnit.FMA]
            operands = [(dot, side) for dot in dots for side in (0, 1) if decode_of(dot.operands[side])]
            if not operands:
                continue
            bounds = Bounds(kernel)
            for dot, side in operands:
                load_each_once(decode_of(dot.operands[side]), bounds)
                keep_tables(decode_of(dot.operands[side]), bounds)
                _narrow(_before_masks(dot.operands[side]), bounds, is_left=side == 0)
            remove_dead_code(kernel)


def _before_masks(operand: SSAValue) -> SSAValue:
    chosen = tile.operands_of(operand := without_views(operand), "select")
    return _before_masks(chosen[1]) if chosen else operand


def _narrow(operand: SSAValue, bounds: Bounds, is_left: bool) -> None:
    if not (source := tile.operands_of(operand, "cast")):
        return
    # On the way to shared memory, a thread has whole words of bytes, which codegen converts as they are.
    if dtype_of(source[0]).bits > 8 or (is_left and dtype_of(source[0]).is_integer):
        cast = maker(operand, tile.MapOp)
        narrowing, builder = _Narrowing(cast, bounds), Builder.before(cast)
        if narrowed := narrowing.rounded(source[0]):
            replace(cast, [builder.broadcast(narrowed, extents_of(operand))])
        elif widened := narrowing.widened(source[0]):
            cast.operands[0] = builder.broadcast(widened, extents_of(source[0]))


def _count(value: SSAValue) -> int:
    return math.prod(shape_of(value))


class _Narrowing:
    """`rounded` and `exact` give a tile of the cast's type, or None. What is made in vain is dead code."""

    def __init__(self, cast: tile.MapOp, bounds: Bounds) -> None:
        self.builder, self.dtype = Builder.before(cast), dtype_of(cast.result)
        self.integers = Integers(self.builder, self.dtype, bounds)

    def rounded(self, value: SSAValue) -> SSAValue | None:
        """The nearest to each element."""
        if held := self.exact(value):
            return held
        if is_rearranged(value):
            return self._rearranged(value, self.rounded(maker(value, tile.Op).operands[0]))
        if not isinstance(op := value.owner, tile.MapOp) or dtype_of(value) is not dtypes.f32:
            return None
        if op.kind.data == "select":
            yes, no = map(self.rounded, op.of[1:])
            return yes and no and self.builder.map("select", op.of[0], yes, no)
        if op.kind.data in ("add", "sub", "mul"):
            first, second = map(self.exact, op.of)
            return (first and second and self.builder.map(op.kind.data, first, second)) or self._fused(op)
        if op.kind.data == "fma":
            first, second, third = map(self.exact, op.of)
            return first and second and third and self.builder.map("fma", first, second, third)
        return None

    def _fused(self, op: tile.MapOp) -> SSAValue | None:
        """A product and a sum, rounded once. f32 holds that product, so no cancellation is lost."""
        for side in (0, 1) if op.kind.data != "mul" else ():
            factors = sorted(tile.operands_of(op.of[side], "mul"), key=_count)
            held = [x for value in (*factors, op.of[1 - side]) if (x := self.exact(value))]
            if len(held) == 3:
                if op.kind.data == "sub":
                    negated = 0 if side else 2
                    held[negated] = self.builder.map("mul", held[negated], -1.0)
                return self.builder.map("fma", *held)
        return None

    def widened(self, value: SSAValue) -> SSAValue | None:
        """The same f32, with its matrices of small integers made in pairs; None if it has none."""
        if dtype_of(value) is not dtypes.f32 or sum(extent > 1 for extent in shape_of(value)) < 2:
            return None
        if whole := self.integers.as_floats(value):
            return self.builder.cast(whole, dtypes.f32)
        if is_rearranged(value):
            return self._rearranged(value, self.widened(maker(value, tile.Op).operands[0]))
        if not isinstance(op := value.owner, tile.MapOp) or op.kind.data not in _ARITHMETIC:
            return None
        made = [self.widened(x) for x in op.of]
        return self.builder.map(op.kind.data, *(x or y for x, y in zip(made, op.of))) if any(made) else None

    def exact(self, value: SSAValue) -> SSAValue | None:
        """The same elements."""
        dtype, number = dtype_of(value), tile.constant_of(value)
        if dtype is self.dtype:
            inner = tile.operands_of(value, "cast")
            return (self.rounded(inner[0]) if inner else None) or value
        if number is not None:
            own = float(typed(number, dtype))
            is_held = abs(own) <= ml_dtypes.finfo(self.dtype.numpy).max and typed(own, self.dtype) == own
            return self.builder.constant(own, self.dtype) if is_held and math.isfinite(own) else None
        if dtype in _NARROW_FLOATS:
            return self.builder.cast(value, self.dtype)
        if whole := self.integers.as_floats(value):
            return whole
        if is_rearranged(value):
            return self._rearranged(value, self.exact(maker(value, tile.Op).operands[0]))
        if dtype is dtypes.f32 and (source := tile.operands_of(value, "cast")):
            return self.exact(source[0])
        return None

    def _rearranged(self, like: SSAValue, source: SSAValue | None) -> SSAValue | None:
        return source and rearranged(self.builder, source, maker(like, tile.Op))
