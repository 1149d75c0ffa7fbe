"""Makes every extent a constant, and hides the padding from the program.

    %x = tile.load … : tile<f32["N"]>                 %x = tile.load … lengths(%N) : tile<f32[1024]>
    %m = tile.reduce %x kind="max"           ─►       %v = tile.map select(iota < %N, %x, -inf)
                                                      %m = tile.reduce %v kind="max"

Ranges become arithmetic, and each access gets a valid length for each axis. A reduction or an MMA
could see the padding, so its operand is masked, unless the padding is known to hold the identity.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import defining_op
from tilec.analysis.monotonic import is_at_most_one, maximum_below, rising_step_to, step_to
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.rows import runs_shares
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.syntax import IntsAttr
from tilec.dialects.tile.structure import configured
from tilec.dialects.types import Axis, Extent, dtype_of, extents_of, is_tile, tensor_of
from tilec.passes.rewriting import kernels_in, maker, ops_in, rename_extents, replace, values_in


class PadTiles(ModulePass):
    name = "pad-tiles"
    needs = Form.REGROUPED
    leaves = Form.PADDED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            bounds = Bounds(kernel)
            polynomials = Polynomials(kernel, bounds)
            for access in ops_in(kernel, tile.Access):
                _mark_inside(access, polynomials)
            for stage in tile.stages_in(kernel):
                _Padder(stage, bounds).run()


def _mark_inside(access: tile.Access, polynomials: Polynomials) -> None:
    """A grid that runs over just a tensor's dimension needs no check there. Soon that could not be told."""

    def stays_inside(index: tile.Index, dimension: Size) -> bool:
        cut, number = index.start.owner, index.start
        if isinstance(cut, tile.RangeOp) and index.start is cut.start and index.axis >= 0:
            is_whole = (
                extents_of(access.tile)[index.axis] == cut.axis.data and tile.constant_of(index.step) == 1
            )
            if not is_whole or tile.constant_of(cut.low) != 0:
                return False
            number = cut.number
        elif index.axis >= 0:
            return False
        if not isinstance(number.owner, Block) or not isinstance(grid := defining_op(number), tile.GridOp):
            return False
        stop = cut.high if isinstance(cut, tile.RangeOp) else grid.count
        # Out of a grid that may be empty, the access could be hoisted.
        return polynomials.bounds(stop).low > 0 and polynomials.cases(stop) == [[dimension]]

    if not is_tile(access.base):
        shape = tensor_of(access.base).shape
        axes = tuple(axis for axis, index in enumerate(access.indices) if stays_inside(index, shape[axis]))
        access.inside = IntsAttr(axes) if axes else None


