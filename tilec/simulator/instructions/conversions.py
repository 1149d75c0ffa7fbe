"""`cvt`, among integers and every floating-point format."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.faults import Fault
from tilec.simulator.formats import (
    F64,
    FLOATS,
    INTEGERS,
    STORAGE,
    TO_INTEGER,
    U8,
    U16,
    decode_e2m1_pairs,
    decode_ue8m0,
    encode_e2m1,
    encode_ue8m0,
    join,
    saturate,
    split,
)
from tilec.simulator.program import Action
from tilec.simulator.warpgroup import Warpgroup

Conversion = Callable[[np.ndarray], np.ndarray]

_TYPES = [name for name in STORAGE if name != "pred"] + ["e2m1x2", "ue8m0x2"]
_MICROSCALING_FORMS = (
    ("e2m1x2", "f32"),
    ("e2m1x2", "f16x2"),
    ("f16x2", "e2m1x2"),
    ("ue8m0x2", "f32"),
    ("ue8m0x2", "bf16x2"),
    ("bf16x2", "ue8m0x2"),
)
_INTEGER_ROUNDINGS = ("rni", "rzi", "rmi", "rpi")


@define("cvt")
def _convert(decoder: Decoder) -> Action:
    target, source = decoder.choice(_TYPES), decoder.choice(_TYPES)
    if {target, source} & {"e2m1x2", "ue8m0x2"}:
        return _microscaling(decoder, target, source)
    if {target, source} & {"e4m3x2", "e5m2x2"}:
        decoder.require_fp8()
    if target not in INTEGERS:
        convert = _to_float(decoder, target.removesuffix("x2"), source.removesuffix("x2"))
    elif source in INTEGERS:
        convert = _between_integers(INTEGERS[target], INTEGERS[source], decoder.flag("sat"))
    else:
        convert = _float_to_integer(decoder, INTEGERS[target], source)

    packs_two = target.endswith("x2") and not source.endswith("x2")
    destination, *operands = decoder.operands(3 if packs_two else 2)
    write = decoder.binder.widening_writer(destination, STORAGE[target])
    reads = [decoder.binder.narrowing_reader(operand, STORAGE[source]) for operand in operands]

    def pack(group: Warpgroup, lanes: np.ndarray) -> None:
        high, low = reads
        write(group, lanes, join(convert(np.array([low(group), high(group)]).T)))

    def both_halves(group: Warpgroup, lanes: np.ndarray) -> None:
        halves = split(reads[0](group), FLOATS[source.removesuffix("x2")].bits)
        write(group, lanes, join(convert(halves)))

    if packs_two:
        return pack
    if source.endswith("x2"):
        if not target.endswith("x2"):
            raise Fault(f"there is no conversion from .{source} to .{target}")
        return both_halves
    return lambda group, lanes: write(group, lanes, convert(reads[0](group)))


def _microscaling(decoder: Decoder, target: str, source: str) -> Action:
    """To or from a pair of 4-bit numbers, which needs a `.b8` register, or a pair of their scales."""
    architecture = decoder.architecture
    decoder.require(architecture.capability >= 100 and architecture.is_specific, "sm_100a or sm_120a")
    if (target, source) not in _MICROSCALING_FORMS:
        raise Fault(f"there is no conversion from .{source} to .{target}")
    rounding = decoder.choice(("rz", "rp") if target == "ue8m0x2" else ("rn",))
    rectifies = "e2m1x2" in (target, source) and decoder.flag("relu")
    if target == "e2m1x2":
        decoder.expect("satfinite")
    finite = target == "ue8m0x2" and decoder.flag("satfinite")

    def decode(stored: tuple[np.ndarray, ...]) -> np.ndarray:
        """As [lane, 2], the low half first."""
        if source == "f32":
            return np.stack(stored[::-1], axis=1)
        if source == "e2m1x2":
            return decode_e2m1_pairs(stored[0][:, None])
        if source == "ue8m0x2":
            return decode_ue8m0(split(stored[0], U8))
        return FLOATS[source.removesuffix("x2")].decode(split(stored[0], U16))

    def convert(*stored: np.ndarray) -> np.ndarray:
        values = decode(stored)
        if rectifies:
            values = np.where(values <= 0, 0, values)
        if target == "e2m1x2":
            low, high = encode_e2m1(values).T
            return low | high << 4
        if target == "ue8m0x2":
            return join(encode_ue8m0(values, rounding, finite))
        return join(FLOATS[target.removesuffix("x2")].encode(values))

    storage = STORAGE | {"e2m1x2": U8, "ue8m0x2": U16}
    return decoder.elementwise(convert, storage[target], *[storage[source]] * (2 if source == "f32" else 1))


def _between_integers(target: np.dtype, source: np.dtype, saturates: bool) -> Conversion:
    if not saturates:
        return lambda values: values.astype(target)
    lowest = max(np.iinfo(target).min, np.iinfo(source).min)
    highest = min(np.iinfo(target).max, np.iinfo(source).max)
    return lambda values: np.clip(values, lowest, highest).astype(target)


def _float_to_integer(decoder: Decoder, target: np.dtype, source: str) -> Conversion:
    if source not in FLOATS:
        raise Fault(f"there is no conversion from .{source} to an integer")
    to_integer = TO_INTEGER[decoder.choice(_INTEGER_ROUNDINGS).removesuffix("i")]
    decoder.flag("sat")  # it always saturates
    form, flushes, limits = FLOATS[source], decoder.flag("ftz"), np.iinfo(target)
    # The manual's rule: NaN gives 0, except that it gives the top bit from f64 or to 64 bits.
    top_bit = limits.min if target.kind == "i" else limits.max // 2 + 1
    for_nan = target.type(top_bit if source == "f64" or target.itemsize == 8 else 0)

    def convert(stored: np.ndarray) -> np.ndarray:
        values = form.decode(stored)
        whole = to_integer((form.flush(values) if flushes else values).astype(F64))
        inside = np.maximum(whole, limits.min).astype(target)
        result = np.where(whole >= float(limits.max), target.type(limits.max), inside)
        return np.where(whole != whole, for_nan, result)

    return convert


def _sticky_f64(integers: np.ndarray) -> np.ndarray:
    """Integers as f64, with the bits that do not fit folded into one, so that rounding again is safe."""
    if integers.itemsize == 8:
        folded = (integers >> 12 << 12) | (integers & 0xFFF != 0).astype(integers.dtype) << 11
        integers = np.where(np.abs(integers.astype(F64)) >= 2.0**53, folded, integers)
    return integers.astype(F64)


def _to_float(decoder: Decoder, target: str, source: str) -> Conversion:
    """Gives the bits of one value for each that it is given."""
    form = FLOATS[target]
    may_omit_rounding = source in FLOATS and FLOATS[source].dtype.itemsize <= form.dtype.itemsize
    # A 64-bit integer is converted by NumPy, which only rounds to nearest.
    roundings = ("rn",) if target == "f64" and source[1:] == "64" else tuple(TO_INTEGER)
    whole = decoder.option(_INTEGER_ROUNDINGS) if source == target else None
    rounding = (decoder.option(roundings) or "rn") if may_omit_rounding else decoder.choice(roundings)
    flushes, saturates, rectifies, finite = map(decoder.flag, ("ftz", "sat", "relu", "satfinite"))
    if target in ("e4m3", "e5m2") and not finite:
        raise Fault(f"a conversion to .{target}x2 needs `.satfinite`")

    def convert(stored: np.ndarray) -> np.ndarray:
        if source in INTEGERS:
            values = stored.astype(F64) if target == "f64" else _sticky_f64(stored)
        else:
            values = FLOATS[source].decode(stored)
        if flushes and source == "f32":
            values = FLOATS["f32"].flush(values)
        if whole:
            values = TO_INTEGER[whole.removesuffix("i")](values)
        if saturates:
            values = saturate(values)
        if rectifies:
            values = np.where(values <= 0, 0, values)
        bits = form.encode(values, rounding, finite)
        if flushes and target == "f32":
            return form.flush(form.decode(bits))
        return bits & 0xFFFFE000 if target == "tf32" else bits

    return convert
