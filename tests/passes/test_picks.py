"""A call's own sizes pick each GEMM's configuration, and the pick keys the binary."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

import tilec
from tilec.analysis.bounds import Bounds
from tilec.compiler import compile_kernel, lower
from tilec.cost import picking, timing, tunables
from tilec.cost.search_space import config_of
from tilec.cost.stage_model import StageModel
from tilec.dialects import tile
from tilec.hardware import cards
from tilec.hardware.targets import TARGETS


@pytest.fixture(scope="module")
def matmul(examples):
    return tilec.load(examples / "matmul.tile").matmul.using(target="sm_90a", backend="sim")


def picked(kernel, **sizes):
    return dict(kernel.specialize((), sizes)[1].picked[0][1])


def blocks_of(choice, M, N):
    """Under ping-pong a block has two tiles at once."""
    return -(-M // choice["@m"]) * -(-N // choice["@n"]) * choice["split_k"] / (1 + choice["ping_pong"])


@pytest.mark.parametrize(
    "widths", [dict(N=4096, K=4096), dict(N=5000, K=1096), dict(N=1031, K=1000)], ids=str
)
def test_a_sweep_of_rows_needs_at_most_24_binaries(matmul, widths):
    variants = {matmul.specialize((), dict(M=M, **widths))[1] for M in (*range(1, 64), *range(64, 4097, 29))}
    assert 8 < len(variants) <= 24


def test_the_shortlist_loses_little_to_the_whole_menu(matmul):
    call, losses = matmul.classify((), dict(M=1, N=3456, K=5312)), []
    (menu,) = call.instance._survey(call.variant, None).menus
    whole = dict(zip(menu.keys, picking.rows_of(menu).T))
    for M in range(100, 9000, 211):
        sizes, target = dict(M=M, N=3456, K=5312), TARGETS["sm_90a"]
        ((_, choice),) = picking.pick((menu,), sizes, target, cards.H100)
        ranks = (timing.ranks(menu.workload, x, sizes, target, cards.H100) for x in (dict(choice), whole))
        losses.append(next(ranks) / next(ranks).min())
    assert np.mean(losses) < 1.02 and max(losses) < 1.1


def test_a_column_that_later_ones_make_useless_gives_up_its_place():
    """The greedy choice is the first, which is fair for both rows and best for neither."""
    assert picking._covering(np.array([[2.0, 1, 9], [2, 9, 1]]), 2) == [1, 2]


def test_fused_attention_needs_few_binaries(examples):
    attention = tilec.load(examples / "fusion/attention.tile").attention.using(target="sm_90a", backend="sim")
    lengths = (1, 8, 13, 64, 100, 200, 512, 1000, 1536, 3001, 4096, 8192)
    variants = {attention.specialize((), dict(B=16, S=S))[1] for S in lengths}
    assert len({(x.sizes, x.fused) for x in variants}) == 1  # so only the picks tell them apart
    (survey, *_) = attention.classify((), dict(B=16, S=1)).instance._surveys.values()
    assert len(picking.rows_of(survey.menus[0])) <= 16


def test_one_row_more_than_a_full_wave_gets_other_tiles(matmul):
    """Both lie in the class from 1025 to 1536."""
    full, over = (picked(matmul, M=M, N=4096, K=4096) for M in (1152, 1153))
    assert full != over
    assert blocks_of(full, 1152, 4096) <= 132 and blocks_of(over, 1153, 4096) <= 132


def test_few_rows_are_swapped_and_a_small_grid_is_split(matmul):
    choice = picked(matmul, M=3, N=1024, K=4096)
    assert choice["swapped"] and choice["@m"] <= 16 and blocks_of(choice, 3, 1024) >= 64


def test_the_card_counts(matmul):
    call = matmul.classify((), dict(M=1024, N=4096, K=4096))
    smaller = dataclasses.replace(cards.H100, multiprocessors=114)
    assert call.picked(smaller)[1].picked != call.picked(cards.H100)[1].picked


def test_a_binary_serves_rows_of_other_classes(matmul):
    """It was compiled for the first call, which must have left nothing of its own class in it."""
    dice = np.random.default_rng(0)
    b = dice.integers(-2, 3, (72, 40)).astype(np.float16)
    instance, variant = matmul.specialize((np.zeros((5, 72), np.float16), b), {})
    compiled = instance.compiled(variant, None)
    for rows in (5, 17, 70):
        a = dice.integers(-2, 3, (rows, 72)).astype(np.float16)
        own = matmul.specialize((a, b), {})[1]
        assert dataclasses.replace(own, picked=variant.picked) == variant
        instance.adopt(own, compiled)
        np.testing.assert_array_equal(matmul(a, b), a @ b)


def test_a_size_that_is_multiplied_keeps_its_class():
    """Its range is what keeps the product within 32 bits."""
    kernel = tilec.loads("""
