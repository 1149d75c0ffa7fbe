"""Ping-pong over tiles, and clusters that multicast: exact results, obstacles and planted faults."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.export.harness import Exported, aligned
from tests.passes.test_tile_shapes import BF16, GEMM, compiled, exact, integers, label, shape
from tilec.dialects.decisions import Search
from tilec.errors import ExecutionError
from tilec.explaining import gathering
from tilec.export import Export
from tilec.passes.tile import choose_config

BOTH = {"ping_pong": 1, "multicast": 2}


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def more(device):
    """A factor for the rows, so that each block has several tiles on a GPU too."""
    return 45 if device == "gpu" else 1


@pytest.fixture
def run(device):
    def run(source, choice, *arguments, stage=0):
        kernel = tilec.loads(source).f.using(backend=device, target="sm_90a", tuning=False)
        built = compiled(kernel, arguments, choice, stage)
        assert not built.assembler_notes
        assert (".multicast::cluster" in built.ptx) == ("multicast" in choice)
        assert (built.launches[stage].threads == 384) == ("ping_pong" in choice or choice["warps"] == 8)
        return kernel(*arguments)

    return run


@pytest.mark.parametrize(
    "choice, orders",
    [
        (shape(64, 32, ping_pong=1), "CF"),
        (shape(72, 64, ping_pong=1, swapped=1), "CC"),
        (shape(128, 88, 8, multicast=2), "CF"),
        (shape(64, 72, multicast=4), "FC"),
        (shape(64, 32, multicast=2, multicast_a=1), "CC"),
        (shape(8, 64, multicast=4, swapped=1), "CF"),
        (shape(192, 32, k=32, **BOTH), "CF"),
    ],
    ids=label,
)
def test_ragged_sizes_with_a_block_that_has_no_tile(run, more, choice, orders):
    rows, columns = 4 * choice["@m"] * more + 8, 2 * choice["@n"] + 8
    a, b = integers(rows, 136, order=orders[0]), integers(136, columns, order=orders[1])
    np.testing.assert_array_equal(run(GEMM, choice, a, b), (exact(a) @ exact(b)).astype(BF16))


def test_rings_that_go_round_within_a_skipped_tile(run, more):
    a, b = integers(400 * more, 1416), integers(1416, 8, order="F")
    c = run(GEMM, shape(64, 8, k=128, **BOTH), a, b)
    np.testing.assert_array_equal(c, (exact(a) @ exact(b)).astype(BF16))


def test_promoted_fp8_forgets_the_slot_that_it_has_peeked_at(run, more):
    fp8 = ml_dtypes.float8_e4m3fn
    a, b = integers(400 * more, 272, dtype=fp8), integers(272, 48, dtype=fp8, order="F")
    c = run(GEMM, shape(64, 32, k=128, **BOTH), a, b)
    np.testing.assert_array_equal(c, (exact(a) @ exact(b)).astype(BF16))


def test_an_epilogue_with_shared_memory_barriers_and_an_update(run, more):
    source = """
