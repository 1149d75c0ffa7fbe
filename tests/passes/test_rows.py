"""Softmax and its kin at awkward widths: padding that loads fill, maxima in pairs, and large clusters."""

import dataclasses
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.cost import capacity, row_timing, tunables

BF16 = ml_dtypes.bfloat16
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def example(request):
    def load(name):
        return tilec.load(EXAMPLES / f"{name}.tile")[name].using(
            backend=request.param, target="sm_90a", tuning=False
        )

    return load


def logits(rows, columns, dtype=BF16):
    """All far below 0, which padding must not outdo. The first rows are the unusual ones."""
    x = np.random.default_rng(columns).normal(-200, 2, (rows, columns))
    x[0, 1::2] = -np.inf
    x[1:2, -1], x[2:3, 0], x[3:4] = np.nan, np.inf, -np.inf
    return x.astype(dtype)


def softmax(x):
    with np.errstate(invalid="ignore"):
        e = np.exp(x.astype(np.float64) - x.astype(np.float64).max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(8, BF16), (72, BF16), (95, BF16), (96, np.float16), (1160, BF16), (3001, np.float16)],
)
def test_softmax_of_unusual_rows(example, columns, dtype):
    x = logits(37, columns, dtype)
    np.testing.assert_allclose(example("softmax")(x).astype(np.float64), softmax(x), rtol=2**-8, atol=2**-24)


def test_a_padded_row_of_pairs_needs_no_mask(example):
    ptx = example("softmax").compile(np.zeros((4096, 1160), BF16)).ptx
    assert "max.NaN.bf16x2" in ptx and not re.search(r"selp\S* %\w+, %", ptx)  # a row's scale is no element


def test_what_lies_outside_the_tensor_stays_zero(kernel):
    f = kernel("""
        kernel f(x: f16[M, N], out y: f32[M]):
            grid m in tiles(M):
                y[m] = max(x[m, 8:N + 8], axis=1)
    """)
    np.testing.assert_array_equal(f(np.full((3, 200), -1, np.float16)), 0)


def test_a_sum_beside_a_maximum_keeps_its_zeros(kernel):
    f = kernel("""
        kernel f(x: f16[M, N], out y: f32[M]):
            grid m in tiles(M):
                y[m] = max(x[m, :], axis=1) + sum(x[m, :], axis=1)
    """)
    np.testing.assert_array_equal(f(np.full((3, 200), -1, np.float16)), -201)


@pytest.mark.parametrize(("columns", "is_streamed"), [(151937, False), (600001, True)])
def test_a_cluster_of_sixteen(example, columns, is_streamed):
    x, f = logits(1, columns), example("cross_entropy" if is_streamed else "softmax")
    if not is_streamed:
        assert ".reqnctapercluster 16" in f.compile(x).ptx and "$loop" not in f.compile(x).ptx
        np.testing.assert_allclose(f(x).astype(np.float64), softmax(x), rtol=2**-8)
        return
    f, labels = (
        f.using(pipeline=tilec.Pipeline.default("sm_90a").without("split-reductions")),
        np.array([4], np.int32),
    )
    assert ".reqnctapercluster 16" in f.compile(x, labels).ptx and "$loop" in f.compile(x, labels).ptx
    np.testing.assert_allclose(f(x, labels)[0], -np.log(softmax(x)[:, 4]), rtol=1e-5)


def sweeps(f, *arguments, **sizes):
    instance, variant = f.specialize(arguments, {})
    choice = (*((f"@{name}", size) for name, size in sizes.items()), ("@m", 1), ("warps", 4))
    compiled = instance.compiled(dataclasses.replace(variant, choices=((0, choice),)), None)
    return len(set(re.findall(r"\$loop\w*", compiled.ptx)))


def test_an_online_sweep_of_unusual_rows(example, monkeypatch):
    monkeypatch.setattr(tunables, "MOST_HELD", 512)
    monkeypatch.setattr(capacity, "largest_cluster", lambda _: 1)
    monkeypatch.setattr(row_timing, "_CHUNKS", (256,))
    monkeypatch.setenv("TILEC_CACHE_BYTES", "0")
    x, labels = logits(7, 1101, np.float32), np.full(7, 1100, np.int32)
    x[4, :-9], x[5, :700], x[6] = -np.inf, np.finfo(np.float32).min, np.arange(1101) / 16
    x[6, 0] = 70  # the sweep ends here
    f = example("softmax")
    assert len(set(re.findall(r"\$loop\w*", f.compile(x).ptx))) == 2
    np.testing.assert_allclose(f(x), softmax(x), rtol=1e-5, atol=1e-37)
    np.testing.assert_allclose(example("cross_entropy")(x, labels)[0], -np.log(softmax(x)[:, -1]), rtol=1e-5)


def test_a_choice_for_three_sweeps_keeps_them():
    f = tilec.load(EXAMPLES / "softmax.tile").softmax.using(backend="sim", target="sm_90a", tuning=False)
    x = np.empty((600, 151936), BF16)
    assert sweeps(f, x, chunk1=4096, chunk2=4096, chunk3=4096) == 3
    assert sweeps(f, x, chunk1=4096, chunk3=4096) == 2


def test_short_odd_rows_have_few_narrow_stores(example):
    ptx = example("softmax").compile(np.empty((1 << 20, 129), BF16)).ptx
    assert "st.global.v2.b32" in ptx and "st.global.v4" not in ptx and "prefetch" in ptx


def test_a_choice_that_was_tuned_for_sweeps_still_applies():
    f = tilec.load(EXAMPLES / "rms_norm.tile").rms_norm.using(backend="sim", target="sm_90a", tuning=False)
    instance, variant = f.specialize((np.zeros((200, 151936), BF16), np.zeros(151936, BF16)), {})
    choice = ("@chunk1", 4096), ("@chunk2", 4096), ("@m", 1), ("warps", 4)
    compiled = instance.compiled(dataclasses.replace(variant, choices=((0, choice),)), None)
    assert "$loop" in compiled.ptx and compiled.launches[0].threads == 128


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [320, 1031])
def test_a_loop_that_walks_down_rows_pads_them_little_and_prefetches(width, backend):
    source = """
kernel f(x: bf16[M, N], out y: bf16[M, N], out parts: f32[2, N]):
    grid i in range(2):
        acc = zeros([N], f32)
        for m in tiles(i * 11, minimum(i * 11 + 11, M)):
            y[m, :] = x[m, :] - max(x[m, :], axis=1, keepdims=True)
            acc += sum(x[m, :], axis=0)
        parts[i, :] = acc
"""
    kernel = tilec.loads(source).f.using(backend=backend, target="sm_90a")
    x = np.random.default_rng(0).integers(-9, 9, (20, width)).astype(ml_dtypes.bfloat16)
    (y, parts), exact = kernel(x), x.astype(np.float32)
    assert np.array_equal(y.astype(np.float32), exact - exact.max(1, keepdims=True))
    assert np.array_equal(parts, [exact[:11].sum(0), exact[11:].sum(0)])
    explanation = kernel.explain(x)
    assert f"padded to {384 if width == 320 else 1536}" in str(explanation)
    assert "prefetch.global.L2" in kernel.compile(x).ptx
