"""Chunks and windows are made small here, so that short rows have several of both."""

import numpy as np
import pytest

import tilec
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.passes.pipeline import Pipeline

SOURCE = """
fn then(first, second):
    # Composes x -> a * x + b, which does not commute.
    return first[0] * second[0], first[1] * second[0] + second[1]

kernel prefix_sum[T = f32](x: T[N], out y: T[N]):
    grid:
        y[:] = cumsum(x[:])

kernel recurrence[reverse = False](a: i64[M, N], b: i64[M, N], out y: i64[M, N]):
    grid m in tiles(M):
        y[m, :] = scan(then, (a[m, :], b[m, :]), axis=1, reverse=reverse)[1]

kernel columns_twice(x: i32[L, D], out y: i32[L, D]):
    grid d in tiles(D):
        y[:, d] = cumsum(cumsum(x[:, d], axis=0), axis=0)

kernel compact(x: f32[N], least: f32[1], out kept: f32[N] = 0, out count: i32[1]):
    grid:
        keep = x[:] > least[0]
        store(kept[cumsum(keep) - 1], x[:], where=keep)
        count[0] = sum(keep)

kernel ends(x: f32[N], at: i64, out y: f32[N], out picked: f32[2]):
    grid:
        sums = cumsum(x[:])
        y[:] = sums
        picked[0] = sums[N - 1]
        picked[1] = sums[at]

kernel shares(x: f32[N], out y: f32[N]):
    grid:
        y[:] = cumsum(x[:]) / sum(x[:])

kernel from_the_end(x: i32[M, N], out y: i32[M, N]):
    grid m in tiles(M):
        sums = cumsum(x[m, :], axis=1)
        y[m, :] = sums - sums[:, N - 1][:, None]

kernel both_ways(x: i32[N], out y: i32[N], out z: i32[N], out first: i64[1]):
    grid:
        y[:], z[:] = cumsum(x[:]), cumsum(x[:], reverse=True)
        first[0] = argmax(cumsum(x[:]) > 500)

kernel from_the_first(inout x: i32[N]):
    grid:
        first = x[0]
        x[:] = cumsum(x[:]) + first
"""


@pytest.fixture
def kernels(monkeypatch):
    small = {"MOST_HELD": 1024, "MOST_SCANNED": 256, "LONGEST_SERIAL_SCAN": 0}
    small |= {"SPREAD_WORDS": 512, "LOOK_BACK_WINDOW": 4}
    for name, value in small.items():
        monkeypatch.setattr(tunables, name, value)
    return tilec.loads(SOURCE)


def run(kernel, *arguments, backend="sim", is_spread=True, constants=None, **options):
    mailboxes = []

    def observe(label, module, _):
        mailboxes.extend(
            op for op in module.walk() if label == "spread-scans" and isinstance(op, tile.TempOp)
        )

    pipeline = Pipeline.default().verifying_each().observed_by(observe)
    result = kernel.using(backend=backend, pipeline=pipeline, **options)(*arguments, **constants or {})
    assert bool(mailboxes) == is_spread
    return result


def integers(*shape, dtype=np.int32):
    return np.random.default_rng(0).choice([-3, -1, 1, 5], shape).astype(dtype)


def test_the_bits_do_not_depend_on_the_order_of_blocks(kernels):
    x = np.random.default_rng(0).normal(size=5003).astype(np.float32)
    first, *others = (run(kernels.prefix_sum, x, seed=seed) for seed in range(3))
    np.testing.assert_allclose(first, np.cumsum(x, dtype=np.float64), atol=1e-4)
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize(("reverse", "target"), [(False, "sm_90a"), (True, "sm_80")])
def test_rows_keep_the_order_of_their_function(kernels, reverse, target):
    a, b = integers(2, 2, 777, dtype=np.int64)
    expected = kernels.recurrence.using(backend="ref")(a, b, reverse=reverse)
    got = run(kernels.recurrence, a, b, constants={"reverse": reverse}, target=target)
    np.testing.assert_array_equal(got, expected)


