from pathlib import Path

import pytest

WRONG_TYPE = """\
func.func @k(%a: i32) attributes {names = ["a"]} {
  %0 = tile.map sqrt(%a) : i32
  func.return
}
"""


@pytest.mark.parametrize("locations", ["", "--locations"])
def test_printed_ir_reads_back_the_same(tilec_command, locations):
    ir = tilec_command(f"compile dense.tile --emit tile {locations}").stdout
    assert tilec_command(f"opt - {locations}", input=ir).stdout == ir
    assert ("dense.tile" in ir) == bool(locations)


def test_passes_are_listed_and_run(tilec_command):
    assert "\npipeline-loops " in tilec_command("opt --list").stdout
    ir = tilec_command("compile matmul.tile --emit tile").stdout
    assert tilec_command("opt - -p simplify", input=ir).stdout.count("tile.map") < ir.count("tile.map")


def test_a_verifier_error_points_at_the_operation_in_each_module(tilec_command):
    Path("k.mlir").write_text(f"{WRONG_TYPE}// -----\n{WRONG_TYPE}")
    errors = tilec_command("opt k.mlir", status=1).stderr.splitlines()
    assert errors[:3] == [
        "k.mlir:2:3: error: tile.map: sqrt does not take i32",
        WRONG_TYPE.split("\n")[1],
        "  ^",
    ]
    assert errors[3].startswith("k.mlir:7:3: error")


@pytest.mark.parametrize("text", ["\n  %0 = tile.nothing : i32", "\n%0 = tile.map add(%1, ", '\n"', "\n$"])
def test_a_parse_error_has_a_place(tilec_command, text):
    assert tilec_command("opt -", status=1, input=text).stderr.startswith("<stdin>:2:")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "FILE.mlir"),
        ("absent.mlir", 1, "cannot read absent.mlir"),
        ("-", 1, "found an empty text"),
        ("binary.mlir", 1, "not UTF-8"),
        ("- -p simplfy", 2, "did you mean `simplify`"),
        ("- -p simplify{", 2, "-p"),
        ("- -p simplify{speed=11}", 2, "speed"),
    ],
)
def test_mistakes_are_explained(tilec_command, words, status, message):
    Path("binary.mlir").write_bytes(b"\xff")
    assert message in tilec_command(f"opt {words}", status).stderr
