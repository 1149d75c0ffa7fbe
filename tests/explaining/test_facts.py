"""The facts of an explanation, against the binary that they describe and against sums done by hand."""

import json
import math
import textwrap
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tilec import compiler
from tilec.cli import main
from tilec.cost.occupancy import blocks_allowed
from tilec.explaining.facts import Occupancy
from tilec.hardware.targets import TARGETS
from tilec.runtime import driver
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Records, Setting

MATMUL = """
kernel matmul[T = bf16](a: T[M, K], b: T[K, N], out c: T[M, N]):
    grid rows in tiles(M), n in tiles(N):
        acc = zeros([rows, n], f32)
        for κ in tiles(K, size=64):
            acc += a[rows, κ] @ b[κ, n]
        c[rows, n] = acc
"""
COPY = """
kernel copy(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        y[n] = x[n]
"""


def last_kernel(source):
    kernels = tilec.loads(textwrap.dedent(source).lstrip("\n"))
    return kernels[list(kernels)[-1]]


def explained(kernel, *positional, target="sm_90a", **keywords):
    kernel = last_kernel(kernel) if isinstance(kernel, str) else kernel
    return kernel.explain(*positional, target=target, **keywords)


def unallocated(*shape):
    """Pages that are never touched cost nothing."""
    return np.zeros(shape, np.uint16).view(ml_dtypes.bfloat16)


def reasons(launch):
    return {(transfer.kind, transfer.tensor): transfer.why_not_tma for transfer in launch.transfers}


def test_a_product_is_described_as_the_call_would_compile_it(target):
    m, n, k, kernel = 4096, 2048, 1024, last_kernel(MATMUL)
    explanation = explained(kernel, target=target, M=m, N=n, K=k)
    compiled = kernel.compile(unallocated(m, k), unallocated(k, n), target=target)
    assert explanation.ptx == compiled.ptx
    (launch,), (real,) = explanation.launches, compiled.launches
    for name in ("name", "threads", "registers", "spill_bytes", "shared_bytes"):
        assert getattr(launch, name) == getattr(real, name)

    tiles = {tile.name: tile.size for tile in launch.tiles}
    assert [(t.name, t.origin) for t in launch.tiles] == [
        ("rows", "chosen"),
        ("n", "chosen"),
        ("κ", "stated"),
    ]
    (product,) = launch.products
    assert (product.shape, product.place.line) == ((tiles["rows"], 64, tiles["n"]), 5)
    assert "mma" in product.instruction and f" {product.instruction} " in compiled.ptx.replace(
        ".sync.aligned", ""
    )
    if target == "sm_80":
        assert (product.unit, [role.name for role in launch.roles]) == ("mma.sync", ["all"])
        assert set(reasons(launch).values()) == {"sm_80 has no TMA"}
    else:
        assert (product.unit, [role.name for role in launch.roles]) == ("wgmma", ["producer", "consumer"])
        assert [(t.tensor, t.by) for t in launch.transfers] == [("a", "tma"), ("b", "tma"), ("c", "tma")]
    (loop,) = launch.main_loops
    expected = ("serial", True) if target == "sm_80" else ("accumulating", False)
    assert (loop.overlap, loop.multistage, loop.ping_pong, loop.place.line) == (*expected, False, 4)
    assert ("warp specialisation" in str(explanation)) == (target != "sm_80")
    assert sum(role.threads for role in launch.roles) == launch.threads

    rings = {buffer.name: buffer for buffer in launch.buffers if buffer.kind == "ring"}
    assert rings["a"].bytes == rings["a"].slots * tiles["rows"] * 64 * 2 and rings["b"].slots > 1
    assert max(buffer.offset + buffer.bytes for buffer in launch.buffers) == launch.shared_bytes

    down, across = math.ceil(m / tiles["rows"]), math.ceil(n / tiles["n"])
    at_once = explanation.card.multiprocessors * launch.occupancy.blocks_per_multiprocessor
    waves = launch.waves
    assert (waves.iterations, waves.at_once, launch.is_persistent) == (down * across, at_once, True)
    assert (waves.count - 1 + waves.last_fill) * at_once == pytest.approx(down * across)
    assert 0 < waves.last_fill <= 1
    assert (launch.work.operations, launch.work.bound) == (2 * m * n * k, "compute")
    assert launch.work.memory_bytes == 2 * (m * k + k * n + m * n)
    assert launch.work.requested_bytes == 2 * (m * k * across + k * n * down + m * n)

    as_json = json.loads(explanation.to_json())
    assert as_json["version"] == 1 and as_json["launches"][0]["products"][0]["place"]["line"] == 5
    assert f"rows = {tiles['rows']}, n = {tiles['n']}, κ = 64 (stated)" in str(explanation)