class _Padder:
    def __init__(self, stage: tile.StageOp, bounds: Bounds) -> None:
        self.stage, self.bounds = stage, bounds
        self.sizes = configured(stage.sizes).data
        self.symbols = tile.symbols_of(tile.kernel_of(stage))
        self.lengths: dict[Extent, SSAValue] = {}
        self.masked: dict[tuple[SSAValue, int, tile.Number], SSAValue] = {}
        self.operands = {x for dot in ops_in(stage, tile.DotOp) for x in dot.operands}  # before any mask

    def run(self) -> None:
        for op in list(self.stage.walk()):
            if isinstance(op, tile.CountOp):
                self._expand_count(op)
            elif isinstance(op, tile.RangeOp):
                self._expand_range(op)
            elif isinstance(op, tile.Access):
                self._limit(op)
            elif isinstance(op, tile.ReduceOp):
                identity = tile.identity_of(op.kind.data, dtype_of(op.source))
                op.operands[0] = self._mask(op.source, op.axis.data, identity)
            elif isinstance(op, tile.SortOp):
                op.operands = [op.source, self._length(extents_of(op.source)[op.axis.data])]
            elif isinstance(op, tile.DotOp):
                rank = len(extents_of(op.a))
                op.operands[0], op.operands[1] = self._mask(op.a, rank - 1, 0), self._mask(op.b, rank - 2, 0)
        extents = {extent for value in values_in(self.stage) for extent in extents_of(value)}
        rename_extents(self.stage, {extent: self.stage.padded_extent(extent) for extent in extents})
        self.stage.sizes = self.stage.padded = None

    def _size(self, axis: Axis) -> int:
        return axis.size or self.sizes.get(axis, 1)  # a loop that does nothing has lost its range

    def _length(self, extent: Extent) -> SSAValue:
        if extent not in self.lengths:
            assert not isinstance(extent, Axis), f"{extent} is used before its range"
            builder = Builder(self.stage.body.block, self.stage.body.block.first_op, self.stage.location)
            self.lengths[extent] = builder.map("max", builder.size(extent, self.symbols), 0)
        return self.lengths[extent]

    def _expand_count(self, op: tile.CountOp) -> None:
        builder = Builder.before(op)
        span = builder.map("sub", op.high, op.low)
        if self.bounds.may_wrap(span):  # bounds from data can be anything
            span = builder.map("sub", builder.map("max", op.high, op.low), op.low)
        span = builder.map("max", span, 0)
        replace(op, [builder.map("cdiv", span, self._size(op.axis.data))])

    def _expand_range(self, op: tile.RangeOp) -> None:
        builder, size, known = Builder.before(op), self._size(op.axis.data), self.bounds(op.start)
        start = builder.map("add", op.low, builder.map("mul", op.number, size))
        start = builder.add(tile.AssumeOp(start, known.low, known.high)).result
        full = builder.map("add", start, size)
        if self.bounds.may_wrap(full):
            full = builder.map("add", builder.map("min", start, dtypes.i64.limits[1] - size), size)
        stop = builder.map("min", full, op.high)
        length = builder.add(tile.AssumeOp(builder.map("sub", stop, start), 1, size)).result
        self.lengths[op.axis.data] = builder.constant(1) if size == 1 else length
        for use in list(op.stop.uses):  # `len(m)` then has the range's own bounds
            user = use.operation
            if isinstance(user, tile.MapOp) and (user.kind.data, *user.of) == ("sub", op.stop, op.start):
                user.result.replace_all_uses_with(length)
        replace(op, [start, stop])

    def _limit(self, op: tile.Access) -> None:
        builder, extents, mask = Builder.before(op), extents_of(op.tile), op.mask
        # Indexing a tile must stop at its length, which is about to vanish from its type.
        for index, extent in zip(op.indices, extents_of(op.base)):
            if extent != self.stage.padded_extent(extent):
                inside = builder.map("lt", builder.position(index, extents), self._length(extent))
                mask = inside if mask is None else builder.map("and", mask, inside)
        op.update(mask=mask, lengths=[self._length(extent) for extent in extents])

    def _mask(self, value: SSAValue, axis: int, identity: tile.Number) -> SSAValue:
        extent = extents_of(value)[axis]
        is_full = self.bounds(self._length(extent)).low >= self.stage.padded_extent(extent)
        if is_full or _pads_with(value, identity) or (identity == 0 and self._mask_the_exponent(value, axis)):
            return value
        key = (value, axis, identity)
        if key not in self.masked:
            # Right after the definition, so that every later user of the same mask can share it.
            builder = Builder.after_definition(value)
            if identity == 0 and (wide := tile.operands_of(value, "cast")):
                self.masked[key] = builder.cast(self._mask(wide[0], axis, 0), dtype_of(value))
            elif identity == 0 and (source := self._transposed_operand(value)):
                self.masked[key] = builder.view(self._mask(source, 1 - axis, 0), (1, 0))
            elif identity == 0 and runs_shares(self.stage) and (factor := _only_factor(value)):
                # One mask then serves the sums of its multiples and of its squares, which become FMAs.
                masked = self._mask(factor, axis, 0)
                factors = (masked if x is factor else x for x in tile.operands_of(value, "mul"))
                self.masked[key] = builder.map("mul", *factors)
            else:
                positions = builder.iota(extents_of(value), axis, dtypes.i64)
                valid = builder.map("lt", positions, self._length(extent))
                self.masked[key] = builder.map("select", valid, value, identity)
                self._share_masks(value, axis, identity)
        return self.masked[key]

    def _transposed_operand(self, value: SSAValue) -> SSAValue | None:
        """The source of a transpose, if a product also takes it as it is."""
        if not isinstance(view := value.owner, tile.ViewOp) or view.axes.data != (1, 0):
            return None
        is_computed = isinstance(view.source.owner, tile.MapOp)
        return view.source if is_computed and view.source in self.operands else None

    def _share_masks(self, value: SSAValue, axis: int, identity: tile.Number) -> None:
        """An operand that products sum along both its axes has both masks, and is rounded only once."""
        other = self.masked.get((value, 1 - axis, identity))
        is_operand = not self.operands.isdisjoint(_casts_of(value))
        if other and is_operand and value in tile.operands_of(other, "select"):
            maker(other, tile.MapOp).operands[1] = self.masked[value, axis, identity]
            self.masked[value, axis, identity] = other

    def _mask_the_exponent(self, value: SSAValue, axis: int) -> bool:
        """In an online softmax, `exp2(score - top)` is 0 for a score that its maximum masks with -inf anyway.

        The exception is a `top` of -inf or NaN, and then a sum of any terms is NaN with or without padding.
        """
        if (step := step_to(value)) and step.scale and is_at_most_one(step.scale):
            value = step.source
        exponent = tile.operands_of(value, "exp2")
        difference = _before_rising_steps(exponent[0])[0] if exponent else None
        if not difference or not (terms := tile.operands_of(difference, "sub")):
            return False
        score, first = _before_rising_steps(terms[0], lambda x: (x, axis, -math.inf) in self.masked)
        masked = self.masked.get((score, axis, -math.inf))
        maximum = masked and maximum_below(terms[1], masked)
        is_shared = not is_tile(terms[1]) or extents_of(terms[1])[axis] == 1
        is_never_empty = self.bounds(self._length(extents_of(value)[axis])).low > 0
        if not (masked and maximum and maximum.axis.data == axis and is_shared and is_never_empty):
            return False
        self.masked[masked, axis, -math.inf] = masked
        user = first or maker(difference, tile.MapOp)
        user.operands = [masked if operand is score else operand for operand in user.operands]
        return True


