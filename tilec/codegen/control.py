"""Loops, branches, roles and barriers. Conditions are scalars, so all of a role's threads agree on them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.analysis.dataflow import constant_trips, terminator_of
from tilec.codegen.elements import (
    Fragment,
    Literal,
    bits_type,
    class_of,
    copy_of,
    from_words,
    number_type,
    operand,
    to_words,
)
from tilec.codegen.emitter import FIRST_TURN_BARRIER, Emitter, emit
from tilec.dialects import sm, tile
from tilec.dialects.layout import WARP, WARPGROUP
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of, layout_of
from tilec.dtypes import DType

_CONSUMERS = "$consumers"  # a label


class Variables:
    """Registers that control flow assigns to, for some values."""

    def __init__(self, out: Emitter, like: Sequence[SSAValue]) -> None:
        self.out = out
        self.dtypes = [dtypes.u32 if isinstance(x.type, sm.SharedType) else dtype_of(x) for x in like]
        self.registers: list[list[str]] = []
        self.fragments: list[Fragment] = []
        for value, dtype in zip(like, self.dtypes):
            shape = layout_of(value).local_shape
            count, packed = math.prod(shape), 8 <= dtype.bits < 32
            words = -(-count * dtype.bytes // 4) if packed else count
            self.registers.append(names := [out.asm.new(class_of(dtype)) for _ in range(words)])
            elements = from_words(out.asm, names, dtype, count) if packed else names
            self.fragments.append(Fragment.of(shape, elements))

    def bind(self, values: Sequence[SSAValue]) -> None:
        for value, fragment in zip(values, self.fragments, strict=True):
            self.out[value] = fragment

    def assign(self, values: Sequence[SSAValue]) -> None:
        """All at once: a source may be another's destination."""
        asm = self.out.asm
        moves: list[tuple[DType, str, str]] = []
        for value, dtype, names in zip(values, self.dtypes, self.registers, strict=True):
            elements, packed = self.out[value].elements(), 8 <= dtype.bits < 32
            sources = to_words(asm, elements, dtype) if packed else [operand(asm, x, dtype) for x in elements]
            moves += [(dtype, name, x) for name, x in zip(names, sources, strict=True) if name != x]
        overwritten = {name for _, name, _ in moves}
        saved = {source: copy_of(asm, source, dtype) for dtype, _, source in moves if source in overwritten}
        for dtype, name, source in moves:
            asm.emit(f"mov.{bits_type(dtype)}", name, saved.get(source, source))
        asm.forget()


@emit.register
def _for(op: scf.ForOp, out: Emitter) -> None:
    if sm.UNROLLED in op.attributes and (trips := constant_trips(op)):
        _write_out(op, trips, out)
        return
    asm, body, dtype = out.asm, op.body.block, dtype_of(op.lb)
    variables, done = Variables(out, op.res), asm.new_label("done")
    variables.assign(op.iter_args)
    counter = copy_of(asm, out.operand(op.lb), dtype)

    def has_more() -> str:
        return asm.fresh("p", f"setp.lt.{number_type(dtype)}", counter, out.operand(op.ub))

    asm.emit("bra.uni", done, guard=f"!{has_more()}")
    top = asm.mark(asm.new_label("loop"))
    out[body.args[0]] = counter
    variables.bind(body.args[1:])
    out.block(body)
    end = terminator_of(body)
    variables.assign(end.operands)
    asm.emit(f"add.{number_type(dtype)}", counter, counter, out.operand(op.step))
    if isinstance(rare := end.prev_op, scf.IfOp) and _follows_its_loop(rare):
        # With a way back of its own, it leaves the usual trip one block of code, and with no copies.
        is_usual = asm.fresh("p", "not.pred", out.register(rare.cond))
        asm.emit("bra.uni", top, guard=asm.fresh("p", "and.pred", is_usual, has_more()))
        asm.emit("bra.uni", done, guard=is_usual)
        _take_side(rare, rare.true_region.block, out)
        variables.assign(end.operands)
    asm.emit("bra.uni", top, guard=has_more())
    asm.mark(done)
    variables.bind(op.res)


def _write_out(loop: scf.ForOp, trips: range, out: Emitter) -> None:
    def made(values: Sequence[SSAValue]) -> list[Fragment]:
        return [Fragment.of(out[x].shape, out[x].elements()) for x in values]

    body, carried = loop.body.block, made(loop.iter_args)
    for counter in trips:
        for argument, value in zip(body.args, (Literal(counter), *carried)):
            out[argument] = value
        out.block(body)
        carried = made(terminator_of(body).operands)
    for result, value in zip(loop.res, carried):
        out[result] = value


@emit.register
def _while(op: scf.WhileOp, out: Emitter) -> None:
    asm, before, after = out.asm, op.before_region.block, op.after_region.block
    state, results, done = Variables(out, before.args), Variables(out, op.res), asm.new_label("done")
    state.assign(op.arguments)
    top = asm.mark(asm.new_label("while"))
    state.bind(before.args)
    out.block(before)
    condition, *passed = terminator_of(before).operands
    results.assign(passed)
    asm.emit("bra.uni", done, guard=f"!{out.register(condition)}")
    results.bind(after.args)
    out.block(after)
    state.assign(terminator_of(after).operands)
    asm.emit("bra.uni", top)
    asm.mark(done)
    results.bind(op.res)


