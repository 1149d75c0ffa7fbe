"""Products of f32 as six of bf16 keep every promise that FMAs make, or leave the work to them."""

import dataclasses
import functools

import numpy as np
import pytest

import tilec
from tests.export.harness import Exported, aligned
from tests.passes.rewritten import Rewritten
from tests.passes.test_products import PRODUCT, exact
from tilec.compiler import lower
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.export import Export
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.split_products import SplitProducts

ALWAYS = tilec.Pipeline(
    tuple(
        SplitProducts(always=True) if isinstance(x, SplitProducts) else x
        for x in tilec.Pipeline.default().passes
    )
)
NEVER = tilec.Pipeline.default().without("split-products")
ULP = 2.0**-23


@functools.cache
def kernel_of(source, backend, target, pipeline):
    return tilec.loads(source).f.using(backend=backend, target=target, pipeline=pipeline)


@pytest.fixture(params=["sim", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("sm_90a", "sm_80"))])
def ways(request):
    """The product split, the same by FMAs, and the side of a square. A GPU's is split by default."""
    if request.param == "sim":
        return *(kernel_of(PRODUCT, "sim", "sm_90a", x) for x in (ALWAYS, NEVER)), 40
    return *(kernel_of(PRODUCT, "gpu", request.param, x) for x in (None, NEVER)), 1024


def numbers(side, exponent=0, spread=0, seed=0):
    """With all 24 bits, and magnitudes from 2 ** exponent up to 2 ** (exponent + spread + 1)."""
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(1, 2, (side, side)) * 2.0 ** (exponent + rng.integers(0, spread + 1, (side, side)))
    return (np.minimum(sizes, np.finfo(np.float32).max) * rng.choice([-1, 1], sizes.shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("left", "right", "is_split"),
    [
        *[(0, 0, True), (-102, 90, True), (122, -40, True), (-50, -50, True), (43, 43, True)],
        *[(-125, 100, False), (-140, 100, False), (123, -100, False), (-70, -70, False), (52, 52, False)],
    ],
)
def test_the_bound_holds_at_every_magnitude(ways, left, right, is_split):
    split, fma, side = ways
    a, b = numbers(side, left, 4), numbers(side, right, 4, seed=1)
    got, plain, want = split(a, b), fma(a, b), exact(a) @ exact(b)
    assert np.array_equal(got, plain) != is_split
    if is_split:  # far within the manual's bound, which has K for this 2
        assert (abs(got - want) <= 2 * ULP * (abs(exact(a)) @ abs(exact(b)))).all()
        assert np.linalg.norm(got - want) <= np.linalg.norm(plain - want)


@pytest.mark.parametrize(("exponent", "spread"), [(-101, 195), (-149, 276)])
def test_times_the_identity_is_exact(ways, exponent, spread):
    split, _, side = ways
    x, identity = numbers(side, exponent, spread), np.eye(side, dtype=np.float32)
    x[0, :3] = 0, np.nextafter(np.float32(2), 0), 1 + 2.0**-8 + ULP  # their first parts round up
    np.testing.assert_array_equal(split(x, identity), x)
    np.testing.assert_array_equal(split(identity, x), x)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3.4e38])
def test_infinities_and_nan_come_out_as_with_fmas(ways, odd):
    split, fma, side = ways
    a, b = numbers(side), numbers(side, seed=1)
    (a if odd > 0 else b)[-1, -1], b[-1, 0] = odd, 0
    got = split(a, b)
    assert not np.isfinite(got).all()
    np.testing.assert_array_equal(got, fma(a, b))


UPDATE = """
kernel f(x: f32[R, K], rows: i32[M], w: f32[B, N, K], inout c: f32[B, M, N]):
    grid i in range(B), m in tiles(M), n in tiles(N):
        acc = c[i, m, n]
        for k in tiles(K):
            acc += x[rows[m], k] @ w[i, n, k].T
        c[i, m, n] = maximum(acc, 0)
"""


@pytest.mark.parametrize("tiny", [0, 1e-40])
def test_just_one_of_the_two_stages_runs_on_any_loads(backend, tiny):
    rng = np.random.default_rng(0)
    x, w, c = (rng.normal(size=x).astype(np.float32) for x in ((9, 35), (2, 21, 35), (2, 30, 21)))
    x, rows = np.asfortranarray(x), rng.integers(0, 9, 30).astype(np.int32)
    x[0, 0] = tiny
    want = np.maximum(c + exact(x[rows]) @ exact(w).swapaxes(1, 2), 0)
    if backend == "ref":
        Rewritten(UPDATE, [Specialize(), SplitProducts(always=True)], x, rows, w, c).run("ref")
    else:
        kernel_of(UPDATE, backend, "sm_90a", ALWAYS)(x, rows, w, c)
    np.testing.assert_allclose(c, want, rtol=0, atol=1e-5)


SCALED = PRODUCT.replace("a[m, k] @", "(a[m, k] * 1.1) @")


