"""Plugins, installed passes, the options that change or watch a pipeline, and `tilec bisect`."""

import re
import sys
from pathlib import Path

import pytest

import tilec

FAULTY = Path(__file__).parent.parent / "checking/faulty.py"
NAN = "plugin/test/roots.tile"
HEAD = "from xdsl.passes import ModulePass\n"
NAMED = "class {0}(ModulePass):\n    name = '{0}'\n    {1}\n    def apply(self, ctx, op): pass\n"


def order_of(result):
    return re.findall(r"^// After (\S+)$", result.stderr, re.MULTILINE)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes entry points visible, as an installed package's."""

    def entry_points(*lines):
        folder = tmp_path / "plugin/some-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: some\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(["[tilec.passes]", *lines]))
        monkeypatch.syspath_prepend(folder.parent)

    yield entry_points
    sys.modules.pop("trap_nan", None)


def test_a_plugins_pass_runs_in_the_kernel(tilec_command):
    error = tilec_command(f"run {NAN} --on sim --plugin plugin/trap_nan.py", status=1).stderr
    assert error.startswith(f"{NAN}:6:9: error: assertion failed: this stores a NaN")
    tilec_command(f"run {NAN} --on sim")  # nothing of it stays in a cache


def test_an_installed_pass_runs_only_when_it_is_named(tilec_command, install):
    install("trap-nan = trap_nan:TrapNan", "broken = absent:Pass", "other = trap_nan:TrapNan")
    assert "trap-nan" not in tilec.Pipeline.default().names and "trap_nan" not in sys.modules
    names = tilec.Pipeline.default().insert("trap-nan").names
    assert names[names.index("specialize") + 1] == "trap-nan"
    assert "tile.assert" in tilec_command(f"compile {NAN} --with trap-nan --stop-after trap-nan").stdout
    listed = tilec_command("opt --list").stdout
    assert re.search(r"^trap-nan +Stops a kernel", listed, re.M) and re.search(
        r"^broken +Broken", listed, re.M
    )
    assert "No module named 'absent'" in tilec_command(f"compile {NAN} --with broken", status=1).stderr
    assert (
        "not a ModulePass class named other" in tilec_command(f"compile {NAN} --with other", status=1).stderr
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_pass_gets_its_place(tilec_command, encoding):
    places = {"a": "", "b": "", "c": "before = 'specialize'", "d": "after = 'simplify#2'", "e": ""}
    source = HEAD + "".join(NAMED.format(*item) for item in places.items())
    Path("p.py").write_text(source, encoding=encoding, newline="\r\n")
    words = "--plugin p.py --with e:before:fuse-stages --without fuse-stages --print-after-all --emit sm"
    order = order_of(tilec_command(f"compile vector_add.tile {words}"))
    assert order[0] == "e" and order[order.index("specialize") - 1] == "c" and "fuse-stages" not in order
    assert order[order.index("simplify") :][:3] == ["simplify", "a", "b"]
    assert order[order.index("d") - 1] == "simplify#2"


def test_a_plugin_imports_the_files_beside_it(tilec_command):
    Path("plugin/beside.py").write_text(HEAD)
    Path("plugin/p.py").write_text("from beside import ModulePass\n" + NAMED.format("mine", ""))
    assert "\nmine" in tilec_command("opt --plugin plugin/p.py --list").stdout


def test_built_in_passes_take_options_or_go(tilec_command):
    words = "compile matmul.tile --target sm_90a --stop-after pipeline-loops"
    assert "slots=2" in tilec_command(f"{words} --with 'pipeline-loops{{slots=2}}'").stdout
    assert tilec_command("compile dense.tile -k dense --without fuse-stages").stdout.count(".entry") == 2


def test_passes_are_timed_and_verified(tilec_command):
    table = tilec_command("compile vector_add.tile --time-passes --verify-each").stderr.splitlines()
    assert [row.split()[-1] for row in table[1:-1]] == tilec.Pipeline.default().labels
    ir = tilec_command("compile vector_add.tile --emit tile").stdout
    result = tilec_command(
        "opt - -p specialize,simplify --verify-each --time-passes --print-after-all", input=ir
    )
    assert order_of(result) == ["specialize", "simplify"] and result.stderr.endswith("in all\n")


@pytest.mark.parametrize(
    ("source", "words", "status", "message"),
    [
        ("", "--plugin absent.py", 1, "cannot read absent.py"),
        ("x = 1", "--plugin p.py", 1, "p.py defines no pass"),
        ("\nx = (", "--plugin p.py", 1, "p.py:2:5: error: cannot load the plugin p.py: SyntaxError"),
        (
            "\nimport absent",
            "--plugin p.py",
            1,
            "p.py:2:1: error: cannot load the plugin p.py: ModuleNotFound",
        ),
        ("raise SystemExit", "--plugin p.py", 1, "cannot load the plugin p.py: SystemExit"),
        (HEAD + NAMED.format("simplify", ""), "--plugin p.py", 1, "that name is taken"),
        (HEAD + NAMED.format("a", "after = 'nothing'"), "--plugin p.py", 1, "'nothing', which a is to go"),
        (HEAD + NAMED.format("a", "").replace("apply", "aply"), "--plugin p.py", 1, "has no `apply`"),
        (HEAD + NAMED.format("a", "") + "class B(a): pass", "--plugin p.py", 1, "B of p.py has no `name`"),
        ("", "--with pad-tiles:after:specialize", 2, "--with: the pass pad-tiles needs the form `regrouped`"),
        ("", "--with ''", 2, "names no pass"),
        (HEAD + NAMED.format("a", "after = before = 'simplify'"), "--plugin p.py", 1, "has both"),
        ("", "--with simplfy", 2, "did you mean `simplify`"),
        ("", "--with simplify:after:nothing", 2, "no pass 'nothing'"),
        ("", "--without pad-tiles", 2, "--without: a pipeline cannot do without pad-tiles"),
        ("", "--without simplify --on ref", 2, "`ref` runs no passes"),
    ],
)
def test_mistakes_are_explained(tilec_command, source, words, status, message):
    Path("p.py").write_text(source)
    assert message in tilec_command(f"run vector_add.tile {words}", status).stderr


def plugin_of(name):
    """A file with that one faulty pass."""
    head, *classes = FAULTY.read_text().split("\nclass ")
    Path("p.py").write_text(f"{head}\nclass {next(c for c in classes if c.startswith(name))}")
    return "--plugin p.py"


@pytest.mark.parametrize("command", ["compile saxpy.tile", "explain saxpy.tile", "opt saxpy.mlir -p {}"])
def test_a_faulty_pass_is_named_with_its_place(tilec_command, command):
    tilec_command("compile saxpy.tile --emit tile -o saxpy.mlir")
    first, line, *_ = tilec_command(f"{command.format('crash')} {plugin_of('Crash')}", 1).stderr.splitlines()
    assert re.match(r"p.py:\d+:16: error: the pass crash crashed: IndexError", first) and "DotOp" in line
    error = tilec_command(f"{command.format('mistype')} {plugin_of('Mistype')}", 1).stderr
    assert re.match(r"saxpy.(tile|mlir):\d+:\d+: error: the pass mistype left invalid IR", error)


def test_bisect(tilec_command):
    assert "no pass is to blame" in tilec_command("bisect saxpy.tile -o before.mlir").stdout
    assert not Path("before.mlir").exists()
    result = tilec_command(f"bisect saxpy.tile {plugin_of('Miscompute')} -o before.mlir", status=1)
    assert result.stdout.endswith("first to fail: miscompute\n") and "another answer, in `y`" in result.stderr
    assert "mul(" not in tilec_command("opt before.mlir --plugin p.py -p miscompute").stdout


def test_the_manual_shows_the_example_as_it_is(examples):
    """.ci/check-install installs that package, and runs its lit test."""
    manual = (examples.parent / "docs/writing-a-pass.md").read_text(encoding="utf-8")
    for file in ("trap_nan.py", "test/roots.tile"):
        assert (examples / "plugin" / file).read_text() in manual
