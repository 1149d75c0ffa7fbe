"""Steps on one tile of `i32[m, W]`: updates, bitcasts between widths, tables and searches. All is exact."""

from tests.fuzz.case import Case, Tensor, passes_left_out
from tilec.hardware.targets import TARGETS


def _bitcast(dice, width):
    narrow = dice.pick(["u4", "i4", "u8", "i8", "i16", "u16", "i64"])
    change = dice.pick(["{} * 3 + 1", "{} >> 1", "flip({}, 1)", "roll({}, 3, 1)", "cumsum({}, axis=1)"])
    return [f"t = ({change.format(f't.bitcast({narrow})')}).to({narrow}).bitcast(i32)"]


def _update(dice, width):
    column = dice.pick(["0", f"{width - 1}", f"{width}", "M % 5", "x[0, 0] % 9"])
    first = dice.below(width)
    return dice.pick(
        [
            [f"t[:, {column}] {dice.pick(['=', '-=', '^='])} t[:, {first}] + 1"],
            [f"t[:, {first}::2] = 7"],
            ["old = t", f"t[:, 1:{width}] += t[:, 0 : {width - 1}]", "t -= old * 2"],
            [f"for c in {dice.pick(['range', 'unroll'])}(1, 4):", "    t[:, c] -= t[:, c - 1] * 3"],
        ]
    )


def _butterflies(dice, width):
    return [
        f"for s in unroll({dice.between(1, width.bit_length() - 1)}):",
        f"    u = reshape(t, [-1, {width} >> (s + 1), 2, 1 << s])",
        "    u = stack([u[:, :, 0, :] + u[:, :, 1, :], u[:, :, 0, :] - u[:, :, 1, :]], 2)",
        "    t = reshape(u, [m, -1])",
    ]


def _table(dice, width):
    numbers = [dice.between(-9, 9) for _ in range(width)]
    side = dice.pick(["left", "right"])
    return dice.pick(
        [
            [f"t *= array([{numbers}], i32)"],
            [f"t += array({numbers}, i32)[t % {width + 1}]"],
            [f't += searchsorted(array({sorted(numbers)}, i32), t % 19 - 9, side="{side}").to(i32)'],
            [f"for shift, by in ((0, {numbers[0]}), (1, {numbers[1]})):", "    t += roll(t, shift, 1) * by"],
        ]
    )


def _other(dice, width):
    return dice.pick(
        [
            ["if bias is not None:", "    t += bias[None, :]"],
            ["t += popcount(t) - clz(t) * sign(t)"],
            [f"t = {dice.pick(['tril', 'triu'])}(t, m.start - 2) + 1"],
            ["t = cumprod(t | 1, axis=1)"],
        ]
    )


def tiles(dice):
    rows, width = dice.pick([5, 1, 40, 0]), dice.pick([8, 4, 16, 64])
    steps = [dice.pick([_update, _bitcast, _table, _other, _butterflies]) for _ in range(dice.between(1, 3))]
    lines = ["t = x[m, :]", *(line for step in steps for line in step(dice, width)), "y[m, :] = t"]
    source = f"kernel fuzzed(x: i32[M, {width}], bias: i32[{width}] = None, out y: i32[M, {width}]):\n"
    source += f"    grid m in tiles(M{dice.pick(['', '', ', size=3', ', size=16'])}):\n"
    source += "".join(f"        {line}\n" for line in lines)
    tensors = [Tensor(x, "i32", (rows, width), "wild", (0, 1), (1, 1), shift=dice.below(2)) for x in "xy"]
    tensors += [Tensor("bias", "i32", (width,), "wild", (0,), (1,))] * dice.chance(50)
    target, without = dice.pick(list(TARGETS)), passes_left_out(dice, 3)
    return Case(source, tuple(tensors), {"M": rows}, dice.below(1000), target, None, without)
