import ml_dtypes
import numpy as np
import pytest

import tilec

KERNELS = tilec.loads("""
kernel parts(x: i32[6, N], at: i64, out y: i32[6, N], out old: i32[6, N]):
    grid:
        t = x[:, :]
        before = t
        t[at, :] = x[0, :] + 100
        t[:, at] *= 2
        t[1:3, 2:] += 1000
        t[1::2, 0] = arange(3)
        if at > 3:
            t[0, 1] = -1
        y[:, :] = t
        old[:, :] = before

kernel solve[C = 32](k: bf16[C, 16], out inverse: f32[C, C]):
    grid:
        i = arange(C)
        a = where(i[:, None] > i[None, :], k[:, :] @ k[:, :].T, 0)
        t = where(i[:, None] == i[None, :], 1.0, 0.0)
        for r in range(1, C):
            t[r, :] -= a[r, :] @ t
        inverse[:, :] = t + a
""")


@pytest.mark.parametrize("at", [2, 5, 9])
def test_an_update_rebinds_one_variable(backend, at):
    x = np.arange(6 * 7, dtype=np.int32).reshape(6, 7)
    y, old = KERNELS.parts.using(backend=backend)(x, at)
    t = x.copy()
    t[at : at + 1] = x[0] + 100
    t[:, at : at + 1] *= 2
    t[1:3, 2:] += 1000
    t[1::2, 0] = range(3)
    t[0, 1] = -1 if at > 3 else t[0, 1]
    np.testing.assert_array_equal(y, t)
    np.testing.assert_array_equal(old, x)


def test_forward_substitution_updates_a_row_at_each_trip(backend):
    k = (np.random.default_rng(0).normal(size=(32, 16)) / 4).astype(ml_dtypes.bfloat16)
    a = np.tril(k.astype(np.float64) @ k.astype(np.float64).T, -1)
    expected = np.linalg.inv(np.eye(32) + a) + a
    np.testing.assert_allclose(KERNELS.solve.using(backend=backend)(k), expected, atol=1e-5)
    assert KERNELS.solve.compile(k, target="sm_90a").ptx.count("shfl.sync.bfly") >= 31, "it is unrolled"