@pytest.mark.parametrize("spills", [[8, 0], [16, 8, 24, 32, 40]])
def test_after_spills_it_describes_the_attempt_that_was_kept(monkeypatch, recwarn, spills):
    assemble, texts = compiler.assemble, []

    def spilling(ptx, target):
        assembled = assemble(ptx, target)
        texts.append(ptx)
        return replace(assembled, spill_bytes=dict.fromkeys(assembled.spill_bytes, spills[len(texts) - 1]))

    monkeypatch.setattr(compiler, "assemble", spilling)
    explanation = explained(COPY, N=1 << 24)
    (launch,) = explanation.launches
    assert explanation.attempts >= len(texts) >= min(len(spills), 3)
    assert (explanation.ptx, launch.spill_bytes) == (texts[1], spills[1])
    assert launch.blocks * launch.tiles[0].size == 1 << 24  # the plan's blocks, and the IR's tile


SMALL_SPILLS = ["its producer gave up registers", "its epilogue runs a chunk at a time"]


@pytest.mark.parametrize(
    "name, sizes, spill, remedies",
    [
        ("matmul", {"M": 4096, "N": 4096, "K": 4096}, 4096, ["its tiles are smaller"]),
        ("matmul", {"M": 4096, "N": 4096, "K": 4096}, 8, SMALL_SPILLS),
        ("attention", {"B": 8, "H": 8, "G": 8, "S": 4096}, 8, ["it does without `fold-exponents`"]),
    ],
)
def test_a_retry_names_its_cause_and_its_remedy(monkeypatch, examples, name, sizes, spill, remedies):
    assemble, planted, texts = compiler.assemble, iter([spill] * len(remedies)), set()

    def spilling(ptx, target):
        assembled = assemble(ptx, target)
        texts.add(ptx)
        return replace(assembled, spill_bytes=dict.fromkeys(assembled.spill_bytes, next(planted, 0)))

    monkeypatch.setattr(compiler, "assemble", spilling)
    explanation = tilec.load(examples / f"{name}.tile")[name].explain(**sizes, target="sm_90a")
    expected = tuple(f"tile_{name} spilled {spill} bytes, so {remedy}" for remedy in remedies)
    assert explanation.retries == expected and expected[0] in str(explanation)
    assert len(texts) == 1 + len(remedies)


def test_each_access_without_tma_has_its_own_reason():
    source = """
    kernel mixed(
        odd: bf16[M, 75], strided: bf16[K, N], table: bf16[V, K], picks: i32[M], plain: bf16[K, N],
        out y: bf16[M, N], inout z: f32[M, N],
    ):
        grid m in tiles(M, size=64), n in tiles(N, size=64):
            acc = odd[m, 0:16] @ strided[0:16, n]
            acc += table[picks[m], 0:16] @ plain[0:16, n]
            y[m, n] = acc
            atomic_add(z[m, n], acc)
    """
    strided, y = unallocated(32, 128, 2)[..., 0], unallocated(64, 129)[:, :128]
    (launch,) = explained(source, strided=strided, y=y, V=100).launches
    found = reasons(launch)
    assert found["load", "plain"] is None
    assert "no multiple of 16 bytes" in found["load", "odd"] and "16 bytes" in found["store", "y"]
    assert "contiguous" in found["load", "strided"]
    assert "computed" in found["load", "table"]
    assert found["atomic", "z"] == "TMA adds only f32 results of a main loop's GEMM"


