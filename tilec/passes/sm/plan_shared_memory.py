"""Places every buffer in shared memory, reusing the bytes of those that are dead.

    %a = sm.to_shared …                     %a = sm.to_shared … offset=0
    … last use of %a …             ─►       …
    %b = sm.to_shared …                     %b = sm.to_shared … offset=0

Buffers whose lives overlap are joined in an interference graph, and each takes the lowest offset that is
clear of its neighbours. Rings and staging live for the whole launch. Rings give up slots, the longest
first, until everything fits; staging gives up its second buffer before a ring its second slot.
Tensor memory is planned in the same way.

Only now is the occupancy known. A stage that counted on more blocks for each multiprocessor gets a lower
`resident`, from which ptxas takes its limit on registers, and a persistent grid shrinks to match.
"""

from __future__ import annotations

import dataclasses
import itertools

import networkx as nx
from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.passes import ModulePass

from tilec.abi.variant import padded_length
from tilec.analysis.liveness import Timeline
from tilec.cost import tunables
from tilec.cost.occupancy import shared_bytes_each
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.syntax import place_of
from tilec.dialects.types import retype
from tilec.errors import CompileError
from tilec.passes.rewriting import ops_in, target_of
from tilec.passes.tile.cluster_tiles import blocks_at_once

_LEAST_COLUMNS = 32  # of a claim to tensor memory
_Signalled = sm.ChannelOp | sm.InboxOp  # the buffers that have mbarriers


class SharedMemoryOverflow(CompileError):
    """The compiler tries the stage's next configuration before it gives up with this."""

    stage_number = 0
    bytes = 0  # that it needs


class PlanSharedMemory(ModulePass):
    name = "plan-shared-memory"
    needs = Form.EXCHANGED
    leaves = Form.PLANNED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in tile.stages_in(op):
            plan(stage)


