"""`rand` and `randn`, from the seed and the position, both i64."""

from __future__ import annotations

from typing import Any

import numpy as np

_WORD = np.uint64(0xFFFFFFFF)


def _philox(key: Any, counter: Any) -> list[Any]:
    """Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011)."""
    key, counter = np.asarray(key).astype(np.uint64), np.asarray(counter).astype(np.uint64)
    a, b, c, d = counter & _WORD, counter >> 32, np.uint64(0), np.uint64(0)
    low, high = key & _WORD, key >> 32
    for _ in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (q >> 32) ^ b ^ low, q & _WORD, (p >> 32) ^ d ^ high, p & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def rand(seed: Any, i: Any) -> Any:
    word = np.choose(i & 3, _philox(seed, i >> 2))
    return np.asarray((word >> 8) * 2.0**-24, np.float32)


def randn(seed: Any, i: Any) -> Any:
    """Box and Muller's transform: each pair of uniform numbers gives two values."""
    first, second = (rand(seed, j).astype(np.float64) for j in (i & -2, i | 1))
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
    return np.asarray(radius * np.where(i & 1, np.sin(angle), np.cos(angle)), np.float32)
