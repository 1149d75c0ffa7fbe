"""A row for each example with a product or a narrow format that no other group times."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as functional
from torch import Tensor

from benchmarks import attention, convolutions, narrow
from benchmarks.case import Case, Data, Function, example, rows_of, streaming
from benchmarks.examples import beside_pytorch


def _against(name: str, arguments: list[Tensor], plain: Function, operations: float, peer: str) -> Case:
    return Case(example(name), tuple(arguments), plain, operations / 1e12, peer_name=peer, peer=plain)


def attention_forward(data: Data) -> Case:
    def with_lse(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        sums = [(x.float() @ y.float().mT * q.shape[-1] ** -0.5).logsumexp(-1) for x, y in zip(q, k)]
        return case.expected(q, k, v), torch.stack(sums)

    case = attention.forward(data, 128, 2048, causal=False)
    kernel, name = example("attention_forward", "attention_backward"), "cuDNN, no sums"
    return dataclasses.replace(case, kernel=kernel, expected=with_lse, peer_name=name, others={})


def packed_attention(data: Data) -> Case:
    """The sequences are of one length, so that the peer can take them as a batch."""

    def plain(*arguments: Tensor) -> Tensor:
        batches = (x.unflatten(0, (8, -1)).transpose(1, 2) for x in arguments[:3])
        return attention.library("cuDNN", True, *batches).transpose(1, 2).flatten(0, 1)

    q, k, v = (data.normal(16384, 16, 128) for _ in range(3))
    starts = data.integers(torch.arange(9) * (len(q) // 8))
    return _against("packed_attention", [q, k, v, starts], plain, 2 * q.numel() * len(q) / 8, "cuDNN")


def conv2d_by_rows(data: Data) -> Case:
    return dataclasses.replace(
        convolutions.forward(data, 128, 64), kernel=example("conv2d_by_rows", "conv2d"), keywords={}
    )


def int8_matmul(data: Data) -> Case:
    x, w = (data.bytes(4096, 4096).view(torch.int8) for _ in range(2))
    return Case(
        example("int8_matmul"),
        (x, w, *data.normal(2, 4096, dtype=torch.float32)),
        lambda x, w, x_scale, w_scale: x.float() @ w.float().T * x_scale[:, None] * w_scale,
        2 * x.numel() * len(w) / 1e12,
        peer_name="cuBLAS, no scales",
        peer=lambda x, w, *_: torch._int_mm(x, w.T),
    )


def linear_backward(data: Data) -> Case:
    def plain(dy: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return dy @ w.T, x.T @ dy, dy.sum(0)

    dy, x, w = data.normal(8192, 4096), data.normal(8192, 4096), data.normal(4096, 4096)
    return _against("linear_backward", [dy, x, w], plain, 4 * len(x) * w.numel(), "cuBLAS")


def matmul_bias_relu(data: Data) -> Case:
    def plain(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x, w)

    x, w = data.normal(4096, 4096), data.normal(4096, 4096)
    return _against("matmul_bias_relu", [x, w, data.normal(4096)], plain, 2 * len(x) * w.numel(), "cuBLAS")


def mlp(data: Data) -> Case:
    def plain(x: Tensor, w_in: Tensor, bias: Tensor, w_out: Tensor) -> Tensor:
        return functional.gelu(torch.addmm(bias, x, w_in)) @ w_out

    x, w_in = data.normal(131072, 128), data.normal(128, 512)
    arguments = [x, w_in, data.normal(512), data.normal(512, 128)]
    return _against("mlp", arguments, plain, 4 * len(x) * w_in.numel(), "cuBLAS")


def split_k_matmul(data: Data) -> Case:
    a, b = data.normal(512, 65536), data.normal(65536, 512)
    return _against("split_k_matmul", [a, b], torch.matmul, 2 * len(a) * b.numel(), "cuBLAS")


def nvfp4_dual_matmul(data: Data) -> Case:
    def plain(a: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return functional.silu(a @ first.T) * (a @ second.T)

    operands = [narrow.nvfp4(data, rows, 4096) for rows in (1024, 4096, 4096)]
    return _on_decoded("nvfp4_dual_matmul", operands, (), plain, 2 * operands[1][0].numel())


def nvfp4_grouped_matmul(data: Data) -> Case:
    """The groups are of one size, so that the peer can take them as a batch."""

    def plain(a: Tensor, b: Tensor) -> Tensor:
        return (a.unflatten(0, (8, -1)) @ b.mT).flatten(0, 1)

    a, b = narrow.nvfp4(data, 4096, 4096), narrow.nvfp4(data, 8, 4096, 4096)
    starts = data.integers(torch.arange(9) * (len(a[0]) // 8))
    return _on_decoded("nvfp4_grouped_matmul", [a, b], (starts,), plain, b[0][0].numel())


def _on_decoded(
    name: str, operands: list[tuple[Tensor, Tensor]], rest: tuple[Tensor, ...], plain: Function, bytes: int
) -> Case:
    """Each row of the first operand meets so many bytes of the others."""
    decoded: list[Tensor] = []

    def decode() -> None:
        decoded[:] = (narrow.decoded(*operand).bfloat16() for operand in operands)

    return Case(
        example(name, "narrow/nvfp4"),
        (*(x for operand in operands for x in operand), *rest),
        lambda *_: plain(*(x.float() for x in decoded)),
        4 * len(operands[0][0]) * bytes / 1e12,
        peer_name="cuBLAS on bf16",
        peer=lambda *_: plain(*decoded),
        fill=decode,
        tolerance=1e-2,
    )


def quantize_nvfp4(data: Data) -> Case:
    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().unflatten(1, (-1, 16))
        scales = (blocks.abs().amax(2, True).double() / 6).float().to(torch.float8_e4m3fn)
        values = (blocks / scales.float()).flatten(1)
        halfway = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=x.device)
        down, up = (torch.bucketize(values.abs(), halfway, right=r, out_int32=True) for r in (False, True))
        codes = torch.where(down % 2 == 0, down, up) + 8 * values.signbit()  # a tie goes to the even one
        return codes[:, ::2] + 16 * codes[:, 1::2], scales[..., 0]

    x = data.normal(8192, 8192)
    kernel = example("quantize_nvfp4", "narrow/quantize")
    return beside_pytorch(streaming(kernel, [x], plain, x.numel() * 9 // 16, tolerance=0, graphs=False))


def quantize_mxfp8(data: Data) -> Case:
    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().unflatten(1, (-1, 32))
        scales = ((blocks.abs().amax(2, True).view(torch.int32) >> 23) - 8 << 23).view(torch.float32)
        return (blocks / scales).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scales[..., 0]

    x = dataclasses.replace(data, longest=data.longest and 64).normal(8192, 8192)
    kernel = example("quantize_mxfp8", "narrow/quantize")
    return streaming(kernel, [x], plain, x.numel() * 33 // 32, tolerance=0)


QUANTIZERS = rows_of("example", quantize_nvfp4, quantize_mxfp8)
PRODUCTS = rows_of(
    "example",
    *(attention_forward, packed_attention, conv2d_by_rows, int8_matmul, linear_backward, matmul_bias_relu),
    *(mlp, split_k_matmul),
)
NVFP4 = rows_of("example", nvfp4_dual_matmul, nvfp4_grouped_matmul)
