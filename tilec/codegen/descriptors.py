"""Shared-memory matrix descriptors, which tell `wgmma` and `tcgen05.mma` where an operand is."""

from __future__ import annotations

from xdsl.ir import SSAValue

from tilec.codegen.assembly import vector
from tilec.codegen.elements import LocalIndex
from tilec.codegen.emitter import Emitter
from tilec.codegen.mma import byte_offset
from tilec.dialects import sm
from tilec.hardware.targets import MmaUnit

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_ADDRESS_MASK = (1 << 18) - 1
_BLACKWELL = 1 << 14  # bit 46 of the whole


class Descriptors:
    """Matrix descriptors for the parts of an operand in shared memory.

    The low word has the address and the *leading* offset, the high word the *stride* offset and the swizzle,
    all in units of 16 bytes. The stride offset steps over 8 rows of the buffer. The leading offset steps
    from chunk to chunk, and counts only for an MN-major operand, whose K runs down the rows.
    Each warpgroup starts `warpgroup_share` places further along the other axis.
    """

    def __init__(self, out: Emitter, buffer: SSAValue, contracted: int, warpgroup_share: int = 0) -> None:
        self.asm, self.shared, self.contracted = out.asm, sm.shared_of(buffer), contracted
        start = out.shared_address(buffer)
        if out.stage.blocks_in_cluster > 1:  # an address then has the block's rank in its top byte
            start = self.asm.value("r", "and.b32", start, _ADDRESS_MASK)
        if warpgroup_share:
            group = self.asm.value("r", "shr.u32", out.warp, 2)
            stride = self.shared.offset(len(self.shared.shape) - 1 - contracted, warpgroup_share)
            start = self.asm.value("r", "mad.lo.u32", group, stride, start)
        leading = self.shared.chunk_bytes if contracted == 0 else 16
        self.low = self.asm.value("r", "or.b32", self.asm.value("r", "shr.u32", start, 4), leading >> 4 << 16)
        self.high = 8 * self.shared.pitch >> 4 | _SWIZZLE_CODES[self.shared.swizzle] << 30
        self.high |= _BLACKWELL if out.target.mma is MmaUnit.TCGEN05 else 0

    def at(self, batch: LocalIndex, kept: int, summed: int) -> str:
        offset = byte_offset(self.shared, self.contracted, batch, kept, summed)
        low = self.asm.value("r", "add.u32", self.low, offset >> 4)
        return self.asm.value("d", "mov.b64", vector([low, self.asm.value("r", "mov.b32", hex(self.high))]))
