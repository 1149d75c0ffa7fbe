"""Instructions that work lane by lane: known answers, and every form against the hardware."""

import itertools
import math
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.simulator.harness import assemble_and_simulate, simulate

LANES = 1024
REGISTER = {8: "%h", 16: "%h", 32: "%r", 64: "%d"}
FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "tf32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def scalar_type(name):
    name = name.removesuffix("x2")
    if name in FLOATS:
        return np.dtype(FLOATS[name])
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}" if name[0] in "bus" else "u4")


def width(name):
    return 8 * scalar_type(name).itemsize * (2 if name.endswith("x2") else 1)


def as_slots(name, values):
    """Values of a type as 64-bit words, one for each lane."""
    return np.ascontiguousarray(values, scalar_type(name)).view(f"u{width(name) // 8}").astype(np.uint64)


def from_slots(name, slots):
    return slots.astype(f"u{width(name) // 8}").view(scalar_type(name))


def evaluate(run, forms, inputs):
    """Runs forms such as `add.s32 s32 s32 s32`: an instruction, then its operands' types or literals."""
    lines = ["mad.wide.u32 %a0, %t, 8, %a0; mad.wide.u32 %a1, %t, 8, %a1;"]
    lanes = inputs.shape[-1]
    for index, form in enumerate(forms):
        instruction, result, *sources = form.split()
        operands = []
        for position, name in enumerate(sources):
            if name[0].isdigit():
                operands.append(name)
                continue
            operands.append(f"{REGISTER[width(name)]}{position + 1}")
            lines.append(
                f"ld.global.b{width(name)} {operands[-1]}, [%a0+{8 * lanes * (4 * index + position)}];"
            )
        destination = f"{REGISTER[width(result)]}0"
        lines.append(f"{instruction} {'%p0' if result == 'pred' else destination}, {', '.join(operands)};")
        if result == "pred":
            lines.append("selp.b32 %r0, 1, 0, %p0;")
        lines.append(f"st.global.b{width(result)} [%a1+{8 * lanes * index}], {destination};")
    outputs = np.zeros((len(forms), lanes), np.uint64)
    run("\n".join(lines), inputs, outputs, threads=lanes, directives=f".maxntid {lanes}")
    return outputs


def compute(form, *columns):
    _, result, *sources = form.split()
    slots = [as_slots(name, column) for name, column in zip(sources, columns)]
    inputs = np.zeros((1, 4, len(slots[0])), np.uint64)
    inputs[0, : len(slots)] = slots
    return from_slots(result, evaluate(simulate, [form], inputs)[0])


