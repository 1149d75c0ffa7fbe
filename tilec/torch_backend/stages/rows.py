"""A scan, a sort or a top-k: a function of whole rows that gives rows."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.cost import tunables
from tilec.torch_backend.operations import Formula
from tilec.torch_backend.sizes import Size
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import Index, Writer


@dataclass(eq=False)
class Rows(Standalone):
    dim: int  # along which the rows lie
    formula: Formula  # from a tile and the rows' axis in it, to a tile for each result

    @property
    def long_sizes(self) -> list[Size]:
        length = self.reads[0].shape[self.dim]
        return [] if length.is_Integer and length <= tunables.SURELY_HELD else [length]

    def write(self, writer: Writer) -> None:
        (view,) = self.reads
        others = [dim for dim in view.memory_order if dim != self.dim]
        tiled = [dim for dim in others if view.shape[dim] != 1][-1:]
        with writer.k.grid() as grid:
            at: dict[int, Index] = {}
            for dim in others:
                length = writer.size(view.shape[dim])
                at[dim] = (
                    grid.tiles(length) if dim in tiled else 0 if view.shape[dim] == 1 else grid.range(length)
                )
            indices = [at.get(dim, slice(None)) for dim in range(len(view.shape))]
            axis = sum(dim < self.dim for dim in tiled)
            for buffer, tile in zip(
                self.results, self.formula(writer.k, writer.load(view, indices, "x"), axis)
            ):
                writer.store(buffer.whole, indices, "y", tile)
