"""Neighbours share what follows from `i >> 2`, but only where their run starts at a multiple of 4."""

import numpy as np
import pytest

import tilec

SOURCE = """
kernel drawn[FIRST = 0](seed: u64, out y: f32[M, N]):
    grid m in tiles(M, size=2), n in tiles(N, size=512):
        y[m, n] = rand(seed, FIRST + m.index[:, None] * N + n.index[None, :])
"""
DRAWN = tilec.loads(SOURCE).drawn.using(target="sm_90a", tuning=False)


@pytest.mark.parametrize(
    ("first", "width", "is_shared"),
    [(0, 528, True), (-40, 528, True), (1 << 40, 528, True), (2, 528, False), (0, 530, False)],
)
def test_one_philox_serves_four_neighbours(first, width, is_shared):
    got, expected = np.empty((2, 3, width), np.float32)
    DRAWN.using(backend="sim")(7, y=got, FIRST=first)
    DRAWN.using(backend="ref")(7, y=expected, FIRST=first)
    np.testing.assert_array_equal(got, expected)
    products = DRAWN.compile(7, y=got, FIRST=first).ptx.count("mul.wide.u32")
    assert (products < 4 * 20) == is_shared  # a thread has 8 elements, and a call 20 products
