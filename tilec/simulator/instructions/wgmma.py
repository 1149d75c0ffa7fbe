"""`wgmma`: a warpgroup multiplies a 64 x k matrix by a k x n one, asynchronously.

The product is computed at once. Its registers are then locked, and its reads of shared memory
unknown to every warp, until `wgmma.wait_group` retires it.
"""

from __future__ import annotations

import re

import numpy as np

from tilec.simulator.clocks import GENERIC_PROXY
from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import PRED, U32, U64
from tilec.simulator.instructions import fragments
from tilec.simulator.instructions.fragments import ACCUMULATORS, ELEMENT_BITS
from tilec.simulator.instructions.mma import check_types, stacked_reader
from tilec.simulator.matrices import (
    K_BYTES,
    chunks_of,
    wgmma_matrix,
)
from tilec.simulator.operands import pending_register
from tilec.simulator.program import ALL_LANES, LANES, WARP, Action, Reader
from tilec.simulator.races import Access
from tilec.simulator.syntax import Operand
from tilec.simulator.warpgroup import PendingMma, Warpgroup

_SHAPE = re.compile(r"m64n(\d+)k(\d+)")


def _per_warp(values: np.ndarray, what: str) -> list[int]:
    firsts = values[::WARP]
    if np.count_nonzero(values != firsts.repeat(WARP)):
        raise Fault(f"the lanes of a warp disagree on {what}")
    return firsts.tolist()


def _agent(group: Warpgroup) -> int:
    return group.clocks.first_mma_agent + int(group.threads[0]) // LANES


def _load(group: Warpgroup, offsets: np.ndarray) -> np.ndarray:
    """Each warp reads its row of offsets, or all read the only row."""
    leaders = group.threads[::WARP]
    access = Access(group.instruction, leaders, np.full(len(leaders), _agent(group)), is_async_proxy=True)
    return group.block.shared.load(access, offsets, 16)


def _register_a(decoder: Decoder, operand: Operand, name: str) -> Reader:
    read = stacked_reader(decoder, operand, 4)
    return lambda group: fragments.gather_a(name, read(group))


def _shared_a(decoder: Decoder, operand: Operand, name: str, transposed: bool) -> Reader:
    read = decoder.reader(operand, U64)

    def load(group: Warpgroup) -> np.ndarray:
        descriptors = _per_warp(read(group), "the descriptor of A")
        own_rows = [
            chunks_of(wgmma_matrix(descriptor), 64, 2, transposed).reshape(4, -1)[warp]
            for warp, descriptor in enumerate(descriptors)
        ]
        return fragments.from_chunks(name, _load(group, np.array(own_rows)), transposed).reshape(4, 16, -1)

    return load


def _shared_b(decoder: Decoder, operand: Operand, name: str, columns: int, transposed: bool) -> Reader:
    read = decoder.reader(operand, U64)

    def load(group: Warpgroup) -> np.ndarray:
        descriptors = read(group)
        if np.count_nonzero(descriptors != descriptors[0]):
            raise Fault("the threads of a warpgroup disagree on the descriptor of B")
        offsets = chunks_of(wgmma_matrix(int(descriptors[0])), columns, 2, transposed).reshape(1, -1)
        return fragments.from_chunks(name, _load(group, offsets), transposed).T

    return load


def _stack(group: Warpgroup, slots: tuple[int, ...]) -> np.ndarray:
    """Registers as [register, lane], past the locks that stop other instructions."""
    joined = b"".join([group.registers[slot].tobytes() for slot in slots])
    return np.frombuffer(joined, U32).reshape(-1, LANES)


def _take_common(decoder: Decoder) -> None:
    decoder.require(decoder.architecture.name == "sm_90a", "sm_90a")
    decoder.expect("sync", "aligned")
    decoder.together = LANES


def _require_everyone(lanes: np.ndarray) -> None:
    if lanes is not ALL_LANES:
        raise Fault("all 128 threads of a warpgroup must run this instruction")


def _take_shape(decoder: Decoder, a_type: str) -> int:
    """Returns n."""
    shape = next(filter(None, map(_SHAPE.fullmatch, decoder.modifiers)), None)
    if shape is None:
        raise Fault("`wgmma.mma_async` needs a shape such as .m64n128k16")
    decoder.flag(shape[0])
    columns, depth = int(shape[1]), int(shape[2])
    step = 16 if a_type in ("s8", "u8") and columns > 24 else 8
    if depth * ELEMENT_BITS[a_type] != 8 * K_BYTES or columns % step or not 8 <= columns <= 256:
        raise Fault(f"there is no `wgmma` of .{a_type} with the shape .{shape[0]}")
    return columns


