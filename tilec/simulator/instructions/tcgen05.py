"""The `tcgen05` instructions that one thread issues: MMAs, copies into tensor memory, and commits.

The work is done at once. No warp knows that it is over until it has waited on a commit's mbarrier.
"""

from __future__ import annotations

import numpy as np

from tilec.simulator.clocks import AGENT_MASK
from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import F32, F64, FLOATS, PRED, S32, U8, U16, U32, U64, decode_ue8m0
from tilec.simulator.instruction_descriptor import (
    KINDS,
    SCALES_PER_ROW,
    Factor,
    InstructionDescriptor,
    decode_descriptor,
)
from tilec.simulator.instructions import fragments
from tilec.simulator.instructions.spaces import mbarriers_of, take_space
from tilec.simulator.instructions.tensor_memory import take_block_group, tensor_address
from tilec.simulator.matrices import CHUNK, K_BYTES, chunks_of, k_major_chunks, tcgen05_matrix
from tilec.simulator.program import LANES, WARP, Action
from tilec.simulator.races import Access
from tilec.simulator.syntax import Address
from tilec.simulator.tensor_memory import matrix_region
from tilec.simulator.tensor_races import Chain, TensorAccess
from tilec.simulator.warpgroup import Warpgroup

# For each shape of `cp`: the rows that it reads, and their bytes.
_COPY_SHAPES = {"128x256b": (128, 32), "128x128b": (128, 16), "32x128b": (32, 16)}


def _load_shared(group: Warpgroup, access: TensorAccess, offsets: np.ndarray) -> np.ndarray:
    agent = np.array([access.stamp & AGENT_MASK])
    reader = Access(group.instruction, access.threads, agent, is_async_proxy=True)
    return group.block.shared.load(reader, offsets.reshape(1, -1), CHUNK)


def _shared_factor(group: Warpgroup, access: TensorAccess, factor: Factor, descriptor: int) -> np.ndarray:
    """As a matrix [m or n, k]."""
    element_bytes = fragments.ELEMENT_BITS.get(factor.type, 8) // 8  # a byte holds a pair of e2m1
    offsets = chunks_of(tcgen05_matrix(descriptor), factor.rows, element_bytes, factor.is_transposed)
    return fragments.from_chunks(factor.type, _load_shared(group, access, offsets), factor.is_transposed)


