"""Cuts a product of narrow numbers with a long, constant sum into a loop of short ones.

    %c = scaled_dot(a[m, 0:4096], …)   ─►   for j in range(16):
                                                %c += scaled_dot(a[m, 256 * j : 256 * (j + 1)], …)

`stream-long-axes` cannot follow an axis through a `bitcast`, a `repeat` or a scale, where its length changes.
It would hold those tiles whole, or refuse them.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import is_pure, written_tensors
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of, is_tile, value_type
from tilec.passes.rewriting import add_for, ops_in, remove_dead_code, replace

_STEP, _VECTOR_STEP = 256, 2048

Product = tile.DotOp | tile.ScaledDotOp
Cut = tuple[SSAValue, int]  # a tile, and its axis that runs along the sum


def cut_deep_products(stage: tile.StageOp) -> None:
    written, has_cut = written_tensors(stage), False
    for dot in (*ops_in(stage, tile.ScaledDotOp), *ops_in(stage, tile.DotOp)):
        *_, depth = extents_of(dot.a)
        step = _VECTOR_STEP if 1 in extents_of(dot.result)[-2:] else _STEP
        if not isinstance(depth, int) or depth <= step or (isinstance(dot, tile.DotOp) and dot.addend):
            continue
        cuts = _all_cuts(_sides(dot), written)
        if cuts is None or not all(_is_whole(cut, x, depth) for cut in cuts for x in (step, depth % step)):
            continue
        if isinstance(dot, tile.ScaledDotOp) or any(extents_of(x)[axis] != depth for x, axis in cuts):
            _loop_over(dot, depth, step)
            has_cut = True
    if has_cut:  # not sooner, since a product that is yet to be cut may be unused
        remove_dead_code(stage)


def _sides(dot: Product) -> list[Cut]:
    last, half = len(extents_of(dot.a)) - 1, len(dot.operands) // 2
    return [(operand, last if i < half else last - 1) for i, operand in enumerate(dot.operands)]


def _is_whole(cut: Cut, length: int, depth: int) -> bool:
    """Whether this much of the sum is a whole number of the tile's elements."""
    extent = extents_of(cut[0])[cut[1]]
    return isinstance(extent, int) and extent * length % depth == 0


def _all_cuts(sides: list[Cut], written: set[SSAValue]) -> set[Cut] | None:
    """Every tile on the way back to the tensors; None if some tile cannot be made a piece at a time."""
    waiting, cuts = list(sides), set[Cut]()
    while waiting:
        if (cut := waiting.pop()) not in cuts:
            sources = _sources(*cut, written)
            if sources is None:
                return None
            cuts.add(cut)
            waiting += sources
    return cuts


def _sources(value: SSAValue, axis: int, written: set[SSAValue]) -> list[Cut] | None:
    match op := value.owner:
        case tile.ConstantOp():
            return []
        case tile.MapOp():
            return [(x, axis) for x in op.of if _spans(x, axis)]
        case tile.ViewOp():
            return [(op.source, op.axes.data[axis])]
        case tile.RepackOp():
            return [(op.source, axis)]
        case tile.LoadOp() if _repeated_axis(op) is not None:
            return [(op.base, axis)]
        case tile.LoadOp() if not is_tile(op.base) and is_pure(op, written):
            return None if any(_spans(x, axis) for x in op.operands) else []
    return None


def _spans(value: SSAValue, axis: int) -> bool:
    return is_tile(value) and extents_of(value)[axis] != 1


def _repeated_axis(load: tile.LoadOp) -> int | None:
    return load.axes.data.index(-1) if load.attributes.get(tile.REGROUPS) == StringAttr("repeat") else None


def _loop_over(dot: Product, depth: int, step: int) -> None:
    """A sum that the product is added to carries on through the loop, which saves a second accumulator."""
    last: Operation = dot
    user = dot.result.get_user_of_unique_use()
    terms = user.of if isinstance(user, tile.MapOp) and user.kind.data == "add" else ()
    start = next((x for x in terms if x is not dot.result and x.type == dot.result.type), None)
    if user and start and user.parent is dot.parent:
        last, total = user, start
    else:
        total = Builder.before(dot).constant(0, dtype_of(dot.result), extents_of(dot.result))
    builder = Builder.before(last)
    count = builder.constant(depth // step)
    loop, body = add_for(builder, builder.constant(0), count, builder.constant(1), [total])
    number, carried = body.block.args
    body.add(scf.YieldOp(body.map("add", carried, _Piece(body, number, step, step, depth).product(dot))))
    total = loop.res[0]
    if depth % step:
        total = builder.map("add", total, _Piece(builder, count, step, depth % step, depth).product(dot))
    replace(last, [total])


class _Piece:
    """The `length` terms of a sum of `depth` that start at `number * step`."""

    def __init__(self, builder: Builder, number: SSAValue, step: int, length: int, depth: int) -> None:
        self.builder, self.number, self.step, self.length, self.depth = builder, number, step, length, depth
        self.made: dict[Cut, SSAValue] = {}

    def product(self, dot: Product) -> SSAValue:
        copy = dot.clone()
        copy.operands = [self._of(*side) for side in _sides(dot)]
        return self.builder.add(copy).result

    def _of(self, value: SSAValue, axis: int) -> SSAValue:
        if (value, axis) not in self.made:
            self.made[value, axis] = self._make(value, axis)
        return self.made[value, axis]

    def _make(self, value: SSAValue, axis: int) -> SSAValue:
        builder, op, extents = self.builder, value.owner, list(extents_of(value))
        whole = extents[axis]
        assert isinstance(whole, int)
        extents[axis] = whole * self.length // self.depth
        type = value_type(dtype_of(value), extents)
        match op:
            case tile.ConstantOp():
                return builder.add(tile.ConstantOp(op.number, type)).result
            case tile.MapOp():
                operands = [self._of(x, axis) if _spans(x, axis) else x for x in op.of]
                return builder.add(tile.MapOp(op.kind.data, operands, type)).result
            case tile.ViewOp():
                return builder.view(self._of(op.source, op.axes.data[axis]), op.axes.data)
            case tile.RepackOp():
                return builder.add(tile.RepackOp(self._of(op.source, axis), dtype_of(value))).result
        assert isinstance(op, tile.LoadOp)
        if (repeated := _repeated_axis(op)) is not None:
            after, before = (extents_of(x)[repeated] for x in (value, op.base))
            assert isinstance(after, int) and isinstance(before, int)
            return builder.repeat(self._of(op.base, axis), repeated, after // before)
        skipped = builder.map("mul", self.number, whole * self.step // self.depth)
        indices = [
            x._replace(start=builder.map("add", x.start, builder.map("mul", skipped, x.step)))
            if x.axis == axis
            else x
            for x in op.indices
        ]
        return builder.add(tile.LoadOp(op.base, indices, op.value, type, op.mask)).result
