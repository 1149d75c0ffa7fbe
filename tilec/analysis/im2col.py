"""Recognises an access whose rows are consecutive pixels, which TMA moves in its im2col mode.

    b, i, j = p.index // (P * Q), p.index // Q % P, p.index % Q
    x[b, 2 * i + r - 1, 2 * j + s - 1, c]

Each computed position is a *digit* of the pixel's number, times a stride, plus a scalar. TMA counts the same
way: it steps through a bounding box of Q by P places, and then on to the next image. However the digits are
spelled, each is a sum of quotients `p // weight`: `p // Q % P` is `p // Q - P * (p // (Q * P))`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.abi.plan import IM2COL_REACH, MOST_IM2COL_STRIDE
from tilec.abi.sizes import Call, Size
from tilec.analysis.bounds import is_integral
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.slices import operand_slice
from tilec.dialects import tile
from tilec.dialects.types import TensorType, dtype_of, extents_of, is_tile, tensor_of

_ZERO, _ONE = Size.of(0), Size.of(1)
_COMPUTED = "its positions are computed, and are not the digits of consecutive pixels"
_DEEPEST = 32  # operations from a position to the pixel's number


@dataclass(frozen=True)
class Side:
    """Of the bounding box: `count` places along a tensor's axis, `stride` apart, from `lower` on."""

    axis: int
    count: Size
    stride: int
    lower: int


class Pixels(NamedTuple):
    """The innermost `digits` axes count the pixels, and the others have a scalar's position."""

    tile_axis: int
    first: SSAValue | None  # the first pixel's number; None for 0
    image_axis: int  # -1 where the tensor is one image
    sides: tuple[Side, ...]  # outermost first
    digits: int
    offsets: dict[int, Size]  # what is added to a digit's place, by the tensor's axis
    edge: Size | None  # a pixel's number from which on all lie outside the tensor
    uniform: dict[int, Size]  # positions that are tiles, but the same for all pixels, as `p.index % 1` is


def counts_pixels(index: tile.Index) -> bool:
    """Whether it is more than a scalar or a plain range."""
    return is_tile(index.start) or (index.axis >= 0 and tile.constant_of(index.step) != 1)


def pixels_or_obstacle(access: tile.Access, channel_axis: int, polynomials: Polynomials) -> Pixels | str:
    try:
        return _Reading(access, channel_axis, polynomials).pixels()
    except _Obstacle as obstacle:
        return str(obstacle)


def is_storable(pixels: Pixels, access: tile.Access, polynomials: Polynomials) -> bool:
    """A store takes no offsets, and its bounding box may not leave the tensor."""
    shape = tensor_of(access.base).shape
    gaps = [*pixels.offsets.values(), *(side.count - shape[side.axis] for side in pixels.sides)]
    is_dense = all((side.stride, side.lower) == (1, 0) for side in pixels.sides)
    return is_dense and all(polynomials.bound(gap).within(0, 0) for gap in gaps)


class _Obstacle(Exception):
    """Why the mode does not serve, in words for `tilec explain`."""


class _Sum(NamedTuple):
    """`offset + sum(factor * (p // weight))`. Weights and factors are over `_Reading.atoms`."""

    factors: dict[Size, Size]  # by weight
    offset: Size


@dataclass(frozen=True)
class _Digit:
    """`stride * (p // weight % count) + offset`."""

    axis: int
    weight: Size
    count: Size | None
    stride: int
    offset: Size