kernel f(a: f16[M, K], b: f16[K, N], out c: f32[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc + (m.index[:, None] * N + n.index) % 7
""").f.using(target="sm_90a", backend="sim")
    sizes = dict(kernel.specialize((), dict(M=100, N=200, K=328))[1].sizes)
    assert (sizes["M"].high, sizes["N"].high) == (128, 256) and sizes["K"].high > 1 << 20


def test_a_size_that_another_stage_sees_keeps_its_class(examples):
    kernel = tilec.load(examples / "linear_backward.tile").linear_backward.using(
        target="sm_90a", backend="sim"
    )
    variant = kernel.specialize((), dict(M=100, N=200, K=328))[1]
    assert dict(variant.sizes)["M"].high == 128 and len(variant.picked) == 2


def test_compiling_ahead_leaves_nothing_for_a_later_process_to_compile(examples, tmp_path):
    def python(code):
        start = f"import sys, numpy as np, tilec; k = tilec.load({str(examples / 'matmul.tile')!r}).matmul\n"
        environment = {**os.environ, "TILEC_CACHE_DIR": str(tmp_path), "TILEC_CACHE_BYTES": str(1 << 28)}
        return subprocess.run(
            [sys.executable, "-c", start + code], env=environment, capture_output=True, text=True
        )

    first = python("print(len(k.compile_ahead(M=range(14, 19), N=256, K=256, T='f16', target='sm_90a')))")
    assert 1 <= int(first.stdout) <= 4, first.stderr
    later = python(
        "for M in range(14, 19):\n"
        "    k.compile(np.zeros((M, 256), 'f2'), np.zeros((256, 256), 'f2'), target='sm_90a')\n"
        "print('xdsl' in sys.modules)"
    )
    assert later.stdout == "False\n", later.stderr


def test_compiling_ahead_needs_every_size(matmul):
    with pytest.raises(tilec.ArgumentError, match="needs the size K"):
        matmul.compile_ahead(M=range(1, 9), N=64)


def test_the_estimate_is_never_under_the_roofline(matmul):
    instance, _ = matmul.specialize((), dict(M=1, N=4096, K=4096))
    (menu,) = next(iter(instance._surveys.values())).menus
    table = dict(zip(menu.keys, picking.rows_of(menu).T))
    for M in (1, 100, 4096):
        seconds = timing.seconds(
            menu.workload, table, dict(M=M, N=4096, K=4096), TARGETS["sm_90a"], cards.H100
        )
        floor = max(2 * M * 4096**2 / 1070e12, 2 * 4096**2 / cards.H100.most_bytes_per_second)
        assert floor < seconds.min() < 1.5 * floor + 4e-6


@pytest.mark.filterwarnings("ignore::tilec.TileWarning")
@pytest.mark.parametrize(
    ("name", "sizes", "warps", "resident", "fits"),
    [
        ("matmul", (128, 128, 64), 4, 2, True),
        ("matmul", (128, 144, 64), 4, 2, False),
        ("matmul", (256, 192, 64), 8, 1, True),
        ("matmul", (256, 240, 64), 8, 1, False),
        ("gated_matmul", (128, 192, 64), 8, 1, True),
        ("attention", (64, 64), 4, 2, True),
        ("attention", (128, 128), 8, 1, True),
        ("attention", (128, 64), 4, 2, False),
    ],
    ids=str,
)
def test_the_estimate_of_registers_agrees_with_ptxas(examples, name, sizes, warps, resident, fits):
    """Left alone, ptxas takes more than it needs. So these lie on either side of a budget."""
    instance, variant = tilec.load(examples / f"{name}.tile")[name].using(target="sm_90a").specialize((), {})
    early = lower(instance.module, variant, tilec.Pipeline.default().up_to("split-reductions"))
    (stage,) = tile.stages_in(early)
    model = StageModel(stage, Bounds(tile.kernel_of(stage)))
    choice = dict(zip(map(str, model.free_axes), sizes), warps=warps, resident=resident)
    estimate = max(model.registers(config_of(model, choice)))
    budget = tunables.SHARED_TILE_REGISTERS if resident > 1 else tunables.MMA_TILE_REGISTERS
    forced = dataclasses.replace(variant, choices=((0, tuple(choice.items())),))
    (launch,) = compile_kernel(instance.module, forced).launches
    assert (estimate <= budget, launch.spill_bytes == 0) == (fits, fits)


def backward_picks(examples, name, **sizes):
    """For each stage with a menu."""
    constants = {"causal": True} if name == "attention" else {}
    kernel = getattr(tilec.load(examples / f"{name}.tile"), name).using(target="sm_90a", backend="sim")
    return [dict(choice) for _, choice in kernel.grad(**constants)[1].specialize((), sizes)[1].picked]


def test_causal_grids_are_queued_or_split_only_where_pairs_leave_multiprocessors_idle(examples):
    _, even = backward_picks(examples, "attention", B=4, H=16, G=16, S=4096)
    _, uneven = backward_picks(examples, "attention", B=1, H=18, G=18, S=3723)
    _, few = backward_picks(examples, "attention", B=1, H=8, G=1, S=5936)
    assert not even["queued"] and even["split_k"] == 1
    assert uneven["queued"] and few["split_k"] >= 4


def test_a_bias_beside_two_stores_is_not_picked_into_a_spill(examples):
    forward, _ = tilec.load(examples / "dense.tile").dense.using(target="sm_90a", backend="sim").grad()
    assert not forward.explain(M=955, N=3200, K=3328).retries
