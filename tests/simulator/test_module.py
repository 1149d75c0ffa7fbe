"""Reading a module, and launching its entries."""

import struct

import numpy as np
import pytest

from tests.simulator.harness import simulate
from tilec.codegen.ptxas import assemble
from tilec.errors import ExecutionError, Place
from tilec.simulator import Memory, Module

PTX = """
// Two entries; a comment may hold anything: { ; "
.version 8.7
.target sm_80
.address_size 64
.file 1 "a//b.tile"
.visible .entry positions(.param .u8 flag, .param .u64 .ptr .global .align 4 out, .param .f32 unused)
.reqntid 32, 1, 1
.maxnreg 64
{
    .reg .b32 %r<6>;
    .reg .u64 pointer;
    .shared .align 4 .b32 cell[1];
    ld.param.u8 %r0, [flag];  /* a comment
                                 of two lines */
    ld.param.u64 pointer, [out];
    st.shared.b32 [cell], %r0;
    ld.shared.b32 %r0, [cell];
    mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ctaid.y; mov.u32 %r3, %ctaid.z;
    { .reg .b32 width; mov.u32 width, %nctaid.x; mad.lo.u32 %r4, %r2, width, %r1; }
    mad.lo.u32 %r4, %r3, 6, %r4;
    mad.wide.u32 pointer, %r4, 4, pointer;
    add.u32 %r5, %r4, %r0;
    st.global.b32 [pointer], %r5;
}
.visible .entry failing()
{
    .loc 1 12 9
    trap;
}
"""


def launch_positions(**changes):
    memory, out = Memory(), np.zeros(12, np.int32)
    arguments = [b"\x64", struct.pack("Q", memory.map(out.view(np.uint8), "out")), bytes(4)]
    options = {"entry": "positions", "grid": (3, 2, 2), "threads": 32, "shared_bytes": 0}
    Module(PTX).launch(**{**options, "arguments": arguments, "memory": memory, **changes})
    return out.tolist()


def test_every_block_of_the_grid_runs_and_is_reported():
    assert assemble(PTX, "sm_80").registers.keys() == {"positions", "failing"}
    reports = []
    assert launch_positions(progress=lambda *counts: reports.append(counts)) == list(range(100, 112))
    assert reports == [(done, 12) for done in range(1, 13)]


def test_an_error_has_the_source_place_and_quotes_the_instruction():
    with pytest.raises(ExecutionError) as raised:
        Module(PTX).launch("failing", (1, 1, 1), 32, 0, [], Memory())
    assert raised.value.place == Place("a//b.tile", 12, 9)
    line = PTX.splitlines().index("    trap;") + 1
    assert f"block (0, 0, 0) of `failing`, at PTX line {line}: `trap`" in raised.value.message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entry": "other"}, "no entry `other`, only: positions, failing"),
        ({"arguments": []}, "takes 3 arguments, not 0"),
        ({"arguments": [bytes(4)] * 3}, "`flag` of `positions` has 1 bytes"),
        ({"threads": 64}, r"`.reqntid` asks for \(32, 1, 1\)"),
        ({"threads": 0}, "1 to 1024"),
        ({"grid": (0, 1, 1)}, "out of range"),
        ({"shared_bytes": 228 * 1024}, "bytes of shared memory"),
    ],
)
def test_a_launch_that_the_driver_refuses_is_refused(change, message):
    with pytest.raises(ExecutionError, match=message):
        launch_positions(**change)


def test_the_grid_must_be_made_of_whole_clusters():
    with pytest.raises(ExecutionError, match="not a multiple of the cluster"):
        simulate("", blocks=3, directives=".reqnctapercluster 2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frob.b32 %r0, %r1;", "unknown instruction `frob.b32`"),
        ("add.wobbly.u32 %r0, %r1, %r2;", "unknown modifier `.wobbly` of `add`"),
        ("mul.u32 %r0, %r1, %r2;", "unknown form of `mul`"),
        ("add.u32 %r0, %r1;", "takes 3 operands, not 2"),
        ("add.u32 %r0, %r1, %d2;", "`%d2` has 64 bits, and the instruction needs 32"),
        ("add.u32 %r0, %r1, %r64;", "`%r64` is not declared"),
        ("add.f32 %r0, %r1, 1;", "where a floating-point operand must"),
        ("ld.global.v2.b32 {%r0}, [%d0];", "a vector of 2"),
        ("bra nowhere;", "no label `nowhere`"),
        ("twice: twice:", "defines the label `twice` again"),
        ("elect.sync _|%p0, -1;", "needs sm_90, and the target is sm_80"),
        ("ld.global.b32 %r0, [%d0;", "cannot read PTX line"),
        (".local .b32 spill[4];", "cannot read PTX line"),
    ],
)
def test_what_the_simulator_does_not_know_is_an_error_even_if_it_never_runs(line, message):
    with pytest.raises(ExecutionError, match=message):
        simulate(f"ret; {line}", target="sm_80")


def test_the_step_budget_stops_an_endless_loop():
    with pytest.raises(ExecutionError, match="step budget of 1000 instructions"):
        simulate("again: bra again;", step_budget=1000)


def test_the_seed_picks_the_order_of_warpgroups():
    def tickets(seed):
        out = np.zeros(513, np.int32)
        body = "atom.global.add.u32 %r0, [%a0], 1; mad.wide.u32 %d0, %t, 4, %a0; st.global.b32 [%d0+4], %r0;"
        simulate(body, out, threads=512, seed=seed)
        return tuple(out)

    assert tickets(1) == tickets(1)
    assert len({tickets(seed) for seed in range(4)}) > 1
