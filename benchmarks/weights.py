"""The rows of 16-bit activations times weights of 4 or 8 bits. The peer has them decoded beforehand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks import narrow
from benchmarks.case import Case, Data, Rows, example

_GROUP, _EXPERTS = 128, 8
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def _against_decoded(name: str, file: str, arguments: Sequence[Tensor], decode: Callable[[], Tensor]) -> Case:
    """`decode` gives [N, K] weights, or those of each expert. The experts have equally many rows."""
    x, dense = arguments[0], list[Tensor]()

    def fill() -> None:
        # Two copies in turn, so that the peer's weights do not stay in L2 either.
        dense[:] = [weights := decode().to(x.dtype).contiguous(), weights.clone()]

    def product(x: Tensor, weights: Tensor) -> Tensor:
        return (
            x @ weights.T
            if weights.ndim == 2
            else (x.unflatten(0, (len(weights), -1)) @ weights.mT).flatten(0, 1)
        )

    turns = itertools.cycle((0, 1))
    columns = arguments[2].shape[-1] if file == "int_weights" else arguments[1].shape[-2]
    return Case(
        example(name, f"narrow/{file}"),
        tuple(arguments),
        lambda *_: product(x.float(), dense[0].float()),
        2 * x.numel() * columns / 1e12,
        peer_name="cuBLAS on 16 bits",
        peer=lambda x, *_: product(x, dense[next(turns)]),
        fill=fill,
        cold=True,
    )


def _random(data: Data, dtype: torch.dtype, *shape: int) -> Tensor:
    """Any bits, in just this shape."""
    blank = torch.empty(*shape[:-1], shape[-1] * dtype.itemsize, dtype=torch.uint8, device=data.device)
    return (blank if data.blank else blank.random_()).view(dtype)


def _nibbles(words: Tensor, order: Sequence[int] = range(8)) -> Tensor:
    return torch.stack([(words >> 4 * place & 15).to(torch.int8) for place in order], -1).flatten(-2)


def _sizes(data: Data, m: int, n: int, k: int) -> tuple[int, int, int]:
    return data.length(m), data.length(n) // 8 * 8, -(-data.length(k) // _GROUP) * _GROUP


def _four_bits(data: Data, layout: str, m: int, n: int, k: int) -> Case:
    (m, n, k), dtype = _sizes(data, m, n, k), torch.bfloat16 if layout == "gptq" else torch.float16
    x = Data(data.device, blank=data.blank).normal(m, k, dtype=dtype)
    packed = _random(data, torch.int32, *((k // 8, n) if layout == "gptq" else (k, n // 8)))
    scales = (torch.rand(k // _GROUP, n, device=data.device) / 100 + 0.005).to(dtype)
    points = _random(data, torch.int32, k // _GROUP, n // 8)

    def decode() -> Tensor:
        if layout == "gptq":
            q, zeros = _nibbles(packed.T).T, _nibbles(points) + 1
        else:
            q, zeros = _nibbles(packed, _AWQ_ORDER), _nibbles(points, _AWQ_ORDER)
        return ((q.unflatten(0, (-1, _GROUP)) - zeros[:, None]) * scales[:, None]).flatten(0, 1).T

    return _against_decoded(f"{layout}_matmul", "int_weights", (x, packed, scales, points), decode)


def gptq(data: Data, m: int, n: int, k: int) -> Case:
    return _four_bits(data, "gptq", m, n, k)


def awq(data: Data, m: int, n: int, k: int) -> Case:
    return _four_bits(data, "awq", m, n, k)


def int8(data: Data, m: int, n: int, k: int) -> Case:
    """Its scales are powers of two, so that 16 bits hold the peer's weights exactly."""
    x, w = data.normal(m, k), data.bytes(n, k).view(torch.int8)
    scales = torch.randint(-11, -8, (len(w),), device=data.device).float().exp2()
    return _against_decoded("int8_matmul", "int_weights", (x, w, scales), lambda: w * scales[:, None])


def mxfp4(data: Data, m: int, n: int, k: int, experts: int = 0) -> Case:
    (m, n, k), batch = _sizes(data, m, n, k), (experts,) * bool(experts)
    m -= m % (experts or 1)
    x, w = Data(data.device, blank=data.blank).normal(m, k), _random(data, torch.uint8, *batch, n, k // 2)
    powers = torch.randint(120, 124, (*batch, n, k // 32), dtype=torch.uint8, device=data.device)
    starts = [data.integers(torch.arange(count + 1) * (m // count)) for count in batch]
    return _against_decoded(
        "mxfp4_grouped_matmul" if experts else "mxfp4_matmul",
        "mxfp4",
        (x, w, powers.view(torch.float8_e8m0fnu), *starts),
        lambda: narrow.decoded(w, (powers - 127.0).exp2().repeat_interleave(2, -1)),
    )


def mxfp4_experts(data: Data, m: int, n: int, k: int) -> Case:
    return mxfp4(data, m, n, k, _EXPERTS)


def _rows(name: str, case: Callable[..., Case], *shapes: tuple[int, int, int]) -> Rows:
    return {f"{name}-{m}x{n}x{k}": partial(case, m=m, n=n, k=k) for m, n, k in shapes}


_FEW, _MANY = (16, 28672, 4096), (1024, 28672, 4096)  # Llama-3-8B's gate and up projection

FEW_ROWS = _rows("gptq", gptq, _FEW, (1, 8192, 8192), (32, 8192, 8192), (32, 8192, 28672)) | _rows(
    "awq", awq, _FEW
)
MANY_ROWS = _rows("gptq", gptq, *((m, *_FEW[1:]) for m in (64, 128, 300, 1024))) | _rows("awq", awq, _MANY)
OTHERS = (
    _rows("int8-weights", int8, _FEW, _MANY)
    | _rows("mxfp4", mxfp4, _FEW, _MANY)
    | _rows("mxfp4-experts", mxfp4_experts, (128, 5760, 4096))
)
