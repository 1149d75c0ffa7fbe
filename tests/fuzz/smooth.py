"""Tiny programs for gradients: a chain of stages, each from an M x N matrix to another.

Every function gets arguments within its domain, and values stay near 1, so finite differences can decide.
"""

import contextlib
import textwrap

from tests.fuzz.case import Case, Tensor

_UNARY = """
    tanh(#); sigmoid(#); exp(-abs(#)); erf(#); erfc(#); sin(#); cos(#); tan(0.9 * tanh(#)); atan(#); -(#);
    abs(#); asin(0.9 * tanh(#)); acos(0.9 * sin(#)); sinh(tanh(#)); cosh(tanh(#)); exp2(tanh(#));
    expm1(sin(#)); log(1.5 + sin(#)); log2(1 + abs(#)); log10(2 + cos(#)); log1p(abs(#)); sqrt(1 + (#) ** 2);
    rsqrt(2 + sin(#)); softplus(#); silu(#); gelu(#); gelu(#, approximate="tanh"); maximum(#, 0);
    clip(#, -0.5, 0.7); tanh(#) ** 3; (1 + abs(#)) ** -2; (1 + abs(#)) ** 0.7; 1.5 ** tanh(#); (#) % 0.9;
    (#).to(bf16); (#).to(f16).to(f32); 0.3 * (#)
"""
_BINARY = """
    # + $; # - $; tanh(#) * $; # * sigmoid($); # / (1 + abs($)); maximum(#, $); minimum(#, $); hypot(#, $);
    where(# > 0.1, #, $); where($ > #, 0.5, #); atan2(#, 1 + abs($)); (1.5 + sin(#)) ** tanh($);
    fma(#, tanh($), #); copysign(#, $); # * stop_gradient(tanh($)); # + floor($); # * sign($);
    # % (1 + abs($))
"""
_REDUCED = """
    sum(#, @); mean(#, @); max(#, @); min(#, @); prod(1 + 0.3 * tanh(#), @); logsumexp(#, @); var(#, @);
    reduce(soft_max, #, @); reduce(compose, (sigmoid(#), #), @)[1]
"""
_ALONG = """
    softmax(#, axis=1); 0.3 * cumsum(#, axis=1); 0.3 * cumsum(#, axis=1, reverse=True);
    cumprod(tanh(#), axis=1); scan(compose, (sigmoid($), #), axis=1)[1];
    scan(compose, (tanh(#), $), axis=1, reverse=True)[1]; scan(soft_max, #, axis=1); scan(maximum, #, axis=1);
    scan(segmented, ($ > 0.5, #), axis=1)[1];
    sort(#); sort(#, descending=True); flip(#, 1); roll(#, 1, 1); take_along_axis(#, argsort($), 1);
    # * tanh(sum(topk($, 2)[0], axis=1, keepdims=True)); # + $[:, 1][:, None];
    # * tanh(take_along_axis($, argmax(#, axis=1, keepdims=True), 1))
"""
_HELPERS = """\
fn compose(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]

fn segmented(f, g):
    return f[0] | g[0], where(g[0], g[1], f[1] + g[1])

fn soft_max(a, b):
    return maximum(a, b) + log1p(exp(-abs(a - b)))
"""


