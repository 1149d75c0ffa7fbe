"""Axes too long for the chip give the answers of NumPy, in as few sweeps as their dependences allow."""

import ml_dtypes
import numpy as np
import pytest
from xdsl.dialects import scf

import tilec
from tests.passes.rewritten import Rewritten, surrounded
from tilec.cost import capacity
from tilec.passes.rewriting import ops_in
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.stream_long_axes import StreamLongAxes

LONG = 33001  # the least size class that is streamed, where no cluster can hold it
SCANNED = 9001


def data(*shape, dtype=np.float32, high=9):
    """Small integers, so that sums are exact in any order."""
    return surrounded(np.random.default_rng(shape).integers(1, high, shape).astype(dtype))


def blank(*shape, dtype=np.float32):
    return surrounded(np.full(shape, -1, dtype))


@pytest.fixture(autouse=True)
def without_clusters(monkeypatch):
    """Rows that a cluster would hold are streamed too, so that the tests can be four times shorter."""
    monkeypatch.setattr(capacity, "largest_cluster", lambda stage: 1)


def rewrite(source, *inputs, **outputs):
    return Rewritten(source, [Specialize(), Simplify(), StreamLongAxes()], *inputs, **outputs)


def run(source, backend, *inputs, chunk=2999, **outputs):
    """Gives the number of loops. `chunk` is the size of chunks on `ref`."""
    streamed = rewrite(source, *inputs, **outputs)
    streamed.run(backend, lambda axis: chunk if axis.name.startswith("chunk") else 50)
    for array in (x for x in (*inputs, *outputs.values()) if getattr(x, "dtype", None) == np.float32):
        assert np.isnan(array.base).sum() == array.base.size - array.size
    return len(ops_in(streamed.module, scf.ForOp))


def vector_kernel(*lines, x="x: f32[N]"):
    return f"kernel f({x}, out y: f32[N]):\n    grid:\n" + "".join(f"        {line}\n" for line in lines)


SOFTMAX = """
kernel f(x: f32[M, N], out y: f32[M, N]):
    grid m in tiles(M):
        e = exp(x[m, :] - max(x[m, :], axis=1, keepdims=True))
        y[m, :] = e / sum(e, axis=1, keepdims=True)
"""


