"""Kernels of the field's kinds, on shapes, types and data drawn from a seed. A kind's kernels take turns."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

from benchmarks import examples, field
from benchmarks.case import Case, Rows
from benchmarks.drawn import log_uniform
from benchmarks.field import kinds

Draw = tuple[Callable[..., Case], dict[str, Any]]
BYTES, SORTED = 1 << 27, 1 << 23  # of the input that a kernel streams; the keys that one sorts


def _length(dice: random.Random, low: int, high: int) -> int:
    """A third are powers of two, a third multiples of 8, and a third anything."""
    length = log_uniform(dice, low, high)
    return dice.choice((1 << length.bit_length() - 1, max(8, length // 8 * 8), length))


def _count(dtype: str, each: int = 1) -> int:
    """How many things of `each` elements make up the input."""
    return max(1, round(BYTES / kinds.TYPES[dtype].itemsize / each))


def _scan(dice: random.Random, number: int) -> Draw:
    dtype = dice.choice(("f32", "f32", "bf16", "i32", "i64", "f64"))
    if number % 3 == 2:
        columns = _length(dice, 2, 1 << 17)
        return kinds.scan_columns, dict(length=_count(dtype, columns), columns=columns, dtype=dtype)
    length = _length(dice, 8, 1 << 13) if number % 3 else _length(dice, 1 << 13, 1 << 24)
    return kinds.scan_rows, dict(
        rows=_count(dtype, length), length=length, dtype=dtype, reverse=dice.random() < 0.2
    )


def _compaction(dice: random.Random, _: int) -> Draw:
    dtype = dice.choice(("f32", "f32", "f16", "f64"))
    return kinds.compact, dict(
        length=_length(dice, 1 << 23, 1 << 26), dtype=dtype, percent=log_uniform(dice, 1, 90)
    )


def _sort(dice: random.Random, number: int) -> Draw:
    """Half of the integer keys are few, and skewed."""
    dtype = dice.choice(("f32", "f32", "bf16", "f16", "f64", "i32", "i64", "u8"))
    length = _length(dice, 8, 1 << 13) if number % 4 < 2 else _length(dice, 1 << 13, SORTED * 2)
    below = dice.choice((None, 200)) if dtype[0] in "iu" else None
    case = kinds.argsort_rows if number % 2 else kinds.sort_rows
    return case, dict(rows=-(-SORTED // length), length=length, dtype=dtype, below=below)


def _top_k(dice: random.Random, _: int) -> Draw:
    dtype, length = dice.choice(("f32", "f32", "bf16", "f16", "i32")), _length(dice, 32, 1 << 22)
    k = log_uniform(dice, 1, min(length // 4, 2048))
    return kinds.largest, dict(rows=-(-4 * SORTED // length), length=length, k=k, dtype=dtype)


def _histogram(dice: random.Random, number: int) -> Draw:
    bins = _length(dice, 2, 1 << 18)
    dtype = dice.choice(
        [name for name, most in (("u8", 256), ("i16", 1 << 15)) if bins <= most] + ["i32", "i64"]
    )
    case = kinds.weighted_histogram if number % 3 == 2 else kinds.histogram
    return case, dict(length=_count(dtype), bins=bins, dtype=dtype, skew=dice.choice((1, 4, 32)))


def _stencil(dice: random.Random, number: int) -> Draw:
    dtype = dice.choice(("f32", "f32", "f16"))
    if number % 3 == 2:
        height, width = _length(dice, 64, 1024), _length(dice, 64, 1024)
        return kinds.laplacian, dict(
            depth=_count(dtype, height * width), height=height, width=width, dtype=dtype
        )
    height, width, taps = _length(dice, 64, 8192), _length(dice, 64, 8192), dice.choice((3, 3, 5, 7, 9))
    sizes = dict(batch=_count(dtype, height * width), height=height, width=width)
    return kinds.filter_image, dict(**sizes, taps=taps, dtype=dtype)


def _depthwise(dice: random.Random, number: int) -> Draw:
    side, channels, taps = log_uniform(dice, 7, 128), 8 * log_uniform(dice, 3, 160), dice.choice((3, 3, 5, 7))
    sizes = dict(batch=_count("bf16", side * side * channels), side=side, channels=channels)
    length, width = _length(dice, 128, 16384), 64 * log_uniform(dice, 8, 128)
    sequences = dict(batch=_count("bf16", length * width), length=length, channels=width)
    return (
        (examples.depthwise_conv2d, dict(**sizes, taps=taps)),
        (kinds.depthwise_planes, dict(**sizes, taps=taps)),
        (field.causal_conv1d, dict(**sequences, taps=dice.randint(2, 7))),
        (kinds.max_pool, sizes),
    )[number % 4]


def _pixels(dice: random.Random, number: int) -> Draw:
    width, channels = _length(dice, 512, 8192), dice.choice((3, 3, 4))
    case = kinds.blur_pixels if number % 2 else kinds.to_planes
    return case, dict(height=_count("u8", 2 * width * channels), width=width, channels=channels)


def _statistics(dice: random.Random, number: int) -> Draw:
    if number % 2:
        pixels, channels = log_uniform(dice, 8, 256) ** 2, 64 * log_uniform(dice, 2, 40)
        sizes = dict(batch=_count("bf16", pixels * channels), pixels=pixels, channels=channels)
        return field.groupnorm_silu, sizes
    channels = _length(dice, 3, 4096)
    return field.bn_stats, dict(rows=_count("bf16", channels), channels=channels)


def _neighbours(dice: random.Random, _: int) -> Draw:
    among, axes = _length(dice, 1024, 1 << 20), dice.choice((2, 3, 3, 8, 16, 64))
    sizes = dict(count=(1 << 26) // among, among=among, axes=axes, k=log_uniform(dice, 1, 64))
    return examples.nearest_neighbours, sizes


def _sparse(dice: random.Random, number: int) -> Draw:
    median, skewed = log_uniform(dice, 2, 1024), bool(number % 2)
    rows = (1 << 23) // median * (1 if skewed else 2)
    return field.spmv, dict(rows=rows, median=median, skewed=skewed, band=dice.choice((0, 4096)))


def _recurrence(dice: random.Random, number: int) -> Draw:
    length, batch = _length(dice, 512, 4096), log_uniform(dice, 1, 8)
    heads = dict(batch=batch, length=length, heads=dice.choice((8, 16, 32)), head=dice.choice((64, 128)))
    channels = dict(
        batch=batch, width=256 * dice.randint(3, 20), length=length, states=dice.choice((8, 16, 64))
    )
    return (
        (kinds.gated_linear_attention, heads),
        (field.gated_delta, heads),
        (field.selective_scan, channels),
    )[number % 3]


# Each kind, and how many of it are drawn unless a count is given.
KINDS: dict[str, tuple[Callable[[random.Random, int], Draw], int]] = {
    "scans": (_scan, 12),
    "compaction": (_compaction, 2),
    "sorts": (_sort, 12),
    "top-k": (_top_k, 10),
    "histograms": (_histogram, 9),
    "stencils": (_stencil, 9),
    "depthwise": (_depthwise, 12),
    "pixels": (_pixels, 4),
    "statistics": (_statistics, 6),
    "neighbours": (_neighbours, 4),
    "sparse rows": (_sparse, 6),
    "recurrences": (_recurrence, 6),
}


def _name(case: Callable[..., Case], settings: dict[str, Any]) -> str:
    """Such as `drawn-field-scan-rows-512x65536-f32-reverse`."""
    sizes = "x".join(str(x) for x in settings.values() if type(x) is int)
    words = [
        x if isinstance(x, str) else key for key, x in settings.items() if x is True or isinstance(x, str)
    ]
    return "-".join(["drawn-field", case.__name__.replace("_", "-"), sizes, *words])


def rows(seed: int, count: int | None = None) -> dict[str, Rows]:
    """By their kind. A larger count extends a smaller one's rows."""
    found: dict[str, Rows] = {}
    for kind, (draw, usual) in KINDS.items():
        dice = random.Random(f"{kind} {seed}")
        draws = [draw(dice, number) for number in range(count or usual)]
        found[kind] = {_name(case, settings): functools.partial(case, **settings) for case, settings in draws}
    return found
