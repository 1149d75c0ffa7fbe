"""Statements that make one value from others. Each function of `KINDS` writes one, or nothing."""

import math

from tests.fuzz import accesses
from tests.fuzz.accesses import condition, fits, load, peak_as, positions_in, some_extents, subset
from tests.fuzz.writer import EXACT, WILD, Extent, Value, shape_text
from tilec import dtypes

# A tile's f32 functions are good to a few units of 2⁻²³. The absolute part is for results near 0.
_FUNCTION_TOLERANCE = (2.0**-18, 2.0**-21)
_FUNCTIONS = (
    *("exp({})", "exp2({})", "tanh({})", "sigmoid({})", "erf({})", "sin({})", "cos({})", "{} / 7"),
    *("expm1({})", "sinh({})", "cosh({})", "atan({})", "atan2({}, -2)", "hypot({}, 1.5)", "erfc({})"),
    *(
        "asin({} / 8)",
        "acos({} / 8)",
        "tan({} / 8)",
        "log10(abs({}))",
        "lgamma({})",
        "copysign(0.1, {} + 0.1)",
    ),
    'ptx("ex2.approx.ftz.f32 $0, $1;", {}.to(f32), meaning=exp2)',
    *("sin({}.to(f64))", "lgamma(abs({}).to(f64) + 0.1)", "(abs({}).to(f64) + 0.1) ** 1.3"),
    *("softplus({})", "silu({})", "gelu({})", "exp({}.to(f64))", "log1p(abs({}).to(f64))"),
    *(
        "log(abs({}))",
        "log2(abs({}) + 2)",
        "log1p(abs({}))",
        "sqrt({})",
        "rsqrt(abs({}) + 1)",
        "3 / ({} + 0.125)",
    ),
)


def some_value(w, suits=lambda value: True):
    """Most often one that nothing has used, so that chains grow long."""
    known = list(filter(suits, w.scope.values))
    unused = [value for value in known if value in w.unused]
    if not known:
        return None
    return w.use(unused[-1] if unused and w.dice.chance(75) else w.dice.pick(known))


def any_value(w):
    return some_value(w) or w.use(new_load(w))


def partner(w, value):
    """A value that combines with this one, and the extents of the two together."""

    def joined(other):
        return [*value.extents, *(extent for extent in other.extents if extent not in value.extents)]

    other = some_value(w, lambda other: other is not value and fits(joined(other)))
    if other is None or w.dice.chance(35):
        other = w.use(load(w, subset(w, value.extents), data="wild" if value.peak == WILD else None))
    return other, joined(other)


def cast(value, dtype):
    if value.dtype is dtype:
        return value
    return Value(f"{value.text}.to({dtype})", dtype, value.extents, peak_as(value, dtype))


def tamed(value, limit):
    """With a peak of at most `limit`, which is 4 or more."""
    if value.peak <= limit:
        return value
    if value.dtype.is_float:
        text = f"clip({value.text}, -{min(limit, 8)}, {min(limit, 8)})"
        text = f"round({text})" if value.peak == WILD else text
        return Value(text, value.dtype.wide, value.extents, min(limit, 8))
    return Value(f"({value.text} % 5)", value.dtype.wide, value.extents, 4)


def conformed(value, dtype):
    """Small, and of this type."""
    value = tamed(value, 4)
    if dtype.is_float or dtype in (dtypes.bool_, value.dtype):
        return cast(value, dtype)
    return Value(f"({value.text}.to({dtype}) % 5).to({dtype})", dtype, value.extents, 4)


def _promoted(a, b):
    """The two values, converted where the language would refuse them, and the type of their sum."""
    first, second = a.dtype.wide, b.dtype.wide
    floats = [dtype for dtype in (first, second) if dtype.is_float]
    if floats:
        return a, b, max(floats, key=lambda dtype: dtype.bits)
    if first is second:
        return a, b, first
    if dtypes.u64 in (first, second):
        return cast(a, dtypes.u64), cast(b, dtypes.u64), dtypes.u64
    return a, b, dtypes.i64


def _exact_peak(dtype, peak):
    """An unsigned difference wraps, and so may anything large."""
    return peak if dtype.kind != "unsigned" and peak < 1 << 30 else WILD


def new_load(w):
    if w.readable and w.dice.chance(20):
        return accesses.load_again(w, w.dice.pick(w.readable))
    return load(w, some_extents(w), data="wild" if w.dice.chance(25) else None)


