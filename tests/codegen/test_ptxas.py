import pytest

import tilec
from tilec.codegen.ptxas import assemble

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


def test_a_note_on_lost_speed_is_kept():
    (note,) = assemble(
        HEADER + ".visible .entry k() { setmaxnreg.dec.sync.aligned.u32 40; ret; }", "sm_90a"
    ).notes
    assert "C75" in note


def test_an_error_quotes_the_line():
    with pytest.raises(tilec.DeviceError, match=r"(?s)line 5.*    frobnicate %r1;"):
        assemble(HEADER + ".visible .entry k() {\nfrobnicate %r1;\n}", "sm_90a")
