"""Products of block-scaled narrow numbers, in the many ways to store, cut and sum them.

Elements are multiples of a half and scales are powers of two, so every sum is exact in f32.
"""

from tests.fuzz.case import Case, Tensor

_TARGETS = {"sm_100a": 4, "sm_90a": 3, "sm_80": 1, "sm_86": 1}
_FORMS = ["acc += {}"] * 5 + ["acc -= {}", "acc = {} + acc", "acc += 2 * {}", "acc = maximum(acc, {})"]


class Program:
    def __init__(self, dice):
        self.dice, self.tidy = dice, dice.chance(65)
        self.parameters, self.tensors, self.numbers, self.axes = [], [], {}, []
        self.scale_type, self.block = dice.pick([("f8e4m3", 16), ("f8e8m0", 32)])
        self.scales_in_a_step = dice.pick([8, 4, 16, 16, 32, 2, 1, 6, 17, 72])
        whole = dice.pick([1, 2, 3]) * self.scales_in_a_step
        self.blocks = whole + dice.pick([0, 0, 1, self.scales_in_a_step // 2])
        self.batch = []
        if dice.chance(20):
            self.batch = [self.size("B", 2)]
            self.axes.append("i in range(B)")

    def size(self, name, length):
        self.numbers[name] = length
        return name

    def tensor(self, name, dtype, dimensions, data, access=""):
        dice, rank = self.dice, len(dimensions)
        shape = tuple(
            eval(dimension, {"cdiv": lambda a, b: -(-a // b)}, self.numbers) for dimension in dimensions
        )
        order, layout = list(range(rank)), (16, 0)
        if dice.chance(12):
            order[-2:] = order[-2:][::-1]
        if not self.tidy and dice.chance(50):
            layout = dice.pick([1, 8]), dice.pick([0, 1, 4])
        self.parameters.append(f"{access}{name}: {dtype}[{', '.join(dimensions)}]")
        self.tensors.append(Tensor(name, dtype, shape, data, tuple(order), (1,) * rank, *layout))
        return name

    def side(self, name):
        """The dimension, the index and the extent of the result's rows or columns."""
        dice, size = self.dice, name.upper()
        style = dice.weighted({"tiles": 8, "sized": 4, "constant": 3, "vector": 1, "whole": 1, "ragged": 1})
        if style in ("constant", "vector"):
            length = "1" if style == "vector" else str(dice.pick([64, 16, 128, 8, 40, 256, 2]))
            return length, ":", length
        length = dice.pick([130, 64, 1, 17, 200, 264])
        self.size(size, length)
        if style == "whole":
            return size, ":", size
        bounds = size
        if style == "ragged":
            ends = self.tensor(f"{name}_ends", "i32", ["3"], (0, length // 3, length - length // 5))
            self.axes.append(f"{name}_part in range(2)")
            bounds = f"{ends}[{name}_part], {ends}[{name}_part + 1]"
        sized = f", size={dice.pick([128, 64, 16, 80, 192, 7, 256])}" * (style == "sized")
        self.axes.append(f"{name} in tiles({bounds}{sized})")
        return size, name, name

    def part(self, name, dtype, data, side, per_scale):
        """The text of this step's part of a new tensor: rows, by the summed axis."""
        (dimension, index, _), count = side, per_scale * self.scales_in_a_step
        dimensions, indices = [dimension, f"{per_scale} * S"], [index, f"{count} * j : {count} * (j + 1)"]
        batch = self.batch if self.dice.chance(70) else []
        turn = -1 if self.dice.chance(20) else 1
        self.tensor(name, dtype, [*batch, *dimensions[::turn]], data)
        return f"{name}[{', '.join(['i'] * len(batch) + indices[::turn])}]" + ".T" * (turn < 0)

    def operand(self, name, dtype, side):
        dice = self.dice
        if dice.chance(12):
            values = self.part(name, dice.pick(["bf16", "f32"]), "small", side, self.block) + f".to({dtype})"
        elif dtype == "f4e2m1":
            values = self.part(name, "u8", "wild", side, self.block // 2) + ".bitcast(f4e2m1)"
        else:
            values = self.part(name, dtype, "small", side, self.block)
        if dice.chance(6):
            return values, f"full([{side[2]}, {self.scales_in_a_step}], 2, {self.scale_type})"
        stored = "f32" if dice.chance(12) else self.scale_type
        data = "signed scales" if self.scale_type == "f8e4m3" and dice.chance(25) else "scales"
        return values, self.part(f"{name}_scales", stored, data, side, 1) + f".to({self.scale_type})"

    def product(self, left, right):
        (a, a_scales), (b, b_scales) = left, right
        style = self.dice.weighted({"scaled": 8, "turned": 1, "by hand": 2})
        if style == "scaled":
            return f"scaled_dot({a}, {a_scales}, {b}.T, {b_scales}.T)"
        if style == "turned":
            return f"scaled_dot({b}, {b_scales}, {a}.T, {a_scales}.T).T"
        x, y = (f"({v} * repeat({s}, {self.block}, axis=1)).to(bf16)" for v, s in (left, right))
        return f"({x} @ {y}.T)"

    def loop(self, body, steps):
        dice = self.dice
        style = dice.weighted({"for": 8, "once": 2, "while": 1, "branch": 1, "break": 1, "from data": 1})
        if style == "once":
            return ["j = 0", *body]
        if style == "from data":
            steps = self.tensor("steps", "i32", [], (dice.below(4),)) + "[()]"
        elif style == "branch":
            body = ["if j != 1:", *_indented(body)]
        elif style == "break":
            body = [*body, "if j == 1:", "    break"]
        if style == "while":
            return ["j = 0", f"while j < {steps}:", *_indented([*body, "j += 1"])]
        return [f"for j in range({steps}):", *_indented(body)]

    def epilogue(self, rows, columns):
        dice, at = self.dice, ", ".join(["i"] * len(self.batch) + [rows[1], columns[1]])
        dimensions = [*self.batch, rows[0], columns[0]]
        lines = [
            f"{self.tensor('c', dice.pick(['f32', 'f32', 'bf16']), dimensions, 'small', 'out ')}[{at}] = acc"
        ]
        if columns[0].isdigit() and int(columns[0]) % 2 == 0 and dice.chance(50):
            packed = self.tensor("d", "u8", [*dimensions[:-1], f"{columns[0]} // 2"], "small", "out ")
            lines.append(f"{packed}[{at}] = (acc * 0.015625).to(f4e2m1).bitcast(u8)")
        return lines

    def case(self, rows, columns, loop, optional, targets):
        dice = self.dice
        lines = [f"acc = zeros([{rows[2]}, {columns[2]}], f32)", *loop, *self.epilogue(rows, columns)]
        head = ["kernel fuzzed(", *(f"    {parameter}," for parameter in self.parameters), "):"]
        grid = f"grid {', '.join(self.axes)}".strip() + ":"
        source = "\n".join([*head, *_indented([grid, *_indented(lines)]), ""])
        without = (dice.pick(optional),) * dice.chance(10)
        return Case(
            source, tuple(self.tensors), self.numbers, dice.below(1000), dice.weighted(targets), None, without
        )


def _indented(lines):
    return [f"    {line}" for line in lines]


def scale(dice):
    p = Program(dice)
    p.size("S", p.blocks)
    rows, columns = p.side("m"), p.side("n")
    choices = ["f4e2m1"] + ["f8e4m3", "f8e5m2"] * (p.scale_type == "f8e8m0")
    first = dice.pick(choices)
    second = dice.pick(choices) if dice.chance(35) else first
    values, scales = p.operand("a", first, rows)
    body = [f"x, x_scales = {values}, {scales}"]
    for name in ["b", "b2"][: 1 + dice.chance(20)]:
        body.append(dice.pick(_FORMS).format(p.product(("x", "x_scales"), p.operand(name, second, columns))))
    loop = p.loop(body, f"cdiv(S, {p.scales_in_a_step})")
    return p.case(rows, columns, loop, ["pipeline-loops", "simplify", "interleave-operands"], _TARGETS)
