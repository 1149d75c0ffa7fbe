"""Sorts a call's tensors and sizes into the classes that the compiler specialises on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tilec import dtypes
from tilec.abi.signature import Signature
from tilec.abi.variant import (
    FINE_PADDING_ABOVE,
    NARROW_LIMIT,
    THREE_QUARTERS_ABOVE,
    SizeClass,
    TensorClass,
    Variant,
    padded_row,
)
from tilec.runtime.binding.arguments import Binding, integers_in, row_major, scalars_of, tensors_of
from tilec.runtime.binding.scalars import Number
from tilec.runtime.frameworks import WIDEST_ACCESS
from tilec.runtime.frameworks.strided import Strided, round_up

ASSUMED_SIZE = 4096  # stands for "large, and a multiple of 16" when there is no array to look at

_LEAST_EXTENT_CLASS = 8
# Fine enough to tell how many waves of tiles there are; the sizes from 1 to 4096 meet ten of them.
_TUNED_TOPS = (16, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768)
_SIZE_CLASS_TOPS = (*_TUNED_TOPS, NARROW_LIMIT, 1 << 40, dtypes.i64.limits[1], dtypes.u64.limits[1])
# A model's widths are few and round, and short enough that one tile more or less costs a wave.
_ROUND_WIDTH, _ROUND_WIDTHS_UP_TO = 256, 4096
_MAP_RANK_LIMIT, _MAP_LENGTH_LIMIT, _MAP_STRIDE_LIMIT = 5, 1 << 31, 1 << 40


def variant_of(binding: Binding, target: str, check: bool) -> Variant:
    tensors = {
        name: tensor_class(array.strided, array.misalignment) for name, array in binding.arrays.items()
    }
    return _variant(binding.signature, tensors, integers_in(binding.values), target, check)


def assumed_variant(signature: Signature, values: Mapping[str, Number], target: str, check: bool) -> Variant:
    """The variant for new row-major tensors. A size that is not in `values` is its example's, or large."""
    integers = dict.fromkeys(signature.sizes, ASSUMED_SIZE)
    for scalar in scalars_of(signature):
        if scalar.dtype.is_integer:
            large = min(ASSUMED_SIZE, scalar.dtype.limits[1])
            default = large if scalar.default is None else scalar.default
            integers[scalar.name] = int(signature.example.get(scalar.name, default))
    integers |= {
        name: int(signature.example[name]) for name in signature.extent_symbols & signature.example.keys()
    }
    integers |= integers_in(values)
    # Several sizes that are merely "large" must not multiply into a stride that no tensor map takes.
    tensors = {
        tensor.name: tensor_class(row_major(tensor, integers), 0, stride_limit=math.inf)
        for tensor in tensors_of(signature)
    }
    variant = _variant(signature, tensors, integers, target, check)
    # The code for a size that nobody gave is tuned for a large one, and right for a small one too.
    stated = {*values, *signature.extent_symbols, *(scalar.name for scalar in scalars_of(signature))}
    sizes = tuple(
        (name, known if name in stated else SizeClass(1, NARROW_LIMIT, known.divisor))
        for name, known in variant.sizes
    )
    return replace(variant, sizes=sizes)


def _variant(
    signature: Signature,
    classes: Mapping[str, TensorClass],
    integers: Mapping[str, int],
    target: str,
    check: bool,
) -> Variant:
    tensors = tensors_of(signature)
    shaping = {
        *signature.extent_symbols,
        *(x for tensor in tensors for size in tensor.shape for x in size.symbols),
    }
    in_rows = sizes_in_rows(signature, classes)
    scalars = [s.name for s in scalars_of(signature) if s.dtype.is_integer and s.name in shaping]

    def class_of(name: str, value: int) -> SizeClass:
        if value == 1 and name in signature.token_symbols:  # one token's norm fuses with its products
            return SizeClass(1, 1)
        return size_class(value, is_extent=name in signature.extent_symbols, divides=name in in_rows)

    sizes = tuple((name, class_of(name, integers[name])) for name in (*signature.sizes, *scalars))
    return Variant(target, tuple((tensor.name, classes[tensor.name]) for tensor in tensors), sizes, check)


def sizes_in_rows(signature: Signature, classes: Mapping[str, TensorClass]) -> set[str]:
    """Those whose classes have divisors: of a tile's extent, or of a tensor's contiguous axis."""
    lengths = (
        length
        for tensor in tensors_of(signature)
        for axis, length in enumerate(tensor.shape)
        if axis == classes[tensor.name].unit_axis
    )
    return {*signature.extent_symbols, *(name for length in lengths for name in length.symbols)}


def size_class(value: int, is_extent: bool, divides: bool) -> SizeClass:
    """An extent takes registers, so its classes are fine; other sizes only choose among tile sizes."""
    if value <= 0:
        low, high = (0, 0) if value == 0 else (dtypes.i64.limits[0], -1)
    elif is_extent and value <= 1 << 62:
        high = padded_row(max(value, _LEAST_EXTENT_CLASS))
        power = 1 << (high - 1).bit_length()
        step = power // (8 if high > FINE_PADDING_ABOVE else 4 if high > THREE_QUARTERS_ABOVE else 2)
        least = 1 if high == _LEAST_EXTENT_CLASS else high - step + 1
        low = high if value == high else least  # a full one needs no masks
    elif divides and value <= _ROUND_WIDTHS_UP_TO and value % _ROUND_WIDTH == 0:
        low = high = value
    else:
        high = min(top for top in _SIZE_CLASS_TOPS if top >= value)
        low = max((top for top in _SIZE_CLASS_TOPS if top < value), default=0) + 1
    return SizeClass(low, high, math.gcd(value, WIDEST_ACCESS) if divides else 1)


def tensor_class(strided: Strided, misalignment: int, stride_limit: float = _MAP_STRIDE_LIMIT) -> TensorClass:
    unit = _unit_axis(strided)
    others = [stride for axis, stride in enumerate(normalized(strided).strides) if axis != unit]
    alignment = math.gcd(WIDEST_ACCESS, 0 if strided.is_empty else misalignment, *others)
    mappable = (
        alignment == WIDEST_ACCESS
        and unit is not None
        and len(strided.shape) <= _MAP_RANK_LIMIT
        and all(0 < length < _MAP_LENGTH_LIMIT for length in strided.shape)
        and all(0 < stride < stride_limit for stride in others)
    )
    return TensorClass(unit, alignment, mappable)


def normalized(strided: Strided) -> Strided:
    """The same elements as a kernel gets them: an axis that is never stepped along has its best stride."""
    unit, (low, high) = _unit_axis(strided), strided.span
    beyond = min(round_up(max(high - low, 1), WIDEST_ACCESS), _MAP_STRIDE_LIMIT // 2)
    strides = (
        strided.dtype.itemsize if axis == unit else beyond if length == 1 or strided.is_empty else stride
        for axis, (length, stride) in enumerate(zip(strided.shape, strided.strides))
    )
    return replace(strided, strides=tuple(strides))


def _unit_axis(strided: Strided) -> int | None:
    axes = range(len(strided.shape))
    if strided.is_empty:
        return axes[-1]
    dense = [
        axis for axis in axes if strided.shape[axis] > 1 and strided.strides[axis] == strided.dtype.itemsize
    ]
    return max(dense or [axis for axis in axes if strided.shape[axis] == 1], default=None)
