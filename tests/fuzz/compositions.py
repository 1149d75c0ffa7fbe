"""Kernels that call small kernels, each written in a style of its own, for `fuse-stages` to join.

Numbers stay small integers, so fused and unfused agree exactly. Attention is inexact, and ends a program.
"""

from functools import partial
from typing import NamedTuple

from tests.fuzz.case import Case, Tensor

_LENGTHS = [5, 1, 0, 12, 33, 40, 70]
_WRAP = 16  # what is stored is clipped to this, which every type holds


class Array(NamedTuple):
    name: str
    dtype: str
    shape: tuple[str, ...]  # two sizes, after the batch's
    is_written: bool = True


class Grid:
    """A random way to walk some axes. `at` is each one's index, and `kept` are those that tiles have."""

    def __init__(self, dice, axes, whole=(), ranges=()):
        self.at, self.kept, self.positions, heads = {}, [], {}, []
        for axis, size in axes.items():
            styles = {"tiles": 5, "sized": 2} | ({} if axis in ranges else {"range": 2, "whole": 1})
            style = "whole" if axis in whole else dice.weighted(styles)
            if ranges and axis not in (*ranges, *whole):
                style = "range"
            self.at[axis] = ":" if style == "whole" else axis
            self.positions[axis] = {"whole": f"arange({size})", "range": axis}.get(style, f"{axis}.index")
            self.kept += [axis] * (style != "range")
            sized = f"tiles({size}, size={dice.pick([32, 64] if ranges else [8, 32, 3])})"
            head = {"tiles": f"tiles({size})", "sized": sized, "range": f"range({size})"}.get(style)
            heads += [f"{axis} in {head}"] * bool(head)
        heads = dice.shuffled(heads) if dice.chance(30) else heads
        looped = heads.pop() if heads and dice.chance(12) else None
        self.head = f"grid {', '.join(heads)}".strip() + ":" + f"\n        for {looped}:" * bool(looped)

    def index(self, axes, **others):
        return ", ".join((self.at | others)[axis] for axis in axes)

    def spread(self, text, axes):
        """A value over some of the axes, in their order, made to broadcast."""
        if not set(axes) & set(self.kept):
            return text
        return f"({text})[{', '.join(':' if axis in axes else 'None' for axis in self.kept)}]"

    def position(self, axis):
        return self.spread(self.positions[axis], [axis])

    def swapped(self, text):
        if not {"m", "n"} <= set(self.kept):
            return text
        order = [*range(len(self.kept) - 2), len(self.kept) - 1, len(self.kept) - 2]
        return f"transpose({text}, {order})"