def test_products_away_from_the_tensor_cores_say_why():
    (launch,) = explained(MATMUL, T="f32", M=2048, N=2048, K=64).launches
    (product,) = launch.products
    assert product.unit == "fma" and "tf32" in product.why_not_tensor_cores
    assert launch.work.most_operations_per_second < 100e12


def test_a_long_sum_on_a_small_grid_is_split():
    (launch,) = explained(MATMUL, M=64, N=64, K=65536).launches
    assert launch.split is not None and launch.blocks >= 32
    assert launch.work.operations == 2 * 64 * 64 * 65536
    source = "kernel f(x: f32[M, 64], out y: f32[64]):\n    grid:\n        y[:] = sum(x[:, :], axis=0)\n"
    parts, total = explained(source, M=65536).launches
    assert (parts.split.does, total.split.does) == ("parts", "total")
    assert total.work.memory_bytes == 64 * 4 * (parts.split.shares + 1)


def test_fusion_and_its_refusal(examples):
    dense = tilec.load(examples / "dense.tile").dense
    explanation = explained(dense)
    assert [launch.kernels for launch in explanation.launches] == [("matmul", "bias_gelu")]
    assert (explanation.stages, explanation.kept_on_chip) == (2, ("h",))
    apart = explained(dense, pipeline=tilec.Pipeline.default().without("fuse-stages"))
    assert apart.kept_on_chip == () and ("load", "h") in reasons(apart.launches[1])
    extra = (
        sum(launch.work.memory_bytes for launch in apart.launches) - explanation.launches[0].work.memory_bytes
    )
    assert extra == 2 * 256 * 256 * 2


def test_stages_in_loops_and_branches_count_their_runs(target):
    source = """
    kernel steps(inout x: f32[N], times: i32, out y: f32[1]):
        for _ in range(times):
            grid n in tiles(N, size=256):
                x[n] += 1
        if times > 5:
            grid n in tiles(1):
                y[n] = x[n]
    """
    explanation = explained(source, target=target, N=1000, times=3)
    looped, skipped = explanation.launches
    assert (looped.runs, looped.blocks, looped.work.memory_bytes, looped.work.bound) == (3, 4, 8000, "memory")
    assert (skipped.runs, skipped.work, skipped.waves) == (0, None, None)
    assert skipped.why_unfused in str(explanation) and "not launched" in str(explanation)


def test_a_long_axis_is_streamed_and_a_short_one_is_whole():
    source = """
    kernel normalise(x: f32[M, N], out y: f32[M, N]):
        grid m in tiles(M):
            y[m, :] = x[m, :] / sum(x[m, :], axis=1)[:, None]
    """
    (short,) = explained(source, M=1000, N=1000).launches
    assert [(t.name, t.size, t.padded) for t in short.tiles if t.origin == "whole"] == [("N", 1000, 1024)]
    (long,) = explained(source, M=1000, N=1 << 21).launches
    assert [t.name for t in long.tiles if t.origin == "streamed"] == ["N", "N"]
    assert long.work.requested_bytes == 1.5 * long.work.memory_bytes


def test_a_sweep_that_is_split_keeps_the_name_of_its_axis():
    source = """
    kernel totals(x: f32[M, N], out y: f32[N]):
        grid n in tiles(N):
            y[n] = sum(x[:, n], axis=0)
    """
    parts, _ = explained(source, M=65536, N=1024).launches
    assert [t.name for t in parts.tiles if t.origin == "streamed"] == ["M"]


