"""A wrong program is refused at the right place, with a remedy. In each case `§` marks that place."""

import pytest

from tests.frontend.harness import refusal

PRELUDE = """\
fn loop(x): return again(x)
fn again(x): return loop(x)
fn wider(a, b): return a + 0.5
kernel copy[D = 4](a: f32[M, D], out b: f32[M, D]): pass
kernel k(x: f32[M, N], w: bf16[N, N], u: u64[M], out y: f32[M, N], out h: f16[M], count: i32):
"""

IN_A_GRID = [
    ("t = §cont + 1", "did you mean `count`"),
    ("t = §tl.load(x)", "not Triton"),
    ("t = §np.exp(x[m, n])", "no prefix"),
    ("t = §x[-1, n]", "N - 1"),
    ("t = §x[m, :-1]", "negative constant -1"),
    ("t = §x[m]", "rank 2, but has 1 index"),
    ("t = §x[m, 1.5]", "must be an integer"),
    ("t = §x[m, x[0, n] > 0]", "where=c"),
    ("t = §x[m, [0, 1]]", "list cannot be an index"),
    ("t = §x[m, 0:m.start]", "length of a slice"),
    ("t = §x[m, n][1:]", "the range `m`"),
    ("t = §x[m, ::-1]", "at least 1"),
    ("t = §max(x[m, n], 0)", "maximum(a, b)"),
    ("t = §sum(x[m, n], dim=1)", "axis="),
    ("t = §sum(x[m, n], axis=2)", "no axis 2"),
    ("t = §load(x[m, n], other=0)", "fill="),
    ("t = x[m, n].§sum()", "write `sum(x, …)`"),
    ("t = x[m, n].§astype(f16)", "x.to(f32)"),
    ("t = §f16(1)", "x.to(f16)"),
    ("t = x[m, n] §@ w[n, n]", "`a @ b.to(f32)` loses nothing"),
    ("t = x[m, n] §@ x[m, n]", "extents n and m differ"),
    ("t = zeros([128, 128], f32) §+ x[m, n]", "zeros([m, n], f32)"),
    ("t = x[m, :] §+ x[m, n]", "N comes from line 7, column 13; n comes from the `tiles` at line 6"),
    ("§y[m, n] = x[m, n].T", "cannot broadcast a tile f32[n, m] to [m, n]"),
    ("§y[m, 0] = x[m, n]", "more axes"),
    ("t = x §* 2", "`x[:, :]`"),
    ("t = m §< 3", "`.index`"),
    ("t = u[m] §+ count", "u64 and i32"),
    ("t = count §+ 2**31", "does not fit i32"),
    ("t = u[m] §> -1", "does not fit u64"),
    ("t = §where(x[m, 0] > 0, h[m], -1e30)", "does not fit f16"),
    ("t = x[m, n] §^ 2", "`**`"),
    ("t = x[m, n] > 0 §& x[m, n] < 1", "brackets"),
    ("t = x[m, n].§bitcast(f16)", "f32 has 32 bits and f16 has 16"),
    ("t = §zeros([len(m)], f32)", "write `m` itself"),
    ("t = §reshape(x[m, n], [n, m])", "constant extents only"),
    ("t = §concat([x[m, n], x[m, n]], axis=1)", "constant extents only"),
    ("t = §pad(x[m, n], 0)", "size=128"),
    ("t = §reduce(wider, u[m])", "must return u64"),
    ("t = §scaled_dot(1, 2, 3, 4)", "expected a tile"),
    ("t = §tiles(N, size=count)", "known at compile time"),
    ("a, b = 1, 2; §c, d = a", "cannot unpack"),
    ("max = 1; t = §max(x[m, n])", "rename the variable"),
    ("§x[m, n] = 0", "read only"),
    ("t = x[m, n]; t.§T[0, 0] = 1", "cannot be stored into"),
    ("t = x[m, n]; §t[arange(2), 0] = 1", "at a tile of indices"),
    ("§atomic_max(h[m], 1)", "32- or 64-bit"),
    ("y[m, n] §== 0", "not used"),
    ("if x[m, n] §> 0: pass", "`where`"),
    ("t = (x[m, n] > 0) §and (x[m, n] < 1)", "`&`"),
    ("assert x[m, n] §> 0", "all(c)"),
    ("for i in §N: pass", "range(n)"),
    ("t = 0.0\n§for k in tiles(N): t += x[m, k]", "zeros(shape, T)"),
    ("t = w[n, n]\n§for i in range(3): t = t * 2", "bf16[n, n] before this loop"),
    ("for i in range(3): t = i\ns = §t", "only inside the loop on line 7"),
    ("if count: t = 1\ns = §t", "only one side"),
    ("t = x[m, n]\nif count: t = x[m, 0]\ns = §t", "keeps its type and extents"),
    ("§break", "inside a `for`"),
    ("§return", "`out` tensors"),
    ("§require N > 0", "`assert`"),
    ("§grid i in range(2): pass", "one `grid`"),
    ("§copy(x)", "inside a grid"),
]

