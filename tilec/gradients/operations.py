"""The nodes of operations that neither touch a tensor nor hold a loop."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import Pure

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.tile.elementwise import STOP_GRADIENT
from tilec.dialects.types import dtype_of
from tilec.gradients import building as b
from tilec.gradients.graph import Combiner, Extent, Node, make, refusal


def results_of(
    op: Operation, operands: Sequence[Node], extents: Sequence[tuple[Extent, ...]]
) -> Sequence[Node]:
    match op:
        case tile.ConstantOp():
            return [b.constant(op.number, dtype_of(op.result), extents[0])]
        case tile.IotaOp():
            return [b.iota(extents[0], op.axis.data, dtype_of(op.result))]
        case tile.MapOp():
            return [b.broadcast(_map(op, operands), extents[0])]
        case tile.ViewOp():
            return [b.view(operands[0], op.axes.data)]
        case tile.AssumeOp():
            return operands
        case tile.LoadOp():
            return [_index(op, dict(zip(op.operands, operands)), extents[0])]
        case tile.ReduceOp():
            return [b.reduce(op.kind.data, operands[0], op.axis.data)]
        case tile.DotOp() if not op.scales:
            product = _product(operands[0], operands[1])
            return [product if op.addend is None else b.add(operands[2], product)]
        case tile.ScaledDotOp():
            left, left_scales, right, right_scales = operands
            return [
                _product(_decoded(left, left_scales, 1, op.block), _decoded(right, right_scales, 0, op.block))
            ]
        case tile.SortOp():
            return b.sort(operands[0], op.axis.data, bool(op.descending.data))
        case tile.ScanOp():
            return b.scan(_combiner(op.combine.block), operands, op.axis.data, bool(op.reverse.data))
        case tile.FoldOp():
            detail = (op.axis.data, False, _combiner(op.combine.block))
            whole = make("fold", operands, detail, b.float_among(operands), extents[0])
            return [make("item", [whole], i, dtype_of(x), extents[i]) for i, x in enumerate(op.results)]
        case _ if op.has_trait(Pure) and not op.regions:
            return [
                make("operation", operands, (op, i), dtype_of(x), extents[i])
                for i, x in enumerate(op.results)
            ]
        case _:
            raise refusal(f"`{op.name}` has no gradient")


def _map(op: tile.MapOp, operands: Sequence[Node]) -> Node:
    kind, dtype = op.kind.data, dtype_of(op.result)
    if STOP_GRADIENT in op.attributes:
        return make("frozen", operands, None, dtype, operands[0].extents)
    if kind == "broadcast":
        return operands[0]
    if kind == "cast":
        return b.cast(operands[0], dtype)
    if op.attributes:
        return make(kind, operands, tuple(op.attributes.items()), dtype, b.joint_extents(operands))
    return b.apply(kind, *operands, dtype=dtype)


def _index(op: tile.LoadOp, nodes: dict[SSAValue, Node], extents: tuple[Extent, ...]) -> Node:
    indices = (b.Index(nodes[x.start], nodes[x.step], x.axis) for x in op.indices)
    access, mark = b.elements(indices, extents), op.attributes.get(tile.REGROUPS)
    access = access if op.mask is None else access._replace(mask=nodes[op.mask])
    return b.index(
        nodes[op.base], access, nodes[op.value], mark.data if isinstance(mark, StringAttr) else None
    )


def _product(left: Node, right: Node) -> Node:
    """One with a vector is a multiplication and a sum, whose gradients need no rounding."""
    rank, wide = len(left.extents), left.dtype.wide
    if 1 not in (*left.extents[-2:], right.extents[-1]):
        return b.dot(left, right)
    left, right = b.cast(left, wide), b.cast(right, wide)
    if left.extents[-1] == 1:
        return b.mul(left, right)
    if right.extents[-1] == 1:
        return b.reduce("add", b.mul(left, b.transposed(right)), rank - 1)
    return b.reduce("add", b.mul(b.transposed(left), right), rank - 2)


def _decoded(elements: Node, scales: Node, axis: int, block: int) -> Node:
    """bf16 holds each of these products."""
    positions = b.apply("floordiv", b.iota(elements.extents, axis), block)
    each = b.along(scales.extents, axis, b.at(positions), elements.extents[axis])
    repeated = b.index(b.cast(scales, dtypes.f32), each, regroups="repeat")
    return b.cast(b.mul(b.cast(elements, dtypes.f32), repeated), dtypes.bf16)


def _combiner(block: Block) -> Combiner:
    parameters = b.parameters([dtype_of(x) for x in block.args[: len(block.args) // 2]])
    values: dict[SSAValue, Node] = dict(zip(block.args, parameters))
    *work, end = block.ops
    for op in work:
        if not all(x in values for x in op.operands):
            raise refusal("the gradient of a scan whose function uses outer values is not built")
        values[op.results[0]] = results_of(op, [values[x] for x in op.operands], [()])[0]
    return Combiner(parameters, tuple(values[x] for x in end.operands))
