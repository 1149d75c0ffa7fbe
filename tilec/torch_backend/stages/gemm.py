"""A GEMM, or a batch of them, with an optional bias in its epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec import dtypes
from tilec.ir import Range, Value
from tilec.torch_backend.elements import TYPES, wide
from tilec.torch_backend.operations import View
from tilec.torch_backend.sizes import times
from tilec.torch_backend.stages.standalone import Indexed, Standalone, indexed
from tilec.torch_backend.writer import Index, Writer, named


@dataclass(eq=False)
class Gemm(Standalone):
    """`alpha * a @ b * scales + beta * bias`, rounded once. It reads them in that order."""

    alpha: float
    beta: float
    uses_tf32: bool
    scale_count: int = 0

    def operands(self) -> list[Indexed]:
        a, b, *bias = self.reads
        if a.shape[:-1] == (1,):  # as the stage that writes this row has it
            a = replace(a, strides=(times(a.shape[1], a.strides[1]), a.strides[1]))
        return [indexed(a, "i m k", "m k"), indexed(b, "i k n", "k n"), *(indexed(x, "i m n") for x in bias)]

    def targets(self) -> list[Indexed]:
        return [indexed(self.results[0].whole, "i m n", "m n")]

    def write(self, writer: Writer) -> None:
        (a, b, *others), (target,) = self.operands(), self.targets()
        *batches, rows, columns = map(writer.size, target.view.shape)
        with writer.k.grid() as grid:
            at: dict[str, Index] = {"i": grid.range(batches[0])} if batches else {}
            m, n = grid.tiles(rows), grid.tiles(columns, name="n")
            at |= {"m": m, "n": n}

            def step(k: Range, acc: Value) -> Value:
                left, right = writer.load(*a.at(**at, k=k), "a"), writer.load(*b.at(**at, k=k), "b")
                return named(acc, "acc") + product(left, right, self.uses_tf32)

            acc = writer.k.zeros([m, n], TYPES[wide(self.results[0].dtype)])
            total = _scaled(self.alpha, writer.k.for_tiles(writer.size(self.reads[0].shape[-1]), acc, step))
            for number, operand in enumerate(others):
                is_scale, is_column = number < self.scale_count, operand.names[-1:] == ["m"]
                tile = writer.load(*operand.at(**at), "scale" if is_scale else "bias")
                tile = tile[:, None] if is_column else tile
                total = total * tile if is_scale else total + _scaled(self.beta, tile)
            writer.store(*target.at(**at), "y", total)


@dataclass(eq=False)
class GroupedGemm(Standalone):
    """Reads a, b and the groups' ends along one axis. The matrix that lacks it is one for each group."""

    axis: str  # "m", "n" or "k"
    uses_tf32: bool

    def write(self, writer: Writer) -> None:
        (a, b, ends), result = self.reads, self.results[0].whole
        lengths = dict(zip("mnk", map(writer.size, (*result.shape[-2:], a.shape[-1]))))
        with writer.k.grid() as grid:
            group = grid.range(writer.size(ends.shape[0]))
            starts: dict[str, Value | int] = dict.fromkeys(lengths, 0)
            stops = dict(lengths)
            # Before the first end, a load gives 0.
            starts[self.axis], stops[self.axis] = (writer.load(ends, [group + d], "ends") for d in (-1, 0))
            m, n = (grid.tiles(stops[name], start=starts[name], name=name) for name in "mn")

            def at(view: View, *ranges: Range) -> tuple[View, list[Index]]:
                return view, [group, *ranges][-len(view.shape) :]

            def step(k: Range, acc: Value) -> Value:
                left, right = writer.load(*at(a, m, k), "a"), writer.load(*at(b, k, n), "b")
                return named(acc, "acc") + product(left, right, self.uses_tf32)

            total = writer.k.for_tiles(stops["k"], writer.k.zeros([m, n]), step, start=starts["k"])
            writer.store(*at(result, m, n), "y", total)


def product(a: Value, b: Value, uses_tf32: bool) -> Value:
    return a.to(dtypes.tf32) @ b.to(dtypes.tf32) if uses_tf32 else a @ b


def _scaled(factor: float, x: Value) -> Value:
    return x if factor == 1 else factor * x
