"""How the threads read a ring of packed words, once a loop's order keeps each slot until its MMAs have begun.

- Where a warp reads one row at a time, the slot needs no swizzle. One box then fetches it, and one register
  addresses it.
- Where each of four lanes wants another byte of a word, as in GPTQ's layout, it reads just that byte.
"""

from __future__ import annotations

import dataclasses

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP
from tilec.dialects.types import layout_of, retype
from tilec.passes.sm.pipeline_loops.graph import Graph


def refine_reads(graph: Graph) -> None:
    for read in (op for op in graph.ops if isinstance(op, sm.FromSharedOp) and not op.indices):
        take, layout = read.source.owner, layout_of(read.result)
        if not isinstance(take, sm.TakeOp) or not take.result.has_one_use() or len(layout.axes) != 2:
            continue
        plain = dataclasses.replace(sm.shared_of(take.result), swizzle=0)
        if plain.suits_tma and not any(0 < digit.stride < WARP for digit in layout.axes[0]):
            retype(take.result, sm.SharedType(plain))
            retype(take.channel, sm.ChannelType(plain))
        if layout.run_length(1) == 1 and _gives_bytes(read.result, graph):
            read.by_bytes = UnitAttr()


def _gives_bytes(words: SSAValue, graph: Graph) -> bool:
    """Whether they only go into fields that take both halves of one byte together."""

    def takes_bytes(user: object, index: int) -> bool:
        if isinstance(user, tile.ViewOp | tile.ReshapeOp | tile.RepeatOp):
            return _gives_bytes(user.result, graph)
        if not isinstance(user, tile.MapOp) or user.parent is not graph.body:
            return False
        if user.kind.data == "broadcast":
            return _gives_bytes(user.result, graph)
        return user.kind.data == "field" and index == 0 and tile.NIBBLES in user.attributes

    return all(takes_bytes(use.operation, use.index) for use in words.uses)
