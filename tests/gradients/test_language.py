"""Each kind of statement and each way of placing a gradient, against central differences.

The forward kernel, the saving one and the backward one all cut their tiles differently.
"""

import numpy as np
import pytest

import tilec
from tests.gradients.differences import build, check
from tilec.dialects import tile
from tilec.dialects.queries import ops_in

SIZES = {"M": 5, "N": 7}
IDS = np.int32([4, 0, 4, 9, 2])  # one twice, and one outside

# The bodies of kernels from `x[M, N]`, `w[N]` and `ids[M]` to `y[M, N] = 0`.
REPEATABLE = {
    "shifted and strided loads": """
        grid m in tiles(M), n in tiles(N):
            y[m, n] = x[m - 1, n + 2] * x[m, 6 - n] * w[None, n * 2]""",
    "a stencil in loops": """
        grid m in tiles(M), n in tiles(N):
            acc = zeros([m, n], f32)
            for d in range(3):
                acc += load(x[m, n + d - 1], fill=w[0]) * w[d]
            y[m, n] = acc""",
    "overlapping windows": """
        grid i in range(M):
            y[i, 0:3] = sin(w[i : i + 3]) * x[i // 2, 0:3] * x[i % 2, 2:5]""",
    "a triangle of tiles": """
        grid m in tiles(M):
            acc = zeros([m, N], f32)
            for k in tiles(maximum(m.start - 2, 0), m.stop):
                age = m.index[:, None] - k.index[None, :]
                acc += where((age >= 0) & (age < 3), tanh(x[m, :] @ x[k, :].T), 0) @ (x[k, :] * w[:])
            y[m, :] = acc""",
    "a window that is a scalar": """
        grid m in tiles(M):
            acc = zeros([m, N], f32)
            for k in tiles(maximum(m.start - (N - 5), 0), m.stop):
                age = m.index[:, None] - k.index[None, :]
                acc += where((age >= 0) & (age <= N - 5), 1.0, 0.0) @ (x[k, :] * w[:])
            y[m, :] = acc""",
    "a carried tile that decays": """
        grid n in tiles(N):
            h = w[n]
            for i in range(M):
                h = h * sigmoid(x[i, n]) + tanh(h)
                y[i, n] = h""",
    "a last value that is used": """
        grid i in range(M):
            h = w[:]
            for j in range(3):
                h = sin(h) * x[i, j]
            y[i, :] = h * h * x[i, :]""",
    "nested recurrences": """
        grid i in range(M):
            h = w[:]
            for j in range(2):
                for k in range(j + 1):
                    h = tanh(h + x[i, k])
                h = h * x[i, :]
            y[i, :] = h * h""",
    "a triangular solve": """
        grid:
            t, i = x[0:4, :], arange(4)
            for r in range(1, 3):
                t = where(i[:, None] == r, sin(t) - (w[0:4] @ (t * t))[None, :], t)
            y[0:4, :] = t * t""",
    "rows that are assigned": """
        grid:
            t = x[0:4, :]
            for r in range(1, 4):
                t[r, :] -= t[r - 1, :] * t[3, :] * w[r]
            y[0:4, :] = t""",
    "a while, a break and a continue": """
        grid i in range(M):
            h = x[i, :]
            while sum(h * h) < 40:
                h = h * 1.5 + 0.1 * sin(h * w[:])
            for j in range(N):
                if w[j] < -1: continue
                if j > i: break
                h = h * w[j] + cos(h)
            y[i, :] = h""",
    "a running maximum": """
        grid m in tiles(M):
            top = full([m], -inf, f32)
            for n in tiles(N):
                top = maximum(top, max(x[m, n] * w[None, n], axis=1))
            y[m, 0] = top * top""",
    "a temp that two stages write": """
        temp t: f32[M, N]
        grid m in tiles(M):
            t[m, :] = x[m, :] * w[:]
        grid m in tiles(1, M):
            t[m, :] = sin(t[m, :]) * x[m - 1, :]
        grid n in tiles(N):
            y[:, n] = t[:, n] * sum(t[:, n], axis=0, keepdims=True)""",
    "a loop and a branch around stages": """
        grid m in tiles(M):
            y[m, :] = x[m, :]
        for step in range(2):
            if N > 3 + 10 * step:
                grid m in tiles(M):
                    y[m, :] = tanh(y[m, :]) * w[:]""",
    "stores that overwrite each other": """
        grid n in tiles(N):
            for i in range(M):
                store(y[i // 2, n], x[i, n] * w[n], where=x[i, n] > -0.5)""",
    "a sum in memory": """
        grid n in tiles(N):
            for i in range(M):
                y[0, n] += x[i, n] * w[n] * (1 + y[0, n])""",
    "sums by atomics": """
        grid i in range(M):
            atomic_add(y[ids[i], :], x[i, :] * w[:])""",
    "a scatter": """
        grid i in range(M):
            y[i, (arange(N) * 3 + ids[i]) % N] = x[i, :] * w[:]""",
    "loops with bounds from data": """
        grid i in range(M):
            h = x[i, :]
            for j in range(ids[i]):
                h = sin(h) + w[:]
            y[i, :] = h""",
    "called kernels": """
        scale(scale(x, w), w, y=y)""",
}
GATHERING = {
    "scans, sorts and a top-k": """
        grid m in tiles(M):
            y[m, :] = cumprod(x[m, :], axis=1, reverse=True) + sort(x[m, :] * w[:], descending=True) * w[:]
            y[m, 0:2] *= topk(x[m, :], 2)[0]""",
    "rows": """
        grid m in tiles(M):
            y[m, :] = x[ids[m], :] * w[ids[m]][:, None]""",
    "from what was just stored": """
        grid m in tiles(M):
            y[m, :] = x[m, :] * w[:]
            y[m, :] = y[m, (arange(N) + 1) % (N + 1)] * y[m, 2, None]""",
    "within a tile": """
        grid i in range(M):
            y[i, :] = sin(x[i, :] * w[:])[(arange(N) * ids[i]) % N]""",
    "ragged ranges that overlap": """
        grid i in range(M), n in tiles(ids[i], N):
            atomic_add(y[0, n], x[i, n] * w[n])""",
}
CALLED = """
kernel scale(x: f32[M, N], w: f32[N], out y: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        y[m, n] = sin(x[m, n]) * w[None, n]
"""


