"""Matrix products of every float type."""

import math

from tests.fuzz.inexact.chains import Chain
from tests.fuzz.inexact.program import SIZES, Stage, Value, View, tiles
from tests.fuzz.inexact.rows import Rows, keep_factor, row_steps

_KINDS = {
    "normal": 10,
    "uniform": 2,
    "spread": 2,
    "scaled rows": 1,
    "near 1": 2,
    "constant rows": 1,
    "opposites": 1,
}


def operand(p, dtype, shape, size):
    dice = p.dice
    recipe = {"digits": dice.pick([None, None, 2]), "has_infinities": dice.chance(4)}
    return p.input(dtype, shape, dice.weighted(_KINDS), size, **recipe)


def _weights(p, dtype, shape, size):
    """A few terms for each sum, at times, so that no other term's rounding hides an error in one."""
    if p.dice.chance(30):
        return p.input(dtype, shape, "sparse", size)
    return operand(p, dtype, shape, size)


def as_type(text, source, dtype):
    return text if source == dtype else f"{text}.to({dtype})"


def product(p, x, w=None, dtype=None, is_plain=False):
    """`x @ w`, stored as `dtype`. Without `w`, a new input stands there."""
    dice, depth = p.dice, x.shape[1]
    is_turned = w.shape[0] != depth if w else dice.chance(30)
    if w is None:
        columns = p.dimension([24, 1, 8, 64, 72] if p.lengths[depth] < 1000 else [8, 1, 16])
        kin = dice.pick(["f8e4m3", "f8e5m2"]) if x.dtype.startswith("f8") else x.dtype
        size = dice.pick([0, -x.size, min(dice.between(*SIZES[kin]), SIZES[p.wide][1] - 8 - x.size)])
        w = _weights(p, kin, (columns, depth) if is_turned else (depth, columns), size)
    shape = x.shape[0], w.shape[0 if is_turned else 1]
    is_whole = dice.chance(25)
    axes = [tiles(dice, "m", shape[0], [None, None, 64]), *[f"n in tiles({shape[1]})"] * (not is_whole)]
    stage, view = Stage(p, axes), View(shape, ("m", ":" if is_whole else "n"))
    narrow = dice.pick(["f32", "tf32", "tf32", "bf16"]) if x.dtype == "f32" and not is_plain else x.dtype

    def term(k):
        left = View(x.shape, ("m", k))
        a, source = Value(stage.tile(x, left.index), x.size), x.dtype
        b = stage.tile(w, f"{view.at[1]}, {k}") + ".T" if is_turned else stage.tile(w, f"{k}, {view.at[1]}")
        if not is_plain and dice.chance(20):
            a, source = Chain(stage, left, stage.load(x, left.index)).grow(1), p.wide
        size = a.size + w.size + math.log2(p.lengths[depth]) / 2
        high, right = as_type(a.text, source, narrow), b if narrow == x.dtype else f"{b}.to({narrow})"
        if narrow == x.dtype or not dice.chance(50):
            return Value(f"{high} @ {right}", size)
        # More digits, from products of the high and the low parts.
        terms = [f"{high} @ {right}", f"({a} - {high}).to({narrow}) @ {right}"]
        terms += [f"{high} @ ({b} - {right}).to({narrow})"] * dice.chance(50)
        return Value(f"({' + '.join(terms)})", size)

    if dice.chance(35) and p.lengths[depth] < 1000:
        total = stage.named(term(":"))
    else:
        has_factor = not is_plain and p.lengths[depth] < 1000 and dice.chance(25)
        total = stage.named(Value(f"zeros([m, {shape[1] if is_whole else 'n'}], {p.wide})"))
        with stage.block(f"for {tiles(dice, 'k', depth, [32] if has_factor else [None, None, 64])}"):
            kept = f"{total} * {keep_factor(stage, -(-p.lengths[depth] // 32))}" if has_factor else total
            step = term("k")
            total = stage.assign(total, step._replace(text=f"{kept} + {step}"))
    if not is_plain:
        chain = Chain(stage, view, total)
        chain.grow(dice.pick([0, 0, 1, 2]))
        total = row_steps(Rows(stage, view, 1), chain, is_whole and dice.chance(60))
    return stage.store(total, shape, view.index, dtype or dice.pick([p.wide, p.dtype(total.size)]))


def alone(p):
    dice = p.dice
    types = {"f32": 6, "bf16": 3, "f16": 3, "f8e4m3": 1, "f8e5m2": 1} if p.wide == "f32" else {"f64": 1}
    dtype, is_deep = dice.weighted(types), dice.chance(8)
    rows = p.dimension([8, 1] if is_deep else [20, 1, 64, 70])
    shape = rows, p.dimension([4096, 4500] if is_deep else [32, 8, 40, 64, 100])
    product(p, operand(p, dtype, shape, dice.pick([0, dice.between(*SIZES[dtype])])))
