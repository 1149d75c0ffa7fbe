"""The host's time for a warm call, beside Triton's, and for a warm start. Needs a GPU, PyTorch and Triton.

python benchmarks/host_time.py
"""
# ruff: noqa: E402

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch
import triton
import triton.language as tl

import tilec
from benchmarks.triton_kernels import _matmul

CALLS, ROUNDS = 200, 41  # a round's launches fit the driver's queue, so the host never waits for the GPU
STARTS = 3
N, SIDE = 4096, 256
Call = Callable[[], Any]

SAXPY = """\
kernel saxpy(scale: f32, a: f32[N], b: f32[N], out c: f32[N]):
    grid n in tiles(N):
        c[n] = scale * a[n] + b[n]
"""

# The host has its framework and its tensors; the clock runs from `import tilec` to the first result.
START = """
import sys, time, torch
a = torch.ones(1024, 1024, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
import tilec
c = tilec.load(sys.argv[1]).matmul(a, a)
torch.cuda.synchronize()
seconds = time.perf_counter() - start
assert (c.cpu() == 1024).all()
print(seconds, *{"xdsl", "lark"} & sys.modules.keys())
"""


@triton.jit
def _saxpy(a, b, c, scale, n, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + at, scale * tl.load(a + at, at < n) + tl.load(b + at, at < n), at < n)


@triton.jit
def _add(a, b, c, n, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + at, tl.load(a + at, at < n) + tl.load(b + at, at < n), at < n)


def triton_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    _add[(N // 1024,)](a, b, c, N, BLOCK=1024)
    return c


def triton_saxpy(scale: float, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    _saxpy[(N // 1024,)](a, b, c, scale, N, BLOCK=1024)
    return c


def triton_matmul(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """With pointer loads, which cost its host less than tensor maps would."""
    _matmul[((SIDE // 64) ** 2,)](a, b, c, SIDE, SIDE, SIDE, SIDE, 1, SIDE, 1, ROWS=64, COLUMNS=64)
    return c


def rows() -> Iterator[tuple[str, Call, Call]]:
    """Each with our call and Triton's."""
    add = tilec.load(ROOT / "examples" / "vector_add.tile").vector_add
    a, b, c = torch.randn(3, N, device="cuda")
    yield "add, output passed", lambda: add(a, b, c=c), lambda: triton_add(a, b, c)
    yield "add, output allocated", lambda: add(a, b), lambda: triton_add(a, b, torch.empty_like(a))
    yield "add, new addresses", *moving(add, triton_add, torch.randn(1 << 13, 3, N, device="cuda"))

    saxpy = tilec.loads(SAXPY).saxpy
    ours, theirs = itertools.count(0.5), itertools.count(0.5)
    yield (
        "saxpy, a new scalar",
        lambda: saxpy(next(ours), a, b, c=c),
        lambda: triton_saxpy(next(theirs), a, b, c),
    )

    matmul = tilec.load(ROOT / "examples" / "matmul.tile").matmul
    matrices = torch.randn(1 << 13, 3, SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    x, y, z = matrices[0]
    yield "matmul, output passed", lambda: matmul(x, y, c=z), lambda: triton_matmul(x, y, z)
    yield "matmul, output allocated", lambda: matmul(x, y), lambda: triton_matmul(x, y, torch.empty_like(x))
    yield "matmul, new addresses", *moving(matmul, triton_matmul, matrices)

    operator = add.as_torch_op()
    yield "add, as a custom operator", lambda: operator(a, b), lambda: triton_add(a, b, torch.empty_like(a))


def moving(kernel: tilec.Kernel, peer: Callable[..., Any], triples: torch.Tensor) -> tuple[Call, Call]:
    """Each call takes the next of more tensors than any cache of addresses would hold."""
    views = [triple.unbind() for triple in triples]
    ours, theirs = itertools.cycle(views), itertools.cycle(views)

    def our_call() -> Any:
        a, b, c = next(ours)
        return kernel(a, b, c=c)

    def their_call() -> Any:
        a, b, c = next(theirs)
        return peer(a, b, c)

    return our_call, their_call


def check(ours: Call, theirs: Call) -> None:
    for _ in range(4):  # the later calls take the warm path
        got = (result := ours()).clone()
        result.fill_(torch.nan)
        expected = (result := theirs()).clone()
        result.fill_(torch.nan)
        torch.testing.assert_close(got, expected)


def microseconds(*calls: Call) -> list[float]:
    """For each, the median of rounds, which they take in turn."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, samples):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            taken.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(taken) for taken in samples]


def start_seconds() -> tuple[float, float]:
    """With an empty cache, and the median with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        environment = os.environ | {"TILEC_CACHE_DIR": cache, "PYTHONPATH": path}
        command = [sys.executable, "-c", START, ROOT / "examples" / "matmul.tile"]
        cold, *warm = (subprocess.check_output(command, env=environment).split() for _ in range(1 + STARTS))
    assert all(len(words) == 1 for words in warm), f"a warm start imported the compiler: {warm}"
    return float(cold[0]), statistics.median(float(words[0]) for words in warm)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'µs a call':<28}{'tilec':>8}{'Triton':>8}{'ratio':>8}")
    for name, ours, theirs in rows():
        check(ours, theirs)
        our_time, their_time = microseconds(ours, theirs)
        print(f"{name:<28}{our_time:8.2f}{their_time:8.2f}{our_time / their_time:8.2f}")
    print("from `import tilec` to a matmul's result: {:.2f} s cold, {:.3f} s warm".format(*start_seconds()))
