"""Joins an elementwise stage to the stage that produces its input, so that the tile stays on the chip.

    %t = tile.temp
    tile.stage label="matmul" {                       tile.stage label="matmul+relu" {
      tile.store %t, %c starts(%m, %n)                  %r = tile.map max(%c, %zero)
    }                                          ─►       tile.store %y, %r starts(%m, %n)
    tile.stage label="relu" {                         }
      %x = tile.load %t starts(%m2, %n2)
      %r = tile.map max(%x, %zero)
      tile.store %y, %r starts(%m2, %n2)
    }

The dependence graph says whether the two can become neighbours, and `forwarding.py` whether their
iterations match. A stage that stays apart from a producer says why in its attribute `unfused`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import networkx as nx
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import written_tensors
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import extents_of, is_tile
from tilec.passes.rewriting import (
    erase,
    kernels_in,
    move,
    ops_in,
    remove_dead_code,
    rename_extents,
    replace,
    shift_positions,
)
from tilec.passes.tile.forwarding import (
    Formulas,
    Forwarding,
    Pairing,
    Refusal,
    innermost_block,
    plan_forwarding,
)

UNFUSED = "unfused"  # the attribute of a stage that says why it stays apart from its producers
_PRINTED = "printed text"  # stands for a tensor that every `print` writes, which keeps them in order


@dataclass(frozen=True)
class FuseStages(ModulePass):
    name = "fuse-stages"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if len(tile.stages_in(kernel)) > 1:
                _fuse_all(kernel)


def _fuse_all(kernel: func.FuncOp) -> None:
    formulas, waiting = Formulas(kernel), tile.stages_in(kernel)
    while waiting:
        if fused := _fuse_into_a_producer(waiting.pop(0), formulas):
            waiting.insert(0, fused)  # it may now read from another producer
    for temp in ops_in(kernel, tile.TempOp):
        users = [use.operation for use in temp.result.uses]
        if all(isinstance(user, tile.StoreOp) for user in users):
            for user in (*users, temp):
                erase(user)
    remove_dead_code(kernel)


def _fuse_into_a_producer(consumer: tile.StageOp, formulas: Formulas) -> tile.StageOp | None:
    consumer.attributes.pop(UNFUSED, None)
    reasons = []
    for producer in _producers_of(consumer):
        try:
            prerequisites = _prerequisites(producer, consumer)
            forwarding = plan_forwarding(producer, consumer, formulas)
        except Refusal as refusal:
            reasons.append(f"from {producer.label.data}: {refusal}")
            continue
        for op in prerequisites:
            move(op, Builder.before(producer))
        _merge(producer, consumer, forwarding)
        return producer
    if reasons:
        consumer.attributes[UNFUSED] = StringAttr("; ".join(reasons))
    return None


def _reads(root: Operation) -> set[Hashable]:
    return {op.base for op in ops_in(root, tile.LoadOp) if not is_tile(op.base)}


def _writes(root: Operation) -> set[Hashable]:
    return {*written_tensors(root), *(_PRINTED for _ in ops_in(root, tile.PrintOp))}


def _producers_of(consumer: tile.StageOp) -> list[tile.StageOp]:
    """The last stage before it to write each tensor that it reads, latest first."""
    stages, unexplained, producers = tile.stages_in(tile.kernel_of(consumer)), _reads(consumer), []
    for stage in reversed(stages[: stages.index(consumer)]):
        if unexplained & (written := _writes(stage)):
            producers.append(stage)
            unexplained -= written
    return producers


def _dependence_graph(block: Block, ops: list[Operation]) -> nx.DiGraph[Operation]:
    """An edge for each two of these operations that must keep their order."""
    graph: nx.DiGraph[Operation] = nx.DiGraph()
    graph.add_nodes_from(ops)
    reads, writes = {op: _reads(op) for op in ops}, {op: _writes(op) for op in ops}
    for first, second in itertools.combinations([op for op in ops if op.regions], 2):
        if writes[first] & (reads[second] | writes[second]) or reads[first] & writes[second]:
            graph.add_edge(first, second)
    for op in ops:
        users = (block.find_ancestor_op_in_block(use.operation) for x in op.results for use in x.uses)
        graph.add_edges_from((op, user) for user in users if user is not None and user in graph)
    return graph


def _prerequisites(producer: tile.StageOp, consumer: tile.StageOp) -> list[Operation]:
    """What stands between the two and must precede the consumer, so that it has to move above both."""
    block = producer.parent
    if block is None or block is not consumer.parent:
        raise Refusal("the two stages are in different branches or loops")
    if _writes(consumer) & (_reads(producer) | _writes(producer)):
        raise Refusal("it writes what the producer reads or writes")
    ops = list(block.ops)[block.get_operation_index(producer) : block.get_operation_index(consumer) + 1]
    graph = _dependence_graph(block, ops)
    needed = nx.ancestors(graph, consumer)
    if needed & nx.descendants(graph, producer):
        raise Refusal("another stage must run between the two")
    return [op for op in ops[1:] if op in needed]


def _merge(producer: tile.StageOp, consumer: tile.StageOp, forwarding: Forwarding) -> None:
    for pairing in forwarding.pairings:
        _adopt_positions(consumer, pairing)
    rename_extents(consumer, {pair.loaded.extent: pair.stored.extent for pair in forwarding.pairings})
    for load, store in forwarding.stores.items():
        _forward(store, load)
    builder = Builder(innermost_block(producer))
    for parent in (consumer, *ops_in(consumer, tile.GridOp)):
        for op in list(parent.body.block.ops):
            if not isinstance(op, tile.GridOp | tile.RangeOp | tile.CountOp):
                move(op, builder)
    labels = dict.fromkeys(label for x in (producer, consumer) for label in x.label.data.split("+"))
    producer.label = StringAttr("+".join(labels))
    erase(consumer)


def _adopt_positions(consumer: tile.StageOp, pairing: Pairing) -> None:
    stored, loaded, start = pairing
    if loaded.grid is not None and stored.grid is not None:
        loaded.grid.body.block.args[0].replace_all_uses_with(stored.grid.body.block.args[0])
    if loaded.range is not None:
        loaded.range.start.replace_all_uses_with(start)
        if stored.range is not None:  # a consumer that takes other kinds of pieces never asks for the stop
            loaded.range.stop.replace_all_uses_with(stored.range.stop)
    elif not pairing.keeps_pieces:
        assert loaded.low.constant is not None
        builder = Builder(consumer.body.block, consumer.body.block.first_op, consumer.location)
        offset = builder.map("sub", start, loaded.low.constant)
        for op in list(consumer.walk()):
            shift_positions(op, loaded.extent, offset)


def _forward(store: tile.StoreOp, load: tile.LoadOp) -> None:
    builder, source_of = Builder.before(load), dict(zip(load.axes.data, store.axes.data))
    value = builder.view(
        store.value, [source_of.get(axis, -1) for axis in range(len(extents_of(load.result)))]
    )
    replace(load, [value if load.mask is None else builder.map("select", load.mask, value, load.value)])