kernel f(a: bf16[M, K], b: bf16[K, N], bias: f32[N], inout y: bf16[M, N], inout totals: f32[N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K - 3):
            acc += a[m, k] @ b[k, n]
        y[m, n] += maximum(acc + bias[None, n], 0)
        atomic_add(totals[n], sum(acc, axis=0))
"""
    a, b, bias = integers(300 * more, 72), integers(72, 72), integers(72, dtype=np.float32)
    y, totals = integers(300 * more, 72, order="F").copy("C"), np.zeros(72, np.float32)
    product = exact(a[:, :-3]) @ exact(b[:-3])
    expected = exact(y) + np.maximum(product + bias, 0)
    a[:, -3:] = b[-3:] = np.nan
    run(source, shape(64, 32, **BOTH), a, b, bias, y, totals)
    np.testing.assert_array_equal(y, expected.astype(BF16))
    np.testing.assert_array_equal(totals, product.sum(axis=0))


def test_a_grid_and_sums_whose_lengths_are_data(run, more):
    source = """
kernel f(x: bf16[M, K], w: bf16[E, K, N], starts: i32[E + 1], depths: i32[E], out y: bf16[M, N]):
    grid e in range(E), m in tiles(starts[e], starts[e + 1]), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(depths[e]):
            acc += x[m, k] @ w[e, k, n]
        y[m, n] = acc
"""
    starts, depths = (
        np.array([0, 37, 37, 170, 240, 310], np.int32) * more,
        np.array([72, 8, 5, 0, 64], np.int32),
    )
    x, w = integers(starts[-1], 72), integers(5, 72, 40)
    parts = [exact(x[a:b, :k]) @ exact(e[:k]) for a, b, k, e in zip(starts, starts[1:], depths, w)]
    y = run(source, shape(64, 32, **BOTH), x, w, starts, depths)
    np.testing.assert_array_equal(y, np.concatenate(parts).astype(BF16))


@pytest.mark.parametrize("left_out", ["multicast-operands", "pipeline-loops", "alternate-tiles"])
def test_the_answer_stays_without_an_optional_pass(left_out):
    pipeline = tilec.Pipeline.default("sm_90a").without(left_out)
    kernel = tilec.loads(GEMM).f.using(backend="sim", target="sm_90a", tuning=False)
    a, b = integers(136, 72), integers(72, 40)
    instance, variant = kernel.specialize((a, b), {})
    choices = ((0, tuple(shape(64, 32, **BOTH).items())),)
    instance.adopt(variant, instance.compiled(dataclasses.replace(variant, choices=choices), pipeline))
    np.testing.assert_array_equal(kernel(a, b), (exact(a) @ exact(b)).astype(BF16))


def test_exported_c_launches_whole_clusters(tmp_path, monkeypatch):
    search = Search(tuned=((0, tuple(shape(64, 32, multicast=4, ping_pong=1).items())),))
    monkeypatch.setattr(choose_config, "search_of", lambda kernel: search)
    kernel = tilec.loads(GEMM).f.using(target="sm_90a")
    exported = Exported(tmp_path, Export(kernel, sizes=[{"M": 136, "K": 72, "N": 40}], fallbacks=False))
    a, b, c = (aligned(x) for x in (integers(136, 72), integers(72, 40), np.zeros((136, 40), BF16)))
    exported.run("f", a=a, b=b, c=c)
    assert exported.seen[0].launch[1:3] == (4, 384)
    np.testing.assert_array_equal(c, (exact(a) @ exact(b)).astype(BF16))


def releasing_only_its_own_slots(ptx):
    return re.sub(r"mapa.shared::cluster.u32 (%r\d+), (%r\d+), %r\d+", r"mov.b32 \1, \2", ptx)


def leaving_after_the_last_fetch(ptx):
    producer, consumers = ptx.split("$consumers:")
    return re.sub(r"(.*\$done_\d+:)", r"\1 ret;", producer, flags=re.DOTALL) + "$consumers:" + consumers


def taking_no_turns(ptx):
    return re.sub(r".*bar.(sync|arrive) %r\d+, 256;", "", ptx)


@pytest.mark.parametrize(
    "choice, plant, message",
    [
        ({"multicast": 2}, releasing_only_its_own_slots, "missing wait: .* of cluster rank"),
        ({"multicast": 2}, leaving_after_the_last_fetch, "early exit|which has exited"),
        ({"ping_pong": 1}, taking_no_turns, "missing wait|deadlock|too many arrivals"),
    ],
    ids=["a refill before a remote release", "an early exit", "a wait that is two phases ahead"],
)
def test_the_simulator_finds_a_fault_in_the_protocol(choice, plant, message):
    kernel = tilec.loads(GEMM).f.using(backend="sim", target="sm_90a", tuning=False)
    rows, depth = (256, 3584) if "ping_pong" in choice else (128, 2304)
    a, b = integers(rows, depth), integers(depth, 8, order="F")
    built, (instance, variant) = (
        compiled(kernel, (a, b), shape(64, 8, k=256, **choice)),
        kernel.specialize((a, b), {}),
    )
    instance.adopt(variant, dataclasses.replace(built, ptx=plant(built.ptx)))
    for seed in range(2):
        with pytest.raises(ExecutionError, match=message):
            kernel.using(seed=seed)(a, b)


def test_explain_says_what_is_shared(monkeypatch):
    choices = ((0, tuple(shape(64, 32, **BOTH).items())),)
    compile_with_history = gathering.compile_with_history
    monkeypatch.setattr(
        gathering,
        "compile_with_history",
        lambda module, variant, passes: compile_with_history(
            module, dataclasses.replace(variant, choices=choices), passes
        ),
    )
    text = str(tilec.loads(GEMM).f.using(target="sm_90a").explain(M=4096, N=4096, K=512))
    assert "two warpgroups take alternate tiles" in text
    assert "2 blocks on neighbouring tiles each fetch a part of b for all" in text


@pytest.mark.parametrize(
    "source, choice, columns, message",
    [
        (GEMM, shape(128, 64, 8, ping_pong=1), 64, "one warpgroup, not 8 warps"),
        (GEMM, shape(64, 64, ping_pong=1), 63, "ping-pong: TMA cannot fetch an operand, since .* 16 bytes"),
        (GEMM, shape(64, 64, multicast=2), 63, "TMA cannot fetch the common operand"),
        (GEMM, shape(64, 64, multicast=3), 64, "2 or 4 blocks, not 3"),
        (GEMM, shape(64, 64, multicast_a=1), 64, "2 or 4 blocks, not 1"),
        (GEMM, shape(8, 64, k=16, multicast=4, swapped=1), 64, "too small to fetch in 4 parts"),
        (GEMM.replace("tiles(K)", "tiles(m.stop)"), shape(64, 64, multicast=2), 64, "no operand alike"),
        (GEMM.replace("n in tiles(N)", "n in tiles(m.stop)"), shape(64, 64, multicast=2), 64, "another axis"),
    ],
)
def test_what_cannot_be_shared_is_refused(source, choice, columns, message):
    with pytest.raises(tilec.CompileError, match=message):
        compiled(
            tilec.loads(source).f.using(target="sm_90a"), (integers(8, 64), integers(64, columns)), choice
        )


def test_only_wgmma_takes_part():
    with pytest.raises(tilec.CompileError, match="do not run on wgmma"):
        compiled(
            tilec.loads(GEMM).f.using(target="sm_80"),
            (integers(8, 64), integers(64, 64)),
            shape(64, 64, **BOTH),
        )
