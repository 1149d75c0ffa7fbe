"""A program as it is being written: its parameters, its lines, and what is in scope.

Two rules keep results comparable bit for bit.

- Nothing depends on the size of a range that has no `size=`: along such a *free* extent there are only
  elementwise operations, until a whole loop or an atomic has summed over it.
- Floats that take part in arithmetic are integers, and each value's `peak` bounds them, so that no sum or
  product rounds, in whatever order.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field

from tests.fuzz.case import SMALL, Case, Tensor, passes_left_out
from tilec import dtypes
from tilec.dtypes import DType

EXACT = 1 << 20  # with room to spare below f32's 2²⁴
LONG = 256  # the compiler may stream a longer axis
WILD = math.inf  # the peak of a value that may be anything


@dataclass(frozen=True)
class Dimension:
    text: str
    length: int

    def scaled(self, factor, plus=0):
        text = self.text if factor == 1 else f"{factor} * ({self.text})"
        return Dimension(f"{text} + {plus}" if plus else text, factor * self.length + plus)


@dataclass(frozen=True, eq=False)
class Extent:
    kind: str  # "free" or "sized" for a range, else "whole" or "constant"
    text: str
    dimension: Dimension  # of a tensor that it just covers
    longest: int
    span: tuple[int, int] | None = None  # where a range's interval is known to lie within the dimension

    @staticmethod
    def constant(length):
        return Extent("constant", str(length), Dimension(str(length), length), length)

    @property
    def is_range(self):
        return self.kind in ("free", "sized")

    @property
    def positions(self):
        return f"{self.text}.index" if self.is_range else f"arange({self.text})"

    @property
    def room(self):
        """Roughly what it is padded to. The compiler shrinks a free range, and streams a long axis."""
        if self.longest > LONG and self.kind != "free":
            return LONG
        least = 8 if self.kind == "whole" else 2
        return 1 if self.kind == "free" else max(least, 1 << max(self.longest - 1, 0).bit_length())


@dataclass(frozen=True, eq=False)
class Value:
    text: str
    dtype: DType
    extents: tuple[Extent, ...]
    peak: float  # of its finite elements, which are integers; or WILD

    def along(self, extents):
        """Its text, with axes reordered and added so that it broadcasts to `extents`."""
        order = [self.extents.index(extent) for extent in extents if extent in self.extents]
        assert len(order) == len(self.extents)
        text = self.text
        if order != sorted(order):
            text = f"{text}.T" if order == [1, 0] else f"transpose({text}, {order})"
        if order and len(order) < len(extents):
            text += f"[{', '.join(':' if extent in self.extents else 'None' for extent in extents)}]"
        return text

    def spread(self, extents):
        """Its text, with exactly these extents."""
        text = self.along(extents)
        return text if len(self.extents) == len(extents) else f"broadcast_to({text}, {shape_text(extents)})"


def shape_text(extents):
    return f"[{', '.join(extent.text for extent in extents)}]"


@dataclass(frozen=True)
class Readable:
    """A tensor that the current stage does not write."""

    name: str
    dtype: DType
    dimensions: tuple[Dimension, ...]
    peak: float


@dataclass
class Scope:
    extents: list = field(default_factory=list)
    values: list = field(default_factory=list)
    # What a store must be indexed by, to be alone: ranges, and grid counters as (name, Dimension).
    owners: list = field(default_factory=list)
    repeats: int = 1  # roughly how often a statement here runs
    is_dense: bool = False  # whether every owner covers its dimension, and no condition stands in the way


class Writer:
    def __init__(self, dice):
        self.dice = dice
        self.target = dice.weighted({"sm_90a": 3, "sm_80": 1})
        self.tidy = False  # whether tensors are all laid out as TMA likes
        self.product_weight = 5  # among the other kinds of statement, which have about 80 between them
        self.operand_type = None  # of all products, if they have one
        self.streams = False  # whether an axis is too long to sort, index or carry
        self.has_specials = dice.chance(15)
        self.scope, self.readable, self.written = Scope(), [], []
        self.unused = []  # values that nothing has read yet
        self._parameters, self._tensors, self._numbers = [], [], {}
        self._temps, self._lines, self._depth, self._counts = [], [], 1, Counter()

    def name(self, prefix):
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    def line(self, text):
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, header):
        self.line(f"{header}:")
        outer, self._depth = self.scope, self._depth + 1
        self.scope = Scope(list(outer.extents), list(outer.values), list(outer.owners), outer.repeats)
        yield
        self.scope, self._depth = outer, self._depth - 1

    def let(self, text, dtype, extents, peak):
        value = Value(self.name("v"), dtype, tuple(extents), peak)
        self.line(f"{value.text} = {text}")
        self.scope.values.append(value)
        self.unused.append(value)
        return value

    def use(self, value):
        self.unused = [other for other in self.unused if other is not value]
        return value

    def size(self, length):
        name = self.name("N")
        self._numbers[name] = length
        return Dimension(name, length)

    def scalar(self, dtype, number):
        name = self.name("s")
        self._parameters.append(f"{name}: {dtype}")
        self._numbers[name] = number
        return Value(name, dtype, (), abs(number))

    def any_dtype(self):
        weights = dict.fromkeys(("f32", "i32", "bf16"), 4) | dict.fromkeys(("f16", "i64", "f64"), 2)
        weights |= dict.fromkeys(("u64", "u32", "i16", "u16", "i8", "u8", "bool", "f8e4m3", "f8e5m2"), 1)
        return dtypes.BY_NAME[self.dice.weighted(weights)]

    def input(self, dtype, dimensions, data=None, valid=()):
        data = data or ("special" if self.has_specials and self.dice.chance(50) else "small")
        name = self._declare("x", "", dtype, dimensions, data, valid=valid)
        peak = WILD if data == "wild" else max([SMALL, *map(abs, data if isinstance(data, tuple) else ())])
        self.readable.append(Readable(name, dtype, tuple(dimensions), peak))
        return self.readable[-1]

    def output(self, dtype, dimensions, access="out", tolerance=(0, 0)):
        """It starts as small integers, so that a later read finds a value wherever nothing was written."""
        return self._declare("y", f"{access} ", dtype, dimensions, "small", tolerance=tolerance)

    def temp(self, dtype, dimensions, is_filled):
        name = self.name("t")
        self._temps.append(f"    temp {name}: {_type_text(dtype, dimensions)}{' = 0' * is_filled}")
        return name

    def _declare(self, prefix, access, dtype, dimensions, data, **more):
        dice, name, rank = self.dice, self.name(prefix), len(dimensions)
        self._parameters.append(f"{access}{name}: {_type_text(dtype, dimensions)}")
        order, steps, row_bytes, shift = list(range(rank)), [1] * rank, 16, 0
        if dice.chance(20):
            order = order[:-2] + order[-2:][::-1] if self.tidy else dice.shuffled(order)
        if not self.tidy and dice.chance(60):
            row_bytes, shift = dice.pick([1, 1, 8, 16]), dice.pick([0, 0, 1, 2, 4])
            choices = [1, 1, 1, 1, 1, 2, -1, -3] + [0] * (not access and not isinstance(data, tuple))
            steps = [dice.pick(choices) for _ in steps]
        shape = tuple(dimension.length for dimension in dimensions)
        layout = (tuple(order), tuple(steps), row_bytes, shift)
        self._tensors.append(Tensor(name, dtype.name, shape, data, *layout, **more))
        return name

    def finish(self):
        dice = self.dice
        header = ["kernel fuzzed(", *(f"    {parameter}," for parameter in self._parameters), "):"]
        body = "\n".join([*header, *self._temps, *self._lines, ""])
        functions = "".join(text for name, text in FUNCTIONS.items() if f"({name}," in body)
        declared = "\n".join(self._parameters).replace("[", " ").replace("]", " ").replace(",", " ")
        words = set(declared.replace("(", " ").replace(")", " ").replace(":", " ").split())
        # A size must be a dimension of some parameter.
        for name, length in list(self._numbers.items()):
            if name not in words:
                self._tensors.append(Tensor(f"of_{name}", "u8", (length,), "small", (0,), (1,)))
                body = body.replace("\n):", f"\n    of_{name}: u8[{name}],\n):", 1)
        return Case(
            functions + body,
            tuple(self._tensors),
            self._numbers,
            seed=dice.below(256),
            target=self.target,
            slots=dice.pick([None, None, None, 1, 2, 3, 5]),
            without=passes_left_out(dice, 7),
        )


def _type_text(dtype, dimensions):
    return f"{dtype}[{', '.join(dimension.text for dimension in dimensions)}]"


# Associative, for `reduce` and `scan`. The last two do not commute.
FUNCTIONS = {
    "larger": "fn larger(a, b):\n    return maximum(a, b)\n",
    "latest": "fn latest(a, b):\n    return where(b != 0, b, a)\n",
    "affine": "fn affine(a, b):\n    return a[0] * b[0], a[1] * b[0] + b[1]\n",
}