def kernel_of(body):
    head = "kernel f(x: f32[M, N], w: f32[N], ids: i32[M], out y: f32[M, N] = 0):"
    return build(CALLED + head + body.replace("\n    ", "\n"))


def float_atomics(pair):
    return [op for op in ops_in(pair.backward[0], tile.AtomicOp) if op.kind.data == "add"]


@pytest.mark.parametrize("name", REPEATABLE)
def test_without_a_gather_it_needs_no_atomics(name):
    assert not float_atomics(check(kernel_of(REPEATABLE[name]), SIZES | {"ids": IDS}))


@pytest.mark.parametrize("name", GATHERING)
def test_gathers(name):
    check(kernel_of(GATHERING[name]), SIZES | {"ids": IDS})


@pytest.mark.parametrize("unordered", [False, True])
def test_attention_keeps_two_numbers_a_row_and_has_seven_products_or_five(unordered):
    kernel = build("examples/attention.tile", causal=True)
    pair = check(kernel, {"B": 1, "H": 2, "G": 1, "S": 7}, unordered=unordered)
    saved = [p.shape for p in pair.forward[1].parameters if p.name in pair.saved]
    assert [list(map(str, shape)) for shape in saved] == [["B", "H", "S"]] * 2
    assert bool(float_atomics(pair)) == unordered
    assert len(ops_in(pair.backward[0], tile.DotOp)) == (5 if unordered else 7)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("y[:] = (x[:].bitcast(i32) + 1).bitcast(f32)", "bits has no derivative"),
        ("y[1:N] = x[1:N]; y[0] = y[2] * x[0]", "reads back"),
        ("y[:] = x[:] * atomic_add(y[:], x[:])", "is not built"),
        ("atomic_exchange(y[:], x[:])", "atomic_exchange"),
    ],
)
def test_what_has_no_derivative_is_an_error_at_its_line(statement, message):
    lines = "\n        ".join(statement.split("; "))
    kernel = tilec.loads(f"kernel f(x: f32[N], out y: f32[N] = 0):\n    grid:\n        {lines}").f
    with pytest.raises(tilec.CompileError, match=message) as caught:
        kernel.grad()
    assert caught.value.line == 3 + statement.count(";")
