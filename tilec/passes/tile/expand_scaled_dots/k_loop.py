"""Gives a GEMM of narrow numbers with a long, constant K a main loop over K.

    %c = scaled_dot(a[m, 0:4096], …)   ─►   for j in range(16):
                                                %c += scaled_dot(a[m, 256 * j : 256 * (j + 1)], …)

K changes its length at a `bitcast`, a `repeat` or a scale. `stream-long-axes` gives all chunks one extent,
which is chosen later, so it would hold those tiles whole, or refuse them. Here the extents are constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import defining_op, is_pure, written_tensors
from tilec.analysis.slices import Step, Trace
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.traits import MatrixProduct
from tilec.dialects.types import Axis, dtype_of, extents_of, is_tile, retype, shape_of
from tilec.passes.rewriting import add_for, ops_in, remove_dead_code, replace
from tilec.passes.tile.strip_mining import Chunk, resized

_K = Axis("a chunk of K")  # tells K from other axes of the same length, while its positions are shifted


class _KStep(Step):
    """Also follows K where its length changes."""

    def operands(self) -> list[tuple[SSAValue, int | None]]:
        op = self.op
        if op.has_trait(MatrixProduct):
            half = len(op.operands) // 2
            return [(x, self.axis - (1 if i < half else 2)) for i, x in enumerate(op.operands)]
        if isinstance(op, tile.RepackOp) or _repeated_axis(op) is not None:
            return [(op.operands[0], self.axis)]
        return super().operands()

    def source(self, operand: SSAValue, axis: int) -> Step | None:
        op = operand.owner
        if not isinstance(op, tile.ConstantOp | tile.MapOp | tile.ViewOp | tile.RepackOp | tile.LoadOp):
            return None
        step = _KStep(op, axis)
        if isinstance(op, tile.LoadOp) and _repeated_axis(op) is None:
            return None if is_tile(op.base) or any(x is not None for _, x in step.operands()) else step
        return step


def add_k_loops(stage: tile.StageOp) -> None:
    written, has_cut = written_tensors(stage), False
    for dot in (*ops_in(stage, tile.ScaledDotOp), *ops_in(stage, tile.DotOp)):
        *_, depth = extents_of(dot.a)
        step = tunables.SCALED_GEMV_K_STEP if 1 in extents_of(dot.result)[-2:] else tunables.SCALED_K_STEP
        if not isinstance(depth, int) or depth <= step or (isinstance(dot, tile.DotOp) and dot.addend):
            continue
        trace = Trace(_KStep(dot, len(extents_of(dot.a))))
        _, *sources = trace.steps
        if trace.sliced or not all(is_pure(x.op, written) and _divides(x, step, depth) for x in sources):
            continue
        if isinstance(dot, tile.ScaledDotOp) or any(x.extent != depth for x in sources):
            _loop_over(trace.root, depth, step)
            has_cut = True
    if has_cut:  # not sooner, since a product that is yet to be cut may be unused
        remove_dead_code(stage)


def shorten_steps(stage: tile.StageOp) -> None:
    """A loop that only adds up long scaled products takes several trips for each of its own.

    Once decoded, the operands of a long step would leave no room for a pipeline.
    """
    written, step = written_tensors(stage), tunables.DECODED_K_STEP
    for loop in ops_in(stage, scf.ForOp):
        dots = [op for op in loop.body.ops if isinstance(op, tile.ScaledDotOp)]
        depth = max((e for dot in dots if isinstance(e := extents_of(dot.a)[1], int)), default=0)
        if depth <= step or depth % step or not _only_adds_up(loop, dots, written):
            continue
        traces = [Trace(_KStep(dot, 2)) for dot in dots]
        sources = [source for trace in traces for source in list(trace.steps)[1:]]
        if any(trace.sliced or extents_of(trace.root.op.operands[0])[1] != depth for trace in traces):
            continue
        if not all(_divides(x, step, depth) and x.op.parent is loop.body.block for x in sources):
            continue
        before, top, parts = (
            Builder.before(loop),
            Builder.after_definition(loop.body.block.args[0]),
            depth // step,
        )
        counter, users = loop.body.block.args[0], list(loop.body.block.args[0].uses)
        trip, part = top.map("floordiv", counter, parts), top.map("mod", counter, parts)
        for use in users:
            use.operation.operands[use.index] = trip
        loop.operands[0], loop.operands[1] = (before.map("mul", end, parts) for end in (loop.lb, loop.ub))
        for trace in traces:
            chunk = _KChunk(Builder.before(trace.root.op), part, step, step, depth)
            replace(trace.root.op, chunk.copy(trace.root).results)
        remove_dead_code(stage)


def _only_adds_up(loop: scf.ForOp, dots: Sequence[tile.ScaledDotOp], written: set[SSAValue]) -> bool:
    """Each of its variables is the sum of one of these GEMMs' results."""
    *work, end = loop.body.ops
    pairs = zip(loop.body.block.args[1:], end.operands)
    products = {dot.result for dot in dots if dot.result.has_one_use() and 1 not in extents_of(dot.result)}

    def adds_one(variable: SSAValue, total: SSAValue) -> bool:
        others = [x for x in tile.operands_of(total, "add") if x is not variable]
        return variable.has_one_use() and total.has_one_use() and len(others) == 1 and others[0] in products

    is_plain = tile.constant_of(loop.step) == 1 and all(is_pure(op, written) for op in work)
    return is_plain and len(loop.res) == len(dots) and all(itertools.starmap(adds_one, pairs))


