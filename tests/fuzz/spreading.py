"""Few iterations with much work each: scatters, chains of long reductions, and groups of short runs."""

from tests.fuzz.case import Case, Tensor, passes_left_out

_AFTER = "fn after(a, b):\n    return a[0] * b[0], a[1] * b[0] + b[1]\n\n"


class _Kernel:
    def __init__(self, dice):
        self.dice, self.parameters, self.tensors, self.numbers = dice, [], [], {}

    def declare(self, name, dtype, dimensions, access="", data="small", tolerance=(0, 0)):
        shape, rank = tuple(self.numbers[each] for each in dimensions), len(dimensions)
        layout = (1, 0) if self.dice.chance(70) else (self.dice.pick([1, 16]), self.dice.pick([0, 1]))
        self.parameters.append(f"{access}{name}: {dtype}[{', '.join(dimensions)}]")
        self.tensors.append(
            Tensor(name, dtype, shape, data, tuple(range(rank)), (1,) * rank, *layout, (), tolerance)
        )

    def case(self, grid, lines):
        source = f"{_AFTER}kernel fuzzed({', '.join(self.parameters)}):\n    grid {grid}:\n"
        source += "".join(f"        {line}\n" for line in lines)
        target, without = self.dice.pick(["sm_90a", "sm_80"]), passes_left_out(self.dice, 3)
        numbers = {name: x for name, x in self.numbers.items() if name in "".join(self.parameters)}
        return Case(source, tuple(self.tensors), numbers, self.dice.below(1000), target, None, without)


def _scatters(k, dice):
    k.numbers |= {
        "N": dice.pick([1024, 3001, 9000]),
        "A": dice.pick([1, 3, 20, 200]),
        "B": dice.between(1, 4),
    }
    k.declare("x", dice.pick(["u8", "i8", "i16", "i32", "i64"]), "N")
    lines = []
    for name in "hg"[: dice.between(1, 2)]:
        dtype, kind = dice.pick(["i32", "i32", "i64", "f32", "f64"]), dice.pick(["add", "add", "max", "min"])
        place = dice.pick(["x[n]", "x[n] * 9 + n.index % 23", "x[n], n.index % 5"])
        k.declare(name, dtype, "AB" if "," in place else "A", "inout ")
        k.declare(f"w{name}", dtype, "N", data="special" if dtype[0] == "f" and dice.chance(30) else "small")
        mask = f", where=w{name}[n] != 1" * dice.chance(30)
        lines.append(f"atomic_{kind}({name}[{place}], {dice.pick(['1', f'w{name}[n]'])}{mask})")
    return k.case(f"n in tiles(N{dice.pick(['', '', ', size=100'])})", lines)


def _links(k, dice, v, axis, back, at, dimensions):
    """Each reduction takes the result of the one before. `back` spreads a result over the elements."""
    lines, last = [f"v = {v}.to(f32)"], "0"
    for i in range(dice.between(1, 3)):
        forms = {
            f"max(v - {last}{axis})": 2,
            f"sum(where(v == {last}, 1.0, v){axis})": 2,
            f"argmin(abs(v - {last}){axis}).to(f32)": 1,
            f"sum((v - {last}) * (v - {last}){axis})": 4 * (i > 0),
        }
        if axis:
            forms[
                f"(reduce(after, (2 * (v > {last}).to(u32) + 1, (v > 0).to(u32)){axis})[1] % 99).to(f32)"
            ] = 1
        lines.append(f"a{i} = {(form := dice.weighted(forms))}")
        is_exact = ") * (" not in form
        k.declare(f"t{i}", "f32", dimensions, "out ", tolerance=(0, 0) if is_exact else (2e-5, 0))
        lines.append(f"t{i}[{at}] = a{i}")
        last = f"clip(a{i}, -9, 9){back}" if is_exact else last
    return lines, f"v - {last}"


def _chain(k, dice):
    length, width = dice.pick([(2100, 32), (2304, 19), (4500, 9), (33_000, 1)])
    k.numbers |= {"K": length, "N": width}
    is_in_place = dice.chance(25)
    data = dice.pick(["small", "small", "special"])
    k.declare("x", "f32" if is_in_place else dice.pick(["f32", "bf16"]), "KN", "inout " * is_in_place, data)
    lines, value = _links(k, dice, "x[:, n]", ", axis=0", "[None, :]", "n", "N")
    if is_in_place or dice.chance(50):
        k.declare("y", "f32", "KN", "inout ")
        lines.append(f"{'x' if is_in_place else 'y'}[:, n] = {value}")
    return k.case(f"n in tiles(N{dice.pick(['', '', ', size=16'])})", lines)


def _groups(k, dice):
    groups, width = dice.pick([2, 6, 8]), dice.pick([2, 3, 5, 10])
    k.numbers |= {"P": dice.pick([257, 300, 600]), "C": groups * width, "G": groups}
    k.declare("x", dice.pick(["f32", "bf16", "i8"]), "PC")
    k.declare("y", "f32", "PC", "out ")
    run = dice.pick([f"g * {width} : (g + 1) * {width}", f"g * (C // {groups}) : (g + 1) * (C // {groups})"])
    lines, value = _links(k, dice, f"x[:, {run}]", "", "", "g", "G")
    return k.case(f"g in range({groups})", [*lines, f"y[:, {run}] = {value} + g"])


def spreading(dice):
    return dice.weighted({_scatters: 2, _chain: 3, _groups: 2})(_Kernel(dice), dice)
