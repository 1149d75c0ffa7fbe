"""Elementwise chains run an element at a time, however long they are."""

import numpy as np

import tilec


def test_random_numbers_for_a_long_row_need_few_registers():
    source = """
kernel winner(x: f32[B, 16384], seed: u64, out y: i32[B]):
    grid b in range(B):
        y[b] = argmax(x[b, :] / -log(rand(seed, b * 16384 + arange(16384))))
"""
    (launch,) = tilec.loads(source).winner.compile(target="sm_90a").launches
    assert launch.spill_bytes == 0


def test_a_chain_longer_than_pythons_stack(backend):
    steps = "        v = (v.T + 1).to(f16)\n" * 151
    source = f"""
kernel count(x: f16[16, 32], out y: f16[32, 16]):
    grid:
        v = x[:, :]
{steps}        y[:, :] = v
"""
    x = np.arange(512, dtype=np.float16).reshape(16, 32)
    np.testing.assert_array_equal(tilec.loads(source).count.using(backend=backend)(x), x.T + 151)