class _Program:
    def __init__(self, dice):
        self.dice, self.lines, self.depth, self.count = dice, [], 0, 0
        self.sizes = {"M": dice.between(2, 9), "N": dice.between(3, 9), "K": dice.between(1, 5)}
        self.parameters, self.tensors, self.matrices = {}, [], []

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, head):
        self.line(f"{head}:")
        self.depth += 1
        yield
        self.depth -= 1

    def tensor(self, stem, *dimensions, dtype="f32", data="small", form="{}"):
        name, shape = self.name(stem), tuple(self.sizes.get(d, d) for d in dimensions)
        self.parameters[name] = form.format(f"{name}: {dtype}[{', '.join(map(str, dimensions))}]")
        self.tensors.append(Tensor(name, dtype, shape, data, tuple(range(len(shape))), (1,) * len(shape)))
        return name

    def integers(self, dimension, low, high):
        data = tuple(self.dice.between(low, high) for _ in range(self.sizes[dimension]))
        return self.tensor("ids", dimension, dtype="i32", data=data)

    def matrix(self):
        """Perhaps one that is read elsewhere too."""
        if not self.matrices or self.dice.chance(35):
            self.matrices.append(self.tensor("x", "M", "N"))
            return self.matrices[-1]
        return self.dice.pick(self.matrices)

    def tiles(self, *ends):
        size = self.dice.pick([None, None, 2, 3, 4])
        return f"tiles({', '.join(map(str, ends))}{f', size={size}' * bool(size)})"

    def form(self, table, first, second=None):
        """One of the table's expressions, on variables."""
        text = self.dice.pick(table.split(";")).strip()
        return text.replace("#", first).replace("$", second or first)

    def assign(self, text):
        self.line(f"{(name := self.name('v'))} = {text}")
        return name

    def mixed(self, value, others=lambda: None, most=3):
        """After some elementwise steps. `others` gives a value that broadcasts to it."""
        known = [value]
        for _ in range(self.dice.between(0, most)):
            if self.dice.chance(50):
                other = others() if self.dice.chance(70) else None
                text = self.form(_BINARY, known[-1], self.assign(other) if other else self.dice.pick(known))
            else:
                text = self.form(_UNARY, known[-1])
            known.append(self.assign(f"({text}).to(f32)" if "16" in text else text))
        return known[-1]

    def read(self, columns):
        """Something that broadcasts to the rows `m` and these columns."""
        n = "arange(N)" if columns == ":" else f"{columns}.index"
        choices = [
            lambda: f"{self.matrix()}[m, {columns}]",
            lambda: f"{self.tensor('row', 'N')}[{columns}]",
            lambda: f"{self.tensor('column', 'M')}[m][:, None]",
            lambda: f"{self.tensor('one')}[()]",
            lambda: f"{self.tensor('turned', 'N', 'M')}[{columns}, m].T",
            lambda: f"{self.matrix()}[m {self.dice.pick(['+ 1', '- 1', '* 2', '* 2 + 1'])}, {columns}]",
            lambda: f"{self.matrix()}[M - 1 - m, {columns}]",
            lambda: f"{self.matrix()}[{self.dice.pick(['0', 'M - 1'])}, {columns}]",
            lambda: f"load({self.matrix()}[m + 1, {columns}], fill=0.5, where={n} % 3 != 1)",
            lambda: f"{self.matrix()}[{self.integers('M', -1, self.sizes['M'])}[m], {columns}]",
            lambda: f"{self.matrix()}[m.index // 2, {columns}]",
            lambda: f"{self.matrix()}[m.index, {self.integers('M', 0, self.sizes['N'])}[m]][:, None]",
            lambda: f"rand(7, m.index[:, None] * N + {n})",
        ]
        return self.dice.pick(choices[:5] * 2 + choices)()


def _elementwise(p, x, y):
    with p.block(f"grid m in {p.tiles('M')}, n in {p.tiles('N')}"):
        value = p.mixed(p.assign(f"{x}[m, n]"), lambda: p.read("n"), 4)
        if p.dice.chance(20):
            with p.block(f"if {(flags := p.integers('M', 0, 1))}[0] > 0"):  # 1 / 0 where it is not taken
                p.line(f"{value} = {p.mixed(value, lambda: p.read('n'))} * 0.5 / {flags}[0]")
        p.line(f"{y}[{p.dice.pick(['m, n', 'm, n', 'M - 1 - m, n'])}] = {value}")


def _rows(p, x, y):
    with p.block(f"grid m in {p.tiles('M')}"):
        first = value = p.mixed(p.assign(f"{x}[m, :]"), lambda: p.read(":"), 1)
        for _ in range(p.dice.between(1, 2)):
            if p.dice.chance(45):
                total = p.assign(p.form(_REDUCED, value).replace("@", "axis=1, keepdims=True"))
                if p.dice.chance(25):
                    p.line(f"{p.tensor('each', 'M', form='out {}')}[m] = sum({total}, axis=1)")
                value = p.assign(p.form(_BINARY, value, total))
            else:
                value = p.assign(p.form(_ALONG, value, first))
            value = p.mixed(value, lambda: p.read(":"), 1)
        if p.dice.chance(10):
            p.line(f"{value}[:, 1] = {first}[:, 0] * 2")
        p.line(f"{y}[m, :] = {value}")


