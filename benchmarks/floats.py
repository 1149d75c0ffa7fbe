"""The rows of GEMMs in f32 and f64, named M x N x K. By PyTorch's default, cuBLAS uses no TF32."""

from __future__ import annotations

import dataclasses
from functools import partial
from pathlib import Path

import torch

import tilec
from benchmarks.case import Case, Data, Rows

_SHAPES = (
    (4096, 4096, 4096, "nn"),
    (2048, 2048, 2048, "tn"),
    (8192, 3072, 768, "nt"),
    (3001, 2050, 1777, "nn"),
)


def gemm(data: Data, dtype: torch.dtype, m: int, n: int, k: int, layouts: str) -> Case:
    a = data.normal(k, m, dtype=dtype).T if layouts[0] == "t" else data.normal(m, k, dtype=dtype)
    b = data.normal(n, k, dtype=dtype).T if layouts[1] == "t" else data.normal(k, n, dtype=dtype)
    return Case(
        tilec.load(Path(__file__).with_suffix(".tile")).gemm.using(tuning=False),
        (a, b),
        lambda a, b: a.double() @ b.double(),
        2 * a.numel() * b.shape[-1] / 1e12,
        peer_name="cuBLAS",
        peer=torch.matmul,
        tolerance=1e-6,
    )


def by_fmas(data: Data) -> Case:
    """What operands get that cannot be split."""
    case = gemm(data, torch.float32, *_SHAPES[0])
    kernel = case.kernel.using(pipeline=tilec.Pipeline.default().without("split-products"))
    return dataclasses.replace(case, kernel=kernel, tolerance=1e-5)


def _rows(prefix: str, dtype: torch.dtype) -> Rows:
    return {
        f"{prefix}-{m}x{n}x{k}-{layouts}": partial(gemm, dtype=dtype, m=m, n=n, k=k, layouts=layouts)
        for m, n, k, layouts in _SHAPES
    }


F32, F64 = _rows("sgemm", torch.float32), _rows("dgemm", torch.float64)
F32_BY_FMAS: Rows = {"sgemm-fma-4096": by_fmas}
