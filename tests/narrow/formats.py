"""Narrow numbers in NumPy, by way of ml_dtypes alone."""

import ml_dtypes
import numpy as np

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
E5M2, E8M0 = ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu


def pack(values):
    codes = values.view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1).view(E2M1)


def random_nvfp4(rng, *shape):
    """The bytes, the scales, and the numbers that they stand for."""
    packed = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    scales = rng.uniform(0.02, 0.6, (*shape[:-1], shape[-1] // 16)).astype(E4M3)
    return packed, scales, unpack(packed).astype(np.float64) * scales.astype(np.float64).repeat(16, -1)
