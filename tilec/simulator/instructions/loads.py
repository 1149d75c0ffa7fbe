"""Loads and stores, of registers and of 8x8 matrices."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import INTEGERS, STORAGE, U8, U16, U32
from tilec.simulator.instructions.spaces import (
    SCOPES,
    blocks_of,
    mbarriers_of,
    resolve,
    take_cache_hints,
    take_space,
)
from tilec.simulator.memory import PARAMETER_WINDOW
from tilec.simulator.program import LANE_INDEX, WARP, Action, Reader
from tilec.simulator.races import Access
from tilec.simulator.shared import offsets_of
from tilec.simulator.syntax import Operand
from tilec.simulator.warpgroup import Warpgroup, active, require_whole_warps, spread

_TYPES = (*INTEGERS, "f32", "f64")
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release")
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")


def load_bytes(
    group: Warpgroup, lanes: np.ndarray, space: str, addresses: np.ndarray, size: int
) -> np.ndarray:
    """A row of bytes for each active lane, given its address."""
    space, addresses = resolve(space, addresses)
    if space == "global":
        group.require_waited(lanes, read=addresses)
        data = group.cluster.launch.memory.load(addresses, size)
        if races := group.cluster.launch.races:
            races.load(group, active(group.threads, lanes), addresses, size)
        return data
    if space == "param":
        return group.cluster.launch.parameters.load(addresses + PARAMETER_WINDOW, size)
    data, access = np.empty((len(addresses), size), U8), group.access(lanes)
    for block, chosen in blocks_of(group, space, addresses):
        data[chosen] = block.shared.load(access.rows(chosen), offsets_of(addresses[chosen]), size)
    return data


def store_shared(
    group: Warpgroup, access: Access, space: str, addresses: np.ndarray, data: np.ndarray
) -> None:
    for block, chosen in blocks_of(group, space, addresses):
        block.shared.store(access.rows(chosen), offsets_of(addresses[chosen]), data.shape[1], data[chosen])


def _take_form(decoder: Decoder) -> tuple[str, np.dtype, int, int]:
    """The space, element type, vector length and operand count of an `ld` or an `st`."""
    space = take_space(decoder)
    decoder.option(_ORDERINGS)
    decoder.option(SCOPES)
    decoder.ignore(_CACHE_OPERATORS)
    length = int((decoder.option(("v2", "v4", "v8")) or "v1")[1])
    dtype = STORAGE[decoder.choice(_TYPES)]
    if length * dtype.itemsize > 16:
        raise Fault("a vector access may have at most 16 bytes")
    if space not in ("global", "param"):
        decoder.shared_access_bytes = length * dtype.itemsize
    return space, dtype, length, 2 + take_cache_hints(decoder)


@define("ld")
def _load(decoder: Decoder) -> Action:
    space, dtype, length, count = _take_form(decoder)
    destination, source = decoder.operands(count)[:2]
    writes = [decoder.binder.widening_writer(name, dtype) for name in decoder.vector(destination, length)]
    address = decoder.address(source)

    def load(group: Warpgroup, lanes: np.ndarray) -> None:
        data = load_bytes(group, lanes, space, active(address(group), lanes), length * dtype.itemsize)
        for write, values in zip(writes, spread(data.view(dtype), lanes).T.copy()):
            write(group, lanes, values)

    return load


def _data_reader(decoder: Decoder, source: Operand, dtype: np.dtype, length: int) -> Reader:
    """Reads a row of bytes for each lane."""
    reads = [decoder.binder.narrowing_reader(name, dtype) for name in decoder.vector(source, length)]
    return lambda group: np.array([read(group) for read in reads]).T.copy().view(U8)


@define("st")
def _store(decoder: Decoder) -> Action:
    declared_space, dtype, length, count = _take_form(decoder)
    destination, source = decoder.operands(count)[:2]
    read_data, address = _data_reader(decoder, source, dtype, length), decoder.address(destination)

    def store(group: Warpgroup, lanes: np.ndarray) -> None:
        data = active(read_data(group), lanes)
        space, addresses = resolve(declared_space, active(address(group), lanes))
        if space == "global":
            group.require_waited(lanes)
            group.cluster.launch.memory.store(addresses, data)
            if races := group.cluster.launch.races:
                races.store(group, active(group.threads, lanes), addresses, data.shape[1])
        else:
            store_shared(group, group.access(lanes), space, addresses, data)

    return store


@define("st.async")
def _store_and_signal(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.expect("mbarrier::complete_tx::bytes")
    declared_space, dtype, length, _ = _take_form(decoder)
    destination, source, signal = decoder.operands(3)
    read_data = _data_reader(decoder, source, dtype, length)
    address, signal_address = decoder.address(destination), decoder.address(signal)

    def store(group: Warpgroup, lanes: np.ndarray) -> None:
        space, addresses = resolve(declared_space, active(address(group), lanes))
        threads, data = active(group.threads, lanes), active(read_data(group), lanes)
        signals = active(signal_address(group), lanes)
        for barrier, chosen in mbarriers_of(group, declared_space, signals, threads):
            access = Access(group.instruction, threads[chosen], np.full_like(threads[chosen], barrier.agent))
            store_shared(group, access, space, addresses[chosen], data[chosen])
            barrier.receive(data[chosen].size, threads[chosen])

    return store


def _take_matrix_form(decoder: Decoder) -> tuple[str, int, tuple[int, ...]]:
    """The space, the number of matrices, and the axes that go between [warp, matrix] and registers."""
    decoder.expect("sync", "aligned", "m8n8", "b16")
    decoder.together = WARP
    count = int(decoder.choice(("x1", "x2", "x4"))[1])
    axes = (1, 0, 3, 2) if decoder.flag("trans") else (1, 0, 2, 3)
    return take_space(decoder, ("shared", "shared::cta")), count, axes


# Lane 8m + r gives the address of row r of matrix m. Lane 4r + q holds elements 2q and 2q + 1 of each row r.
@define("ldmatrix")
def _load_matrices(decoder: Decoder) -> Action:
    space, count, axes = _take_matrix_form(decoder)
    destination, source = decoder.operands(2)
    writes = [decoder.writer(name, U32) for name in decoder.vector(destination, count)]
    address, gives_row = decoder.address(source), 8 * count > LANE_INDEX % WARP

    def load(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        row_lanes = lanes if count == 4 else lanes & gives_row
        rows = load_bytes(group, row_lanes, space, active(address(group), row_lanes), 16)
        # Every lane has its part of every row, so every lane knows that the reads are over.
        group.clocks.synchronise_warps(active(group.threads, lanes))
        by_register = rows.view(U16).reshape(-1, count, 8, 8).transpose(axes)
        for write, values in zip(writes, np.ascontiguousarray(by_register).view(U32).reshape(count, -1)):
            write(group, lanes, spread(values, lanes))

    return load


@define("stmatrix")
def _store_matrices(decoder: Decoder) -> Action:
    decoder.require_hopper()
    declared_space, count, axes = _take_matrix_form(decoder)
    destination, source = decoder.operands(2)
    reads = [decoder.reader(name, U32) for name in decoder.vector(source, count)]
    address, gives_row = decoder.address(destination), 8 * count > LANE_INDEX % WARP

    def store(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        by_register = np.array([active(read(group), lanes) for read in reads]).view(U16)
        matrices = by_register.reshape(count, -1, 8, 8).transpose(axes)
        rows = np.ascontiguousarray(matrices).view(U8).reshape(-1, 16)
        row_lanes = lanes if count == 4 else lanes & gives_row
        space, addresses = resolve(declared_space, active(address(group), row_lanes))
        store_shared(group, group.access(row_lanes), space, addresses, rows)

    return store


@define("movmatrix")
def _move_matrix(decoder: Decoder) -> Action:
    decoder.expect("sync", "aligned", "m8n8", "trans", "b16")
    decoder.together = WARP
    destination, source = decoder.operands(2)
    write, read = decoder.writer(destination, U32), decoder.reader(source, U32)

    def transpose(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        matrices = np.array(active(read(group), lanes)).view(U16).reshape(-1, 8, 8).swapaxes(1, 2)
        write(group, lanes, spread(np.ascontiguousarray(matrices).view(U32).reshape(-1), lanes))

    return transpose