class Composer:
    def __init__(self, dice, numbers=None):
        self.dice, self.kernels, self.calls, self.parameters, self.tensors = dice, [], [], [], []
        self.numbers = numbers or {name: dice.pick(_LENGTHS) for name in "PQR"}
        self.batch = {name.lower(): name for name in "AB"[: dice.weighted({0: 3, 1: 2, 2: 1})]}
        self.numbers |= {name: dice.between(1, 2) for name in self.batch.values()}
        self.axes = {**self.batch, "m": "M", "n": "N"}
        self.arrays, self.types = [], ["f32", "bf16", "bf16", "f16"]

    def declared(self, dtype, shape):
        return f"{dtype}[{', '.join([*self.batch.values(), *shape])}]"

    def argument(self, role, dtype, shape, tolerance=(0, 0)):
        name = f"{'x' if not role else 'y'}{len(self.tensors)}"
        lengths = tuple(self.numbers[size] for size in (*self.batch.values(), *shape))
        layout = tuple(range(len(lengths))), (1,) * len(lengths), self.dice.pick([16, 16, 1])
        self.tensors.append(Tensor(name, dtype, lengths, "small", *layout, tolerance=tolerance))
        self.parameters.append(f"{role}{name}: {self.declared(dtype, shape)}")
        return Array(name, dtype, shape, is_written=bool(role))

    def operand(self, shape, dtype=None):
        """Mostly something that a stage made."""
        made = [x for x in self.arrays if x.shape == shape and dtype in (None, x.dtype)]
        if not made or self.dice.chance(20):
            made = [self.argument("", dtype or self.dice.pick(["f32", "bf16", "i8"]), shape)]
            self.arrays.insert(0, made[0])
        return self.dice.pick(made[::-1])

    def latest(self):
        matrices = [x for x in self.arrays if len(x.shape) == 2]
        return self.dice.pick(matrices[-1:] * 3 + matrices) if matrices else self.operand(("P", "Q"))

    def call(self, inputs, shape, lines, dtype=None, into=None, role="out"):
        """`inputs` maps the new kernel's parameters to arrays and its own names for their sizes."""
        dice, name = self.dice, f"k{len(self.kernels)}"
        sizes = {own: size for x, names in inputs.values() for own, size in zip(names, x.shape)}
        if into is not None:
            sizes |= dict(zip(shape, into.shape))
        dtype = into.dtype if into else dtype or dice.pick(self.types)
        result = into or Array(f"t{len(self.kernels)}", dtype, tuple(sizes[own] for own in shape))
        if into is None and dice.chance(15):
            result = self.argument(dice.pick(["out ", "inout "]), dtype, result.shape)
        elif into is None:
            fill = " = 3" * dice.chance(15)
            self.calls.append(f"temp {result.name}: {self.declared(dtype, result.shape)}{fill}")
        declared = [f"{own}: {self.declared(x.dtype, names)}" for own, (x, names) in inputs.items()]
        head = f"kernel {name}({', '.join([*declared, f'{role} y: {self.declared(dtype, shape)}'])}):"
        indent = "    " * (1 + lines[0].count("\n"))
        self.kernels.append("\n    ".join([head, lines[0], *(indent + line for line in lines[1:])]))
        self.calls.append(f"{name}({', '.join([*(x.name for x, _ in inputs.values()), f'y={result.name}'])})")
        self.arrays += [result] * (into is None)
        return result

    def stored(self, text):
        return f"clip({text}, -{_WRAP}, {_WRAP})"


def _elementwise(c, x):
    dice, g = c.dice, Grid(c.dice, c.axes)
    inputs, own = {"x": (x, "MN")}, f"x[{g.index(c.axes)}]"
    match dice.pick(["other", "other", "row", "column", "position", "alone", "turned", "neighbour"]):
        case "other":
            inputs["z"], other = (c.operand(x.shape), "MN"), f"z[{g.index(c.axes)}]"
        case "turned":
            inputs["z"] = c.operand(x.shape[::-1]), "NM"
            other = g.swapped(f"z[{g.index([*c.batch, 'n', 'm'])}]")
        case "row" | "column" as kind:
            axis = "m" if kind == "column" else "n"
            inputs["z"] = c.operand((x.shape[axis == "n"],)), axis.upper()
            other = g.spread(f"z[{g.index([*c.batch, axis])}]", [*c.batch, axis])
        case "position":
            other = f"({g.position('m')} % 3 - {g.position('n')} % 5)"
        case "neighbour" if g.at["n"] != ":":
            other = f"x[{g.index(c.axes, n='n + 1')}]"
        case _:
            other = "2"
    form = dice.pick(["{} + {}", "{} * {}", "maximum({}, {})", "where({0} > {1}, {0}, -1)"])
    target = f"y[{g.index(c.axes)}]"
    lines = [f"{target} = {c.stored(form.format(own, other))}"]
    if dice.chance(15):
        lines = ["if M % 2 == 0:", f"    {lines[0]}", "else:", f"    {target} = {own}"]
    c.call(inputs, "MN", [g.head, *lines])


def _transpose(c, x):
    g = Grid(c.dice, c.axes)
    line = f"y[{g.index([*c.batch, 'n', 'm'])}] = {g.swapped(f'x[{g.index(c.axes)}]')}"
    return c.call({"x": (x, "MN")}, "NM", [g.head, line], x.dtype)


def _update(c, x):
    """Overwrites something that earlier stages may have read."""
    targets = [y for y in c.arrays if y.shape == x.shape and y.is_written and y != x]
    if not targets:
        return _elementwise(c, x)
    g = Grid(c.dice, c.axes)
    own, old = f"x[{g.index(c.axes)}]", f"y[{g.index(c.axes)}]"
    line = c.dice.pick(
        [f"{old} = {c.stored(f'{old} + {own}')}", f"{old} = {own}", f"store({old}, {own}, where={own} > 0)"]
    )
    lines = ["if N % 2 == 0:", f"    {line}"] if c.dice.chance(20) else [line]
    return c.call({"x": (x, "MN")}, "MN", [g.head, *lines], into=c.dice.pick(targets), role="inout")


