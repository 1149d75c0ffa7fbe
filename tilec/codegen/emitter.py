"""The state of one entry's code generation, and the table that sends each operation to its emitter."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from tilec import dtypes
from tilec.abi import plan
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import inner_loops_around, written_tensors
from tilec.codegen import turing
from tilec.codegen.assembly import Assembly
from tilec.codegen.elements import Element, Fragment, Literal, class_of, in_register, operand, register
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.decisions import schedule_of
from tilec.dialects.kinds import Overlap
from tilec.dialects.layout import WARP, Layout
from tilec.dialects.queries import ops_in, target_of
from tilec.dialects.syntax import place_of
from tilec.dialects.tile.structure import configured
from tilec.dialects.types import dtype_of, is_tile, layout_of
from tilec.errors import CompileError

# Named barriers: that of all consumers, and the first of two for turns and of four for a warpgroup each.
CONSUMER_BARRIER, FIRST_TURN_BARRIER, _FIRST_WARPGROUP_BARRIER = 1, 2, 4


@functools.singledispatch
def emit(op: Operation, out: Emitter) -> None:
    raise CompileError(f"there is no PTX for {op.name} inside a stage", place_of(op))


def _decodes_with_room(loop: Operation | None) -> bool:
    """Such a loop has few MMAs to hide its address arithmetic under, and registers to keep the addresses."""
    if not isinstance(loop, scf.ForOp) or not (schedule := schedule_of(loop)):
        return False
    if schedule.overlap is not Overlap.DECODING:
        return False
    fresh = (mma.result for mma in ops_in(loop, sm.WgmmaOp) if mma.addend is None)
    sums = (math.prod(layout_of(x).local_shape) for x in (*fresh, *loop.res) if is_tile(x))
    return sum(sums) <= tunables.ROOMY_REGISTERS


class Emitter:
    def __init__(self, stage: tile.StageOp, host_name: Callable[[SSAValue], str]) -> None:
        self.stage, self.target, self.host_name = stage, target_of(stage), host_name
        self.bounds = Bounds(stage)
        self.written = written_tensors(stage)
        self.first_warp, self.threads = 0, stage.warp_count * WARP  # that run the code at hand
        # A chain of MMAs, with its left operand in registers, has none to keep addresses in.
        self._has_spare_registers = not any(is_tile(op.a) for op in ops_in(stage, sm.Mma))
        self.asm = Assembly(None if self.target.has_ampere_arithmetic else turing.SUBSTITUTES)
        self.arguments: dict[plan.Argument, str] = {}
        self.overlaps = False
        self.tensor_memory = ""  # the register with the address of the block's allocation
        self.sign_flags: dict[SSAValue, str] = {}  # the flag's address, for each taken slot of scales
        self.cursors: dict[tuple[SSAValue, str], tuple[str, str]] = {}  # each ring's slots and phases
        self.seen_full: dict[SSAValue, str] = {}  # of the rings that are peeked at, about the next slot
        # Under ping-pong over tiles: which warpgroup this is, and whether the next tile is the other's.
        self.warpgroup = self.sits_out = ""
        self.rank = ""  # in a cluster that multicasts
        self._values: dict[SSAValue, Fragment] = {}
        self._deferred: list[SSAValue] = []
        self._done: set[Operation] = set()
        self.asm.place = place_of(stage)
        self.thread = self.asm.fresh("r", "mov.u32", "%tid.x")
        if stage.cluster_size > 1:
            rank = self.asm.fresh("r", "mov.u32", "%cluster_ctarank")
            each = self.threads // stage.cluster_size
            self.thread = self.asm.fresh("r", "mad.lo.u32", rank, each, self.thread)
        # Through a shuffle, so that ptxas knows that a warp agrees on it.
        warp = self.asm.fresh("r", "shr.u32", self.thread, 5)
        self.warp = self.asm.fresh("r", "shfl.sync.idx.b32", warp, 0, 31, -1)
        self._shared_base = self.asm.fresh("r", "mov.u32", "shared_memory")
        self.member = ""  # which block of a bundle this is
        if stage.bundle:
            self._become_a_member(stage.bundle.data)
        if stage.resident:  # or ptxas would read a slow special register for it in every iteration
            self._shared_base = self.asm.fresh("r", "shfl.sync.idx.b32", self._shared_base, 0, 31, -1)
        if stage.multicast:
            self.rank = self.asm.fresh("r", "mov.u32", "%cluster_ctarank")
        self.asm.end_entry(self.thread, self.warp, "%lanemask_gt")

    def _become_a_member(self, members: int) -> None:
        """All members' consumers come first, as whole warpgroups, and then their producers."""
        asm, warps = self.asm, self.stage.warp_count
        producer = asm.fresh("r", "sub.s32", self.warp, members * warps)
        consumes = asm.fresh("p", "setp.lt.s32", producer, 0)
        consumer = asm.fresh("r", "shr.u32", self.warp, warps.bit_length() - 1)
        self.member = asm.fresh("r", "selp.b32", consumer, producer, consumes)
        self.warp = asm.fresh(
            "r", "selp.b32", asm.fresh("r", "and.b32", self.warp, warps - 1), warps, consumes
        )
        self.thread = asm.fresh(
            "r", "mad.lo.u32", self.warp, WARP, asm.fresh("r", "and.b32", self.thread, WARP - 1)
        )
        self._shared_base = asm.fresh("r", "mad.lo.u32", self.member, self.member_bytes, self._shared_base)

    @property
    def member_bytes(self) -> int:
        """Of shared memory, for each block of a bundle."""
        return configured(self.stage.shared_bytes).data // self.stage.bundle_size

    def counting_members(self, special: str) -> str:
        """A block's number in the grid or in its cluster, or how many blocks the grid has."""
        own = self.asm.fresh("r", "mov.u32", special)
        if not self.member:
            return own
        earlier = 0 if special == "%nctaid.x" else self.member
        return self.asm.fresh("r", "mad.lo.u32", own, self.stage.bundle_size, earlier)

    def block(self, block: Block) -> None:
        """Emits all but the terminator."""
        self._done.difference_update(block.ops)  # in an earlier trip of an unrolled loop
        is_roomy = _decodes_with_room(block.parent_op())
        for op in block.ops:
            self.asm.place = place_of(op)
            self.asm.forget()
            if op.regions and not isinstance(op, tile.ScanOp):
                self.settle()
            if not op.has_trait(IsTerminator):
                addresses_matter = isinstance(op, sm.CopyOp | sm.WarpMmaOp) and inner_loops_around(op)
                with self.asm.hoisting(is_roomy or (bool(addresses_matter) and self._has_spare_registers)):
                    emit(op, self)
                self._done.add(op)
        self._deferred.clear()

    def __getitem__(self, value: SSAValue) -> Fragment:
        if value in self._values:
            return self._values[value]
        return Fragment((), lambda _: self._from_host(value))

    def __setitem__(self, value: SSAValue, fragment: Fragment | Element) -> None:
        self._values[value] = fragment if isinstance(fragment, Fragment) else Fragment.of((), [fragment])

    def defer(self, value: SSAValue, fragment: Fragment) -> None:
        self[value] = fragment
        self._deferred.append(value)

    def settle(self) -> None:
        """Makes the deferred tiles that are still wanted: at a branch, or where order is speed."""
        for value in self._deferred:
            if any(use.operation not in self._done for use in value.uses):
                self[value].elements()
        self._deferred.clear()

    def register(self, scalar: SSAValue) -> str:
        return register(self.asm, self[scalar][()], dtype_of(scalar))

    def low_word(self, integer: SSAValue) -> str:
        whole = self.register(integer)
        return self.asm.value("r", "cvt.s32.s64", whole) if dtype_of(integer).bits == 64 else whole

    def operand(self, scalar: SSAValue) -> str:
        return operand(self.asm, self[scalar][()], dtype_of(scalar))

    def shared_address(self, buffer: SSAValue) -> str:
        return register(self.asm, self[buffer][()], dtypes.u32)

    def shared_memory(self, offset: int) -> str:
        return self.asm.value("r", "add.u32", self._shared_base, offset)

    def own_buffer(self, buffer: sm.Allocation) -> str:
        """Its address. Under ping-pong over tiles, that of this warpgroup's copy."""
        first = self.shared_memory(buffer.start)
        return (
            self.asm.value("r", "mad.lo.u32", self.warpgroup, buffer.second_copy, first)
            if self.warpgroup
            else first
        )

    def parameter(self, argument: plan.Argument) -> str:
        return self.arguments.setdefault(argument, f"{type(argument).__name__.lower()}_{len(self.arguments)}")

    def long_parameter(self, argument: plan.Argument) -> str:
        return self.asm.value("d", "ld.param.b64", f"[{self.parameter(argument)}]")

    def _from_host(self, value: SSAValue) -> Element:
        if (number := tile.constant_of(value)) is not None:
            return Literal(number)
        dtype = dtype_of(value)
        argument = plan.Scalar(self.host_name(value), dtype.name)
        if class_of(dtype) == "d":
            return self.long_parameter(argument)
        word = self.asm.value("r", "ld.param.b32", f"[{self.parameter(argument)}]")
        is_flag = dtype is dtypes.bool_
        return self.asm.value("p", "setp.ne.u32", word, 0) if is_flag else in_register(word, dtype)

    def thread_position(self, layout: Layout, axis: int) -> str:
        """What this thread adds to `layout.register_positions(axis)`."""
        position = None
        for digit, weight in layout.thread_digits(axis):
            field = self.asm.bit_field(self.thread, digit.stride, digit.size)
            position = self.asm.value("r", "mad.lo.u32", field, weight, position or 0)
        return position or self.asm.value("r", "mov.b32", 0)

    def is_first_of(self, thread_bits: int) -> str | None:
        """Whether this thread's id has none of these bits."""
        return self.asm.has_none_of(self.thread, thread_bits) if thread_bits else None

    def elected(self) -> str:
        """True in one lane of each warp, always the same. With `elect`, ptxas knows that it is one."""
        if not self.target.has_elect:
            return self.asm.has_none_of(self.thread, WARP - 1)
        chosen = self.asm.new("p")
        self.asm.emit("elect.sync", f"_|{chosen}", -1)
        return chosen

    @contextlib.contextmanager
    def one_thread(self, warp: int = 0) -> Iterator[None]:
        """What is emitted within runs in one thread of this warp, counted among those at hand."""
        if self.threads == 1:
            yield
            return
        with self.one_warp(warp) as done:
            self.asm.emit("bra", done, guard=f"!{self.elected()}")
            yield

    @contextlib.contextmanager
    def one_warp(self, warp: int = 0) -> Iterator[str]:
        asm, done = self.asm, self.asm.new_label("alone")
        asm.emit("bra.uni", done, guard=asm.fresh("p", "setp.ne.u32", self.warp, self.first_warp + warp))
        yield done
        asm.mark(done)

    def wait_for_phase(self, barrier: str, parity: str | int) -> None:
        again = self.asm.mark(self.asm.new_label("wait"))
        test = "try_wait" if self.target.has_try_wait else "test_wait"  # only the first can sleep
        ready = self.asm.fresh("p", f"mbarrier.{test}.parity.shared::cta.b64", barrier, parity)
        self.asm.emit("bra", again, guard=f"!{ready}")

    def owns(self, layout: Layout) -> str | None:
        """Whether this thread is the one that writes its elements, of all that hold them."""
        return self.is_first_of((self.threads - 1) & ~layout.thread_bits)

    def barrier(self) -> None:
        if self.stage.cluster_size > 1:
            self.asm.emit("barrier.cluster.arrive.aligned")
            self.asm.emit("barrier.cluster.wait.aligned")
        elif group := self.warpgroup or self.member:
            own = self.asm.value("r", "add.u32", group, _FIRST_WARPGROUP_BARRIER)
            self.asm.emit("bar.sync", own, self.threads)
        elif self.threads == WARP:
            self.asm.emit("bar.warp.sync", -1)
        else:
            self.asm.emit("bar.sync", CONSUMER_BARRIER, self.threads)
