"""The `tcgen05` instructions that allocate tensor memory, move it to and from registers, and fence it."""

from __future__ import annotations

import functools

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import U8, U32
from tilec.simulator.instructions.barriers import release_by_fence
from tilec.simulator.instructions.loads import store_shared
from tilec.simulator.instructions.mma import stacked_reader
from tilec.simulator.instructions.spaces import resolve, take_space
from tilec.simulator.program import LANES, WARP, Action, Reader, Strand, Wait
from tilec.simulator.races import Access
from tilec.simulator.syntax import Address, Operand
from tilec.simulator.tensor_memory import warp_region
from tilec.simulator.warpgroup import Warpgroup, active, each_warp, require_whole_warps

# For each shape of `ld` and `st`: its lanes, and its columns in one repeat.
_SHAPES = {"32x32b": (32, 1), "16x64b": (16, 2), "16x128b": (16, 4), "16x256b": (16, 8)}
_REPEATS = [f"x{1 << power}" for power in range(8)]
_MOST_REGISTERS = 128


def require_tensor_memory(decoder: Decoder) -> None:
    decoder.require(decoder.architecture.has_tensor_memory, "sm_100a")


def take_block_group(decoder: Decoder) -> None:
    require_tensor_memory(decoder)
    decoder.expect("cta_group::1")


def tensor_address(decoder: Decoder, operand: Operand) -> Reader:
    if not isinstance(operand, Address) or decoder.binder.register_bits(operand.base) != 32:
        raise Fault("an address in tensor memory must be a 32-bit register in brackets")
    return decoder.address(operand)


def _take_collective(decoder: Decoder) -> None:
    require_tensor_memory(decoder)
    decoder.expect("sync", "aligned")
    decoder.together = WARP


def _whole_warps(lanes: np.ndarray) -> list[tuple[int, np.ndarray]]:
    require_whole_warps(lanes)
    return each_warp(lanes)


def _agreed(values: np.ndarray, what: str) -> int:
    if np.count_nonzero(values != values[0]):
        raise Fault(f"the lanes of a warp disagree on {what}")
    return int(values[0])


@define("tcgen05.alloc")
def _allocate(decoder: Decoder) -> Action:
    take_block_group(decoder)
    _take_collective(decoder)
    declared_space = take_space(decoder, ("shared::cta",))
    decoder.expect("b32")
    decoder.shared_access_bytes = 4
    destination, count = decoder.operands(2)
    read_address, read_count = decoder.address(destination), decoder.reader(count, U32)

    def wait_for_room(group: Warpgroup, members: np.ndarray) -> Wait:
        memory, leader = group.block.tensor_memory, group.threads[members][:1]
        columns = _agreed(read_count(group)[members], "the number of columns")
        address = _agreed(read_address(group)[members], "where the address goes")
        memory.request(columns)

        def allocate() -> None:
            start = np.array([[memory.allocate(columns, group.instruction)]], U32)
            space, addresses = resolve(declared_space, np.array([address]))
            store_shared(group, Access(group.instruction, leader, leader), space, addresses, start.view(U8))
            group.clocks.synchronise_warps(leader)  # its own warp may read the address at once

        return Wait(
            lambda: bool(memory.room_for(columns)), allocate, lambda: f"{columns} columns of tensor memory"
        )

    return lambda group, lanes: [
        Strand(group.pc, members, wait_for_room(group, members)) for _, members in _whole_warps(lanes)
    ]


@define("tcgen05.dealloc")
def _free(decoder: Decoder) -> Action:
    take_block_group(decoder)
    _take_collective(decoder)
    decoder.expect("b32")
    read_address, read_count = (decoder.reader(operand, U32) for operand in decoder.operands(2))

    def free(group: Warpgroup, lanes: np.ndarray) -> None:
        memory = group.block.tensor_memory
        for _, members in _whole_warps(lanes):
            access = memory.races.transfer(group.instruction, group.threads[members], "st")
            address = _agreed(read_address(group)[members], "the address in tensor memory")
            memory.free(access, address, _agreed(read_count(group)[members], "the number of columns"))

    return free


