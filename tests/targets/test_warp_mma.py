"""The forms of `mma.sync` beside Ampere's usual one: f64, fp8 and Turing's. Small integers are exact."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tests.passes.test_products import PRODUCT, exact, integers

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FORMS = [
    ("sm_90a", np.float64, "CC", "m16n8k8.row.col.f64"),
    ("sm_80", np.float64, "FF", "m8n8k4.row.col.f64"),
    ("sm_89", E4M3, "CF", "m16n8k32.row.col.f32.e4m3"),
    ("sm_120", E5M2, "FC", "m16n8k32.row.col.f32.e5m2"),
    ("sm_75", np.float16, "FC", "m16n8k8.row.col.f32.f16"),
    ("sm_75", np.int8, "CF", "m8n8k16.row.col.s32.s8"),
]


def check(backend, target, dtype, order, instruction, sizes):
    m, n, k = sizes
    a, b = (np.asarray(integers(*s, dtype=dtype), order=o) for s, o in zip([(m, k), (k, n)], order))
    kernel = tilec.loads(PRODUCT).f.using(backend=backend, target=target)
    np.testing.assert_array_equal(kernel(a, b), exact(a) @ exact(b))
    assert f"mma.sync.aligned.{instruction}" in kernel.compile(a, b).ptx


@pytest.mark.parametrize(("target", "dtype", "order", "instruction"), FORMS)
def test_on_the_simulator(target, dtype, order, instruction):
    check("sim", target, dtype, order, instruction, (40, 24, 80))


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "dtype", "_", "instruction"), FORMS)
@pytest.mark.parametrize(("order", "sizes"), [("CF", (1024, 2048, 512)), ("FC", (777, 1031, 333))])
def test_on_a_gpu(target, dtype, _, instruction, order, sizes):
    """An H100 cannot load the code for sm_120, whose instructions are those of sm_89."""
    check("gpu", target.replace("120", "89"), dtype, order, instruction, sizes)


def test_f64_keeps_all_its_digits(backend):
    a, b = np.random.default_rng(0).normal(size=(2, 33, 33)) * [[[1e-200]], [[1e100]]]
    a[0, 0], b[1, 1] = np.inf, 1e-310
    got = tilec.loads(PRODUCT).f.using(backend=backend)(a, b)
    np.testing.assert_allclose(got, a @ b, rtol=0, atol=1e-114 * 33)
