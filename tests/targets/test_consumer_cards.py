"""The portable code within 99 KB of shared memory, which the simulator enforces for these targets."""

import numpy as np
import pytest

import tilec
from tests.passes.test_products import exact, integers
from tilec.hardware.targets import default_for


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        ((7, 5), "sm_75"),
        *[((8, 0), "sm_80"), ((8, 6), "sm_86"), ((8, 9), "sm_89"), ((9, 0), "sm_90a")],
        *[((10, 0), "sm_80"), ((10, 3), "sm_80"), ((12, 0), "sm_120"), ((12, 1), "sm_120")],
    ],
)
def test_a_card_defaults_to_code_that_has_run(capability, name):
    assert default_for(capability).name == name


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120"])
def test_the_tiles_of_a_large_problem_fit_and_are_right(examples, target):
    source = (examples / "matmul.tile").read_text().replace("tiles(M)", "tiles(M, size=256)")
    kernel = tilec.loads(source).matmul.using(backend="sim", target=target)
    a, b = integers(130, 300, dtype=np.float16), integers(300, 136, dtype=np.float16)
    assert kernel.compile(a, b, target="sm_80").launches[0].shared_bytes > 99 * 1024
    np.testing.assert_array_equal(kernel(a, b), exact(a) @ exact(b))


@pytest.mark.parametrize(("target", "head"), [("sm_86", 128), ("sm_120", 256)])
def test_attention_fits(examples, target, head):
    attention = tilec.load(examples / "attention.tile").attention
    (launch,) = attention.compile(target=target, D=head).launches
    assert launch.shared_bytes <= 99 * 1024
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1, 150, head)).astype(np.float16)
    got = attention.using(backend="sim", target=target)(q, k, v)
    np.testing.assert_allclose(got, attention(q, k, v), atol=2e-3)
