"""What each target allows, and the conversions of Blackwell's narrow numbers."""

import ml_dtypes
import numpy as np
import pytest

from tests.simulator.blackwell.pieces import AFTER, run
from tests.simulator.harness import kernel, simulate
from tilec.codegen.ptxas import assemble
from tilec.errors import DeviceError, ExecutionError

TARGETS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100a": 227, "sm_120": 99}


@pytest.mark.parametrize(("target", "kilobytes"), TARGETS.items())
def test_a_block_has_the_shared_memory_of_its_target(target, kilobytes):
    simulate("", target=target, shared=1024 * kilobytes)
    with pytest.raises(ExecutionError, match=f"a block may have {1024 * kilobytes}"):
        simulate("", target=target, shared=1024 * kilobytes + 1)


@pytest.mark.parametrize(
    "line",
    [
        "wgmma.fence.sync.aligned;",
        AFTER,
        "setmaxnreg.dec.sync.aligned.u32 40;",
        "cvt.rn.f16x2.e4m3x2 %r0, %h0;",
        "cvt.rn.bf16x2.ue8m0x2 %r0, %h0;",
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%c0, %c1, %c2, %c3}, "
        "{%r0, %r1, %r2, %r3}, {%r0, %r1}, {%c0, %c1, %c2, %c3};",
    ],
)
def test_a_target_has_the_instructions_that_ptxas_gives_it(line):
    for target in TARGETS:
        try:
            assemble(kernel(line, [], target), target)
        except DeviceError:
            with pytest.raises(ExecutionError, match=f"needs .*, and the target is {target}"):
                simulate(line, target=target)
        else:
            simulate(line, target=target)


def convert(lines, inputs):
    """`lines` take a row of `inputs` in `%r0` and `%r1`, and leave 32 bits in `%r2`."""
    words = np.resize(inputs.view(np.uint32), (-(-len(inputs) // 128) * 128, 2))
    body = f"""
        .reg .b8 %b<4>;
        mov.b32 %r9, %ctaid.x; mad.lo.u32 %r9, %r9, 128, %t; mad.wide.u32 %d0, %r9, 8, %a0;
        ld.global.v2.b32 {{%r0, %r1}}, [%d0]; {lines} st.global.b32 [%d0], %r2;
    """
    run(body, words, blocks=len(words) // 128)
    return words[: len(inputs), 0].copy()


def every(count):
    return np.arange(count, dtype=np.uint32).repeat(2).reshape(-1, 2)


def pairs(values):
    return np.stack([values, values[::-1]], axis=1).astype(np.float32)


@pytest.mark.parametrize("relu", ["", ".relu"])
def test_every_pair_of_e2m1_widens(relu):
    halves = convert(f"mov.b32 {{%b0, %b1, %b2, %b3}}, %r0; cvt.rn{relu}.f16x2.e2m1x2 %r2, %b0;", every(256))
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float16)
    values = np.concatenate([magnitudes, 0 * magnitudes if relu else -magnitudes]).view(np.uint16)
    np.testing.assert_array_equal(
        halves, values[np.arange(256) % 16] | values.astype(np.uint32).repeat(16) << 16
    )


def test_narrowing_to_e2m1_rounds_to_even_and_saturates():
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    values = np.float32([*np.nextafter(ties, 0), *ties, *np.nextafter(ties, 9), 0, 7, np.inf])
    codes = np.array([*range(7), 0, 2, 2, 4, 4, 6, 6, *range(1, 8), 0, 7, 7])
    values, codes = np.float32([*values, *-values, np.nan, -np.nan]), np.array([*codes, *codes + 8, 7, 7])
    packed = convert("cvt.rn.satfinite.e2m1x2.f32 %b0, %r0, %r1; cvt.u32.u8 %r2, %b0;", pairs(values))
    np.testing.assert_array_equal(packed, codes << 4 | codes[::-1])


def test_every_pair_of_e2m1_comes_back_from_f16():
    lines = """
        cvt.u8.u32 %b0, %r0; cvt.rn.f16x2.e2m1x2 %r1, %b0;
        cvt.rn.satfinite.e2m1x2.f16x2 %b1, %r1; cvt.u32.u8 %r2, %b1;
    """
    np.testing.assert_array_equal(convert(lines, every(256)), np.arange(256))


def test_every_ue8m0_widens():
    halves = convert(
        "xor.b32 %r0, %r0, 0x8000; cvt.u16.u32 %h0, %r0; cvt.rn.bf16x2.ue8m0x2 %r2, %h0;", every(256)
    )
    low, high = halves.view(ml_dtypes.bfloat16).astype(np.float32).reshape(-1, 2).T
    np.testing.assert_array_equal(low, [*2.0 ** np.arange(-127, 128), np.nan])
    np.testing.assert_array_equal(high, 2)


@pytest.mark.parametrize(
    ("modifiers", "codes"),
    [
        ("rz", [0, 0, 0, 0, 127, 127, 128, 254, 255, 255]),
        ("rz.satfinite", [0, 0, 0, 0, 127, 127, 128, 254, 254, 255]),
        ("rp", [0, 0, 0, 1, 127, 128, 129, 255, 255, 255]),
        ("rp.satfinite", [0, 0, 0, 1, 127, 128, 129, 254, 254, 255]),
    ],
)
def test_narrowing_to_ue8m0_keeps_the_exponent(modifiers, codes):
    """The manual is silent on the ends of the range; these follow the host code in CUDA's cuda_fp8.hpp."""
    values = pairs(np.array([0, 2**-130, 2**-127, 1.5 * 2**-127, 1, 1 + 2**-7, -3, 3e38, np.inf, np.nan]))
    expected = np.array(codes) << 8 | codes[::-1]
    for narrow in (
        f"cvt.{modifiers}.ue8m0x2.f32 %h0, %r0, %r1;",
        f"cvt.rz.bf16x2.f32 %r0, %r0, %r1; cvt.{modifiers}.ue8m0x2.bf16x2 %h0, %r0;",
    ):
        np.testing.assert_array_equal(convert(f"{narrow} cvt.u32.u16 %r2, %h0;", values), expected)
