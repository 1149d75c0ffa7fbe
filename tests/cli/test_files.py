"""No command loses a file, misreads a number, or answers a bad file with a traceback."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec import dtypes
from tilec.dialects import parse_ir, print_ir
from tilec.dialects.syntax import place_of

COPY = """\
from helper import same
kernel k[T = f32](x: T[N], out y: T[N]):
    grid n in tiles(N):
        y[n] = same(x[n])
"""
PLUGIN = """\
import {helper}
from xdsl.passes import ModulePass
class Crash(ModulePass):
    name = "crash"
    def apply(self, ctx, op):
        assert {passes}
"""
EXPORT = "compile k.tile --emit c --no-fallbacks"


@pytest.fixture
def command(tilec_command):
    Path("k.tile").write_text(COPY)
    Path("helper.tile").write_text("fn same(x): return x\n")
    np.save("x.npy", np.ones(4, np.float32))
    return tilec_command


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("words", "inputs"),
    [
        ("compile k.tile --emit tile -o", "k.tile helper.tile k.tuning.json"),
        ("run k.tile --on ref x=x.npy -o", "k.tile helper.tile x.npy k.tuning.json"),
        ("explain k.tile x=x.npy --html", "k.tile x.npy"),
        ("bisect k.tile x=x.npy --plugin crash.py -o", "k.tile x.npy crash.py"),
        ("opt k.mlir --plugin fine.py -o", "k.mlir fine.py {helper}.py"),
    ],
)
def test_no_command_writes_over_its_inputs(command, tmp_path, words, inputs):
    helper = f"helper_of_{tmp_path.name}"
    Path(f"{helper}.py").write_text("# imported by the plugins\n")
    Path("crash.py").write_text(PLUGIN.format(helper=helper, passes=False))
    Path("fine.py").write_text(PLUGIN.format(helper=helper, passes=True))
    Path("k.tuning.json").write_text('{"format": "tilec tuning", "version": 1, "records": []}')
    command("compile k.tile --emit tile -o k.mlir")
    Path("here").symlink_to(".")
    for name in inputs.format(helper=helper).split():
        Path(f"soft-{name}").symlink_to(name)
        Path(f"hard-{name}").hardlink_to(name)
        before = contents()
        spellings = name, f"soft-{name}", f"hard-{name}", f"{tmp_path}/here/{name}", f"absent/../{name}"
        for spelling in spellings[: 1 if "explain" in words else None]:
            assert "an input of this command" in command(f"{words} {spelling}", status=1).stderr
        assert contents() == before


def test_the_place_of_the_tuning_records_is_kept_free(command):
    assert "an input" in command("compile k.tile --emit tile -o k.tuning.json", status=1).stderr


@pytest.mark.parametrize(("named", "mine"), [("k.c", "k.h"), ("k.cpp", "k.h"), ("k.h", "k.c"), ("k", "k.c")])
def test_an_export_spares_a_companion_that_is_not_its_own(command, named, mine):
    Path(mine).write_text("int mine;\n/* Exported by tilec for sm_80, in format 1. Do not edit. */\n")
    before = contents()
    assert f"cannot write {mine}" in command(f"{EXPORT} -o {named}", status=1).stderr
    assert contents() == before


def test_an_export_replaces_its_own_files(command):
    # As release 0.1.0 began them, and as a checkout on Windows keeps them.
    Path("k.h").write_bytes(b"/* Exported by tilec for sm_90a, in format 1. Do not edit.\r\n *\r\n */")
    command(f"{EXPORT} -o k.c")
    first = contents()
    for named in ("k.c", "k.h", "k"):
        command(f"{EXPORT} -o {named}")
    assert contents() == first and b"k_launch" in first["k.h"]


@pytest.mark.parametrize(("target", "message"), [("k.c", "the same file as"), ("k.tile", "cannot write k.h")])
def test_an_export_follows_no_link_to_a_loss(command, target, message):
    Path("k.h").symlink_to(target)
    before = contents()
    assert message in command(f"{EXPORT} -o k.c", status=1).stderr
    assert contents() == before


@pytest.mark.parametrize(
    "words",
    [
        *(
            f"compile k.tile --emit tile -o {place}"
            for place in ("loop.c", "loop.c/a", "k.tile/a", "a" * 300, "''")
        ),
        f"{EXPORT} -o loop.c",
        f"{EXPORT} -o folder.c",
        "run k.tile --on ref -o loop.c",
        *(f"run k.tile --on ref x={place}" for place in ("loop.c", "folder.h")),
        *(f"{verb} {place}" for verb in ("compile", "opt") for place in ("loop.c", "folder.h")),
        "compile k.tile --plugin loop.c",
    ],
)
def test_a_place_that_cannot_be_used_is_named(command, words):
    Path("loop.c").symlink_to("loop.c")
    Path("folder.h").mkdir()
    result = command(words, status=1)
    assert result.stderr.startswith("error: cannot ") and " <- " not in result.stdout


def test_a_read_only_file_stays(command, monkeypatch):
    Path("kept").write_text("earlier")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "kept")  # root may write anything
    assert "Permission denied" in command("compile k.tile --emit tile -o kept", status=1).stderr
    assert Path("kept").read_text() == "earlier"


def npy(descr="'<f4'", shape="(4,)", header=None):
    header = header or f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(256)


def test_a_damaged_npy_is_named(command):
    whole = Path("x.npy").read_bytes()
    descriptions = "'<U1'", "'<c8'", "'<M8[s]'", "[('a', '<f4')]", "'V0'", "'V3'", "'O'", "()", "7", "'?!'"
    for damaged in (
        *(whole[:length] for length in (0, 3, 7, 9, 40, len(whole) - 1)),
        whole.replace(b"}", b" "),
        whole.replace(b"\x01\x00", b"\x09\x00", 1),
        *(npy(descr=descr) for descr in descriptions),
        *(npy(shape=shape) for shape in ("(-1,)", f"({2**60},)", f"({2**80},)", "4", "(1.5,)", "(1,) * 99")),
        *(
            npy(header=header)
            for header in ("(" * 500, "'''", "{[]: 1}", "-" * 5000 + "1", "\0", " a\n b\nc")
        ),
    ):
        Path("bad.npy").write_bytes(damaged)
        assert "bad.npy" in command("run k.tile --on ref x=bad.npy", status=1).stderr, damaged[:80]


ROUNDINGS = [
    ("f8e4m3", 500.0, 448),
    ("f8e4m3", -(10**6), -448),
    ("f8e4m3", float("inf"), 448),
    ("f8e4m3", 1 + 2**-4 + 2**-40, 1.125),
    ("f8e5m2", 1e9, 57344),
    ("f8e5m2", 1 + 2**-3 + 2**-40, 1.25),
    ("f8e8m0", 1e300, 2.0**127),
    ("bf16", 1 + 2**-8 + 2**-40, 1 + 2**-7),
    ("bf16", 2**60 + 2**52 + 1, 2**60 + 2**53),
    ("f16", 1 + 2**-11 + 2**-40, 1 + 2**-10),
    ("f16", 1e5, float("inf")),
    ("tf32", 1 + 2**-11 + 2**-40, 1 + 2**-10),
    ("f32", 2**60 + 2**36 + 1, 2**60 + 2**37),
    ("f32", -(2**60 + 2**36 + 1), -(2**60 + 2**37)),
]
WIDEN = """\
kernel k(x: {0}[N], s: {0}, out y: f64[N], out z: f64[N]):
    {1}
    grid n in tiles(N):
        y[n] = x[n].to(f64)
        z[n] = s.to(f64)
