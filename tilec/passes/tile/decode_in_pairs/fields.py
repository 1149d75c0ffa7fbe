"""Small integers as 16-bit floats, from the bit fields that they are stored in.

The bf16 with the bits `0x4300 | q` is 128 + q, for q below 128. Taking 128 + z from it gives q - z exactly,
and +0 where they are equal. So one logical operation and one difference convert two integers, and take
their zero point away too. f16 does the same with 1,024.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec import dtypes
from tilec.analysis.bounds import Bound, Bounds, combine
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile, shape_of
from tilec.dtypes import DType
from tilec.passes.rewriting import maker
from tilec.reference.elementwise import evaluate_map, typed

_Term = tuple[int, SSAValue]  # a sign, and a tile or a scalar of integers


def is_rearranged(value: SSAValue) -> bool:
    """Whether it only has another tile's elements in other places."""
    is_moved = isinstance(value.owner, tile.ViewOp | tile.ReshapeOp | tile.RepeatOp)
    return is_moved or bool(tile.operands_of(value, "broadcast"))


def rearranged(builder: Builder, value: SSAValue, like: Operation) -> SSAValue:
    """What `like` does to its source, done to a value that broadcasts to that."""
    if not is_tile(value) or isinstance(like, tile.MapOp):
        return value
    if isinstance(like, tile.ViewOp):
        return builder.view(value, like.axes.data)
    whole = builder.broadcast(value, extents_of(like.operands[0]))
    if isinstance(like, tile.RepeatOp):
        return builder.add(tile.RepeatOp(whole, like.axis.data, like.times.data)).result
    return builder.add(tile.ReshapeOp(whole, extents_of(like.results[0]))).result


class _Field(NamedTuple):
    """`(word >> amount & 2 ** bits - 1) ^ flip`, plus `offset`."""

    word: SSAValue
    amount: SSAValue
    bits: int
    flip: int = 0
    offset: int = 0


