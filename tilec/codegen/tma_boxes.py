"""A TMA transfer's tensor map, and the coordinates of its boxes, tiled or in the im2col mode."""

from __future__ import annotations

from tilec.abi import plan
from tilec.codegen.assembly import vector
from tilec.codegen.emitter import Emitter
from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of

_LAST_IMAGE = (1 << 30) - 1  # beyond every tensor, and within 32 bits when an offset is added

Load = sm.FetchOp | sm.FetchEarlyOp
Transfer = Load | sm.StoreAsyncOp


def map_for(op: Transfer, out: Emitter, rows: int, columns: int, swizzle: int) -> plan.TensorMap:
    rounds = isinstance(op, Load) and sm.shared_of(op.channel).dtype is not dtype_of(op.tensor)
    others = [axis for axis in reversed(range(len(op.starts))) if axis not in op.axes.data]
    tensor, axes = out.host_name(op.tensor), (*reversed(op.axes.data), *others)
    if not (mode := op.im2col):
        return plan.TensorMap(tensor, axes, (columns, rows, *[1] * len(axes))[: len(axes)], swizzle, rounds)
    counts = [out.host_name(x) if (n := tile.constant_of(x)) is None else n for x in mode.counts]
    sides = tuple(plan.Side(*side) for side in zip(counts, mode.strides, mode.lower))
    return plan.TensorMap(tensor, axes, (columns, rows), swizzle, rounds, sides[::-1])


def address_of(tensor_map: plan.TensorMap, out: Emitter) -> str:
    return out.asm.value("d", "cvta.param.u64", out.asm.value("d", "mov.b64", out.parameter(tensor_map)))


class Boxes:
    """A tensor map, and the coordinates of boxes near a tile's corner."""

    def __init__(self, op: Transfer, tensor_map: plan.TensorMap, out: Emitter) -> None:
        self.out, self.asm, self.map = out, out.asm, address_of(tensor_map, out)
        self.corner = [out.register(op.starts[axis]) if axis >= 0 else "0" for axis in tensor_map.axes]
        self.opcode = f"cp.async.bulk.tensor.{len(self.corner)}d"
        self.im2col = op.im2col
        self.first_pixel = out.register(self.im2col.first) if self.im2col else ""

    def move_down(self, count: str, rows: int) -> None:
        """Moves the corner on by `count * rows` rows."""
        if self.im2col:
            self.first_pixel = self._pixel(self.asm.value("r", "mul.lo.u32", count, rows))
        else:
            self.corner[1] = self.asm.value("r", "mad.lo.s32", count, rows, self.corner[1])

    def at(self, row: int | str, column: int | str) -> str:
        corner, row = (self._place_of(self._pixel(row)), 0) if self.im2col else (self.corner, row)
        steps = zip(corner, (column, row, *[0] * len(corner)))
        moved = (self.asm.value("r", "add.s32", x, step) if step else x for x, step in steps)
        return f"[{self.map}, {vector(moved)}]"

    def offsets(self) -> list[str]:
        """The operand that only a load in the im2col mode has: the filter's tap."""
        if not self.im2col:
            return []
        taps = (x if i < self.im2col.digits else 0 for i, x in enumerate(self.corner[1:-1]))
        return [vector(self.asm.value("h", "cvt.u16.u32" if x else "mov.b16", x) for x in taps)]

    @property
    def _is_long(self) -> bool:
        return self.first_pixel.startswith("%d")

    def _pixel(self, row: int | str) -> str:
        if not row:
            return self.first_pixel
        if not self._is_long:
            return self.asm.value("r", "add.u32", self.first_pixel, row)
        wide = row if isinstance(row, int) else self.asm.value("d", "cvt.u64.u32", row)
        return self.asm.value("d", "add.u64", self.first_pixel, wide)

    def _place_of(self, pixel: str) -> list[str]:
        """The pixel's digits, as coordinates in the bounding box."""
        assert self.im2col
        asm, mode, place = self.asm, self.im2col, list(self.corner)
        kind, suffix = ("d", "u64") if self._is_long else ("r", "u32")

        def low_word(number: str) -> str:
            return asm.value("r", "cvt.u32.u64", number) if self._is_long else number

        sides = zip(*(x[::-1] for x in (mode.reciprocals, mode.counts, mode.strides, mode.lower)))
        for axis, (reciprocal, count, stride, lower) in enumerate(sides, 1):
            # The reciprocal is rounded down, so this quotient may be one short.
            divisor = self.out.register(count)
            quotient = asm.value(kind, f"mul.hi.{suffix}", pixel, self.out.register(reciprocal))
            rest = asm.value(
                kind, f"sub.{suffix}", pixel, asm.value(kind, f"mul.lo.{suffix}", quotient, divisor)
            )
            is_short = asm.value("p", f"setp.ge.{suffix}", rest, divisor)
            digit = asm.value(kind, f"min.{suffix}", rest, asm.value(kind, f"sub.{suffix}", rest, divisor))
            pixel = asm.value(
                kind, f"add.{suffix}", quotient, asm.value(kind, f"selp.{suffix}", 1, 0, is_short)
            )
            place[axis] = asm.value("r", "mad.lo.s32", low_word(digit), stride, lower)
        if mode.digits > len(mode.counts):
            image = low_word(asm.value(kind, f"min.{suffix}", pixel, _LAST_IMAGE))
            place[-1] = asm.value("r", "add.s32", place[-1], image)
        return place