"""


def widened(command, dtype, words, example="pass"):
    Path("k.tile").write_text(WIDEN.format(dtype, example))
    command(f"run k.tile --on ref {words} -o out.npz")
    return {name: array.tolist() for name, array in np.load("out.npz").items()}


@pytest.mark.parametrize(("dtype", "given", "right"), ROUNDINGS)
def test_files_and_definitions_are_rounded_once(command, dtype, given, right):
    np.save("x.npy", np.array([given]))
    scalar = right if np.isinf(right) else given
    assert widened(command, dtype, f"x=x.npy -D s={scalar!r}") == {"y": [right], "z": [right]}


def test_a_definition_that_overflows_is_refused(command):
    Path("k.tile").write_text(WIDEN.format("f16", "pass"))
    assert "`s`" in command("run k.tile --on ref -D s=1e5", status=1).output


@pytest.mark.parametrize(
    ("dtype", "given", "right"), [row for row in ROUNDINGS if abs(row[1] / row[2] - 1) < 0.11]
)
def test_an_example_is_rounded_once(command, dtype, given, right):
    assert widened(command, dtype, "-D s=1", f"example x = [{given!r}, 0.5]")["y"] == [right, 0.5]


@pytest.mark.parametrize("source", ["f64", "f32", "f16", "bf16", "i64", "u64", "i32", "u16", "i8", "bool"])
def test_a_file_of_any_type_is_converted_as_a_kernel_would(command, source):
    numpy = dtypes.BY_NAME[source].numpy
    bits = np.random.default_rng(0).integers(
        0, 2 if source == "bool" else 256, 512 * numpy.itemsize, np.uint8
    )
    np.save("x.npy", x := bits.view(numpy))
    program = "kernel to[T = f32](x: {}[N], out y: f64[N]):\n grid n in tiles(N): y[n] = x[n].to(T).to(f64)"
    to = tilec.loads(program.format(source)).to
    for dtype in ("f32", "tf32", "f16", "bf16", "f8e4m3", "f8e5m2", "f8e8m0"):
        np.testing.assert_array_equal(widened(command, dtype, "x=x.npy -D s=1")["y"], to(x, T=dtype))


def test_a_file_of_bfloat16_sets_the_type(command):
    np.save("x.npy", np.full(2, 3, ml_dtypes.bfloat16))
    assert "y bf16[2] <- [3.0, 3.0]" in command("run k.tile --on ref x=x.npy").stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_how_ir_is_saved_does_not_matter(command, encoding, newline):
    text = command("compile dense.tile --emit tile").stdout
    Path("k.mlir").write_text(text, encoding, newline=newline)
    assert command("opt k.mlir").stdout == command("opt -", input=text).stdout


@pytest.mark.parametrize("name", ["gr\udcf6\udcdfe", 'größe "100%41" \\\n'])
def test_any_name_of_a_file_will_do(command, name):
    file = f"{name}.tile"
    Path(file).write_text(COPY)
    for _ in range(2):  # the second from the cache
        assert "ret;" in tilec.load(file).k.compile().ptx
    text = command(f"compile {shlex.quote(file)} --emit tile --locations").stdout
    module = parse_ir(text)
    assert print_ir(module, locations=True) == text
    assert {place.file for op in module.walk() if (place := place_of(op))} == {file}
    assert "tile_k, at gr" in command(f"explain {shlex.quote(file)} --html page.html").stdout
    assert json.loads(command(f"explain {shlex.quote(file)} --json").stdout)["version"] == 1
    os.rename("x.npy", f"{name}.npy")
    assert "from gr" in command(f"run k.tile --on ref {shlex.quote(f'x={name}.npy')}").stdout
    assert "cannot read gr" in command(f"opt {shlex.quote(name)}", status=1).stderr


@pytest.fixture
def shell(command, child_environment):
    def run(line):
        line = line.replace("tilec", f"{shlex.quote(sys.executable)} -m tilec")
        return subprocess.run(line, shell=True, env=child_environment, capture_output=True, text=True)

    return run


def test_standard_streams_lose_nothing(command, shell):
    text = command("compile k.tile --emit tile").stdout
    Path("k.mlir").write_text(text)
    assert "it is the standard input" in shell("tilec opt - -o k.mlir < k.mlir").stderr
    Path("log").write_text("earlier\n")
    shell("tilec opt k.mlir -o /dev/stdout >> log")
    assert Path("log").read_text() == "earlier\n" + text


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_or_closed_output_gives_no_traceback(shell):
    full = shell("tilec --help > /dev/full")
    assert (full.returncode, full.stderr) == (1, "error: No space left on device\n")
    assert shell("tilec run k.tile --on ref <&- >&- 2>&-").returncode == 0


def test_a_closed_pipe_ends_the_command_quietly(command, child_environment):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "tilec", "run", "k.tile", "--on", "ref"]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, env=child_environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


INTERRUPTING = """\
import signal, sys
def plainly():
    signal.raise_signal(signal.SIGINT)