def _running(p, x, y):
    """A loop over the columns with a variable for each row."""
    updates = ["a + sum(#, axis=1)", "maximum(a, max(#, axis=1))", "a * prod(1 + 0.2 * tanh(#), axis=1)"]
    ordered = [
        "tanh(a) * 0.8 + sum(#, axis=1)",
        "a * sigmoid(sum(#, axis=1)) + 1",
        "a + sum(sin(# - a[:, None]), axis=1)",
    ]
    is_ordered = p.dice.chance(45)
    stop = p.dice.pick(["N", "N", "N - 1", f"{p.integers('M', 0, p.sizes['N'])}[0]"])
    with p.block(f"grid m in {p.tiles('M')}"):
        p.line(p.dice.pick(["a = full([m], 0.5, f32)", f"a = {x}[m, 0]"]))
        with p.block(f"for n in {f'tiles({stop}, size=2)' if is_ordered else p.tiles(stop)}"):
            value = p.mixed(p.assign(f"{x}[m, n]"), lambda: p.read("n"), 2)
            skips = is_ordered and p.dice.chance(25)
            with p.block("if n.number != 1") if skips else contextlib.nullcontext():
                p.line(f"a = {p.dice.pick(ordered if is_ordered else updates).replace('#', value)}")
            if is_ordered and p.dice.chance(20):
                p.line(f"if {p.integers('N', 0, 2)}[n.start] == 0: break")
        with p.block(f"for n in {p.tiles('N')}"):
            p.line(f"{y}[m, n] = {p.form(_BINARY, p.assign(f'{x}[m, n]'), 'a[:, None]')}")


def _recurrence(p, x, y):
    """A state that is carried down the rows, and stored at each."""
    with p.block(f"grid n in {p.tiles('N')}"):
        p.line(p.dice.pick(["h = zeros([n], f32)", f"h = {p.tensor('first', 'N')}[n]"]))
        p.line("g = full([n], 0.3, f32)")
        with p.block(f"for i in {p.dice.pick(['range(M)', 'range(M)', 'range(M - 1, -1, -1)'])}"):
            value = p.mixed(p.assign(f"{x}[i, n]"), lambda: p.dice.pick(["h", "g", f"{p.matrix()}[i, n]"]), 2)
            steps = [
                "h = h * sigmoid(g) + #",
                "h = tanh(h + #)",
                "h, g = 0.5 * g + #, sin(h)",
                "h += 0.3 * #",
            ]
            p.line(p.dice.pick(steps).replace("#", value))
            if p.dice.chance(20):
                with p.block(f"if {p.integers('M', 0, 1)}[i] > 0"):
                    p.line(f"g = g * 0.5 + {value}")
            if p.dice.chance(15):
                with p.block(f"for j in range({p.dice.pick(['2', 'i', 'K'])})"):
                    p.line(f"h = sin(h) + 0.2 * {x}[j, n]")
            p.line(f"{y}[i, n] = h")


def _product(p, x, y):
    weights = p.tensor("w", "N", "N")
    with p.block(f"grid m in {p.tiles('M')}, n in {p.tiles('N')}"):
        if p.dice.chance(25):
            p.line(f"acc = {p.mixed(p.assign(f'{x}[m, :]'), most=1)} @ {weights}[:, n]")
        else:
            p.line("acc = zeros([m, n], f32)")
            with p.block(f"for k in {p.tiles('N')}"):
                left = p.mixed(p.assign(f"{x}[m, k]"), lambda: p.read("k"), 1)
                right = p.dice.pick([f"{weights}[k, n]", f"{weights}[n, k].T", f"tanh({weights}[k, n])"])
                p.line(f"acc += {left} @ {right}")
        p.line(f"{y}[m, n] = {p.mixed(p.assign('0.4 * acc'), lambda: p.read('n'), 2)}")


