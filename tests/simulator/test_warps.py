"""Exchanges among lanes, and lanes that take different paths."""

import numpy as np
import pytest

from tests.simulator.harness import simulate
from tilec.errors import ExecutionError

THREAD = np.arange(128)
LANE, WARP_START = THREAD % 32, THREAD // 32 * 32
STORE = "mad.wide.u32 %d0, %t, 4, %a0; st.global.b32 [%d0], %r0;"


def results(run, body, threads=128, **options):
    """What each thread leaves in `%r0`."""
    out = np.zeros(threads, np.int32)
    run(f"{body}\n{STORE}", out, threads=threads, **options)
    return out.tolist()


EXCHANGES = {
    "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;": THREAD ^ 5,
    "shfl.sync.idx.b32 %r0, %t, 3, 0x181f, -1;": THREAD // 8 * 8 + 3,
    "shfl.sync.up.b32 %r0, %t, 2, 0x1000, -1;": np.where(THREAD % 16 >= 2, THREAD - 2, THREAD),
    "shfl.sync.down.b32 %r0|%p0, %t, 4, 31, -1; @!%p0 mov.b32 %r0, -1;": np.where(LANE < 28, THREAD + 4, -1),
    "setp.lt.u32 %p0, %t, 36; vote.sync.ballot.b32 %r0, %p0, -1;": np.repeat([-1, 15, 0, 0], 32),
    "setp.lt.u32 %p0, %t, 36; vote.sync.any.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;": THREAD < 64,
    "setp.lt.u32 %p0, %t, 36; vote.sync.all.pred %p1, !%p0, -1; selp.b32 %r0, 1, 0, %p1;": THREAD >= 64,
    "elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0; redux.sync.add.s32 %r0, %r0, -1;": np.ones(128),
    "redux.sync.max.u32 %r0, %t, -1;": WARP_START + 31,
    "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t; and.b32 %r0, %r0, 255;": np.where(
        LANE // 4 % 2 == 0, WARP_START + LANE % 4 * 8 + LANE // 8, 0
    ),
    "setp.lt.u32 %p0, %t, 50; bar.red.popc.u32 %r0, 1, %p0;": np.full(128, 50),
    "mov.u32 %r0, %lanemask_lt;": (1 << LANE) - 1,
    "mov.b32 {%h0, _}, %t; mov.b32 %r0, {1, %h0};": THREAD << 16 | 1,
    "mov.b64 %d1, {7, %t}; mov.b64 {_, %r0}, %d1;": THREAD,
}


def test_lanes_exchange_values(run):
    out = np.zeros((len(EXCHANGES), 128), np.int32)
    run("\n".join(f"{lines} {STORE} add.u64 %a0, %a0, 512;" for lines in EXCHANGES), out)
    assert dict(zip(EXCHANGES, out.tolist())) == {lines: row.tolist() for lines, row in EXCHANGES.items()}


def test_lanes_leave_a_loop_at_different_times_and_meet_again(run):
    body = """
        mov.b32 %r0, 0; rem.u32 %r1, %t, 5;
    again:
        setp.eq.u32 %p0, %r1, 0; @%p0 bra done;
        add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra again;
    done:
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
    """
    trips = (THREAD ^ 1) % 5
    assert results(run, body) == (trips * (trips + 1) // 2).tolist()


@pytest.mark.parametrize("mask", ["-1", "%r2"])
def test_a_shuffle_waits_for_lanes_on_a_path_that_comes_later_in_the_text(mask):
    body = f"""
        mov.b32 %r1, 1; mov.b32 %r2, -1; setp.eq.u32 %p0, %t, 32; @%p0 bra aside;
    back:
        shfl.sync.idx.b32 %r0, %r1, 0, 31, {mask}; bra done;
    aside:
        mov.b32 %r1, 7; bra back;
    done:
    """
    assert results(simulate, body) == np.repeat([1, 7, 1, 1], 32).tolist()


def test_a_barrier_does_not_wait_for_warps_that_have_exited(run):
    body = "setp.ge.u32 %p0, %t, 64; @%p0 ret; bar.sync 0; mov.b32 %r0, 1;"
    assert results(run, body, threads=160) == [1] * 64 + [0] * 96


def test_a_warp_that_spins_on_global_memory_lets_the_others_run():
    body = """
        setp.ge.u32 %p0, %t, 32; @%p0 bra signal;
    spin:
        ld.volatile.global.b32 %r0, [%a0+128]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;
    signal:
        mov.b32 %r0, 1;
    """
    assert results(simulate, body, threads=64, step_budget=10_000) == [1] * 64


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("@%p0 bra.uni done; mov.b32 %r0, 0; done:", "disagree on a branch"),
        ("@%p0 bar.sync 0;", "disagree on the guard of a barrier"),
        ("@%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "guard skips"),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff;", "without being in its member mask"),
        ("@%p0 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];", "every lane of a warp"),
        ("@%p0 wgmma.fence.sync.aligned;", "all 128 threads"),
    ],
)
def test_a_collective_instruction_needs_all_its_lanes(lines, message):
    with pytest.raises(ExecutionError, match=message):
        results(simulate, f"setp.lt.u32 %p0, %t, 40; {lines}", shared=16)