def _follows_its_loop(branch: scf.IfOp) -> bool:
    """Whether it is rare, ends a loop's body, and needs no variable that the next trip's replaces."""
    loop, end = branch.parent_op(), branch.next_op
    if not (sm.RARE in branch.attributes and isinstance(loop, scf.ForOp) and isinstance(end, scf.YieldOp)):
        return False
    sources = [*end.operands, *(x for op in branch.walk() for x in op.operands)]
    for source in sources:
        sources += source.owner.operands if isinstance(source.owner, tile.ViewOp) else ()
    return set(loop.body.block.args).isdisjoint(sources)


def _take_side(branch: scf.IfOp, side: Block, out: Emitter) -> None:
    out.block(side)
    for result, value in zip(branch.results, terminator_of(side).operands):
        out[result] = out[value]


@emit.register
def _if(op: scf.IfOp, out: Emitter) -> None:
    if _follows_its_loop(op):  # which emits the other side
        _take_side(op, op.false_region.block, out)
        return
    asm, results = out.asm, Variables(out, op.results)
    otherwise, done = asm.new_label("else"), asm.new_label("done")
    asm.emit("bra.uni", otherwise, guard=f"!{out.register(op.cond)}")
    out.block(op.true_region.block)
    results.assign(terminator_of(op.true_region.block).operands)
    asm.emit("bra.uni", done)
    asm.mark(otherwise)
    for block in op.false_region.blocks:
        out.block(block)
        results.assign(terminator_of(block).operands)
    asm.mark(done)
    results.bind(op.results)


@emit.register
def _role(op: sm.RoleOp, out: Emitter) -> None:
    """The consumers are the first warps, so a layout's thread ids are the hardware's. The others follow."""
    asm, skip, roles = out.asm, out.asm.new_label("next_role"), ops_in(out.stage, sm.RoleOp)
    consumers, is_consumer = roles[-1].threads.data // WARP, op.kind.data is sm.Role.CONSUMER
    copies = ops_in(op, sm.CopyOp)
    earlier = sum(role.threads.data // WARP for role in roles[: roles.index(op)])
    out.first_warp, out.threads = 0 if is_consumer else consumers + earlier, op.threads.data
    if op is roles[0]:
        asm.emit("bra.uni", _CONSUMERS, guard=asm.fresh("p", "setp.lt.u32", out.warp, consumers))
    if is_consumer:
        asm.mark(_CONSUMERS)
    # Once for a warpgroup, whatever its roles.
    if op.registers is not None and (is_consumer or op is roles[0]):
        asm.emit(f"setmaxnreg.{'inc' if is_consumer else 'dec'}.sync.aligned.u32", op.registers.data)
        if is_consumer and out.stage.warp_mma is not None:
            asm.end_entry()  # ptxas spills the addresses of its operands if they are made before this
    if op not in roles[-2:]:
        past = out.first_warp + out.threads // WARP
        asm.emit("bra.uni", skip, guard=asm.fresh("p", "setp.ge.u32", out.warp, past))
    if op.is_ping_pong:
        _separate_warpgroups(out)
    if is_consumer or copies or ops_in(op, sm.PutOp):
        out.block(op.body.block)
    else:
        with out.one_thread():
            out.threads = 1
            out.block(op.body.block)
    if copies and not is_consumer:
        asm.emit("cp.async.wait_all")  # a thread must outlive its copies
    asm.emit("ret")
    asm.mark(skip)


def _separate_warpgroups(out: Emitter) -> None:
    """Each runs the code that follows as if it were the only consumer."""
    asm, out.threads = out.asm, WARPGROUP
    out.warpgroup = asm.fresh("r", "shr.u32", out.warp, 2)
    out.sits_out = asm.fresh("r", "mov.b32", out.warpgroup)
    out.thread = asm.fresh("r", "and.b32", out.thread, WARPGROUP - 1)
    out.warp = asm.fresh("r", "and.b32", out.warp, WARPGROUP // WARP - 1)
    for staging in ops_in(out.stage, sm.StagingOp):
        out[staging.result] = out.own_buffer(staging)


@emit.register
def _owns_tile(op: sm.OwnsTileOp, out: Emitter) -> None:
    out[op.result] = out.asm.fresh("p", "setp.eq.u32", out.sits_out, 0)
    out.asm.emit("xor.b32", out.sits_out, out.sits_out, 1)


@emit.register
def _await_launch(op: sm.AwaitLaunchOp, out: Emitter) -> None:
    out.asm.emit("griddepcontrol.wait")
    out.overlaps = True


@emit.register
def _exit_unless(op: sm.ExitUnlessOp, out: Emitter) -> None:
    out.asm.emit("ret", guard=f"!{out.register(op.condition)}")


@emit.register
def _launch_next(op: sm.LaunchNextOp, out: Emitter) -> None:
    out.asm.emit("griddepcontrol.launch_dependents")


@emit.register
def _barrier(op: sm.BarrierOp, out: Emitter) -> None:
    out.barrier()


@emit.register
def _turn(op: sm.TurnOp, out: Emitter) -> None:
    """Each warpgroup waits at its own barrier, where the other arrives to let it go."""
    asm = out.asm
    out.settle()
    group = out.warpgroup or asm.value("r", "shr.u32", out.warp, 2)
    if op.action.data is sm.Turn.TAKE:
        asm.emit("bar.sync", asm.value("r", "add.u32", group, FIRST_TURN_BARRIER), 2 * WARPGROUP)
    else:
        guard = asm.value("p", "setp.eq.u32", group, 1) if op.action.data is sm.Turn.START else None
        other = asm.value("r", "sub.u32", FIRST_TURN_BARRIER + 1, group)
        asm.emit("bar.arrive", other, 2 * WARPGROUP, guard=guard)
