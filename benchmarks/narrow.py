"""The rows of fp8 and NVFP4."""

from __future__ import annotations

import dataclasses
from functools import partial

import torch

from benchmarks.case import Case, Data, Rows, example

_FP8, _BLOCK = torch.float8_e4m3fn, 128
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6)


def fp8(data: Data, *shape: int) -> torch.Tensor:
    return data.normal(*shape, dtype=_FP8) if data.blank else data.normal(*shape).to(_FP8)


def _scaled_mm(
    a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor
) -> torch.Tensor:
    """Without fast accumulation, cuBLAS too adds its partial sums into f32."""
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=False)


def fp8_gemm(data: Data, size: int) -> Case:
    a, b = fp8(data, size, size), fp8(data, size, size)
    scales = (torch.tensor(scale, device=data.device) for scale in (0.5, 0.25))
    return Case(
        example("fp8_matmul", "narrow/fp8_matmul"),
        (a, b, *scales),
        lambda a, b, a_scale, b_scale: (a.float() * a_scale) @ (b.float() * b_scale).T,
        2 * a.numel() * len(b) / 1e12,
        peer_name="cuBLAS",
        peer=_scaled_mm,
    )


def fp8_block_gemm(data: Data, size: int, by_rows: bool = False) -> Case:
    """The scales of a lie by rows, or by columns as cuBLAS and DeepGEMM demand. The peer has just two."""

    def product(
        a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor
    ) -> torch.Tensor:
        b_scales = b_scales.repeat_interleave(_BLOCK, 0)[: len(b)]
        a_scales, b_scales = (x.repeat_interleave(_BLOCK, 1)[:, : a.shape[1]] for x in (a_scales, b_scales))
        return (a.float() * a_scales) @ (b.float() * b_scales).T

    plain = fp8_gemm(data, size)
    a, b, *two_scales = plain.arguments
    blocks = -(-len(a) // _BLOCK)
    a_scales, b_scales = (torch.rand(blocks, rows, device=data.device) + 0.5 for rows in (len(a), blocks))
    return dataclasses.replace(
        plain,
        kernel=example("fp8_block_matmul", "narrow/fp8_block_matmul"),
        arguments=(a, b, a_scales.T.contiguous() if by_rows else a_scales.T, b_scales),
        expected=product,
        peer_name="cuBLAS, no blocks",
        peer=lambda a, b, *_: _scaled_mm(a, b, *two_scales),
    )


def nvfp4(data: Data, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    *rows, depth = map(data.length, shape)
    packed = torch.empty(*rows, depth // 16 * 8, dtype=torch.uint8, device=data.device)
    scales = torch.rand(*rows, depth // 16, device=data.device) / 4
    return packed if data.blank else packed.random_(), scales.to(_FP8)


def decoded(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()
    return torch.tensor(_FP4_VALUES, device=packed.device)[codes] * scales.float().repeat_interleave(16, -1)


def nvfp4_gemv(data: Data, m: int, k: int) -> Case:
    arguments = (*nvfp4(data, m, k), *nvfp4(data, k))
    return Case(
        example("nvfp4_gemv", "narrow/nvfp4"),
        arguments,
        lambda a, a_scales, x, x_scales: decoded(a, a_scales) @ decoded(x, x_scales),
        (sum(argument.nbytes for argument in arguments) + 2 * len(arguments[0])) / 1e9,
        "GB/s",
        cold=True,
    )


def _against_bf16(case: Case) -> Case:
    """The peer multiplies the same numbers, decoded beforehand, and is credited with the same work."""
    operands: list[torch.Tensor] = []

    def decode() -> None:
        operands[:] = (decoded(*case.arguments[i : i + 2]).bfloat16() for i in (0, 2))

    return dataclasses.replace(
        case, peer_name="cuBLAS on bf16", peer=lambda *_: operands[0] @ operands[1].t(), fill=decode
    )


def nvfp4_gemv_against_bf16(data: Data, m: int, k: int) -> Case:
    return _against_bf16(nvfp4_gemv(data, m, k))


def nvfp4_gemm(data: Data, m: int, n: int, k: int) -> Case:
    a, b = nvfp4(data, m, k), nvfp4(data, n, k)
    case = Case(
        example("nvfp4_matmul", "narrow/nvfp4"),
        (*a, *b),
        lambda a, a_scales, b, b_scales: decoded(a, a_scales) @ decoded(b, b_scales).T,
        4 * a[0].numel() * len(b[0]) / 1e12,
    )
    return _against_bf16(case)


FP8: Rows = {f"fp8-gemm-{size}": partial(fp8_gemm, size=size) for size in (4096, 8192)}
FP8_BLOCKS: Rows = {f"fp8-blocks-{size}": partial(fp8_block_gemm, size=size) for size in (4096, 8192)}
FP8_BLOCKS["fp8-blocks-by-rows-4096"] = partial(fp8_block_gemm, size=4096, by_rows=True)
NVFP4_GEMV: Rows = {"nvfp4-gemv-copy": partial(nvfp4_gemv, m=7168, k=16384)}
NVFP4_GEMV_AGAINST_BF16: Rows = {"nvfp4-gemv-bf16": partial(nvfp4_gemv_against_bf16, m=7168, k=16384)}
NVFP4_GEMM: Rows = {"nvfp4-gemm-4096": partial(nvfp4_gemm, m=4096, n=4096, k=4096)}
NVFP4_FEW_ROWS: Rows = {"nvfp4-gemm-128x7168x16384": partial(nvfp4_gemm, m=128, n=7168, k=16384)}