NAN, INF = math.nan, math.inf
KNOWN = [
    ("div.s32 s32 s32 s32", [[-7, 7, -7], [2, -2, -2]], [-3, -3, 3]),
    ("rem.s64 s64 s64 s64", [[-7, 7], [2, -2]], [-1, 1]),
    ("mul.hi.u64 u64 u64 u64", [[2**64 - 1], [2**64 - 1]], [2**64 - 2]),
    ("mul.hi.s32 s32 s32 s32", [[-1, 2**30], [1, 8]], [-1, 2]),
    ("mad.wide.s32 s64 s32 s32 s64", [[-(2**31)], [4], [1]], [1 - 2**33]),
    ("add.sat.s32 s32 s32 s32", [[2**31 - 1], [5]], [2**31 - 1]),
    ("shr.s32 s32 s32 u32", [[-8, -8, 8], [1, 2**31, 32]], [-4, -1, 0]),
    ("shl.b32 b32 b32 u32", [[1, 1], [31, 32]], [2**31, 0]),
    ("shf.l.wrap.b32 b32 b32 b32 u32", [[0x80000001], [0x80000001], [33]], [3]),
    ("bfe.s32 s32 s32 u32 u32", [[0xF0, 0x70, -1, -1], [4, 4, 40, 0], [4, 4, 4, 0]], [-1, 7, -1, 0]),
    ("bfi.b32 b32 b32 b32 u32 u32", [[0xAB], [0xFFFF0000], [12], [8]], [0xFFFAB000]),
    ("prmt.b32 b32 b32 b32 b32", [[0x33221180], [0x77665544], [0x8741]], [0xFF774411]),
    ("dp4a.u32.u32 b32 b32 b32 b32", [[0xFF030201], [0x02070605], [10]], [558]),
    ("dp4a.s32.u32 b32 b32 b32 b32", [[0xFF030201], [0x82070605], [100]], [8]),
    ("lop3.b32 b32 b32 b32 b32 0xEA", [[0b1100], [0b1010], [0b0001]], [0b1001]),
    ("clz.b64 u32 b64", [[0, 1, 2**63]], [64, 63, 0]),
    ("bfind.s32 u32 s32", [[0, -1, 5, -5]], [2**32 - 1, 2**32 - 1, 2, 2]),
    ("brev.b32 b32 b32", [[6]], [0x60000000]),
    ("setp.lt.u32 pred u32 u32", [[1, 2**31], [2**31, 1]], [1, 0]),
    ("setp.ne.f32 pred f32 f32", [[NAN, 1], [1, 2]], [0, 1]),
    ("setp.geu.bf16 pred bf16 bf16", [[NAN, 1], [1, 2]], [1, 0]),
    ("max.f32 f32 f32 f32", [[NAN, -0.0, 0.0], [1, 0.0, -0.0]], [1, 0.0, 0.0]),
    ("min.NaN.f32 f32 f32 f32", [[NAN, 0.0], [1, -0.0]], [NAN, -0.0]),
    ("add.rp.f32 f32 f32 f32", [[1], [1e-30]], [1 + 2.0**-23]),
    ("sub.rm.f32 f32 f32 f32", [[1, 1], [1e-30, 1]], [1 - 2.0**-24, -0.0]),
    ("mul.rz.f32 f32 f32 f32", [[3e38], [2]], [np.finfo(np.float32).max]),
    ("mul.ftz.f32 f32 f32 f32", [[1e-40, -1e-20], [1e10, 1e-20]], [0.0, -0.0]),
    ("fma.rn.f32 f32 f32 f32 f32", [[1 + 2.0**-12], [1 + 2.0**-12], [2.0**-80]], [1 + 2.0**-11 + 2.0**-23]),
    ("fma.rn.relu.f16x2 f16x2 f16x2 f16x2 f16x2", [[2, 2], [3, -3], [1, 1]], [7, 0]),
    ("neg.bf16x2 bf16x2 bf16x2", [[2, -3]], [-2, 3]),
    ("copysign.f32 f32 f32 f32", [[-1], [5]], [-5]),
    ("div.approx.f32 f32 f32 f32", [[1e38, 1], [2e38, 4]], [0, 0.25]),
    ("rcp.approx.ftz.f64 f64 f64", [[3 + 2.0**-30, -INF]], [1398101 * 2.0**-22, -0.0]),
    ("ex2.approx.ftz.f32 f32 f32", [[3, -INF, -130]], [8, 0, 0]),
    ("cvt.rni.s32.f32 s32 f32", [[2.5, -3.5, NAN, 1e20, -INF]], [2, -4, 0, 2**31 - 1, -(2**31)]),
    ("cvt.rzi.s64.f32 s64 f32", [[NAN, 1e20, -1.9]], [-(2**63), 2**63 - 1, -1]),
    ("cvt.sat.u8.s32 u8 s32", [[-1, 300, 7]], [0, 255, 7]),
    ("cvt.s64.s8 s64 s8", [[-2]], [-2]),
    ("cvt.rmi.f32.f32 f32 f32", [[-0.5, 1.5]], [-1, 1]),
    ("cvt.rn.f32.u64 f32 u64", [[2**63 + 2**39 + 1]], [2.0**63 + 2.0**40]),
    ("cvt.rn.bf16.f64 bf16 f64", [[1 + 2.0**-8 + 2.0**-40]], [1 + 2.0**-7]),
    ("cvt.rna.tf32.f32 tf32 f32", [[1 + 2.0**-11]], [1 + 2.0**-10]),
    ("cvt.rn.f16x2.f32 f16x2 f32 f32", [[1], [1e6]], [INF, 1]),
    ("cvt.rn.satfinite.e4m3x2.f32 e4m3x2 f32 f32", [[-INF, NAN], [17, 1000]], [16, -448, 448, NAN]),
    ("cvt.rn.f16x2.e5m2x2 f16x2 e5m2x2", [[1.5, -INF]], [1.5, -INF]),
]


