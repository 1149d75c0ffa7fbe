"""A finished stage's main loops, the steps that each role takes, and the shared memory alive at each."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.analysis.dataflow import GRID_LOOP
from tilec.analysis.liveness import Timeline
from tilec.dialects import sm, tile
from tilec.dialects.decisions import schedule_of
from tilec.dialects.kinds import Obstacle
from tilec.dialects.queries import ops_in
from tilec.dialects.syntax import place_of
from tilec.dialects.types import is_tile, shape_of
from tilec.explaining.facts import Buffer, MainLoop, Role, Step, StepKind
from tilec.explaining.history import name_of
from tilec.explaining.transfers import kind_of, tensor_moved_by

_ARITHMETIC = (tile.MapOp, sm.WarpReduceOp, sm.ConvertOp, sm.WarpTranspose)


def main_loops_of(stage: tile.StageOp) -> Iterator[MainLoop]:
    for loop in ops_in(stage, scf.ForOp):
        if schedule := schedule_of(loop):
            why = None if schedule.obstacle is Obstacle.NONE else schedule.obstacle.value
            yield MainLoop(
                place_of(loop), schedule.overlap.value, schedule.multistage, schedule.ping_pong, why
            )


def roles_and_buffers(stage: tile.StageOp, threads: int) -> tuple[tuple[Role, ...], tuple[Buffer, ...]]:
    roles, walk = [], None
    for op in ops_in(stage, sm.RoleOp):
        walk, registers = _Steps(op.body.block), op.registers.data if op.registers else None
        roles.append(Role(op.kind.data, op.threads.data, registers, tuple(walk.steps)))
    if walk is None:
        walk = _Steps(stage.body.block)
        roles.append(Role("all", threads, None, tuple(walk.steps)))
    buffers = sorted(_buffers(stage, walk), key=lambda buffer: (buffer.offset, buffer.start))
    return tuple(roles), tuple(buffers)


class _Steps:
    def __init__(self, body: Block) -> None:
        self.steps: list[Step] = []
        self.now = 0
        self.times: dict[Operation, int] = {}  # when each operation has been issued
        self.finishes: dict[Operation, int] = {}  # of the MMAs that run on
        self._pending: list[tuple[int, Operation]] = []  # those, oldest first, with their places in `steps`
        self._arithmetic_until: tuple[Block | None, int] | None = None  # a run of it is one step
        self._block(body)

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._control(op)
            else:
                self._operation(op)
            self.times[op] = self.now

    def _control(self, op: Operation) -> None:
        start, position = self.now, len(self.steps)
        if isinstance(op, scf.IfOp):
            self.steps.append(Step("branch", "if", "a branch", start, start, place_of(op)))
        elif GRID_LOOP in op.attributes:
            self.steps.append(Step("loop", "grid", "this block's iterations", start, start, place_of(op)))
        elif isinstance(op, scf.ForOp) and (schedule := schedule_of(op)):
            detail = f"a main loop, whose MMAs are {schedule.overlap}"
            self.steps.append(Step("loop", "main loop", detail, start, start, place_of(op)))
        else:
            self.steps.append(Step("loop", "loop", "a loop", start, start, place_of(op)))
        for block in (block for region in op.regions for block in region.blocks):
            self._block(block)
        if self.now == start:  # it holds only scalar work
            del self.steps[position:]
        else:
            self._stretch(position)

    def _stretch(self, position: int) -> None:
        self.steps[position] = dataclasses.replace(self.steps[position], stop=self.now)

    def _operation(self, op: Operation) -> None:
        if isinstance(op, _ARITHMETIC):
            if is_tile(op.results[0]) and self._arithmetic_until != (op.parent, self.now):
                self._add(op, "arithmetic", "math", "elementwise work and reductions")
                self._arithmetic_until = op.parent, self.now
        elif described := _described(op):
            self._add(op, *described)
        if isinstance(op, sm.WgmmaOp):
            self._pending.append((len(self.steps) - 1, op))
        elif isinstance(op, sm.AwaitOp):
            while len(self._pending) > op.pending.data:
                position, product = self._pending.pop(0)
                self._stretch(position)
                self.finishes[product] = self.now

    def _add(self, op: Operation, kind: StepKind, label: str, detail: str) -> None:
        self.steps.append(Step(kind, label, detail, self.now, self.now + 1, place_of(op)))
        self.now += 1


def _described(op: Operation) -> tuple[StepKind, str, str] | None:
    if (tensor := tensor_moved_by(op)) is not None:
        name, kind = name_of(tensor) or "?", kind_of(op)
        means = "a copy to shared memory" if isinstance(op, sm.CopyOp) else "the threads"
        detail = f"{kind} {name} by {means if isinstance(op, tile.Access | tile.WindowOp) else 'TMA'}"
        return "load" if kind == "load" else "store", name, detail
    match op:
        case sm.TakeOp():
            return "wait", (name := _name_of_buffer(op.channel)), f"wait for a full slot of {name}"
        case sm.AcquireOp():
            return "wait", (name := _name_of_buffer(op.channel)), f"wait for a free slot of {name}"
        case sm.ReleaseOp():
            return "free", (name := _name_of_buffer(op.channel)), f"free the oldest slot of {name}"
        case sm.AwaitOp():
            but = f" but the latest {op.pending.data}" if op.pending.data else ""
            return "wait", "@", f"wait for all MMAs{but}"
        case sm.PrefetchOp():
            return "load", "L2", f"prefetch {name_of(op.base)} into L2"
        case sm.PartialSums():
            return "wait", "sums", "add up the partial sums of the blocks that share the tile"
        case sm.BarrierOp():
            return "wait", "bar", "a barrier"
        case sm.TurnOp() if op.action.data is sm.Turn.TAKE:
            return "wait", "turn", "ping-pong: wait for this warpgroup's turn at the tensor cores"
        case sm.TurnOp() if op.action.data is sm.Turn.PASS:
            return "free", "turn", "ping-pong: pass the turn to the other warpgroup"
        case sm.Mma() | sm.FmaDotOp():
            label = f"{_name_of_buffer(op.a)}@{_name_of_buffer(op.b)}"
            kind = "arithmetic" if isinstance(op, sm.FmaDotOp) else "product"
            return kind, label, f"a GEMM into a tile of {' × '.join(map(str, shape_of(op.result)))}"
        case sm.TensorMmaOp():
            label = f"{_name_of_buffer(op.a)}@{_name_of_buffer(op.b)}"
            return "product", label, "start an MMA into tensor memory"
        case sm.PublishOp():
            return "free", "sums", "hand the sums to the consumers once they are finished"
        case sm.ReadSumsOp():
            return "load", "sums", "read the sums from tensor memory"
        case sm.PutOp() | sm.PutScalesOp():
            return "store", (name := _name_of_buffer(op.source)), f"write {name} to a slot, for the issuer"
        case sm.ToSharedOp() | sm.AllGatherOp():
            return "store", "shared", f"write {_name_of_buffer(op.result)} to shared memory"
        case sm.FromSharedOp():
            return "load", "shared", f"read {_name_of_buffer(op.source)} from shared memory"
    return None


def _name_of_buffer(value: SSAValue) -> str:
    """A ring has the name of the tensor that fills it."""
    if isinstance(value.owner, sm.InboxOp):
        return "partial sums"
    if isinstance(value.owner, sm.TakeOp):
        value = value.owner.channel
    if isinstance(value.owner, sm.ChannelOp | sm.StagingOp):
        tensors = (tensor_moved_by(use.operation) for use in value.uses)
        names = {name_of(tensor) or "?" for tensor in tensors if tensor is not None}
        return ", ".join(sorted(names)) or _name_of_contents(value)
    if isinstance(value.owner, sm.ToSharedOp | sm.AllGatherOp):
        value = value.owner.source
    while isinstance(value.owner, tile.ViewOp):
        value = value.owner.source
    return (name_of(value.owner.base) if isinstance(value.owner, tile.LoadOp) else value.name_hint) or "tile"


def _name_of_contents(ring: SSAValue) -> str:
    puts = [op for use in ring.uses if isinstance(op := use.operation, sm.PutOp | sm.PutScalesOp)]
    return (
        _name_of_buffer(puts[0].source) if puts else "sums" if sm.shared_of(ring).in_tensor_memory else "tile"
    )


def _buffers(stage: tile.StageOp, walk: _Steps) -> Iterator[Buffer]:
    timeline, end = Timeline(stage), max(walk.now, 1)
    for op in ops_in(stage, sm.Allocation):
        shared, start, stop = sm.shared_of(op.result), 0, end
        if isinstance(op, sm.ToSharedOp):
            last = timeline.lifetime(op.result)[1]
            user = next(x for x in timeline.ops if x is not stage and timeline.end[x] == last)
            readers = [walk.finishes.get(use.operation, 0) for use in op.result.uses]
            start, stop = walk.times[op] - 1, max(walk.times[op], walk.times.get(user, end), *readers)
        if isinstance(op, sm.InboxOp) and op.over:
            start = walk.times[ops_in(stage, sm.ClusterSumOp)[0]] - 1
        if isinstance(op, sm.ChannelOp) and any(isinstance(x.operation, sm.InboxOp) for x in op.result.uses):
            stop = walk.times[ops_in(stage, sm.ClusterSumOp)[0]] - 1
        is_ring = isinstance(op, sm.ChannelOp)
        kind = "ring" if is_ring else "staging" if isinstance(op, sm.StagingOp) else "tile"
        yield Buffer(
            "the claim to tensor memory" if isinstance(op, sm.TensorMemoryOp) else _name_of_buffer(op.result),
            "tensor memory" if shared.in_tensor_memory else kind,
            f"{shared.dtype}{list(shared.shape)}",
            op.slots.data if is_ring else 1,
            op.start,
            op.bytes,
            start,
            stop,
            place_of(op),
        )
    if offsets := [op.barriers.data for op in ops_in(stage, sm.ChannelOp) if op.barriers is not None]:
        signalled = (*ops_in(stage, sm.ChannelOp), *ops_in(stage, sm.InboxOp))
        size = max(op.barriers.data + op.signal_bytes for op in signalled if op.barriers) - min(offsets)
        contents = f"{size // sm.MBARRIER_BYTES} mbarriers"
        yield Buffer("barriers", "barriers", contents, 1, min(offsets), size, 0, end, None)