@define("wgmma.mma_async")
def _multiply(decoder: Decoder) -> Action:
    _take_common(decoder)
    d_type = decoder.choice(ACCUMULATORS)
    a_type, b_type = decoder.choice(ELEMENT_BITS), decoder.choice(ELEMENT_BITS)
    check_types(d_type, a_type, b_type)
    columns, saturates = _take_shape(decoder, a_type), decoder.flag("satfinite")

    a_in_registers = isinstance(decoder.operands(4, 8)[1], tuple)
    sign_count = 0 if d_type == "s32" else 2
    transpose_count = 0 if ELEMENT_BITS[a_type] != 16 else 1 if a_in_registers else 2
    d, a, b, keep, *immediates = decoder.operands(4 + sign_count + transpose_count)
    signs = [decoder.integer(operand) for operand in immediates[:sign_count]]
    transposes = [decoder.integer(operand) != 0 for operand in immediates[sign_count:]]
    a_transposed, b_transposed = [False, False, *transposes][-2:]
    if any(abs(sign) != 1 for sign in signs):
        raise Fault("the scales of A and B must be 1 or -1")
    negates = signs.count(-1) == 1

    names = decoder.vector(d, columns // (4 if d_type == "f16" else 2))
    accumulators = tuple(decoder.binder.slot(name, 32) for name in names)
    a_names = decoder.vector(a, 4) if a_in_registers else ()
    operands = tuple(decoder.binder.slot(name, 32) for name in a_names if decoder.binder.register_bits(name))
    load_a = (
        _register_a(decoder, a, a_type) if a_in_registers else _shared_a(decoder, a, a_type, a_transposed)
    )
    load_b, read_keep = _shared_b(decoder, b, b_type, columns, b_transposed), decoder.reader(keep, PRED)

    def multiply(group: Warpgroup, lanes: np.ndarray) -> None:
        _require_everyone(lanes)
        _check_registers(group, accumulators, operands)
        left = load_a(group)
        total = fragments.product(-left if negates else left, load_b(group))
        keeps = _per_warp(read_keep(group), "whether to keep the accumulator")
        if any(keeps):
            before = fragments.gather_accumulator(d_type, _stack(group, accumulators))
            total += before if all(keeps) else np.where(np.array(keeps)[:, None, None], before, 0)
        _issue(group, accumulators, operands, fragments.scatter_accumulator(d_type, total, saturates))

    return multiply


def _check_registers(group: Warpgroup, accumulators: tuple[int, ...], operands: tuple[int, ...]) -> None:
    # Only a chain of `wgmma`s on the very same accumulator needs no wait between them.
    previous = group.unreadable.get(accumulators[0])
    is_chained = previous is not None and previous.accumulators == accumulators
    for slot in () if is_chained else accumulators:
        if slot in group.unwritable:
            raise pending_register(group, slot, "written")

    fenced, hint = group.mmas.fenced_registers, "put `wgmma.fence` before it, after the registers are set"
    if fenced is None:
        raise Fault("missing fence: no `wgmma.fence` comes before the first `wgmma`", hint)
    for slot in operands if is_chained else accumulators + operands:
        if group.registers[slot] is not fenced[slot]:
            name = group.program.register_names[slot]
            raise Fault(f"missing fence: `{name}` has been written since the last `wgmma.fence`", hint)


def _issue(
    group: Warpgroup, accumulators: tuple[int, ...], operands: tuple[int, ...], result: np.ndarray
) -> None:
    fenced = group.mmas.fenced_registers
    assert fenced is not None
    for slot, values in zip(accumulators, result):
        group.registers[slot] = fenced[slot] = values
    # The four warps issue it together, so its end also tells each of them where the others have been.
    clock = group.clocks.release(group.threads)
    clock[GENERIC_PROXY, _agent(group)] = group.clocks.now
    pending = PendingMma(group.instruction, accumulators, operands, clock)
    group.mmas.uncommitted.append(pending)
    group.unreadable.update(dict.fromkeys(accumulators, pending))
    group.unwritable.update(dict.fromkeys(accumulators + operands, pending))


@define("wgmma.fence")
def _fence(decoder: Decoder) -> Action:
    _take_common(decoder)
    decoder.operands(0)

    def fence(group: Warpgroup, lanes: np.ndarray) -> None:
        _require_everyone(lanes)
        group.mmas.fenced_registers = list(group.registers)

    return fence


@define("wgmma.commit_group")
def _commit(decoder: Decoder) -> Action:
    _take_common(decoder)
    decoder.operands(0)

    def commit(group: Warpgroup, lanes: np.ndarray) -> None:
        _require_everyone(lanes)
        group.mmas.committed.append(group.mmas.uncommitted)
        group.mmas.uncommitted = []

    return commit


@define("wgmma.wait_group")
def _wait(decoder: Decoder) -> Action:
    _take_common(decoder)
    still_pending = decoder.integer(decoder.operands(1)[0])

    def wait(group: Warpgroup, lanes: np.ndarray) -> None:
        _require_everyone(lanes)
        while len(group.mmas.committed) > still_pending:
            if finished := group.mmas.committed.pop(0):
                group.clocks.acquire(group.threads, finished[-1].clock)
                for pending in finished:
                    _unlock(group, pending)

    return wait


def _unlock(group: Warpgroup, finished: PendingMma) -> None:
    """Frees the registers that no later `wgmma` has taken over."""
    owns_accumulators = group.unreadable.get(finished.accumulators[0]) is finished
    for slot in finished.operands + (finished.accumulators if owns_accumulators else ()):
        if group.unwritable.get(slot) is finished:
            del group.unwritable[slot]
            group.unreadable.pop(slot, None)
