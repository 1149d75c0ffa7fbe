"""Looks through an attention mask, for the tiles of keys that need not be visited or need not be masked.

Models pass causal and padding masks as tensors, so nothing but the data tells that most tiles are uniform.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch.utils._sympy.functions import FloorDiv

from tilec import dtypes
from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.sizes import ONE, Size, row_major
from tilec.torch_backend.stages.standalone import Indexed, Standalone, indexed
from tilec.torch_backend.writer import Index, Writer

QUERY_TILE = 128  # queries that share one answer; also the unit in which keys are counted


@dataclass(eq=False)
class MaskReach(Standalone):
    """For each tile of queries: how many leading keys the mask leaves alone, and the last that it shows."""

    def operands(self) -> list[Indexed]:
        return [indexed(self.reads[0], "b h m :", ":")]

    def targets(self) -> list[Indexed]:
        return [indexed(buffer.whole, "b h tile") for buffer in self.results]

    @property
    def origins(self) -> list[str]:
        return ["mask_reach"]

    @property
    def long_sizes(self) -> list[Size]:
        return [self.reads[0].shape[3]]

    def per_head(self) -> list[View]:
        """The results, for each batch, head and tile of queries."""
        return [buffer.whole.broadcast_to(buffer.shape) for buffer in self.results]

    def write(self, writer: Writer) -> None:
        (mask,), (clear, reach), k = self.operands(), self.targets(), writer.k
        *lengths, keys = map(writer.size, mask.view.shape)
        with k.grid() as grid:
            at: dict[str, Index] = {}
            for name, length in zip(mask.names, lengths):
                if name == "m":
                    m = grid.tiles(length, size=QUERY_TILE)
                    at |= {"m": m, "tile": m.number}
                else:
                    at[name] = grid.range(length)
            rows, key = writer.load(*mask.at(**at), "mask"), k.arange(keys).to(dtypes.i32)
            is_bool = mask.view.buffer.dtype == torch.bool
            untouched, shown = (rows, rows) if is_bool else (rows == 0, rows != -math.inf)
            writer.store(
                *clear.at(**at), "clear", k.where(untouched, k.full([], keys, dtypes.i32), key).min()
            )
            writer.store(*reach.at(**at), "reach", k.where(shown, key + 1, 0).max())


def mask_reach(mask: View) -> MaskReach:
    batches, heads, queries = (
        size if stride != 0 else ONE for size, stride in zip(mask.shape[:3], mask.strides)
    )
    shape = batches, heads, FloorDiv(queries + QUERY_TILE - 1, QUERY_TILE)
    results = tuple(Buffer(torch.int32, mask.buffer.device, shape, row_major(shape)) for _ in range(2))
    return MaskReach((replace(mask, shape=(batches, heads, queries, mask.shape[3])),), results)