def disguised():
    try:
        plainly()
    except KeyboardInterrupt as cause:
        raise ImportError from cause
class finalizing:
    def __del__(self):
        plainly()
sys.addaudithook(lambda event, details: event == "import" and details[0] == {module!r} and {how}())
"""


@pytest.mark.parametrize(
    ("module", "how", "as_script"),
    [
        ("numpy", "plainly", False),
        ("click", "plainly", True),
        ("lark", "plainly", True),
        ("lark", "disguised", False),
        ("lark", "finalizing", True),
    ],
)
def test_ctrl_c_during_an_import(command, child_environment, module, how, as_script):
    Path("tilec").write_text("from tilec.cli import main\nmain()\n")  # as pip writes it
    words = ["./tilec"] if as_script else ["-m", "tilec"]
    done = interrupted([*words, "compile", "k.tile"], child_environment, module, how)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"", b"\nAborted!\n")


def test_a_program_that_imports_tilec_keeps_its_ctrl_c(command, child_environment):
    program = "try: import tilec\nexcept KeyboardInterrupt: print('mine')"
    assert interrupted(["-c", program], child_environment, "ml_dtypes", "plainly").stdout == b"mine\n"


def interrupted(words, environment, module, how):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(INTERRUPTING.format(module=module, how=how))
    path = os.pathsep.join(["site", environment["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, *words],
        env=environment | {"TILEC_CACHE_BYTES": "0", "PYTHONPATH": path},
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