def _source(w):
    dice = w.dice
    sized = [extent for extent in w.scope.extents if extent.kind == "sized"]
    kind = dice.weighted(
        {"positions": 4 * bool(w.scope.extents), "scalar": 2, "full": 1, "range": len(sized)}
    )
    if kind == "positions":
        extent = dice.pick(w.scope.extents)
        text = f"{extent.positions} * {dice.pick([1, 3, -2, 1 << 29, 1 << 40])} - {dice.below(9)}"
        w.let(text, dtypes.i64, [extent], WILD)
    elif kind == "range":
        w.let(
            dice.pick(["len({})", "{}.start", "{}.stop", "{}.number"]).format(sized[0].text),
            dtypes.i64,
            [],
            999,
        )
    elif kind == "scalar":
        dtype = w.any_dtype()
        number = dice.between(0 if dtype.kind == "unsigned" else -3, 4)
        scalar = w.scalar(dtype, number > 0 if dtype is dtypes.bool_ else number)
        w.let(scalar.text, dtype, [], 4)
    elif extents := some_extents(w):
        dtype = w.any_dtype()
        w.let(
            f"full({shape_text(extents)}, {'True' if dtype is dtypes.bool_ else 3}, {dtype})",
            dtype,
            extents,
            3,
        )


def _arithmetic(w):
    a = any_value(w)
    b, extents = partner(w, a)
    a, b, dtype = _promoted(a, b)
    operator = w.dice.pick("+-*")
    if dtype.is_float:
        a, b = (tamed(x, 1024 if operator == "*" else EXACT // 2) for x in (a, b))
    peak = WILD if WILD in (a.peak, b.peak) else a.peak * b.peak if operator == "*" else a.peak + b.peak
    w.let(f"{a.along(extents)} {operator} {b.along(extents)}", dtype, extents, _exact_peak(dtype, peak))


def _as_integer(w, value):
    return value if value.dtype.is_integer else cast(value, w.dice.pick(dtypes.INTEGERS))


def _integer_arithmetic(w):
    dice, a = w.dice, _as_integer(w, any_value(w))
    form = dice.pick(
        ["{} // {}", "{} % {}", "cdiv({}, {})", "{} << {}", "{} >> {}", "{} & {}", "{} | {}", "{} ^ {}"]
    )
    if dice.chance(40):
        numbers = [3, 1, 2, 7, 8, 31, 32, 64, 1000]
        numbers += [-1, -4, -7] * (a.dtype.wide.kind == "signed" and "<<" not in form and ">>" not in form)
        w.let(form.format(a.text, dice.pick(numbers)), a.dtype.wide, a.extents, WILD)
        return
    b, extents = partner(w, a)
    a, b, dtype = _promoted(a, _as_integer(w, b))
    w.let(form.format(a.along(extents), b.along(extents)), dtype, extents, WILD)


def _comparison(w):
    a = any_value(w)
    b, extents = partner(w, a)
    a, b, dtype = _promoted(a, b)
    texts = a.along(extents), b.along(extents)
    if a.dtype is b.dtype is dtypes.bool_:
        w.let(w.dice.pick(["{} & {}", "{} | ~{}", "{} ^ {}"]).format(*texts), dtypes.bool_, extents, 1)
    elif w.dice.chance(40):
        text = f"{w.dice.pick(['maximum', 'minimum'])}({texts[0]}, {texts[1]})"
        w.let(text, dtype, extents, max(a.peak, b.peak))
    else:
        w.let(f" {w.dice.pick(['<', '<=', '>', '>=', '==', '!='])} ".join(texts), dtypes.bool_, extents, 1)


def _selection(w):
    a = any_value(w)
    b, extents = partner(w, a)
    b = cast(b, a.dtype)
    w.let(
        f"where({condition(w, extents)}, {a.along(extents)}, {b.along(extents)})",
        a.dtype,
        extents,
        max(a.peak, b.peak),
    )


def _unary(w):
    dice, a = w.dice, any_value(w)
    dtype = a.dtype.wide
    if dtype.is_float and dice.chance(50):
        # A power of two scales exactly, and the rounding makes integers again.
        a = tamed(a, EXACT) if dice.chance(50) else a
        scale = "" if a.peak == WILD else f" * {dice.pick([0.5, 0.25])}"
        w.let(
            f"{dice.pick(['floor', 'ceil', 'round', 'trunc', 'sign'])}({a.text}{scale})",
            a.dtype.wide,
            a.extents,
            a.peak,
        )
    elif dtype.is_integer and dice.chance(20):
        w.let(f"{dice.pick(['popcount', 'clz', 'sign'])}({a.text})", dtype, a.extents, 64)
    elif dtype.is_float and dice.chance(25):
        w.let(f"{dice.pick(['isnan', 'isinf'])}({a.text})", dtypes.bool_, a.extents, 1)
    else:
        a = tamed(a, EXACT // 4) if dtype.is_float else a
        form = dice.pick(["-{}", "abs({})", "{} + 1", "2 - {}", "{} * 3", "{} * 0", "clip({}, 1, 3)"])
        w.let(form.format(a.text), dtype, a.extents, _exact_peak(dtype, 3 * a.peak + 3))


def _conversion(w):
    a, dtype = any_value(w), w.any_dtype()
    if a.dtype.is_integer and dtype is not dtypes.bool_ and dtype.bits == a.dtype.bits:
        w.let(f"{a.text}.bitcast({dtype})", dtype, a.extents, WILD)
    else:
        w.let(f"{a.text}.to({dtype})", dtype, a.extents, peak_as(a, dtype))


def _along_a_fixed_axis(w, kinds=("sized", "whole", "constant")):
    """A value, one of its axes whose length the tiling cannot change, and its other extents."""
    value = some_value(w, lambda value: any(extent.kind in kinds for extent in value.extents))
    if value is None:
        chosen = [extent for extent in w.scope.extents if extent.kind in kinds] or [Extent.constant(6)]
        extent = w.dice.pick(chosen)
        others = [other for other in some_extents(w, 1) if other is not extent and fits([other, extent])]
        value = w.use(load(w, [*others, extent]))
    axis = w.dice.pick([i for i, extent in enumerate(value.extents) if extent.kind in kinds])
    return value, axis, value.extents[:axis] + value.extents[axis + 1 :]


def _summable(value, axis):
    """The value, tamed so that it adds up exactly, and the peak of the sums."""
    length = max(1, value.extents[axis].longest)
    value = tamed(value, EXACT // length) if value.dtype.is_float else value
    return value, _exact_peak(value.dtype.wide, value.peak * length)


def _reduction(w):
    a, axis, rest = _along_a_fixed_axis(w)
    kind = w.dice.pick(
        ["sum", "sum", "sum", "max", "max", "min", "prod", "argmax", "argmin", "any", "all", "mean"]
    )
    dtype, peak = a.dtype.wide, a.peak if a.dtype.is_float else WILD
    if kind == "mean":
        a = tamed(a, 64)
        mean = Value(f"mean({a.text}, axis={axis})", dtypes.f32, rest, WILD)
        accesses.store(w, mean, dtypes.f32, _FUNCTION_TOLERANCE)
        return
    if kind == "sum":
        a, peak = _summable(a, axis)
    elif kind == "prod" and dtype.is_float:
        a, peak = Value(f"where({a.text} > 0, -1.0, 1.0)", dtypes.f32, a.extents, 1), 1
        dtype = dtypes.f32
    elif kind.startswith("arg"):
        dtype, peak = dtypes.i64, a.extents[axis].longest
    elif kind in ("any", "all"):
        dtype, peak = dtypes.bool_, 1
    w.let(f"{kind}({a.text}, axis={axis})", dtype, rest, peak)


def _scan_or_fold(w):
    dice, (a, axis, rest) = w.dice, _along_a_fixed_axis(w)
    a = cast(a, dtypes.i32) if a.dtype is dtypes.bool_ else a
    reverse, function = dice.chance(40), dice.pick(["cumsum", "larger", "latest", "affine"])
    if function == "cumsum":
        a, peak = _summable(a, axis)
        w.let(f"cumsum({a.text}, axis={axis}, reverse={reverse})", a.dtype.wide, a.extents, peak)
        return
    operand, suffix, peak = a.text, "", a.peak
    if function == "affine":
        a = cast(a, dice.pick([dtypes.i32, dtypes.u64]))
        operand, suffix, peak = f"({a.text} | 1, {a.text})", "[1]", WILD
    if dice.chance(50):
        text, extents = f"scan({function}, {operand}, axis={axis}, reverse={reverse})", a.extents
    else:
        text, extents = f"reduce({function}, {operand}, axis={axis}, init=1)", rest
    w.let(text + suffix, a.dtype.wide, extents, max(peak, 1))


def _sorting(w):
    a, axis, _ = _along_a_fixed_axis(w)
    options = f"{a.text}, axis={axis}, descending={w.dice.chance(50)}"
    if w.dice.chance(50):
        w.let(f"sort({options})", a.dtype, a.extents, a.peak)
    else:
        w.let(f"argsort({options})", dtypes.i64, a.extents, a.extents[axis].longest)


def _indexing(w):
    dice, (a, axis, rest) = w.dice, _along_a_fixed_axis(w)
    own, before = a.extents[axis], ":, " * axis

    def with_axis(extent):
        return [*rest[:axis], extent, *rest[axis:]]

    kind = dice.pick(["element", "slice", "gather", "along", "pad"])
    if kind == "element":
        w.let(f"{a.text}[{before}{positions_in(w, [], own.longest).text}]", a.dtype, rest, a.peak)
    elif kind == "slice":
        low, step, length = dice.below(4), dice.pick([1, 1, 2]), dice.between(1, max(1, own.longest))
        text = f"{a.text}[{before}{low}:{low + step * length}:{step}]"
        w.let(text, a.dtype, with_axis(Extent.constant(length)), a.peak)
    elif kind == "pad" and own.kind == "sized":
        fill = "True" if a.dtype is dtypes.bool_ else 2
        extents = with_axis(Extent.constant(own.longest))
        w.let(f"pad({a.text}, {fill}, axis={axis})", a.dtype, extents, max(a.peak, 2))
    elif kind == "gather":
        new = dice.pick(
            [e for e in [own, *w.scope.extents] if e not in rest and (e is own or fits(with_axis(e)))]
        )
        w.let(
            f"{a.text}[{before}{positions_in(w, [new], own.longest).text}]", a.dtype, with_axis(new), a.peak
        )
    else:
        positions = positions_in(w, a.extents, own.longest)
        w.let(f"take_along_axis({a.text}, {positions.text}, axis={axis})", a.dtype, a.extents, a.peak)


def _reshaping(w):
    dice, (a, axis, rest) = w.dice, _along_a_fixed_axis(w, kinds=("constant",))
    length, other = a.extents[axis].longest, f"({a.text} > 1).to({a.dtype})"
    factor = next((factor for factor in (4, 3, 2) if length % factor == 0), 1)
    forms = {
        f"concat([{a.text}, {other}], axis={axis})": [2 * length],
        f"flip({a.text}, {axis})": [length],
        f"roll({a.text}, {dice.between(-9, 9)}, {axis})": [length],
        f"tril(triu(stack([{a.text}, {other}], axis={axis}), -1), 2)": [2, length],
        f"repeat({a.text}, 3, axis={axis})": [3 * length],
        f"stack([{other}, {a.text}], axis={axis})": [2, length],
        f"reshape({a.text}, {{}})": [length // factor, factor],
    }
    if length <= 16:
        flags = f"array({[dice.chance(50) for _ in range(length)]})[:{', None' * (len(rest) - axis)}]"
        forms[f"where({flags}, {a.text}, {other})"] = [length]
    text = dice.pick(list(forms))
    extents = [*rest[:axis], *map(Extent.constant, forms[text]), *rest[axis:]]
    if fits(extents):
        w.let(text.format(shape_text(extents)), a.dtype, extents, max(a.peak, 1))
    else:
        w.let(a.text, a.dtype, a.extents, a.peak)


def _transposition(w):
    a = any_value(w)
    extents = w.dice.shuffled(a.extents)
    extents += [extent for extent in some_extents(w, 1) if extent not in extents and fits([*extents, extent])]
    w.let(a.spread(extents), a.dtype, extents, a.peak)


def _function(w):
    """Its result is inexact, so it goes straight to a tensor that has a tolerance."""
    a = cast(tamed(any_value(w), 8), dtypes.f32)
    result = Value(f"({w.dice.pick(_FUNCTIONS).format(f'({a.text} * 0.75)')})", dtypes.f32, a.extents, WILD)
    accesses.store(w, result, dtypes.f32, _FUNCTION_TOLERANCE)


def _random(w):
    a = cast(any_value(w), dtypes.i64)
    if math.prod(extent.room for extent in a.extents) <= 512:
        w.let(f"rand({w.dice.below(99)}, abs({a.text} >> 1))", dtypes.f32, a.extents, WILD)


NEED_WHOLE_TILES = (_sorting, _indexing, _reshaping)
KINDS = {
    new_load: 8,
    _source: 4,
    _arithmetic: 10,
    _integer_arithmetic: 7,
    _comparison: 5,
    _selection: 5,
    _unary: 5,
    _conversion: 6,
    _reduction: 10,
    _scan_or_fold: 3,
    _sorting: 2,
    _indexing: 4,
    _reshaping: 2,
    _transposition: 4,
    _function: 2,
    _random: 1,
    lambda w: accesses.update(w, tamed(any_value(w), 64)): 3,
    lambda w: accesses.scatter(w, conformed(any_value(w), dtypes.i32)): 2,
}
