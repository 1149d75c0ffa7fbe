"""The `mbarrier` instructions."""

from __future__ import annotations

import numpy as np

from tilec.simulator.barriers import MBarrier
from tilec.simulator.clocks import GENERIC_PROXY
from tilec.simulator.decoder import Decoder, define
from tilec.simulator.formats import PRED, U32, U64
from tilec.simulator.instructions.barriers import released
from tilec.simulator.instructions.spaces import SHARED_SPACES, blocks_of, mbarriers_of, resolve, take_space
from tilec.simulator.memory import partition
from tilec.simulator.operands import constant
from tilec.simulator.program import Action, Strand, Wait, Writer
from tilec.simulator.shared import offsets_of
from tilec.simulator.warpgroup import Warpgroup, active, spread

_OWN_SPACES = ("shared", "shared::cta")


def _take_space(decoder: Decoder, choices: tuple[str, ...]) -> str:
    decoder.expect("b64")
    space = take_space(decoder, choices)
    decoder.option(("cta", "cluster"))
    return space


@define("mbarrier.init")
def _initialise(decoder: Decoder) -> Action:
    declared_space = _take_space(decoder, _OWN_SPACES)
    destination, count = decoder.operands(2)
    address, read_count = decoder.address(destination), decoder.reader(count, U32)

    def initialise(group: Warpgroup, lanes: np.ndarray) -> None:
        space, addresses = resolve(declared_space, address(group)[lanes])
        block = blocks_of(group, space, addresses)[0][0]
        for offset, count, thread in zip(
            offsets_of(addresses), read_count(group)[lanes], group.threads[lanes]
        ):
            block.initialise_mbarrier(int(offset), int(count), int(thread), group.instruction)

    return initialise


@define("mbarrier.inval")
def _invalidate(decoder: Decoder) -> Action:
    space, address = _take_space(decoder, _OWN_SPACES), decoder.address(decoder.operands(1)[0])

    def invalidate(group: Warpgroup, lanes: np.ndarray) -> None:
        for barrier, _ in mbarriers_of(group, space, address(group)[lanes], group.threads[lanes]):
            group.block.invalidate_mbarrier(barrier)

    return invalidate


@define("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(decoder: Decoder) -> Action:
    space = _take_space(decoder, SHARED_SPACES)
    drops = decoder.instruction.modifiers[0] == "arrive_drop"
    expects_bytes = decoder.option(("expect_tx", "noComplete")) == "expect_tx"
    if expects_bytes:
        decoder.require_hopper()
    is_relaxed = decoder.option(("release", "relaxed")) == "relaxed"
    state, destination, *amount = decoder.operands(3) if expects_bytes else decoder.operands(2, 3)
    write_state, address = decoder.writer(state, U64), decoder.address(destination)
    read_amount = decoder.reader(amount[0] if amount else "1", U32)

    def arrive(group: Warpgroup, lanes: np.ndarray) -> None:
        threads, amounts = active(group.threads, lanes), active(read_amount(group), lanes)
        phases = np.zeros(len(threads), U64)
        for barrier, chosen in mbarriers_of(group, space, active(address(group), lanes), threads):
            phases[chosen] = barrier.phase
            if not is_relaxed and not group.block.owns(barrier):
                barrier.note_visitors(threads[chosen], group.instruction)
            barrier.publish(released(group, threads[chosen], is_relaxed))
            total = int(amounts[chosen].sum())
            count = len(threads[chosen]) if expects_bytes else total
            if expects_bytes:
                barrier.expect_bytes(total)
            if drops:
                barrier.count -= count
            barrier.arrive(count)
        write_state(group, lanes, spread(phases, lanes))

    return arrive


@define("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.flag("relaxed")
    space = _take_space(decoder, SHARED_SPACES)
    sign = 1 if decoder.instruction.modifiers[0] == "expect_tx" else -1
    destination, amount = decoder.operands(2)
    address, read_amount = decoder.address(destination), decoder.reader(amount, U32)

    def count(group: Warpgroup, lanes: np.ndarray) -> None:
        amounts = read_amount(group)[lanes]
        for barrier, chosen in mbarriers_of(group, space, address(group)[lanes], group.threads[lanes]):
            barrier.expect_bytes(sign * int(amounts[chosen].sum()))

    return count


@define("cp.async.mbarrier.arrive")
def _arrive_after_copies(decoder: Decoder) -> Action:
    space, address = _take_space(decoder, _OWN_SPACES), decoder.address(decoder.operands(1)[0])
    counts = decoder.flag("noinc")  # otherwise the barrier expects one more arrival, and gets it

    def arrive(group: Warpgroup, lanes: np.ndarray) -> None:
        clocks, threads = group.clocks, active(group.threads, lanes)
        for barrier, chosen in mbarriers_of(group, space, active(address(group), lanes), threads):
            clock = clocks.release(threads[chosen])
            # It vouches for the copies, and not for the thread's ordinary stores.
            clock[GENERIC_PROXY, threads[chosen]] = clocks.known[
                threads[chosen] >> 5, GENERIC_PROXY, threads[chosen]
            ]
            clock[GENERIC_PROXY, clocks.first_copy_agent + threads[chosen]] = clocks.now
            barrier.publish(clock)
            if counts:
                barrier.arrive(len(threads[chosen]))

    return arrive


@define("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(decoder: Decoder) -> Action:
    """Both suspend until the phase is over, and fail only when no thread could otherwise go on."""
    if decoder.instruction.modifiers[0] == "try_wait":
        decoder.require_hopper()
    space = _take_space(decoder, _OWN_SPACES)
    decoder.option(("acquire", "relaxed"))
    destination, source, phase = decoder.operands(3, 4)[:3]
    write, address = decoder.writer(destination, PRED), decoder.address(source)
    read_phase = decoder.reader(phase, U32 if decoder.flag("parity") else U64)

    def wait(group: Warpgroup, lanes: np.ndarray) -> list[Strand]:
        addresses, waiting = address(group), []
        keys = addresses * 2 + (read_phase(group) & 1).astype(np.int64)
        for key, chosen in partition(active(keys, lanes)):
            members = lanes if isinstance(chosen, slice) else lanes & (keys == key)
            threads = active(group.threads, members)
            ((barrier, _),) = mbarriers_of(group, space, active(addresses, members), threads)
            waiting.append(Strand(group.pc, members, _phase_wait(group, members, barrier, key & 1, write)))
        return waiting

    return wait


def _phase_wait(group: Warpgroup, lanes: np.ndarray, barrier: MBarrier, parity: int, write: Writer) -> Wait:
    def succeed() -> None:
        group.clocks.acquire(active(group.threads, lanes), barrier.released)
        write(group, lanes, constant(1, PRED))

    return Wait(
        is_over=lambda: barrier.has_passed(parity),
        finish=succeed,
        describe=lambda: f"parity {parity} of {barrier.describe()}",
        time_out=lambda: write(group, lanes, constant(0, PRED)),
    )