@pytest.mark.parametrize(("form", "columns", "expected"), KNOWN, ids=[case[0].split()[0] for case in KNOWN])
def test_an_instruction_gives_the_answer_in_the_manual(form, columns, expected):
    result = compute(form, *columns)
    assert repr(result.tolist()) == repr(np.array(expected, result.dtype).tolist())


def test_fma_of_f64_rounds_once():
    a, b = np.random.default_rng(0).normal(size=(2, 128))
    c = -a * b * np.repeat([1, 0.3], 64)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c)]
    assert compute("fma.rn.f64 f64 f64 f64 f64", a, b, c).tolist() == exact


def forms_of(instructions, types, signature):
    """`T` stands for each of the types."""
    pairs = itertools.product(instructions.split(), types.split())
    return [f"{instruction}.{name} {signature.replace('T', name)}" for instruction, name in pairs]


def conversions(modifiers, targets, sources):
    triples = itertools.product(modifiers.split(), targets.split(), sources.split())
    forms = []
    for modifier, target, source in triples:
        operands = [source] * (2 if target.endswith("x2") and not source.endswith("x2") else 1)
        forms.append(f"{modifier}.{target}.{source} {target} {' '.join(operands)}")
    return forms


NUMBERS = "u16 s16 u32 s32 u64 s64"
HALVES = "f16 bf16 f16x2 bf16x2"
FAMILIES = {
    "integer": [
        *forms_of("add sub mul.lo mul.hi min max div rem", NUMBERS, "T T T"),
        *forms_of("mad.lo mad.hi", NUMBERS, "T T T T"),
        *forms_of("abs neg", "s16 s32 s64", "T T"),
        *forms_of("mul.wide", "u32 s32", "u64 T T"),
        *forms_of("mad.wide", "u16 s16", "u32 T T u32"),
        *forms_of("setp.lt setp.ge setp.ne", NUMBERS, "pred T T"),
    ],
    "bits": [
        *forms_of("and or xor", "b16 b32 b64", "T T T"),
        *forms_of("shl", "b16 b32 b64", "T T amount"),
        *forms_of("shr", NUMBERS, "T T amount"),
        *forms_of("shf.l.wrap shf.r.wrap shf.l.clamp shf.r.clamp", "b32", "T T T amount"),
        *forms_of("bfe", "u32 s32 u64 s64", "T T amount amount"),
        *forms_of("bfi", "b32 b64", "T T T amount amount"),
        *forms_of("prmt", "b32", "T T T T"),
        *forms_of("lop3", "b32", "T T T T 0x6A"),
        *forms_of("popc clz", "b32 b64", "u32 T"),
        *forms_of("brev not", "b32 b64", "T T"),
        *forms_of("bfind bfind.shiftamt", "u32 s32 u64 s64", "u32 T"),
    ],
    "floating": [
        *forms_of("add.rn sub.rn mul.rn div.rn min max copysign", "f32 f64", "T T T"),
        *forms_of("add.rz sub.rm mul.rp div.rz add.ftz add.sat min.NaN max.NaN max.ftz", "f32", "T T T"),
        *forms_of("fma.rn fma.rz fma.rm", "f32", "T T T T"),
        *forms_of("abs neg rcp.rn sqrt.rn", "f32 f64", "T T"),
        *forms_of("add.rn sub.rn mul.rn min max.NaN", HALVES, "T T T"),
        *forms_of("fma.rn", HALVES, "T T T T"),
        *forms_of("abs neg", HALVES, "T T"),
        *forms_of("setp.ne setp.le setp.equ setp.gtu setp.nan", "f16 bf16 f32 f64", "pred T T"),
        *forms_of("testp.finite testp.infinite testp.notanumber testp.subnormal", "f32 f64", "pred T"),
    ],
    "approximate": [
        *forms_of("rcp.approx sqrt.approx rsqrt.approx ex2.approx ex2.approx.ftz", "f32", "T T"),
        *forms_of("lg2.approx tanh.approx", "f32", "T T"),
        *forms_of("div.full", "f32", "T T T"),
    ],
    "conversions": [
        *conversions("cvt", f"s8 u8 {NUMBERS}", "s8 u8 s32 u64"),
        *conversions("cvt.sat", "s8 u8 s16 u32", "s32 s64 u64"),
        *conversions("cvt.rni cvt.rzi", f"s8 u8 {NUMBERS}", "f16 f32 f64"),
        *conversions("cvt.rmi cvt.rpi", "s32 u64", "bf16 f32"),
        *conversions("cvt.rn cvt.rz", "f16 bf16 f32", "s32 u32 s64"),
        *conversions("cvt.rn", "f64", "s32 s64 u64"),
        *conversions("cvt.rni cvt.rzi cvt.rmi cvt.rpi cvt.sat cvt.ftz", "f32", "f32"),
        *conversions("cvt.rn cvt.rz cvt.rm cvt.rp", "f16 bf16", "f32 f64"),
        *conversions("cvt.rn cvt.rz cvt.rp", "f32", "f64"),
        *conversions("cvt", "f32 f64", "f16 bf16"),
        *conversions("cvt.rn cvt.rz cvt.rn.relu cvt.rn.satfinite", "f16x2 bf16x2", "f32"),
        *conversions("cvt.rn.satfinite", "e4m3x2 e5m2x2", "f32 f16x2"),
        *conversions("cvt.rn", "f16x2", "e4m3x2 e5m2x2"),
        *conversions("cvt.rna cvt.rn", "tf32", "f32"),
    ],
}


