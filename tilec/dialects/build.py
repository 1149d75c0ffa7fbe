"""A builder that works out result types and keeps source locations. Public, for people who write passes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr, StringAttr, UnknownLoc
from xdsl.ir import Block, Operation, SSAValue

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.layout import Layout
from tilec.dialects.queries import maker
from tilec.dialects.tile.cache_hints import inherited_hints
from tilec.dialects.tile.inline_ptx import TEXT
from tilec.dialects.types import Extent, TileType, dtype_of, extents_of, shape_of, value_type
from tilec.dtypes import DType

OpT = TypeVar("OpT", bound=Operation)
Operand = SSAValue | tile.Number


class Builder:
    """Inserts operations into `block`: before `anchor`, or else at its end."""

    def __init__(
        self, block: Block, anchor: Operation | None = None, location: LocationAttr | None = None
    ) -> None:
        self.block = block
        self.anchor = anchor
        self.location: LocationAttr = location or UnknownLoc()
        self._hinted: Operation | None = None  # the access whose cache hints its replacement gets

    @staticmethod
    def before(op: Operation) -> Builder:
        """What it adds gets the operation's location. An access like it also gets its cache hints."""
        assert op.parent is not None
        builder = Builder(op.parent, op, op.location)
        builder._hinted = op if tile.cache_hints_of(op) else None
        return builder

    @staticmethod
    def after(op: Operation) -> Builder:
        """What it adds gets the operation's location."""
        assert op.parent is not None
        return Builder(op.parent, op.next_op, op.location)

    @staticmethod
    def after_definition(value: SSAValue) -> Builder:
        """At the first place where the value can be used."""
        if isinstance(value.owner, Operation):
            return Builder.after(value.owner)
        assert value.owner.first_op is not None
        return Builder.before(value.owner.first_op)

    def inside(self, block: Block) -> Builder:
        """A builder for the end of another block, with this one's location."""
        builder = Builder(block, None, self.location)
        builder._hinted = self._hinted
        return builder

    def add(self, op: OpT) -> OpT:
        """Inserts an operation, and gives it back."""
        if isinstance(op.location, UnknownLoc):
            op.location = self.location
        if self._hinted:
            op.attributes = {**inherited_hints(self._hinted, op), **op.attributes}
        if self.anchor is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.anchor)
        return op

    def constant(
        self, number: tile.Number, dtype: DType = dtypes.i64, extents: Sequence[Extent] = ()
    ) -> SSAValue:
        """A scalar, or a tile that holds the number everywhere."""
        return self.add(tile.ConstantOp(number, value_type(dtype, extents))).result

    def iota(self, extents: Sequence[Extent], axis: int, dtype: DType = dtypes.i64) -> SSAValue:
        """The positions along one axis, ready to broadcast to `extents`."""
        own = [extent if i == axis else 1 for i, extent in enumerate(extents)]
        return self.add(tile.IotaOp(axis, value_type(dtype, own))).result

    def map(self, kind: str, *operands: Operand, dtype: DType | None = None) -> SSAValue:
        """An elementwise operation. A Python number takes the last value's type; `dtype` is a cast's."""
        source = next(dtype_of(x) for x in reversed(operands) if isinstance(x, SSAValue))
        values = [x if isinstance(x, SSAValue) else self.constant(x, source) for x in operands]
        tiles = [value.type.data for value in values if isinstance(value.type, TileType)]
        extents = [next((e for e in axis if e != 1), 1) for axis in zip(*(t.extents for t in tiles))]
        layouts = [t.layout for t in tiles if t.layout is not None]
        layout = Layout(tuple(map(max, zip(*(x.axes for x in layouts))))) if layouts else None
        result = dtype or tile.result_dtype(kind, source)
        return self.add(tile.MapOp(kind, values, value_type(result, extents, layout))).result

    def ptx(self, text: str, *operands: SSAValue, meaning: SSAValue) -> SSAValue:
        """The language's `ptx`: instructions from `$1`, `$2`… to `$0`, claimed to give `meaning`."""
        result = self.map("ptx", *operands, meaning)
        maker(result, tile.MapOp).attributes[TEXT] = StringAttr(text)
        return result

    def all_of(self, conditions: Sequence[SSAValue]) -> SSAValue | None:
        """Their conjunction; None where there are none."""
        return functools.reduce(lambda a, b: self.map("and", a, b), conditions) if conditions else None

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        """The language's `.to`. It adds nothing if the value has that type."""
        return value if dtype_of(value) is dtype else self.map("cast", value, dtype=dtype)

    def broadcast(self, value: SSAValue, extents: Sequence[Extent]) -> SSAValue:
        """A scalar, or a tile of the same rank, with its axes of 1 stretched."""
        if extents_of(value) == tuple(extents):
            return value
        return self.add(tile.MapOp("broadcast", [value], value_type(dtype_of(value), extents))).result

    def view(self, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        """`axes` has the source of each axis, or -1 for a new one. Axes of 1 may be left out."""
        if list(axes) == list(range(len(extents_of(value)))):
            return value
        if not extents_of(value):
            return self.broadcast(value, [1] * len(axes))
        return self.add(tile.ViewOp(value, axes)).result

    def gather(self, value: SSAValue, axis: int, positions: SSAValue) -> SSAValue:
        """The elements at `positions` along one axis, whose extent the result takes from them."""
        own, zero, one = extents_of(value), self.constant(0), self.constant(1)
        indices = [
            tile.Index(positions, one) if i == axis else tile.Index(zero, one, i) for i in range(len(own))
        ]
        type = value_type(dtype_of(value), [*own[:axis], extents_of(positions)[axis], *own[axis + 1 :]])
        return self.add(tile.LoadOp(value, indices, self.constant(0, dtype_of(value)), type)).result

    def slice(self, value: SSAValue, axis: int, position: SSAValue, fill: SSAValue | None = None) -> SSAValue:
        """The elements at one position of an axis, which keeps a length of 1."""
        own, zero, one = extents_of(value), self.constant(0), self.constant(1)
        indices = [tile.Index(position if i == axis else zero, one, i) for i in range(len(own))]
        type = value_type(dtype_of(value), [*own[:axis], 1, *own[axis + 1 :]])
        return self.add(tile.LoadOp(value, indices, fill or self.constant(0, dtype_of(value)), type)).result

    def repeat(self, value: SSAValue, axis: int, times: int) -> SSAValue:
        """Each element `times` over, along an axis of constant extent."""
        extents = [shape_of(value)[axis] * times] * len(extents_of(value))
        result = self.gather(value, axis, self.map("floordiv", self.iota(extents, axis), times))
        return mark_regrouping(result, "repeat")

    def position(self, index: tile.Index, extents: Sequence[Extent]) -> SSAValue:
        """Where an index points, as a scalar or as a tile that broadcasts to `extents`."""
        if index.axis < 0:
            return index.start
        return self.map("add", index.start, self.map("mul", self.iota(extents, index.axis), index.step))

    def size(self, size: Size | int, symbols: Mapping[str, SSAValue]) -> SSAValue:
        """The i64 value of a size expression, given the values of its symbols."""
        total: SSAValue | None = None
        for monomial, coefficient in Size.of(size).terms:
            factors = [
                self.cast(symbols[factor], dtypes.i64)
                if isinstance(factor, str)
                else self.map(
                    factor.function, self.size(factor.left, symbols), self.size(factor.right, symbols)
                )
                for factor in monomial
            ]
            product = factors.pop() if factors and coefficient == 1 else self.constant(coefficient)
            for factor in factors:
                product = self.map("mul", factor, product)
            total = product if total is None else self.map("add", total, product)
        return self.constant(0) if total is None else total


def mark_regrouping(gathered: SSAValue, kind: str) -> SSAValue:
    assert isinstance(gathered.owner, tile.LoadOp)
    gathered.owner.attributes[tile.REGROUPS] = StringAttr(kind)
    return gathered
