"""Stencils, interleaved pixels, and grids of short iterations. Small integers keep every sum exact."""

from tests.fuzz.case import Case, Tensor, passes_left_out

_TYPES = ["f32", "f32", "bf16", "u8", "f64", "i32", "f16", "i16"]
_AS_IF_LARGE = {"FULL_WAVES": 0, "MANY_BLOCKS": 0, "LEAST_PACKED_BLOCKS": 1}


def _tensor(dice, name, dtype, shape, data="small"):
    order, steps, layout = list(range(len(shape))), [1] * len(shape), (1, 0)
    if dice.chance(30):
        layout = dice.pick([16, 1, 8]), dice.pick([0, 0, 1, 4])
    if dice.chance(10):
        order, steps = dice.shuffled(order), [dice.pick([1, 2, -1]) for _ in shape]
    return Tensor(name, dtype, tuple(shape), data, tuple(order), tuple(steps), *layout)


def _case(dice, parameters, lines, tensors, numbers):
    source = "\n".join([f"kernel fuzzed({', '.join(parameters)}):", *(f"    {x}" for x in lines), ""])
    target, tunables = dice.pick(["sm_90a", "sm_80"]), _AS_IF_LARGE if dice.chance(85) else {}
    without = passes_left_out(dice, 3)
    return Case(source, tuple(tensors), numbers, dice.below(1000), target, None, without, tunables=tunables)


def _position(dice, axis, size, counter):
    """Gives the text of a position, given its offset."""
    scale, slope = dice.pick([1] * 6 + [2, 3]), dice.pick(["+ {}", "+ {}", "- {}", "+ 2 * {}"])
    slides = slope.format(counter) if counter else ""
    if dice.chance(20):
        return lambda offset: f"clip({scale} * {axis}.index {slides} + {offset}, 0, {size} - 1)"
    return lambda offset: f"{axis if scale == 1 else f'{scale} * {axis}.index'} {slides} + {offset}"


