"""Stages that reduce or scan an axis: whole, or a tile at a time."""

import math

from tests.fuzz.inexact.chains import Chain
from tests.fuzz.inexact.program import FILLS, Stage, Value, View, tiles

_FUNCTIONS = {
    "affine": "fn affine(a, b):\n    return a[0] * b[0], a[1] * b[0] + b[1]",
    "larger": "fn larger(a, b):\n    return maximum(a, b)",
    "plus": "fn plus(a, b):\n    return a + b",
}


class Rows:
    """A stage's way along one axis of a matrix."""

    def __init__(self, stage, view, axis):
        self.stage, self.view, self.axis, self.dice, self.p = stage, view, axis, stage.dice, stage.p
        self.length = self.p.lengths[view.shape[axis]]

    @staticmethod
    def of(p, x, axis=1):
        """In a new stage."""
        dice, across = p.dice, x.shape[1 - axis]
        head = tiles(dice, "m", across, [None, None, 4, 16]) if dice.chance(70) else f"i in range({across})"
        return Rows(Stage(p, [head]), View(x.shape, (head[0], head[0])).moved(axis, ":"), axis)

    def reduced(self, name, text):
        return f"{name}({text}, axis={self.view.axis(self.axis)})"

    def spread(self, text):
        return self.view.spread(text, 1 - self.axis)

    def statistic(self, name, text, size):
        return self.stage.named(Value(self.reduced(name, text), size))

    def store(self, value, dtype=None):
        """One value for each row."""
        across = 1 - self.axis
        self.stage.store(value, (self.view.shape[across],), self.view.at[across], dtype or self.p.wide)

    def carried(self, number):
        shape = self.view.at[1 - self.axis].replace("i", "")
        return self.stage.named(Value(f"full([{shape}], {number}, {self.p.wide})"))

    def loop(self, sizes):
        """The loop, and the view within it."""
        head = tiles(self.dice, "j", self.view.shape[self.axis], sizes)
        return self.stage.block(f"for {head}"), self.view.moved(self.axis, "j")

    def function(self, name):
        self.p.functions[name] = _FUNCTIONS[name]
        return name


def _guarded(r, top):
    """A row's maximum, made fit to subtract from a row of -inf."""
    return r.stage.named(top._replace(text=f"where({top} == -inf, 0, {top})"))


def _divided(r, text, total):
    forms = ["{} / {}", "{} / {}", "{} * (1 / {})", "where({1} > 0, {0} / {1}, 0)", "{} / maximum({}, 1e-30)"]
    return Value(r.dice.pick(forms).format(text, r.spread(total)), -2, True)


def softmax(r, v):
    top = r.statistic("max", v, v.size)
    top = _guarded(r, top) if r.dice.chance(50) else top
    e = r.stage.named(Value(f"{r.dice.pick(['exp', 'exp', 'exp2'])}({v} - {r.spread(top)})"))
    total = r.statistic("sum", e, 0)
    if r.dice.chance(25):
        r.store(Value(f"{top} + log({total})"))
    return _divided(r, e, total)


def _log_softmax(r, v):
    shifted = r.stage.named(Value(f"{v} - {r.spread(r.statistic('max', v, v.size))}"))
    return Value(f"{shifted} - log({r.spread(r.statistic('sum', f'exp({shifted})', 0))})", max(v.size, 2))


def _norm(r, v):
    dice, mean = r.dice, None
    if dice.chance(60):
        mean = r.statistic("mean", v, v.size)
    centred = r.stage.named(Value(f"{v} - {r.spread(mean)}")) if mean else v
    variance = r.statistic("mean", f"{centred} * {centred}", 2 * v.size)
    if mean and dice.chance(20):
        variance = r.stage.assign(
            variance, Value(f"maximum({r.reduced('mean', f'{v} * {v}')} - {mean} * {mean}, 0)")
        )
    if dice.chance(30):
        r.store(Value(f"sqrt({variance})"))
    form = dice.pick(
        ["{} * rsqrt({} + {})", "{} / sqrt({} + {})"] if r.p.wide == "f32" else ["{} / sqrt({} + {})"]
    )
    return Value(form.format(centred, r.spread(variance), dice.pick([1e-5, 1e-12, 0])))


