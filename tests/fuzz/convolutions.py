"""Convolutions and their weight gradients with computed positions, some of which TMA can fetch."""

from tests.fuzz.case import Case, Tensor, passes_left_out


def _tensor(dice, name, dtype, shape, is_tidy):
    order, steps = list(range(len(shape))), [1] * len(shape)
    if dice.chance(15):
        order = [*dice.shuffled(order[:-1]), order[-1]]
    if dice.chance(15):
        steps = [*(dice.pick([1, 2]) for _ in shape[1:]), 1]
    layout = (16, 0) if is_tidy else (1, dice.pick([0, 1]))
    return Tensor(name, dtype, tuple(shape), "small", tuple(order), tuple(steps), *layout)


def _digits(dice, names, counts):
    """Lines that take `p.index` apart. The first digit has no count."""
    weights = [" * ".join(counts[i:]) or "1" for i in range(len(names))]
    style = dice.pick(["weights", "weights", "peeled", "subtracted", "nested"])
    if style == "weights":
        ends = ["", *(f" % {count}" for count in counts)]
        return [f"{x} = p.index // ({weight}){end}" for x, weight, end in zip(names, weights, ends)]
    lines = ["rest = p.index"]
    if style == "peeled":
        lines += [f"{x}, rest = rest % {n}, rest // {n}" for x, n in zip(names[:0:-1], counts[::-1])]
        return [*lines, f"{names[0]} = rest"]
    for x, weight in zip(names, weights):
        less = f"rest - {x} * ({weight})" if style == "subtracted" else f"rest % ({weight})"
        lines += [f"{x} = rest // ({weight})", f"rest = {less}"]
    return lines


def convolution(dice):
    rank, is_gradient, is_tidy = dice.pick([2, 2, 2, 1, 3]), dice.chance(35), dice.chance(92)
    dtype = dice.pick(["bf16", "bf16", "f16", "f16", "i8"])
    numbers = {"B": dice.between(1, 3), "C": dice.pick([16, 64, 24, 80]), "F": dice.pick([32, 64, 40, 72])}
    sizes, counts, lengths, taps, positions = "HWD"[:rank], [], [], [], []
    for size, digit, tap in zip(sizes, "ijk", "rst"):
        numbers[size] = length = dice.between(3, {1: 150, 2: 14, 3: 6}[rank])
        stride, window = dice.pick([1, 1, 1, 2, 2, 3, 9]), dice.pick([3, 1, 2])
        dilation, pad = dice.pick([1, 1, 1, 2, 5, -1]), dice.pick([1, 0, 2, -1, 7])
        shrunk = dice.between(-2, 2)
        count, last = dice.pick(
            [
                (f"cdiv({size}, {stride})", -(-length // stride)),
                (f"(({size} - {shrunk + 1}) // {stride} + 1)", (length - shrunk - 1) // stride + 1),
                (f"OUT_{size}", dice.between(1, length + 2)),
            ]
        )
        numbers |= {count: last} if count.isidentifier() else {}
        counts, lengths, taps = [*counts, count], [*lengths, last], [*taps, window]
        positions.append(f"{digit} * {stride} + {tap} * {dilation} - {pad}")
    names, by_image = ["b", *"ijk"[:rank]], dice.chance(25)
    total = " * ".join(counts if by_image else ["B", *counts])
    digits = _digits(dice, names[1:], counts[1:]) if by_image else _digits(dice, names, counts)
    if is_gradient and dice.chance(25):  # no longer consecutive pixels, or else only by chance
        x = dice.pick(names[1:])
        digits.append(f"{x} = {dice.pick([f'{x} % 3', f'{x} // 2', f'{x} + {names[1]}', f'4 - {x}'])}")
    spans = [total] * 6 + [f"3, {total}", f"{total} - 2"] + [f"{total} + 70"] * is_gradient
    pixels = f"p in tiles({dice.pick(spans)})"
    images, window = ["b in range(B)"] * by_image, [f"{t} in range({n})" for t, n in zip("rst", taps)]
    patch = f"x[b{dice.pick([''] * 8 + [' + 1', ' - 1'])}, {', '.join(positions)}, c]"
    result, weights = f"y[{', '.join(names)}, f]", f"w[{', '.join('rst'[:rank])}, c, f]"
    if is_gradient:
        grid, shape = [*window, "c in tiles(C)", "f in tiles(F)"], "c, f"
        loops, inner, store = [*images, pixels], [*digits, f"acc += {patch}.T @ {result}"], weights
    else:
        grid, shape = [*images, pixels, "f in tiles(F)"], "p, f"
        loops, inner, store = [*window, "c in tiles(C)"], [f"acc += {patch} @ {weights}"], result
    lines = [*digits * (not is_gradient), f"acc = zeros([{shape}], wide({dtype}))"]
    lines += [f"{'    ' * depth}for {loop}:" for depth, loop in enumerate(loops)]
    lines += [*("    " * len(loops) + line for line in inner), f"{store} = acc"]
    written = dice.pick(["bf16", "f16", "f32"])
    declared = {
        "x": (["B", *sizes, "C"], [numbers[size] for size in ("B", *sizes, "C")]),
        "w": ([*map(str, taps), "C", "F"], [*taps, numbers["C"], numbers["F"]]),
        "y": (["B", *counts, "F"], [numbers["B"], *lengths, numbers["F"]]),
    }
    parameters, tensors = [], []
    for name, (dimensions, extents) in declared.items():
        access, kind = ("inout ", written) if name == store[0] else ("", dtype)
        parameters.append(f"{access}{name}: {kind}[{', '.join(dimensions)}]")
        tensors.append(_tensor(dice, name, kind, extents, is_tidy))
    head = [f"kernel fuzzed({', '.join(parameters)}):", f"    grid {', '.join(grid)}:"]
    source = "\n".join([*head, *(f"        {line}" for line in lines), ""])
    options = dice.pick(["sm_90a"] * 5 + ["sm_100a"]), None, passes_left_out(dice, 3)
    return Case(source, tuple(tensors), numbers, dice.below(1000), *options, is_forced=dice.chance(60))
