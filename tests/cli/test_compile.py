import errno
import os
from pathlib import Path

from tilec.codegen.ptxas import assemble


def test_every_kernel_of_a_file_is_in_one_valid_module(tilec_command):
    ptx = tilec_command("compile dense.tile --target sm_90a -D K=64").stdout
    entries = " ".join(assemble(ptx, "sm_90a").registers)
    assert "dense" in entries and "bias_gelu" in entries


def test_a_cubin_goes_to_a_file(tilec_command):
    assert tilec_command("compile dense.tile --emit cubin -o dense.cubin").stdout == ""
    assert Path("dense.cubin").read_bytes().startswith(b"\x7fELF")


def test_the_ir_after_each_pass_goes_to_standard_error(tilec_command):
    result = tilec_command("compile softmax.tile --emit sm --print-after-all")
    assert "// After plan-shared-memory" in result.stderr
    assert result.stdout.strip() in result.stderr


def test_a_definition_reaches_the_kernels_that_have_its_name(tilec_command):
    ir = tilec_command("compile dense.tile --emit tile -D T=f16 -D K=8").stdout
    assert ir.count("func.func") == 2
    assert "f16" in ir and "bf16" not in ir
    assert "no kernel of dense.tile has" in tilec_command("compile dense.tile -D Q=1", status=1).stderr


def test_an_error_has_a_place_the_line_and_a_caret_and_spares_the_output(tilec_command):
    Path("k.tile").write_text("kernel k(out y: f32[N]):\n    grid n in tiles(N):\n        y[n] = oops\n")
    Path("k.ptx").write_text("earlier")
    first, line, caret, *_ = tilec_command("compile k.tile -o k.ptx", status=1).stderr.splitlines()
    assert first.startswith("k.tile:3:16: error: ")
    assert line[caret.index("^") :] == "oops"
    assert Path("k.ptx").read_text() == "earlier"


def test_a_warning_has_its_place_and_no_python(tilec_command):
    Path("k.tile").write_text(
        "kernel k(x: f32[N, N], label: i32[N], out y: f32[N]):\n"
        "    grid m in tiles(N):\n"
        "        y[m] = sum(x[m, label[m]], axis=1)\n"
    )
    (warning,) = tilec_command("compile k.tile --emit tile").stderr.splitlines()
    assert warning.startswith("k.tile:3:") and ": warning: " in warning


def test_a_file_with_no_kernel(tilec_command):
    Path("empty.tile").write_text("const A = 1\n")
    assert "defines no kernel" in tilec_command("compile empty.tile", status=1).stderr


def test_a_full_disk_leaves_the_old_output_and_no_litter(tilec_command, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.mlir").write_text("earlier")
    before = set(os.listdir())
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in tilec_command("compile matmul.tile --emit tile -o out.mlir", status=1).stderr
    assert (Path("out.mlir").read_text(), set(os.listdir())) == ("earlier", before)


def test_output_goes_through_a_link_and_keeps_the_files_mode(tilec_command):
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    tilec_command("compile matmul.tile --emit tile -o link")
    assert Path("link").is_symlink() and "func.func" in Path("real").read_text()
    assert Path("real").stat().st_mode & 0o777 == 0o600
