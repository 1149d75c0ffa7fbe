"""What the gallery's tests share: the kernels, inputs, and the comparison."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tilec
from tilec import dtypes
from tilec.comparing import compare

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
TARGETS = ("sm_90a", "sm_80")
bf16 = dtypes.bf16.numpy


@functools.cache
def kernels_of(file):
    return tilec.load(EXAMPLES / f"{file}.tile")


@dataclass(frozen=True)
class Gallery:
    """`gallery(file, kernel)` is that kernel, set to run on one backend."""

    options: dict

    def __call__(self, file, kernel=None):
        return kernels_of(file)[kernel or file].using(**self.options)

    def sizes(self, small, on_gpu):
        """The simulator needs small sizes. A GPU needs large ones, to run many blocks at once."""
        return on_gpu if self.options["backend"] == "gpu" else small


def normal(random, *shape, dtype=np.float32, scale=1.0):
    """The mean is not 0, so that a term that is dropped or counted twice shows."""
    return ((random.standard_normal(shape, np.float32) + 0.25) * scale).astype(dtype)


def exact(*arrays):
    wide = [array.astype(np.float64) for array in arrays]
    return wide[0] if len(wide) == 1 else wide


def assert_close(got, expected, through=None):
    """`through` is a narrow type to which the kernel rounds values on their way."""
    comparison = compare(got, np.asarray(expected).astype(got.dtype), through)
    assert comparison, str(comparison)


def gelu(x):
    return x * 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def uniform(seed, positions):
    """The language's `rand`, from its definition: Philox4x32-10."""
    positions = np.asarray(positions, np.uint64)
    counter, low = positions // 4, 0xFFFFFFFF
    words, key = [counter & low, counter >> 32, counter * 0, counter * 0], [seed & low, seed >> 32]
    for _ in range(10):
        p, q = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [(q >> 32) ^ words[1] ^ key[0], q & low, (p >> 32) ^ words[3] ^ key[1], p & low]
        key = [(key[0] + 0x9E3779B9) & low, (key[1] + 0xBB67AE85) & low]
    return (np.choose((positions % 4).astype(int), words) >> 8) / 2**24
