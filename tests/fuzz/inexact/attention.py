"""Attention with scores of any finite size, in one kernel or from several."""

from tests.fuzz.floats import MASKS
from tests.fuzz.inexact.chains import Chain, any_walk, mask
from tests.fuzz.inexact.products import as_type, product
from tests.fuzz.inexact.program import FILLS, SIZES, Stage, Value, View, tiles
from tests.fuzz.inexact.rows import Rows, RunningSoftmax, online_softmax, softmax


def _inputs(p):
    """Queries, keys and values. Those of few digits give exact scores, so even huge ones have one answer."""
    dice, dtype = p.dice, p.dice.pick(["bf16", "bf16", "f16", "f16", "f32"])
    rows, keys = p.dimension([20, 3, 64, 70]), p.dimension([40, 1, 4, 64, 100, 150])
    depth, width = (p.dimension([16, 32] if dtype == "f32" else [32, 16, 64], dice.chance(70)) for _ in "dw")
    size = dice.pick(
        [0, 1, dice.between(2, 14), dice.between(8, 14), dice.between(14, 50), dice.between(50, 59)]
    )
    digits, sign = dice.pick([2, 2, 1, None]), dice.weighted({0: 2, -1: 1})  # -1 makes every score negative
    q = p.input(dtype, (rows, depth), "normal", size, digits=digits, sign=-sign)
    kind = dice.weighted({"normal": 5, "equal rows": 1, "constant rows": 1})
    k = p.input(dtype, (keys, depth), kind, size, digits=digits, sign=sign)
    kind, size = (
        dice.pick(["normal", "near 1", "equal rows"]),
        dice.pick([0, 0, dice.between(*SIZES[dtype]) - 8]),
    )
    return q, k, p.input(dtype, (keys, width), kind, size)


def _scale(c):
    scale = c.dice.pick([0.125, 32**-0.5, 128**-0.5, 1.4426950408889634 / 8, 3, -0.3, 1e-6])
    is_divided = c.dice.chance(20)
    number = c.stage.number(1 / scale if is_divided else scale)
    return Value(f"{c.v} {'/' if is_divided else '*'} {number}", c.v.size + (-1) ** is_divided * number.size)


def _bias(c):
    dice = c.dice
    masked = (dice.pick(list(MASKS)), dice.pick(FILLS)) if dice.chance(75) else None
    bias = c.p.input(dice.pick(["f32", "bf16", "f16"]), c.view.shape, "normal", digits=1, mask=masked)
    return Value(f"{c.v} + {c.stage.load(bias, c.view.index)}", c.v.size)


def _cap(c):
    return Value(f"30 * tanh({c.v} / 30)", min(c.v.size, 5))


def _steps_on_scores(dice):
    steps = [_scale] * dice.chance(85) + [_cap] * dice.chance(8) + [_bias] * dice.chance(25)
    steps += [mask] * dice.chance(45)
    return dice.shuffled(steps) if dice.chance(25) else steps


def in_one_kernel(p):
    dice, (q, k, v) = p.dice, _inputs(p)
    stage, shape = Stage(p, [tiles(dice, "m", q.shape[0], [None, None, 64])]), (q.shape[0], k.shape[0])
    r = Rows(stage, View(shape, ("m", ":")), 1)
    narrow = "tf32" if q.dtype == "f32" and dice.chance(40) else q.dtype

    def operand(x, at):
        return as_type(stage.tile(x, f"{at}, :"), x.dtype, narrow)

    def scores(view):
        raw = stage.named(Value(f"{operand(q, 'm')} @ {operand(k, view.at[1])}.T", q.size + k.size + 2))
        chain = Chain(stage, view, raw)
        for step in _steps_on_scores(dice):
            chain.put(step(chain))
        return chain.v

    if dice.chance(25):
        weights = stage.named(softmax(r, scores(r.view)))
        result = f"{as_type(weights.text, 'f32', narrow)} @ {operand(v, ':')}"
    else:
        running, total = RunningSoftmax(r), stage.named(Value(f"zeros([m, {v.shape[1]}], f32)"))
        loop, view = r.loop([32, 64] + [None] * 3 * (not running.needs_size))
        with loop:
            weights, keep = running.step(scores(view))
            term = f"{as_type(weights.text, 'f32', narrow)} @ {operand(v, 'j')}"
            stage.line(f"{total} = {total} * {r.spread(keep)} + {term}")
        running.finish()
        result = running.normalised(total).text
    stage.store(Value(result, v.size), (q.shape[0], v.shape[1]), "m, :", dice.pick([v.dtype, "f32"]))


def composed(p):
    dice, (q, k, v) = p.dice, _inputs(p)

    def dtype(size):
        return dice.pick([q.dtype, q.dtype, "f32", p.dtype(size)])

    scores = product(p, q, k, dtype(q.size + k.size), is_plain=True)
    for step in _steps_on_scores(dice):
        stage, view = any_walk(p, scores.shape)
        value = step(Chain(stage, view, stage.load(scores, view.index)))
        scores = stage.store(value, scores.shape, view.index, dtype(value.size))
    r = Rows.of(p, scores)
    if dice.chance(35):
        weights = online_softmax(r, scores, v.dtype)
    else:
        row = r.stage.named(r.stage.load(scores, r.view.index))
        weights = r.stage.store(softmax(r, row), scores.shape, r.view.index, v.dtype)
    product(p, weights, v, dice.pick([v.dtype, "f32"]), is_plain=True)