def _divided(size: Size, divisor: Size) -> Size | None:
    """By a single product, if that goes into each term."""
    ((factors, number),), result = divisor.terms, _ZERO
    for monomial, coefficient in size.terms:
        if coefficient % number or not Counter(factors) <= Counter(monomial):
            return None
        rest = map(Size.of, (Counter(monomial) - Counter(factors)).elements())
        result += math.prod(rest, start=Size.of(coefficient // number))
    return result


def _plus(a: _Sum, b: _Sum, times: Size, times_offset: Size) -> _Sum:
    factors = {w: a.factors.get(w, _ZERO) + b.factors.get(w, _ZERO) * times for w in a.factors | b.factors}
    return _Sum({w: x for w, x in factors.items() if x != _ZERO}, a.offset + b.offset * times_offset)


def _at_most(size: Size) -> Size:
    """An upper bound in which roundings cancel: `2 * cdiv(W, 2)` gives `W + 1`."""
    total = _ZERO
    for monomial, coefficient in size.terms:
        match monomial:
            case (Call("floordiv" | "cdiv" as kind, left, Size(constant=int(divisor))),) if (
                divisor > 0 and coefficient % divisor == 0
            ):
                rounding = (divisor - 1) * ((kind == "cdiv") - (coefficient < 0))
                total += (left + rounding) * (coefficient // divisor)
            case _:
                total += Size(((monomial, coefficient),))
    return total


def _limits(stop: SSAValue) -> Iterator[SSAValue]:
    """All that it is known not to pass."""
    yield stop
    is_assumed = isinstance(stop.owner, tile.AssumeOp)
    for operand in stop.owner.operands if is_assumed else tile.operands_of(stop, "min"):  # type: ignore[union-attr]
        yield from _limits(operand)


class _Reading:
    def __init__(self, access: tile.Access, channel_axis: int, polynomials: Polynomials) -> None:
        self.access, self.polynomials, self.shape = access, polynomials, tensor_of(access.base).shape
        self.kernel = tile.kernel_of(access)
        self.indices = {axis: x for axis, x in enumerate(access.indices) if axis != channel_axis}
        self.atoms: dict[str, Size] = {}  # scalars that are no products, so that products divide easily
        self._sums: dict[tuple[SSAValue, int], _Sum] = {}
        channels = access.indices[channel_axis]
        others = {i for i, e in enumerate(extents_of(access.tile)) if e != 1 and i != channels.axis}
        if len(others) != 1 or channels.axis < 0 or counts_pixels(channels):
            raise _Obstacle(_COMPUTED)
        (self.tile_axis,) = others
        self.first, stop = self._range()
        self.origin = polynomials(self.first or 0)
        self.ends = [x for x in _limits(stop) if self._is_fixed(self._whole(x))] if stop else []

    def pixels(self) -> Pixels:
        sums = {axis: self._position(index) for axis, index in self.indices.items()}
        scalars = [axis for axis, position in sums.items() if not position.factors]
        digits = self._in_order([self._digit(axis, x) for axis, x in sums.items() if x.factors])
        if self.first is not None and self.polynomials.bounds(self.first).low < 0:
            raise _Obstacle("the number of its first pixel may be negative")
        top, edge = digits[0], None
        offsets = {digit.axis: digit.offset for digit in digits}
        if top.count and not any(self._at_least(top.weight * top.count, end) for end in self.ends):
            raise _Obstacle("its pixels may wrap round to the first")
        if scalars or top.stride != 1:
            image_axis, boxed = scalars[0] if scalars else -1, digits
            boxed[0] = replace(top, count=top.count or self._count_up_to_the_end(top.weight))
        else:
            image_axis, boxed = top.axis, digits[1:]
            total = (self.shape[top.axis] - top.offset) * top.weight.substitute(self.atoms)
            edges = (x for x in self.ends if self.polynomials.bound(self._whole(x) - total).low >= 0)
            edge = next(map(self.polynomials, edges), None)
        # One place beyond either end stands for all that a scalar may point at there.
        sides = [Side(axis, self.shape[axis] + 2, 1, -1) for axis in scalars[1:]]
        if not (reach := IM2COL_REACH.get(len(sides) + len(boxed))):
            raise _Obstacle(f"its pixels would not have from 1 to {len(IM2COL_REACH)} axes")
        for digit in boxed:
            sides.append(side := self._side(digit, reach))
            offsets[digit.axis] -= side.lower
        uniform = {axis: sums[axis].offset for axis in scalars if is_tile(self.indices[axis].start)}
        return Pixels(
            self.tile_axis, self.first, image_axis, tuple(sides), len(digits), offsets, edge, uniform
        )

    def _range(self) -> tuple[SSAValue | None, SSAValue | None]:
        """The first pixel's number, and one that no valid pixel's reaches, before `pad-tiles` or after it."""
        made = operand_slice(
            self.access.starts, lambda value: isinstance(value.owner, tile.MapOp | tile.ViewOp)
        )
        if not self.access.lengths:
            extent = extents_of(self.access.tile)[self.tile_axis]
            cuts = (x.owner for x in made if isinstance(x.owner, tile.RangeOp))
            return next(((x.start, x.high) for x in cuts if x.axis.data == extent), (None, None))
        length = self.access.lengths[self.tile_axis]
        length = length.owner.source if isinstance(length.owner, tile.AssumeOp) else length
        if terms := tile.operands_of(length, "sub"):
            return terms[1], terms[0]
        sums = (terms for x in made if (terms := tile.operands_of(x, "add")) and not is_tile(terms[0]))
        start = next((terms[0] for terms in sums if isinstance(terms[1].owner, tile.IotaOp)), None)
        return (start, None) if start else (None, length)

    def _position(self, index: tile.Index) -> _Sum:
        start = self._sum(index.start, self.tile_axis)
        if index.axis < 0:
            return start
        if index.axis != self.tile_axis:
            raise _Obstacle(_COMPUTED)
        return _plus(start, self._iota(), self._product(index.step), self.polynomials(index.step))

    def _iota(self) -> _Sum:
        return _Sum({_ONE: _ONE}, -self.origin)

    def _sum(self, value: SSAValue, along: int, depth: int = _DEEPEST) -> _Sum:
        """Of a scalar, or of a tile that varies only along one axis."""
        if (value, along) not in self._sums:
            self._sums[value, along] = self._read(value, along, depth)
        return self._sums[value, along]

    def _read(self, value: SSAValue, along: int, depth: int) -> _Sum:
        op = value.owner
        if not is_integral(value) or not depth:
            raise _Obstacle(_COMPUTED)
        if not is_tile(value) or isinstance(op, tile.ConstantOp):
            return _Sum({}, self._scalar(value))
        if isinstance(op, tile.IotaOp) and op.axis.data == along:
            return self._iota()
        if isinstance(op, tile.ViewOp):
            return self._sum(op.source, op.axes.data[along] if along >= 0 else -1, depth - 1)
        # As elsewhere, positions of 64 bits are trusted not to wrap.
        if not isinstance(op, tile.MapOp) or (
            self.polynomials.bounds.may_wrap(value) and not _is_long(value)
        ):
            raise _Obstacle(_COMPUTED)
        match op.kind.data, *(self._sum(x, along, depth - 1) for x in op.of):
            case "cast" | "broadcast", a:
                return a
            case "neg", a:
                return _plus(_Sum({}, _ZERO), a, -_ONE, -_ONE)
            case "add" | "sub" as kind, a, b:
                return _plus(a, b, sign := Size.of(1 if kind == "add" else -1), sign)
            case "mul", a, b if not (a.factors and b.factors):
                (a, b), scalar = ((a, b), op.of[1]) if a.factors else ((b, a), op.of[0])
                return _plus(_Sum({}, _ZERO), a, self._product(scalar), b.offset)
            case "floordiv" | "mod" as kind, a, b if not b.factors:
                divisor = self._product(op.of[1])
                quotient = self._quotient(a, divisor)
                return quotient if kind == "floordiv" else _plus(a, quotient, -divisor, _ZERO)
        raise _Obstacle(_COMPUTED)

    def _quotient(self, dividend: _Sum, divisor: Size) -> _Sum:
        """Multiples of the divisor come out whole, and `p // w // d` is `p // (w * d)`."""
        if dividend.offset != _ZERO or not self._is_positive(divisor):
            raise _Obstacle(_COMPUTED)
        parts = {weight: _divided(factor, divisor) for weight, factor in dividend.factors.items()}
        whole = _Sum({weight: part for weight, part in parts.items() if part is not None}, _ZERO)
        match [weight for weight, part in parts.items() if part is None]:
            case []:
                return whole
            case [weight] if dividend.factors[weight] == _ONE:
                return _plus(whole, _Sum({weight * divisor: _ONE}, _ZERO), _ONE, _ONE)
        raise _Obstacle(_COMPUTED)

    def _digit(self, axis: int, position: _Sum) -> _Digit:
        weight, *others = sorted(position.factors, key=lambda x: (len(x.terms[0][0]), x.terms[0][1]))
        factor, count = position.factors[weight], _divided(others[0], weight) if others else None
        if len(others) > 1 or (others and (not count or position.factors[others[0]] != -factor * count)):
            raise _Obstacle(_COMPUTED)
        if factor.constant not in range(1, MOST_IM2COL_STRIDE + 1):
            raise _Obstacle(f"the stride between its pixels is not a constant from 1 to {MOST_IM2COL_STRIDE}")
        return _Digit(axis, weight, count, factor.constant or 1, position.offset)

    def _in_order(self, digits: list[_Digit]) -> list[_Digit]:
        """The most significant first. Each must start where the one below it ends."""
        by_weight, ordered, weight = {digit.weight: digit for digit in digits}, list[_Digit](), _ONE
        while digit := by_weight.pop(weight, None):
            ordered.insert(0, digit)
            weight *= digit.count or _ZERO
        if not digits or len(ordered) != len(digits):
            raise _Obstacle(_COMPUTED)
        return ordered

    def _count_up_to_the_end(self, weight: Size) -> Size:
        if not self.ends:
            raise _Obstacle("the kernel's sizes do not tell how many pixels an image has")
        end = self._product(self.ends[-1])
        return _divided(end, weight) or Size.call("cdiv", end, weight)

    def _side(self, digit: _Digit, reach: int) -> Side:
        assert digit.count is not None
        count, offset = digit.count.substitute(self.atoms), self.polynomials.bound(digit.offset)
        if not self._is_fixed(count):
            raise _Obstacle("the kernel's sizes do not tell how many pixels an image has")
        if not (-reach <= offset.low < reach and offset.high - offset.low <= reach):
            raise _Obstacle(f"its taps or its padding may span more than {reach} positions")
        overhang = (count - 1) * digit.stride + offset.low - (self.shape[digit.axis] - 1)
        forms = (overhang, _at_most(overhang), _at_most(overhang.substitute(self._required_sizes())))
        if all(self.polynomials.bound(form).high >= reach for form in forms):
            raise _Obstacle(f"no `require` keeps its pixels within {reach} positions of the tensor's end")
        return Side(digit.axis, count, digit.stride, offset.low)

    def _required_sizes(self) -> dict[str, Size]:
        """Those that the kernel defines by others, as in `require Q == cdiv(W, 2)`."""
        found: dict[str, Size] = {}
        conditions = [op.condition for op in self.kernel.body.block.ops if isinstance(op, tile.RequireOp)]
        for condition in conditions:
            conditions += tile.operands_of(condition, "and")
            sides = [self.polynomials(x) for x in tile.operands_of(condition, "eq") if is_integral(x)]
            for left, right in zip(sides, sides[::-1]):
                if left.symbols == {str(left)} and str(left) not in right.symbols:
                    found[str(left)] = right
                    break
        return found

    def _scalar(self, value: SSAValue) -> Size:
        number = tile.constant_of(value)
        return self.polynomials(value if number is None else int(number))

    def _product(self, value: SSAValue) -> Size:
        """A value that is the same for all pixels, as a product of atoms."""
        if is_tile(value) and tile.constant_of(value) is None:
            scalar = self._sum(value, -1).offset
        elif (factors := tile.operands_of(value, "mul")) and _is_long(value):
            return self._product(factors[0]) * self._product(factors[1])
        else:
            scalar = self._scalar(value)
        if scalar.constant is not None:
            return scalar
        self.atoms[name := f"({scalar})"] = scalar
        return Size.of(name)

    def _whole(self, value: SSAValue) -> Size:
        """As a polynomial, even where the sizes' classes would let a product of them overflow."""
        return self._product(value).substitute(self.atoms)

    def _at_least(self, product: Size, value: SSAValue) -> bool:
        return self.polynomials.bound(product.substitute(self.atoms) - self._whole(value)).low >= 0

    def _is_positive(self, product: Size) -> bool:
        """A length of a tensor that is not empty is, whatever its formula."""
        tensors = (tensor_of(x) for x in self.kernel.args if isinstance(x.type, TensorType))
        lengths = {length for tensor in tensors if tensor.known.mappable for length in tensor.shape}
        atoms = (self.atoms[name] for name in product.symbols)
        is_signed = product == _ZERO or product.terms[0][1] < 0
        return not is_signed and all(x in lengths or self.polynomials.bound(x).low > 0 for x in atoms)

    def _is_fixed(self, size: Size) -> bool:
        """Whether it follows from the sizes that a tensor map is made for."""
        values = tile.symbols_of(self.kernel)
        return all(name in values and isinstance(values[name].owner, tile.AssumeOp) for name in size.symbols)


def _is_long(value: SSAValue) -> bool:
    return dtype_of(value) is dtypes.i64
