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
from collections.abc import Callable, Iterator, Sequence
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


def rows() -> Iterator[tuple[str, Call, Call]]:
    """Each with our call and Triton's. Triton's matmul has pointer loads, so it makes no tensor maps."""
    add = tilec.load(ROOT / "examples" / "vector_add.tile").vector_add
    vectors, line = torch.randn(1 << 13, 3, N, device="cuda"), (N // 1024,)

    def our_add(a: Any, b: Any, c: Any = None) -> Any:
        return add(a, b) if c is None else add(a, b, c=c)

    def their_add(a: Any, b: Any, c: Any = None) -> Any:
        c = torch.empty_like(a) if c is None else c
        _add[line](a, b, c, c.numel(), BLOCK=1024)
        return c

    yield from three_ways("add", our_add, their_add, vectors)

    shapes = [triple[:, : N - 16 * number].unbind() for number, triple in enumerate(vectors[:32])]
    yield "add, 32 shapes in turn", in_turn(our_add, shapes), in_turn(their_add, shapes)

    matmul = tilec.load(ROOT / "examples" / "matmul.tile").matmul
    matrices, square = torch.randn(1 << 13, 3, SIDE, SIDE, device="cuda", dtype=torch.bfloat16), (16,)

    def our_matmul(a: Any, b: Any, c: Any = None) -> Any:
        return matmul(a, b) if c is None else matmul(a, b, c=c)

    def their_matmul(a: Any, b: Any, c: Any = None) -> Any:
        c = torch.empty_like(a) if c is None else c
        _matmul[square](a, b, c, SIDE, SIDE, SIDE, SIDE, 1, SIDE, 1, ROWS=SIDE // 4, COLUMNS=SIDE // 4)
        return c

    yield from three_ways("matmul", our_matmul, their_matmul, matrices)

    saxpy, (a, b, c) = tilec.loads(SAXPY).saxpy, vectors[0]

    def our_saxpy(scale: float) -> Any:
        return saxpy(scale, a, b, c=c)

    def their_saxpy(scale: float) -> Any:
        _saxpy[line](a, b, c, scale, N, BLOCK=1024)
        return c

    scales = [(number + 0.5,) for number in range(1 << 13)]
    yield "saxpy, a new scalar", in_turn(our_saxpy, scales), in_turn(their_saxpy, scales)
    yield "add, as a custom operator", in_turn(add.as_torch_op(), [(a, b)]), in_turn(their_add, [(a, b)])


def three_ways(
    name: str, ours: Callable[..., Any], theirs: Callable[..., Any], tensors: torch.Tensor
) -> Iterator[tuple[str, Call, Call]]:
    triples = [triple.unbind() for triple in tensors]  # more than any cache of addresses would hold
    ways = {"output passed": triples[:1], "output allocated": [triples[0][:2]], "new addresses": triples}
    for way, arguments in ways.items():
        yield f"{name}, {way}", in_turn(ours, arguments), in_turn(theirs, arguments)


def in_turn(function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> Call:
    """Each call takes the next arguments."""
    return itertools.starmap(function, itertools.cycle(arguments)).__next__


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