class Integers:
    def __init__(self, builder: Builder, dtype: DType, bounds: Bounds) -> None:
        self.builder, self.dtype, self.bounds = builder, dtype, bounds
        self.fraction = int(ml_dtypes.finfo(dtype.numpy).nmant)
        self.bias = 1 << self.fraction  # from here on, a float's steps are 1

    def as_floats(self, value: SSAValue) -> SSAValue | None:
        """None unless all its elements are integers that the type holds."""
        if (terms := self._terms(value)) is None or not self._holds(self._bound_of(terms)):
            return None
        added = [term for term in terms if term[0] > 0 and is_tile(term[1])]
        main = max(added, key=lambda term: math.prod(shape_of(term[1])), default=None)
        if main is None or (field := self._field_of(main[1])) is None:
            return None
        terms.remove(main)
        others = [(-sign, x) for sign, x in terms]
        if field.bits <= self.fraction:
            biased, start = self._biased(field), self.bias - field.offset
            if points := self._points(others, start):
                return self.builder.map("sub", biased, points)
            points = self._points(others, 0)  # too large to take the bias along
            return points and self.builder.map("sub", self.builder.map("sub", biased, float(start)), points)
        # The top bit of a byte lands in a bf16's exponent, and so makes 256 of the 128 that is taken away.
        centred = self.builder.map("sub", self._biased(field, 0x7F), self._biased(field, 0x80, 0x80))
        if not others and field.offset == -self.bias:
            return centred
        points = self._points(others, -self.bias - field.offset)
        return points and self.builder.map("sub", centred, points)

    def _holds(self, bound: Bound, dtype: DType | None = None) -> bool:
        most = 2 << int(ml_dtypes.finfo((dtype or self.dtype).numpy).nmant)
        return bound.within(-most, most)

    def _bound_of(self, terms: Sequence[_Term], start: int = 0) -> Bound:
        total = Bound.exactly(start)
        for sign, value in terms:
            total = combine("add" if sign > 0 else "sub", [total, self.bounds(value)])
        return total

    def _terms(self, value: SSAValue) -> list[_Term] | None:
        """Integers whose sum it is. No step on the way wraps or rounds, or gives -0."""
        dtype, op = dtype_of(value), value.owner
        kind = op.kind.data if isinstance(op, tile.MapOp) else None
        if not dtype.is_integer and dtype not in (dtypes.f32, dtypes.f16, dtypes.bf16):
            return None
        if dtype.is_float and (number := tile.constant_of(value)) is not None:
            own = float(typed(number, dtype))
            is_whole = own.is_integer() and abs(own) <= 2 * self.bias and str(own) != "-0.0"
            return [(1, self.builder.constant(int(own), dtypes.i32))] if is_whole else None
        is_a_sum = kind in ("add", "sub") or is_rearranged(value)
        if dtype.is_integer and (not is_a_sum or self.bounds.may_wrap(value)):
            return [(1, value)]
        if not isinstance(op, Operation) or not (is_a_sum or kind == "cast"):
            return None
        parts = [terms for x in op.operands if (terms := self._terms(x)) is not None]
        if len(parts) < len(op.operands):
            return None
        terms = parts[0] + [(-sign if kind == "sub" else sign, x) for part in parts[1:] for sign, x in part]
        if is_rearranged(value):
            return [(sign, rearranged(self.builder, x, op)) for sign, x in terms]
        return terms if dtype.is_integer or self._holds(self._bound_of(terms), dtype) else None

    def _points(self, terms: Sequence[_Term], start: int) -> SSAValue | None:
        """`start` plus the terms, as floats."""
        builder, bound = self.builder, self._bound_of(terms, start)
        if not self._holds(bound):
            return None
        if bound.low == bound.high:
            return builder.constant(bound.low, self.dtype)
        is_biased = bound.within(self.bias, 2 * self.bias - 1)
        if is_biased and len(terms) == 1 and (terms[0][0], start) == (1, self.bias):
            total = terms[0][1]
        else:
            total = builder.constant(start - self.bias * is_biased, dtypes.i32)
            for sign, value in terms:
                total = builder.map("add" if sign > 0 else "sub", total, builder.cast(value, dtypes.i32))
        field = self._field_of(total) if is_biased and is_tile(total) else None
        if field and not field.offset and field.bits <= self.fraction:
            return self._biased(field)
        total = builder.map("add", builder.cast(total, dtypes.i32), self.bias * is_biased)
        return builder.cast(builder.cast(total, dtypes.f32), self.dtype)

    def _biased(self, field: _Field, mask: int | None = None, flip: int = 0) -> SSAValue:
        mask = mask or (1 << field.bits) - 1
        pattern = int(typed(self.bias, self.dtype).view(np.uint16)) | (field.flip ^ flip) & mask
        amount = self.builder.cast(field.amount, dtypes.i32)
        result = self.builder.map("field", field.word, amount, mask, pattern, dtype=self.dtype)
        if field.bits == 4 and (axis := _axis_of_nibbles(_table_of(amount))) is not None:
            maker(result, tile.MapOp).attributes[tile.NIBBLES] = IntAttr(axis)
        return result

    def _field_of(self, value: SSAValue) -> _Field | None:
        """Where its bits are in the tile that was loaded, as far as can be told."""
        op, bound = value.owner, self.bounds(value)
        if is_rearranged(value) and isinstance(op, Operation) and is_tile(op.operands[0]):
            if (field := self._field_of(op.operands[0])) is None:
                return None
            word, amount = (rearranged(self.builder, x, op) for x in field[:2])
            return field._replace(word=word, amount=amount)
        source = tile.operands_of(value, "cast")
        if source and dtype_of(source[0]).is_integer and not self.bounds.may_wrap(value):
            return self._field_of(source[0])
        if (sides := tile.operands_of(value, "xor")) and (flip := tile.constant_of(sides[1])) is not None:
            field = self._field_of(sides[0])
            if field and not field.offset and 0 <= flip < 1 << field.bits:
                return field._replace(flip=field.flip ^ int(flip))
        is_signed = bound.low < 0
        bits = max(bound.high, -bound.low - 1, 1).bit_length() + is_signed
        if bits > max(self.fraction, 8):
            return None
        sign = is_signed << bits - 1
        return _Field(*self._place_of(value, bits), bits, sign, -sign)

    def _place_of(self, value: SSAValue, bits: int) -> tuple[SSAValue, SSAValue]:
        """A word of at most 32 bits, and the amount by which a shift brings these lowest bits down."""
        builder, amount = self.builder, self.builder.constant(0, dtypes.i32)
        while isinstance(op := value.owner, tile.MapOp) and is_tile(op.of[0]):
            kind, source, moved = op.kind.data, op.of[0], amount
            if not dtype_of(source).is_integer or dtype_of(source).bits > 32:
                break
            wanted = (1 << self.bounds(amount).high + bits) - 1
            if kind in ("shr", "shl") and self.bounds(op.of[1]).within(0, 31):
                by = builder.cast(op.of[1], dtypes.i32)
                is_first = kind == "shr" and tile.constant_of(amount) == 0
                moved = by if is_first else builder.map("add" if kind == "shr" else "sub", amount, by)
            elif kind == "and" and int(tile.constant_of(op.of[1]) or 0) & wanted == wanted:
                pass
            elif kind not in ("cast", "bitcast"):
                break
            if not self.bounds(moved).within(0, dtype_of(source).bits - bits):
                break
            value, amount = source, moved
        word = self._as_loaded(value, self.bounds(amount).high + bits)
        return builder.cast(word, dtypes.i32) if dtype_of(word).bits > 32 else word, amount

    def _as_loaded(self, word: SSAValue, bits: int) -> SSAValue:
        """Without the conversions that leave so many low bits alone."""
        if is_rearranged(word) and is_tile(source := (op := maker(word, Operation)).operands[0]):
            plain = self._as_loaded(source, bits)
            return word if plain is source else rearranged(self.builder, plain, op)
        for source in (*tile.operands_of(word, "cast"), *tile.operands_of(word, "bitcast")):
            if is_tile(source) and dtype_of(source).is_integer and bits <= dtype_of(source).bits <= 32:
                return self._as_loaded(source, bits)
        return word


