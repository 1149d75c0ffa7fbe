"""Chains of elementwise steps. Each step takes the chain, and gives the next value of its variable."""

from tests.fuzz.inexact.program import FILLS, Stage, Value, View, tiles


class Chain:
    def __init__(self, stage, view, start):
        self.stage, self.view, self.start, self.p, self.dice = stage, view, start, stage.p, stage.dice
        self.v = stage.named(start)

    def put(self, value):
        self.v = self.stage.assign(self.v, value)

    def grow(self, count, more=None):
        steps = _ARITHMETIC | (_FUNCTIONS if self.p.wide == "f32" else {}) | (more or {})
        for _ in range(count):
            self.put(self.dice.weighted(steps)(self))
        return self.v

    def operand(self, size):
        """Something that broadcasts to the chain's tile, mostly of about this size."""
        p, stage, view = self.p, self.stage, self.view
        match self.dice.weighted({"number": 4, "new": 4, "vector": 2, "start": 1, "earlier": 1}):
            case "number":
                return stage.factor(size + self.dice.between(-3, 3))
            case "vector":
                axis = self.dice.below(2)
                vector = stage.load(p.any_input((view.shape[axis],), size, False), view.at[axis])
                return vector._replace(text=view.spread(vector, axis))
            case "earlier" if earlier := [
                x for x in p.arrays if x.shape == view.shape and x not in stage.outputs
            ]:
                return stage.load(self.dice.pick(earlier), view.index)
            case "start":
                return self.start
        return stage.load(p.any_input(view.shape, size, self.dice.chance(70)), view.index)

    def moderate(self, size):
        """The variable, mostly brought to about this size."""
        v = self.v
        if abs(v.size - size) > 3 and self.dice.chance(85):
            factor = self.stage.factor(size - v.size)
            self.put(Value(f"{v} * {factor}", v.size + factor.size, v.is_positive))
        return self.v

    def positive(self):
        v = self.v
        return v.text if v.is_positive or self.dice.chance(8) else f"abs({v})"


def _sum(c):
    v, other = c.v, c.operand(c.v.size)
    form = c.dice.pick(
        ["{} + {}", "{} - {}", "{1} - {0}", "({0} + {1}) - {1}", "maximum({}, {})", "minimum({}, {})"]
    )
    return Value(form.format(v, other), max(v.size, other.size))


def _product(c):
    v, other = c.v, c.operand(c.dice.pick([0, 0, -c.v.size, c.dice.between(-30, 30)]))
    form, size = c.dice.pick(
        [
            ("{} * {}", v.size + other.size),
            ("{} / {}", v.size - other.size),
            ("{1} / {0}", other.size - v.size),
        ]
    )
    return Value(form.format(v, other), size, v.is_positive and other.is_positive)


def _multiply_add(c):
    v, factor = c.v, c.operand(0)
    addend = c.operand(v.size + factor.size)
    form = c.dice.pick(["{} * {} + {}", "{} * {} - {}", "{2} - {0} * {1}", "({0} + {2}) * {1}"])
    return Value(form.format(v, factor, addend), max(v.size + factor.size, addend.size))


def _equal_operands(c):
    """Terms that cancel only if both are computed alike."""
    x = c.p.any_input(c.view.shape, c.dice.between(-10, 10), False)
    a, b = (c.stage.load(y, c.view.index) for y in (x, c.p.twin(x)))
    form = c.dice.pick(
        ["{0} * {0}", "{0} * {1}", "{0} * 0.1", "{0} / 3", "({0} * {1} + {0})", "sqrt(abs({0}))"]
    )
    first, second = form.format(a, c.v), form.format(b, c.v)
    ending = c.dice.pick(["sqrt({} - {})", "({} - {})", f"({{}} == {{}}).to({c.p.wide})", "floor({} - {})"])
    return Value(f"{c.v} * {ending.format(first, second)}" + f" + {c.v}" * c.dice.chance(50), c.v.size)


def _root(c):
    return Value(f"sqrt({c.positive()})", c.v.size / 2, True)


def _whole_power(c):
    exponent, v = c.dice.pick([2, 3, -1, -2, 7]), c.moderate(0) if abs(c.v.size) > 15 else c.v
    return Value(f"{v} ** {exponent}", v.size * exponent, exponent % 2 == 0)


def _choice(c):
    v, other = c.v, c.operand(c.v.size)
    forms = [
        "where({0} > {1}, {0}, {1} * 0.5)",
        "where({0} <= {1}, -{0}, {0})",
        "clip({0}, -abs({1}), abs({1}))",
    ]
    return Value(c.dice.pick([*forms, "where(isinf({0}) | isnan({0}), {1}, {0})"]).format(v, other), v.size)


def mask(c):
    """Some patterns leave a row with nothing, or with nothing in its first tile."""
    rows, columns = c.view.positions(0), c.view.positions(1)
    patterns = [f"{rows} >= {columns}", f"{rows} > {columns}", f"({rows} + {columns}) % 3 > 0"]
    patterns += [f"{columns} >= {rows} * 9", f"{columns} < {rows} % 3 * 40"]
    kept, fill = c.dice.pick(patterns), c.dice.pick(FILLS)
    form = c.dice.pick(["where({}, {}, {})", "where({}, {}, {})", "{1} + where({0}, 0.0, {2})"])
    return Value(form.format(kept, c.v, fill), c.v.size)


