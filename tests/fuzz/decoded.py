"""Products with integer weights, in the many ways to pack, unpack, centre and scale them; and fp8 in blocks.

Weights have at most 9 bits, activations are small and scales are powers of two, so every sum is exact in f32.
"""

from tests.fuzz.scaled import Program
from tilec import dtypes

_TARGETS = {"sm_90a": 8, "sm_80": 1, "sm_100a": 1}
_PASSES = [
    "pipeline-loops",
    "simplify",
    "lengthen-steps",
    "orient-decodes",
    "decode-in-pairs",
    "rotate-loads",
]


def _fields(dice, words, places, word, bits):
    """Of a tile of words, with each field's place within its word."""
    wide = dtypes.BY_NAME[word].wide
    shifts = f"({places} * {bits}).to({wide})"
    plain, half = f"(({words} >> {shifts}) & {2**bits - 1})", 2 ** (bits - 1)
    ways = [plain, plain, f"(({plain} ^ {half}) - {half})"]
    ways += [f"({words} >> {shifts}).to({kind}{bits})" for kind in "iu" if bits > 2]
    if wide is dtypes.i32:
        ways.append(f"(({words} << ({32 - bits} - {shifts})) >> {32 - bits})")
    return dice.pick(ways) + ".to(i32)" * (word == "u64")


def _codes(p, name, columns, step):
    """The text of a [step, columns] tile of small integers."""
    dice, (size, index, extent) = p.dice, columns
    word, bits = dice.pick(["i32", "i32", "u32", "u8", "i8", "u16", "u64"]), dice.pick([4, 4, 4, 8, 2])
    count = dtypes.BY_NAME[word].bits // bits
    style = dice.pick(["reshape", "gather", "bitcast", "across"])
    if style == "across" and index != ":":
        p.tensor(name, word, ["K", f"cdiv({size}, {count})"], "wild")
        order = dice.pick([f"{index}.index % {count}", f"{index}.index * 3 % {count}"])
        words = f"{name}[{step} * j : {step} * (j + 1), {index}.index // {count}]"
        return _fields(dice, words, f"({order})[None, :]", word, bits)
    turn = dice.pick([1, -1])
    p.tensor(name, word, [f"cdiv(K, {count})", size][::turn], "wild")

    def rows(positions):
        return f"{name}[{', '.join([positions, index][::turn])}]" + ".T" * (turn < 0)

    if style == "gather" or step % count:
        k = f"({step} * j + arange({step}))"
        return _fields(dice, rows(f"{k} // {count}"), f"({k} % {count})[:, None]", word, bits)
    words = rows(f"{step // count} * j : {step // count} * (j + 1)")
    if style == "bitcast" and bits > 2:
        return f"{words}.T.bitcast({dice.pick('ui')}{bits}).T"
    fields = _fields(dice, f"{words}[:, None, :]", f"arange({count})[None, :, None]", word, bits)
    return f"reshape({fields}, [{step}, {extent}])"


def _weights(p, name, columns, step, half):
    dice, (size, index, _) = p.dice, columns
    weights, group = _codes(p, name, columns, step), dice.pick([step, step, 32, 256])

    def of_groups(suffix, dtype, data):
        p.tensor(name + suffix, dtype, [f"cdiv(K, {group})", size], data)
        row = "j, None" if group == step else f"({step} * j + arange({step})) // {group}"
        return f"{name}{suffix}[{row}, {index}]"

    if dice.chance(10):
        p.tensor(name + "_table", dice.pick(["f32", half, "i8"]), [dice.pick(["16", "13", "256"])], "small")
        weights = f"{name}_table[{weights}]"
    centring = dice.pick(
        ["{w}", "({w} - 8)", "({w} - {z})", "({w} - {z} - 1)", "({w}.to(f32) - {z})", "({z} - {w})"]
    )
    points = of_groups("_points", dice.pick(["u8", "i8", half]), "small") if "z" in centring else ""
    weights = centring.format(w=weights, z=points)
    scaling = dice.weighted({half: 6, "f32": 1, "f8e8m0": 1, "constant": 1, "none": 1})
    if scaling != "none":
        weights = (
            f"({weights} * {0.25 if scaling == 'constant' else of_groups('_scales', scaling, 'scales')})"
        )
    if dice.chance(20):
        weights = f"({weights} {dice.pick('+-')} {of_groups('_biases', half, 'small')})"
    return f"{weights}.to({half})"


def _scaled_blocks(p, rows, columns):
    """A product of fp8, whose steps are scaled by rows, by columns or both. The scales lie either way."""
    dice, factors = p.dice, []
    p.size("K", 128 * dice.pick([1, 5, 9]))
    for name, (size, index, _), view in [("a", rows, "[:, None]"), ("b", columns, "[None, :]")]:
        p.tensor(name, "f8e4m3", [size, "K"], "small")
        turn = dice.pick([1, -1])
        if dice.chance(70):
            p.tensor(f"{name}_scales", "f32", [size, "K // 128"][::turn], "scales")
            factors.append(f" * {name}_scales[{', '.join([index, 'j'][::turn])}]{view}")
    step = "128 * j : 128 * (j + 1)"
    body = [f"acc += (a[{rows[1]}, {step}] @ b[{columns[1]}, {step}].T){''.join(factors)}"]
    return p.case(rows, columns, p.loop(body, "K // 128"), _PASSES, _TARGETS)


def decode(dice):
    p = Program(dice)
    rows, columns = p.side("m"), p.side("n")
    if dice.chance(12):
        return _scaled_blocks(p, rows, columns)
    half, step = dice.pick(["bf16", "f16"]), dice.pick([128, 64, 32, 16, 48, 256])
    p.size("K", dice.pick([1, 2, 3] if step > 32 else [1, 3, 4, 9]) * step + dice.pick([0, 0, 16, 5]))
    p.tensor("x", half, [rows[0], "K"], "small")
    body = [f"left = x[{rows[1]}, {step} * j : {step} * (j + 1)]"]
    for name in ["w", "w2"][: 1 + dice.chance(15)]:
        weights = _weights(p, name, columns, step, half)
        form = dice.pick(["acc += left @ {}"] * 5 + ["acc += ({}.T @ left.T).T", "acc += 2 * (left @ {})"])
        body.append(form.format(weights))
    return p.case(rows, columns, p.loop(body, f"cdiv(K, {step})"), _PASSES, _TARGETS)