@define("tcgen05.relinquish_alloc_permit")
def _relinquish(decoder: Decoder) -> Action:
    take_block_group(decoder)
    _take_collective(decoder)
    decoder.operands(0)

    def relinquish(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        group.block.tensor_memory.may_allocate = False

    return relinquish


@functools.cache
def _fragment(shape: str, registers: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column, counted from the address, of each [register, thread of a warp]."""
    register, thread = np.indices((registers, WARP))
    row, quad = np.divmod(thread, 4)
    return {
        "32x32b": (thread, register),
        "16x64b": (row + quad % 2 * 8, quad // 2 + register * 2),
        "16x128b": (row + register % 2 * 8, quad + register // 2 * 4),
        "16x256b": (row + register // 2 % 2 * 8, quad * 2 + register % 2 + register // 4 * 8),
    }[shape]


def _take_shape(decoder: Decoder) -> tuple[tuple[int, int], tuple[np.ndarray, np.ndarray]]:
    """The lanes and columns that a warp moves, and its `_fragment`."""
    _take_collective(decoder)
    decoder.expect("b32")
    shape, repeats = decoder.choice(_SHAPES), int(decoder.choice(_REPEATS)[1:])
    lanes, columns = _SHAPES[shape]
    registers = lanes * columns * repeats // WARP
    if registers > _MOST_REGISTERS:
        raise Fault(f"there is no .{shape}.x{repeats}: a thread moves {_MOST_REGISTERS} registers at most")
    return (lanes, columns * repeats), _fragment(shape, registers)


@define("tcgen05.ld")
def _load(decoder: Decoder) -> Action:
    """The registers are not locked: the manual has the hardware respect a true dependency on them."""
    extent, fragment = _take_shape(decoder)
    destination, source = decoder.operands(2)
    writes = [decoder.writer(name, U32) for name in decoder.vector(destination, len(fragment[0]))]
    read_address = tensor_address(decoder, source)

    def load(group: Warpgroup, lanes: np.ndarray) -> None:
        memory, registers = group.block.tensor_memory, np.zeros((len(writes), LANES), U32)
        for warp, members in _whole_warps(lanes):
            address = _agreed(read_address(group)[members], "the address in tensor memory")
            access = memory.races.transfer(group.instruction, group.threads[members], "ld")
            cells = memory.load(access, warp_region(address, warp, *extent))
            registers[:, warp * WARP :][:, :WARP] = cells[fragment]
        for write, values in zip(writes, registers):
            write(group, lanes, values)

    return load


@define("tcgen05.st")
def _store(decoder: Decoder) -> Action:
    extent, fragment = _take_shape(decoder)
    destination, source = decoder.operands(2)
    read_address = tensor_address(decoder, destination)
    read = stacked_reader(decoder, source, len(fragment[0]))

    def store(group: Warpgroup, lanes: np.ndarray) -> None:
        memory, registers, cells = group.block.tensor_memory, read(group), np.empty(extent, U32)
        for warp, members in _whole_warps(lanes):
            address = _agreed(read_address(group)[members], "the address in tensor memory")
            access = memory.races.transfer(group.instruction, group.threads[members], "st")
            cells[fragment] = registers[:, members]
            memory.store(access, warp_region(address, warp, *extent), cells)

    return store


@define("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(decoder: Decoder) -> Action:
    _take_collective(decoder)
    decoder.operands(0)
    direction = decoder.instruction.modifiers[0].removeprefix("wait::")

    def wait(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        group.block.tensor_memory.races.wait(active(group.threads, lanes), direction)

    return wait


@define("tcgen05.fence::before_thread_sync")
def _fence_before(decoder: Decoder) -> Action:
    require_tensor_memory(decoder)
    decoder.operands(0)

    def fence(group: Warpgroup, lanes: np.ndarray) -> None:
        release_by_fence(group, group.block.tensor_memory.races.fence_before(active(group.threads, lanes)))

    return fence


@define("tcgen05.fence::after_thread_sync")
def _fence_after(decoder: Decoder) -> Action:
    require_tensor_memory(decoder)
    decoder.operands(0)
    return lambda group, lanes: group.block.tensor_memory.races.fence_after(active(group.threads, lanes))