def _sum_in_memory(c, x):
    """Into a filled temp, a trip at a time."""
    g, total = Grid(c.dice, c.axes), Array(f"t{len(c.kernels)}", "f32", x.shape)
    c.calls.append(f"temp {total.name}: {c.declared('f32', x.shape)} = 1")
    own, old = f"x[{g.index(c.axes)}]", f"y[{g.index(c.axes)}]"
    lines = [g.head, "for j in range(M % 3):", f"    {old} = {c.stored(f'{old} + {own} - j')}"]
    c.arrays.append(c.call({"x": (x, "MN")}, "MN", lines, into=total, role="inout"))


def _along_an_axis(c, x, kinds=("total", "rows", "rows", "loop", "scan", "sort")):
    dice, axis = c.dice, c.dice.pick(["n", "n", "n", "m"])
    g, size = Grid(dice, c.axes, whole=[axis]), axis.upper()
    along, others = g.kept.index(axis), [own for own in c.axes if own != axis]
    row, piece = f"x[{g.index(c.axes)}]", f"x[{g.index(c.axes, **{axis: 'j'})}]"
    loop = f"for j in tiles({size}{dice.pick(['', ', size=8'])}):"
    if dice.chance(35) and ":" not in g.index(others):
        shape = ", ".join(own for own in g.kept if own != axis)
        lines = [f"s = zeros([{shape}], f32)", loop, f"    s += sum({piece}.to(f32), axis={along})"]
    else:
        lines = [f"s = {dice.pick(['sum', 'max', 'argmax'])}({row}.to(f32), axis={along})"]
    total = g.spread(c.stored("s"), others)
    match dice.pick(kinds):
        case "total":
            return c.call(
                {"x": (x, "MN")},
                others[-1].upper(),
                [g.head, *lines, f"y[{g.index(others)}] = {c.stored('s')}"],
            )
        case "loop":
            lines += [loop, f"    y[{g.index(c.axes, **{axis: 'j'})}] = {c.stored(f'{piece} - {total}')}"]
        case kind:
            row = {"scan": f"cumsum({row}, axis={along})", "sort": f"sort({row}, axis={along})"}.get(
                kind, row
            )
            lines.append(f"y[{g.index(c.axes)}] = {c.stored(f'{row} - {total}')}")
    return c.call({"x": (x, "MN")}, "MN", [g.head, *lines])


def _vector(c, x):
    """An elementwise step on a vector that a later stage may broadcast."""
    axes, source = {**c.batch, "n": "N"}, c.operand((c.dice.pick(x.shape),))
    g = Grid(c.dice, axes)
    c.call(
        {"x": (source, "N")}, "N", [g.head, f"y[{g.index(axes)}] = {c.stored(f'x[{g.index(axes)}] * 2 - 1')}"]
    )


def _product(c, x, w=None, finish=None, **options):
    dice = c.dice
    if x.dtype == "i8":
        return _elementwise(c, x)
    w = w or c.operand((x.shape[1], dice.pick("PQR")), x.dtype)
    whole = ["n"] * dice.chance(15)
    g = Grid(dice, c.axes, whole, ranges=[axis for axis in "mn" if axis not in whole])

    def term(k):
        return f"x[{g.index([*c.batch, 'm', 'k'], k=k)}] @ w[{g.index([*c.batch, 'k', 'n'], k=k)}]"

    lines = [f"acc = {term(':')}"]
    if dice.chance(70):
        loop = f"for k in tiles(K{dice.pick(['', '', ', size=32'])}):"
        lines = [f"acc = zeros([m, {'N' if whole else 'n'}], f32)", loop, f"    acc += {term('k')}"]
    lines.append(f"y[{g.index(c.axes)}] = {finish or c.stored('acc')}")
    return c.call({"x": (x, "MK"), "w": (w, "KN")}, "MN", [g.head, *lines], **options)


def _siblings(c, x):
    if first := _product(c, x):
        _product(c, x, c.operand((x.shape[1], first.shape[1]), x.dtype))


