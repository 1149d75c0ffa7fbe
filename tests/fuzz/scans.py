"""Scans, folds and slices along any axis, in one block or spread over the grid. All is exact."""

from tests.fuzz.case import Case, Tensor, passes_left_out

_FUNCTIONS = """fn affine(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]

fn segmented(a, b):
    return a[0] or b[0], where(b[0], b[1], a[1] + b[1])

"""
_SCANS = [
    "cumsum({x}, {options})",
    "cumsum({x} > 0, {options})",
    "scan(maximum, {x} + {z} * 9, {options})",
    "scan(affine, ({z}.to(i32) | 1, {x}.to(i32)), {options})[1]",
    "scan(segmented, ({z} > 3, {x}), {options})[1]",
]
_SMALL_CHUNKS = {"MOST_HELD": 1024, "MOST_SCANNED": 256, "LONGEST_SERIAL_SCAN": 0, "SPREAD_WORDS": 1024}


def scans(dice):
    is_long, axis = dice.chance(35), dice.below(2)
    width = dice.pick([1, 2, 3, 5, 16, 40] if axis == 0 or not is_long else [1, 2])
    length = dice.between(1100, 6000) // width + 260 if is_long else dice.between(1, 1 << dice.between(2, 11))
    length = -(-length // 16) * 16 if dice.chance(50) else length
    numbers, order = {"L": length, "W": width}, "LW" if axis == 0 else "WL"
    dtype, parameters, tensors = dice.pick(["i32", "i32", "f32", "bf16", "i8", "i64", "f64"]), [], []

    def declare(name, dtype, dimensions, access=""):
        rank, shape = len(dimensions), tuple(numbers[each] for each in dimensions)
        parameters.append(f"{access}{name}: {dtype}[{', '.join(dimensions)}]")
        tensors.append(
            Tensor(name, dtype, shape, "small", tuple(range(rank)), (1,) * rank, dice.pick([1, 16]))
        )

    def at(along, across):
        return f"{along}, {across}" if axis == 0 else f"{across}, {along}"

    declare("x", dtype, order)
    declare("z", "i8", order)
    declare("y", "f64", order, "out ")
    declare("t", "f64", "W", "out ")
    x, z = (f"{name}[{at(':', 'w')}]" for name in "xz")
    scanned = dice.pick(_SCANS).format(x=x, z=z, options=f"axis={axis}, reverse={dice.chance(35)}")
    totals = [f"sum({x}, axis={axis})", f"max({x} + {z}, axis={axis})"]
    if not is_long:
        position = dice.pick(["L - 1", "L // 3", "0", "L + 1", "abs(z[0, 0]) * 37"])
        totals += [f"s[{at(position, ':')}]"] * 3
        totals += [f"reduce(affine, ({z}.to(i32) | 1, {x}.to(i32)), axis={axis}, init=1)[1]"]
    size = dice.pick(["", "", ", size=1", ", size=4"]) if axis == 0 or not is_long else ""
    lines = [f"s = {scanned}", f"y[{at(':', 'w')}] = s", f"t[w] = {dice.pick(totals)}"]
    target, without = dice.pick(["sm_90a", "sm_90a", "sm_80", "sm_120"]), passes_left_out(dice, 4)
    tunables = _SMALL_CHUNKS | {"LOOK_BACK_WINDOW": dice.pick([2, 4, 64])} if is_long else {}
    if is_long and dice.chance(30):  # a second sweep
        lines[1] += f" - max(s, axis={axis}, keepdims=True)"
    source = f"{_FUNCTIONS}kernel fuzzed({', '.join(parameters)}):\n    grid w in tiles(W{size}):\n"
    source += "".join(f"        {line}\n" for line in lines)
    return Case(source, tuple(tensors), numbers, dice.below(1000), target, None, without, tunables=tunables)
