"""The rows that memory bounds. Their work is the bytes that must move: each tensor once."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as functional

from benchmarks.case import (
    TORCH_COMPILE,
    TRITON,
    Case,
    Data,
    Function,
    Rows,
    example,
    streaming,
    torch_compiled,
    triton_kernels,
)
from benchmarks.drawn import RowKernel

_ROW_SHAPES = ((65536, 1024), (32768, 4096), (4096, 32768), (1024, 131072), (2048, 50257))


def copies(data: Data) -> tuple[float, list[Function]]:
    """The GB that a large copy reads and writes, and ways to do it. Neither way is always the faster."""
    source = data.normal(1 << 27)
    target = torch.empty_like(source)
    return 2 * source.nbytes / 1e9, [
        lambda *_: target.copy_(source),
        lambda *_: torch.neg(source, out=target),
    ]


def _streaming(
    name: str, arguments: tuple[torch.Tensor, ...], plain: Function, written: int, in_triton: bool = False
) -> Case:
    """`plain` is the same function in PyTorch, and `written` the bytes of its results."""
    others = {TRITON: lambda: triton_kernels().row_settings(name, arguments[0].shape[1])} if in_triton else {}
    others |= {TORCH_COMPILE: torch_compiled(plain)}
    return streaming(example(name), arguments, plain, written, others=others, cold=True)


def softmax(data: Data, m: int, n: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    x = data.normal(m, n, dtype=dtype)
    return _streaming("softmax", (x,), lambda x: torch.softmax(x, dim=1), x.nbytes, in_triton=True)


def rms_norm(data: Data, m: int, n: int) -> Case:
    def plain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, 1e-6)

    x = data.normal(m, n)
    return _streaming("rms_norm", (x, data.normal(n)), plain, x.nbytes, in_triton=True)


def layer_norm(data: Data, m: int, n: int) -> Case:
    def plain(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias)

    x = data.normal(m, n)
    return _streaming("layer_norm", (x, data.normal(n), data.normal(n)), plain, x.nbytes, in_triton=True)


def cross_entropy(data: Data, m: int, n: int) -> Case:
    def plain(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        lse = logits.float().logsumexp(dim=1)
        return lse - logits.gather(1, labels.long()[:, None])[:, 0], lse

    logits = data.normal(m, n)
    labels = data.integers(torch.randint(logits.shape[1], logits.shape[:1]))
    return _streaming("cross_entropy", (logits, labels), plain, 8 * len(logits), in_triton=True)


def row_kernel_of(data: Data, shape: RowKernel) -> Case:
    rows = {row.__name__: row for row in (softmax, rms_norm, layer_norm, cross_entropy)}
    return rows[shape.kernel](data, shape.m, shape.n)


def gemv(data: Data, m: int, k: int) -> Case:
    a = data.normal(m, k)
    return _streaming("gemv", (a, data.normal(k)), lambda a, x: a @ x, len(a) * a.itemsize)


def add(data: Data) -> Case:
    a, b = (data.normal(1 << 26, dtype=torch.float32) for _ in range(2))
    return _streaming("vector_add", (a, b), lambda a, b: a + b, a.nbytes)


def gelu(data: Data) -> Case:
    x = data.normal(1 << 27)
    return _streaming("gelu", (x,), lambda x: functional.gelu(x), x.nbytes)


def transpose(data: Data, dtype: torch.dtype) -> Case:
    x = data.normal(8192, 16384, dtype=dtype)
    return _streaming("transpose", (x,), lambda x: x.T.contiguous(), x.nbytes)


GEMV: Rows = {f"gemv-{m}x{k}": partial(gemv, m=m, k=k) for m, k in ((28672, 8192), (8192, 28672))}
ROWS: Rows = {
    **{
        f"rows-{row.__name__.replace('_', '-')}-{m}x{n}": partial(row, m=m, n=n)
        for row in (softmax, rms_norm, layer_norm, cross_entropy)
        for m, n in _ROW_SHAPES
    },
    "rows-softmax-f32": partial(softmax, m=32768, n=4096, dtype=torch.float32),
}
ELEMENTWISE: Rows = {"elementwise-add": add, "elementwise-gelu": gelu}
TRANSPOSE: Rows = {
    "transpose-f32": partial(transpose, dtype=torch.float32),
    "transpose-bf16": partial(transpose, dtype=torch.bfloat16),
}