def _softmax(c, x, dtype):
    dice, g = c.dice, Grid(c.dice, c.axes, whole=["n"])
    along, others = g.kept.index("n"), [axis for axis in c.axes if axis != "n"]
    row, piece = f"x[{g.index(c.axes)}]", f"x[{g.index(c.axes, n='j')}]"
    if dice.chance(50) or ":" in g.index(others):
        lines = [f"e = exp({row} - max({row}, axis={along}, keepdims=True))"]
        total = f"sum(e, axis={along}, keepdims=True)"
        lines.append(f"y[{g.index(c.axes)}] = " + dice.pick([f"e / {total}", f"(1 / {total}) * e"]))
    else:
        shape, loop = ", ".join(g.kept[:-1]), f"for j in tiles(N{dice.pick(['', ', size=8'])}):"
        new, top, total = (g.spread(name, others) for name in ("new", "top", "total"))
        lines = [
            f"top, total = full([{shape}], -1e30, f32), zeros([{shape}], f32)",
            loop,
            f"    new = maximum(top, max({piece}, axis={along}))",
            f"    total = total * exp(top - new) + sum(exp({piece} - {new}), axis={along})",
            "    top = new",
            loop,
            f"    y[{g.index(c.axes, n='j')}] = exp({piece} - {top}) / {total}",
        ]
    return _exactly_a_temp(
        c, lambda **options: c.call({"x": (x, "MN")}, "MN", [g.head, *lines], **options), dtype, x.shape
    )


def _exactly_a_temp(c, call, dtype, shape):
    """For an inexact result, which must not be an argument that is compared exactly."""
    result = Array(f"t{len(c.kernels)}", dtype, shape)
    c.calls.append(f"temp {result.name}: {c.declared(dtype, shape)}{' = 0' * c.dice.chance(15)}")
    return call(into=result)


def _causal(dice, row, key):
    return f"{row} - {dice.pick([0, 2])} >= {key}"


def _linear_mask(dice, row, key, depth=2):
    if depth and dice.chance(40):
        sides = [_linear_mask(dice, row, key, depth - 1) for _ in "ab"]
        return dice.pick(["({}) & ({})", "({}) | ({})", "~(({}) | ({}))"]).format(*sides)
    left = dice.pick(
        [f"{row} - {key}", f"{key} - {row}", f"2 * {key} - {row}", f"{row} * 3 - {key} * 2", key]
    )
    right = dice.pick([0, 1, -20, 17, "N - M", "M % 7"])
    return f"{left} + 0 * {row} {dice.pick(['<', '<=', '>', '>='])} {right}"


def _attention(c, mask=_causal):
    """The scores are integers below 256, times a power of two, so that their rounding is exact."""
    dice, dtype = c.dice, c.dice.pick(["bf16", "f16", "f32"])
    rows, depth, keys, width = (dice.pick("PQR") for _ in range(4))
    q = c.operand((rows, depth), dtype)
    k = _transpose(c, c.operand((keys, depth), dtype)) if dice.chance(40) else c.operand((depth, keys), dtype)
    scores = _product(c, q, k)
    for _ in range(dice.between(0, 2)):
        g = Grid(dice, c.axes)
        own = f"x[{g.index(c.axes)}]"
        masked = f"where({mask(dice, g.position('m'), g.position('n'))}, {own}, -inf)"
        line = f"y[{g.index(c.axes)}] = {dice.pick([masked, f'{own} * 0.25'])}"
        scores = c.call({"x": (scores, "MN")}, "MN", [g.head, line])
    weights, values = _softmax(c, scores, dtype), c.operand((keys, width), dtype)
    result = c.argument("out ", "f32", (rows, width), tolerance=(0, 2**-8 * 2 * _WRAP))
    _product(c, weights, values, finish="acc", into=result)


def _slices(c, x):
    """One or two, at offsets that may leave it."""
    dice, z = c.dice, c.operand((c.dice.pick([x.shape[1], "H", "H"]),))
    g = Grid(dice, c.axes, ranges="mn" if dice.chance(60) else ())

    def taken(columns):
        offsets = {"m": (dice.pick([0, 0, 0, 1, -2]), "M"), "n": (columns, "N")}
        at = {
            axis: f"{by} : {by} + {size}" if g.at[axis] == ":" else f"{axis} + {by}"
            for axis, (by, size) in offsets.items()
            if not (g.at[axis] == ":" and by in (-2, -8))
        }
        own = f"x[{g.index(c.axes, **{'n': ':N' if g.at['n'] == ':' else 'n'} | at)}]"
        return dice.pick([own, own, f"load({own}, fill=3)"])

    value = dice.pick([f"{taken(0)} - {taken('N')}", taken(dice.pick([0, 8, 3, -8, "N"]))])
    line = f"y[{g.index(c.axes)}] = {c.stored(value)}"
    return c.call({"x": (x, "MW"), "z": (z, "N")}, "MN", [g.head, line])


