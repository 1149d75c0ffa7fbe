"""Descriptors, bit by bit: against the tables of the PTX ISA 9.1, and against constants of other projects."""

from dataclasses import replace

import numpy as np
import pytest

from tests.simulator.blackwell.pieces import layout_offsets
from tilec.simulator.faults import Fault
from tilec.simulator.instruction_descriptor import Factor, InstructionDescriptor, decode_descriptor
from tilec.simulator.matrices import SharedMatrix, k_major_chunks, mn_major_chunks, tcgen05_matrix
from tilec.simulator.shared import SHARED_BASE


def square(a_type, d_type="f32", **others):
    return InstructionDescriptor(Factor(a_type, 128), Factor(a_type, 128), d_type, **others)


@pytest.mark.parametrize(
    ("descriptor", "kind", "scales", "expected"),
    [
        # What CuTe's `MMA_Traits::idesc_` holds for 128 x 128, as listed in a benchmark's mma_tcgen05.cuh.
        (0x08200010, "f16", 0, square("f16")),
        (0x08200490, "f16", 0, square("bf16")),
        (0x08200910, "tf32", 0, square("tf32")),
        (0x082004A0, "i8", 0, square("s8", "s32")),
        (0x08200010, "f8f6f4", 0, square("e4m3")),
        (0x08200490, "f8f6f4", 0, square("e5m2")),
        # `i_desc` in solutions to GPU MODE's NVFP4 GEMM, with blocks of 128 x 128.
        (0x08200480, "mxf4nvf4", 4, square("e2m1", scale_type="ue4m3")),
        # By the fields of `InstrDescriptorBlockScaled` in CUTLASS's cute/arch/mma_sm100_desc.hpp.
        (8 << 24 | 1 << 23 | 16 << 17, "mxf8f6f4", 1, square("e4m3", scale_type="ue8m0")),
    ],
)
def test_instruction_descriptors_of_other_projects(descriptor, kind, scales, expected):
    assert decode_descriptor(descriptor, kind, scales) == expected


NEGATE = {13: ("a", "is_negated", True), 14: ("b", "is_negated", True)}
TRANSPOSE = {15: ("a", "is_transposed", True), 16: ("b", "is_transposed", True)}
# From N = 128. Clearing bit 21 leaves 0, and setting bit 22 gives 384.
WIDTHS = {17: ("b", "rows", 136), 18: ("b", "rows", 144), 19: ("b", "rows", 160), 20: ("b", "rows", 192)}
E5M2 = {7: ("a", "type", "e5m2"), 10: ("b", "type", "e5m2")}
SECOND_HALF = {5: ("b", "scale_byte", 2), 30: ("a", "scale_byte", 2)}
ODD_BYTE = {4: ("b", "scale_byte", 1), 29: ("a", "scale_byte", 1)}
# For each kind: a descriptor, and what flipping each bit of it changes. Any other flip is refused.
FLIPS = [
    ("f16", 0, 0x08200010, {4: ("", "d_type", "f16")} | NEGATE | TRANSPOSE | WIDTHS),
    ("f16", 0, 0x08200490, NEGATE | TRANSPOSE | WIDTHS),
    ("tf32", 0, 0x08200910, NEGATE | TRANSPOSE | WIDTHS),
    ("f8f6f4", 0, 0x08200010, {4: ("", "d_type", "f16")} | E5M2 | NEGATE | TRANSPOSE | WIDTHS),
    (
        "i8",
        0,
        0x082004A0,
        {3: ("", "saturates", True), 7: ("a", "type", "u8"), 10: ("b", "type", "u8")}
        | TRANSPOSE
        | {bit: WIDTHS[bit] for bit in (18, 19, 20)},
    ),
    ("mxf8f6f4", 1, 0x08A00000, E5M2 | NEGATE | TRANSPOSE | WIDTHS | SECOND_HALF | ODD_BYTE),
    ("mxf4", 2, 0x08A00480, NEGATE | WIDTHS | SECOND_HALF),
    ("mxf4nvf4", 2, 0x08A00480, NEGATE | WIDTHS | SECOND_HALF),
    ("mxf4nvf4", 4, 0x08200480, NEGATE | WIDTHS | {23: ("", "scale_type", "ue8m0")}),
]