def _against_a_statistic(r, v):
    name, text, form, size = r.dice.pick(
        [
            ("max", f"abs({v})", "{} / {}", 0),
            ("max", f"abs({v})", "round({} / {} * 127)", 6),
            ("sum", f"abs({v})", "{} / {}", -math.log2(r.length)),
            ("sum", v, "{} * 0.5 + {}", v.size + 3),
            ("mean", v, "{} - {}", v.size),
            ("min", v, "{} - {}", v.size),
            ("max", v, "where({0} == {1}, 0, {0})", v.size),
        ]
    )
    return Value(form.format(v, r.spread(r.statistic(name, text, size))), size)


def _scan(r, v):
    dice = r.dice
    options = f"axis={r.view.axis(r.axis)}" + ", reverse=True" * dice.chance(25)
    match dice.pick(["cumsum", "cumsum", "affine", "larger", "plus"]):
        case "cumsum":
            return Value(f"cumsum({v}, {options})", v.size + math.log2(r.length) / 2, v.is_positive)
        case "affine":
            keep = r.stage.load(r.p.input(r.p.wide, r.view.shape, "uniform"), r.view.index)
            return Value(f"scan({r.function('affine')}, ({keep}, {v}), {options})[1]", v.size)
        case name:
            return Value(f"scan({r.function(name)}, {v}, {options})", v.size + 2)


def _summary(r, v):
    name = r.dice.pick(["sum", "sum", "mean", "max", "min", "argmax", "prod", "squares"])
    if name == "prod":
        return Value(r.reduced(name, f"1 + {v} * {r.stage.factor(-v.size - 6)}"))
    if name == "squares":
        return Value(f"sqrt({r.reduced('sum', f'{v} * {v}')})")
    return Value(r.reduced(name, v) + r.dice.pick(["", "", f" * {r.stage.factor(r.dice.between(-30, 30))}"]))


def row_steps(r, chain, count):
    steps = {_norm: 4, _against_a_statistic: 4, _scan: 4}
    steps |= {softmax: 4, _log_softmax: 1} if r.p.wide == "f32" else {}
    for _ in range(count):
        if r.dice.chance(40):
            r.store(_summary(r, chain.v))
        step = r.dice.weighted(steps)
        if step is _norm and abs(chain.v.size) > 50:
            chain.moderate(0)
        chain.put(step(r, chain.v))
        chain.grow(r.dice.chance(30))
    return chain.v


def _any_axis(p, x):
    return Rows.of(p, x, 0 if p.lengths[x.shape[1]] <= 100 and p.dice.chance(20) else 1)


def whole_rows(p, x):
    r = _any_axis(p, x)
    chain = Chain(r.stage, r.view, r.stage.load(x, r.view.index))
    chain.grow(p.dice.pick([0, 0, 1, 2]) if r.length < 1000 else p.dice.below(2))
    value = row_steps(r, chain, 1 + (r.length < 1000 and p.dice.chance(25)))
    return r.stage.store(value, x.shape, r.view.index)


class RunningSoftmax:
    """The variables of an online softmax. Make it before the loop."""

    def __init__(self, r):
        dice, self.r = r.dice, r
        start = dice.pick(FILLS)
        self.is_guarded = start == -math.inf and dice.chance(80)
        # Unguarded, a first tile of -inf gives NaN, so the result depends on the tiles.
        self.needs_size = start == -math.inf and not self.is_guarded
        self.top, self.total = r.carried(start), r.carried(0)
        self.exp = dice.pick(["exp", "exp", "exp2"])

    def step(self, scores):
        """Gives the tile's weights, and the factor for what came before."""
        r, stage = self.r, self.r.stage
        top = stage.named(Value(f"maximum({self.top}, {r.reduced('max', scores)})"))
        shift = _guarded(r, top) if self.is_guarded else top
        weights = stage.named(Value(f"{self.exp}({scores} - {r.spread(shift)})"))
        keep = stage.named(Value(f"{self.exp}({self.top} - {shift})"))
        stage.line(f"{self.total} = {self.total} * {keep} + {r.reduced('sum', weights)}")
        stage.line(f"{self.top} = {top}")
        return weights, keep

    def finish(self):
        if self.r.dice.chance(40):
            self.r.store(Value(f"{self.top} + {self.exp.replace('exp', 'log')}({self.total})"))

    def normalised(self, text):
        return _divided(self.r, text, self.total)


