"""Which of a stage's tiles are in registers together, whatever their sizes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import is_cheap, maps_into_a_sum, only_multiplied, without_views
from tilec.analysis.decodes import is_decoded
from tilec.analysis.liveness import Timeline
from tilec.analysis.slices import operand_slice
from tilec.dialects import tile
from tilec.dialects.queries import ops_in, target_of, values_in
from tilec.dialects.traits import AlongAnAxis
from tilec.dialects.types import dtype_of, extents_of, is_tile


def stays_in_registers(a: SSAValue) -> bool:
    """Whether an MMA takes this A operand from registers: one that was computed there."""
    if isinstance(a.owner, tile.ViewOp):
        return is_decoded(a)
    return dtype_of(a).bits == 16 and not isinstance(a.owner, tile.LoadOp)


def goes_to_shared_memory(value: SSAValue) -> bool:
    return isinstance(value.owner, tile.LoadOp | tile.ViewOp) and only_multiplied(value)


def made_in_bands(mmas: Sequence[tile.DotOp]) -> set[SSAValue]:
    """Under fp8 promotion, `pipeline-loops` keeps one band of an MMA's rows at a time."""
    chains = {dot: maps_into_a_sum(dot.result) for dot in mmas}
    suits = all(
        chain and len(extents_of(dot.a)) == 2 and all(map(goes_to_shared_memory, (dot.a, dot.b)))
        for dot, chain in chains.items()
    )
    ops = (op for dot, chain in chains.items() for op in (dot, *chain[:-1]))
    return {op.result for op in ops} if suits else set()


def live_sets(
    stage: tile.StageOp,
    late: Mapping[Block | None, list[SSAValue]],
    decodes: Mapping[tile.DotOp, list[Operation]],
) -> list[list[SSAValue]]:
    """Elementwise chains run an element at a time, so only the other operations count.

    Of `decodes`, only the operands do, which take the registers of the words that they are made from.
    A trip's MMAs are in flight together.
    """
    timeline, tiles = Timeline(stage), filter(is_tile, values_in(stage))
    held = [value for value in tiles if not is_cheap(value) and not goes_to_shared_memory(value)]
    if target_of(stage).has_wgmma:  # what a product has fetched is read back from its slot
        operands = {without_views(x) for dot in ops_in(stage, tile.DotOp) for x in (dot.a, dot.b)}
        loads = {x for x in operands if isinstance(x.owner, tile.LoadOp)}
        held = [value for value in held if without_views(value) not in loads]
    decoding = {op for ops in decodes.values() for op in ops}
    held = [value for value in held if value.owner not in decoding]
    starting: dict[int, list[SSAValue]] = {}
    last_use = {}
    for value in held:
        first, last_use[value] = timeline.lifetime(value)
        starting.setdefault(first, []).append(value)
    found, alive = [], []
    for time, op in enumerate(timeline.ops):
        alive = [value for value in alive if last_use[value] > time] + starting.get(time, [])
        if tile.REGROUPS in op.attributes or op in decoding:  # as a rule it moves nothing
            continue
        if isinstance(op, tile.Access | tile.DotOp) or op.has_trait(AlongAnAxis) or op.regions:
            delayed = late.get(op.parent, []) + [
                x.a for x in decodes if op in decodes and x.parent is op.parent
            ]
            shapes = set(map(extents_of, alive))  # a map of what stays alive is never whole
            consumed = [
                x
                for x in filter(is_tile, () if op.regions or isinstance(op, tile.DotOp) else op.operands)
                if not is_cheap(x) and not (isinstance(x.owner, tile.MapOp) and extents_of(x) in shapes)
            ]
            found.append(list(dict.fromkeys(alive + consumed + delayed)))
    return found


def late_operands(mmas: Sequence[tile.DotOp], swapped: bool) -> dict[Block | None, list[SSAValue]]:
    """If each MMA needs the one before, the last overlaps only a trip late, and keeps its A operand."""
    found = {}
    for block, dots in itertools.groupby(mmas, key=lambda dot: dot.parent):
        steps = list(itertools.pairwise(dots))
        if steps and all(_is_made_from(later, earlier) for earlier, later in steps):
            last = steps[-1][1]
            found[block] = list(filter(stays_in_registers, [last.b if swapped else last.a]))
    return found


def _is_made_from(later: tile.DotOp, earlier: tile.DotOp) -> bool:
    """Within one trip."""
    return earlier.result in operand_slice(later.operands, lambda x: x.owner.parent is later.parent)
