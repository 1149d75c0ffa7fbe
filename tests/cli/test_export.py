"""`tilec compile --emit c`: its files, and the users' text in them."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from tests.export.harness import STRICT, build_mock, cuda_include, run_tool

AWKWARD = '''
kernel int[T = f32](errno: T[t], 温度: f32, workspace: i32[stream], new: bool, out NULL: T[t]):
    """Ends */ early /* again ??/
    #error \\\\
    \\u202e 温度 \\x00 \\r#error"""
    require t > 0, "\\"); abort(); // \\\\ \\n é1 %n"
    grid n in tiles(t):
        NULL[n] = errno[n] * 温度 + workspace[0] if new else errno[n]

kernel größe(out y: f32[]):
    grid:
        y[()] = 1

kernel idle():
    require 1 > 0, "always"
'''
COPY = "kernel {0}[T = f32](x: T[{1}], out y: T[{1}]):\n    grid n in tiles({1}):\n        y[n] = x[n]\n"
EARLIER = "/* Exported by tilec for sm_80, in format 1. Do not edit. */"
QUICK = "--emit c --target sm_90a --no-fallbacks"


def test_names_and_docstrings_stay_valid_c_and_cpp(tilec_command, tmp_path):
    Path("k.tile").write_text(AWKWARD, encoding="utf-8")
    tilec_command(f"compile k.tile {QUICK} -o '3 größen-x.h'")
    tilec_command(f"compile vector_add.tile {QUICK} -o add")
    Path("user.c").write_text(
        '#include <errno.h>\n#define t 4\n#include "3 größen-x.h"\n#include "add.h"\n#include "add.h"\n'
        "int main(void) {\n"
        "    return kernels_3_gr_uf6_udfen_x_idle_launch(0, 0, 0) != TILEC_ERROR_NO_CONTEXT;\n}\n",
        encoding="utf-8",
    )
    build_mock(tmp_path, "-c")
    for compiler in (["gcc", "-std=c99"], ["g++"]):
        run_tool(
            *compiler,
            *STRICT,
            "user.c",
            "3 größen-x.c",
            "add.c",
            "mock_driver.o",
            "-lm",
            folder=tmp_path,
        )
        subprocess.run(["./a.out"], check=True)
    assert "Ends * / early" in Path("3 größen-x.h").read_text(encoding="utf-8")


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_example_program(tilec_command, tmp_path, real):
    tilec_command(f"compile softmax.tile -o softmax.c {'--emit c' if real else f'{QUICK} -D N=3'}")
    if not real:
        build_mock(tmp_path, "-shared", "-o", "libcuda.so")
    link = ["-l:libcuda.so.1"] if real else ["-L.", "-lcuda", f"-Wl,-rpath,{tmp_path}"]
    sources = ["-I.", "-isystem", cuda_include(), "export/main.c", "softmax.c"]
    run_tool("gcc", "-std=c99", "-O2", *STRICT, *sources, *link, "-lm", "-pthread", folder=tmp_path)
    printed = subprocess.check_output(["./a.out"], text=True)
    assert printed == ("0.090 0.245 0.665\n0.333 0.333 0.333\n" if real else "0.000 0.000 0.000\n" * 2)


def test_stated_sizes_come_first_and_reach_the_kernels_that_have_them(tilec_command):
    Path("k.tile").write_text("".join(COPY.format(name, size) for name, size in (("f", "N"), ("g", "K"))))
    tilec_command(f"compile k.tile {QUICK} -D T=f16 --sizes 'K = 64' -o k.cpp")
    assert Path("k.cpp").exists()
    f, g = Path("k.h").read_text().split("/* kernel ")[1:]
    assert g.startswith("g[T = f16]") and "17 <= K <= 64" in g.partition("  2. ")[0]
    assert "  2. " in g and "  2. " not in f


def test_a_source_refuses_the_header_of_another_export(tilec_command):
    tilec_command(f"compile vector_add.tile {QUICK} -o k.c")
    header = Path("k.h").read_text()
    tilec_command(f"compile vector_add.tile {QUICK} -D T=f16 -o k.c")
    Path("k.h").write_text(header)
    with pytest.raises(AssertionError, match="another export"):
        run_tool("gcc", "-c", "k.c", folder=".")


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_both_files_are_written_or_neither(tilec_command, monkeypatch, earlier, failing):
    real, drafts = getattr(os, failing), []

    def second_fails(*arguments):
        drafts.append(arguments)
        if len(drafts) == 2 if failing == "fsync" else Path(arguments[1]).name == "k.c":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    for name in ("k.c", "k.h") * earlier:
        Path(name).write_text(EARLIER)
    before = set(os.listdir())
    monkeypatch.setenv("TILEC_CACHE_BYTES", "0")
    monkeypatch.setattr(os, failing, second_fails)
    assert (
        "cannot write k.c: No space"
        in tilec_command(f"compile vector_add.tile {QUICK} -o k.c", status=1).stderr
    )
    assert set(os.listdir()) == before
    assert all(Path(name).read_text() == EARLIER for name in ("k.c", "k.h") * earlier)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("vector_add.tile --emit c", 2, "-o NAME.c"),
        ("vector_add.tile --sizes N=1", 2, "go with --emit c"),
        ("vector_add.tile --emit c -o k.c --sizes N", 2, "NAME=VALUE"),
        ("vector_add.tile --emit c -o k.c --sizes Q=1", 1, "`Q`"),
        ("vector_add.tile --emit c -o k.c --sizes T=f16", 1, "fixed at compile time"),
        ("vector_add.tile --emit c -o 'a\"b.c'", 1, "cannot be named"),
        (f"vector_add.tile {QUICK} -o absent/k.c", 1, "cannot write absent/k.h"),
        (f"prints.tile {QUICK} -o k.c", 1, "prints.tile:3:9: error: a kernel that prints"),
    ],
)
def test_mistakes_are_explained(tilec_command, words, status, message):
    Path("prints.tile").write_text("kernel k(x: f32[]):\n    grid:\n        print(x[()])\n")
    assert message in tilec_command(f"compile {words}", status).stderr
    assert not Path("k.h").exists()
