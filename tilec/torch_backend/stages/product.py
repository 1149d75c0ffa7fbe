"""A product of matrices, or a batch of them, with an optional bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sympy import Integer

from tilec.torch_backend.elements import TYPE_NAMES, wide
from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.sizes import ONE, Size, quotient, times, typical
from tilec.torch_backend.stages.standalone import Indexed, Standalone, indexed
from tilec.torch_backend.writer import Index, Writer

PERIOD = 8  # 16-bit elements in the 16 bytes that TMA wants aligned
_LEAST_SKEWED = 512  # rows and columns; with fewer, the tiles would be too small to gain


@dataclass(eq=False)
class Product(Standalone):
    """`alpha * a @ b + beta * bias`, rounded once."""

    alpha: str
    beta: str
    uses_tf32: bool

    def operands(self) -> list[Indexed]:
        a, b, *bias = self.reads
        return [indexed(a, "i m k", "m k"), indexed(b, "i k n", "k n"), *(indexed(x, "i m n") for x in bias)]

    def targets(self) -> list[Indexed]:
        return [indexed(self.results[0].whole, "i m n", "m n")]

    def write(self, writer: Writer) -> list[str]:
        *batch, rows, columns = map(writer.size, self.targets()[0].view.shape)
        batches = "".join(f"i in range({size}), " for size in batch)
        return [f"grid {batches}m in tiles({rows}), n in tiles({columns}):", *self._body(writer)]

    def _body(self, writer: Writer) -> list[str]:
        (a, b, *bias), (target,) = self.operands(), self.targets()
        rounding = ".to(tf32)" if self.uses_tf32 else ""
        product = f"{writer.load(*a, 'a')}{rounding} @ {writer.load(*b, 'b')}{rounding}"
        total = _scaled(self.alpha, "acc")
        for view, indices in bias:
            is_column = Index("m") in indices and Index("n") not in indices
            total += " + " + _scaled(self.beta, writer.load(view, indices, "bias") + "[:, None]" * is_column)
        return [
            f"    acc = zeros([m, n], {TYPE_NAMES[wide(self.results[0].dtype)]})",
            f"    for k in tiles({writer.size(self.reads[0].shape[-1])}):",
            f"        acc += {product}",
            f"    {writer.store(*target, 'y', total)}",
        ]


def _scaled(factor: str, text: str) -> str:
    return text if factor == "1.0" else f"{factor} * {text}"


@dataclass(eq=False)
class SkewedProduct(Product):
    """A product whose result's rows TMA cannot store, because they are not aligned, as with 50257 columns.

    Rows that are PERIOD apart are aligned alike. So the result is seen with PERIOD of its rows side by side,
    and each of those is tiled from its first aligned column. A second grid does the columns at both ends.
    """

    def operands(self) -> list[Indexed]:
        a, b, *bias = self.reads
        (rows, depth), (down, along) = a.shape, a.strides
        grouped = replace(
            a, shape=(_groups(rows), Integer(PERIOD), depth), strides=(times(down, PERIOD), down, along)
        )
        return [
            indexed(grouped, "m r k", "m r k"),
            Indexed(b, [Index("k"), Index("n + skew")]),
            *(Indexed(view.dims([1]), [Index("n + skew")]) for view in bias),
        ]

    def targets(self) -> list[Indexed]:
        rows, columns = self.results[0].shape
        width = times(columns, PERIOD)
        return [
            Indexed(
                View(self.results[0], (_groups(rows), width), (width, ONE)), [Index("m"), Index("n + start")]
            )
        ]

    def write(self, writer: Writer) -> list[str]:
        rows, columns = self.results[0].shape
        groups, body = f"m in tiles({writer.size(_groups(rows))})", self._body(writer)
        return [
            f"grid r in range({PERIOD}), {groups}, n in tiles({(columns // PERIOD - 1) * PERIOD}):",
            f"    start = {PERIOD} * cdiv(r * {columns}, {PERIOD})",
            f"    skew = start - r * {columns}",
            *body,
            f"grid r in range({PERIOD}), end in range(2), {groups}, n in tiles({2 * PERIOD}):",
            f"    skew = end * {columns - 2 * PERIOD}",
            f"    start = r * {columns} + skew",
            *body,
        ]

    @staticmethod
    def suits(reads: Sequence[View], result: Buffer) -> bool:
        if len(result.shape) != 2 or result.dtype.itemsize != 2:
            return False
        rows, columns = result.shape
        return bool(
            columns.is_Integer
            and columns % PERIOD != 0
            and columns >= _LEAST_SKEWED
            and _groups(rows) is not None
            and typical(rows) >= _LEAST_SKEWED
            and result.strides == (columns, 1)
            and all(bias.strides[0] == 0 for bias in reads[2:])
        )


def _groups(rows: Size) -> Size:
    return quotient(rows, Integer(PERIOD))
