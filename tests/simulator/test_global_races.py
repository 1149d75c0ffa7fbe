"""Blocks that pass data through global memory: each leaves its words, and the last to come adds them all."""

import numpy as np
import pytest

from tests.simulator.harness import simulate, without
from tilec.errors import ExecutionError

BY_THE_ATOMIC = "@%p0 atom.acq_rel.gpu.global.add.u32 %r1, [%a1], 1;"
BY_FENCES = """
    @%p0 fence.acq_rel.gpu; // release
    @%p0 atom.relaxed.gpu.global.add.u32 %r1, [%a1], 1;
    @%p0 fence.acq_rel.gpu; // acquire
"""


def last_adds(counting):
    """Thread `t` reads what thread `127 - t` of each block wrote. The last block leaves its number too."""
    return f"""
        mov.u32 %r0, %ctaid.x; mad.lo.u32 %r2, %r0, 128, %t; mad.wide.u32 %d0, %r2, 4, %a0;
        st.global.b32 [%d0], %r2;
        bar.sync 0; // written
        setp.eq.u32 %p0, %t, 0; mov.b32 %r1, 0;
        {counting}
        setp.eq.u32 %p1, %r1, 2; bar.red.or.pred %p2, 0, %p1; @!%p2 ret;
        sub.u32 %r3, 127, %t; mad.wide.u32 %d1, %r3, 4, %a0;
        ld.global.b32 %r4, [%d1]; ld.global.b32 %r5, [%d1+512]; ld.global.b32 %r6, [%d1+1024];
        add.u32 %r4, %r4, %r5; add.u32 %r4, %r4, %r6;
        mad.wide.u32 %d2, %t, 4, %a2; st.global.b32 [%d2], %r4; @%p0 st.global.b32 [%a1+4], %r0;
    """


def sums_and_last_block(run, body, **options):
    counter, sums = np.zeros(2, np.int32), np.zeros(128, np.int32)
    run(body, np.zeros(384, np.int32), counter, sums, blocks=3, **options)
    return sums.tolist(), counter[1]


@pytest.mark.parametrize("counting", [BY_THE_ATOMIC, BY_FENCES], ids=["atomic", "fences"])
def test_a_release_and_an_acquire_order_blocks(run, counting):
    assert sums_and_last_block(run, last_adds(counting))[0] == [3 * (127 - t) + 384 for t in range(128)]


def test_the_seed_orders_blocks_that_communicate():
    body = last_adds(BY_THE_ATOMIC)
    assert {sums_and_last_block(simulate, body, seed=seed)[1] for seed in range(8)} == {0, 1, 2}


@pytest.mark.parametrize("guard", ["written", "release", "acquire"])
def test_a_read_that_nothing_orders_is_reported(guard):
    with pytest.raises(ExecutionError, match=r"global-memory race: .* after the write by block"):
        sums_and_last_block(simulate, without(last_adds(BY_FENCES), guard))


def relay(number):
    """Each block waits for the word of the one numbered before it, and leaves how often it looked."""
    return f"""
        {number}
        mad.wide.u32 %d0, %r0, 4, %a0; mad.wide.u32 %d1, %r0, 4, %a2; mov.b32 %r2, 0;
        $poll: ld.relaxed.gpu.global.b32 %r1, [%d0]; add.u32 %r2, %r2, 1;
        setp.ne.u32 %p0, %r1, 0; @%p0 bra $seen; nanosleep.u32 50; bra $poll;
        $seen: add.u32 %r1, %r1, 1; st.relaxed.gpu.global.b32 [%d0+4], %r1; st.global.b32 [%d1], %r2;
    """


def run_relay(run, number, **options):
    words, looks = np.int32([1] + [0] * 12), np.zeros(12, np.int32)
    run(relay(number), words, np.zeros(1, np.int32), looks, blocks=12, threads=1, **options)
    return words.tolist(), looks


def test_blocks_that_wait_for_earlier_tickets_overlap():
    by_ticket = """
        atom.global.add.u32 %r0, [%a1], 1; mov.b32 %r5, 0;
        $work: add.u32 %r5, %r5, 1; setp.lt.u32 %p1, %r5, 200; @%p1 bra $work;
    """
    runs = [run_relay(simulate, by_ticket, seed=seed) for seed in range(4)]
    assert all(words == list(range(1, 14)) for words, _ in runs)
    assert any(looks.max() > 1 for _, looks in runs)


def test_a_wait_for_a_block_that_cannot_start_is_a_deadlock():
    with pytest.raises(ExecutionError, match=r"(?s)deadlock.*waits on another block's write"):
        run_relay(simulate, "mov.u32 %r0, %ctaid.x; sub.u32 %r0, 11, %r0;")
