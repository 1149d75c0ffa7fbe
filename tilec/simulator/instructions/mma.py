"""`mma.sync`: each warp multiplies a 16 x k matrix by a k x 8 one."""

from __future__ import annotations

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import U32
from tilec.simulator.instructions import fragments
from tilec.simulator.instructions.fragments import ACCUMULATORS, ELEMENT_BITS
from tilec.simulator.program import WARP, Action, Reader
from tilec.simulator.syntax import Operand
from tilec.simulator.warpgroup import Warpgroup, require_whole_warps


def check_types(result: str, a: str, b: str) -> None:
    eight_bit_kinds = ({"s8", "u8"}, {"e4m3", "e5m2"})
    matching = a == b or any({a, b} == kind for kind in eight_bit_kinds)
    results = ("s32",) if a in ("s8", "u8") else ("f32",) if a in ("bf16", "tf32") else ("f32", "f16")
    if not matching or result not in results:
        raise Fault(f"the tensor cores cannot multiply .{a} by .{b} into .{result}")


def stacked_reader(decoder: Decoder, operand: Operand, length: int) -> Reader:
    """Reads a vector of 32-bit registers as [register, lane]."""
    reads = [decoder.reader(name, U32) for name in decoder.vector(operand, length)]
    return lambda group: np.array([read(group) for read in reads])


@define("mma.sync.aligned")
def _multiply(decoder: Decoder) -> Action:
    depth = int(decoder.choice(("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")).partition("k")[2])
    decoder.expect("row", "col")
    decoder.together = WARP
    saturates = decoder.flag("satfinite")
    d_type = decoder.choice(ACCUMULATORS)
    a_type, b_type = decoder.choice(ELEMENT_BITS), decoder.choice(ELEMENT_BITS)
    decoder.expect(d_type)
    check_types(d_type, a_type, b_type)
    if a_type in ("e4m3", "e5m2"):
        decoder.require_fp8()
    pieces, remainder = divmod(depth * ELEMENT_BITS[a_type], 128)
    if remainder or pieces > 2:
        raise Fault(f"there is no `mma` of .{a_type} with k = {depth}")

    d, a, b, c = decoder.operands(4)
    accumulators = 2 if d_type == "f16" else 4
    writes = [decoder.writer(name, U32) for name in decoder.vector(d, accumulators)]
    read_a, read_b = stacked_reader(decoder, a, 2 * pieces), stacked_reader(decoder, b, pieces)
    read_c = stacked_reader(decoder, c, accumulators)

    def multiply(group: Warpgroup, lanes: np.ndarray) -> None:
        require_whole_warps(lanes)
        left, right = fragments.gather_a(a_type, read_a(group)), fragments.gather_b(b_type, read_b(group))
        product = fragments.product(left, right)
        total = product + fragments.gather_accumulator(d_type, read_c(group))
        for write, values in zip(writes, fragments.scatter_accumulator(d_type, total, saturates)):
            write(group, lanes, values)

    return multiply