def _sizes(r, is_free):
    sizes = [32, 64, 8, 128] if r.length < 300 else [128, 256] if r.length < 1000 else [2048, 4096]
    return sizes + [None] * 4 * is_free


def online_softmax(r, x, dtype=None):
    stage, running = r.stage, RunningSoftmax(r)
    scale = f" * {stage.factor(r.dice.between(-3, 3))}" if r.dice.chance(40) else ""
    loop, view = r.loop(_sizes(r, not running.needs_size))
    with loop:
        running.step(stage.named(Value(f"{stage.load(x, view.index)}{scale}")))
    running.finish()
    top = _guarded(r, running.top) if running.is_guarded else running.top
    loop, view = r.loop(_sizes(r, True))
    with loop:
        weights = running.normalised(f"{running.exp}({stage.load(x, view.index)}{scale} - {r.spread(top)})")
        return stage.store(weights, x.shape, view.index, dtype)


def keep_factor(stage, trips):
    """What a running sum is multiplied by at each trip."""
    size = stage.dice.pick([-1, -1, 0, -30, 1, 33, 100 // trips])
    return stage.factor(size) if stage.dice.chance(90) else stage.number(stage.dice.pick([0, -1]))


def _running_sum(r, x):
    dice, stage = r.dice, r.stage
    kind = dice.weighted({"factor": 6, "row factor": 2, "sum": 3, "max": 1, "prefix": 2})
    total = r.carried("-inf" if kind == "max" else dice.pick([0, 0, 1.5]))
    sizes = _sizes(r, "factor" not in kind)
    if "factor" in kind and r.length < 1000 and dice.chance(50):  # few trips leave room for a large factor
        sizes = [max(1, 1 << (r.length - 1).bit_length() >> 1)]
    cancels = "factor" in kind and x.data and r.axis == 1 and dice.chance(50)
    if cancels:
        x = r.p.input(r.p.dtype(100), x.shape, "cancelling")
    loop, view = r.loop(sizes)
    with loop:
        v = Chain(stage, view, stage.load(x, view.index)).grow(not cancels and dice.chance(35))
        term = r.reduced("sum", v)
        match kind:
            case "factor":
                form = dice.pick(["{} * {} + {}", "{} * {} + {}", "{2} + {1} * {0}", "({0} + {2}) * {1}"])
                trips = -(-r.length // sizes[0])
                keep = stage.factor(120 // trips) if cancels else keep_factor(stage, trips)
                update = form.format(total, keep, term)
            case "row factor":
                across = 1 - r.axis
                keeps = r.p.input(r.p.wide, (x.shape[across],), "spread", 34 if cancels else 0)
                update = f"{total} * {stage.load(keeps, view.at[across])} + {term}"
            case "max":
                update = f"maximum({total}, {r.reduced('max', v)})"
            case _:
                update = f"{total} {dice.pick('++-') if kind == 'sum' else '+'} {term}"
        if kind == "prefix":
            prefix = Value(f"{r.spread(total)} + {r.reduced('cumsum', v)}", v.size + 3)
            x = stage.store(prefix, x.shape, view.index)
        stage.line(f"{total} = {update}")
    r.store(total)
    if kind == "prefix" or dice.chance(50):
        return x
    loop, view = r.loop(_sizes(r, True))
    with loop:
        share = Value(f"{stage.load(x, view.index)} / {r.spread(total)}", x.size - v.size - 3)
        return stage.store(share, x.shape, view.index)


def running(p, x):
    r = _any_axis(p, x)
    return online_softmax(r, x) if p.wide == "f32" and p.dice.chance(35) else _running_sum(r, x)