def _packed(c, x):
    """Through a temp of the kernel's own, which both of its grids address by the same offsets."""
    dice, grids = c.dice, [Grid(c.dice, c.axes, ranges="mn") for _ in "ab"]
    axis, apart = dice.pick("mn"), dice.pick(["{}", "{}", "({} - 1)"])
    size = axis.upper()
    temp = f"temp t: {c.declared('f32', [f'2 * {own}' if own == size else own for own in 'MN'])}"

    def part(g, i):
        return f"t[{g.index(c.axes, **{axis: f'{axis} + {i} * {apart.format(size)}'})}]"

    first, second = grids
    own, indent = f"x[{first.index(c.axes)}]", "\n" + "    " * (2 + first.head.count("\n"))
    stores = [f"{first.head}{indent}{part(first, i)} = {own} * {i + 1}" for i in (0, 1)]
    head = "\n    ".join([temp, *stores, ""])
    line = f"y[{second.index(c.axes)}] = {c.stored(f'{part(second, 0)} + {part(second, 1)}')}"
    result = c.call({"x": (x, "MN")}, "MN", [second.head, line])
    c.kernels[-1] = c.kernels[-1].replace("grid", f"{head}grid", 1)
    return result


_STEPS = {
    _elementwise: 8,
    _along_an_axis: 4,
    _product: 3,
    _transpose: 2,
    _update: 2,
    _vector: 1,
    _sum_in_memory: 1,
    _siblings: 1,
}


def compose(dice):
    c = Composer(dice)
    has_attention = dice.chance(25)
    for _ in range(dice.between(0, 2) if has_attention else dice.between(2, 6)):
        dice.weighted(_STEPS)(c, c.latest())
    if has_attention:
        _attention(c)
    return _case(c)


def decoder(dice):
    """Few rows and aligned widths: norms before products, slices of their results, and masked attention."""
    widths = {name: dice.pick([64, 16, 80, 128]) for name in "QR"}
    c = Composer(dice, {"P": dice.pick([1, 1, 1, 12, 70]), **widths, "H": widths["Q"] // 2})
    if dice.chance(30):
        _attention(c, _linear_mask)
        return _case(c)
    x = c.operand(("P", dice.pick("QR")), "bf16")
    c.types, norm = ["bf16"] * 3 + ["f16"], partial(_along_an_axis, kinds=("rows", "rows", "loop"))
    for step, chance in ((norm, 70), (_product, 70), (_slices, 70), (_packed, 20), (_product, 25)):
        result = step(c, x) if dice.chance(chance) or (step is _slices and not c.calls) else None
        x = result if result and len(result.shape) == 2 else x
    return _case(c, ["sm_90a"] * 4 + ["sm_80"])


def _case(c, targets=("sm_90a", "sm_80")):
    dice = c.dice
    for x in (x for x in list(c.arrays) if x.name.startswith("t")):
        if sum(f"({x.name}," in call or f" {x.name}," in call for call in c.calls) == 0:
            axes = {**c.batch, **dict(zip("mn", "MN"[: len(x.shape)]))}
            g, sizes = Grid(dice, axes), "MN"[: len(x.shape)]
            line = f"y[{g.index(axes)}] = x[{g.index(axes)}]"
            c.call({"x": (x, sizes)}, sizes, [g.head, line], into=c.argument("out ", x.dtype, x.shape))
    head = "kernel fuzzed(\n" + "".join(f"    {parameter},\n" for parameter in c.parameters) + "):"
    source = "\n\n".join([*c.kernels, "\n    ".join([head, *c.calls])]) + "\n"
    used = {name: length for name, length in c.numbers.items() if name in head}
    return Case(source, tuple(c.tensors), used, dice.below(1000), dice.pick(targets), None, ())
