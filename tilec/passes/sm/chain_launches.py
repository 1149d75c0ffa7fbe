"""Overlaps the launches of a call that only wait for memory, such as those of a decoder's step.

    sm.await_launch                        sm.launch_next
    sm.role "producer" {                   sm.role "producer" {
      for k … {                              for the first k { sm.fetch_early %ring, %w }
        sm.fetch %ring, %w          ─►       sm.await_launch
      }                                      for k … { sm.fetch %ring, %w done(k is among the first) }
    }                                      }

The next launch starts wherever a multiprocessor has room, and fills its rings from the tensors that the call
never writes. Earlier work may have written those, so a stage that can be the call's first launch waits first.
Launches that compute much stay apart: blocks that start early crowd onto whichever multiprocessors are idle.
Prefetching later weights into L2 gains under 2% on an H200: the short launches' own loads queue behind them.
"""

from __future__ import annotations

import itertools
from collections.abc import Set

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bound, Bounds
from tilec.analysis.dataflow import GRID_LOOP, Slice, ancestors, is_pure, written_tensors
from tilec.analysis.decodes import is_decoded
from tilec.cost import tunables
from tilec.cost.occupancy import shared_bytes_each
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.tile.cache_hints import cache_hints_of
from tilec.dialects.traits import ReadsTensor
from tilec.dialects.types import is_tile, shape_of
from tilec.passes.rewriting import erase, kernels_in, maker, ops_in, remove_dead_code, target_of
from tilec.passes.sm.plan_shared_memory import keep_resident, plan


class ChainLaunches(ModulePass):
    name = "chain-launches"
    needs = Form.PLANNED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            stages = tile.stages_in(kernel)
            if ops_in(kernel, sm.Mma) and any(map(_stages_after, stages)):
                _chain(kernel, stages)


def _chain(kernel: func.FuncOp, stages: list[tile.StageOp]) -> None:
    bounds = Bounds(kernel)
    light = {stage for stage in stages if _is_light(stage, bounds)}
    nexts = {stage: _stages_after(stage) for stage in stages if stage in light}
    starting = {stage for stage, later in nexts.items() if later and light.issuperset(later)}
    started = {later for stage in starting for later in nexts[stage]}
    if not any(ops_in(stage, sm.Mma) for stage in started):
        return
    written = written_tensors(kernel) | {x.tensor for x in ops_in(kernel, sm.StoreAsyncOp)}
    unwritten = set(kernel.args) - written
    # Weights and caches pass by once. They would push the temps and the code out of L2.
    for fetch in (op for stage in starting | started for op in ops_in(stage, sm.FetchOp)):
        if fetch.tensor in kernel.args and not cache_hints_of(fetch):
            tile.set_cache_hints(fetch, l2="evict_first")
    for stage in filter(_can_crowd, started):
        if stage.blocks and bounds(stage.blocks).high <= target_of(stage).multiprocessors and not stage.hints:
            _take_whole_multiprocessors(stage)
    for stage in (stage for stage in stages if stage in starting | started):
        is_later = _follows_a_launch(stage, bounds)
        next_crowds = any(_can_crowd(later) and not _is_crowded_anyway(later) for later in nexts[stage])
        is_at_once = stage in starting and is_later and not next_crowds
        if is_at_once:
            Builder.before(ops_in(stage, sm.AwaitLaunchOp)[0]).add(sm.LaunchNextOp())
        if stage in started and is_later:
            _fetch_before_the_wait(stage, unwritten)
        if is_at_once and stage in started and not ops_in(stage, sm.FetchEarlyOp):
            _delay(ops_in(stage, sm.AwaitLaunchOp)[0], written)
        # Once the launch before has ended, the blocks of the next spread evenly, if this one leaves room.
        if stage in starting and not is_at_once and not (next_crowds and ops_in(stage, sm.Mma)):
            Builder.after(ops_in(stage, sm.AwaitLaunchOp)[-1]).add(sm.LaunchNextOp())


def _can_crowd(stage: tile.StageOp) -> bool:
    """Whether several of its blocks would take the first multiprocessor that falls idle."""
    assert stage.shared_bytes is not None
    return bool(ops_in(stage, sm.Mma)) and stage.shared_bytes.data <= shared_bytes_each(target_of(stage), 2)