def stencil(dice):
    rank, channels = dice.pick([2, 2, 1, 3]), dice.pick([0, 0, 0, 3, 2, 4])
    longest = {1: [1000, 2048, 517, 5], 2: [48, 144, 272, 37, 132, 4], 3: [16, 40, 7]}[rank]
    shape = [*(dice.pick([9, 5, 1, 18 // rank]) for _ in range(rank - 1)), dice.pick(longest)]
    axes, sizes, dtype = "ijk"[:rank], "HWD"[:rank], dice.pick(_TYPES)
    counters = [f"d{axis}" if dice.chance(60) else "" for axis in axes]
    positions = [_position(dice, *x) for x in zip(axes, sizes, counters)]
    lows, stated = [""] * 5 + ["1, ", "4, "], [""] * 8 + [", size=8", ", size=6"]
    cuts = [f"{x} in tiles({dice.pick(lows)}{size}{dice.pick(stated)})" for x, size in zip(axes, sizes)]
    lines, depth = [f"grid {', '.join(cuts)}:", f"    total = zeros([{', '.join(axes)}], f32)"], 1
    for counter in filter(None, counters):
        bounds = dice.pick(["3", "-1, 2", "2", "0, 5, 2", "K", "K", "0"][: 4 if depth > 1 else 7])
        lines.append(f"{'    ' * depth}for {counter} in range({bounds}):")
        depth += 1
    for _ in range(dice.between(1, 3)):
        at = [position(dice.between(-2, 2)) for position in positions]
        if sum(".index" in text for text in at) > 1:  # tiles of positions broadcast together
            spread = (", ".join(":" if x == axis else "None" for x in axes) for axis in axes)
            texts = (text if ".index" in text else text.replace(" ", ".index ", 1) for text in at)
            at = [f"({text})[{own}]" for text, own in zip(texts, spread)]
        at += [str(dice.below(channels + dice.chance(10)))] if channels else []
        weight = f"w[{next(filter(None, counters), '1')}]"
        form = dice.pick(["total += {}", "total -= {}", "total = maximum(total, {})"])
        lines.append("    " * depth + form.format(f"({weight} + 1) * x[{', '.join(at)}].to(f32)"))
    lines.append(f"    y[{', '.join(axes)}] = total")
    result, dimensions, taps = dice.pick(["f32", "f32", "bf16", "i16"]), ", ".join(sizes), dice.between(1, 11)
    parameters = [f"x: {dtype}[{dimensions}{f', {channels}' * bool(channels)}]", "w: f32[K]"]
    tensors = [
        _tensor(dice, "x", dtype, shape + [channels] * bool(channels)),
        _tensor(dice, "w", "f32", [taps]),
        _tensor(dice, "y", result, shape),
    ]
    numbers = dict(zip(sizes, shape), K=taps)
    return _case(dice, [*parameters, f"inout y: {result}[{dimensions}]"], lines, tensors, numbers)


def pixels(dice):
    """Tiles whose last axis is a pixel's channels."""
    count, dtype, result = dice.pick([3, 3, 2, 4]), dice.pick(_TYPES), dice.pick(["f32", "bf16", "i16", "u8"])
    shape = [dice.pick([1, 5, 9]), dice.pick([48, 144, 37, 132, 4]), count]
    steps = [
        "p += x[i + 1, j - 1, :].to(f32)",
        "p = p - max(p, axis=2, keepdims=True) + 9",
        "p += sum(x[i, j + 2, :].to(f32), axis=2)[:, :, None]",
        f"p = sum(p[:, :, None, :] * (arange({count})[:, None] >= arange({count})[None, :]), axis=3)",
        f"p += p[:, :, 1:{count + 1}]",
        f"p = where(arange({count}) == 1, p[:, :, {dice.below(count + 1)}][:, :, None], p)",
        "p += load(x[i, j, :], where=p > 2).to(f32)",
        "for k in range(K):\n        p = maximum(p, x[i, j + k, :].to(f32))",
    ]
    column = dice.pick(["j", "j", "j + 16", "j - 1"])
    stores = [
        f"y[i, {column}, :] = p",
        f"for c in unroll({count}):\n        y[i, {column}, {count - 1} - c] = p[:, :, c]",
        f"store(y[i, {column}, :], p, where={dice.pick(['p > 1', '(i.index % 2 == 0)[:, None, None]'])})",
    ]
    body = ["p = x[i, j, :].to(f32)", *dice.shuffled(steps)[: dice.between(0, 3)], dice.pick(stores)]
    lines = [
        f"grid i in tiles(H), j in tiles({dice.pick(['', '', '1, '])}W{dice.pick(['', '', ', size=6'])}):"
    ]
    lines += "\n".join(f"    {step}" for step in body).split("\n")
    parameters = [f"x: {dtype}[H, W, {count}]", "w: f32[K]", f"inout y: {result}[H, W, {count}]"]
    tensors = [
        _tensor(dice, "x", dtype, shape),
        _tensor(dice, "w", "f32", [3]),
        _tensor(dice, "y", result, shape),
    ]
    return _case(dice, parameters, lines, tensors, {"H": shape[0], "W": shape[1], "K": 3})


def short_iterations(dice):
    rows, width = dice.pick([70, 5, 130, 64]), dice.pick([1, 3, 8])
    style = dice.pick(["tiles", "tiles", "range", "none"])
    longest = 2600 if style == "tiles" else 30
    starts = [dice.between(-2, 2)]
    for _ in range(rows):
        starts.append(starts[-1] + (dice.below(longest) if dice.chance(3) else dice.below(24)))
    count = max(1, starts[-1] - dice.pick([0, 3]))
    if style == "tiles":
        loop = "for j in tiles(starts[r], starts[r + 1]):"
        steps = [
            "total += sum(values[j, None] * x[values[j].to(i32), :], axis=0)",
            "total = maximum(total, max(values[j] - 9))",
            "total += sum(values[j] + 1 + (j.index % 3))",
            "total += len(j)",
            "z[j] = values[j] + r",
        ]
        steps = [steps[1]] if dice.chance(15) else steps[:1] + steps[2:]  # neither may see the ranges' size
    else:
        bounds = "starts[r], starts[r + 1]" + dice.pick(["", ", 3"]) if style == "range" else "2"
        loop = f"for j in range({bounds}):"
        steps = ["total += values[j] * x[values[j].to(i32) + r % 2, :]", "total = minimum(total + j % 3, 50)"]
    body = [f"        {step}" for step in dice.shuffled(steps)[: dice.between(1, 3)]]
    lines = [
        "grid r in range(R):",
        f"    total = zeros([{width}], f32) + starts[r] % 5",
        f"    {loop}",
        *body,
    ]
    lines.append("    y[r, :] = total" + dice.pick(["", " + y[r, :]", " - max(total)"]))
    parameters = ["starts: i32[R + 1]", "values: f32[N]", f"x: f32[4, {width}]"]
    tensors = [
        _tensor(dice, "starts", "i32", [rows + 1], tuple(starts)),
        _tensor(dice, "values", "f32", [count]),
        _tensor(dice, "x", "f32", [4, width]),
        _tensor(dice, "y", "f32", [rows, width]),
        _tensor(dice, "z", "f32", [count]),
    ]
    parameters += [f"inout y: f32[R, {width}]", "inout z: f32[N]"]
    return _case(dice, parameters, lines, tensors, {"R": rows, "N": count})