@pytest.mark.parametrize(("kind", "scales", "descriptor", "flips"), FLIPS)
def test_each_bit_of_an_instruction_descriptor(kind, scales, descriptor, flips):
    product = decode_descriptor(descriptor, kind, scales)
    for bit in range(32):
        if bit not in flips:
            with pytest.raises(Fault, match="invalid descriptor"):
                decode_descriptor(descriptor ^ 1 << bit, kind, scales)
            continue
        factor, field, value = flips[bit]
        changes = {factor: replace(getattr(product, factor), **{field: value})} if factor else {field: value}
        assert decode_descriptor(descriptor ^ 1 << bit, kind, scales) == replace(product, **changes)


@pytest.mark.parametrize(
    ("kind", "scales", "types", "heights", "widths"),
    [
        ("f16", 0, 0x10, (64, 128), range(8, 257, 8)),
        ("f16", 0, 0x10010, (64, 128), range(8, 257, 8)),
        ("f8f6f4", 0, 0x10010, (64, 128), range(16, 257, 16)),  # B is transposed
        ("i8", 0, 0x20, (64, 128), (8, 16, 24, *range(32, 257, 16))),
        ("mxf4nvf4", 4, 0x480, (128,), range(8, 257, 8)),
    ],
)
def test_the_shapes_are_those_of_the_manual(kind, scales, types, heights, widths):
    accepted = set()
    for m, n in np.ndindex(32, 64):
        try:
            product = decode_descriptor(types | n << 17 | m << 24, kind, scales)
        except Fault:
            continue
        accepted.add((product.a.rows, product.b.rows))
    assert accepted == {(m, n) for m in heights for n in widths}


# `BLACKWELL_MASKED_DESC_B128` in pyptx: k-major, with the 128-byte swizzle.
PYPTX = 0x4000404000010000


def test_each_bit_of_a_shared_memory_descriptor():
    matrix = tcgen05_matrix(PYPTX)
    assert matrix == SharedMatrix(start=0, leading=16, stride=1024, swizzle_span=128, swizzle_unit=16)
    flips = {62: {"swizzle_span": 0}, 63: {"swizzle_span": 32}}
    for field, lowest in (("start", 0), ("leading", 16), ("stride", 32)):
        flips |= {lowest + bit: {field: getattr(matrix, field) ^ 16 << bit} for bit in range(14)}
    for bit in range(64):
        if bit in flips:
            assert tcgen05_matrix(PYPTX ^ 1 << bit) == matrix._replace(**flips[bit])
        else:
            with pytest.raises(Fault, match="base offset" if 49 <= bit <= 51 else "invalid descriptor"):
                tcgen05_matrix(PYPTX ^ 1 << bit)


def test_the_swizzle_modes_are_the_layout_types_of_cutlass():
    modes = {0: (0, 16), 1: (128, 32), 2: (128, 16), 4: (64, 16), 6: (32, 16)}
    for mode in range(8):
        if mode in modes:
            assert tcgen05_matrix(1 << 46 | mode << 61)[3:] == modes[mode]
        else:
            with pytest.raises(Fault, match=f"no swizzle mode {mode}"):
                tcgen05_matrix(1 << 46 | mode << 61)


# The manual's worked examples: the mode, the bits of `Swizzle<B, 4, 3>`, the encoded offsets, the bytes
# of an element, and the "exact layout" as (extent, stride) for m or n and then for k.
EXAMPLES = [
    (0, 0, 16, 8, 4, [(8, 4), (2, 32)], [(4, 1), (2, 64)]),
    (6, 1, 1, 16, 4, [(8, 8), (2, 64)], [(4, 1), (2, 4)]),
    (0, 0, 16, 8, 2, [(8, 1), (1, 8), (2, 64)], [(8, 8), (2, 128)]),
    (6, 1, 16, 32, 2, [(8, 1), (2, 8), (2, 128)], [(8, 16), (2, 256)]),
    (4, 2, 32, 64, 2, [(8, 1), (4, 8), (2, 256)], [(8, 32), (2, 512)]),
]


@pytest.mark.parametrize(("mode", "bits", "leading", "stride", "size", "row_modes", "k_modes"), EXAMPLES)
def test_the_manuals_examples_of_layouts(mode, bits, leading, stride, size, row_modes, k_modes):
    addresses = (layout_offsets(row_modes)[:, None] + layout_offsets(k_modes)) * size
    addresses ^= (addresses >> 7 & (1 << bits) - 1) << 4
    matrix = tcgen05_matrix(SHARED_BASE // 16 | leading << 16 | stride << 32 | 1 << 46 | mode << 61)
    if row_modes[0][1] == 1:
        np.testing.assert_array_equal(mn_major_chunks(matrix, len(addresses), size), addresses[:: 16 // size])
    else:
        np.testing.assert_array_equal(k_major_chunks(matrix, len(addresses)), addresses[:, :: 16 // size])
