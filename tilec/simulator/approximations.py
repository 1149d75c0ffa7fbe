"""The `.approx` and `.full` instructions, each as wrong as NVIDIA's manuals allow.

The error is a hash of the instruction, the operands' bits and a seed. So, as on a GPU, equal operands give
equal results everywhere.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilec.simulator.formats import F32, F64, FLOATS, S64, U64

Function = Callable[..., np.ndarray]

_EXPONENT = np.uint64(0x7FF << 52)
_UPPER_WORD = np.uint64(0xFFFFFFFF << 32)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Approximation:
    exact: Function  # of f64 operands
    bound: Function  # of the exact result and the operands: how far off a result may be


def _binade(a: np.ndarray) -> np.ndarray:
    """The largest power of two that is no more than the magnitude."""
    return (a.view(U64) & _EXPONENT).view(F64)


def _ulp(a: np.ndarray) -> np.ndarray:
    return np.maximum(_binade(a), 2.0**-126) * 2.0**-23


def _relative(exponent: float) -> Function:
    return lambda result, a: np.abs(result) * 2.0**exponent


def _absolute(exponent: float) -> Function:
    return lambda result, a: np.full_like(result, 2.0**exponent)


def _quotient_bound(ulps: int) -> Function:
    # Hardware multiplies by a reciprocal, and that of a power of two is exact.
    return lambda result, *operands: _ulp(result) * ulps * (np.abs(operands[-1]) != _binade(operands[-1]))


def _power_bound(bound: Function) -> Function:
    # Hardware puts the whole part of the operand straight into the exponent.
    return lambda result, a: bound(result, a) * (a != np.rint(a))


def _logarithm_bound(result: np.ndarray, a: np.ndarray) -> np.ndarray:
    # Away from 1, the 2 ulp that CUDA promises for `__log2f` are tighter than PTX's relative 2^-22.
    return np.where((a > 0.5) & (a < 2), 2.0**-22, 2 * _ulp(result))


def _wave_bound(result: np.ndarray, a: np.ndarray) -> np.ndarray:
    turns = np.abs(a) / (2 * np.pi)
    # Past 50 turns nothing is promised, and the error grows with the angle.
    return np.where(turns <= 1, 2.0**-20.5, np.minimum(2.0**-14.7 * np.maximum(turns / 50, 1), 1)) * (a != 0)


def _tanh_bound(bound: Function, least_normal: float) -> Function:
    return lambda result, a: bound(result, a) * (np.isfinite(a) & (np.abs(a) >= least_normal))


def _quick_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # The reciprocal underflows for the largest divisors.
    return a / np.where(np.abs(b) > 2.0**126, b * np.inf, b)


def _reciprocal_root(a: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(a)


APPROXIMATIONS = {
    "div.approx.f32": Approximation(_quick_quotient, _quotient_bound(2)),
    "div.full.f32": Approximation(np.divide, _quotient_bound(2)),
    "rcp.approx.f32": Approximation(np.reciprocal, _quotient_bound(1)),
    "sqrt.approx.f32": Approximation(np.sqrt, _relative(-23)),
    "rsqrt.approx.f32": Approximation(_reciprocal_root, _relative(-22.9)),
    "ex2.approx.f32": Approximation(np.exp2, _power_bound(lambda result, a: 2 * _ulp(result))),
    "ex2.approx.f16": Approximation(np.exp2, _power_bound(_relative(-9.9))),
    "ex2.approx.bf16": Approximation(np.exp2, _power_bound(_relative(-7))),
    "lg2.approx.f32": Approximation(np.log2, _logarithm_bound),
    "sin.approx.f32": Approximation(np.sin, _wave_bound),
    "cos.approx.f32": Approximation(np.cos, _wave_bound),
    "tanh.approx.f32": Approximation(np.tanh, _tanh_bound(_relative(-11), 2.0**-126)),
    "tanh.approx.f16": Approximation(np.tanh, _tanh_bound(_absolute(-10.987), 2.0**-14)),
    "tanh.approx.bf16": Approximation(np.tanh, _tanh_bound(_absolute(-8), 2.0**-126)),
}


def _noise(key: np.uint64, operands: tuple[np.ndarray, ...]) -> np.ndarray:
    """From -1 to 1 for each lane."""
    state = key
    for operand in operands:
        state = state ^ operand.view(U64)
        for mixer in _MIXERS:
            state = (state ^ state >> _HALF) * mixer
    return np.asarray(state).view(S64) * 2.0**-63


def approximate(instruction: str, seed: int) -> Function:
    """One of `APPROXIMATIONS` as a function of f64 operands, whose results its own type holds."""
    approximation, form = APPROXIMATIONS[instruction], FLOATS[instruction.rpartition(".")[2]]
    key = np.frombuffer(hashlib.sha256(f"{instruction} {seed}".encode()).digest(), U64)[0]

    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(F32) if form.dtype == F32 else form.decode(form.encode(values))

    def function(*operands: np.ndarray) -> np.ndarray:
        exact = approximation.exact(*operands)
        bound, nearest = approximation.bound(exact, *operands), rounded(exact)
        erring = rounded(exact + bound * _noise(key, operands))
        # Zeros, infinities and NaN stay, and no error changes a sign.
        allowed = (np.abs(erring - exact) <= bound) & (erring * np.sign(nearest) > 0) & np.isfinite(nearest)
        return np.where(allowed, erring, nearest)

    return function


def on_upper_words(function: Function) -> Function:
    """`rcp` and `rsqrt` as `.approx.ftz.f64`, which read and write only 20 bits of the fraction."""

    def upper(a: np.ndarray) -> np.ndarray:
        return (a.view(U64) & _UPPER_WORD).view(F64)

    return lambda a: upper(function(upper(a)))
