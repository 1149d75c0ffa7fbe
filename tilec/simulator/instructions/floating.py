"""Floating-point arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tilec.simulator.approximations import APPROXIMATIONS, Function, approximate, on_upper_words
from tilec.simulator.decoder import ON_FLOATS, Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import (
    F32,
    F64,
    FLOATS,
    PRED,
    STORAGE,
    U16,
    UNSIGNED,
    bits_of,
    join,
    saturate,
    split,
)
from tilec.simulator.instructions.integer import COMPARISONS, set_predicates
from tilec.simulator.program import Action
from tilec.simulator.warpgroup import Warpgroup

_SCALARS = ("f32", "f64", "f16", "bf16")
_TYPES = (*_SCALARS, "f16x2", "bf16x2")
_ROUNDINGS = ("rn", "rz", "rm", "rp")


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _sticky_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A sum in f64 whose last bit is set if it is inexact, so that rounding it again is safe."""
    total, lost = _two_sum(a, b)
    needs_bit = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(needs_bit, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _halves(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _fused_f64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_lost = _two_sum(product, c)
    correction = _sticky_sum(total_lost, product_lost)
    # Where only the product overflows, the same sum at half the scale does not.
    halved = np.isinf(product) & np.isfinite(a) & np.isfinite(b) & np.isfinite(c) & np.isfinite(a * 0.5 * b)
    if np.count_nonzero(halved):
        scale = np.where(halved, 0.5, 1.0)
        return _fused_f64(a * scale, b, c * scale) / scale
    total = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, total)
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


def _fused_f32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = a.astype(F64) * b
    total = product + c
    # Rounding twice goes wrong only where the first lands on a tie of the second.
    if np.count_nonzero(total.view(np.int64) & (2**29 - 1) == 2**28):
        total = _sticky_sum(product, c.astype(F64))
    return total.astype(F32)


# Each takes and gives f64, with enough precision left to round to any narrower format.
_WIDE: dict[str, tuple[int, Function]] = {
    "add": (2, _sticky_sum),
    "sub": (2, lambda a, b: _sticky_sum(a, -b)),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "fma": (3, lambda a, b, c: _sticky_sum(a * b, c)),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
}
# Where NumPy's own f32 and f64 round as `.rn` does.
_NEAREST: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}


def _in_format(name: str, function: Function, rounding: str) -> Function:
    """A function of f64 values as one of registers of this type, packed or not."""
    form = FLOATS[name.removesuffix("x2")]
    if name == "f64":
        return function
    if name == "f32" and rounding == "rn":
        return lambda *stored: function(*[values.astype(F64) for values in stored]).astype(F32)

    def scalar(*stored: np.ndarray) -> np.ndarray:
        result = function(*[form.decode(bits).astype(F64) for bits in stored])
        return form.encode(result, rounding)

    if name in _SCALARS:
        return lambda *stored: scalar(*stored).view(STORAGE[name])
    return lambda *stored: join(scalar(*[split(pair, U16) for pair in stored]))


def _flushing(decoder: Decoder, name: str) -> Function | None:
    """If the instruction has `.ftz`, the function that flushes a register of this type."""
    if not decoder.flag("ftz"):
        return None
    flush = FLOATS[name.removesuffix("x2")].flush
    return flush if name in ("f32", "f64") else _in_format(name, flush, "rn")


def _modifiers(decoder: Decoder, name: str) -> Callable[[Function], Function]:
    """What adds `.ftz`, `.sat` and `.relu` to a function of registers."""
    flush = _flushing(decoder, name)
    clamps: dict[str, Function] = {"sat": saturate, "relu": lambda a: np.where(a <= 0, 0.0, a)}
    clamp_name = decoder.option(clamps)
    clamp = _in_format(name, clamps[clamp_name], "rn") if clamp_name else None

    def modified(function: Function, *stored: np.ndarray) -> np.ndarray:
        result = flush(function(*map(flush, stored))) if flush else function(*stored)
        return clamp(result) if clamp else result

    return lambda function: functools.partial(modified, function) if flush or clamp else function


def _finish(decoder: Decoder, name: str, function: Function, arity: int) -> Action:
    dtype = STORAGE[name]
    return decoder.elementwise(_modifiers(decoder, name)(function), dtype, *[dtype] * arity)


