"""Control flow, indexing and atomics inside a grid."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = np.arange(1, 36, dtype=np.int32).reshape(5, 7)


def test_while_break_continue_and_branches_on_data(kernel):
    steps, rows = kernel("""
        fn step(n):
            if n % 2 == 0:
                return n // 2, True
            return 3 * n + 1, False

        kernel collatz(starts: i64[N], out steps: i32[N], out rows: f16[N, 40]):
            grid i in range(N):
                n, count, row = starts[i], 0, zeros([40], f16)
                while True:
                    if n <= 1 or count == 12:
                        break
                    n, halved = step(n)
                    count += 1
                    if not halved:
                        continue
                    elif n > 10:
                        row = (row + arange(40)).to(f16)
                    else:
                        row = (row + (1 if n > 2 else 2)).to(f16)
                for j in range(count, -1, -3):
                    if j < 2:
                        break
                    count += 100
                steps[i], rows[i, :] = count, row
    """)(np.int64([1, 6, 27]))
    assert steps.tolist() == [0, 308, 412]
    assert_array_equal(rows, [np.zeros(40), np.full(40, 8), 6 * np.arange(40)])


def test_a_while_loop_may_test_a_reduction_of_the_tile_that_it_carries(kernel):
    x = np.int32([[1, 9, 300] * 70, [2, 0, 1] * 70])
    y = kernel("""
        kernel shrink(x: i32[M, N], out y: i32[M, N]):
            grid i in range(M):
                row, alive = x[i, :], x[i, :] > 0
                while max(row) > 20:
                    row, alive = row >> 1, alive & (row > 1)
                y[i, :] = where(alive, row, -1)
    """)(x)
    assert y.tolist() == [[-1, -1, 18] * 70, [2, -1, 1] * 70]


def test_a_loop_of_products_may_skip_a_trip_and_stop_on_its_own_sum(kernel):
    c = kernel("""
        kernel until(a: f16[M, K], b: f16[K, N], out c: f32[M, N]):
            grid m in tiles(M), n in tiles(N):
                acc = zeros([m, n], f32)
                for k in tiles(K, size=32):
                    if k.number == 1:
                        continue
                    acc += a[m, k] @ b[k, n]
                    if max(acc) > 200:
                        break
                c[m, n] = acc
    """)(
        np.ones((16, 256), np.float16),
        np.broadcast_to(np.arange(256)[:, None] // 32 + 1, (256, 16)).astype(np.float16, "C"),
    )
    assert_array_equal(c, 32 * (1 + 3 + 4))


def test_loop_bounds_from_data_may_be_near_the_ends_of_i64(kernel):
    top = 2**63 - 1
    bounds = np.int64([[-5, 6], [3, 3], [top - 6, top], [-top - 1, -top + 4], [5, -top], [top, -2]])
    counts = kernel(
        """
        kernel count(bounds: i64[N, 2], out counts: i64[N, 2]):
            grid i in range(N):
                trips, covered = 0, 0
                for _ in range(bounds[i, 0], bounds[i, 1], 4):
                    trips += 1
                for n in tiles(bounds[i, 0], bounds[i, 1], size=4):
                    covered += len(n)
                counts[i, 0], counts[i, 1] = trips, covered
        """,
        step_budget=100_000,
    )(bounds)
    assert counts.tolist() == [[len(range(*b, 4)), len(range(*b))] for b in bounds.tolist()]


def test_reads_outside_give_the_fill_and_writes_outside_are_dropped(kernel):
    padded, picked, shifted = kernel("""
        kernel edges(
            x: i32[M, N], at: i64[P],
            out padded: i32[M, N], out picked: i32[P, P], out shifted: i32[M, N] = 0,
        ):
            grid m in tiles(M, size=2), n in tiles(N, size=4):
                padded[m, n] = load(x[m - 1, n + 2], fill=-1, where=n.index[None, :] != 1)
                shifted[m + 1, n * 2 - 3] = x[m, n]
            grid:
                picked[:, :] = x[at[:, None], at[None, :]]
    """)(X, np.int64([-1, 0, 4, 5, 7, 2**32 + 1, -(2**63)]))
    expected = np.pad(X[:-1, 2:], ((1, 0), (0, 2)), constant_values=-1)
    expected[:, 1] = -1
    assert_array_equal(padded, expected)
    assert_array_equal(picked, np.pad(X[np.ix_([0, 4], [0, 4, 5])], ((1, 4), (1, 3))))
    assert_array_equal(shifted[1:, 1::2], X[:-1, 2:5])
    assert shifted.sum() == X[:-1, 2:5].sum()


def test_ranges_slices_pairs_and_scatters(kernel):
    facts, windows, pairs, scattered = kernel("""
        kernel kinds(
            x: i32[M, N], label: u8[M], w: i32, out facts: i64[M, 4], out windows: i32[M, cdiv(w, 2)],
            out pairs: i32[M], out scattered: i32[M, N] = 0,
        ):
            grid m in tiles(M, size=3):
                facts[m, :] = stack([m.start, m.stop, len(m), m.number])[None, :]
                windows[m, :] = x[m, m.start : m.start + w : 2]
                pairs[m] = x[m.index, label[m]] + x[m, :][len(m) - 1, 0]
                scattered[m.index, label[m]] = m.index + 1
    """)(X, label := np.uint8([6, 0, 3, 3, 1]), 5)
    assert facts.tolist() == [[0, 3, 3, 0]] * 3 + [[3, 5, 2, 1]] * 2
    assert windows.tolist() == [*X[:3, 0:5:2].tolist(), [25, 27, 0], [32, 34, 0]]
    assert_array_equal(pairs, X[range(5), label] + X[[2, 2, 2, 4, 4], 0])
    assert_array_equal(scattered, np.eye(7)[label] * np.arange(1, 6)[:, None])


def test_the_shape_functions(kernel):
    x = np.arange(3 * 12, dtype=np.int8).reshape(3, 12)
    outputs = kernel("""
        kernel shapes(
            x: i8[M, 12], out a: i8[M, 4, 3], out b: i8[M, 18],
            out c: i8[M, 2, 12], out d: i8[M, 12], out e: i8[4, 12],
        ):
            grid m in tiles(M, size=4):
                t = x[m, :]
                a[m, :, :] = transpose(reshape(t, [m, 3, 4]), (0, 2, 1))
                b[m, :] = concat([t[:, 0::2], repeat(t[:, :4], 3, axis=1)], axis=1)
                c[m, :, :] = stack([t, broadcast_to(t[:, 5:6], [m, 12])], axis=1)
                d[m, :] = take_along_axis(t, (t * 5) % 13, axis=1)
                e[:, :] = pad(t, -1, axis=0)
    """)(x)
    expected = (
        x.reshape(3, 3, 4).transpose(0, 2, 1),
        np.concatenate([x[:, ::2], x[:, :4].repeat(3, axis=1)], axis=1),
        np.stack([x, np.broadcast_to(x[:, 5:6], x.shape)], axis=1),
        np.take_along_axis(np.pad(x, ((0, 0), (0, 1))), x.astype(int) * 5 % 13, axis=1),
        np.pad(x, ((0, 1), (0, 0)), constant_values=-1),
    )
    for got, wanted in zip(outputs, expected, strict=True):
        assert_array_equal(got, wanted)


def test_atomics_hand_out_each_ticket_once(kernel):
    counters, slots, tickets = kernel("""
        kernel tickets(keys: i32[N], out counters: i32[4] = 0, out slots: i32[N] = -1, out tickets: i32[N]):
            grid n in tiles(N, size=8):
                tickets[n] = atomic_add(counters[keys[n]], 1, where=keys[n] != 2)
            grid n in tiles(N, size=64):
                first = atomic_add(counters[2], len(n))
                slots[first + n.index - n.start] = n.index
    """)(keys := np.arange(150, dtype=np.int32) % 5)
    assert counters.tolist() == [30, 30, 150, 30]
    assert [sorted(tickets[keys == key]) for key in range(5)] == [
        list(range(30)) if key in (0, 1, 3) else [0] * 30 for key in range(5)
    ]
    assert sorted(slots) == list(range(150))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f4", "f8"])
def test_each_atomic_gives_the_old_values_in_each_type(kernel, dtype):
    first, second = np.array([[-3, -3, 5, 5, 0, -1, 1, 2], [-4, -2, -6, 9, -1, 0, 3, 1]]).astype(dtype)
    if first.dtype.kind == "f":
        second[-2:] = np.nan
    cells = np.stack([first] * 3)
    old = kernel("""
        kernel update[T = i32](inout cells: T[3, 8], v: T[8], out old: T[3, 8]):
            grid:
                old[0, :] = atomic_add(cells[0, :], v[:])
                old[1, :] = atomic_max(cells[1, :], v[:])
                old[2, :] = atomic_min(cells[2, :], v[:])
    """)(cells, second)
    assert_array_equal(old, [first] * 3)
    assert_array_equal(cells, [first + second, np.maximum(first, second), np.minimum(first, second)])


def test_nan_stays_in_a_cell_whatever_atomics_follow(kernel):
    cells = np.float32([[np.nan, -np.nan] * 2] * 2)
    kernel("""
        kernel update(inout cells: f32[2, 4], v: f32[4]):
            grid:
                atomic_max(cells[0, :], v[:])
                atomic_min(cells[1, :], v[:])
    """)(cells, np.float32([1, 1, -1, -1]))
    assert np.isnan(cells).all()


def test_an_iteration_sees_its_own_stores_and_atomics_in_order(kernel):
    y = kernel("""
        kernel turns(out y: i32[M, 300]):
            grid i in range(M):
                backwards = 299 - arange(300)
                y[i, :] = arange(300)
                y[i, :] = y[i, backwards] + y[i, 1]
                atomic_add(y[i, backwards], y[i, 0])
                y[i, 7] = y[i, 299]
    """)(M=2)
    expected = 600 - np.arange(300)
    expected[7] = expected[299]
    assert_array_equal(y, [expected] * 2)
