"""What is measured: the rows in their groups, and the ratio to its peers that each group aims for."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks import (
    attention,
    bandwidth,
    convolutions,
    drawn,
    example_products,
    examples,
    field,
    floats,
    narrow,
    products,
    users,
    weights,
)
from benchmarks.case import Case, Rows, rows_of
from benchmarks.field import drawn as drawn_field


@dataclass(frozen=True)
class Group:
    title: str
    rows: Rows
    worst: float | None = None  # the target for every row
    mean: float | None = None  # the target for their geometric mean
    tenth: float | None = None  # the target for nine rows in ten
    compiles: bool = False  # whether the targets are for peers that `--quick` does without


# These rows time the compilation of a case, not its call.
COMPILE: Rows = {
    "compile-matmul": products.GEMM["gemm-4096"],
    "compile-attention": attention.HEAD_128["attention-128-4k-causal"],
}
TUNED = "tuned-"  # starts the names of the rows that `tuned.py` times
GROUPS = (
    Group("GEMM", products.GEMM, 0.90, 1.00),
    Group("batched and fused GEMM", products.FUSED),
    Group("einsum, from IR", products.EINSUM, 0.90),
    Group("f32 GEMM", floats.F32, 1.7),
    Group("f32 GEMM by FMAs", floats.F32_BY_FMAS),
    Group("f64 GEMM", floats.F64, 0.90),
    Group("grouped GEMM", products.GROUPED, 1.0),
    Group("convolution", convolutions.RESNET, 0.7, 1.0),
    Group("fused convolution", convolutions.FUSED, 0.95),
    Group("convolution backward", convolutions.GRADIENTS, 0.90),
    Group("attention, head 128", attention.HEAD_128, 1.00, 1.05),
    Group("attention, head 64", attention.HEAD_64, 0.95),
    Group("attention, head 256", attention.HEAD_256, 0.95),
    Group("causal attention from parts", attention.FROM_PARTS, 1 / 1.15),
    Group("attention backward", attention.BACKWARD, 0.8),
    Group("paged decode", attention.DECODE, 0.80),
    Group("latent decode", attention.LATENT_DECODE),
    Group("GEMV", bandwidth.GEMV, 0.90),
    Group("softmax, norms, loss", bandwidth.ROWS, 0.90),
    Group("elementwise", bandwidth.ELEMENTWISE, 0.90),
    Group("transpose", bandwidth.TRANSPOSE, 0.90),
    Group("fp8 GEMM", narrow.FP8, 0.95),
    Group("fp8 GEMM, block scales", narrow.FP8_BLOCKS, 0.95),
    Group("NVFP4 GEMV", narrow.NVFP4_GEMV, 0.6),
    Group("NVFP4 GEMV against bf16", narrow.NVFP4_GEMV_AGAINST_BF16, 2.0),
    Group("NVFP4 GEMM against bf16", narrow.NVFP4_GEMM | example_products.NVFP4, 0.85),
    Group("NVFP4 GEMM, few rows", narrow.NVFP4_FEW_ROWS, 1.2),
    Group("4-bit weights, few rows", weights.FEW_ROWS, 2.2),
    Group("4-bit weights, many rows", weights.MANY_ROWS, 0.90),
    Group("other narrow weights", weights.OTHERS),
    Group("sm_80 code", products.SM_80 | attention.SM_80),
    Group("attention, two scores", users.TWO_SCORES, 1.08),
    Group("attention over fp8", users.FP8_KEYS_AND_VALUES, 0.90),
    Group("short dense layer", users.DENSE_SHORT, 1.00),
    Group("long scan", rows_of("field", field.prefix_sum), 1.0),
    Group("row scan", rows_of("field", field.row_cumsum), 1.0, compiles=True),
    Group("long sort", rows_of("field", field.sort)),
    Group("row sort", rows_of("field", field.row_sort), 1.5),
    Group("top-k, sampling", rows_of("field", field.topk, field.sampling), 3.0, compiles=True),
    Group("statistics", rows_of("field", field.bn_stats, field.groupnorm_silu), 1.1, compiles=True),
    Group("stencils", rows_of("field", field.blur, field.causal_conv1d), 1.5, compiles=True),
    Group("sparse rows", rows_of("field", field.spmv), 0.7),
    Group("histogram", rows_of("field", field.histogram)),
    Group("recurrences", rows_of("field", field.selective_scan, field.gated_delta)),
    Group("other examples", examples.ROWS | example_products.QUANTIZERS, 0.7),
    Group("other products", example_products.PRODUCTS),
    Group("compile time", COMPILE, 1.0),
    Group("window and soft cap", attention.WINDOW, 1.3),
)
ROWS: Rows = {name: row for group in GROUPS for name, row in group.rows.items()}


def drawn_groups(seed: int, count: int | None = None) -> tuple[Group, ...]:
    """Attention comes first: the other rows compile while cuDNN plans for each of its shapes."""

    def rows(
        draw: Callable[..., Sequence[object]], case_of: Callable[..., Case], start: str = "drawn-"
    ) -> Rows:
        shapes = draw(seed) if count is None else draw(seed, count)
        return {f"{start}{shape}": partial(case_of, shape=shape) for shape in shapes}

    tuned = rows(lambda seed, count=20: drawn.gemms(seed, count), products.gemm_of, TUNED)
    return (
        Group("drawn attention", rows(drawn.attentions, attention.forward_of), 1.00, 1.12),
        Group("drawn GEMM", rows(drawn.gemms, products.gemm_of), 0.85, 1.00, 0.93),
        Group("drawn row kernels", rows(drawn.row_kernels, bandwidth.row_kernel_of), 0.80, 0.95),
        *(Group(f"drawn {kind}", of_kind) for kind, of_kind in drawn_field.rows(seed, count).items()),
        Group("GEMM against its tuning", tuned, tenth=1 / 1.05),
    )


def rows_matching(patterns: Sequence[str], names: Iterable[str] = ROWS) -> list[str]:
    """A pattern is the start of a name, and may hold `*`. One that ends in `$` is a whole name."""
    wildcards = [pattern[:-1] if pattern.endswith("$") else f"{pattern}*" for pattern in patterns]
    return [name for name in names if any(fnmatch.fnmatchcase(name, wildcard) for wildcard in wildcards)]
