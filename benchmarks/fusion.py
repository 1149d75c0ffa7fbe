"""Times each kernel of examples/fusion three ways: fused, unfused, and with its work written as one stage.

    python benchmarks/fusion.py                  every row
    python benchmarks/fusion.py gated attention  the rows whose names start so

The exit status is 1 if an answer is wrong, or a fused kernel misses its mark: to beat the unfused one, and to
take at most 5% longer than the one stage, or for attention 15%.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

try:
    import torch
except ImportError:
    sys.exit("error: the benchmarks need PyTorch with CUDA: pip install torch")

from torch.nn import functional

import tilec
from benchmarks.case import EXAMPLES, Data, Function, wrong_elements
from benchmarks.compiling import Binary
from benchmarks.timing import Arguments, median_seconds, outsizing_l2
from tilec.runtime import driver

WAYS = ("fused", "one stage", "unfused")
DECODER = EXAMPLES / "fusion" / "decoder.tile"


class Form(NamedTuple):
    kernel: str
    arguments: Callable[[Data], Arguments]
    expected: Function
    expected_unfused: Function | None = None  # where the temps' rounding shows
    file: Path = EXAMPLES / "fusion" / "layers.tile"
    one_stage_file: Path = Path(__file__).with_name("one_kernel.tile")
    comparable: Callable[[Any], Any] = lambda answer: answer
    is_arithmetic: bool = True  # else it is bound by memory, and its inputs must not be in L2
    allowance: float = 1.05
    constants: Mapping[str, int] = MappingProxyType({})


def turned_sum(m: int, n: int) -> Form:
    return Form(
        "turned_sum",
        lambda data: (data.normal(m, n), data.normal(n), data.normal(n, m)),
        lambda x, bias, other: functional.silu(x.float() + bias).T + other,
        is_arithmetic=False,
    )


def add_norm_quantise(m: int, n: int) -> Form:
    def expected(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
        total = x + residual
        return total, functional.rms_norm(total.float(), weight.shape, weight.float(), 1e-6)

    def weights(data: Data) -> torch.Tensor:
        return data.normal(n) / 8 + 1  # an outlier would make the steps coarser than the check allows

    return Form(
        "add_norm_quantise",
        lambda data: (data.normal(m, n), data.normal(m, n), weights(data)),
        expected,
        comparable=lambda answer: (answer[0], (answer[1] * answer[2][:, None]).bfloat16()),
        is_arithmetic=False,
    )


def linear(m: int, n: int, k: int) -> Form:
    return Form(
        "linear",
        lambda data: (data.normal(m, k), data.normal(k, n), data.normal(n), data.normal(m, n)),
        lambda x, w, bias, residual: functional.silu((x @ w).float() + bias) + residual,
    )


def gated(m: int, n: int, k: int) -> Form:
    return Form(
        "gated",
        lambda data: (data.normal(m, k), data.normal(k, n), data.normal(k, n)),
        lambda x, gate, up: functional.silu((x @ gate).float()) * (x @ up),
    )


def dequantised_linear(m: int, n: int, k: int) -> Form:
    def arguments(data: Data) -> Arguments:
        steps = data.normal(k, n, dtype=torch.int8) if data.blank else (30 * data.normal(k, n)).to(torch.int8)
        return data.normal(m, k), steps, data.normal(n, dtype=torch.float32)

    return Form(
        "dequantised_linear", arguments, lambda x, q, scale: x @ (q * scale).bfloat16(), is_arithmetic=False
    )


def normed_linear(m: int, n: int, k: int) -> Form:
    return Form(
        "normed_linear",
        lambda data: (data.normal(m, k), data.normal(k), data.normal(k, n)),
        lambda x, gain, w: functional.rms_norm(x.float(), gain.shape, gain.float(), 1e-6).bfloat16() @ w,
        file=DECODER,
        is_arithmetic=False,
    )


def packed_gated(m: int, n: int, k: int) -> Form:
    def expected(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ w).float().chunk(2, dim=1)
        return functional.silu(gate) * up

    return Form(
        "packed_gated",
        lambda data: (data.normal(m, k), data.normal(k, 2 * n)),
        expected,
        file=DECODER,
        is_arithmetic=m > 256,
    )


def rotated_heads(m: int, heads: int, width: int, k: int) -> Form:
    def arguments(data: Data) -> Arguments:
        turns = (data.normal(m, width // 2, dtype=torch.float32) for _ in range(2))
        return data.normal(m, k), data.normal(k, heads * width), *turns

    def expected(x: torch.Tensor, w: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        low, high = (x @ w).view(m, heads, width).chunk(2, dim=2)
        return torch.cat(
            [low * cos[:, None] - high * sin[:, None], low * sin[:, None] + high * cos[:, None]], 2
        )

    return Form(
        "rotated_heads", arguments, expected, file=DECODER, is_arithmetic=False, constants={"D": width}
    )


def attention(batch: int, length: int, width: int, causal: bool = False) -> Form:
    def with_rounded_scores(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        hidden = torch.full((length, length), -torch.inf if causal else 0, device=q.device).triu(1)
        return torch.softmax((q @ k.mT).float() * width**-0.5 + hidden, dim=-1).bfloat16() @ v

    return Form(
        "attention",
        lambda data: tuple(data.normal(batch, length, width) for _ in "qkv"),
        lambda *qkv: functional.scaled_dot_product_attention(*(x[None] for x in qkv), is_causal=causal)[0],
        with_rounded_scores,
        file=EXAMPLES / "fusion" / "attention.tile",
        allowance=1.15,
        constants={"causal": causal},
    )


FORMS = {
    "turned-sum-8192x4096": turned_sum(8192, 4096),
    "add-norm-quantise-16384x4096": add_norm_quantise(16384, 4096),
    "add-norm-quantise-32768x1024": add_norm_quantise(32768, 1024),
    "linear-4096x4096x4096": linear(4096, 4096, 4096),
    "linear-8192x4096x1024": linear(8192, 4096, 1024),
    "gated-4096x8192x4096": gated(4096, 8192, 4096),
    "gated-8192x4096x1024": gated(8192, 4096, 1024),
    "dequantised-16x8192x8192": dequantised_linear(16, 8192, 8192),
    "dequantised-128x8192x8192": dequantised_linear(128, 8192, 8192),
    "attention-32x4096x128": attention(32, 4096, 128),
    "attention-128x1024x64": attention(128, 1024, 64),
    "causal-32x4096x128": attention(32, 4096, 128, causal=True),
    "causal-128x1024x64": attention(128, 1024, 64, causal=True),
    "normed-1x3072x2048": normed_linear(1, 3072, 2048),
    "normed-1x6144x4096": normed_linear(1, 6144, 4096),
    "packed-gated-16x8192x2048": packed_gated(16, 8192, 2048),
    "packed-gated-4096x8192x2048": packed_gated(4096, 8192, 2048),
    "rotated-1x48x128x4096": rotated_heads(1, 48, 128, 4096),
}


def kernel_of(form: Form, way: str) -> tilec.Kernel:
    file = form.one_stage_file if way == "one stage" else form.file
    return tilec.load(file)[form.kernel].using(tuning=False)


def _binary(job: tuple[str, str], target: str) -> Binary:
    torch.set_num_threads(1)
    form, way = FORMS[job[0]], job[1]
    kernel, arguments = kernel_of(form, way).using(target=target), form.arguments(Data("cpu", blank=True))
    pipeline = tilec.Pipeline.default(target).without("fuse-stages") if way == "unfused" else None
    return kernel.specialize(arguments, {**form.constants})[1], kernel.compile(
        *arguments, pipeline=pipeline, **form.constants
    )


def compile_ahead(names: list[str], target: str) -> dict[tuple[str, str], Binary]:
    """In processes, since the compiler is Python."""
    jobs = [(name, way) for name in names for way in WAYS]
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), 16)) as pool:
        return dict(zip(jobs, pool.map(functools.partial(_binary, target=target), jobs, chunksize=1)))


def measure(name: str, binaries: dict[tuple[str, str], Binary]) -> tuple[str, bool]:
    """A row of the table, and whether it meets the mark."""
    form, kernels = FORMS[name], []
    arguments = form.arguments(Data())
    for way in WAYS:
        kernel = kernel_of(form, way)
        instance, variant = kernel.specialize(arguments, {**form.constants})
        assert variant == binaries[name, way][0], "the inputs are not of the kind that was compiled for"
        instance.adopt(*binaries[name, way])
        own = form.expected_unfused if way == "unfused" else None
        expected = (own or form.expected)(*arguments)
        kernels.append(functools.partial(kernel, **form.constants))
        if problem := wrong_elements(form.comparable(kernels[-1](*arguments)), expected):
            return f"| {name} | {way}: {problem} |", False
    inputs = [arguments] if form.is_arithmetic else outsizing_l2(arguments)
    fused, single, apart = median_seconds(kernels, inputs, graphs=True, arithmetic=form.is_arithmetic)
    launches = " → ".join(str(len(binaries[name, way][1].launches)) for way in ("unfused", "fused"))
    times = " | ".join(f"{seconds * 1e6:.1f}" for seconds in (fused, single, apart))
    row = f"| {name} | {launches} | {times} | {fused / single:.3f} | {apart / fused:.2f} |"
    return row, fused <= form.allowance * single and fused < apart


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help="how the names of the rows to run start")
    starts = tuple(parser.parse_args().rows or [""])
    if not (names := [name for name in FORMS if name.startswith(starts)]):
        parser.error(f"no row starts so; the rows are {', '.join(FORMS)}")
    if reason := driver.why_no_gpu() or (not torch.cuda.is_available() and "this PyTorch has no CUDA"):
        print(f"error: the benchmarks need a GPU, but {reason}", file=sys.stderr)
        return 1
    binaries, missed = compile_ahead(names, driver.default_target()), []
    torch.manual_seed(0)
    print(f"{driver.device().name}; times in µs\n")
    print("| Row | Launches | Fused | One stage | Unfused | Fused / one stage | Unfused / fused |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names:
        row, is_met = measure(name, binaries)
        print(row, flush=True)
        missed += [] if is_met else [name]
    if missed:
        print(f"\nmissed the mark: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
