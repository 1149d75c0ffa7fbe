"""Asynchronous copies: `cp.async`, and the bulk copies of TMA. Data moves at once; see `clocks`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilec.simulator.block import Block
from tilec.simulator.decoder import Decoder, define, nothing
from tilec.simulator.faults import Fault
from tilec.simulator.formats import F32, PRED, S32, U8, U16, U32
from tilec.simulator.instructions.loads import store_shared
from tilec.simulator.instructions.spaces import SPACES, blocks_of, resolve, take_cache_hints
from tilec.simulator.memory import PARAMETER_WINDOW, Memory, check_alignment
from tilec.simulator.program import Action
from tilec.simulator.races import Access
from tilec.simulator.shared import SHARED_BASE, offsets_of
from tilec.simulator.syntax import Address, Operand
from tilec.simulator.tensor_map import MAP_BYTES, Im2colMap, TensorMap, decode_tensor_map, swizzle
from tilec.simulator.warpgroup import Warpgroup, active

_CHUNK = 16  # bulk copies move, and swizzles permute, this many bytes as a unit
_RANKS = ("1d", "2d", "3d", "4d", "5d")


@define("cp.async")
def _copy(decoder: Decoder) -> Action:
    sizes = (4, 8, 16) if decoder.choice(("ca", "cg")) == "ca" else (16,)
    decoder.choice(("shared", "shared::cta"))
    decoder.expect("global")
    policies = take_cache_hints(decoder)
    operands = decoder.operands(3 + policies, 4 + policies)
    destination, source = decoder.address(operands[0]), decoder.address(operands[1])
    size = decoder.shared_access_bytes = decoder.integer(operands[2])
    if size not in sizes:
        raise Fault(f"this form of `cp.async` cannot copy {size} bytes")
    limit = operands[3] if len(operands) == 4 + policies else str(size)
    is_skip_flag = isinstance(limit, str) and decoder.binder.register_bits(limit.lstrip("!")) == 1
    read_limit = decoder.reader(limit, PRED if is_skip_flag else U32)

    def copy(group: Warpgroup, lanes: np.ndarray) -> None:
        group.require_waited(lanes, read=active(source(group), lanes))
        limits = active(read_limit(group), lanes)
        lengths = np.where(limits, 0, size) if is_skip_flag else limits
        data = _load_prefixes(group.cluster.launch.memory, active(source(group), lanes), lengths, size)
        threads = active(group.threads, lanes)
        access = Access(group.instruction, threads, threads + group.clocks.first_copy_agent)
        store_shared(group, access, "shared", active(destination(group), lanes), data)

    return copy


def _load_prefixes(memory: Memory, addresses: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """Rows of `size` bytes, of which only the first `lengths` are read and the rest are zero."""
    whole = lengths == size
    if whole.all():
        return memory.load(addresses, size)
    if lengths.max() > size:
        raise Fault(f"the source size {lengths.max()} is more than the {size} bytes that are copied")
    check_alignment(addresses[lengths > 0], size, "global")
    data = np.zeros((len(addresses), size), U8)
    wanted = np.arange(size) < lengths[:, None]
    if wanted.any():
        data[wanted] = memory.load((addresses[:, None] + np.arange(size))[wanted], 1)[:, 0]
    return data


@define("cp.async.commit_group", "cp.async.bulk.commit_group")
def _commit(decoder: Decoder) -> Action:
    decoder.operands(0)
    if "bulk" not in decoder.instruction.modifiers:
        return lambda group, lanes: group.copy_groups.commit(lanes, group.clocks.now)
    decoder.require_hopper()
    return lambda group, lanes: group.bulk_groups.commit(lanes, group.clocks.now)


@define("cp.async.wait_group", "cp.async.wait_all")
def _wait(decoder: Decoder) -> Action:
    commits_first = decoder.instruction.modifiers[1] == "wait_all"
    operands = decoder.operands(0 if commits_first else 1)
    still_pending = decoder.integer(operands[0]) if operands else 0

    def wait(group: Warpgroup, lanes: np.ndarray) -> None:
        if commits_first:
            group.copy_groups.commit(lanes, group.clocks.now)
        threads, until = active(group.threads, lanes), group.copy_groups.complete_until(still_pending)
        group.clocks.learn(threads, threads + group.clocks.first_copy_agent, active(until, lanes))

    return wait


@define("cp.async.bulk.wait_group")
def _wait_bulk(decoder: Decoder) -> Action:
    decoder.require_hopper()
    decoder.flag("read")
    still_pending = decoder.integer(decoder.operands(1)[0])

    def wait(group: Warpgroup, lanes: np.ndarray) -> None:
        threads, until = active(group.threads, lanes), group.bulk_groups.complete_until(still_pending)
        group.clocks.learn(threads, (threads >> 5) + group.clocks.first_bulk_agent, active(until, lanes))

    return wait


class _Box:
    """The global side of a tensor copy."""

    alignment = 128  # of the shared side

    def __init__(self, memory: Memory, tensor_map: TensorMap, corner: Sequence[int]) -> None:
        self.memory, self.tensor_map, self.corner = memory, tensor_map, corner
        self.size, self.swizzle_bytes = tensor_map.box_bytes, tensor_map.swizzle_bytes
        self.address = tensor_map.address

    def read(self) -> np.ndarray:
        return self.tensor_map.read_box(self.memory, self.corner)

    def write(self, data: np.ndarray) -> None:
        self.tensor_map.write_box(self.memory, self.corner, data)


class _Pixels(_Box):
    """The global side of a tensor copy in the im2col mode."""

    def __init__(
        self, memory: Memory, pixels: Im2colMap, base: Sequence[int], offsets: Sequence[int]
    ) -> None:
        super().__init__(memory, pixels, base)
        self.pixels, self.offsets = pixels, offsets

    def read(self) -> np.ndarray:
        return self.pixels.read_pixels(self.memory, self.corner, self.offsets)

    def write(self, data: np.ndarray) -> None:
        self.pixels.write_pixels(self.memory, self.corner, data)


class _Span:
    """The global side of a plain bulk copy."""

    alignment = _CHUNK
    swizzle_bytes = 0

    def __init__(self, memory: Memory, address: int, size: int) -> None:
        if size == 0 or size % _CHUNK:
            raise Fault(f"a bulk copy must move a positive multiple of 16 bytes, not {size}")
        check_alignment(np.array([address]), _CHUNK, "global")
        self.buffer, self.address, self.size = memory.nearest(address), address, size

    def read(self) -> np.ndarray:
        return self.buffer.span(self.address, self.size, writing=False).copy()

    def write(self, data: np.ndarray) -> None:
        self.buffer.span(self.address, self.size, writing=True)[:] = data


_GlobalSide = Callable[[Warpgroup, int], _Box | _Span]  # for a lane


def _box_of(decoder: Decoder, operand: Operand, rank: int, offsets: Sequence[str] | None) -> _GlobalSide:
    """`offsets` are those of the im2col mode; a store in that mode has an empty list."""
    if not isinstance(operand, Address) or len(operand.coordinates) != rank:
        raise Fault(f"a tensor copy of rank {rank} needs a tensor map and {rank} coordinates")
    address = decoder.address(operand)
    coordinates = [decoder.reader(name, S32) for name in operand.coordinates]
    read_offsets = [decoder.reader(name, U16) for name in offsets or ()]

    def box(group: Warpgroup, lane: int) -> _Box:
        launch, generic = group.cluster.launch, address(group)[lane : lane + 1]
        check_alignment(generic, 64, "tensor map's")
        space, (start,) = resolve("generic", generic)
        if space == "param":
            encoded = launch.parameters.span(int(start) + PARAMETER_WINDOW, MAP_BYTES, writing=False)
        else:
            encoded = launch.memory.nearest(int(start)).span(int(start), MAP_BYTES, writing=False)
        corner = [int(read(group)[lane]) for read in coordinates]
        tensor_map = decode_tensor_map(encoded.tobytes())
        if isinstance(tensor_map, Im2colMap) != (offsets is not None):
            raise Fault("the copy and its tensor map must both be for the im2col mode, or neither")
        if isinstance(tensor_map, Im2colMap):
            return _Pixels(
                launch.memory, tensor_map, corner, [int(read(group)[lane]) for read in read_offsets]
            )
        return _Box(launch.memory, tensor_map, corner)

    return box


def _span_of(decoder: Decoder, operand: Operand, size: Operand) -> _GlobalSide:
    address, read_size = decoder.address(operand), decoder.reader(size, U32)

    def span(group: Warpgroup, lane: int) -> _Span:
        return _Span(group.cluster.launch.memory, int(address(group)[lane]), int(read_size(group)[lane]))

    return span


def _chunk_offsets(address: np.ndarray, other_side: _Box | _Span) -> np.ndarray:
    """One row, with the place in shared memory of each chunk in turn."""
    start = offsets_of(address) + SHARED_BASE
    check_alignment(start - SHARED_BASE, other_side.alignment, "shared")
    return (
        swizzle(start[:, None] + np.arange(0, other_side.size, _CHUNK), other_side.swizzle_bytes)
        - SHARED_BASE
    )


@define("cp.async.bulk")
def _bulk_copy(decoder: Decoder) -> Action:
    decoder.require_hopper()
    rank = int(decoder.choice(_RANKS)[0]) if decoder.flag("tensor") else 0
    decoder.flag("tile")
    target = SPACES[decoder.choice(("global", "shared::cta", "shared::cluster"))]
    is_store = target == "global"
    decoder.choice(("shared::cta",) if is_store else ("global",))
    decoder.choice(("bulk_group",) if is_store else ("mbarrier::complete_tx::bytes",))
    multicasts = target == "cluster" and decoder.flag("multicast::cluster")
    is_im2col = rank >= 3 and decoder.flag("im2col_no_offs" if is_store else "im2col")
    count = 2 + (rank == 0) + (not is_store) * (1 + is_im2col) + multicasts + take_cache_hints(decoder)
    destination, source, *rest = decoder.operands(count)
    offsets = None if not is_im2col else () if is_store else decoder.vector(rest.pop(1), rank - 2)
    in_global, in_shared = (destination, source) if is_store else (source, destination)
    global_side = (
        _box_of(decoder, in_global, rank, offsets) if rank else _span_of(decoder, in_global, rest.pop(0))
    )
    if is_store:
        return _bulk_store(decoder, global_side, in_shared)
    return _bulk_load(decoder, global_side, target, in_shared, rest[0], rest[1] if multicasts else None)


@define("cp.reduce.async.bulk")
def _bulk_reduction(decoder: Decoder) -> Action:
    """Only the sum of a box, whose tensor map is for f32."""
    decoder.require_hopper()
    for modifier in ("tensor", "global", "shared::cta", "add", "bulk_group"):
        decoder.expect(modifier)
    rank = int(decoder.choice(_RANKS)[0])
    destination, source = decoder.operands(2)
    return _bulk_store(decoder, _box_of(decoder, destination, rank, None), source, adds=True)


def _bulk_store(decoder: Decoder, global_side: _GlobalSide, source: Operand, adds: bool = False) -> Action:
    read_address = decoder.address(source)

    def store(group: Warpgroup, lanes: np.ndarray) -> None:
        group.require_waited(lanes)
        for lane in np.flatnonzero(lanes).tolist():
            target, address = global_side(group, lane), read_address(group)[lane : lane + 1]
            ((block, _),) = blocks_of(group, "shared", address)
            thread = group.threads[lane : lane + 1]
            agent = (thread >> 5) + group.clocks.first_bulk_agent
            access = Access(group.instruction, thread, agent, is_async_proxy=True)
            data = block.shared.load(access, _chunk_offsets(address, target), _CHUNK)[0]
            target.write((target.read().view(F32) + data.ravel().view(F32)).view(U8) if adds else data)
            block.last_bulk_stores[int(agent[0])] = group.clocks.now

    return store


def _bulk_load(
    decoder: Decoder,
    global_side: _GlobalSide,
    space: str,
    destination: Operand,
    signal: Operand,
    multicast: Operand | None,
) -> Action:
    read_address, read_signal = decoder.address(destination), decoder.address(signal)
    read_ranks = decoder.binder.narrowing_reader(multicast, U16) if multicast else None

    def receivers(group: Warpgroup, lane: int, address: np.ndarray, signal: np.ndarray) -> list[Block]:
        if read_ranks:
            return group.cluster.blocks_in_mask(int(read_ranks(group)[lane]))
        blocks = [block for block, _ in blocks_of(group, space, np.concatenate([address, signal]))]
        if len(blocks) > 1:
            raise Fault("the destination of a bulk load and its mbarrier are in different blocks")
        return blocks

    def load(group: Warpgroup, lanes: np.ndarray) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            source, one = global_side(group, lane), slice(lane, lane + 1)
            group.require_waited(lanes, read=[source.address])
            thread, address, signal = group.threads[one], read_address(group)[one], read_signal(group)[one]
            data, offsets = source.read(), _chunk_offsets(address, source)
            for block in receivers(group, lane, address, signal):
                barrier = block.mbarrier(int(offsets_of(signal)[0]), thread)
                access = Access(group.instruction, thread, np.array([barrier.agent]), is_async_proxy=True)
                block.shared.store(access, offsets, _CHUNK, data)
                barrier.receive(source.size, thread)

    return load


@define("cp.async.bulk.prefetch")
def _prefetch(decoder: Decoder) -> Action:
    decoder.require_hopper()
    is_tensor = decoder.flag("tensor")
    decoder.ignore(("L2", "global", "tile", *_RANKS))
    decoder.operands(2 - is_tensor + take_cache_hints(decoder))
    return nothing