def _attention(p, x, y):
    dice, keys, values = p.dice, p.matrix(), p.matrix()
    mask, low, high = dice.pick([
        (None, 0, "M"),
        ("gap >= 0", 0, "m.stop"),
        ("gap >= 0", 0, "M"),
        ("gap <= 0", "m.start", "M"),
        ("(gap >= 0) & (gap < 3)", "maximum(m.start - 2, 0)", "m.stop"),
    ])  # fmt: skip
    spans = [(low, high)]
    if dice.chance(25):  # in two loops, which meet at an edge of the rows' tile
        edge = "m.stop" if low == "m.start" else "m.start"
        spans = [(low, edge), (edge, high)]
    with p.block(f"grid m in {p.tiles('M')}"):
        p.line("top, total, acc = full([m], -3.4028234e38, f32), zeros([m], f32), zeros([m, N], f32)")
        with p.block(f"for n in {p.tiles(*spans[0])}"):
            start = len(p.lines)
            p.line(f"s = {x}[m, :] @ {keys}[n, :].T * {dice.pick([0.3, 1, 4])}")
            if dice.chance(35):
                p.line(dice.pick(["s = 2 * tanh(s / 2)", f"s += {p.tensor('bias', 'M', 'M')}[m, n]"]))
            if mask:
                p.line("gap = m.index[:, None] - n.index[None, :]")
                p.line(f"s = where({mask}, s, {dice.pick(['-inf', '-1e30'])})")
            p.line("new_top = maximum(top, max(s, axis=1))")
            p.line("p, keep = exp(s - new_top[:, None]), exp(top - new_top)")
            p.line("total = total * keep + sum(p, axis=1)")
            weights = dice.pick(["p", "p", "where(rand(3, m.index[:, None] * M + n.index) < 0.7, p, 0)"])
            p.line(f"acc = acc * keep[:, None] + {weights} @ {values}[n, :]")
            p.line("top = new_top")
        if spans[1:]:
            body = p.lines[start:]
            p.line(f"for n in {p.tiles(*spans[1])}:")
            p.lines += body
        p.line(
            f"{y}[m, :] = {dice.pick(['acc / total[:, None]'] * 3 + ['acc * (1 / (total + 0.5))[:, None]'])}"
        )
        if dice.chance(35):
            each = p.tensor("each", "M", form="out {}")
            p.line(f"{each}[m] = {dice.pick(['top + log(total)', 'top', 'total'])}")


def _scatter(p, x, y):
    p.line(f"temp {(sums := p.name('sums'))}: f32[M, N] = {p.dice.pick([0, 0, 0.5])}")
    with p.block(f"grid m in {p.tiles('M')}, n in {p.tiles('N')}"):
        value = p.mixed(p.assign(f"{x}[m, n]"), lambda: p.read("n"), 1)
        rows = p.tensor("ids", "M", dtype="i32", data=tuple(p.dice.shuffled(range(p.sizes["M"]))))
        p.line(p.dice.pick([
            f"atomic_add({sums}[{p.integers('M', -1, p.sizes['M'])}[m], n], {value})",
            f"atomic_add({sums}[m + 1, n], {value}, where={value} > 0)",
            f"atomic_add({sums}[0, n], sum({value}, axis=0))",
            f"{sums}[{rows}[m], n] = {value}",
            f"store({sums}[m, n], {value}, where=n.index % 2 == 0)",
            f"{sums}[m * 2, n] = {value}",
            f"{sums}[m, n] += {value}",
        ]))  # fmt: skip
        if p.dice.chance(25):
            p.line(f"atomic_add({p.tensor('total', form='out {} = 0')}[()], sum({value}))")
    _elementwise(p, sums, y)


def _ragged(p, x, y):
    cuts = sorted(p.dice.between(0, p.sizes["M"]) for _ in range(2))
    starts, gains = (
        p.tensor("starts", 4, dtype="i32", data=(0, *cuts, p.sizes["M"])),
        p.tensor("gains", 3, "N"),
    )
    with p.block(f"grid e in range(3), m in {p.tiles(f'{starts}[e]', f'{starts}[e + 1]')}"):
        value = p.assign(f"{x}[m, :] * {gains}[e, :]")
        if p.dice.chance(40):
            with p.block(f"for k in {p.tiles(f'{starts}[e]', f'{starts}[e + 1]')}"):
                p.line(f"{value} += tanh({x}[m, :] @ {x}[k, :].T * 0.2) @ {x}[k, :]")
        p.line(f"{y}[m, :] = {p.mixed(value, lambda: p.read(':'), 1)}")


