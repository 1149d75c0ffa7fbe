"""The rows of matrix products. A GEMM is named M x N x K."""

from __future__ import annotations

import dataclasses
import itertools
import math
from functools import partial

import torch
import torch.nn.functional as functional

from benchmarks.case import TORCH_COMPILE, TRITON, Case, Data, Rows, example, torch_compiled, triton_kernels
from benchmarks.drawn import Gemm
from tilec import dtypes

_FEW_ROWS = 128  # up to here, reading the weights takes longer than multiplying them


def _teraflop(a: torch.Tensor, b: torch.Tensor) -> float:
    return 2 * a.numel() * b.shape[-1] / 1e12


def gemm(data: Data, m: int, n: int, k: int, layouts: str = "nn") -> Case:
    """`layouts` has a letter for each operand: `t` if it is stored transposed."""
    a = data.normal(k, m).T if layouts[0] == "t" else data.normal(m, k)
    b = data.normal(n, k).T if layouts[1] == "t" else data.normal(k, n)
    return Case(
        example("matmul"),
        (a, b),
        torch.matmul,
        _teraflop(a, b),
        peer_name="cuBLAS",
        peer=torch.matmul,
        others={
            TRITON: lambda: triton_kernels().matmul_settings(a.shape[0]),
            TORCH_COMPILE: torch_compiled(lambda a, b: a @ b),
        },
        cold=m <= _FEW_ROWS,
    )


def gemm_of(data: Data, shape: Gemm) -> Case:
    return dataclasses.replace(gemm(data, shape.m, shape.n, shape.k, shape.layouts), cold=True)


def batched_matmul(data: Data) -> Case:
    a, b = data.normal(8, 2048, 2048), data.normal(8, 2048, 2048)
    return Case(example("batched_matmul"), (a, b), torch.bmm, _teraflop(a, b), "TFLOP/s", "cuBLAS", torch.bmm)


def einsum(data: Data, spec: str, first: tuple[int, ...], second: tuple[int, ...]) -> Case:
    from examples.einsum.einsum import kernel_for  # late, since `--against` may run a tilec with no builder

    a, b, peer = data.normal(*first), data.normal(*second), partial(torch.einsum, spec)
    lengths = dict(zip(spec.partition("->")[0].replace(",", ""), (*a.shape, *b.shape)))
    work = 2 * math.prod(lengths.values()) / 1e12
    return Case(kernel_for(spec, dtypes.bf16), (a, b), peer, work, peer_name="torch.einsum", peer=peer)


# These two peers do only the product, so that a fused epilogue is shown to cost nothing, and wins nothing.
def dense(data: Data) -> Case:
    def layer(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.gelu((x @ w).float() + bias).to(x.dtype)

    x, w, bias = data.normal(4096, 4096), data.normal(4096, 4096), data.normal(4096)
    return Case(
        example("dense"),
        (x, w, bias),
        layer,
        _teraflop(x, w),
        peer_name="cuBLAS, no epilogue",
        peer=lambda x, w, _: x @ w,
        others={TORCH_COMPILE: torch_compiled(layer)},
    )


def gated_matmul(data: Data) -> Case:
    def layer(x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor) -> torch.Tensor:
        return (functional.silu((x @ w_gate).float()) * (x @ w_up)).to(x.dtype)

    x, w_gate, w_up = (data.normal(4096, 4096) for _ in range(3))
    both = data.normal(4096, 4096, 2).flatten(1)
    return Case(
        example("gated_matmul"),
        (x, w_gate, w_up),
        layer,
        _teraflop(x, both),
        peer_name="cuBLAS, no epilogue",
        peer=lambda x, *_: x @ both,
        others={TORCH_COMPILE: torch_compiled(layer)},
    )


def grouped(data: Data) -> Case:
    x, w = data.normal(16384, 4096), data.normal(8, 4096, 4096)
    bounds = [bound * len(x) // 16384 for bound in (0, 700, 3900, 3900, 6531, 9200, 11111, 15800, 16384)]
    ends = data.integers(bounds[1:])

    def by_groups(x: torch.Tensor, w: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[start:end] @ w[e] for e, (start, end) in enumerate(itertools.pairwise(bounds))])

    return Case(
        example("grouped_matmul"),
        (x, w, data.integers(bounds)),
        by_groups,
        _teraflop(x, w),
        peer_name="torch._grouped_mm",
        peer=lambda x, w, _: torch._grouped_mm(x, w, offs=ends),
        graphs=False,
    )


def on_sm_80(case: Case) -> Case:
    return dataclasses.replace(case, kernel=case.kernel.using(target="sm_80"), others={})


GEMM: Rows = {
    **{f"gemm-{size}": partial(gemm, m=size, n=size, k=size) for size in (1024, 2048, 4096, 8192)},
    **{f"gemm-4096-{ab}": partial(gemm, m=4096, n=4096, k=4096, layouts=ab) for ab in ("nt", "tn", "tt")},
    **{
        f"gemm-{m}x{n}x{k}": partial(gemm, m=m, n=n, k=k)
        for m in (16, 128, 2048, 8192)
        for k, n in ((4096, 6144), (4096, 28672), (14336, 4096))
    },
    "gemm-1000x1048x520": partial(gemm, m=1000, n=1048, k=520),
}
FUSED: Rows = {"batched-matmul": batched_matmul, "dense": dense, "gated-matmul": gated_matmul}
EINSUM: Rows = {
    "einsum-gemm": partial(einsum, spec="mk,kn->mn", first=(4096, 4096), second=(4096, 4096)),
    "einsum-heads": partial(einsum, spec="bhsd,hde->bse", first=(4, 32, 2048, 128), second=(32, 128, 4096)),
}
GROUPED: Rows = {"grouped-ragged": grouped}
SM_80: Rows = {"sm80-matmul": lambda data: on_sm_80(gemm(data, 4096, 4096, 4096))}