def test_a_grid_that_depends_on_data_is_counted_only_with_the_data():
    source = """
    kernel ragged(starts: i32[E + 1], inout x: f32[N]):
        grid e in range(E), n in tiles(starts[e], starts[e + 1], size=32):
            x[n] += 1
    """
    blind = explained(source, E=2)
    assert blind.assumed == ("N",) and blind.launches[0].waves is None
    assert not blind.launches[0].work.is_exact and "unknown" in str(blind)
    assert "the contents of starts" in str(blind) and "bound  " not in str(blind)
    assert (blind.launches[0].work.bound, blind.launches[0].estimated_seconds) == (None, None)
    (launch,) = explained(source, np.array([0, 33, 128], np.int32)).launches
    assert launch.waves.iterations == 2 + 3 and launch.work.is_exact and launch.estimated_seconds


def test_rows_that_share_a_block_are_counted_as_they_were_written():
    source = """
    kernel sums(starts: i32[R + 1], x: f32[N], out y: f32[R]):
        grid r in range(R):
            total = 0.0
            for j in tiles(starts[r], starts[r + 1]):
                total += sum(x[j])
            y[r] = total
    """
    assert explained(source, R=8192).launches[0].work.lacking == ("starts",)
    (launch,) = explained(source, 5 * np.arange(8193, dtype=np.int32), N=1 << 20).launches
    assert launch.blocks < 8192 and launch.work.memory_bytes == 4 * (8193 + 5 * 8192 + 8192)


def test_arithmetic_without_a_gemm_can_bound_a_launch():
    source = """
    kernel pull(x: f32[N], out y: f32[N]):
        grid i in tiles(N):
            total = zeros([i], f32)
            for j in tiles(N):
                d = x[i][:, None] - x[j][None, :]
                total += sum(rsqrt(d * d + 1), axis=1)
            y[i] = total
    """
    launch = explained(source, N=1 << 16).launches[0]
    assert launch.work.bound == "compute" and launch.work.arithmetic == pytest.approx(5 * 2**32, rel=0.05)
    assert launch.estimated_seconds > 2**32 / (132 * 16 * 1.98e9)


def test_products_in_loops_that_follow_the_grid_are_timed_by_their_real_trips():
    source = """
    kernel parts(a: bf16[P * 256, 64], b: bf16[P * 256, 64], out c: f32[P, 64, 64]):
        grid p in range(P):
            acc = zeros([64, 64], f32)
            for k in tiles(p * 256, minimum(p * 256 + 256, P * 256)):
                acc += a[k, :].T @ b[k, :]
            c[p, :, :] = acc
    """
    (launch,) = explained(source, P=4096).launches
    assert launch.work.memory_seconds < launch.estimated_seconds < 2 * launch.work.memory_seconds


def test_atomics_and_an_idle_gpu_are_noticed():
    source = """
    kernel tickets(inout count: i32[1], out y: i32[N]):
        grid g in range(2):
            for n in tiles(g * (N // 2), (g + 1) * (N // 2)):
                y[n] = atomic_add(count[zeros([n], i32)], 1)
    """
    explanation = explained(source, N=1 << 20)
    work = explanation.launches[0].work
    assert (work.atomics, work.bound, work.idle_multiprocessors) == (1 << 20, "atomics", 130)
    assert "leaves 130 SMs idle" in str(explanation)


def test_attention_overlaps_a_product_with_arithmetic_and_pairs_its_rows(examples):
    attention = tilec.load(examples / "attention.tile").attention
    explanation = explained(attention, causal=True, H=16, S=4096)
    (launch,) = explanation.launches
    assert ("chained", True) in {(loop.overlap, loop.ping_pong) for loop in launch.main_loops}
    assert "online softmax" in str(explanation) and "ping-pong" in str(explanation)
    assert launch.waves.iterations == 16 * 4096 // launch.tiles[0].size // 2
    producer, consumer = launch.roles
    assert [step.label for step in producer.steps if step.kind == "load"] == ["q", "k", "v"]
    products, arithmetic = (
        [s for s in consumer.steps if s.kind == kind] for kind in ("product", "arithmetic")
    )
    assert any(p.start < a.start < p.stop for p in products if p.label.endswith("@v") for a in arithmetic)


