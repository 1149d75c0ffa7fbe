"""Short iterations that share a block, against `ref`. Small integers are exact."""

import numpy as np
import pytest

from tilec.cost import tunables

HEAD = """
kernel f(
    starts: i32[R + 1], columns: i32[N], values: f32[N], x: f32[C, 3], out y: f32[R, 3], inout z: f32[N]
):
    grid r in range(R):
"""
BODIES = {
    "ranges": """
        total, top = 0.0, -9.0
        for j in tiles(starts[r], starts[r + 1]):
            total += sum(values[j] * x[columns[j], 0] + 1)
            top = maximum(top, max(-values[j]))
            z[j] = z[j] + r + j.index
        y[r, :] = total * arange(3) + top
    """,
    "positions": """
        total = zeros([3], f32)
        for k in range(starts[r], starts[r + 1], 2):
            total = maximum(total, 1) + values[k] * x[columns[k], :]
        y[r, :] = total
    """,
    "constant": """
        total = 0.0
        for k in range(2):
            total += sum(x[starts[r] % C + k, :])
        y[r, :] = total + r
    """,
}


@pytest.fixture
def target():
    return "sm_90a"


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("body", "longest"), [("ranges", 2500), ("positions", 40), ("constant", 9)])
def test_rows_of_all_lengths(kernel, monkeypatch, body, longest):
    monkeypatch.setattr(tunables, "LEAST_PACKED_BLOCKS", 1)
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 35, 150)
    lengths[[0, 63, 64, 149]] = longest, longest // 9, longest // 2, longest
    starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    count = int(starts[-1]) - 5  # the last row runs past the tensors
    starts[-1], starts[0] = starts[-1] + 1, -3
    columns, values = rng.integers(-1, 12, count, np.int32), rng.integers(1, 5, count).astype(np.float32)
    arguments = (starts, columns, values, rng.integers(-3, 4, (11, 3)).astype(np.float32))
    f, z, expected_z = kernel(HEAD + BODIES[body]), values.copy(), values.copy()
    np.testing.assert_array_equal(f(*arguments, z=z), f.using(backend="ref")(*arguments, z=expected_z))
    np.testing.assert_array_equal(z, expected_z)
    (launch,) = f.explain(*arguments, z=z).launches
    assert "r" in [size.name for size in launch.tiles]
