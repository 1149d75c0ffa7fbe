"""Maps and reductions along rows of any width and alignment, in random configurations. All is exact."""

from tests.fuzz.case import Case, Tensor, passes_left_out

_TYPES = {"bf16": 5, "f16": 3, "i8": 1, "f32": 1}
_TERMS = [
    "{x}",
    "{x}",
    "{x} * {w}",
    "{x} + {z}",
    "{x} - 9",
    "where({at} % 3 == 0, {x}, {w})",
    "{z} + {at} % 5",
]


def rows(dice):
    power = 1 << dice.between(5, 12)
    width = dice.pick([power, power * 3 // 4, dice.between(power // 2, power)]) + dice.pick([-1, -1, 0, 1, 2])
    numbers = {"M": dice.between(1, max(2, 4096 // power)), "N": width}
    parameters, tensors, is_dense = [], [], dice.chance(50)

    def declare(name, dtype, dimensions, access="", data="small"):
        rank, shape = len(dimensions), tuple(numbers[each] for each in dimensions)
        layout = (1, 0) if is_dense else (dice.pick([1, 4, 16]), dice.pick([0, 1, 3]))
        parameters.append(f"{access}{name}: {dtype}[{', '.join(dimensions)}]")
        tensors.append(Tensor(name, dtype, shape, data, tuple(range(rank)), (1,) * rank, *layout))

    declare("x", dtype := dice.weighted(_TYPES), "MN", data=dice.pick(["small", "small", "special"]))
    declare("z", dice.pick([dtype, dice.weighted(_TYPES)]), "MN")
    declare("w", dice.weighted(_TYPES), "N")
    declare("y", dice.pick(["bf16", "f16", "f32"]), "MN", "out ")
    declare("t", "f32", "M", "out ")

    def term(n):
        at = "arange(N)[None, :]" if n == ":" else "n.index[None, :]"
        loads = {"x": f"x[m, {n}]", "z": f"z[m, {n}]", "w": f"w[None, {n}]"}
        return dice.pick(_TERMS).format(at=at, **{name: f"{load}.to(f32)" for name, load in loads.items()})

    kind, join, first = dice.pick([("sum", "{} + {}", 0), ("max", "maximum({}, {})", "-inf")])
    if dice.chance(30):
        loop = f"for n in tiles(N{dice.pick(['', '', ', size=96', ', size=500'])}):"
        lines = [
            f"a = full([m], {first}, f32)",
            loop,
            "    a = " + join.format("a", f"{kind}({term('n')}, axis=1)"),
        ]
        lines += [loop, f"    y[m, n] = {term('n')} - a[:, None]", "t[m] = a"]
    else:
        lines = [f"a = {kind}({term(':')}, axis=1)", f"t[m] = a + min({term(':')}, axis=1)"]
        lines += [f"y[m, :] = {term(':')} - a[:, None]"] * dice.chance(70)
    source = f"kernel fuzzed({', '.join(parameters)}):\n    grid m in tiles(M):\n"
    source += "".join(f"        {line}\n" for line in lines)
    target, without = dice.pick(["sm_90a", "sm_90a", "sm_80"]), passes_left_out(dice, 4)
    return Case(source, tuple(tensors), numbers, dice.below(1000), target, None, without, is_forced=True)
