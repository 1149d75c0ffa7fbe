"""What `cp.async` and TMA move, and where to."""

import numpy as np
import pytest

from tests.simulator.harness import TensorMap, simulate
from tilec.errors import ExecutionError
from tilec.simulator import encode_tensor_map

BARRIER = 8192


def test_cp_async_fills_with_zeros_past_the_source_size(run):
    source, out = np.arange(1, 101, dtype=np.uint8), np.full(512, 255, np.uint8)
    body = """
        mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1; mad.lo.u32 %r0, %t, 16, %s;
        mad.lo.s32 %r1, %t, -16, 100; max.s32 %r1, %r1, 0; min.s32 %r1, %r1, 16;
        cp.async.cg.shared.global [%r0], [%d0], 16, %r1;
        cp.async.wait_all;
        ld.shared.v2.b64 {%d2, %d3}, [%r0]; st.global.v2.b64 [%d1], {%d2, %d3};
    """
    run(body, source, out, threads=32, shared=512)
    assert out.tolist() == source.tolist() + [0] * 412


def coordinates(corner):
    return "{" + ", ".join(map(str, corner[::-1])) + "}"


def loading(corner, size, offset=0):
    """Loads a box of argument 0, and copies that part of shared memory as it is to argument 1."""
    return f"""
        mbarrier.init.shared::cta.b64 [%s+{BARRIER}], 1; fence.proxy.async;
        prefetch.tensormap [%a0];
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [%s+{BARRIER}], {size};
        cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s+{offset}], [%a0, {coordinates(corner)}], [%s+{BARRIER}];
    wait:
        mbarrier.try_wait.parity.shared::cta.b64 %p0, [%s+{BARRIER}], 0; @!%p0 bra wait;
        cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s+{offset}], {size};
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """


def storing(corner, size):
    """Copies argument 1 to shared memory, and stores that as a box of argument 0."""
    return f"""
        mbarrier.init.shared::cta.b64 [%s+{BARRIER}], 1; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [%s+{BARRIER}], {size};
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%a1], {size}, [%s+{BARRIER}];
    wait:
        mbarrier.try_wait.parity.shared::cta.b64 %p0, [%s+{BARRIER}], 0; @!%p0 bra wait;
        cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group [%a0, {coordinates(corner)}], [%s];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    """


ONE_THREAD = {"threads": 1, "shared": BARRIER + 8}


def test_a_bulk_load_needs_a_proxy_fence_after_the_reads_of_what_it_overwrites():
    def read_and_reload(fence):
        out = np.zeros(2, np.uint32)
        body = f"""
            mbarrier.init.shared::cta.b64 [%s+{BARRIER}], 1; st.shared.b32 [%s], 7; fence.proxy.async;
            ld.shared.b32 %r0, [%s]; {fence}
            mbarrier.arrive.expect_tx.shared::cta.b64 _, [%s+{BARRIER}], 16;
            cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%a0], 16, [%s+{BARRIER}];
        wait:
            mbarrier.try_wait.parity.shared::cta.b64 %p0, [%s+{BARRIER}], 0; @!%p0 bra wait;
            ld.shared.b32 %r1, [%s]; st.global.v2.b32 [%a1], {{%r0, %r1}};
        """
        simulate(body, np.full(4, 9, np.uint32), out, **ONE_THREAD)
        return out.tolist()

    assert read_and_reload("fence.proxy.async;") == [7, 9]
    with pytest.raises(ExecutionError, match=r"missing proxy fence: .* after an ordinary read"):
        read_and_reload("")


@pytest.mark.parametrize(
    ("shape", "box", "corner"),
    [
        ((50,), (32,), (24,)),
        ((5, 24), (8, 16), (-2, -8)),
        ((5, 24), (8, 16), (5, 0)),
        ((3, 4, 16), (2, 3, 8), (2, -1, 8)),
        ((2, 3, 2, 3, 8), (2, 2, 1, 4, 8), (1, -1, 1, 0, 0)),
    ],
)
def test_a_tma_load_fills_with_zeros_outside_the_tensor(run, shape, box, corner):
    tensor, out = np.arange(1, np.prod(shape) + 1, dtype=np.uint16).reshape(shape), np.ones(box, np.uint16)
    run(loading(corner, out.nbytes), TensorMap(tensor, box), out, **ONE_THREAD)
    padded = np.pad(tensor, [(side, side) for side in box])
    window = tuple(slice(start + side, start + 2 * side) for start, side in zip(corner, box))
    np.testing.assert_array_equal(out, padded[window])


@pytest.mark.parametrize(("swizzle", "offset"), [(32, 0), (64, 0), (128, 0), (128, 384)])
def test_a_swizzle_permutes_chunks_by_their_shared_address(run, swizzle, offset):
    tensor = np.arange(16 * swizzle // 4, dtype=np.uint32).reshape(16, -1)
    out = np.zeros_like(tensor)
    run(loading((0, 0), out.nbytes, offset), TensorMap(tensor, tensor.shape, swizzle), out, **ONE_THREAD)
    chunk = np.arange(out.nbytes // 16)
    source = chunk ^ (chunk + offset // 16) // 8 % (swizzle // 16)
    np.testing.assert_array_equal(out.reshape(-1, 4), tensor.reshape(-1, 4)[source])


def test_a_tma_store_is_clipped_but_runs_on_to_the_next_16_bytes(run):
    storage, box = np.zeros((8, 128), np.uint16), np.ones((4, 64), np.uint16)
    run(
        storing((3, 64), box.nbytes), TensorMap(storage, box.shape, view=storage[:5, :100]), box, **ONE_THREAD
    )
    expected = np.zeros_like(storage)
    expected[3:5, 64:104] = 1
    np.testing.assert_array_equal(storage, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (storing((64,), 128), "out of bounds: a write of byte 207 of `argument0`, which has 200"),
        (storing((-8,), 128), "cannot start at the negative coordinates"),
        (loading((4,), 128), "starts 8 bytes into a row"),
        (loading((0,), 128, offset=64), "misaligned .* not a multiple of 128"),
        (loading((0, 0), 128), "2 coordinates for a tensor map of rank 1"),
        (loading((0,), 128).replace("[%a0, ", "[%a1, "), "does not point at a tensor map"),
    ],
    ids=["overrun", "negative store", "odd start", "odd destination", "wrong rank", "no map"],
)
def test_a_bad_tensor_copy_is_reported(body, message):
    with pytest.raises(ExecutionError, match=message):
        simulate(body, TensorMap(np.zeros(100, np.uint16), (64,)), np.zeros(64, np.uint16), **ONE_THREAD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 8}, "address must be a multiple of 16"),
        ({"shape": (0, 4)}, "each extent"),
        ({"strides_bytes": (200,)}, "stride must be a multiple of 16"),
        ({"strides_bytes": (-128,)}, "stride must be 0 to"),
        ({"strides_bytes": ()}, "needs a stride"),
        ({"box": (64, 257)}, "1 to 256"),
        ({"box": (4, 4)}, "multiple of 16 bytes"),
        ({"swizzle_bytes": 64}, "fit in the swizzle"),
        ({"shape": (8,) * 6}, "rank"),
    ],
)
def test_a_tensor_map_that_the_driver_refuses_is_refused(change, message):
    good = {"address": 1024, "element_bytes": 2, "shape": (64, 4), "strides_bytes": (128,), "box": (64, 4)}
    assert len(encode_tensor_map(**good, swizzle_bytes=128)) == 128
    with pytest.raises(ExecutionError, match=message):
        encode_tensor_map(**{**good, "swizzle_bytes": 128, **change})
