"""A program as it is being written: small kernels of one stage, and the kernel that calls them.

Each tensor and value has a rough `size`, the exponent of a typical element. It steers the choice of types
and factors, so that most results neither overflow nor vanish. Nothing relies on it.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.fuzz.case import Case, Tensor, passes_left_out
from tests.fuzz.floats import MASKS, Floats

# The sizes that leave each type some room.
SIZES = {
    "f64": (-900, 900),
    "f32": (-120, 124),
    "bf16": (-120, 124),
    "f16": (-12, 13),
    "f8e5m2": (-10, 13),
    "f8e4m3": (-4, 6),
}
FILLS = [-math.inf, -math.inf, -1e9, -1e30, -3.4028234663852886e38]
_ORDINARY = {"normal": 10, "uniform": 2, "spread": 2, "scaled rows": 2, "near 1": 2, "constant rows": 2}
_FOR_SUMS = {**_ORDINARY, "rising": 2, "opposites": 2, "cancelling": 3, "small whole": 1}
_FOR_ELEMENTS = {**_ORDINARY, "any magnitude": 5, "edges": 3, "powers": 2, "whole": 4, "small whole": 3}
_OWN_SIZES = {"any magnitude": 0, "edges": 0, "powers": 0, "cancelling": 0, "whole": 7, "small whole": 2}


class Value(NamedTuple):
    text: str
    size: float = 0
    is_positive: bool = False

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[str, ...]
    size: float
    data: Floats | None = None  # for an input

    def __str__(self):
        return f"{self.name}: {self.dtype}[{', '.join(self.shape)}]"


class Program:
    def __init__(self, dice, wide):
        self.dice, self.wide = dice, wide
        self.lengths, self.scalars, self.arrays, self.stages, self.functions = {}, {}, [], [], {}
        self.is_tidy = dice.chance(70)

    def dimension(self, lengths, is_constant=False):
        length = self.dice.pick(lengths)
        name = str(length) if is_constant else f"N{len(self.lengths)}"
        self.lengths[name] = length
        return name

    def dtype(self, size=0):
        """Mostly one that holds numbers of this size."""
        if self.wide == "f64":
            return "f64"
        weights = {"f32": 12, "bf16": 5, "f16": 5, "f8e4m3": 1, "f8e5m2": 1}
        if self.dice.chance(8):
            return self.dice.weighted(weights)
        fitting = {name: n for name, n in weights.items() if SIZES[name][0] <= size <= SIZES[name][1]}
        return self.dice.weighted(fitting or {"f32": 1})

    def input(self, dtype, shape, kind, size=0, **recipe):
        exponent = 0 if kind in _OWN_SIZES else round(min(max(size, SIZES[dtype][0]), SIZES[dtype][1]))
        data = Floats(len(self.arrays), kind, exponent, **recipe)
        return self.add(Array(f"x{len(self.arrays)}", dtype, shape, _OWN_SIZES.get(kind, exponent), data))

    def any_input(self, shape, size=None, is_for_sums=True):
        dice, dtype = self.dice, self.dtype(size or 0)
        kind = dice.weighted(_FOR_SUMS if is_for_sums else _FOR_ELEMENTS)
        if size is None:
            size = dice.pick([0, 0, dice.between(-6, 14), dice.between(*SIZES[dtype])])
        return self.input(
            dtype,
            shape,
            kind,
            size,
            digits=dice.pick([None, None, None, 3]) if kind in _ORDINARY else None,
            sign=dice.weighted({0: 8, 1: 2, -1: 1}) * (kind != "cancelling"),
            mask=(dice.pick(list(MASKS)), dice.pick(FILLS)) if dice.chance(12) else None,
            has_infinities=dice.chance(8),
        )

    def matrix(self, rows, columns, is_for_sums=True):
        return self.any_input((self.dimension(rows), self.dimension(columns)), None, is_for_sums)

    def twin(self, x):
        """Another input with the same elements."""
        return self.add(replace(x, name=f"x{len(self.arrays)}"))

    def add(self, array):
        self.arrays.append(array)
        return array

    def finish(self):
        dice, read = self.dice, {x for stage in self.stages for x in stage.inputs}
        temps = [x for x in self.arrays if not x.data and x in read and not dice.chance(10)]
        given = [x for x in self.arrays if x not in temps and (x in read or not x.data)]
        parameters = [f"{'' if x.data else 'out '}{x}" for x in given]
        parameters += [f"{name}: {self.wide}" for name in self.scalars]
        head = "kernel fuzzed(\n" + "".join(f"    {parameter},\n" for parameter in parameters) + "):"
        body = [*(f"temp {x}" for x in temps), *(stage.call() for stage in self.stages)]
        parts = [*self.functions.values(), *map(str, self.stages), "\n    ".join([head, *body])]
        return Case(
            "\n\n".join(parts) + "\n",
            tuple(map(self._tensor, given)),
            self.scalars,
            seed=dice.below(1 << 16),
            target=dice.pick(["sm_90a", "sm_90a", "sm_80"]),
            slots=None,
            without=passes_left_out(dice, 3),
            is_exact=False,
        )

    def _tensor(self, x):
        shape, order = tuple(self.lengths[name] for name in x.shape), tuple(range(len(x.shape)))
        layout = (order, (1,) * len(shape), 16, 0)
        if not self.is_tidy:
            layout = (self.dice.pick([order, order, order[::-1]]), layout[1], 1, self.dice.below(2))
        return Tensor(x.name, x.dtype, shape, x.data or "small", *layout)


class Stage:
    """One small kernel. Its parameters have the names of its caller's tensors and sizes."""

    def __init__(self, p, axes):
        self.p, self.dice, self.name = p, p.dice, f"k{len(p.stages)}"
        self.inputs, self.scalars, self.outputs = [], [], []
        self._lines, self._depth, self._names = [f"    grid {', '.join(axes)}".rstrip() + ":"], 2, 0
        p.stages.append(self)

    def line(self, text):
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, head):
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def named(self, value):
        self._names += 1
        self.line(f"v{self._names} = {value}")
        return value._replace(text=f"v{self._names}")

    def assign(self, variable, value):
        """Reusing the name lets a failing program be cut down a line at a time."""
        self.line(f"{variable} = {value}")
        return value._replace(text=variable.text)

    def tile(self, x, index):
        self.inputs += [x] * (x not in self.inputs)
        return f"{x.name}[{index}]"

    def load(self, x, index):
        widened = self.tile(x, index) + f".to({self.p.wide})" * (x.dtype != self.p.wide)
        return Value(widened, x.size, bool(x.data and x.data.sign > 0))

    def store(self, value, shape, index, dtype=None):
        y = self.p.add(Array(f"y{len(self.p.arrays)}", dtype or self.p.dtype(value.size), shape, value.size))
        self.outputs.append(y)
        self.line(f"{y.name}[{index}] = {value}")
        return y

    def number(self, number):
        """A constant, or a scalar that the compiler cannot see."""
        text = repr(float(number))
        if self.dice.chance(25):
            text = f"s{len(self.p.scalars)}"
            self.p.scalars[text] = float(number)
            self.scalars.append(text)
        return Value(text, math.log2(abs(number) or 1), number > 0)

    def factor(self, size):
        low, high = SIZES[self.p.wide]
        return self.number(self.dice.pick([1, 1, 0.7, 1.3]) * 2.0 ** round(min(max(size, low), high)))

    def call(self):
        arguments = [
            *(x.name for x in self.inputs),
            *self.scalars,
            *(f"{y.name}={y.name}" for y in self.outputs),
        ]
        return f"{self.name}({', '.join(arguments)})"

    def __str__(self):
        scalars = (f"{name}: {self.p.wide}" for name in self.scalars)
        parameters = [*map(str, self.inputs), *scalars, *(f"out {y}" for y in self.outputs)]
        return "\n".join([f"kernel {self.name}({', '.join(parameters)}):", *self._lines])


class View(NamedTuple):
    """The piece of a matrix that a stage has at hand."""

    shape: tuple[str, str]
    at: tuple[str, str]  # `i` counts, so tiles lack its axis; `:` and the other names are ranges

    @property
    def index(self):
        return ", ".join(self.at)

    def moved(self, axis, at):
        return self._replace(at=(at, self.at[1]) if axis == 0 else (self.at[0], at))

    def axis(self, axis):
        """Its number in a tile."""
        return 0 if "i" in self.at else axis

    def spread(self, text, axis):
        """Values along one axis, made to broadcast."""
        return str(text) if "i" in self.at else f"{text}[{'None, :' if axis else ':, None'}]"

    def positions(self, axis):
        at = self.at[axis]
        return self.spread({"i": "i", ":": f"arange({self.shape[axis]})"}.get(at, f"{at}.index"), axis)


def tiles(dice, name, dimension, sizes):
    size = dice.pick(sizes)
    return f"{name} in tiles({dimension}{f', size={size}' if size else ''})"
