"""Warp specialisation: a producer fills the rings, and on Blackwell an issuer starts the MMAs.

One thread can start any number of fetches or MMAs. Copies need a whole warpgroup, which works out their
addresses while the consumers multiply. Each role gets a copy of the backward slice of its operations.
Since the stage was right in program order, the roles cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.accesses import VECTOR_BYTES
from tilec.analysis.dataflow import Slice, inner_loops_around, is_pure, written_tensors
from tilec.cost import tunables
from tilec.cost.resources import register_split
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, is_tile, layout_of
from tilec.passes.rewriting import has_effect, move, ops_in, remove_dead_code, values_in
from tilec.passes.sm.assign_layouts import set_layout

Filler = sm.FetchOp | sm.CopyOp | sm.PutOp


def fillers_for_a_producer(stage: tile.StageOp) -> list[Filler]:
    written = written_tensors(stage)
    mmas = ops_in(stage, sm.WgmmaOp)
    # An A operand in registers leaves none for a producer to keep addresses in.
    can_spare_a_warpgroup = stage.warp_count == 8 and mmas and not any(is_tile(mma.a) for mma in mmas)
    copies = [op for op in ops_in(stage, sm.CopyOp) if can_spare_a_warpgroup and _moves_whole_vectors(op)]
    copies = copies if any(map(inner_loops_around, copies)) else []
    return [op for op in (*ops_in(stage, sm.FetchOp), *copies) if _can_run_ahead(op, stage, written)]


def work_for_an_issuer(stage: tile.StageOp) -> list[Operation]:
    """All of it or nothing: an MMA's signals must come from the thread that started it."""
    work, written = list(filter(sm.is_the_issuers, stage.walk())), written_tensors(stage)
    return work if all(_can_run_ahead(op, stage, written) for op in work) else []


def _moves_whole_vectors(copy: sm.CopyOp) -> bool:
    """Smaller pieces are too many for one warpgroup."""
    return copy.vector is not None and copy.vector.data * dtype_of(copy.value).bytes == VECTOR_BYTES


def _can_run_ahead(filler: Operation, stage: tile.StageOp, written: set[SSAValue]) -> bool:
    """Each thread alone can work out its addresses, and whether it runs at all, from unchanging data."""
    needs = Slice([filler])
    work = [op for op in needs.ops if op is not filler and stage.is_ancestor(op) and not op.regions]
    if not isinstance(filler, sm.CopyOp) and any(map(is_tile, needs.values)):
        return False
    return all(
        isinstance(op, sm.ChannelOp | sm.TensorMemoryOp)
        or sm.is_the_issuers(op)
        or (is_pure(op, written) and _is_within_a_thread(op))
        for op in work
    )


def _is_within_a_thread(op: Operation) -> bool:
    touches_tiles = any(map(is_tile, (*op.operands, *op.results)))
    return op.has_trait(Elementwise) or isinstance(op, tile.LoadOp) or not touches_tiles


def specialize_warps(
    stage: tile.StageOp, fillers: Sequence[Filler], has_issuer: bool, sources: Sequence[SSAValue]
) -> sm.RoleOp:
    """Gives the consumers' role. `sources` are the rings that the producer reads itself."""
    body, channels = stage.body.block, {filler.channel for filler in fillers}

    def fills(op: Operation) -> bool:
        if isinstance(op, sm.TakeOp | sm.ReleaseOp):
            return op.channel in sources
        return isinstance(op, Filler | sm.AcquireOp | sm.DrainRingOp) and op.channel in channels

    helpers: dict[sm.Role, Callable[[Operation], bool]] = {sm.Role.PRODUCER: fills} if fillers else {}
    helpers |= {sm.Role.ISSUER: sm.is_the_issuers} if has_issuer else {}
    opening = [op for op in body.ops if isinstance(op, sm.OpenChannelsOp | sm.AwaitLaunchOp)][-1]
    work = list(body.ops)[body.get_operation_index(opening) + 1 :]
    trades = stage.warp_count == 8  # registers are traded between whole warpgroups
    shares = register_split(stage, fillers) if trades else (None, None)
    builder = Builder(body, None, stage.location)
    for kind, is_wanted in helpers.items():
        role = builder.add(sm.RoleOp(kind, WARPGROUP // len(helpers) if trades else WARP, shares[0]))
        copies: dict[SSAValue, SSAValue] = {}
        role.body.block.add_ops(op.clone(copies) for op in work)
        remove_dead_code(role, wanted=is_wanted)
        for value in filter(is_tile, values_in(role)):
            set_layout(value, layout_of(value).on_threads(WARPGROUP))
    consumer = builder.add(sm.RoleOp(sm.Role.CONSUMER, stage.warp_count * WARP, shares[1]))
    for op in work:
        move(op, builder.inside(consumer.body.block))
    remove_dead_code(consumer, wanted=lambda op: has_effect(op) and not any(x(op) for x in helpers.values()))
    return consumer


def favour_the_consumers(stage: tile.StageOp) -> None:
    """Takes all that it can from a producer that only fetches."""
    shares = dict(zip(tunables.REGISTER_SPLIT, tunables.REGISTER_SPLIT_FOR_MANY_MMAS))
    roles = ops_in(stage, sm.RoleOp)
    for role in roles:
        if role.registers is not None and not ops_in(roles[0], sm.PutOp):
            role.registers = IntAttr(shares.get(role.registers.data, role.registers.data))
