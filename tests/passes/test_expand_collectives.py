import ml_dtypes
import numpy as np
import pytest

import tilec

KERNELS = tilec.loads("""
fn then(first, second):
    # Composes x -> a * x + b, which does not commute.
    return first[0] * second[0], first[1] * second[0] + second[1]

kernel recurrence[reverse = False](a: i32[M, N], b: i32[M, N], out y: i32[M, N]):
    grid m in tiles(M):
        y[m, :] = scan(then, (a[m, :], b[m, :]), axis=1, reverse=reverse)[1]

kernel last_state(a: i32[M, N], b: i32[M, N], out y: i32[M]):
    grid m in tiles(M):
        y[m] = reduce(then, (a[m, :], b[m, :]), axis=1, init=(1, 77))[1]

kernel sums_within_tiles(x: f32[M, N], out y: f32[M, N]):
    grid m in tiles(M, size=5), n in tiles(N):
        y[m, n] = cumsum(x[m, n] + 1, axis=0, reverse=True)

kernel sorted_rows[T = f32, descending = False](x: T[M, N], out y: T[M, N], out order: i64[M, N]):
    grid m in tiles(M):
        y[m, :] = sort(x[m, :], descending=descending)
        order[m, :] = argsort(x[m, :], descending=descending)

kernel best(x: f32[M, N], out y: f32[M, 3], out where_from: i64[M, 3]):
    grid m in tiles(M):
        values, positions = topk(x[m, :], 3)
        y[m, :] = values
        where_from[m, :] = positions
""")


def coefficients(columns):
    return np.random.default_rng(columns).choice(np.int32([-3, -1, 1, 5]), (2, 3, columns))


def states(a, b):
    result = b.copy()
    for i in range(1, a.shape[1]):
        result[:, i] = result[:, i - 1] * a[:, i] + b[:, i]
    return result


@pytest.mark.parametrize("columns", [1, 37, 300])
def test_a_scan_keeps_the_order_of_its_function(backend, columns):
    a, b = coefficients(columns)
    recurrence = KERNELS.recurrence.using(backend=backend)
    np.testing.assert_array_equal(recurrence(a, b), states(a, b))
    np.testing.assert_array_equal(recurrence(a, b, reverse=True), states(a[:, ::-1], b[:, ::-1])[:, ::-1])


@pytest.mark.parametrize("columns", [0, 1, 37])
def test_a_fold_gives_the_last_state_or_its_init(backend, columns):
    a, b = coefficients(columns)
    expected = states(a, b)[:, -1] if columns else [77] * 3
    np.testing.assert_array_equal(KERNELS.last_state.using(backend=backend)(a, b), expected)


def test_a_reversed_scan_starts_at_the_end_of_a_short_range(backend):
    y = KERNELS.sums_within_tiles.using(backend=backend)(np.zeros((8, 3), np.float32))
    np.testing.assert_array_equal(y.T, [[5, 4, 3, 2, 1, 3, 2, 1]] * 3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_a_sort_is_stable_with_nan_largest(backend, dtype):
    x = np.array([[0.0, np.nan, 2, -0.0, np.inf, 2, np.nan, -1, 0.0]], dtype)
    sorted_rows = KERNELS.sorted_rows.using(backend=backend)
    for descending, expected in ((False, [7, 0, 3, 8, 2, 5, 4, 1, 6]), (True, [1, 6, 4, 2, 5, 0, 3, 8, 7])):
        y, order = sorted_rows(x, descending=descending)
        assert order.tolist() == [expected]
        assert y.tobytes() == x[:, expected].tobytes()


@pytest.mark.parametrize(
    ("dtype", "columns"), [(np.int8, 1), (np.uint64, 229), (np.bool_, 20), (np.int32, 0)]
)
def test_a_sort_does_not_see_padding(backend, dtype, columns):
    x = np.random.default_rng(0).integers(-9, 9, (3, columns)).astype(dtype)
    y, order = KERNELS.sorted_rows.using(backend=backend)(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(y, np.sort(x))


def test_topk_gives_values_and_positions(backend):
    y, where_from = KERNELS.best.using(backend=backend)(np.float32([[-4, -1, -9, -1, -2]]))
    assert (y.tolist(), where_from.tolist()) == ([[-1, -1, -2]], [[1, 3, 4]])


@pytest.mark.filterwarnings("ignore:.*spills")
def test_the_longest_sort_of_the_widest_type_fits(backend):
    x = np.random.default_rng(0).normal(size=(1, 16384))
    y, order = KERNELS.sorted_rows.using(backend=backend)(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(y, np.sort(x))
