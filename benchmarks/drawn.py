"""Shapes drawn from a seed, so that nobody chose them. A larger count extends a smaller one's shapes."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Any

ROW_KERNELS = ("softmax", "layer_norm", "rms_norm", "cross_entropy")
ROW_ELEMENTS = 1 << 27  # 256 MB of bf16
HEAD_SIZES = (64, 72, 96, 128)


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    layouts: str  # a letter for each operand: `t` if it is stored transposed

    def __str__(self) -> str:
        return f"gemm-{self.m}x{self.n}x{self.k}-{self.layouts}"

    def job(self, **more: Any) -> dict[str, Any]:
        """For `sweep.py`."""
        transposed = [name for name, layout in zip("ab", self.layouts) if layout == "t"]
        sizes = {"M": self.m, "N": self.n, "K": self.k}
        return _job("matmul", sizes, {}, "cublas") | {"transposed": transposed} | more


@dataclass(frozen=True)
class RowKernel:
    kernel: str
    m: int
    n: int

    def __str__(self) -> str:
        return f"rows-{self.kernel.replace('_', '-')}-{self.m}x{self.n}"

    def job(self, **more: Any) -> dict[str, Any]:
        sizes = {"M": self.m, "V" if self.kernel == "cross_entropy" else "N": self.n}
        return _job(self.kernel, sizes, {"T": "bf16"}, "copy") | more


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    length: int
    head: int
    causal: bool

    def __str__(self) -> str:
        return f"attention-{self.batch}x{self.heads}x{self.length}x{self.head}{'-causal' * self.causal}"

    def job(self, **more: Any) -> dict[str, Any]:
        sizes = {"B": self.batch, "H": self.heads, "G": self.heads, "S": self.length}
        return _job("attention", sizes, {"D": self.head, "causal": self.causal}, "cudnn") | more


def _job(kernel: str, sizes: dict[str, int], constants: dict[str, Any], peer: str) -> dict[str, Any]:
    return dict(file=f"examples/{kernel}.tile", kernel=kernel, sizes=sizes, constants=constants, peer=peer)


def log_uniform(dice: random.Random, low: int, high: int) -> int:
    return min(high, int(low * math.exp(dice.random() * math.log((high + 1) / low))))


def _model_width(dice: random.Random) -> int:
    multiple = log_uniform(dice, 512, 19967) // 64 * 64
    return multiple + 8 * dice.randint(1, 7) if dice.random() < 1 / 5 else multiple


def gemms(seed: int, count: int = 100) -> list[Gemm]:
    """Every tenth is a weight gradient, which sums over the tokens. In the others the tokens are M."""
    dice, shapes = random.Random(f"gemm {seed}"), []
    for number in range(count):
        widths = _model_width(dice), _model_width(dice)
        if number % 10 == 9:
            shapes.append(Gemm(*widths, log_uniform(dice, 2048, 32768), "tn"))
        else:
            shapes.append(Gemm(log_uniform(dice, 1, 16384), *widths, dice.choice(("nn", "nt"))))
    return shapes


def row_kernels(seed: int, count: int = 60) -> list[RowKernel]:
    """The kernels take turns. Every third width is odd, and the others are multiples of 8."""
    dice, shapes = random.Random(f"rows {seed}"), []
    for number in range(count):
        width = log_uniform(dice, 64, 262143)
        width = width | 1 if number % 3 == 2 else round(width / 8) * 8
        shapes.append(RowKernel(ROW_KERNELS[number % len(ROW_KERNELS)], -(-ROW_ELEMENTS // width), width))
    return shapes


def attentions(seed: int, count: int = 20) -> list[Attention]:
    """The sizes of a head take turns."""
    dice, shapes = random.Random(f"attention {seed}"), []
    for number in range(count):
        length, tokens = log_uniform(dice, 128, 16384), log_uniform(dice, 4096, 32768)
        batch = max(tokens // length, -(-4096 // length))
        head = HEAD_SIZES[number % len(HEAD_SIZES)]
        shapes.append(Attention(batch, dice.randint(8, 32), length, head, dice.random() < 1 / 2))
    return shapes