IN_A_KERNEL = [
    ("t = §x[0, 0]", "inside a grid"),
    ("t = §arange(4)", "inside a grid"),
    ("§while N: pass", "inside a grid"),
    ("§assert N > 0", "`require`"),
    ("grid i in range(§y[0, 0].to(i32)): y[1, 1] = 0", "the grid writes"),
    ("grid i in range(sum(§u[:])): pass", "scalars alone"),
    ("t = 0\ngrid: t += 1\ngrid: s = §t", "`temp`"),
    ("for i in range(3):\n    temp t: f32[§i]", "sizes and scalar parameters alone"),
    ("temp t: §f4e2m1[N]", "tiles alone"),
    ("§copy(x)", "is a compile-time parameter, but here it is N"),
    ("§copy(w, D=4)", "must be f32[N, 4], but w is bf16[N, N]"),
    ("§copy(u)", "rank 2"),
    ("§copy(y, b=y)", "`inout`"),
    ("§copy(y, b=x)", "read only"),
    ("§copy()", "needs its argument `a`"),
    ("example §Q = 1", "not a size or a parameter"),
    ("example §x = [[1, 2], [3]]", "differ in length"),
    ("tune B = 1 in §2", "values that tuning may try"),
]

WHOLE_FILES = [
    ("§def k(x):\n    pass", "kernel name(…)"),
    ("§@triton.jit\nkernel k(): pass", "no decorators"),
    ("§import numpy as np", "need no import"),
    ("§BLOCK = 128", "const NAME = value"),
    ("kernel k()§\n    pass", "expected `:`"),
    ("kernel k():\n§pass", "an indented block"),
    ("kernel k():\n    a = 1\n      §b = 2", "no block starts"),
    ("kernel k():\n    a = 1\n  §b = 2", "matches no block"),
    ("kernel k():\n        a = 1\n\t§b = 2", "tabs and spaces"),
    ("kernel k():\n    a = §(1 +\n    b = 2", "never closed"),
    ("kernel k():\n    a = (1§]", "does not match"),
    ("kernel k():\n    a = 1 +§\n", "expected a value"),
    ('kernel k():\n    §"""doc\n', "never closed"),
    ("kernel k():\n    require 1, §“why”", "straight quotes"),
    ("kernel k():\n    a = §1.0f", "no suffix"),
    ("kernel k():\n    if a §= 1: pass", "`==`"),
    ("kernel k():\n    §f(x) = 1", "can be assigned to"),
    ("kernel k[§T](): pass", "needs a value"),
    ("kernel k(x: f32[N], §x: f32[N]): pass", "two parameters"),
    ("kernel k(out §s: f32): pass", "f32[]"),
    ("kernel k(x: §float32[N]): pass", "write `f32`"),
    ("kernel k(x: f32[N §/ 2]): pass", "`//`"),
    ("kernel k(n: i8 = §200): pass", "does not fit i8"),
    ("fn f(): pass\nfn §f(): pass", "two definitions"),
    ("const A = B\nconst B = §A\nkernel k(): a = A", "recursive"),
    ("fn §f(x):\n    if x: return 1\nkernel k(n: i32): a = f(n)", "not on all"),
    ("from other import §f", "tilec.load"),
]


def check(marked, words):
    before = marked[: marked.index("§")].split("\n")
    source = marked.replace("§", "")
    error = refusal(source)
    assert words in f"{error.message}; {error.hint}"
    assert (error.line, error.column) == (len(before), len(before[-1]) + 1)
    assert error.source_line == source.split("\n")[error.line - 1]


def indented(text, width):
    return "".join(f"{' ' * width}{line}\n" for line in text.split("\n"))


@pytest.mark.parametrize(("statements", "words"), IN_A_GRID)
def test_in_a_grid(statements, words):
    check(f"{PRELUDE}    grid m in tiles(M), n in tiles(N):\n{indented(statements, 8)}", words)


@pytest.mark.parametrize(("statements", "words"), IN_A_KERNEL)
def test_in_a_kernel(statements, words):
    check(PRELUDE + indented(statements, 4), words)


@pytest.mark.parametrize(("source", "words"), WHOLE_FILES)
def test_whole_files(source, words):
    check(source, words)


def test_an_error_in_a_fn_names_the_call():
    error = refusal(PRELUDE + "    t = loop(1)")
    assert "`loop` uses `again` uses `loop`" in error.message and error.line == 2
    assert "in `again`, used at <string>:1:20" in error.hint
