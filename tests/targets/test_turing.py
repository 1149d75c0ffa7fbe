"""sm_75. Each compile shows by ptxas that no instruction is one that Turing lacks."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tests.gallery.harness import EXAMPLES
from tilec import dtypes
from tilec.cli.run import run_command
from tilec.comparing import compare

FILES = [x for x in sorted(EXAMPLES.rglob("*.tile")) if x.parent.name in ("examples", "narrow", "fusion")]
KERNELS = [(str(x.relative_to(EXAMPLES)), name) for x in FILES for name in tilec.load(x)]


@pytest.mark.gpu
@pytest.mark.parametrize(("file", "name"), KERNELS)
def test_an_example_passes_its_check(file, name):
    arguments = [str(EXAMPLES / file), "-k", name, "--on", "gpu", "--target", "sm_75", "--check"]
    result = CliRunner().invoke(run_command, arguments, catch_exceptions=False)
    assert result.output.endswith("check passed\n")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_attention_on_the_simulator(dtype):
    attention = tilec.load(EXAMPLES / "attention.tile").attention
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1, 40, 32)).astype(dtype)
    got = attention.using(backend="sim", target="sm_75")(q, k, v)
    assert compare(got, attention(q, k, v), dtypes.f16 if dtype is np.float16 else dtypes.bf16)


ARITHMETIC = """
kernel f(x: f32[N], y: f32[N], out narrow: bf16[N], out half: f16[N], out high: f32[N], out low: f32[N]):
    grid n in tiles(N):
        narrow[n] = x[n]
        half[n] = x[n]
        high[n] = maximum(x[n], y[n])
        low[n] = minimum(x[n], y[n])
"""


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_what_stands_for_amperes_arithmetic_gives_its_results(backend):
    rng = np.random.default_rng(0)
    # Ties, their neighbours, and the exponents of subnormal numbers, of overflow and of NaN.
    tops = np.concatenate([rng.integers(0, 1 << 16, 250), [0, 1, 0x7F7F, 0x7F80, 0xFF80, 0xFFFF]])
    x = (tops[:, None] << 16 | [0, 0x7FFF, 0x8000, 0x8001]).astype(np.uint32).view(np.float32).ravel()
    y = rng.permutation(x)
    got = tilec.loads(ARITHMETIC).f.using(backend=backend, target="sm_75")(x, y)
    with np.errstate(all="ignore"):
        wanted = x.astype(ml_dtypes.bfloat16), x.astype(np.float16), np.maximum(x, y), np.minimum(x, y)
        for result, want in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(result.astype(np.float32), want.astype(np.float32))
