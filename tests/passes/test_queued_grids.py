"""Triangular grids whose tiles start longest first, alone or with split-K. The data are small integers."""

import numpy as np
import pytest

from tests.passes.test_shared_loops import GEMM, backend, kernel_with, operands  # noqa: F401
from tests.passes.test_tile_shapes import BF16, exact, integers, label, shape
from tilec.errors import CompileError

TRIANGLE = """
kernel f(q: bf16[B, R, S, 32], k: bf16[B, S, 32], inout z: f32[B, R, S, 32], out y: f32[B, S, 32]):
    grid b in range(B), n in tiles(S):
        acc = zeros([n, 32], f32)
        for r in range(R):
            for m in tiles(n.start, S):
                s = where(m.index[None, :] >= n.index[:, None], k[b, n, :] @ q[b, r, m, :].T, 0)
                p = clip(s, -1, 1).to(bf16)
                acc += p @ q[b, r, m, :]
                atomic_add(z[b, r, m, :], p.T @ k[b, n, :])
        y[b, n, :] = acc
"""
GROWING = TRIANGLE.replace("n.start, S", "n.stop").replace(">=", "<=")
SQUARE = TRIANGLE.replace("n.start, S", "S")


@pytest.mark.parametrize(
    "source, way, sizes",
    [
        (TRIANGLE, {"queued": 1}, (5, 1, 150)),  # several groups of lines, and a short one
        (GROWING, {"queued": 1}, (2, 2, 70)),
        (TRIANGLE, {"split_k": 2}, (3, 3, 130)),
        (GROWING, {"split_k": 4}, (1, 3, 70)),  # a block has no trip
        (TRIANGLE, {"split_k": 2, "resident": 2, "bundled": 1}, (1, 3, 130)),  # two members are spare
        (SQUARE, {"stream_k": 1}, (1, 3, 70)),
    ],
    ids=lambda x: label(x) if isinstance(x, dict) else "",
)
def test_each_tile_and_each_trip_runs_once(backend, source, way, sizes):  # noqa: F811
    batch, rounds, length = sizes
    q, k = integers(batch, rounds, length, 32, dtype=BF16), integers(batch, length, 32, dtype=BF16)
    z = np.zeros(q.shape, np.float32)
    kernel, _ = kernel_with(source, {"@n": 64, "@m": 64, "warps": 4, **way}, (q, k, z), backend=backend)
    y = kernel(q, k, z)
    p = (np.tril if source is GROWING else np.triu)(np.clip(exact(k)[:, None] @ exact(q).mT, -1, 1))
    np.testing.assert_array_equal(y, (p @ exact(q)).sum(axis=1))
    np.testing.assert_array_equal(z, p.mT @ exact(k)[:, None])


@pytest.mark.parametrize(
    "change, way, reason",
    [
        (("", ""), {"stream_k": 1}, "its tiles differ in length"),
        (("n.start, S", "n.start, n.stop + 64"), {"queued": 1}, "grow or shrink"),
        (("n.start, S", "n.start, n.stop + 64"), {"split_k": 2}, "do not fix the trips"),
        (("= acc\n", "= acc + z[b, 0, n, :]\n"), {"split_k": 2}, "it writes before"),
        (("p.T @ k[b, n, :]", "p.T @ acc.to(bf16)"), {"split_k": 2}, "does more than add"),
    ],
    ids=["stream", "band", "split band", "read back", "adds a running sum"],
)
def test_an_obstacle_is_named(change, way, reason):
    q, k = integers(1, 2, 200, 32, dtype=BF16), integers(1, 200, 32, dtype=BF16)
    arguments = q, k, np.zeros(q.shape, np.float32)
    with pytest.raises(CompileError, match=reason):
        kernel_with(TRIANGLE.replace(*change), {"@n": 64, "@m": 64, "warps": 4, **way}, arguments)


def test_even_tiles_are_not_queued():
    with pytest.raises(CompileError, match="grow or shrink"):
        kernel_with(GEMM, shape(64, 32, queued=1), operands(64, 64, 64))
