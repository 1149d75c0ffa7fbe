import importlib.metadata
import sys

import pytest

import tilec
from tilec.codegen.ptxas import assemble, find_ptxas

HEADER = ".version 8.7\n.target sm_90a\n.address_size 64\n"


def holding(name, values, directive=""):
    """An entry that keeps this many values alive at once."""
    loads = "".join(f"ld.volatile.global.b32 %v{i}, [%at+{4 * i}];\n" for i in range(values))
    stores = "".join(f"st.volatile.global.b32 [%at+{4 * i}], %v{i};\n" for i in range(values))
    start = f".reg .b32 %v<{values}>; .reg .b64 %at; ld.param.u64 %at, [p];\n"
    return f".visible .entry {name}(.param .u64 p) {directive} {{\n{start}{loads}{stores}ret;\n}}\n"


def test_registers_and_spills_are_reported_for_each_entry():
    built = assemble(HEADER + holding("roomy", 100) + holding("cramped", 100, ".maxnreg 32"), "sm_90a")
    assert built.registers["roomy"] >= 100 and built.registers["cramped"] <= 32
    assert built.spill_bytes["roomy"] == 0 < built.spill_bytes["cramped"]
    assert built.notes == ()


@pytest.mark.parametrize("name", ["count_registers", "registers", "C7510", "Used"])
def test_a_name_does_not_change_the_report(name):
    plain, named = (assemble(HEADER + holding(n, 60, ".maxnreg 32"), "sm_90a") for n in ("k", name))
    assert named.registers == {name: plain.registers["k"]} and named.notes == ()
    assert named.spill_bytes == {name: plain.spill_bytes["k"]} != {name: 0}


def fake_ptxas(folder, version):
    folder.mkdir(parents=True)
    (folder / "ptxas").write_text(f"#!/bin/sh\necho Cuda compilation tools, V{version}\n")
    (folder / "ptxas").chmod(0o755)
    return str(folder / "ptxas")


def test_the_wheel_is_found_behind_another_package_named_nvidia(tmp_path, monkeypatch):
    wheel = fake_ptxas(tmp_path / "ours/nvidia/cu13/bin", "13.0.88")
    for file in ("theirs/nvidia/__init__.py", "ours/nvidia_cuda_nvcc-13.0.88.dist-info/METADATA"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "theirs"), str(tmp_path / "ours"), *sys.path])
    assert find_ptxas.__wrapped__() == wheel


@pytest.mark.parametrize(
    ("version", "fits"),
    [("11.8.89", False), ("12.6.85", False), ("12.8.61", True), ("13.10.1", True), ("14.0.1", False)],
)
def test_the_version_of_one_on_the_path_is_checked(tmp_path, monkeypatch, version, fits):
    found = fake_ptxas(tmp_path / "bin", version)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    if fits:
        assert find_ptxas.__wrapped__() == found
    else:
        with pytest.raises(tilec.DeviceError, match=f"(?s){version}.*pip install"):
            find_ptxas.__wrapped__()


def test_a_note_on_lost_speed_is_kept():
    (note,) = assemble(
        HEADER + ".visible .entry k() { setmaxnreg.dec.sync.aligned.u32 40; ret; }", "sm_90a"
    ).notes
    assert "C75" in note


def test_an_error_quotes_the_line():
    with pytest.raises(tilec.DeviceError, match=r"(?s)line 5.*    frobnicate %r1;"):
        assemble(HEADER + ".visible .entry k() {\nfrobnicate %r1;\n}", "sm_90a")
