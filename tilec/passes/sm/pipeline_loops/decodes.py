"""The order of a trip whose MMAs take decoded operands from registers.

    loads for the next trip; takes; reads and decoding; MMAs; releases of what was read; waits; releases; sums

With the waits at the ends, the reads and the arithmetic are one block of code for ptxas to interleave.
While a warpgroup decodes, the tensor cores have the other's MMAs.
"""

from __future__ import annotations

from collections.abc import Collection

from xdsl.ir import Operation

from tilec.analysis.dataflow import is_pure
from tilec.analysis.decodes import is_decoded
from tilec.cost import tunables
from tilec.cost.resources import registers_of
from tilec.dialects import sm, tile
from tilec.dialects.types import is_tile
from tilec.passes.sm.pipeline_loops.graph import Graph, await_of, reads_lasting_buffers, rings_of


def only_decodes(graph: Graph, accumulating: Collection[Operation]) -> bool:
    steps = sm.TakeOp | sm.ReleaseOp | sm.WgmmaOp | sm.AwaitOp | sm.ZeroTailOp
    in_place = all(mma in accumulating and mma.addend is not None for mma in graph.mmas)
    in_place = in_place and not graph.after_an_mma() - set(map(await_of, graph.mmas))
    # Several results that are scaled before they are added will be in flight together.
    are_small = sum(registers_of(mma.result) for mma in graph.mmas) <= tunables.SCALED_SUM_REGISTERS
    are_apart = all(mma.addend is None for mma in graph.mmas) and graph.after_an_mma().isdisjoint(graph.mmas)
    return (
        all(
            is_tile(mma.a) and is_decoded(mma.a) and reads_lasting_buffers(mma, graph.loop)
            for mma in graph.mmas
        )
        and (len(graph.mmas) == 1 or in_place or (are_small and are_apart))
        and all(isinstance(op, steps) or is_pure(op, graph.written) for op in graph.ops)
    )


def order_around_decodes(graph: Graph) -> list[Operation]:
    multiplied = {ring for mma in graph.mmas for ring in rings_of(mma)}
    waiting = graph.after((op for op in graph.ops if any(rings_of(op))), graph.ops)
    first = graph.before(
        (op for op in graph.ops if isinstance(op, tile.LoadOp) and op not in waiting), graph.ops
    )

    results = graph.after_an_mma()

    def place(op: Operation) -> int:
        if isinstance(op, sm.TakeOp) or op in first:
            return 0
        if isinstance(op, sm.ReleaseOp):
            return 4 if multiplied.intersection(rings_of(op)) else 2
        return 3 if isinstance(op, sm.AwaitOp) else 5 if op in results else 1

    return sorted(graph.ops, key=place)
