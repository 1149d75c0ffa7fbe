"""Kernels from IR."""

import pickle
import random
import re

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
from tilec.cli import main
from tilec.compiler import lower
from tilec.dialects import parse_ir, print_ir, tile
from tilec.dialects.queries import ops_in

SCALE = """\
func.func @scale(%x: !tile.tensor<f32["N"]>, %by: f32, %y: !tile.tensor<f32["N"]>, %N: i64)
    attributes {names = ["x", "by", "y", "N"]} {
  tile.stage label="scale" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %count = tile.count %c0, %N axis=#tile.axis<@n> : i64
    tile.grid %count {
    ^bb0(%n: i64):
      %start, %stop = tile.range %c0, %N, %n axis=#tile.axis<@n> : i64, i64
      %v = tile.load %x, %by starts(%start) steps(%c1) axes=[0] : !tile.tile<f32[@n]>
      %w = tile.map mul(%v, %by) : !tile.tile<f32[@n]>
      tile.store %y, %w starts(%start) steps(%c1) axes=[0]
    }
  }
  func.return
}
"""
X = np.arange(300, dtype=np.float32)


def test_written_by_hand(backend):
    kernel = tilec.from_ir(SCALE).scale.using(backend=backend)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(X, 3), 3 * X)


def test_a_module_is_copied():
    module = parse_ir(SCALE)
    kernel = tilec.from_ir(module).scale
    ops_in(module, tile.MapOp)[0].kind = type(ops_in(module, tile.MapOp)[0].kind)("add")
    np.testing.assert_array_equal(kernel(X, 2), 2 * X)
    np.testing.assert_array_equal(tilec.from_ir(module).scale(X, 2), 2 + X)


@pytest.mark.parametrize("name", ["matmul", "layer_norm", "sampling", "histogram"])
def test_an_examples_ir_has_its_signature(examples, name):
    for original in map((kernels := tilec.load(examples / f"{name}.tile")).__getitem__, kernels):
        copy = tilec.from_ir(original.ir())[original.name]
        before, after = (kernel.kernel_cache.instance({}).signature for kernel in (original, copy))
        assert [vars(p) | {"place": 0} for p in after.parameters] == [
            vars(p) | {"place": 0} for p in before.parameters
        ]
        assert (after.sizes, after.example, copy.__doc__) == (before.sizes, before.example, original.__doc__)
        assert name != "matmul" or copy.compile().cubin == original.compile().cubin


def test_the_commands_take_it(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line, expected in (
        (f"compile {examples}/saxpy.tile --emit tile -o k.mlir", ""),
        ("run k.mlir --on sim --check", "saxpy"),
        ("explain k.mlir --html k.html", "k.html"),
        ("compile k.mlir --emit c -o k.c --no-fallbacks", ""),
    ):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0 and expected in result.output + " k.html", result.output
    assert "saxpy" in (tmp_path / "k.h").read_text() and "tile.store" in (tmp_path / "k.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("mul(%v, %by)", "mul(%v, %N)", 11, "mul needs operands"),
        ("mul(%v, %by)", "mul(%v, %x)", 11, "only be the base"),
        ("mul(%v, %by)", "quick_div(%v, %by)", 11, "comes from a pass"),
        ("  func.return", "scf.for %i = %N to %N step %i : i64 {\n}\n func.return", 15, "definition"),
        ("tile.grid %count", "tile.grid %N", 9, "counts up to something else"),
        ("%y, %w", "%y, %u", 12, "not defined"),
        ("%w starts(%start)", "%w starts(%by)", 12, "`starts` must be of i64"),
        ('label="scale"', 'label="scale" warps=4', 3, "comes from a pass"),
        ('label="scale"', 'label="*/"', 3, "a label"),
        ("range %c0, %N", "range %c1, %N", 6, "not those of a tile.range"),
        (
            '%c1 = tile.constant value="1" : i64',
            '%c1 = tile.constant value="1" : i64\n tile.print format=""',
            6,
            "before an axis",
        ),
        ('"y", "N"]', '"y"]', 1, "for each of the 4"),
        ('"y", "N"]', '"y", "M"]', 1, "`N`, in a type"),
        ('"y", "N"]', '"y", "N"], roles = ["in", "in", "in", "size"]', 12, "`y` is read only"),
        ('"y", "N"]', '"y", "N"], defaults = {by = "[1]"}', 1, "rank 0"),
        (
            "  func.return",
            '  %t = tile.constant value="0" : !tile.tile<f32[4]>\n func.return',
            15,
            "inside a stage",
        ),
    ],
)
def test_wrong_ir_gets_a_located_error(old, new, line, message):
    with pytest.raises(tilec.CompileError, match=message) as caught:
        tilec.loads(SCALE.replace(old, new), "k.mlir")
    assert (caught.value.file, caught.value.line) == ("k.mlir", line) and caught.value.source_line


def test_errors_of_a_run_point_at_the_ir_or_at_its_source():
    racing = SCALE.replace("%w starts(%start)", "%w starts(%c0)")
    with pytest.raises(tilec.ExecutionError, match=r"<ir>\.mlir:12:7: error(.|\n)*tile\.store"):
        tilec.from_ir(racing).scale(X, 1)
    located = parse_ir(racing.replace("steps(%c1) axes=[0]\n", 'steps(%c1) axes=[0] loc("model.py":7:3)\n'))
    with pytest.raises(tilec.ExecutionError, match=r"model\.py:7:3"):
        tilec.from_ir(print_ir(located, locations=True)).scale(X, 1)
    with pytest.raises(tilec.ArgumentError, match="not int"):
        tilec.from_ir(3)


def test_mutated_ir_is_refused_or_reaches_the_passes(examples):
    """No other exception, whichever name, number or word takes another's place."""
    names = ("matmul", "linear_recurrence", "histogram")
    texts, dice = [print_ir(tilec.load(examples / f"{x}.tile")[x].ir()) for x in names], random.Random(0)
    accepted = 0
    for _ in range(50):
        words = list(re.finditer(r'[%@]\w+|"[^"]*"|\d+|[a-z][\w.]*', text := dice.choice(texts)))
        old = dice.choice(words)
        new = dice.choice(
            [x[0] for x in words if x[0][0] == old[0][0] or (x[0].isalnum() and old[0].isalnum())]
        )
        try:
            kernels = tilec.from_ir(text[: old.start()] + new + text[old.end() :])
        except tilec.CompileError as error:
            assert error.place and error.source_line
            continue
        instance, variant = kernels[next(iter(kernels))].specialize((), {})
        lower(instance.module, variant, tilec.Pipeline.default().up_to("expand-functions"))
        accepted += 1
    assert 0 < accepted < 40
