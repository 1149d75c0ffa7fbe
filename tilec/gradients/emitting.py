"""The operation for each kind of node that is no loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.tile.elementwise import STOP_GRADIENT
from tilec.dialects.types import value_type
from tilec.gradients.graph import Buffer, Combiner, Node, reachable


def emit(
    node: Node,
    operands: Sequence[SSAValue],
    type: Attribute,
    builder: Builder,
    tensors: Mapping[Buffer, SSAValue],
) -> SSAValue:
    """For a scan, a fold or a sort, the first result."""
    op = builder.add(_operation(node, operands, type, builder, tensors))
    return op.results[node.detail[1] if node.kind == "operation" else 0]


def _operation(
    node: Node,
    operands: Sequence[SSAValue],
    type: Attribute,
    builder: Builder,
    tensors: Mapping[Buffer, SSAValue],
) -> Operation:
    match node.kind:
        case "constant":
            return tile.ConstantOp(float(node.detail) if node.dtype.is_float else node.detail, type)
        case "iota":
            return tile.IotaOp(node.detail, type)
        case "view":
            return tile.ViewOp(operands[0], node.detail)
        case "load" | "index":
            axes, mask = node.detail[1], None if node.operands[1].number == 1 else operands[1]
            indices = list(map(tile.Index, operands[2:], operands[2 + len(axes) :], axes))
            base = tensors[node.detail[0]] if node.kind == "load" else operands[-1]
            op = tile.LoadOp(base, indices, operands[0], type, mask)
            if node.kind == "index" and node.detail[0]:
                op.attributes[tile.REGROUPS] = StringAttr(node.detail[0])
            return op
        case "frozen":  # for the second derivative
            op = tile.MapOp("cast", operands, type)
            op.attributes[STOP_GRADIENT] = UnitAttr()
            return op
        case "dot":
            return tile.DotOp(operands[0], operands[1])
        case "reduce":
            return tile.ReduceOp(node.detail[1], operands[0], node.detail[0])
        case "sort":
            return tile.SortOp(operands[0], *node.detail[:2])
        case "scan":
            return tile.ScanOp(operands, node.detail[0], node.detail[1], _combine(node.detail[2], builder))
        case "fold":
            count = len(operands) // 2
            return tile.FoldOp(
                operands[:count], operands[count:], node.detail[0], _combine(node.detail[2], builder)
            )
        case "operation":
            like: Operation = node.detail[0]
            assert len(like.results) == 1
            return like.create(
                operands=operands,
                result_types=[type],
                properties=dict(like.properties),
                attributes=dict(like.attributes),
            )
        case _:
            op = tile.MapOp(node.kind, operands, type)
            op.attributes.update(node.detail or ())
            return op


def _combine(combiner: Combiner, builder: Builder) -> Block:
    block = Block(arg_types=[value_type(x.dtype) for x in combiner.parameters])
    inside, values = builder.inside(block), dict[Node, SSAValue](zip(combiner.parameters, block.args))
    for node in (x for x in reachable(combiner.results) if x not in values):
        values[node] = emit(node, [values[x] for x in node.operands], value_type(node.dtype), inside, {})
    inside.add(tile.YieldOp([values[x] for x in combiner.results]))
    return block
