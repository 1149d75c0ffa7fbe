"""Networks, selection and radix passes. They move bits, so every comparison is of bits."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.abi.variant import SizeClass
from tilec.cost import tunables
from tilec.runtime.binding import variants

SOURCE = """
kernel ranked[T = f32, descending = False](x: T[M, N], out y: T[M, N], out order: i64[M, N]):
    grid m in tiles(M):
        at = argsort(x[m, :], descending=descending)
        order[m, :] = at
        y[m, :] = take_along_axis(x[m, :], at, axis=1)

kernel values[T = f32, descending = False](x: T[M, N], out y: T[M, N]):
    grid m in range(M):
        y[m, :] = sort(x[m, :], descending=descending)

kernel best[T = f32, K = 3, largest = True](x: T[M, N], out y: T[M, K], out order: i64[M, K]):
    grid m in tiles(M):
        y[m, :], order[m, :] = topk(x[m, :], K, largest=largest)
"""
KERNELS = tilec.loads(SOURCE)
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@pytest.fixture
def short_limits(monkeypatch):
    """Rows of a thousand then take the ways of long ones."""
    monkeypatch.setattr(tunables, "LONGEST_BLOCK_SORT", 256)
    monkeypatch.setattr(tunables, "MOST_SELECTED_BYTES", 2048)
    monkeypatch.setattr(tunables, "MOST_PARKED_BYTES", 1024)
    monkeypatch.setattr(tunables, "RADIX_CHUNK", 128)
    monkeypatch.setattr(tunables, "RADIX_WARPS", 4)
    monkeypatch.setattr(tunables, "RADIX_SHARES", 4)


def data(shape, dtype):
    """Any bits, half of them from a few values that tie."""
    random, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype == np.bool_:
        return random.random(shape) < 0.5
    x = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    few = [0, 1, -1, 7] if dtype.kind in "iu" else [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1]
    return np.where(random.random(shape) < 0.5, x, random.choice(few, shape).astype(dtype))


def in_order(x, descending):
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x if x.dtype.kind in "iub" else x.astype(np.float64), return_inverse=True)[1]
    order = np.argsort(ranks.reshape(x.shape) * (-1 if descending else 1), kind="stable")
    return np.take_along_axis(x, order, -1), order


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{theirs.itemsize}"))


@pytest.mark.parametrize(
    ("dtype", "shape", "descending"),
    [
        (np.float32, (3, 1000), True),
        (np.float64, (5, 9), False),
        (BF16, (1, 4100), False),
        (E4M3, (2, 40), True),
        (np.int8, (3, 1), False),
        (np.uint64, (1, 229), True),
        (np.bool_, (3, 20), False),
        (np.int32, (3, 0), False),
        (np.float16, (1, 8200), True),
    ],
)
def test_a_sort_is_stable_with_nan_largest(backend, dtype, shape, descending):
    x = data(shape, dtype)
    assert_same(KERNELS.ranked.using(backend=backend)(x, descending=descending), in_order(x, descending))


@pytest.mark.parametrize(("dtype", "descending"), [(np.float32, False), (np.int64, True), (np.float64, True)])
def test_values_alone_keep_their_bits(backend, dtype, descending):
    x = data((2, 70), dtype)
    x[1] = np.arange(70) * 37 % 70 - 30  # has nothing that a key loses
    y = KERNELS.values.using(backend=backend)(x, descending=descending)
    assert_same([y], in_order(x, descending)[:1])


@pytest.mark.parametrize(
    ("dtype", "columns", "k", "largest"),
    [
        (np.float32, 5, 3, True),
        (np.int16, 300, 1, False),
        (BF16, 1000, 5, False),
        (np.float32, 20001, 50, True),
    ],
)
def test_topk_of_any_row_takes_the_first_of_equals(backend, dtype, columns, k, largest):
    x = data((4, columns), dtype)
    x[1], x[2], x[3] = x[0, 0], np.arange(columns), -np.arange(columns)
    found = KERNELS.best.using(backend=backend)(x, K=k, largest=largest)
    assert_same(found, [part[:, :k] for part in in_order(x, largest)])


TILES, EACH = "grid m in tiles(M):", "grid m in range(M):"
PLACES = {
    "in place": [EACH, " x[m, :] = sort((x[m, :] * 3 - arange(N)).to(i16)) + 1"],
    "indexed": [TILES, " s = sort(x[m, :].to(i8))", " y[m, 1:] = s[:, 1:] - s[:, : N - 1] + s[:, 9, None]"],
    "by columns": ["grid:", " y[:, :] = argsort(x[:, :].T, axis=0).T"],
    "in a loop": ["grid:", " for m in tiles(M):", "  y[m, :] = argsort(x[m, :].to(i8), descending=True)"],
    "after a write": [EACH, " x[m, 0] = 5", " y[m, :] = sort((x[m, :] + sum(x[m, :])).to(u8))"],
    "top of a sum": [TILES, " y[m, :4] = topk(sum(x[m, :, None] % (arange(3) + 5), axis=2), 4)[1]"],
    "top after a maximum": [EACH, " y[m, :4] = topk(x[m, :] - max(x[m, :]), 4, largest=False)[0]"],
    "top of a scan": [EACH, " y[m, :4] = topk(cumsum(x[m, :]), 4)[1]"],
    "top in a branch": ["grid:", " if x[0, 0] < 99:", "  y[:, :2] = topk(x[:, :], 2)[1]"],
    "top of a product": [TILES, " y[m, :4] = topk(x[m, :2].to(i8) @ x[:2, :].to(i8), 4)[1]"],
}


@pytest.mark.parametrize("place", PLACES)
def test_a_long_sort_may_stand_anywhere(place, short_limits):
    body = "".join(f" {line}\n" for line in PLACES[place])
    kernel = tilec.loads(f"kernel f(inout x: i32[M, N], inout y: i32[M, N]):\n{body}").f
    results = {}
    for backend in ("ref", "sim"):
        x = np.random.default_rng(0).integers(-50, 50, (2, 700), np.int32)
        results[backend] = x, np.zeros_like(x)
        kernel.using(backend=backend)(*results[backend])
    assert_same(results["sim"], results["ref"])


def test_radix_passes_take_every_byte_of_a_wide_key(short_limits):
    x = data((1, 300), np.float64)
    kernel = tilec.loads(SOURCE).ranked.using(backend="sim")
    assert_same(kernel(x, descending=True), in_order(x, descending=True))


def test_a_sort_written_as_loops_of_stages(backend):
    x = data((2501,), np.float32)
    kernel = tilec.load(Path(__file__).with_name("bitonic_sort.tile")).bitonic_sort
    np.testing.assert_array_equal(kernel.using(backend=backend)(x), np.sort(x))


@pytest.mark.parametrize("longest", [4096, 1 << 20])
def test_a_topk_compiled_for_long_rows_takes_short_ones(longest, monkeypatch):
    """As the fallbacks of exported C must."""
    monkeypatch.setattr(variants, "size_class", lambda *_, **__: SizeClass(1, longest))
    kernel = tilec.loads(SOURCE).best
    for columns in (2, 100):
        x = data((2, columns), np.float32)
        assert_same(kernel.using(backend="sim")(x), kernel.using(backend="ref")(x))


def test_several_queries_share_each_load_of_the_points(examples, monkeypatch):
    monkeypatch.setattr(tunables, "FULL_WAVES", 0)
    kernel = tilec.load(examples / "nearest_neighbours.tile").nearest_neighbours.using(backend="sim")
    queries, points = np.split(np.random.default_rng(0).integers(-9, 9, (610, 20)).astype(np.float32), [10])
    squares = np.square(queries[:, None] - points).sum(2)
    np.testing.assert_array_equal(kernel(queries, points, K=3)[1], in_order(squares, False)[1][:, :3])
    assert max(x.size for x in kernel.explain(queries, points, K=3).launches[0].tiles if x.name == "q") > 1
