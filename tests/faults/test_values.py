"""Wrong numbers that tile compilers are known to give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.faults.fences import blank, fenced

ONE_DIVISION = 2.0**-22  # a GPU divides to within 2 ulp


def test_the_unused_place_in_a_tile_counts_for_nothing(guarded):
    y = blank(4, "f32")
    guarded("""
        kernel statistics(x: f32[N], out y: f32[4]):
            grid n in tiles(N, size=4):
                row = x[n]
                y[0], y[1] = mean(row), mean((row - mean(row)) ** 2)
                y[2], y[3] = sum(row + 1), max(-row)
    """)(fenced([1, 2, 3], "f32"), y=y)
    assert_allclose(y[:2], [2, 2 / 3], rtol=2 * ONE_DIVISION)
    assert y[2:].tolist() == [9, -1]


def test_nan_in_the_keys_past_a_range_stays_out_of_attention(guarded):
    k, v = np.full((2, 16, 16), np.nan)
    k[0], v[0] = 0.5, 2
    o = blank((16, 16), "f32")
    guarded("""
        kernel attend(q: bf16[M, 16], k: bf16[S, 16], v: bf16[S, 16], valid: i64, out o: f32[M, 16]):
            grid m in tiles(M):
                top, total, acc = full([m], -1e30, f32), zeros([m], f32), zeros([m, 16], f32)
                for n in tiles(valid, size=16):
                    s = q[m, :] @ k[n, :].T
                    new_top = maximum(top, max(s, axis=1))
                    p, keep = exp(s - new_top[:, None]), exp(top - new_top)
                    total, top = total * keep + sum(p, axis=1), new_top
                    acc = acc * keep[:, None] + p.to(bf16) @ v[n, :]
                o[m, :] = acc / total[:, None]
    """)(fenced(np.ones((16, 16)), "bf16"), fenced(k, "bf16"), fenced(v, "bf16"), 1, o=o)
    assert_allclose(o, 2, rtol=2 * ONE_DIVISION)


def test_an_element_that_several_threads_hold_counts_once(guarded):
    sums, counts = blank(3, "f32"), blank(8, "f32")
    guarded("""
        kernel count(x: f32[48], out sums: f32[3], out counts: f32[8] = 0):
            grid:
                sums[0], sums[1], sums[2] = sum(x[:1]), sum(x[:8]), sum(x[:])
                atomic_add(counts[:], x[:8])
    """)(fenced(np.ones(48), "f32"), sums=sums, counts=counts)
    assert (sums.tolist(), counts.tolist()) == ([1, 8, 48], [1] * 8)


def test_a_row_is_read_only_after_the_last_trip_wrote_it(guarded):
    x = fenced(np.ones((5, 200)), "f32")
    guarded("""
        kernel chain(inout x: f32[M, N]):
            grid:
                for i in range(M - 1):
                    x[i + 1, :] = x[i, N - 1 - arange(N)] + 1  # reversed, so that other threads wrote it
    """)(x)
    assert_array_equal(x, np.broadcast_to([[1], [2], [3], [4], [5]], x.shape))


def test_two_tiles_trade_places_on_every_trip(guarded):
    swap = guarded("""
        kernel swap(inout x: f32[2, 40], trips: i64):
            grid:
                a, b = x[0, :], x[1, :]
                for _ in range(trips):
                    a, b = b, a
                x[0, :], x[1, :] = a, b
    """)
    rows = np.arange(80).reshape(2, 40)
    for trips in range(4):
        swap(x := fenced(rows, "f32"), trips)
        assert_array_equal(x, rows[::-1] if trips % 2 else rows)


@pytest.mark.parametrize("size", [3, 96, 192, 229])
def test_a_tile_need_not_be_a_power_of_two(guarded, size):
    a, b, y, total = np.arange(size) + 1, np.arange(size) % 7, blank(size, "f32"), blank((), "f32")
    guarded("""
        kernel add[SIZE = 1](a: f32[N], b: f32[N], out y: f32[N], out total: f32[]):
            grid n in tiles(N, size=SIZE):
                y[n] = a[n] + b[n]
                total[()] = sum(a[n] + b[n])
    """)(fenced(a, "f32"), fenced(b, "f32"), y=y, total=total, SIZE=size)
    assert_array_equal(y, a + b)
    assert total == (a + b).sum()


def test_division_rounds_down_for_data_and_for_constants(guarded):
    y = blank((3, 2, 4), "i32")
    guarded("""
        kernel divide(a: i32[4], b: i32[4], out y: i32[3, 2, 4]):
            grid:
                y[0, 0, :], y[0, 1, :] = a[:] // b[:], a[:] % b[:]
                y[1, 0, :] = stack([a[0] // 2, a[1] // -2, a[2] // -2, a[3] // 2])
                y[1, 1, :] = stack([a[0] % 2, a[1] % -2, a[2] % -2, a[3] % 2])
                y[2, 0, :] = stack([-7 // 2, 7 // -2, -7 // -2, 7 // 2])
                y[2, 1, :] = stack([-7 % 2, 7 % -2, -7 % -2, 7 % 2])
    """)(fenced([-7, 7, -7, 7], "i32"), fenced([2, -2, -2, 2], "i32"), y=y)
    assert y.tolist() == [[[-4, -4, 3, 3], [1, -1, -1, 1]]] * 3


def test_narrow_floats_are_summed_in_f32(guarded):
    y = blank(2, "f32")
    guarded("""
        kernel totals(ones: bf16[N], large: f16[2], out y: f32[2]):
            grid:
                y[0], y[1] = sum(ones[:]), mean(large[:])
    """)(fenced(np.ones(257), "bf16"), fenced([60000, 60000], "f16"), y=y)
    assert y.tolist() == [257, 60000]


def test_nan_is_the_maximum_and_the_first_of_a_tie_wins(guarded):
    top, at = blank(2, "f32"), blank(2, "i64")
    guarded("""
        kernel best(x: f32[M, N], out top: f32[M], out at: i64[M]):
            grid m in tiles(M):
                top[m], at[m] = max(x[m, :], axis=1), argmax(x[m, :], axis=1)
    """)(fenced([[6, np.nan, 8], [5, 5, 1]], "f32"), top=top, at=at)
    assert_array_equal(top, [np.nan, 5])
    assert at.tolist() == [1, 0]


def test_scalar_arguments_arrive_with_all_their_bits(guarded):
    outputs = {"p": blank((), "f16"), "q": blank((), "i8"), "r": blank((), "f64"), "s": blank((), "i64")}
    guarded("""
        kernel echo(a: f16, b: i8, c: f64, d: i64, out p: f16[], out q: i8[], out r: f64[], out s: i64[]):
            grid:
                p[()], q[()], r[()], s[()] = a, b, c, d
    """)(42, -3, 0.1, 2**40, **outputs)
    assert [y.item() for y in outputs.values()] == [42, -3, 0.1, 2**40]