def samples(name, rng):
    """Edge cases, ordinary numbers and arbitrary bits."""
    if name == "amount":
        return rng.integers(0, 70, LANES).astype(np.uint64)
    dtype = scalar_type(name)
    count = LANES * width(name) // (8 * dtype.itemsize)
    arbitrary = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype)
        ordinary = rng.integers(-300, 300, count).astype(dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        edges = np.array([0, -0.0, 1, -1, 0.5, 2.5, INF, -INF, NAN, limits.max, limits.smallest_subnormal])
        ordinary = rng.normal(size=count) * 10.0 ** rng.integers(-2, 3, count)
    pool = np.concatenate([arbitrary, ordinary.astype(dtype), rng.choice(edges, count).astype(dtype)])
    return as_slots(name, rng.choice(pool, count))


def family_inputs(forms):
    rng, inputs = np.random.default_rng(0), np.zeros((len(forms), 4, LANES), np.uint64)
    for index, form in enumerate(forms):
        for position, name in enumerate(form.split()[2:]):
            if not name[0].isdigit():
                inputs[index, position] = samples(name, rng)
        if re.match(r"(div|rem)\.[us]", form):
            # Division by zero, and the overflow of the least integer over -1, are not defined.
            divisors = inputs[index, 1]
            divisors[(divisors == 0) | (divisors == 2 ** width(form.split()[1]) - 1)] = 3
    return inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_assembles_and_depends_on_its_operands(family):
    outputs = evaluate(assemble_and_simulate, FAMILIES[family], family_inputs(FAMILIES[family]))
    assert [form for form, row in zip(FAMILIES[family], outputs) if len(np.unique(row)) < 2] == []


def disagreements(form, simulated, measured, approximate):
    """The lanes whose results differ. One NaN is as good as another."""
    result = form.split()[1]
    if result.removesuffix("x2") not in FLOATS:
        return np.flatnonzero(simulated != measured)
    with np.errstate(all="ignore"):
        ours, theirs = (from_slots(result, slots).astype(np.float64) for slots in (simulated, measured))
        if approximate:
            absolute = 1e-6 if form.startswith("lg2") else 1e-37
            same = np.isclose(
                ours, theirs, 1e-3 if form.startswith("tanh") else 1e-6, absolute, equal_nan=True
            )
        else:
            same = (ours.view(np.uint64) == theirs.view(np.uint64)) | np.isnan(ours) & np.isnan(theirs)
    return np.flatnonzero(~same.reshape(LANES, -1).all(axis=1))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_agrees_with_the_hardware(family, run_on_gpu):
    forms, report = FAMILIES[family], []
    inputs = family_inputs(forms)
    simulated, measured = evaluate(simulate, forms, inputs), evaluate(run_on_gpu, forms, inputs)
    for form, operands, ours, theirs in zip(forms, inputs, simulated, measured):
        lanes = disagreements(form, ours, theirs, approximate=family == "approximate")
        for lane in lanes[:2]:
            given = " ".join(f"{value:x}" for value in operands[:, lane])
            report.append(f"{form}: {len(lanes)} differ; {given} gives {ours[lane]:x}, GPU {theirs[lane]:x}")
    if report:
        pytest.fail("\n".join(report), pytrace=False)
