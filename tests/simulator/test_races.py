"""Shared memory among ordinary threads: good kernels pass, and fail once a guard is taken out."""

import numpy as np
import pytest

from tests.simulator.harness import simulate, without
from tilec.errors import ExecutionError, Place

SEEDS = range(4)
THREAD = np.arange(256)
STORE = "mad.wide.u32 %d0, %t, 4, %a0; st.global.b32 [%d0], %r0;"


def results(run, body, **options):
    """What each of 256 threads leaves in `%r0`."""
    out = np.zeros(256, np.int32)
    run(f"{body}\n{STORE}", out, threads=256, shared=2048, **options)
    return out.tolist()


def exchange(distance, barrier):
    """Twice, each thread takes its partner's value and adds one."""
    return f"""
        mad.lo.u32 %r1, %t, 2, %s; xor.b32 %r2, %t, {distance}; mad.lo.u32 %r2, %r2, 2, %s;
        shr.u32 %r3, %t, 6; add.u32 %r3, %r3, 1; mov.b32 %r0, %t; mov.b32 %r4, 0;
    again:
        .loc 1 10 3
        st.shared.b16 [%r1], %r0;
        {barrier}; // written
        .loc 1 11 5
        ld.shared.u16 %r0, [%r2];
        {barrier}; // read
        add.u32 %r0, %r0, 1; add.u32 %r4, %r4, 1; setp.lt.u32 %p0, %r4, 2; @%p0 bra again;
    """


EXCHANGES = [(128, "bar.sync 0"), (32, "bar.sync %r3, 64"), (1, "bar.warp.sync -1")]


@pytest.mark.parametrize(("distance", "barrier"), EXCHANGES)
def test_a_guarded_exchange_is_no_race(run, distance, barrier):
    assert results(run, exchange(distance, barrier)) == (THREAD + 2).tolist()


@pytest.mark.parametrize("guard", ["written", "read"])
@pytest.mark.parametrize(("distance", "barrier"), EXCHANGES)
def test_an_exchange_without_a_barrier_races_in_any_order(distance, barrier, guard):
    for seed in SEEDS:
        with pytest.raises(ExecutionError, match="shared-memory race"):
            results(simulate, without(exchange(distance, barrier), guard), seed=seed)


@pytest.mark.parametrize(("distance", "barrier"), [(32, "bar.warp.sync -1"), (64, "bar.sync %r3, 64")])
def test_a_barrier_orders_only_its_own_threads(distance, barrier):
    with pytest.raises(ExecutionError, match="shared-memory race"):
        results(simulate, exchange(distance, barrier))


def test_a_race_names_both_accesses_and_a_remedy():
    with pytest.raises(ExecutionError) as raised:
        results(simulate, without(exchange(1, "bar.warp.sync -1"), "written"))
    error = raised.value
    assert error.place == Place("example.tile", 11, 5)
    assert "`ld.shared.u16 %r0, [%r2]`" in error.message
    assert "`st.shared.b16 [%r1], %r0` (example.tile:10:3)" in error.message
    assert "bar.warp.sync" in error.hint


@pytest.mark.parametrize("seed", SEEDS)
def test_threads_may_all_store_one_value_and_read_it_back(seed):
    body = "st.shared.b32 [%s], 7; ld.shared.b32 %r0, [%s];"
    assert results(simulate, body, seed=seed) == [7] * 256


@pytest.mark.parametrize("seed", SEEDS)
def test_threads_may_store_one_value_again_and_again(seed):
    body = "st.shared.b32 [%s], 7; bar.arrive 1, 256; st.shared.b32 [%s], 7; ld.shared.b32 %r0, [%s];"
    assert results(simulate, body, seed=seed) == [7] * 256


def test_a_new_value_races_with_every_thread_that_stored_the_old_one():
    body = "st.shared.b32 [%s], 7; bar.warp.sync -1; setp.eq.u32 %p0, %t, 127; @%p0 st.shared.b32 [%s], 8;"
    for seed in SEEDS:
        with pytest.raises(ExecutionError, match="shared-memory race"):
            results(simulate, body, seed=seed)


@pytest.mark.parametrize("shift", [0, 5, 7], ids=["lanes", "warps", "warpgroups"])
def test_threads_may_not_store_different_values_to_one_address(shift):
    with pytest.raises(ExecutionError, match="shared-memory race"):
        results(simulate, f"shr.u32 %r0, %t, {shift}; st.shared.b32 [%s], %r0;")


