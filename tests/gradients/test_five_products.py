"""Attention's unordered backward pass, compiled: its answers, and what stays out of its main loop."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.conftest import ROOT
from tilec.api.derived import Pairs
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import dtype_of
from tilec.gradients import differentiate

ATTENTION = tilec.load(ROOT / "examples" / "attention.tile").attention


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [64, 128])
def test_whole_and_short_tiles_agree_with_the_reference(width, backend):
    forward, backward = ATTENTION.grad(unordered=True, D=width)
    q, k, v, do = np.random.default_rng(0).normal(size=(4, 1, 1, 272, width)).astype(ml_dtypes.bfloat16)
    arguments = do, q, k, v, *forward.using(backend="ref")(q, k, v)
    backward = backward.using(backend=backend, target="sm_90a")
    for got, wanted in zip(backward(*arguments), backward.using(backend="ref")(*arguments)):
        np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), atol=2**-7)

    ptx = next(x for x in backward.compile(*arguments).ptx.split(".entry") if "wgmma" in x)
    whole_trip = ptx[ptx.index("wgmma") : ptx.index("cp.reduce.async.bulk")]
    assert whole_trip.count("mul.rn.f32") == whole_trip.count("ex2") > 0  # for `ds`; `dq` is scaled later
    assert "lg2" not in whole_trip and "ldmatrix" not in whole_trip


def test_packed_sequences_keep_their_seven_products():
    packed = tilec.load(ROOT / "examples" / "packed_attention.tile").packed_attention
    instance = packed.kernel_cache.instance({})
    backward = differentiate(instance.module, instance.signature, unordered=True).backward[0]
    assert not any(dtype_of(op.base).is_float for op in ops_in(backward, tile.AtomicOp))


@pytest.mark.parametrize(
    "causal, length, adds",
    [(False, 512, False), (False, 1024, True), (True, 1024, False), (True, 2048, True)],
)
def test_a_call_takes_atomics_only_for_long_sums(causal, length, adds):
    pairs = Pairs(ATTENTION, ATTENTION.kernel_cache, lambda kernel_cache: kernel_cache, unordered=True)
    instance = ATTENTION.kernel_cache.instance({"causal": causal})
    pair = pairs.derive(instance, ("q", "k", "v"), None, {"B": 1, "H": 1, "G": 1, "S": length})
    atomics = ops_in(pair.backward.instance({}).module, tile.AtomicOp)
    assert any(dtype_of(op.base).is_float for op in atomics) == adds
