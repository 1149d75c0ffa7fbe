"""How large a GEMM's buffers in shared memory are. The estimates and the passes both ask here."""

from __future__ import annotations

from collections.abc import Iterable

from tilec import dtypes
from tilec.abi.variant import padded_length
from tilec.cost import tunables
from tilec.dialects import sm
from tilec.dialects.layout import WARP
from tilec.dialects.sm.memory import STAGED_COLUMNS


def ring_slots(step_bytes: int) -> int:
    """For rings that TMA fills with so many bytes a step. It is bytes in flight that hide the latency."""
    return max(tunables.TMA_SLOTS, min(tunables.RING_BYTES // max(step_bytes, 1), tunables.MOST_TMA_SLOTS))


def summed_along_rows(exact: sm.Shared) -> sm.Shared:
    """For a loaded operand whose rows an MMA sums along. It reads no step of an overhang."""
    is_narrow = 0 < exact.swizzle < tunables.LEAST_BOX_ROW_BYTES
    return sm.Shared.overhanging(exact.dtype, exact.shape) if is_narrow else exact


def is_worth_staging(elements: int, warps: int, is_transposed: bool) -> bool:
    """A transposed result costs its warpgroup two barriers, which a few ordinary stores do not."""
    return not is_transposed or elements > tunables.MOST_STORED_UNSTAGED * warps * WARP


def staging_for(shapes: Iterable[tuple[int, int]], warps: int, across: int) -> sm.Shared:
    """For 16-bit results of these shapes: two buffers to a warp, or one where that takes all its share."""
    shares = [(rows * across // (16 * warps), columns // across) for rows, columns in shapes]
    buffers = 2 if any(bands > 1 or columns > STAGED_COLUMNS for bands, columns in shares) else 1
    columns = min(STAGED_COLUMNS, padded_length(max(columns for _, columns in shares)))
    return sm.Shared(dtypes.u8, (warps, buffers, 16 * columns // STAGED_COLUMNS, 128), swizzle=128)
