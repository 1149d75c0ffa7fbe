"""What a kernel does outside its grids, and which arguments it takes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec

X = np.arange(1, 22, dtype=np.float32).reshape(3, 7)


def test_loops_and_branches_carry_scalars_from_stage_to_stage(kernel):
    march = kernel("""
        kernel march(inout x: f32[M, N], steps: i32, rate: f32, backwards: bool):
            a, b = 0, 1
            for i in range(steps, 0, -2):
                a, b = b, a + b
                rate = rate * 0.5
                if i % 3 == 0 and not backwards:
                    shift = i
                    grid m in tiles(M):
                        x[m, :] = -x[m, :]
                else:
                    shift = a
                grid m in tiles(M):
                    x[m, :] += shift + rate
            grid:
                x[0, 0] = b
    """)
    for steps, backwards in ((0, False), (7, False), (3, True)):
        expected, a, b, rate = X.copy(), 0, 1, 8
        for i in range(steps, 0, -2):
            a, b, rate = b, a + b, rate / 2
            expected = i + rate - expected if i % 3 == 0 and not backwards else expected + a + rate
        expected[0, 0] = b
        march(x := X.copy(), steps, 8, backwards)
        assert_array_equal(x, expected)


def test_temps_and_called_kernels_pass_data_on_and_keep_their_rounding(kernel):
    y, totals = kernel("""
        kernel flip[T = f32](x: T[M, N], out y: T[N, M]):
            grid m in tiles(M), n in tiles(N):
                y[n, m] = x[m, n].T

        kernel stages(x: f32[M, N], out y: bf16[M, N], out totals: f32[N + 1] = -1):
            temp rounded: bf16[M, N]
            temp sums: f32[N] = 0
            grid m in tiles(M), n in tiles(N):
                rounded[m, n] = x[m, n] + 256
            flip(flip(rounded), y=y)
            grid i in range(M):
                atomic_add(sums[:], rounded[i, :])
            grid n in tiles(N):
                totals[n] = sums[n]
    """)(X, totals=np.full(8, np.nan, np.float32))
    rounded = (X + 256).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_array_equal(y.astype(np.float32), rounded)
    assert totals.tolist() == [*rounded.sum(axis=0), -1]


def test_a_failed_require_comes_before_every_stage(kernel):
    x = X.copy()
    with pytest.raises(tilec.ArgumentError, match="must be even"):
        kernel("""
            kernel late(inout x: f32[M, N]):
                grid:
                    x[0, 0] = 0
                require N % 2 == 0, "N must be even"
        """)(x)
    assert_array_equal(x, X)


def test_sizes_are_solved_and_constants_are_set_by_keyword(kernel):
    y = kernel("""
        fn twice(x):
            return 2 * x

        fn negated(x):
            return -x

        kernel odd[f = twice, gain = 1.0](x: f32[2 * N + 1], extra: i32, out y: f32[cdiv(N, 2) + extra + P]):
            tune STEP = 4 in (2, 4)
            grid n in tiles(cdiv(N, 2) + extra + P, size=STEP):
                y[n] = f(x[n * 2 + 1]) * gain + len(n)
    """)(X.ravel()[:11], 1, P=3, f="negated", gain=10.0, STEP=2)
    assert y.tolist() == [-18, -38, -58, -78, -98, 2, 1]


def test_an_element_that_nothing_writes_keeps_its_value(kernel):
    y = np.full(6, 9, np.int16)
    kernel("""
        kernel odd(out y: i16[N]):
            grid n in tiles(N):
                store(y[n], n.index, where=n.index % 2 == 1)
    """)(y=y)
    assert y.tolist() == [9, 1, 9, 3, 9, 5]


def test_imports_and_names_in_any_script(backend, target, tmp_path):
    (tmp_path / "größen.tile").write_text("const π2 = 6\nfn verdoppelt(x):\n    return x + x\n", "utf-8")
    (tmp_path / 'a "b".tile').write_text(
        "from größen import π2, verdoppelt\n"
        "kernel 変換(données: f32[行, ret], ε: f32, out sum: f32[行, ret]):\n"
        "    grid м in tiles(行):\n"
        "        sum[м, :] = verdoppelt(données[м, :]) + π2 * ε\n",
        "utf-8",
    )
    converted = tilec.load(tmp_path / 'a "b".tile')["変換"].using(backend=backend, target=target)
    assert_array_equal(converted(X, ε=0.5), 2 * X + 3)


def test_rank_0_and_rank_8(kernel):
    x = np.arange(2 * 3 * 2 * 2 * 3 * 2, dtype=np.int32).reshape(2, 1, 3, 2, 1, 2, 3, 2)
    y, total = kernel("""
        kernel deep(
            x: i32[A, 1, 3, 2, 1, 2, 3, 2], s: i32[],
            out y: i32[2, 3, 2, 1, 2, 3, 1, A], out total: i32[] = 5,
        ):
            grid a in tiles(A):
                t = x[a, :, :, :, :, :, :, :]
                y[:, :, :, :, :, :, :, a] = t.T * s[()]
                atomic_add(total[()], sum(t))
    """)(x, np.array(3, np.int32))
    assert_array_equal(y, x.T * 3)
    assert (total.shape, total.item()) == ((), x.sum() + 5)


def test_over_a_size_of_0_reductions_give_their_identities_and_grids_do_nothing(kernel):
    empty = np.ones((2, 0), np.float32)
    y, copy = kernel("""
        fn later(a, b):
            return b

        kernel nothing(x: f32[M, N], out y: f32[10, M], out copy: f32[M, N]):
            temp t: f32[N, M] = 0
            grid n in tiles(N), m in tiles(M):
                t[n, m] += x[m, n].T
            grid m in tiles(M):
                r = t[:, m].T
                copy[m, :] = cumsum(sort(r), axis=1)
                y[0, m], y[1, m], y[2, m] = sum(r, axis=1), prod(r, axis=1), mean(r, axis=1)
                y[3, m], y[4, m], y[5, m] = max(r, axis=1), min(r, axis=1), argmax(r, axis=1)
                y[6, m], y[7, m] = any(r > 0, axis=1), all(r > 0, axis=1)
                y[8, m], y[9, m] = reduce(later, r, axis=1), reduce(later, r, axis=1, init=7)
    """)(empty)
    assert_array_equal(y.T, [[0, 1, np.nan, -np.inf, np.inf, 0, 0, 1, 0, 7]] * 2)
    assert copy.shape == (2, 0)


def test_a_product_takes_zero_and_negative_strides(kernel):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 5, (20, 48)).astype(np.float16)[::-1, ::-2]
    b = np.broadcast_to(rng.integers(0, 5, (24, 1)).astype(np.float16), (24, 18))
    c = np.zeros((18, 20), np.float16).T[::-1]
    kernel("""
        kernel product(a: f16[M, K], b: f16[K, N], out c: f16[M, N]):
            grid m in tiles(M), n in tiles(N):
                c[m, n] = a[m, :] @ b[:, n]
    """)(a, b, c=c)
    assert_array_equal(c, a @ b)


def test_a_grid_axis_may_depend_on_earlier_ones_and_on_data(kernel):
    owner, pairs = kernel("""
        kernel ragged(starts: i32[E + 1], out owner: i32[N] = -1, out pairs: i32[E, E] = 0):
            grid e in range(E), m in tiles(starts[e], starts[e + 1], size=3):
                owner[m] = 10 * e + m.number
            grid i in range(E), j in range(i, E, 2):
                pairs[i, j] += 1
    """)(np.int32([1, 5, 5, 6, 2]), N=8)
    assert owner.tolist() == [-1, 0, 0, 0, 1, 20, -1, -1]
    assert pairs.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]
