"""Ranges, slices, gathers, masks, and the rule that no access leaves its tensor."""

import numpy as np
import pytest

from tests.frontend.harness import evaluate, run, same
from tilec.errors import TileWarning

X = np.arange(60, dtype=np.int32).reshape(3, 4, 5) + 1


@pytest.mark.parametrize(
    "index",
    [
        "1",
        "1, 2, 3",
        ":, None",
        "None, ..., 2",
        ":, 1:3",
        "..., 0::2",
        "1:, :2, 1:5:3",
        "i",
        ":, i",
        "i, i",
        ":, i[:, None], i",
    ],
)
def test_tiles_are_indexed_as_in_numpy(index):
    i = np.array([2, 0])
    same(evaluate(f"x[{index}]", x=X, i=i), eval(f"x[{index}]", {"x": X, "i": i}))


def test_gathered_axes_stand_where_the_first_gather_stands():
    i = np.array([2, 0])
    same(evaluate("x_[i, :, i]", x=X, i=i), X[i, :, i])
    same(evaluate("x_[None, i, :, i]", x=X, i=i), X[i, :, i][None])


def test_each_axis_is_checked_on_its_own():
    same(evaluate("x_[0, 0, 3:7]", x=X), [4, 5, 0, 0])
    same(evaluate("x_[1, i, 0]", x=X, i=np.array([-1, 0, 4])), [0, 21, 0])
    same(evaluate("x[0, 3:5, 0]", x=X), [16, 0])


def test_the_last_tile_is_shorter_and_shows_no_padding():
    source = """
    kernel k(x: f32[N], out y: f32[6]):
        grid n in tiles(N, size=4):
            t = x[n]
            y[:] = stack([mean(t), mean((t - 2) ** 2) * 3, sum(t + 1), max(-t), len(n).to(f32), sort(t)[0]])
    """
    padded = np.array([1, 2, 3, np.nan], np.float32)
    same(run(source, x=padded[:3]), [2, 2, 9, -1, 3, 1])


def test_ranges_tell_where_they_are():
    source = """
    kernel k(lo: i32, hi: i32, out y: i64[3, 5] = 0):
        grid m in tiles(lo, hi, size=4):
            y[m.number, :] = stack([m.start, m.stop, len(m), sum(m.index), m.index[len(m) - 1]])
    """
    same(run(source, lo=3, hi=9), [[3, 7, 4, 18, 6], [7, 9, 2, 15, 8], [0] * 5])
    same(run(source, lo=9, hi=3), np.zeros((3, 5)))


def test_ranges_shift_and_scale():
    source = """
    kernel k(x: i32[N], s: i32, out y: i32[4, N]):
        grid n in tiles(N):
            y[0, n] = load(x[n - s], fill=-1)
            y[1, n] = x[n * 2 + 1]
            y[2, n] = x[N - 1 - n]
            y[3, n] = (s * n + 1).index
    """
    expected = [[-1, -1, 1, 2, 3], [2, 4, 0, 0, 0], [5, 4, 3, 2, 1], [1, 3, 5, 7, 9]]
    same(run(source, x=[1, 2, 3, 4, 5], s=2), expected)


def test_a_slice_may_start_anywhere_if_its_length_is_fixed():
    source = """
    kernel k(x: i32[N], starts: i32[B], w: i32, out y: i32[B, w]):
        grid b in range(B):
            y[b, :] = x[starts[b] : starts[b] + w] + x[b * 2 : (b + 1) * 2][0] * 100
    """
    same(run(source, x=[1, 2, 3, 4], starts=[-1, 3], w=2), [[100, 101], [304, 300]])


def test_masked_loads_and_stores():
    source = """
    kernel k(x: f32[N], inout y: f32[N]):
        grid n in tiles(N):
            store(y[n + 1], load(x[n], fill=-inf, where=n.index != 1), where=x[n] != 3)
    """
    same(run(source, x=[1, 2, 3, 4, 5], y=[9] * 5), [9, 1, -np.inf, 9, 4])


def test_a_store_broadcasts_converts_and_updates():
    source = """
    kernel k(x: f32[N], out y: i8[M, N]):
        grid m in tiles(M):
            y[m, :] = x[:]
            y[m, 0] += 1
    """
    same(run(source, x=[1.9, 1000], M=5), [[2, 127]] * 5, "i8")


def test_a_range_crossed_with_its_own_gather_warns():
    source = """
    kernel k(x: i32[M, N], label: i32[M], out y: i32[M]):
        grid m in tiles(M):
            y[m] = {}
    """
    given = {"x": [[1, 2], [3, 4]], "label": [1, 0]}
    same(run(source.format("x[m.index, label[m]]"), **given), [2, 3])
    with pytest.warns(TileWarning, match=r"<string>:4:\d+: .*m\.index"):
        same(run(source.format("sum(x[m, label[m]], axis=1)"), **given), [3, 7])


def test_any_strides_work_and_gaps_stay_untouched():
    source = (
        "kernel k(x: i32[M, N], out y: i32[M, N]):\n grid m in tiles(M), n in tiles(N):\n  y[m, n] = x[m, n]"
    )
    for x in (X[0].T, X[0, ::-1], np.broadcast_to(X[0, 0], (6, 5)), X[:, 0, ::2]):
        backing = np.full((x.shape[0], 2 * x.shape[1]), -5, np.int32)
        same(run(source, x=x, y=backing[:, ::2]), x)
        assert (backing[:, 1::2] == -5).all()


def test_atomics_return_the_old_values():
    source = """
    kernel k(x: i32[N], out count: i32[3] = 0, out top: f32[] = -inf, out ticket: i32[N]):
        grid n in tiles(N):
            ticket[n] = atomic_add(count[x[n]], 1, where=x[n] != 2)
            atomic_max(top[()], max(x[n]))
    """
    count, top, ticket = run(source, x=[0, 1, 0, 0, 2, 7, 1])
    same(count, [3, 2, 0])
    same(top, 7)
    same(ticket, [0, 0, 1, 2, 0, 0, 1])