def _is_crowded_anyway(stage: tile.StageOp) -> bool:
    """Whether its blocks are so many that some multiprocessor is full however they spread."""
    assert stage.shared_bytes is not None and stage.blocks is not None
    target = target_of(stage)
    has_room_for_two = stage.shared_bytes.data > shared_bytes_each(target, 3)
    return (
        has_room_for_two and _OnTheUsualCard(tile.kernel_of(stage))(stage.blocks).low > target.multiprocessors
    )


class _OnTheUsualCard(Bounds):
    def _unwrapped(self, value: SSAValue) -> Bound:
        if isinstance(op := value.owner, sm.QueryOp) and op.what.data is sm.Query.MULTIPROCESSORS:
            return Bound(count := target_of(op).multiprocessors, count)
        return super()._unwrapped(value)


def _take_whole_multiprocessors(stage: tile.StageOp) -> None:
    """There is one for each block, so the rings may as well be longer, and hold more before the wait."""
    for ring in {maker(fetch.channel, sm.ChannelOp) for fetch in ops_in(stage, sm.FetchOp)}:
        ring.slots = IntAttr(2 * ring.slots.data)
    keep_resident(stage, 1)
    plan(stage)
    assert stage.shared_bytes is not None
    stage.shared_bytes = IntAttr(max(stage.shared_bytes.data, shared_bytes_each(target_of(stage), 2) + 1024))


def _follows_a_launch(stage: tile.StageOp, bounds: Bounds) -> bool:
    """Of the same call, for certain. A stage without blocks is not launched."""
    for op in (stage, *ancestors(stage)):
        while not isinstance(op, func.FuncOp | ModuleOp) and (before := op.prev_op):
            if isinstance(op := before, tile.StageOp) and op.blocks and bounds(op.blocks).low > 0:
                return True
    return False


def _is_light(stage: tile.StageOp, bounds: Bounds) -> bool:
    """Whether it can start early, and its products have so few rows that they wait for their operands."""
    if ops_in(stage, sm.TensorMemoryOp):  # a block that waits could hold what the launch before still needs
        return False
    sides = [min(shape_of(mma.results[0])[-2:]) for mma in ops_in(stage, sm.Mma)]
    rows = max(sides, default=0)
    if (stores := ops_in(stage, tile.StoreOp)) and not ops_in(stage, sm.StoreAsyncOp):  # which omit padding
        rows = min(rows, max((bounds(op.lengths[0]).high for op in stores if op.lengths), default=rows))
    return bool(ops_in(stage, sm.AwaitLaunchOp)) and rows <= tunables.MOST_ROWS_IN_A_CHAIN


def _stages_after(op: Operation) -> list[tile.StageOp]:
    """Those that can be launched next."""
    found, is_certain = _first_stages(op.next_op)
    around = op.parent_op()
    if is_certain or around is None or isinstance(around, func.FuncOp):
        return found
    again = _first_stages(around.body.block.first_op)[0] if isinstance(around, scf.ForOp) else []
    return [*found, *again, *_stages_after(around)]


def _first_stages(op: Operation | None) -> tuple[list[tile.StageOp], bool]:
    """Those that can be the first from here to the block's end, and whether one of them must run."""
    found: list[tile.StageOp] = []
    while op is not None and not isinstance(op, tile.StageOp):
        for block in (block for region in op.regions for block in region.blocks):
            found += _first_stages(block.first_op)[0]
        op = op.next_op
    return (found, False) if op is None else ([*found, op], True)


def _delay(wait: sm.AwaitLaunchOp, written: set[SSAValue]) -> None:
    """Past the arithmetic and the loads that need nothing of earlier launches, as of a length."""
    op = wait.next_op
    while op is not None and op.next_op is not None and not op.regions and is_pure(op, written):
        op = op.next_op
    if op is None:
        return
    if isinstance(op, sm.RoleOp):
        bodies = [role.body.block for role in ops_in(op.parent_op() or op, sm.RoleOp)]
    elif isinstance(op, scf.ForOp) and GRID_LOOP in op.attributes:
        bodies = [op.body.block]
        Builder.after(op).add(sm.AwaitLaunchOp())  # for a block that has no iteration
    else:
        bodies = []
        Builder.before(op).add(sm.AwaitLaunchOp())
    for body in bodies:
        _delay(Builder(body, body.first_op, op.location).add(sm.AwaitLaunchOp()), written)
    erase(wait)