def test_softmax_takes_a_sweep_for_each_level(backend):
    x, y = data(2, LONG), blank(2, LONG)
    assert run(SOFTMAX, backend, x, y=y) == 3
    e = np.exp(x.astype(np.float64) - 8)
    np.testing.assert_allclose(y, e / e.sum(axis=1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("length", [0, 1000, 32768])
def test_a_row_that_fits_stays_whole(length):
    assert not ops_in(rewrite(SOFTMAX, data(2, length), y=blank(2, length)).module, scf.ForOp)


def test_a_million_elements_are_summed(backend):
    x, y = data(1_000_003), blank(1)
    assert (
        run("kernel f(x: f32[N], out y: f32[1]):\n    grid:\n        y[0] = sum(x[:])\n", backend, x, y=y)
        == 1
    )
    assert y[0] == x.sum(dtype=np.float64)


def test_long_columns_leave_room_for_their_neighbours(backend):
    source = """
kernel f(x: f32[M, N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = sum(x[:, n], axis=0)
"""
    x, y = data(2100, 20), blank(20)
    assert run(source, backend, x, y=y, chunk=999) == 1
    np.testing.assert_array_equal(y, x.sum(axis=0))


def shifted(x, by):
    return np.concatenate([x[by:], np.zeros(by, x.dtype)])


# The lines of a kernel, its number of loops, and its answer.
VECTORS = {
    "independent reductions share a sweep": (
        ["y[:] = x[:] + sum(x[:]) + max(-x[:]) + min(x[:] + 1) + sum(x[:] * x[:])"],
        2,
        lambda x: x + x.sum() - 1 + 2 + (x * x).sum(),
    ),
    "positions": (
        ["y[:] = argmax(x[:] + (arange(N) == 20000) * 50) - arange(N)"],
        3,
        lambda x: 20000 - np.arange(len(x)),
    ),
    "slices, gathers and masks": (
        [
            "v = x[3:N + 3] + load(x[N - 1 - arange(N)], fill=100, where=x[:] > 2)",
            "store(y[:], v, where=v > 9)",
        ],
        1,
        lambda x: np.where((v := shifted(x, 3) + np.where(x > 2, x[::-1], 100)) > 9, v, -1),
    ),
    "a branch that gives the axis": (
        [
            "v = x[:]",
            "if x[0] > 0:",
            "    v = v * 2 + sum(v)",
            "if x[0] < 0:",
            "    v = x[1:N + 1]",
            "y[:] = v",
        ],
        2,
        lambda x: 2 * x + x.sum(),
    ),
    "inside a loop and a branch": (
        [
            "v = x[:] + 1",
            "total = sum(v)",
            "for i in range(3):",
            "    if i != 1:",
            "        total += max(v * i)",
            "y[:] = v + total",
        ],
        4,
        lambda x: x + 1 + (x + 1).sum() + 18,
    ),
    "indexing another axis": (
        ["t = x[:][:, None] * arange(4)[None, :]", "y[:] = t[:, 3]"],
        1,
        lambda x: 3 * x,
    ),
    "a store that is read back": (
        ["y[:] = x[:] * 2", "y[:] = y[:] + sum(y[1:N + 1])"],
        3,
        lambda x: 2 * x + 2 * x[1:].sum(),
    ),
    "atomics": (
        ["y[:] = 1", "atomic_add(y[arange(N) % 7], x[:])"],
        2,
        lambda x: 1 + np.bincount(np.arange(len(x)) % 7, x, len(x)),
    ),
}


@pytest.mark.parametrize("case", VECTORS)
def test_a_long_vector(case, backend):
    lines, loops, expected = VECTORS[case]
    x, y = data(LONG), blank(LONG)
    assert run(vector_kernel(*lines), backend, x, y=y) == loops
    np.testing.assert_array_equal(y, expected(x))


def backwards(x):
    return np.cumsum(x[::-1])[::-1]


LAST_BIG = "fn last_big(a, b):\n    return where(b > 7, b, a)\n"  # associative, and does not commute


def last_big(x):
    return x[np.maximum.accumulate(np.where(x > 7, np.arange(len(x)), 0))]


SCANS = {
    "forwards": ("cumsum(x[:])", 1, np.cumsum),
    "backwards": ("cumsum(x[:], reverse=True)", 1, backwards),
    "both ways": (
        "cumsum(x[:]) - 2 * cumsum(x[:], reverse=True)",
        2,
        lambda x: np.cumsum(x) - 2 * backwards(x),
    ),
    "one inside the other": (
        "cumsum(cumsum(x[:]) % 3, reverse=True)",
        2,
        lambda x: backwards(np.cumsum(x) % 3),
    ),
    "in order": (
        "scan(last_big, x[:] * (1 + arange(N) % 3))",
        1,
        lambda x: last_big(x * (1 + np.arange(len(x)) % 3)),
    ),
    "a fold": ("reduce(last_big, (x[:] + arange(N)) * (arange(N) < 5000))", 1, lambda x: x[4999] + 4999),
    "a fold of a backward scan": (
        "reduce(last_big, cumsum(x[:], reverse=True))",
        1,
        lambda x: (s := backwards(x))[s > 7][-1],
    ),
}


@pytest.mark.parametrize("case", SCANS)
def test_scans_and_folds_run_on_from_chunk_to_chunk(case, backend):
    expression, loops, expected = SCANS[case]
    x, y = data(SCANNED, dtype=np.int32), blank(SCANNED)
    source = LAST_BIG + vector_kernel(f"y[:] = {expression}", x="x: i32[N]")
    assert run(source, backend, x, y=y, chunk=1999) == loops
    np.testing.assert_array_equal(y, expected(x))


def test_a_product_of_whole_extents_is_swept_inside_a_sweep(backend):
    source = """
kernel f(x: f32[M, N], out y: f32[M, N], out total: f32[1]):
    grid:
        y[:, :] = x[:, :] - max(x[:, :] * arange(M)[:, None], axis=0, keepdims=True)
        total[0] = sum(x[:, :])
"""
    x, y, total = data(3, LONG), blank(3, LONG), blank(1)
    run(source, backend, x, y=y, total=total)
    np.testing.assert_array_equal(y, x - (x * np.arange(3)[:, None]).max(axis=0))
    assert total[0] == x.sum()
    x, y = data(300, 301), blank(300, 301)
    run(source, backend, x, y=y, total=total, chunk=77)
    np.testing.assert_array_equal(y, x - (x * np.arange(300)[:, None]).max(axis=0))
    assert total[0] == x.sum()


def test_two_long_axes_take_nested_sweeps():
    source = """
kernel f(x: i32[N], out y: i32[N]):
    grid:
        y[:] = sum(x[:][:, None] > x[:][None, :], axis=1)
"""
    x, y = data(LONG, dtype=np.int32), blank(LONG, dtype=np.int32)
    outer, inner = ops_in(rewrite(source, x, y=y).module, scf.ForOp)
    assert outer.is_ancestor(inner)


def test_an_outer_product_with_itself_keeps_its_axes_apart(backend):
    source = """
kernel f(x: f32[N], out y: f32[N, N]):
    grid:
        v = cumsum(x[:])
        p = v[:, None] * 3 + v[None, :]
        y[:, :] = p - min(p, axis=0, keepdims=True) + p.T
"""
    x, y = data(300), blank(300, 300)
    assert run(source, backend, x, y=y, chunk=77) > 0
    p = 3 * np.cumsum(x)[:, None] + np.cumsum(x)
    np.testing.assert_array_equal(y, p - p.min(axis=0) + p.T)


@pytest.mark.parametrize("depth", ["K", "600"])
def test_a_long_depth_becomes_a_loop_of_products(depth, backend):
    source = f"""
kernel f(a: bf16[M, {depth}], b: bf16[{depth}, N], out c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        c[m, n] = a[m, :] @ b[:, n]
"""
    a, b, c = data(70, 600, dtype=ml_dtypes.bfloat16), data(600, 40, dtype=ml_dtypes.bfloat16), blank(70, 40)
    assert run(source, backend, a, b, c=c, chunk=77) == 1
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


ATTENTION = """
kernel f(q: f16[M, D], k: f16[S, D], v: f16[S, D], out o: f32[M, D]):
    grid m in tiles(M):
        s = q[m, :] @ k[:, :].T
        p = (s == max(s, axis=1, keepdims=True)).to(f16)
        o[m, :] = p @ v[:, :]
"""


@pytest.mark.parametrize(("head", "loops"), [(64, 2), (272, 5)])
def test_chained_products_stream_every_axis_above_256(head, loops, backend):
    q, k, v = (data(rows, head, dtype=np.float16, high=3) for rows in (20, 300, 301))
    v, o = surrounded(v[:300]), blank(20, head)
    assert run(ATTENTION, backend, q, k, v, o=o, chunk=77) == loops
    s = q.astype(np.float32) @ k.astype(np.float32).T
    np.testing.assert_array_equal(o, (s == s.max(axis=1, keepdims=True)) @ v.astype(np.float32))


def test_a_carried_tile_that_fits_is_sliced_for_a_product(backend):
    source = """
kernel f(a: f32[M, K], b: f32[K, N], out c: f32[M, N]):
    grid m in tiles(M, size=4), n in tiles(N):
        h = a[m, :]
        for i in range(M):
            h += 1
        c[m, n] = h @ b[:, n]
"""
    a, b, c = data(3, 300), data(300, 5), blank(3, 5)
    assert run(source, backend, a, b, c=c, chunk=77) == 2
    np.testing.assert_array_equal(c, (a + 3) @ b)


IN_PLACE = {
    "normalise": (["x[:] = x[:] - max(x[:])", "y[:] = x[:]"], 2, lambda x: (x - 8, x - 8)),
    "the store waits for the sum": (
        ["v = x[:] + 1", "x[:] = v", "y[:] = v + sum(v)"],
        2,
        lambda x: (x + 1, x + 1 + (x + 1).sum()),
    ),
    "the store waits for a branch": (
        ["v = x[:]", "x[:] = v * 2", "if N % 2 == 1:", "    y[:] = v"],
        2,
        lambda x: (2 * x, x),
    ),
    "the store waits for a shifted reader": (
        ["v = x[1:N + 1]", "x[:] = 0", "y[:] = v"],
        2,
        lambda x: (0 * x, shifted(x, 1)),
    ),
    "a store on each side of a branch": (
        ["v = x[:]", "if y[0] > 0:", "    x[:] = v * 2", "else:", "    x[:] = v * 3"],
        2,
        lambda x: (3 * x, 0 * x - 1),
    ),
    "swap": (["a, b = x[:], y[:]", "x[:] = b", "y[:] = a"], 1, lambda x: (0 * x - 1, x)),
}


@pytest.mark.parametrize("case", IN_PLACE)
def test_statements_take_effect_in_order(case, backend):
    lines, loops, expected = IN_PLACE[case]
    x, y = data(LONG), blank(LONG)
    wanted = expected(x.copy())
    assert run(vector_kernel(*lines, x="inout x: f32[N]"), backend, x, y=y) == loops
    np.testing.assert_array_equal((x, y), wanted)


def test_halves_of_one_tensor_are_known_to_be_apart(backend):
    source = """
kernel f(inout x: f32[2 * N]):
    grid:
        a, b = x[:N], x[N:]
        x[:N] = a + b
        x[N:] = a - b
"""
    x = data(2 * LONG)
    a, b = x[:LONG].copy(), x[LONG:].copy()
    assert run(source, backend, x) == 1
    np.testing.assert_array_equal(x, np.concatenate([a + b, a - b]))


def test_an_overwritten_operand_that_fits_is_kept(backend):
    source = """
kernel f(inout x: f32[M, N], w: f32[N, N]):
    grid m in tiles(M, size=4):
        x[m, :] = x[m, :] @ w[:, :]
"""
    x, w = data(3, 300), data(300, 300)
    expected = x @ w
    assert run(source, backend, x, w, chunk=77) == 2
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("lines", "line", "message"),
    [
        (["y[:] = sort(x[:])"], 3, "is sorted.*65,536 elements, and the limit is 16,384"),
        (["t = x[:] * 2", "y[0:2] = t[arange(2) * 9]"], 4, "is indexed.*limit is 32,768"),
        (["t = x[:]", "for i in range(N):", "    t += 1", "y[:] = t"], 4, "carried through a loop.*32,768"),
        (["y[:] = atomic_add(x[:], 1)"], 3, "given back by an atomic"),
        (["x[1:N + 1] = x[:]"], 3, "after the grid overwrites"),
        (["v = x[:]", "for i in range(N):", "    x[:] = v + i"], 3, "after the grid overwrites"),
        (["x[:] = cumsum(x[:]) + cumsum(x[:], reverse=True)"], 3, "after the grid overwrites"),
    ],
)
def test_what_must_be_whole_and_does_not_fit_is_an_error(lines, line, message):
    with pytest.raises(tilec.CompileError, match=message) as caught:
        rewrite(vector_kernel(*lines, x="inout x: f32[N]"), data(LONG), y=blank(LONG))
    assert caught.value.line == line


def test_a_sorted_row_of_16384_stays_whole_while_its_neighbours_are_cut():
    source = """
kernel f(x: f32[M, N], out y: f32[M, N]):
    grid:
        y[:, :] = cumsum(sort(x[:, :]), axis=1)
"""
    x, y = data(3, 16384), blank(3, 16384)
    assert run(source, "ref", x, y=y, chunk=2) == 1
    np.testing.assert_array_equal(y, np.cumsum(np.sort(x), axis=1))
