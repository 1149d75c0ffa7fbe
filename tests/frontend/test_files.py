"""Files as people save them, imports, and the lexical rules."""

import re

import pytest

from tests.frontend.harness import evaluate, run, same
from tilec.dialects import print_ir
from tilec.errors import CompileError
from tilec.frontend import load_file, load_source

SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian, no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-32 big-endian, no mark": lambda text: text.encode("utf-32-be"),
    "UTF-32 little-endian, no mark": lambda text: text.encode("utf-32-le"),
    "Windows-1252": lambda text: f"# größer – ×2\n{text}".encode("cp1252"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "trailing blanks": lambda text: (text.replace("\n", " \t\n\n") + "   ").encode(),
    "indented as a whole": lambda text: re.sub("(?m)^", "  ", text).encode(),
    "DOS end of file": lambda text: text.encode() + b"\x1a",
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_how_a_file_is_saved_does_not_matter(way, examples, tmp_path):
    original, saved = examples / "softmax.tile", tmp_path / "softmax.tile"
    saved.write_bytes(SAVED_AS[way](original.read_text(encoding="utf-8")))
    expected, actual = (print_ir(load_file(path).build("softmax", {})[0]) for path in (original, saved))
    assert actual == expected


def test_words_that_open_statements_can_be_names():
    source = """
    kernel grid(kernel: f32[N], temp: f32, out out: f32[N]):
        const = 2; example = const \\
            + 1
        grid fn in tiles(N):  # a comment
            require, tune = kernel[fn], temp if temp else 1
            out[fn] = require / tune * example
    """
    same(run(source, kernel=[2, 4], temp=2), [3, 6])


def test_names_need_not_be_ascii():
    source = """
    kernel größe(x: f32[Ñ], ε: f32, out y: f32[Ñ]):
        grid μ in tiles(Ñ), _ in range(1):
            σ = x[:][μ]
            y[μ] = σ + ε
    """
    same(run(source, x=[1, 2], ε=1), [2, 3])


def test_numbers_and_precedence_are_pythons():
    for text in (
        "0x1E+1_0 - 0b11 * 0o7",
        "-2 ** 2 + 1e1 + .5 + 2. ** -1",
        "1 | 2 ^ 7 & 1 << 2 + 0",
        "not 1 < 2 or 3",
    ):
        same(evaluate(text), eval(text))


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.tile").write_text(text)
    return folder / "main.tile"


def test_an_import_sees_its_own_files_names(tmp_path):
    path = write(
        tmp_path,
        base="const SCALE = 7",
        helpers="from base import SCALE\nfn scaled(x): return x * SCALE\nkernel other(): pass",
        main="from helpers import (scaled as f, other)\nconst SCALE = 0\n"
        "kernel k(n: i32, out y: i32[] = f(n)): pass",
    )
    program = load_file(path)
    assert list(program.declarations) == ["k"]
    assert set(program.sources) == {str(tmp_path / f"{name}.tile") for name in ("base", "helpers", "main")}
    assert 'value="7"' in print_ir(program.build("k", {})[0])


@pytest.mark.parametrize(
    ("other", "words", "file"),
    [
        (None, "cannot read .*other.tile", "main"),
        ("fn gelo(x): return x", "did you mean `gelo`", "main"),
        ("from main import gelu", "main.tile imports other.tile imports main.tile", "other"),
        ("fn gelu(x) return x", "fn gelu\\(x\\) return x\n {11}\\^", "other"),
    ],
)
def test_import_errors(other, words, file, tmp_path):
    with pytest.raises(CompileError, match=words) as caught:
        load_file(write(tmp_path, main="from other import gelu", **({"other": other} if other else {})))
    assert caught.value.file == str(tmp_path / f"{file}.tile")


def test_what_is_no_source_is_refused(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x7fELF\x02\x01\x00\xff")
    (tmp_path / "cut").write_bytes("kernel".encode("utf-16")[:-1])
    for name, words in (
        ("binary", "U\\+007F"),
        ("cut", "damaged, or in an old encoding"),
        ("absent", "cannot read"),
        ("", "cannot read"),
    ):
        with pytest.raises(CompileError, match=words):
            load_file(tmp_path / name)


def test_an_empty_file_has_no_kernels():
    assert load_source("").declarations == load_source('"""Notes."""\n# more').declarations == {}
