"""Products: alone, summed over a loop, and chained as in attention."""

import contextlib

from tests.fuzz import accesses, grids
from tests.fuzz.accesses import fits, load, subset
from tests.fuzz.case import SMALL
from tests.fuzz.expressions import conformed
from tests.fuzz.writer import WILD, Extent, Value, shape_text
from tilec import dtypes


def operand_type(w):
    weights = {"bf16": 8, "f16": 4, "f32": 2, "tf32": 2, "i8": 2, "u8": 1, "f64": 1, "i32": 1, "i16": 1}
    weights |= dict.fromkeys(("f8e4m3", "f8e5m2"), 1)
    return w.operand_type or dtypes.BY_NAME[w.dice.weighted(weights)]


def operand(w, extents, dtype):
    """The text of a tile with a peak of SMALL: loaded, transposed, gathered, computed, or used before."""
    dice = w.dice
    known = [v for v in w.scope.values if set(v.extents) == set(extents)]
    if known and dice.chance(50):
        return conformed(w.use(dice.pick(known)), dtype).along(extents)
    order = [*extents[:-2], *extents[-2:][::-1]] if dice.chance(35) else extents
    stored = dtypes.f32 if dtype is dtypes.tf32 else dtype if dice.chance(90) else w.any_dtype()
    value = w.use(load(w, order, stored, plainly=dice.chance(75)))
    if dice.chance(15):
        other = w.use(load(w, subset(w, order), dtypes.f32, plainly=True))
        value = Value(f"({value.text}.to(f32) - {other.along(order)})", dtypes.f32, value.extents, 2 * SMALL)
    return conformed(value, dtype).along(extents)


def product(w, left, summed, right, dtype, batch=()):
    """`left` and `right` are lists of one extent, or of none for a vector."""
    is_fp8 = dtype.is_float and dtype.bits == 8
    second = w.dice.pick([dtypes.f8e4m3, dtypes.f8e5m2]) if is_fp8 else dtype
    return f"{operand(w, [*batch, *left, summed], dtype)} @ {operand(w, [*batch, summed, *right], second)}"


def _peak_of_sum(summed):
    return SMALL * SMALL * max(summed.longest, summed.dimension.length)


def small_product(w):
    """Among whatever extents are in scope."""
    dice, dtype = w.dice, operand_type(w)
    fixed = [extent for extent in w.scope.extents if extent.kind != "free"]
    summed = dice.pick([*fixed, Extent.constant(dice.pick([16, 24, 4, 1]))])
    others = [extent for extent in dice.shuffled(w.scope.extents) if extent is not summed]
    left, right, batch = (
        others[i : i + 1] if dice.chance(chance) else [] for i, chance in enumerate((85, 85, 50))
    )
    batch = batch if left and right else []
    shapes = ([*batch, *left, summed], [*batch, summed, *right], [*batch, *left, *right])
    if all(map(fits, shapes)):
        w.let(product(w, left, summed, right, dtype, batch), dtype.wide, shapes[2], _peak_of_sum(summed))


def _rows(w):
    """The axes of a grid that ends with a range of rows."""
    dice = w.dice
    dimension = w.size(grids.any_length(w, dice.pick([140, 140, 300, 40])))
    size = dice.pick([None, None, None, 64, 128, 128, 80, 192, 16, 33])
    if dice.chance(15):
        return grids.ragged(w, dimension, size)
    return [*([grids.counter(w, 2)] if dice.chance(20) else []), grids.tiles(w, dimension, size)]


def _columns(w, axes):
    """An extent for the result's columns, which may be one more axis of the grid."""
    if w.dice.chance(25):
        return grids.fixed_extent(w, [64, 32, 104, 8, 20, 128])
    size = w.dice.pick([None, None, None, 64, 32, 128, 80, 96, 24, 13])
    axes.append(grids.tiles(w, w.size(grids.any_length(w, w.dice.pick([100, 100, 280]))), size))
    return axes[-1][0]


