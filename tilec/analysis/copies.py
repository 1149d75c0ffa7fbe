"""Where elements go unchanged: through views, loops, branches, shared memory and tensors."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import carries_of, terminator_of
from tilec.dialects import sm, tile
from tilec.dialects.traits import Forwards


def copies_in(op: Operation) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Each source, with a value, tensor or channel that its elements may turn up in."""
    for carry in carries_of(op):
        yield from ((setter.operands[i], value) for setter, i in carry.sources for value in carry.values)
    if op.has_trait(Forwards) or (isinstance(op, tile.MapOp) and op.kind.data == "broadcast"):
        yield op.operands[0], op.results[0]
    elif isinstance(op, sm.AwaitOp):
        yield from zip(op.values, op.outputs)
    elif isinstance(op, tile.LoadOp):
        yield from ((op.value, op.result), (op.base, op.result))
    elif isinstance(op, tile.WindowOp):
        yield from ((source, tap) for tap in op.taps for source in (op.fill, op.base))
    elif isinstance(op, tile.StoreOp | tile.AtomicOp):
        yield op.value, op.base
        yield from ((op.base, result) for result in op.results)
    elif isinstance(op, sm.StoreAsyncOp):
        yield op.value, op.tensor
    elif isinstance(op, sm.FetchOp):
        yield op.tensor, op.channel
    elif isinstance(op, sm.CopyOp):
        yield op.base, op.channel
    elif isinstance(op, sm.PutOp | sm.PutScalesOp):
        yield op.source, op.channel
    elif isinstance(op, tile.FoldOp | tile.ScanOp):
        arguments, combined = op.combine.block.args, terminator_of(op.combine.block).operands
        for i, output in enumerate(op.outputs):
            for source in (op.sources[i], combined[i]):
                yield from ((source, x) for x in (*arguments[i :: len(op.outputs)], output))
        yield from zip(op.empty if isinstance(op, tile.FoldOp) else (), op.outputs)
