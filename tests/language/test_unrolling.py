"""Unrolled loops, constant tiles, and `-1` in a shape."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.frontend.harness import evaluate, refusal, same


def test_taps_trees_and_constant_tiles(kernel):
    x = np.arange(37 * 8, dtype=np.float32).reshape(37, 2, 4) % 11
    taps, tree = kernel("""
        kernel k(x: f32[M, 2, 4], out taps: f32[M, 8], out tree: f32[M]):
            grid m in tiles(M):
                total = 0
                for d, (w, f) in ((-1, (2, abs)), (1, (-3, floor))):
                    total += w * f(x[m + d, :, :])
                taps[m, :] = reshape(total * array([[1, 2, 3, 4], [0, -1, 0.5, 2]]), [-1, 8])
                t = reshape(x[m, :, :], [-1, 8])
                for s in unroll(2, -1, -1):
                    t = t[:, : 1 << s] + t[:, 1 << s :]
                tree[m] = t[:, 0]
    """)(x)
    padded = np.pad(x, [(1, 1), (0, 0), (0, 0)])
    weights = [[1, 2, 3, 4], [0, -1, 0.5, 2]]
    assert_array_equal(taps, ((2 * padded[:-2] - 3 * padded[2:]) * weights).reshape(-1, 8))
    assert_array_equal(tree, x.sum((1, 2)))


JUMPS = """
total = 0
for outer in range(3):
    for i, d in enumerate((3, 5, 7, 9, 11)):
        if i == 4:
            break
        if d == v:
            continue
        for e, f in zip((1, 2), (10, 20)):
            if e + outer > v:
                break
            total += f
        if d > v + 2:
            break
        total += d
    if total > 200:
        break
    total += 1
"""


def test_jumps_mean_what_they_do_in_python(kernel):
    def in_python(v):
        exec(JUMPS, variables := {"v": v})
        return variables["total"]

    head = "kernel k(x: i64[N], out y: i64[N]):\n grid n in range(N):\n  v = x[n]"
    source = head + JUMPS.replace("\n", "\n  ") + "y[n] = total"
    assert kernel(source)(np.arange(12)).tolist() == [in_python(v) for v in range(12)]


def test_the_type_of_an_array():
    same(evaluate("array([1, 2.5])"), [1, 2.5], "f32")
    same(evaluate("array([[[1], [2]]], u8)"), [[[1], [2]]], "u8")
    same(evaluate("array([True, False])"), [True, False], "bool")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("for s in unroll(N): pass", "must be known at compile time"),
        ("for s in unroll(1 << 62): pass", "more than 100,000 operations"),
        ("for s in unroll(0, 4, 0): pass", "cannot be 0"),
        ("for a, b in (1, 2): pass", "cannot unpack the constant 1"),
        ("for a, b in zip(range(2), (1, 2)): pass", "`zip` takes tuples"),
        ("t = array([[1, 2], [3]])", "differ in length"),
        ("t = array([1, 300], u8)", "300 does not fit u8"),
        ("t = reshape(x[:, :], [-1, 4])", "cannot reshape"),
    ],
)
def test_misuse(statement, message):
    error = refusal(f"kernel k(x: f32[N, 8]):\n grid:\n  {statement}")
    assert message in error.message and error.place.line == 3