def matmul(w, epilogue, interlude):
    dice, axes, dtype = w.dice, _rows(w), operand_type(w)
    m, n = axes[-1][0], _columns(w, axes)
    inner = axes.pop() if n.is_range and dice.chance(15) else None
    with grids.grid(w, axes), grids.loop(w, *inner) if inner else contextlib.nullcontext():
        w.scope.extents += [n] * (not n.is_range)
        if dice.chance(15):
            k = grids.fixed_extent(w, [64, 32, 24, 100, 16, 128])
            w.let(product(w, [m], k, [n], dtype), dtype.wide, [m, n], _peak_of_sum(k))
        else:
            accumulate(w, m, n, dtype, interlude)
        epilogue()


def accumulate(w, m, n, dtype, interlude):
    """`interlude` writes other statements into the loop."""
    dice, wide = w.dice, dtype.wide
    sums = [w.name("acc") for _ in range(dice.pick([1, 1, 1, 2]))]
    for name in sums:
        start = conformed(w.use(load(w, [m, n])), wide).text if dice.chance(15) else None
        w.line(f"{name} = {start or f'zeros({shape_text([m, n])}, {wide})'}")
    peak = SMALL
    for _ in range(dice.pick([1, 1, 1, 1, 2])):
        dimension = w.size(grids.any_length(w, dice.pick([100, 200, 330])))
        bounds = None
        if dice.chance(10):
            bounds = f"{w.input(dtypes.i32, [], (dice.below(dimension.length + 1),)).name}[()]"
        elif m.kind == "sized" and dice.chance(15):
            bounds = f"minimum({m.text}.stop, {dimension.text})"
        size = dice.pick([None, None, None, 64, 32, 16, 24, 96, 128, 5 if dimension.length < 60 else 48])
        k, header = grids.tiles(w, dimension, size, bounds)
        with grids.loop(w, k, header):
            for name in [*sums, *sums[: dice.chance(15)]]:
                _add_product(w, name, m, k, n, dtype)
                peak += 2 * _peak_of_sum(k)
            if k.kind == "sized" and dice.chance(40):
                _meddle(w, sums, Value(sums[0], wide, (m, n), peak), k)
            if w.scope.repeats < 60 and dice.chance(20):
                interlude()
    for name in sums:
        w.let(name, wide, [m, n], peak)


def _meddle(w, sums, partial, k):
    """What keeps a product from running on into the next iteration."""
    kind = w.dice.pick(["read", "leave", "swap"])
    if kind == "read":
        accesses.store(w, partial)
    elif kind == "swap":
        w.line(f"{', '.join(sums)} = {', '.join(sums[::-1])}")
    else:
        with w.block(f"if {k.text}.number == {w.dice.below(3)}"):
            w.line("break")


def _add_product(w, name, m, k, n, dtype):
    dice = w.dice
    if k.kind == "sized" and dice.chance(12):
        with w.block(f"if {k.text}.number % 3 != 1"):
            w.line(f"{name} += {product(w, [m], k, [n], dtype)}")
        return
    forms = ["{0} += {1}"] * 6 + ["{0} = {1} + {0}", "{0} -= {1}", "{0} += 2 * ({1})"]
    forms += ["{0} = {1} - {0}", "{0} = {1}", "{0} = maximum({0}, {1})"] * (k.kind == "sized")
    if dice.chance(8):
        w.line(f"{name} += ({product(w, [n], k, [m], dtype)}).T")
    elif dice.chance(8):
        w.line(f"{name} += {product(w, [m], k, [n], dtype)} + {product(w, [m], k, [n], dtype)}")
    else:
        w.line(dice.pick(forms).format(name, product(w, [m], k, [n], dtype)))


