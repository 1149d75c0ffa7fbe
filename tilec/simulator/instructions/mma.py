"""`mma.sync`: each warp multiplies a 16 x k or an 8 x k matrix by a k x 8 one."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import F64, U32
from tilec.simulator.instructions import fragments
from tilec.simulator.instructions.fragments import ACCUMULATORS, ELEMENT_BITS
from tilec.simulator.program import WARP, Action, Reader
from tilec.simulator.syntax import Operand
from tilec.simulator.warpgroup import Warpgroup, require_whole_warps

_SHAPES = {f"m{rows}n8k{depth}": (rows, depth) for rows in (8, 16) for depth in (4, 8, 16, 32)}


def check_types(result: str, a: str, b: str) -> None:
    eight_bit_kinds = ({"s8", "u8"}, {"e4m3", "e5m2"})
    matching = a == b or any({a, b} == kind for kind in eight_bit_kinds)
    results = ("s32",) if a in ("s8", "u8") else ("f32",) if a in ("bf16", "tf32") else ("f32", "f16")
    if not matching or result not in results:
        raise Fault(f"the tensor cores cannot multiply .{a} by .{b} into .{result}")


def stacked_reader(decoder: Decoder, operand: Operand, length: int, dtype: np.dtype = U32) -> Reader:
    """Reads a vector of registers as [register, lane]."""
    reads = [decoder.reader(name, dtype) for name in decoder.vector(operand, length)]
    return lambda group: np.array([read(group) for read in reads])


@define("mma.sync.aligned")
def _multiply(decoder: Decoder) -> Action:
    rows, depth = _SHAPES[decoder.choice(_SHAPES)]
    decoder.expect("row", "col")
    decoder.together = WARP
    if "f64" in decoder.modifiers:
        return _multiply_f64(decoder, rows, depth)
    saturates = decoder.flag("satfinite")
    d_type = decoder.choice(ACCUMULATORS)
    a_type, b_type = decoder.choice(ELEMENT_BITS), decoder.choice(ELEMENT_BITS)
    decoder.expect(d_type)
    check_types(d_type, a_type, b_type)
    if a_type in ("e4m3", "e5m2"):
        decoder.require_fp8()
    pieces, remainder = divmod(depth * ELEMENT_BITS[a_type], 128)
    if remainder or pieces > 2 or (rows == 8 and (d_type, depth) != ("s32", 16)):
        raise Fault(f"there is no `mma` of .{a_type} with m = {rows} and k = {depth}")
    if rows == 16 and (a_type, depth) != ("f16", 8):
        decoder.require(decoder.architecture.capability >= 80, "sm_80")

    d, a, b, c = decoder.operands(4)
    accumulators = rows // (8 if d_type == "f16" else 4)
    writes = [decoder.writer(name, U32) for name in decoder.vector(d, accumulators)]
    read_a, read_b = stacked_reader(decoder, a, rows // 8 * pieces), stacked_reader(decoder, b, pieces)
    read_c = stacked_reader(decoder, c, accumulators)

    def multiply(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        left, start = read_a(group), read_c(group)
        if rows == 8:  # it is the upper half of an instruction of 16 rows
            left, start = np.tile(left, (2, 1)), np.tile(start, (2, 1))
        product = fragments.product(
            fragments.gather_a(a_type, left), fragments.gather_b(b_type, read_b(group))
        )
        total = product + fragments.gather_accumulator(d_type, start)
        for write, values in zip(writes, fragments.scatter_accumulator(d_type, total, saturates)):
            write(group, lanes, values)

    return multiply


def _multiply_f64(decoder: Decoder, rows: int, depth: int) -> Action:
    """Lane 4g + q has term q of every four, for row or column g. The left registers alternate by 8 rows."""
    decoder.expect(*["f64"] * 4)
    decoder.ignore(("rn",))
    if depth > (4 if rows == 8 else 16):
        raise Fault(f"there is no `mma` of .f64 with m = {rows} and k = {depth}")
    least = 80 if rows == 8 else 90
    decoder.require(decoder.architecture.capability >= least, f"sm_{least}")
    (d, a, b, c), halves, fours = decoder.operands(4), rows // 8, depth // 4
    writes = [decoder.writer(name, F64) for name in decoder.vector(d, 2 * halves)]
    counts = ((a, halves * fours), (b, fours), (c, 2 * halves))
    read_a, read_b, read_c = (stacked_reader(decoder, operand, count, F64) for operand, count in counts)

    def multiply(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        left = read_a(group).reshape(fours, halves, 4, 8, 4)  # four, half, warp, row, q
        right = read_b(group).reshape(fours, 4, 4, 2, 4)  # four, warp, pair of columns, column of it, q
        product = np.einsum("fhwrq,fwpcq->hcwrp", left, right).reshape(2 * halves, -1)
        for write, values in zip(writes, product + read_c(group)):
            write(group, lanes, values)

    return multiply
