"""Extents, and the grids and loops that define them."""

import contextlib
import itertools
import math
import re

from tests.fuzz.writer import Extent
from tilec import dtypes


def any_length(w, longest):
    dice, longest = w.dice, max(12, longest * 8 // max(8, w.scope.repeats))  # the simulator's time is dear
    if dice.chance(8):
        return dice.pick([1, 0])
    if w.tidy or dice.chance(25):
        return dice.between(1, max(1, longest // 8)) * 8
    return dice.between(2, longest)


def fixed_extent(w, lengths):
    """A whole axis or a constant."""
    length = w.dice.pick(lengths)
    if w.dice.chance(50):
        return Extent.constant(length)
    dimension = w.size(length if w.dice.chance(92) else w.dice.pick([0, 1]))
    return Extent("whole", dimension.text, dimension, dimension.length)


def tiles(w, dimension, size=None, bounds=None):
    """A range, and the text that cuts it. It covers the dimension, or some interval of it."""
    dice, span = w.dice, None
    size = size if size and dimension.length <= (12 if w.scope.owners else 6) * size else None
    if bounds is None and dice.chance(20):
        low, short = dice.pick([0, 8, 3, 16]), dice.pick([8, 0, 5, 24])
        bounds, span = f"{low}, {dimension.text} - {short}", (low, max(0, dimension.length - short))
    name = w.name("r")
    extent = Extent("sized" if size else "free", name, dimension, size or dimension.length, span)
    return extent, f"{name} in tiles({bounds or dimension.text}{f', size={size}' * bool(size)})"


def counter(w, most=3):
    name, dimension = w.name("b"), w.size(w.dice.between(1, most) if w.dice.chance(97) else 0)
    return (name, dimension), f"{name} in range({dimension.text})"


def ragged(w, dimension, size):
    """A counter, and a range whose interval is read from a tensor. The intervals do not overlap."""
    group, header = counter(w, most=4)
    steps = [
        w.dice.pick([0, 1, 8, dimension.length // 2, w.dice.below(99)]) for _ in range(group[1].length + 1)
    ]
    starts = tuple(min(start, dimension.length) for start in itertools.accumulate(steps))
    table = w.input(w.dice.pick([dtypes.i32, dtypes.i64]), [group[1].scaled(1, 1)], starts).name
    bounds = f"{table}[{group[0]}], {table}[{group[0]} + 1]"
    return [(group, header), tiles(w, dimension, size, bounds)]


def _trips(owner):
    if not isinstance(owner, Extent):
        return owner[1].length
    return 1 + owner.dimension.length // (owner.longest if owner.kind == "sized" else 32)


@contextlib.contextmanager
def grid(w, axes):
    """`axes` are pairs of a range or a counter, and its text."""
    with w.block(f"grid {', '.join(text for _, text in axes)}".strip()):
        w.scope.owners += [owner for owner, _ in axes]
        w.scope.repeats = math.prod(_trips(owner) for owner, _ in axes)
        w.scope.is_dense = not any(re.search(r"tiles\([^,]*, (?!size)", text) for _, text in axes)
        w.scope.extents += [owner for owner, _ in axes if isinstance(owner, Extent)]
        yield
    w.readable, w.written = w.readable + w.written, []


@contextlib.contextmanager
def loop(w, extent, header):
    with w.block(f"for {header}"):
        w.scope.extents.append(extent)
        w.scope.owners.append(extent)
        w.scope.repeats *= _trips(extent)
        yield