def chain(w, epilogue, interlude):
    """Scores, a mask, some arithmetic, and a second product. With a softmax the result is inexact."""
    dice, axes = w.dice, _rows(w)
    m, is_softmax = axes[-1][0], dice.chance(40)
    dtype = dice.pick([dtypes.bf16, dtypes.f16]) if is_softmax or dice.chance(70) else operand_type(w)
    depth, width = (grids.fixed_extent(w, [64, 32, 16, 128, 80, 24]) for _ in range(2))
    # An infinity times a weight of 0 is NaN, and which zeros take part depends on the tiling.
    w.has_specials = False
    wide, acc, top, total = dtype.wide, w.name("acc"), w.name("top"), w.name("total")
    with grids.grid(w, axes):
        w.scope.extents.append(width)
        queries = operand(w, [m, depth], dtype)
        w.line(f"{acc} = zeros({shape_text([m, width])}, {wide})")
        w.line(f"{top} = full([{m.text}], {'-1e30' if is_softmax else 0}, {wide})")
        w.line(f"{total} = zeros([{m.text}], {wide})")
        n, header, mask, follows_tiling = _keys(w, m)
        with grids.loop(w, n, header):
            scores = f"{queries} @ {operand(w, [depth, n], dtype)}"
            weights = (_softmax_step if is_softmax else _exact_step)(
                w, scores, mask, n, wide, acc, top, total
            )
            if not is_softmax and not follows_tiling and dice.chance(35):
                w.let(weights, wide, [m, n], SMALL)
                interlude()
            w.line(f"{acc} += {weights}.to({dtype}) @ {operand(w, [n, width], dtype)}")
            if not is_softmax and dice.chance(20):
                w.line(f"{acc} -= {weights}.to({dtype}) @ {operand(w, [n, width], dtype)}")
        if is_softmax:
            # The result is a weighted mean of values within SMALL. Each side rounds the weights, then itself.
            rounding = 2.0 ** (-8 if dtype is dtypes.bf16 else -11)
            mean = Value(f"({acc} / {total}[:, None])", dtypes.f32, (m, width), WILD)
            accesses.store(w, mean, dice.pick([dtype, dtypes.f32]), (2 * rounding, 2 * rounding * SMALL))
            return
        for name, extents in ((total, [m]), (top, [m]), (acc, [m, width])):
            if name is acc or dice.chance(40):
                w.let(name, wide, extents, 2 * _peak_of_sum(n))
        epilogue()


def _keys(w, m):
    """The inner range, its loop's text, a mask or None, and whether the interval follows the tiling."""
    dice, dimension = w.dice, w.size(grids.any_length(w, w.dice.pick([100, 280])))
    kind = dice.pick(["none", "none", "causal", "causal", "window", "random"])
    bounds, window = None, dice.pick([40, 100, 7])
    if kind in ("causal", "window") and dice.chance(70):
        # These bounds follow the tiling, but what they leave out is masked anyway.
        dimension = m.dimension
        bounds = f"maximum({m.text}.start - {window}, 0), " * (kind == "window") + f"{m.text}.stop"
    n, header = grids.tiles(w, dimension, dice.pick([None, None, None, 64, 32, 128, 80, 24]), bounds)
    if bounds and m.kind == "free":
        n = Extent("free", n.text, n.dimension, n.dimension.length)
    rows, columns = f"{m.positions}[:, None]", f"{n.positions}[None, :]"
    masks = {
        "none": None,
        "causal": f"{rows} >= {columns}",
        "window": f"({columns} <= {rows}) & ({rows} - {columns} < {window})",
        "random": f"({rows} + {columns}) % 5 != 2",
    }
    return n, header, masks[kind], bounds is not None and m.kind == "free"


def _softmax_step(w, scores, mask, n, wide, acc, top, total):
    s, new_top, p, keep = (w.name(prefix) for prefix in ("scores", "top", "weights", "keep"))
    scale = w.dice.pick(["* 0.03125", "/ 24", f"* ({w.scalar(dtypes.f32, 1).text} * 0.0625)"])
    w.line(f"{s} = {scores} {scale}")
    if mask:
        w.line(f"{s} = where({mask}, {s}, -inf)")
    w.line(f"{new_top} = maximum({top}, max({s}, axis=1))")
    w.line(f"{p} = exp({s} - {new_top}[:, None])")
    w.line(f"{keep} = exp({top} - {new_top})")
    w.line(f"{total} = {total} * {keep} + sum({p}, axis=1)")
    w.line(f"{acc} = {acc} * {keep}[:, None]")
    w.line(f"{top} = {new_top}")
    return p


def _exact_step(w, scores, mask, n, wide, acc, top, total):
    p = w.name("weights")
    w.line(f"{p} = clip({scores}{w.dice.pick(['', ' + 1'])}, 0, {SMALL})")
    if mask:
        w.line(f"{p} = where({mask}, {p}, 0)")
    w.line(f"{top} = maximum({top}, max({p}, axis=1))")
    w.line(f"{total} += sum({p}, axis=1)")
    if n.kind == "sized" and w.dice.chance(50):
        w.line(f"{acc} = {acc} * where({total} > 30, -1, 1).to({wide})[:, None]")
    return p