def _fetch_before_the_wait(stage: tile.StageOp, unwritten: Set[SSAValue]) -> None:
    roles, (wait,) = ops_in(stage, sm.RoleOp), ops_in(stage, sm.AwaitLaunchOp)
    if not roles or roles[0].kind.data is not sm.Role.PRODUCER or wait.next_op is not roles[0]:
        return
    producer, firsts = roles[0], dict[SSAValue, sm.FetchOp]()
    for fetch in ops_in(producer, sm.FetchOp):
        firsts.setdefault(fetch.channel, fetch)
    if not (fetches := [op for op in firsts.values() if op.tensor in unwritten and _is_foreseen(op)]):
        return
    # Rings that come to share their mbarriers are cut to the shortest.
    trips = min(maker(channel, sm.ChannelOp).slots.data for channel in firsts)
    if any(is_tile(mma.a) and is_decoded(mma.a) for mma in ops_in(stage, sm.Mma)):
        step = (
            sum(sm.shared_of(op.channel).bytes for op in fetches) * stage.bundle_size * stage.resident_blocks
        )
        trips = min(trips, max(1, tunables.EARLY_CODE_BYTES // step))

    # The copy stands in a role of its own while its dead code goes.
    draft, copies = Builder.before(producer).add(sm.RoleOp(sm.Role.PRODUCER, 0, None)), {}
    draft.body.block.add_ops(op.clone(copies) for op in producer.body.ops)
    twins = dict(zip(ops_in(producer, sm.FetchOp), ops_in(draft, sm.FetchOp)))
    early = [_fetch_early(twins[op]) for op in fetches]
    remove_dead_code(draft, wanted=lambda op: op in early or isinstance(op, sm.ExitUnlessOp))
    for loop in ops_in(draft, scf.ForOp):
        builder, is_innermost = Builder.before(loop), len(ops_in(loop, scf.ForOp)) == 1
        length = builder.map("mul", loop.step, trips) if is_innermost else loop.step
        loop.operands[1] = builder.map("min", loop.ub, builder.map("add", loop.lb, length))
    for fetch in fetches:
        _mark_done(fetch, trips)

    erase(wait)
    for role in roles:
        Builder(role.body.block, role.body.block.first_op, stage.location).add(sm.AwaitLaunchOp())
    ahead = [draft.body.block.detach_op(op) for op in list(draft.body.ops)]
    producer.body.block.insert_ops_before(ahead, ops_in(producer, sm.AwaitLaunchOp)[0])
    erase(draft)


def _is_foreseen(fetch: sm.FetchOp) -> bool:
    """Whether the first trips of its loop fill the first slots, from places that no tensor decides."""
    loop, ring = fetch.parent_op(), maker(fetch.channel, sm.ChannelOp)
    if not isinstance(loop, scf.ForOp) or len(ops_in(loop, scf.ForOp)) > 1:
        return False
    if fetch.im2col or fetch.warp is not None or ring.multicast:
        return False
    if sum(op.channel is fetch.channel for op in ops_in(loop, sm.FetchOp)) > 1:
        return False
    needs = Slice([fetch]).ops - {fetch}
    has_no_end = any(isinstance(op, scf.WhileOp) for op in (*ancestors(fetch), *needs))
    has_other_loops = {op for op in needs if isinstance(op, scf.ForOp)} - set(ancestors(fetch))
    return not (has_no_end or has_other_loops or any(op.has_trait(ReadsTensor) for op in needs))


def _loops_around(fetch: sm.FetchOp) -> list[scf.ForOp]:
    """Within its stage, from the innermost."""
    around = itertools.takewhile(lambda op: not isinstance(op, tile.StageOp), ancestors(fetch))
    return [op for op in around if isinstance(op, scf.ForOp)]


def _fetch_early(fetch: sm.FetchOp) -> sm.FetchEarlyOp:
    builder, loop = Builder.before(fetch), _loops_around(fetch)[0]
    trip = builder.map("floordiv", builder.map("sub", loop.body.block.args[0], loop.lb), loop.step)
    return builder.add(sm.FetchEarlyOp(fetch, builder.cast(trip, dtypes.i32)))


def _mark_done(fetch: sm.FetchOp, trips: int) -> None:
    builder, (loop, *outer) = Builder.before(fetch), _loops_around(fetch)
    gone = builder.map("sub", loop.body.block.args[0], loop.lb)
    done = builder.map("lt", gone, builder.map("mul", loop.step, trips))
    for loop in outer:
        done = builder.map("and", done, builder.map("eq", loop.body.block.args[0], loop.lb))
    marked = builder.add(sm.FetchOp(fetch.channel, fetch.tensor, fetch.starts, fetch.axes.data, done=done))
    marked.attributes.update(fetch.attributes)
    erase(fetch)
