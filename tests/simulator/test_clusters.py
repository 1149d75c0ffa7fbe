"""Blocks that reach into each other's shared memory."""

import numpy as np
import pytest

from tests.simulator.harness import TensorMap, simulate, without
from tilec.errors import ExecutionError

PAIRS = {"blocks": 4, "threads": 64, "shared": 1024, "directives": ".reqnctapercluster 2, 1, 1"}
START = """
    mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 64, %t; mov.u32 %r2, %cluster_ctarank; xor.b32 %r3, %r2, 1;
    mad.lo.u32 %r4, %t, 4, %s; mapa.shared::cluster.u32 %r5, %r4, %r3; setp.eq.u32 %p0, %t, 0;
"""
FINISH = """
    mad.wide.u32 %d0, %r1, 4, %a0; st.global.b32 [%d0], %r0;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait; // all done
"""
PULL = f"""{START}
    st.shared.b32 [%r4], %r1;
    barrier.cluster.arrive; barrier.cluster.wait; // written
    ld.shared::cluster.b32 %r0, [%r5];
{FINISH}"""
SET_UP_MBARRIER = """
    @%p0 mbarrier.init.shared.b64 [%s+512], 1;
    fence.mbarrier_init.release.cluster; // initialisation released
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], 256;
"""
WAIT_AND_READ = """
wait:
    mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p1, [%s+512], 0; @!%p1 bra wait; // received
    ld.shared.b32 %r0, [%r4];
"""
PUSH = f"""{START} {SET_UP_MBARRIER}
    mapa.shared::cluster.u32 %r6, %s, %r3;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r5], %r1, [%r6+512];
{WAIT_AND_READ} {FINISH}"""
# Each block of a pair fetches half of a vector for both.
MULTICAST = f"""{START} {SET_UP_MBARRIER}
    mad.lo.u32 %r6, %r2, 128, %s; shl.b32 %r7, %r2, 5; mov.b16 %h0, 3;
    @%p0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [%r6], [%a1, {{%r7}}], [%s+512], %h0;
{WAIT_AND_READ} {FINISH}"""


def results(run, body, **options):
    out = np.zeros(256, np.int32)
    run(body, out, TensorMap(np.arange(100, 164, dtype=np.int32), (32,)), **PAIRS, **options)
    return out.tolist()


@pytest.mark.parametrize("body", [PULL, PUSH], ids=["pull", "push"])
def test_the_blocks_of_a_pair_swap_values(run, body):
    assert results(run, body) == (np.arange(256) ^ 64).tolist()


def test_a_multicast_load_reaches_both_blocks(run):
    assert results(run, MULTICAST) == list(range(100, 164)) * 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(PULL, "written"), "shared-memory race: .* of cluster rank"),
        (PULL.replace("arrive;", "arrive.relaxed;"), "shared-memory race"),
        (without(PULL, "all done"), "which has exited"),
        (PULL.replace("%r2, 1;", "%r2, 2;"), "the cluster has 2"),
        (PULL.replace("ld.shared::cluster", "ld.shared"), "not in this block's shared memory"),
        (PULL.replace("barrier.cluster.arrive;", ""), "without having arrived"),
        (without(PUSH, "received"), "missing wait|shared-memory race"),
        (without(MULTICAST, "received"), "missing wait|shared-memory race"),
        (without(MULTICAST, "initialisation released"), "may not be initialised"),
    ],
    ids=["no barrier", "relaxed", "early exit", "rank", "space", "no arrival", "push", "multicast", "init"],
)
def test_each_guard_of_a_cluster_is_needed(body, message):
    for seed in range(3):
        with pytest.raises(ExecutionError, match=message):
            results(simulate, body, seed=seed)


def test_a_fence_makes_a_relaxed_arrival_release():
    body = PULL.replace("barrier.cluster.arrive;", "fence.acq_rel.cluster; barrier.cluster.arrive.relaxed;")
    assert results(simulate, body) == (np.arange(256) ^ 64).tolist()