def _stencil(p, x, y):
    taps = p.tensor("taps", 3)
    with p.block(f"grid m in {p.tiles('M')}, n in {p.tiles('N')}"):
        p.line("acc = zeros([m, n], f32)")
        with p.block(f"for d in {p.dice.pick(['range(3)', '(0, 1, 2)'])}"):
            at = p.dice.pick(
                ["m + d - 1, n", "m, n - d", "m + d, n * 2 - d", "clip(m.index + d - 1, 0, M - 1), n"]
            )
            p.line(p.dice.pick([f"acc += {x}[{at}] * {taps}[d]", f"acc = maximum(acc, {x}[{at}])"]))
        p.line(f"{y}[m, n] = acc")


def _by_the_row(p, x, y):
    """Scalars, and tiles of a constant shape."""
    with p.block("grid i in range(M)"):
        value = p.assign(f"{x}[i, 0:6]")
        p.line(p.dice.pick([
            "t = reshape(reshape(#, [2, 3]).T, [6])",
            "t = concat([#[3:6], -#[0:3]], 0)",
            "t = repeat(#[0:6:2], 2, 0)",
            "t = reshape(stack([#[0:3], tanh(#[3:6])], 1), [6])",
            "t = # if #[0] > 0 else sin(#) * #[1]",
            "t = reshape(#, [6, 1]) @ tanh(#[0:1])",
        ]).replace("#", value))  # fmt: skip
        if p.dice.chance(30):
            total = p.form(_REDUCED, f"{x}[i, :]").replace("@", "axis=0")
            with p.block(f"if {p.integers('M', 0, 1)}[i] > 0"):
                p.line(f"t = t * sin({total})")
            with p.block("else") if p.dice.chance(50) else contextlib.nullcontext():
                p.line(f"t = t + cos({total})")
        if p.dice.chance(15):
            p.line("count = 0")
            with p.block(f"while count < {p.integers('M', 0, 3)}[i]"):
                p.line(f"t, count = sin(t) + 0.5 * {value}, count + 1")
        p.line(f"{y}[i, :] = {x}[i, :] * tanh(sum(t * cos(arange(6))))")


_STAGES = {_elementwise: 5, _rows: 8, _running: 5, _recurrence: 4, _product: 4, _attention: 4}
_STAGES |= {_scatter: 3, _ragged: 2, _stencil: 2, _by_the_row: 2}


def smooth(dice):
    p, callees, count = _Program(dice), [], dice.weighted({1: 5, 2: 4, 3: 1})
    x = p.matrix()
    for number in range(count):
        y = p.tensor("y", "M", "N", form="out {}") if number == count - 1 or dice.chance(15) else p.name("h")
        if y not in p.parameters:
            p.line(f"temp {y}: f32[M, N]")
        start, known = len(p.lines), len(p.parameters)
        dice.weighted(_STAGES)(p, x, y)
        body = "\n".join(p.lines[start:])
        if dice.chance(20) and not any("out " in text for text in list(p.parameters.values())[known:]):
            read = {name: f"{name}: f32[M, N]" for name in (x, *p.matrices)} | dict(
                list(p.parameters.items())[known:]
            )
            header = f"kernel step{number}({', '.join(read.values())}, K: i64, out {y}: f32[M, N]):"
            callees.append(f"{header}\n{textwrap.indent(body, '    ')}\n")
            p.lines[start:] = [f"step{number}({', '.join(read)}, K, {y}={y})"]
        p.matrices.append(x := y)
    body = textwrap.indent("\n".join(p.lines), "    ")
    declared = "".join(f"    {text},\n" for text in (*p.parameters.values(), "K: i64"))
    source = "\n".join([_HELPERS, *callees, f"kernel fuzzed(\n{declared}):\n{body}\n"])
    target = dice.pick(["sm_90a", "sm_80"])
    return Case(source, tuple(p.tensors), {"K": p.sizes["K"]}, dice.below(1 << 16), target, None, ())