def plan(stage: tile.StageOp) -> None:
    buffers, target = ops_in(stage, sm.Allocation), target_of(stage)
    in_tensor_memory = [op for op in buffers if sm.shared_of(op.result).in_tensor_memory]
    resident = stage.resident_blocks
    for claim in ops_in(stage, sm.TensorMemoryOp):
        total = _fit(stage, in_tensor_memory, [], [(sm.COLUMNS * sm.COLUMN_BYTES, 1)])
        claim.columns = IntAttr(columns := padded_length(total // sm.COLUMN_BYTES, _LEAST_COLUMNS))
        resident = min(resident, sm.COLUMNS // columns)
    # Occupancy is worth more than long rings, but a loop's ring needs two slots to be one.
    budgets = [(shared_bytes_each(target, n), 2) for n in range(resident, 0, -1)] + [(target.shared_bytes, 1)]
    shared = [op for op in buffers if op not in in_tensor_memory]
    with_barriers = [op for op in buffers if isinstance(op, _Signalled)]
    stage.shared_bytes = IntAttr(total := _fit(stage, shared, with_barriers, budgets))
    asked = stage.resident.data if stage.resident else _blocks_dealt(stage)
    most = resident if stage.resident else asked
    fitting = next((n for n in range(most, 0, -1) if total <= shared_bytes_each(target, n)), 1)
    if fitting < asked:
        keep_resident(stage, fitting)


def _blocks_dealt(stage: tile.StageOp) -> int:
    """How many blocks the launch has for each multiprocessor, if that is how it counts them; else 0."""
    value, factor = stage.blocks, 1
    while value is not None and isinstance(op := value.owner, tile.MapOp) and op.kind.data == "mul":
        value, other = sorted(op.operands, key=lambda operand: tile.constant_of(operand) is not None)
        factor *= int(tile.constant_of(other) or 0)
    is_dealt = value is not None and _asks(value.owner, sm.Query.MULTIPROCESSORS)
    return factor // stage.cluster_size if is_dealt else 0


def _asks(op: object, what: sm.Query) -> bool:
    return isinstance(op, sm.QueryOp) and op.what.data == what


def keep_resident(stage: tile.StageOp, blocks: int) -> None:
    if stage.resident:
        stage.resident = IntAttr(blocks)
    # Blocks that step through the grid by their number can be of any number.
    if stage.blocks is not None and any(_asks(op, sm.Query.BLOCKS) for op in stage.walk()):
        host = Builder.before(stage)
        most = host.map("mul", blocks_at_once(host, stage, blocks), stage.blocks_as_one)
        stage.operands = [host.map("min", stage.blocks, most)]


def _fit(
    stage: tile.StageOp,
    buffers: list[sm.Allocation],
    with_barriers: list[_Signalled],
    budgets: list[tuple[int, int]],
) -> int:
    """Places one memory's buffers in the first of these (bytes, least slots) that can hold them."""
    graph, total = _interference(stage, buffers), 0
    wanted = {op: op.slots.data for op in buffers if isinstance(op, sm.ChannelOp)}
    stagings = {op.result: sm.shared_of(op.result) for op in buffers if isinstance(op, sm.StagingOp)}
    for budget, least in budgets:
        for channel, slots in wanted.items():
            channel.slots = IntAttr(slots)
        while (total := _place(graph, with_barriers)) > budget and _shorten(wanted, least):
            pass
        if total > budget == budgets[-1][0] and least > 1:  # on a multiprocessor of its own
            for staging, whole in stagings.items():
                thin = dataclasses.replace(whole, shape=(whole.shape[0], 1, *whole.shape[2:]))
                retype(staging, sm.SharedType(thin))
            total = _place(graph, with_barriers)
        if total <= budget:
            return total
        for staging, whole in stagings.items():
            retype(staging, sm.SharedType(whole))
    raise _overflow(stage, buffers, total, budgets[-1][0])


def _shorten(wanted: dict[sm.ChannelOp, int], least: int) -> bool:
    spare = [c for c, slots in wanted.items() if c.slots.data > max(c.least.data, least if slots > 2 else 1)]
    if spare:
        longest = max(spare, key=lambda c: (c.slots.data, -wanted[c], c.slot_bytes))
        longest.slots = IntAttr(longest.slots.data - 1)
    return bool(spare)


def _interference(stage: tile.StageOp, buffers: list[sm.Allocation]) -> nx.Graph[sm.Allocation]:
    timeline = Timeline(stage)
    completions = [timeline.start[op] for op in ops_in(stage, sm.AwaitOp) if op.pending.data == 0]
    lives: dict[sm.Allocation, tuple[int, int]] = dict.fromkeys(buffers, (0, len(timeline.ops)))
    for buffer in () if stage.ping_pong else buffers:  # its warpgroups are at different points of the program
        if isinstance(buffer, sm.ToSharedOp | sm.ScatterOp) and buffer.bytes > tunables.LEAST_REUSED_BYTES:
            first, last = timeline.lifetime(buffer.result)
            if any(isinstance(use.operation, sm.WgmmaOp) for use in buffer.result.uses):
                last = next((time for time in completions if time >= last), last)
            lives[buffer] = first, last
    graph: nx.Graph[sm.Allocation] = nx.Graph()
    graph.add_nodes_from(lives)
    by_start = sorted(lives, key=lambda buffer: lives[buffer][0])
    for i, buffer in enumerate(by_start):
        later = itertools.takewhile(lambda x, last=lives[buffer][1]: lives[x][0] <= last, by_start[i + 1 :])
        graph.add_edges_from((buffer, other) for other in later)
    for inbox in (buffer for buffer in buffers if isinstance(buffer, sm.InboxOp)):
        graph.remove_edges_from((inbox, ring) for ring in buffers if ring.result in inbox.over)
    return graph


def _place(graph: nx.Graph[sm.Allocation], channels: list[_Signalled]) -> int:
    """Gives every buffer and mbarrier its offset, and returns the bytes in all."""
    placed: dict[sm.Allocation, range] = {}
    order = sorted(graph, key=lambda op: (-sm.shared_of(op.result).alignment, -op.bytes))
    # An inbox and the rings that it reuses come first, so that no other buffer lies among them.
    first = {x.owner for op in order if isinstance(op, sm.InboxOp) and op.over for x in (op.result, *op.over)}
    for buffer in sorted(order, key=lambda op: op not in first):
        alignment, start = sm.shared_of(buffer.result).alignment, 0
        for taken in sorted((placed[x] for x in graph[buffer] if x in placed), key=lambda span: span.start):
            if start + buffer.bytes > taken.start:
                start = max(start, -(-taken.stop // alignment) * alignment)
        placed[buffer] = range(start, start + buffer.bytes)
        buffer.offset = IntAttr(start)
    total = -(-max((span.stop for span in placed.values()), default=0) // 16) * 16
    for channel in channels:
        channel.barriers = IntAttr(total)
        total += channel.signal_bytes
    return total


def _overflow(
    stage: tile.StageOp, buffers: list[sm.Allocation], total: int, limit: int
) -> SharedMemoryOverflow:
    memory = "tensor" if sm.shared_of(buffers[0].result).in_tensor_memory else "shared"
    lines = [f"this stage needs {total} bytes of {memory} memory, and {target_of(stage).name} has {limit}:"]
    for buffer in sorted(buffers, key=lambda op: -op.bytes)[:8]:
        shared, place = sm.shared_of(buffer.result), place_of(buffer)
        what = f"{shared.dtype}{list(shared.shape)}"
        what = f"{buffer.slots.data} × {what}" if isinstance(buffer, sm.ChannelOp) else what
        what = "staging for the stores" if isinstance(buffer, sm.StagingOp) else what
        lines.append(f"  {buffer.bytes:>7} bytes: {what}" + (f", line {place.line}" if place else ""))
    error = SharedMemoryOverflow(
        "\n".join(lines), place_of(stage), hint="use a smaller `size=`, or leave it out"
    )
    error.stage_number = tile.stages_in(tile.kernel_of(stage)).index(stage)
    error.bytes = total
    return error