def _tensor_factor(group: Warpgroup, access: TensorAccess, factor: Factor, address: int) -> np.ndarray:
    if factor.is_transposed:
        raise Fault("invalid descriptor: an A in tensor memory cannot be transposed")
    cells = group.block.tensor_memory.load(access, matrix_region(address, factor.rows, K_BYTES // 4))
    return fragments.elements(factor.type, cells.view(U8))


def _scale_bytes(
    group: Warpgroup, access: TensorAccess, factor: Factor, address: int, count: int, alignment: int
) -> np.ndarray:
    """As [row, count]. Row r is in lane r % 32 of column r // 32, in the lanes of every warp."""
    columns = -(-factor.rows // WARP)
    cells = group.block.tensor_memory.load(access, matrix_region(address, LANES, columns, alignment))
    by_warp = cells.view(U8).reshape(4, WARP, columns, 4).transpose(0, 2, 1, 3).reshape(4, -1, 4)
    copies = by_warp[:, : factor.rows, factor.scale_byte : factor.scale_byte + count]
    if (differing := copies != copies[0]).any():
        warp, row, _ = np.argwhere(differing)[0].tolist()
        raise Fault(
            f"the scales in column {address + row // WARP} of tensor memory differ between "
            f"lanes {row % WARP} and {warp * WARP + row % WARP}",
            "each 32 lanes need the same copy of them, as `tcgen05.cp.32x128b.warpx4` makes",
        )
    return copies[0]


def _scaled(values: np.ndarray, scale_bytes: np.ndarray, scale_type: str | None) -> np.ndarray:
    """In f64, since a large scale of A may meet a small one of B."""
    if scale_type == "ue8m0":
        scales = decode_ue8m0(scale_bytes)
    else:
        # The manual gives no meaning to a set top bit.
        scales = np.where(scale_bytes < 0x80, FLOATS["e4m3"].decode(scale_bytes), np.nan)
    return (values.reshape(*scales.shape, -1) * scales.astype(F64)[..., None]).reshape(values.shape)


def _from_cells(cells: np.ndarray, d_type: str) -> np.ndarray:
    if d_type == "f16":
        return FLOATS["f16"].decode(cells.astype(U16))
    return cells.view(F32 if d_type == "f32" else S32)


def _to_cells(total: np.ndarray, mma: InstructionDescriptor) -> np.ndarray:
    if mma.d_type == "f16":
        return FLOATS["f16"].encode(total).astype(U32)
    if mma.d_type == "s32":
        return fragments.to_s32(total, mma.saturates).view(U32)
    return total.astype(F32, copy=False).view(U32)


def _take_scales_per_row(decoder: Decoder, kind: str) -> int:
    if kind not in SCALES_PER_ROW:
        return 0
    decoder.expect("block_scale")
    counts, depth = SCALES_PER_ROW[kind], 32 if kind == "mxf8f6f4" else 64
    names = {name: count for count in counts for name in (f"scale_vec::{count}X", f"block{depth // count}")}
    name = decoder.choice(names) if len(counts) > 1 else decoder.option(names)
    return names[name] if name else counts[0]


@define("tcgen05.mma")
def _multiply(decoder: Decoder) -> Action:
    take_block_group(decoder)
    kind = decoder.choice([f"kind::{kind}" for kind in KINDS]).removeprefix("kind::")
    scales_per_row = _take_scales_per_row(decoder, kind)
    d, a, b, descriptor, *scales, keep = decoder.operands(7 if scales_per_row else 5)
    a_in_tensor_memory = isinstance(a, Address)
    load_a = _tensor_factor if a_in_tensor_memory else _shared_factor
    reads = [
        tensor_address(decoder, d),
        tensor_address(decoder, a) if a_in_tensor_memory else decoder.reader(a, U64),
        decoder.reader(b, U64),
        decoder.reader(descriptor, U32),
        decoder.reader(keep, PRED),
        *(tensor_address(decoder, operand) for operand in scales),
    ]

    def multiply(group: Warpgroup, lane: int) -> None:
        d_at, a_at, b_at, encoded, keeps, *scales_at = (int(read(group)[lane]) for read in reads)
        memory, mma = group.block.tensor_memory, decode_descriptor(encoded, kind, scales_per_row)
        m, n = mma.a.rows, mma.b.rows
        region = matrix_region(d_at, m, n)
        if a_in_tensor_memory and a_at >> 16 != d_at >> 16:
            raise Fault("misaligned access: A and D must start in the same lane of tensor memory")
        chain = Chain(d_at, m, n, kind)
        access = memory.races.issue(group.instruction, group.threads[lane : lane + 1], chain)
        left, right = load_a(group, access, mma.a, a_at), _shared_factor(group, access, mma.b, b_at)
        if scales_per_row:
            a_scales = _scale_bytes(group, access, mma.a, scales_at[0], scales_per_row, alignment=4)
            b_scales = _scale_bytes(group, access, mma.b, scales_at[1], scales_per_row, alignment=2)
            left = _scaled(left, a_scales, mma.scale_type)
            right = _scaled(right, b_scales, mma.scale_type)
        left = left if mma.a.is_negated == mma.b.is_negated else -left
        total = fragments.product(left, right.T)
        if keeps:
            total += _from_cells(memory.accumulator(region), mma.d_type)
        memory.store(access, region, _to_cells(total, mma))

    def multiply_in_each(group: Warpgroup, lanes: np.ndarray) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            multiply(group, lane)

    return multiply_in_each


@define("tcgen05.cp")
def _copy(decoder: Decoder) -> Action:
    take_block_group(decoder)
    rows, row_bytes = _COPY_SHAPES[decoder.choice(_COPY_SHAPES)]
    if rows == WARP:
        decoder.expect("warpx4")
    destination, source = decoder.operands(2)
    read_address, read_descriptor = tensor_address(decoder, destination), decoder.reader(source, U64)

    def copy(group: Warpgroup, lanes: np.ndarray) -> None:
        memory = group.block.tensor_memory
        for lane in np.flatnonzero(lanes).tolist():
            access = memory.races.issue(group.instruction, group.threads[lane : lane + 1], chain=None)
            offsets = k_major_chunks(tcgen05_matrix(int(read_descriptor(group)[lane])), rows, row_bytes)
            cells = _load_shared(group, access, offsets).view(U32).reshape(rows, -1)
            region = matrix_region(int(read_address(group)[lane]), LANES, row_bytes // 4)
            memory.store(access, region, np.tile(cells, (LANES // rows, 1)))

    return copy


@define("tcgen05.commit")
def _commit(decoder: Decoder) -> Action:
    take_block_group(decoder)
    decoder.expect("mbarrier::arrive::one")
    space = take_space(decoder, ("shared::cluster",))
    multicasts = decoder.flag("multicast::cluster")
    decoder.expect("b64")
    destination, *mask = decoder.operands(1 + multicasts)
    read_address = decoder.address(destination)
    read_ranks = decoder.binder.narrowing_reader(mask[0], U16) if multicasts else None

    def commit(group: Warpgroup, lanes: np.ndarray) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            thread, address = group.threads[lane : lane + 1], read_address(group)[lane : lane + 1]
            barriers = [barrier for barrier, _ in mbarriers_of(group, space, address, thread)]
            if read_ranks:
                blocks = group.cluster.blocks_in_mask(int(read_ranks(group)[lane]))
                barriers = [block.mbarrier(barriers[0].offset, thread) for block in blocks]
            clock = group.block.tensor_memory.races.commit(thread)
            for barrier in barriers:
                barrier.publish(clock)
                barrier.arrive(1)

    return commit