def _table_of(value: SSAValue) -> np.ndarray | None:
    """Its elements, if they are known before the launch."""

    @functools.cache
    def table(value: SSAValue) -> np.ndarray | None:
        op, shape = value.owner, shape_of(value)
        if isinstance(op, tile.ConstantOp):
            return np.broadcast_to(typed(op.number, dtype_of(value)), shape)
        if isinstance(op, tile.IotaOp):
            return np.arange(math.prod(shape), dtype=dtype_of(value).numpy).reshape(shape)
        if not isinstance(op, tile.MapOp | tile.ViewOp | tile.ReshapeOp | tile.RepeatOp):
            return None
        known = [found for x in op.operands if (found := table(x)) is not None]
        if len(known) < len(op.operands):
            return None
        if isinstance(op, tile.MapOp):
            return np.broadcast_to(
                evaluate_map(op.kind.data, known, dtype_of(op.of[-1]), dtype_of(value)), shape
            )
        if isinstance(op, tile.RepeatOp):
            return known[0].repeat(op.times.data, op.axis.data)
        if isinstance(op, tile.ViewOp):
            kept = [axis for axis in op.axes.data if axis >= 0]
            return (
                known[0].transpose(kept + [i for i in range(known[0].ndim) if i not in kept]).reshape(shape)
            )
        return known[0].reshape(shape)

    return table(value)


def _axis_of_nibbles(amounts: np.ndarray | None) -> int | None:
    """The one along which each two neighbours take the low and the high half of a byte."""
    for axis in range(amounts.ndim) if amounts is not None else ():
        lines = np.moveaxis(np.asarray(amounts), axis, 0)
        if len(lines) % 2 == 0 and not (lines[::2] % 8).any() and (lines[1::2] == lines[::2] + 4).all():
            return axis
    return None