def _step(c, v):
    """What shows the last bit of a value that should be whole."""
    forms = [
        "floor({})",
        "ceil({})",
        "round({} + 0.5)",
        "{}.to(i32).to(W)",
        "{}.to(i64).to(W)",
        "{} // 1",
        "{} % 1",
    ]
    forms += ["({0} == round({0})).to(W)", "({0} >= round({0})).to(W)", "where({0} < round({0}), -1, {0})"]
    return Value(c.dice.pick(forms).replace("W", c.p.wide).format(v), max(v.size, 0))


def _stepped(c):
    v = c.moderate(c.dice.pick([2, 6, 20]))
    return _step(c, v) if c.dice.chance(70) else Value(f"{v} {c.dice.pick(['//', '%'])} {c.operand(1)}", 1)


def _exact_result(c):
    """A quotient, root, power or logarithm whose true value is representable."""
    dice, stage = c.dice, c.stage

    def whole(kind):
        return stage.load(c.p.input(dice.pick([c.p.wide, c.p.dtype(8)]), c.view.shape, kind), c.view.index)

    forms = [("{0} * 7 / {0}", "whole"), ("{0} * {1} / {1}", "whole"), ("{0} * {1} / {0}", "whole")]
    forms += [("sqrt({0} * {0})", "whole"), ("({0} * {0}) ** 0.5", "whole"), ("{0} / {0}", "any magnitude")]
    if c.p.wide == "f32":
        forms += [("log2({})", "powers"), ("log2(2 ** {})", "small whole"), ("log2(exp2({}))", "small whole")]
        forms += [
            ("10 ** abs({})", "small whole"),
            ("{0} ** (abs({1}) % 4)", "whole"),
            ("{1} ** {0}", "small whole"),
        ]
    form, kind = dice.pick(forms)
    other = whole(kind) if "{1}" in form and dice.chance(60) else stage.number(dice.pick([3, 7, 10, 49]))
    exact = stage.named(Value(form.format(whole(kind), other), 5))
    stepped = _step(c, exact) if dice.chance(85) else exact
    return Value(f"({stepped}) * {c.v}", c.v.size + 5)


def _exponential(c):
    v = c.moderate(c.dice.pick([0, 2, 5]))
    forms = ["exp({})", "exp(-{})", "exp2({})", "exp(-{0} * {0})", "1.0001 ** ({} * 1000)", "10 ** {}"]
    return Value(c.dice.pick(forms).format(v), 2, True)


def _saturating(c):
    v = c.moderate(c.dice.pick([0, 2, -10])) if c.dice.chance(70) else c.v
    form, size = c.dice.pick(
        [
            *((f"{name}({{}})", min(v.size, 0)) for name in ("tanh", "erf", "sin")),
            *((f"{name}({{}})", 0) for name in ("sigmoid", "cos")),
            ("{0} * sigmoid({0})", v.size),
            ("{0} / (1 + exp(-{0}))", v.size),
            ("{0} * (1 + erf({0} * 0.7071)) / 2", v.size),
            ("log1p(exp({}))", max(v.size, 0)),
            *((f"{name}({{}})", v.size) for name in ("silu", "gelu")),
            *((f"{name}({{}})", 0) for name in ("erfc", "atan")),
        ]
    )
    return Value(form.format(v), size)


def _logarithm(c):
    name = c.dice.pick(["log", "log2", "log1p"])
    return Value(f"{name}({c.positive()})", min(c.v.size, 2) if name == "log1p" else 2)


def _power(c):
    exponent = c.dice.pick([-0.5, 1.5, 1 / 3, -0.75, None, None])
    if exponent is None:
        c.moderate(0)
        return Value(f"{c.positive()} ** {c.operand(0)}", 0, True)
    text = f"rsqrt({c.positive()})" if exponent == -0.5 else f"{c.positive()} ** {c.stage.number(exponent)}"
    return Value(text, c.v.size * exponent, True)


def _rounding(c):
    v, dtype = c.v, c.dice.pick([c.p.dtype(c.v.size), "bf16", "f16", "tf32"])
    rounded = f"{v}.to({dtype}).to(f32)"
    return v._replace(text=rounded) if c.dice.chance(70) else Value(f"{v} - {rounded}", v.size - 10)


_ARITHMETIC = {
    _sum: 5,
    _product: 6,
    _multiply_add: 4,
    _equal_operands: 2,
    _root: 2,
    _whole_power: 1,
    _choice: 2,
    mask: 1,
    _stepped: 2,
    _exact_result: 3,
}
_FUNCTIONS = {_exponential: 4, _saturating: 6, _logarithm: 3, _power: 3, _rounding: 3}


def any_walk(p, shape):
    """A stage that visits every element, and its view."""
    dice = p.dice
    rows = dice.pick([tiles(dice, "m", shape[0], [None, None, 8]), f"i in range({shape[0]})"])
    columns = [tiles(dice, "n", shape[1], [None, None, 32])] * dice.chance(75)
    return Stage(p, [rows, *columns]), View(shape, (rows[0], "n" if columns else ":"))


def elementwise(p, x, steps=(1, 2)):
    stage, view = any_walk(p, x.shape)
    chain = Chain(stage, view, stage.load(x, view.index))
    for _ in range(p.dice.between(*steps) - 1):
        chain.grow(1)
        if p.dice.chance(30):  # a later step may blur this one's error
            stage.store(chain.v, x.shape, view.index)
    return stage.store(chain.grow(1), x.shape, view.index)
