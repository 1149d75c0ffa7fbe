"""Programs that once went wrong in a pass, each with its right answer."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    "body",
    [
        """
    grid i in range(B):
        total = 0.0
        for k in tiles(i * 1000, 8, size=8):
            total += x[k.start + 1]
        y[i] = total
""",
        """
    grid i in range(B), k in tiles(i * 1000, 8, size=8):
        y[i] = x[k.start + 1]
""",
    ],
    ids=["loop", "grid"],
)
def test_a_load_does_not_trust_a_range_that_never_exists(kernel, body):
    x = np.arange(16, dtype=np.float32) + 4
    y = kernel("kernel first(x: f32[16], out y: f32[B] = 0):" + body)(x, B=3)
    np.testing.assert_array_equal(y, [5, 0, 0])


def test_products_may_be_wanted_in_the_reverse_of_their_order(kernel, backend):
    both = kernel("""
        kernel both(a: f16[M, K], b: f16[K, 64], c: f16[K, 64], out y: f32[M, 64], out z: f32[M, 64]):
            grid m in tiles(M, size=64):
                first = zeros([m, 64], f32)
                second = zeros([m, 64], f32)
                for k in tiles(K, size=64):
                    first += a[m, k] @ b[k, :]
                    second += 2 * (a[m, k] @ c[k, :])
                y[m, :] = first
                z[m, :] = second
    """)
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((64, 192), *[(192, 64)] * 2))
    y, z = both(a, b, c)
    np.testing.assert_array_equal(y, a @ b)
    np.testing.assert_array_equal(z, 2 * (a @ c))
    if backend != "ref":
        assert not both.compile(a, b, c).assembler_notes


@pytest.mark.parametrize("shift", ["x[None, k]", "x[k.start]"])
def test_the_empty_rest_of_a_split_loop_reads_nothing(kernel, shift):
    """Its counter is known to be 2, so its loads look invariant, and their checks are long gone."""
    f = kernel(f"""
        kernel f(a: f16[64, 128], b: f16[128, 64], x: f32[128], out y: f32[64, 64]):
            grid:
                total = zeros([64, 64], f32)
                for k in tiles(128, size=64):
                    total += (a[:, k] + {shift}).to(f16) @ b[k, :]
                y[:, :] = total
    """)
    a, b = np.ones((64, 128), np.float16), np.ones((128, 64), np.float16)
    np.testing.assert_array_equal(f(a, b, np.full(128, 2, np.float32)), 384)