def _divides(source: Step, step: int, depth: int) -> bool:
    """Whether each chunk of K, the last too, is a whole number of this tile's elements."""
    extent = source.extent
    return isinstance(extent, int) and all(extent * length % depth == 0 for length in (step, depth % step))


def _repeated_axis(op: Operation) -> int | None:
    is_repeat = op.attributes.get(tile.REGROUPS) == StringAttr("repeat")
    return op.axes.data.index(-1) if is_repeat and isinstance(op, tile.LoadOp) else None


def _loop_over(root: Step, depth: int, step: int) -> None:
    """A sum that the product is added to carries on through the loop, which saves a second accumulator."""
    last, (result,) = root.op, root.op.results
    user = result.get_user_of_unique_use()
    terms = user.of if isinstance(user, tile.MapOp) and user.kind.data == "add" else ()
    start = next((x for x in terms if x is not result and x.type == result.type), None)
    if user and start and user.parent is last.parent:
        last, total = user, start
    else:
        total = Builder.before(last).constant(0, dtype_of(result), extents_of(result))
    builder = Builder.before(last)
    count = builder.constant(depth // step)
    loop, body = add_for(builder, builder.constant(0), count, builder.constant(1), [total])
    number, carried = body.block.args
    part = _KChunk(body, number, step, step, depth).copy(root)
    body.add(scf.YieldOp(body.map("add", carried, *part.results)))
    total = loop.res[0]
    if rest := depth % step:
        total = builder.map("add", total, *_KChunk(builder, count, step, rest, depth).copy(root).results)
    replace(last, [total])


class _KChunk(Chunk):
    """The `length` terms of a sum of `depth` that start at `number * step`."""

    def __init__(self, body: Builder, number: SSAValue, step: int, length: int, depth: int) -> None:
        super().__init__(body)
        self.number, self.step, self.length, self.depth = number, step, length, depth

    def copy(self, step: Step) -> Operation:
        copy = super().copy(step)
        if not copy.has_trait(MatrixProduct):  # in the line table, the loop belongs to the GEMM
            copy.location = self.body.location
        return copy

    def make_missing(self, value: SSAValue, axis: int) -> SSAValue:
        op, whole = defining_op(value), extents_of(value)[axis]
        assert isinstance(whole, int)
        if (repeated := _repeated_axis(op)) is not None:
            after, before = (shape_of(x)[repeated] for x in (value, op.operands[0]))
            return self.body.repeat(self.part_of(op.operands[0], axis), repeated, after // before)
        start = self.body.map("mul", self.number, whole * self.step // self.depth)
        (part,) = self.cut(_KStep(op, axis), _K, start)
        retype(part, resized(part, axis, whole * self.length // self.depth))
        return part