def test_an_arrival_hands_data_over_in_one_direction_only():
    def handing_over(first, second):
        return f"""
            and.b32 %r1, %t, 127; mad.lo.u32 %r1, %r1, 4, %s; mov.b32 %r0, 0;
            setp.lt.u32 %p0, %t, 128; @%p0 bra second;
            st.shared.b32 [%r1], %t; {first} 1, 256; bra done;
        second:
            {second} 1, 256; ld.shared.b32 %r0, [%r1];
        done:
        """

    assert results(simulate, handing_over("bar.arrive", "bar.sync"))[:128] == list(range(128, 256))
    with pytest.raises(ExecutionError, match="shared-memory race"):
        results(simulate, handing_over("bar.sync", "bar.arrive"))


COUNTING = """
    setp.eq.u32 %p0, %t, 0; @%p0 st.shared.b32 [%s], 0;
    bar.sync 0; // cleared
    red.shared.add.u32 [%s], 1;
    bar.sync 0; // counted
    ld.shared.b32 %r0, [%s];
"""


@pytest.mark.parametrize("guard", ["cleared", "counted"])
def test_atomics_race_with_plain_accesses_but_not_with_each_other(guard):
    assert results(simulate, COUNTING) == [256] * 256
    with pytest.raises(ExecutionError, match="shared-memory race"):
        results(simulate, without(COUNTING, guard))


ELECTED_SIGNAL = """
    setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+1024], 8;
    bar.sync 0; // initialised
    mad.lo.u32 %r1, %t, 4, %s; st.shared.b32 [%r1], %t;
    bar.warp.sync -1; // gathered
    elect.sync _|%p1, -1;
    @%p1 mbarrier.arrive.shared.b64 _, [%s+1024]; // arrived
wait:
    mbarrier.try_wait.parity.shared.b64 %p2, [%s+1024], 0; @!%p2 bra wait; // waited
    xor.b32 %r2, %t, 255; mad.lo.u32 %r2, %r2, 4, %s; ld.shared.b32 %r0, [%r2];
"""


def test_one_lane_may_arrive_for_its_warp(run):
    assert results(run, ELECTED_SIGNAL) == THREAD[::-1].tolist()


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("initialised", "may not be initialised"),
        ("gathered", "shared-memory race"),
        ("waited", "shared-memory race"),
        ("arrived", r"(?s)deadlock.*threads 0-255 wait on parity 0 of the mbarrier .* lacks 8 of 8 arrivals"),
    ],
)
def test_each_guard_of_an_mbarrier_is_needed(guard, message):
    for seed in SEEDS:
        with pytest.raises(ExecutionError, match=message):
            results(simulate, without(ELECTED_SIGNAL, guard), seed=seed)


def test_a_store_over_an_mbarrier_is_reported():
    with pytest.raises(ExecutionError, match=r"mbarrier at byte 512 .* overwritten"):
        results(simulate, ELECTED_SIGNAL.replace("%s+1024", "%s+512"))


def test_a_try_wait_fails_if_nothing_else_can_happen():
    body = """
        setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s], 1; bar.sync 0;
        mbarrier.try_wait.parity.shared.b64 %p1, [%s], 0; selp.b32 %r0, 1, 2, %p1;
    """
    assert results(simulate, body) == [2] * 256


def test_a_deadlock_says_who_waits_on_what():
    body = "setp.lt.u32 %p0, %t, 96; selp.b32 %r0, 1, 2, %p0;\n.loc 1 4 2\nbar.sync %r0, 256;"
    with pytest.raises(ExecutionError) as raised:
        results(simulate, body)
    assert raised.value.line == 4
    assert "threads 0-95 wait on barrier 1, where 3 of 8 warps have arrived" in raised.value.message
    assert "threads 96-255 wait on barrier 2, where 5 of 8 warps have arrived" in raised.value.message


def test_warps_must_agree_on_the_count_of_a_barrier():
    with pytest.raises(ExecutionError, match="while others are waiting on it"):
        results(simulate, "and.b32 %r0, %t, 32; add.u32 %r0, %r0, 64; bar.sync 1, %r0;")