@pytest.mark.parametrize("odd", [0, 1e-39, 1e-31, np.inf])
def test_a_computed_operand_is_split_unless_it_turns_out_unfit(ways, odd):
    side, options = ways[2], ways[0].options
    split, fma = (kernel_of(SCALED, options.backend, options.target, x) for x in (ALWAYS, NEVER))
    a, b = numbers(side), numbers(side, -8, seed=1)
    a[-1, -1] = odd
    got, plain = split(a, b), fma(a, b)
    assert np.array_equal(got, plain, equal_nan=True) == bool(odd)
    if not odd:
        want = exact(scaled := a * np.float32(1.1)) @ exact(b)
        assert np.linalg.norm(got - want) <= np.linalg.norm(plain - want)
        np.testing.assert_array_equal(split(a, np.eye(side, dtype=np.float32)), scaled)


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_blocks_that_share_a_sum_split_a_weight_of_little_reuse_in_registers(backend, monkeypatch):
    monkeypatch.setattr("tilec.cost.split_products._LAUNCH", -1)  # as if the weight were large
    a, b = numbers(128)[:24], numbers(128, seed=1)[:, :32].copy()
    fma = kernel_of(PRODUCT, backend, "sm_90a", NEVER)
    split = tilec.loads(PRODUCT).f.using(backend=backend, target="sm_90a", tuning=False)
    instance, variant = split.specialize((a, b), {})
    choice = {"@m": 64, "@n": 32, "@k": 32, "warps": 4, "split_k": 2}
    built = instance.compiled(dataclasses.replace(variant, choices=((2, tuple(choice.items())),)), ALWAYS)
    assert [launch.cluster for launch in built.launches] == [1, 1, 2, 1]
    instance.adopt(variant, built)
    want = exact(a) @ exact(b)
    assert np.linalg.norm(split(a, b) - want) < np.linalg.norm(fma(a, b) - want)
    b[-1, -1] = np.inf  # in the second block's share
    np.testing.assert_array_equal(split(a, b), fma(a, b))


@pytest.mark.parametrize(
    "end", ["atomic_add(c[m, n], acc)", "c[m, n] += acc", "if sum(acc) > 0:\n            c[m, n] = acc"]
)
def test_a_stage_that_cannot_run_twice_splits_no_computed_operand(end):
    source, x = SCALED.replace("c[m, n] = acc", end).replace("out c", "inout c"), numbers(32)
    module = Rewritten(source, [Specialize(), Simplify(), SplitProducts(always=True)], x, x, x.copy()).module
    assert len(tile.stages_in(module)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("causal", "scale"), [(False, 1), (True, 3), (False, 30)])
def test_attention_is_as_exact_as_with_fmas(examples, causal, scale):
    """With the greatest scale, some weights are too small to split."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 4, 1024, 64)).astype(np.float32)
    scores = exact(q := q * scale) @ exact(k).swapaxes(2, 3) / 8
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * (np.tri(1024) if causal else 1)
    want = weights / weights.sum(-1, keepdims=True) @ exact(v)
    attention = tilec.load(examples / "attention.tile").attention.using(backend="gpu")
    got, plain = (attention.using(pipeline=x)(q, k, v, causal=causal) for x in (ALWAYS, NEVER))
    assert np.array_equal(got, plain) == (scale == 30)
    assert np.linalg.norm(got - want) <= np.linalg.norm(plain - want)


def test_operands_that_would_take_too_much_workspace_go_to_fmas(monkeypatch):
    monkeypatch.setattr("tilec.cost.tunables.MOST_SPLIT_ELEMENTS", 500)
    a, b, fma = numbers(20), numbers(20, seed=1), kernel_of(PRODUCT, "sim", "sm_90a", NEVER)
    split = tilec.loads(PRODUCT).f.using(backend="sim", pipeline=ALWAYS)
    np.testing.assert_array_equal(split(a, b), fma(a, b))


def test_exported_c_needs_a_workspace_only_to_split(tmp_path):
    a, b, c = map(aligned, (numbers(32), numbers(32, seed=1), numbers(32)))
    sizes, kernel = dict.fromkeys("MNK", 32), kernel_of(PRODUCT, "sim", "sm_90a", ALWAYS)
    exported = Exported(tmp_path, Export(kernel, {"T": "f32", **sizes}, fallbacks=False))
    for with_workspace, pipeline in ((False, NEVER), (True, ALWAYS)):
        exported.run("f", with_workspace=with_workspace, a=a, b=b, c=c)
        np.testing.assert_array_equal(c, kernel_of(PRODUCT, "sim", "sm_90a", pipeline)(a, b))


@pytest.mark.parametrize(
    ("sizes", "target", "is_split"),
    [
        ((2000, 2048, 1024), "sm_90a", True),
        ((256, 256, 256), "sm_90a", False),  # launches cost more
        ((768, 768, 768), "sm_90a", True),
        ((128, 4096, 4096), "sm_90a", True),
        ((16, 8192, 8192), "sm_90a", False),  # each weight is hardly reused
        ((8192, 8192, 8), "sm_90a", False),
        ((2000, 2048, 1024), "sm_89", False),  # its tensor cores have just twice the rate of its FMAs
    ],
)
def test_it_splits_only_where_that_pays(sizes, target, is_split):
    m, n, k = sizes
    a, b = np.empty((m, k), np.float32), np.empty((k, n), np.float32)
    source = tilec.loads(PRODUCT).f.using(target=target).classify((a, b), {})
    module = lower(source.instance.module, source.variant, tilec.Pipeline.default().up_to("choose-config"))
    assert any(dot.promoted for dot in ops_in(module, tile.DotOp)) == is_split