def test_buffers_that_share_bytes_are_never_alive_together():
    source = """
    kernel flips(x: f32[64, 64], out y: f32[64, 64]):
        grid _ in range(1):
            back = 63 - arange(64)
            once = exp(x[:, :])[back, :]
            y[:, :] = exp(once)[:, back]
    """
    explanation = explained(source)
    first, second = (buffer for buffer in explanation.launches[0].buffers if buffer.bytes == 64 * 64 * 4)
    assert first.offset == second.offset
    assert first.start < first.stop <= second.start < second.stop
    assert "in turn" in str(explanation)


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks", "limit"),
    [
        (256, 33, 0, 6, "registers"),  # 33 registers take the room of 40
        (96, 168, 0, 4, "registers"),  # a register file holds 3 such warps
        (128, 32, 76 * 1024, 2, "shared memory"),  # a third of 228 KiB, but the driver keeps some
        (1024, 16, 0, 2, "threads"),
        (32, 16, 0, 32, "block slots"),
    ],
)
def test_occupancy(threads, registers, shared_bytes, blocks, limit):
    allowed = blocks_allowed(TARGETS["sm_90a"], threads, registers, shared_bytes)
    occupancy = Occupancy(min(allowed.values()), allowed)
    assert (occupancy.blocks_per_multiprocessor, occupancy.limited_by) == (blocks, [limit])


def test_empty_tensors_and_kernels_without_a_stage():
    assert explained(MATMUL, M=0, N=16, K=16).launches[0].runs == 0
    explanation = explained("kernel idle(x: f32[N], limit: f32 = inf):\n    require N > 0\n")
    assert explanation.launches == () and json.loads(explanation.to_json())["values"]["limit"] == "inf"


def test_on_a_gpu_it_follows_the_card_and_the_tuning_record(monkeypatch, tmp_path):
    kernel, records = last_kernel(COPY), Records(tmp_path / "copy.tuning.json")
    call = TunableCall(
        kernel.declaration,
        lambda more: kernel.using(target="sm_90a").classify([np.zeros(4096, "f4")], more),
    )
    records.save(call.key("A Card"), Setting(choices=((0, (("@n", 64), ("warps", 2))),)), {})
    card = SimpleNamespace(name="A Card", target="sm_90a", capability=(9, 0), multiprocessors=10)
    card.attribute = lambda name: 1000
    monkeypatch.setattr(driver, "why_no_gpu", lambda: None)
    monkeypatch.setattr(driver, "device", lambda ordinal=0: card)
    explanation = kernel.using(tuning=records.path).explain(N=4096)
    (launch,) = explanation.launches
    assert (explanation.is_tuned, launch.tiles[0].size, launch.threads) == (True, 64, 64)
    assert explanation.card.name == "A Card"
    (tmp_path / "copy.tile").write_text(COPY)
    printed = CliRunner().invoke(main, ["explain", str(tmp_path / "copy.tile"), "-D", "N=4096"]).output
    assert "n = 64" in printed and "tuning record" in printed
    assert launch.waves.at_once == 10 * launch.occupancy.blocks_per_multiprocessor


def test_two_products_on_one_line_of_a_grid_with_no_axis():
    source = """
    kernel chain(a: f16[64, 16], b: f16[16, 64], c: f16[64, 32], out d: f32[64, 32]):
        grid:
            d[:, :] = (a[:, :] @ b[:, :]).to(f16) @ c[:, :]
    """
    (launch,) = explained(source).launches
    assert [product.instruction.split(".")[2] for product in launch.products] == ["m64n64k16", "m64n32k16"]
    assert (launch.blocks, launch.waves.iterations, launch.waves.count) == (1, 1, 1)


def test_a_whole_call_keeps_the_defaults_that_the_example_would_replace(examples):
    histogram = tilec.load(examples / "histogram.tile").histogram
    assert explained(histogram, np.zeros(64, np.uint8)).values["bins"] == 256
    assert explained(histogram, N=64).values["bins"] == 12