@define("rsqrt", "ex2", "lg2", "sin", "cos", "tanh", table=ON_FLOATS)
def _approximation(decoder: Decoder) -> Action:
    name, opcode = decoder.choice(_TYPES), decoder.opcode
    mode = decoder.choice(("approx", "full") if opcode == "div" else ("approx",))
    if name == "f64" and opcode in ("rcp", "rsqrt"):  # the manual gives these no bound
        exact = APPROXIMATIONS[f"{opcode}.approx.f32"].exact
        return _finish(decoder, name, on_upper_words(exact) if "ftz" in decoder.modifiers else exact, 1)
    instruction = f"{opcode}.{mode}.{name.removesuffix('x2')}"
    if instruction not in APPROXIMATIONS:
        raise Fault(f"unknown instruction `{opcode}.{mode}.{name}`")
    modify, dtype = _modifiers(decoder, name), STORAGE[name]
    destination, *operands = decoder.operands(3 if opcode == "div" else 2)
    write, reads = decoder.writer(destination, dtype), [decoder.reader(source, dtype) for source in operands]

    @functools.lru_cache(maxsize=1)
    def function(seed: int) -> Function:
        return modify(_in_format(name, approximate(instruction, seed), "rn"))

    def action(group: Warpgroup, lanes: np.ndarray) -> None:
        write(group, lanes, function(group.cluster.launch.seed)(*[read(group) for read in reads]))

    return action


@define(*_WIDE, "mad", table=ON_FLOATS)
def _arithmetic(decoder: Decoder) -> Action:
    if decoder.opcode in ("div", "rcp", "sqrt") and {"approx", "full"}.intersection(decoder.modifiers):
        return _approximation(decoder)
    name = decoder.choice(_TYPES)
    opcode = "fma" if decoder.opcode == "mad" else decoder.opcode
    arity, wide = _WIDE[opcode]
    roundings = _ROUNDINGS if name == "f32" else ("rn",)
    if opcode in ("add", "sub", "mul"):
        rounding = decoder.option(roundings) or "rn"
    else:
        rounding = decoder.choice(roundings)

    if name in ("f32", "f64") and rounding == "rn" and opcode == "fma":
        function = _fused_f32 if name == "f32" else _fused_f64
    elif name in ("f32", "f64") and rounding == "rn" and opcode in _NEAREST:
        function = _NEAREST[opcode]
    elif rounding == "rm" and opcode in ("add", "sub", "fma"):
        function = _in_format(name, _with_negative_zero(wide, opcode), rounding)
    else:
        function = _in_format(name, wide, rounding)
    return _finish(decoder, name, function, arity)


def _with_negative_zero(function: Function, opcode: str) -> Function:
    """Rounding down, terms that cancel give -0: the negation of what their negations give."""
    if opcode == "fma":
        return lambda a, b, c: -function(-a, b, -c)
    return lambda a, b: -function(-a, -b)


@define("min", "max", table=ON_FLOATS)
def _extremum(decoder: Decoder) -> Action:
    name, is_max = decoder.choice(_TYPES), decoder.opcode == "max"
    keeping_nan, dropping_nan = (np.maximum, np.fmax) if is_max else (np.minimum, np.fmin)
    pick = keeping_nan if decoder.flag("NaN") else dropping_nan

    def extremum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # NumPy leaves open what PTX defines: a signalling NaN is like any other, and -0 is below +0.
        result, equal = pick(a * 1, b * 1), a == b
        if np.count_nonzero(equal):
            result = np.where(equal, np.where(np.signbit(a) == is_max, b, a), result)
        return result

    return _finish(decoder, name, extremum if name == "f32" else _in_format(name, extremum, "rn"), 2)


@define("abs", "neg", table=ON_FLOATS)
def _sign(decoder: Decoder) -> Action:
    name = decoder.choice(_TYPES)
    dtype = STORAGE[name]
    bits = UNSIGNED[bits_of(dtype)]
    signs = bits.type(0x80008000 if name.endswith("x2") else 1 << bits_of(dtype) - 1)
    if decoder.opcode == "abs":
        return _finish(decoder, name, lambda a: (a.view(bits) & ~signs).view(dtype), 1)
    return _finish(decoder, name, lambda a: (a.view(bits) ^ signs).view(dtype), 1)


@define("copysign", table=ON_FLOATS)
def _copy_sign(decoder: Decoder) -> Action:
    dtype = STORAGE[decoder.choice(("f32", "f64"))]
    return decoder.elementwise(lambda sign, magnitude: np.copysign(magnitude, sign), dtype, dtype, dtype)


def _is_subnormal(a: np.ndarray) -> np.ndarray:
    return (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal)


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),  # PTX counts zero as normal
    "subnormal": _is_subnormal,
}


@define("testp", table=ON_FLOATS)
def _classify(decoder: Decoder) -> Action:
    test = _CLASSES[decoder.choice(_CLASSES)]
    return decoder.elementwise(test, PRED, STORAGE[decoder.choice(("f32", "f64"))])


_RELATIONS: dict[str, Function] = {
    **COMPARISONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@define("setp", table=ON_FLOATS)
def _compare(decoder: Decoder) -> Action:
    relation, name = _RELATIONS[decoder.choice(_RELATIONS)], decoder.choice(_SCALARS)
    flush, decode = _flushing(decoder, name), FLOATS[name].decode

    def compare(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if flush:
            a, b = flush(a), flush(b)
        return relation(decode(a), decode(b))

    return set_predicates(decoder, compare, STORAGE[name])
