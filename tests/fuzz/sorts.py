"""Sorts and top-k of every type, along either axis, at lengths on both sides of each lowering's limits."""

from tests.fuzz.case import Case, Tensor, passes_left_out

_TYPES = {"f32": 5, "bf16": 3, "f16": 1, "f8e4m3": 1, "f8e5m2": 1, "f64": 1}
_TYPES |= {"i32": 2, "u32": 1, "i64": 1, "u64": 1, "i16": 1, "i8": 1, "u8": 1, "bool": 1}
_WALKS = [
    ["grid m in tiles(M):"],
    ["grid m in tiles(M):"],
    ["grid m in tiles(M, size=2):"],
    ["grid:", "for m in tiles(M):"],
    ["grid m in tiles(M):", "if m.start < M * N:"],
]
_ROWS = ["x[m, :]", "x[m, :]", "where(arange(N) % 3 == 0, x[m, 1 : N + 1], x[m, :])"]


def sorts(dice):
    power = 1 << dice.pick([2, 5, 7, 9, 10, 12, 13, 14, 15])
    width = dice.pick([power, dice.between(power // 2 + 1, power)])
    k = dice.between(1, min(width, dice.pick([4, 40, 300]))) if dice.chance(50) else None
    numbers = {"M": dice.between(1, max(1 + dice.chance(40), 2048 // power)), "N": width}
    dtype, data = dice.weighted(_TYPES), dice.pick(["small", "special", "wild", "wild"])
    row, is_across, backwards = dice.pick(_ROWS), dice.chance(25), dice.chance(50)
    turn = ".T" * is_across
    options = f"axis={int(not is_across)}, {'largest' if k else 'descending'}={backwards}"
    if k:
        lines = [f"values, at = topk({row}{turn}, {k}, {options})"]
    else:
        lines = [f"values, at = sort({row}{turn}, {options}), argsort({row}{turn}, {options})"]
    stores = [f"y[m, :] = values{turn}", f"order[m, :] = at{turn}"]
    lines += dice.pick([stores, stores[:1], [f"y[m, :] = take_along_axis({row}, at{turn}, axis=1)"]])
    head = dice.pick(_WALKS)
    source = (
        f"kernel fuzzed(x: {dtype}[M, N], out y: {dtype}[M, {k or 'N'}], inout order: i64[M, {k or 'N'}]):\n"
    )
    source += "".join(f"{'    ' * (1 + min(i, len(head)))}{line}\n" for i, line in enumerate(head + lines))
    tensors = tuple(
        Tensor(name, type, (numbers["M"], length), data, dice.pick([(0, 1), (0, 1), (1, 0)]), (1, 1))
        for name, type, length in (
            ("x", dtype, width),
            ("y", dtype, k or width),
            ("order", "i64", k or width),
        )
    )
    target, without = dice.pick(["sm_90a", "sm_90a", "sm_80", "sm_86"]), passes_left_out(dice, 4)
    return Case(source, tensors, numbers, dice.below(1000), target, None, without)