def _casts_of(value: SSAValue) -> list[SSAValue]:
    return [x for use in value.uses for x in use.operation.results if tile.operands_of(x, "cast")]


def _only_factor(value: SSAValue) -> SSAValue | None:
    """The tile of which this is the square, or a constant multiple."""
    if not (factors := tile.operands_of(value, "mul")) or not value.has_one_use():
        return None
    scale = tile.constant_of(factors[1])
    is_zero_at_zero = factors[0] is factors[1] or (scale is not None and abs(scale) <= 1)
    is_whole = extents_of(factors[0]) == extents_of(value)
    return factors[0] if is_zero_at_zero and is_whole else None


def _before_rising_steps(
    value: SSAValue, is_start: Callable[[SSAValue], bool] = lambda _: False
) -> tuple[SSAValue, tile.MapOp | None]:
    """Where they start, and the first of them."""
    first = None
    while not is_start(value) and (step := rising_step_to(value)):
        value, first = step.source, step.op
    return value, first


def _pads_with(value: SSAValue, number: tile.Number) -> bool:
    """Whether all the padding of a tile is known to hold `number`."""
    op = value.owner
    if isinstance(op, tile.LoadOp):
        return tile.constant_of(op.value) == number
    if isinstance(op, tile.ViewOp):
        return _pads_with(op.source, number)
    if number == 0 and isinstance(op, tile.MapOp) and op.kind.data in ("cast", "abs", "mul", "add"):
        sources = set(op.of)
        return len(sources) == 1 and extents_of(op.of[0]) == extents_of(value) and _pads_with(op.of[0], 0)
    return False
