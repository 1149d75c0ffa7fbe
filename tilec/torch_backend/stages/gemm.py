"""A GEMM, or a batch of them, with an optional bias in its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.torch_backend.elements import TYPE_NAMES, wide
from tilec.torch_backend.stages.standalone import Indexed, Standalone, indexed
from tilec.torch_backend.writer import Index, Writer


@dataclass(eq=False)
class Gemm(Standalone):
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
        (a, b, *bias), (target,) = self.operands(), self.targets()
        *batch, rows, columns = map(writer.size, target.view.shape)
        rounding = ".to(tf32)" if self.uses_tf32 else ""
        product = f"{writer.load(*a, 'a')}{rounding} @ {writer.load(*b, 'b')}{rounding}"
        total = _scaled(self.alpha, "acc")
        for view, indices in bias:
            is_column = Index("m") in indices and Index("n") not in indices
            total += " + " + _scaled(self.beta, writer.load(view, indices, "bias") + "[:, None]" * is_column)
        batches = "".join(f"i in range({size}), " for size in batch)
        return [
            f"grid {batches}m in tiles({rows}), n in tiles({columns}):",
            f"    acc = zeros([m, n], {TYPE_NAMES[wide(self.results[0].dtype)]})",
            f"    for k in tiles({writer.size(self.reads[0].shape[-1])}):",
            f"        acc += {product}",
            f"    {writer.store(*target, 'y', total)}",
        ]


def _scaled(factor: str, text: str) -> str:
    return text if factor == "1.0" else f"{factor} * {text}"
