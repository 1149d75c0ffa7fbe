"""Large problems compile to TMA, wgmma and two roles, with nothing lost in ptxas. No clock is read here."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec.compiler import lower
from tilec.dialects import parse_ir, print_ir

CASES = [
    ("matmul", {}),
    ("matmul", {"T": "f16"}),
    ("batched_matmul", {}),
    ("gated_matmul", {}),
    ("grouped_matmul", {}),
    ("dense", {}),
    ("attention", {}),
    ("attention", {"causal": True}),
    ("attention", {"causal": True, "D": 64}),
    ("attention", {"D": 256}),
    ("packed_attention", {}),
]


def assert_fast(built):
    (launch,) = built.launches
    assert (launch.threads, launch.spill_bytes, built.assembler_notes) == (384, 0, ())
    for wanted in ("wgmma.mma_async", "setmaxnreg", "mbarrier::complete_tx", "shared::cta.bulk_group"):
        assert wanted in built.ptx
    assert "wgmma.wait_group.sync.aligned 1" in built.ptx or "wgmma.wait_group.sync.aligned 2" in built.ptx
    assert "cp.async.cg" not in built.ptx


@pytest.mark.parametrize(("name", "constants"), CASES, ids=str)
def test_examples(examples, name, constants):
    assert_fast(tilec.load(examples / f"{name}.tile")[name].compile(target="sm_90a", **constants))


@pytest.mark.parametrize("order", ["CF", "FC", "FF"])
def test_transposed_operands(examples, order):
    a, b = (np.empty((4096, 4096), ml_dtypes.bfloat16, order=o) for o in order)
    assert_fast(tilec.load(examples / "matmul.tile").matmul.compile(a, b, target="sm_90a"))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_causal_mask_costs_no_smaller_tile(examples, target):
    """A few spilled registers would make the compiler retry with smaller tiles, and say nothing."""
    attention = tilec.load(examples / "attention.tile").attention
    (plain,), (causal,) = (attention.compile(target=target, causal=x).launches for x in (False, True))
    assert (causal.threads, causal.shared_bytes) == (plain.threads, plain.shared_bytes)


def test_an_epilogue_that_no_example_has():
    source = """
kernel f(a: f16[M, K], b: f16[N, K], scale: f32[M], skip: f16[M, N], out c: f16[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        for k in tiles(K):
            acc += a[m, k] @ b[n, k].T
        c[m, n] = clip(acc * scale[m, None], -6, 6) + skip[m, n]
"""
    assert_fast(tilec.loads(source).f.compile(target="sm_90a"))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", ["dense", "packed_attention", "logsumexp"])
def test_the_ir_verifies_and_parses_back_after_every_pass(examples, name, target):
    instance, variant = tilec.load(examples / f"{name}.tile")[name].using(target=target).specialize((), {})

    def check(pass_name, module):
        module.verify()
        text = print_ir(module, locations=True)
        assert print_ir(parse_ir(text), locations=True) == text, pass_name
        assert not [line for line in text.splitlines() if "= sm." in line and '.tile":' not in line]

    lower(instance.module, variant, after_pass=check)