def test_a_scan_of_a_scan_down_columns(kernels):
    x = integers(300, 7)
    np.testing.assert_array_equal(run(kernels.columns_twice, x), x.cumsum(0).cumsum(0))


def test_compaction_counts_what_it_keeps(kernels):
    x = np.random.default_rng(0).normal(size=4700).astype(np.float32)
    kept, count = run(kernels.compact, x, np.float32([0.5]))
    np.testing.assert_array_equal(kept[: count[0]], x[x > 0.5])
    assert not kept[count[0] :].any()


@pytest.mark.parametrize("at", [700, 1500])
def test_a_position_of_a_tile_that_is_never_whole(kernels, at):
    x = integers(1500, dtype=np.float32)
    y, picked = run(kernels.ends, x, at)
    np.testing.assert_array_equal(y, x.cumsum())
    assert picked.tolist() == [y[-1], y[at] if at < len(x) else 0]


def test_a_scan_after_a_reduction_that_was_split():
    x = np.abs(integers(70_000, dtype=np.float32))
    np.testing.assert_allclose(run(tilec.loads(SOURCE).shares, x), x.cumsum() / x.sum(), rtol=1e-6)


def test_a_second_sweep_gets_the_totals_of_the_first(kernels):
    x = integers(2, 1500)
    np.testing.assert_array_equal(run(kernels.from_the_end, x), x.cumsum(1) - x.sum(1, keepdims=True))


def test_sweeps_in_both_directions(kernels):
    x = integers(1500)
    y, z, first = run(kernels.both_ways, x)
    np.testing.assert_array_equal([y, z], [x.cumsum(), x[::-1].cumsum()[::-1]])
    assert first[0] == np.argmax(y > 500) > 512


def test_what_every_block_would_read_must_not_change(kernels):
    x = integers(1500)
    expected = x.cumsum() + x[0]
    run(kernels.from_the_first, x, is_spread=False)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("rows", [260, 500])
def test_a_mailbox_that_would_be_too_large_is_done_without(kernels, monkeypatch, rows):
    monkeypatch.setattr(tunables, "MOST_MAILBOX_BYTES", 4096)  # which the first fits, and the second does not
    x = integers(rows, 16)
    np.testing.assert_array_equal(run(kernels.columns_twice, x), x.cumsum(0).cumsum(0))


@pytest.mark.gpu
def test_more_blocks_than_are_resident():
    library, x = tilec.loads(SOURCE), integers((1 << 24) + 5)
    for _ in range(3):
        np.testing.assert_array_equal(library.prefix_sum.using(backend="gpu")(x), x.cumsum(dtype=np.int32))
    got = library.from_the_end.using(backend="gpu")(x[None])
    np.testing.assert_array_equal(got[0], x.cumsum() - x.sum())
    kept, count = library.compact.using(backend="gpu")(x.astype(np.float32), np.float32([0]))
    np.testing.assert_array_equal(kept[: count[0]], x[x > 0])
    x = x[: 1 << 22].reshape(-1, 64)
    expected = x.cumsum(0, np.int32).cumsum(0, np.int32)
    np.testing.assert_array_equal(library.columns_twice.using(backend="gpu")(x), expected)


def test_a_chunk_prefetches_for_a_later_block():
    assert "prefetch" in tilec.loads(SOURCE).prefix_sum.compile(target="sm_90a", N=1 << 26).ptx


def test_a_lone_warp_scans_in_a_stated_number_of_registers(monkeypatch):
    monkeypatch.setattr(tunables, "LONE_WARPS", 0)
    source = """
kernel f(rate: i32[M, L], weights: i32[16, L], out y: i32[M, 16]):
    grid m in range(M):
        state = zeros([16], i32)
        for t in tiles(L):
            state = (state[:, None] + cumsum(weights[:, t] * rate[m, t], axis=1))[:, len(t) - 1]
        y[m, :] = state
"""
    kernel, rate, weights = tilec.loads(source).f.using(backend="sim"), integers(2, 300), integers(16, 300)
    np.testing.assert_array_equal(kernel(rate, weights), rate @ weights.T)
    assert ".maxntid 32, 1, 1\n.minnctapersm" in kernel.compile(rate, weights).ptx
