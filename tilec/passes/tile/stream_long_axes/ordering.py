"""Groups the sinks of one block into as few sweeps as their dependences allow, and orders the block.

A store may wait for a later sweep. In `r[:] = v` followed by `y[:] = v / sum(v)`, where `v` reads `r`, the
sum gets the first sweep and both stores share the second.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import networkx as nx
from xdsl.ir import Block, Operation
from xdsl.traits import IsTerminator

from tilec.analysis.slices import Step, Trace
from tilec.dialects import tile
from tilec.passes.tile.stream_long_axes.reloads import Conflicts


def order_block(
    block: Block, traces: Sequence[Trace], conflicts: Conflicts
) -> list[Operation | list[Trace]] | None:
    """The block's operations and sweeps, less its terminator. None if every order spoils some reload."""
    sinks = {trace.root.op: trace for trace in traces}
    graph = _dependence_graph(block, sinks, conflicts)
    order: list[Operation | list[Trace]] = []
    while graph:
        for op in [op for op in graph if op not in sinks]:  # in the block's order
            if not graph.in_degree(op):
                order.append(op)
                graph.remove_node(op)
        if any(op not in sinks and not graph.in_degree(op) for op in graph):
            continue
        sweep = max((_largest_sweep(graph, sinks, backwards) for backwards in (False, True)), key=len)
        if not sweep:
            return None if graph else order
        order.append([sinks[op] for op in sweep])
        graph.remove_nodes_from(sweep)
    return order


def _largest_sweep(
    graph: nx.DiGraph[Operation], sinks: dict[Operation, Trace], backwards: bool
) -> list[Operation]:
    sweep = [op for op in graph if op in sinks and sinks[op].backwards in (None, backwards)]
    while True:
        ready = [
            op
            for op in sweep
            if all(other in sweep and not edge["strict"] for other, edge in graph.pred[op].items())
        ]
        if ready == sweep:
            return sweep
        sweep = ready


def _dependence_graph(
    block: Block, sinks: dict[Operation, Trace], conflicts: Conflicts
) -> nx.DiGraph[Operation]:
    """An edge that is not `strict` also allows its two sinks to share a sweep."""
    graph: nx.DiGraph[Operation] = nx.DiGraph()
    replaced = _replaced_by_chunks(block, sinks)
    graph.add_nodes_from(op for op in block.ops if op not in replaced and not op.has_trait(IsTerminator))

    def add_edge(first: Operation, second: Operation, strict: bool = True) -> None:
        if strict or not graph.has_edge(first, second):
            graph.add_edge(first, second, strict=strict)

    # Who does each operation, and how if by chunks. Scans in both directions read many chunks for each.
    doers: dict[Operation, list[tuple[Operation, Step | None]]] = {}
    for node in graph:
        if trace := sinks.get(node):
            for step in trace.steps:
                doers.setdefault(step.op, []).append((node, None if trace.scans_both_ways else step))
        else:
            for op in node.walk():
                doers.setdefault(op, []).append((node, None))
        for value in trace.inputs if trace else (x for op in node.walk() for x in op.operands):
            if value.owner in graph and value.owner is not node:
                assert isinstance(value.owner, Operation)
                add_edge(value.owner, node)
    for early in doers:
        for late in (op for op in conflicts.of(early) if conflicts.time[op] > conflicts.time[early]):
            for (first, ours), (second, theirs) in itertools.product(doers[early], doers.get(late, ())):
                if first is not second or first in sinks:
                    add_edge(
                        first, second, not (ours and theirs and conflicts.stay_in_their_chunk(ours, theirs))
                    )
    speaking = [op for op in graph if any(isinstance(x, tile.PrintOp | tile.AssertOp) for x in op.walk())]
    for first, second in itertools.pairwise(speaking):
        add_edge(first, second)
    return graph


def _replaced_by_chunks(block: Block, sinks: dict[Operation, Trace]) -> set[Operation]:
    """The operations whose whole results nobody will need."""
    recomputed = {step.op for trace in sinks.values() for step in trace.steps} - sinks.keys()
    inputs = {value for trace in sinks.values() for value in trace.inputs}
    replaced: set[Operation] = set()
    for op in reversed(block.ops):
        users = {use.operation for result in op.results for use in result.uses}
        if op in recomputed and inputs.isdisjoint(op.results) and users - replaced <= sinks.keys():
            replaced.add(op)
    return replaced
