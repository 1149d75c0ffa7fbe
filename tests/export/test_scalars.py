"""Each scalar operation that a plan can hold gives in C the bits that it gives on `ref`."""

import itertools
import math
import subprocess

import numpy as np

from tests.export.harness import run_tool
from tilec import dtypes
from tilec.dialects.tile import COMPARISONS, MAP_KINDS, has_expansion
from tilec.export import _shared, scalars
from tilec.reference.elementwise import evaluate_map, typed

TYPES = [t for t in dtypes.BY_NAME.values() if t not in (dtypes.f8e8m0, *dtypes.IN_TILES_ALONE)]
UNARY = ("neg", "abs", "not", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "exp2", "log2")
UNARY += ("broadcast", "cast", "bitcast")
FLOATS = [0, -0.0, 1.5, -2.5, 0.3, 1 + 2**-8, 1 + 3 * 2**-11, 448, 465, 65520, 2**-25, 3 * 2**-25, 1e-40]
FLOATS += [-129, 2.0**31, 2.0**63, -1e300, math.inf, -math.inf, math.nan]


def samples(dtype):
    if dtype.is_float:
        return np.array([typed(x, dtype) for x in FLOATS])
    low, high = dtype.limits
    numbers = (0, 1, -1, 2, -2, 7, -7, 31, 32, 64, 257, 2**60 + 2**52 + 1, low, high)
    return np.array([n for n in numbers if low <= n <= high], dtype.numpy)


# The first two have the C of floordiv and mod. The others arise only inside a stage.
NOT_ON_THE_HOST = ("udiv", "urem", "dot_fp4", "field", "quick_", "overflow_f16", "ptx", "asm")


def cases():
    for kind, sources in MAP_KINDS.items():
        for source in (t for t in sources if t in TYPES):
            if kind == "cast":
                yield from ((kind, source, result) for result in TYPES)
            elif kind == "bitcast":
                yield from ((kind, source, result) for result in TYPES if result.bits == source.bits)
            elif not kind.startswith(NOT_ON_THE_HOST) and not has_expansion(kind, source):
                yield kind, source, dtypes.bool_ if kind in COMPARISONS else source


def test_every_kind_on_awkward_values(tmp_path):
    lines, expected = [], []
    for dtype in TYPES:
        bits = ", ".join(f"{x:#x}u" for x in samples(dtype).view(f"u{dtype.bytes}").tolist())
        lines.append(f"static const uint64_t {dtype}_samples[] = {{{bits}}};")
    for kind, source, result in cases():
        types = [source] * (1 if kind in UNARY else 3 if kind in ("fma", "select") else 2)
        types[0] = dtypes.bool_ if kind == "select" else source
        loops = "".join(f"for (int i{n} = 0; i{n} < {len(samples(t))}; i{n}++) " for n, t in enumerate(types))
        operands = [scalars.from_bits(f"{t}_samples[i{n}]", t) for n, t in enumerate(types)]
        value = scalars.expression(kind, operands, source, result)
        lines.append(f"{loops}put({scalars.to_bits(value, result)});")
        grid = [axis.ravel() for axis in np.meshgrid(*map(samples, types), indexing="ij")]
        expected.append((kind, source, result, grid, evaluate_map(kind, grid, source, result)))
    head = ["#include <stdbool.h>", "#include <stdint.h>", _shared("common.h")]
    head += [
        "#define TILEC_MOST_TENSORS 1",
        "#define TILEC_MOST_SIZES 1",
        _shared("call.c"),
        _shared("numbers.c"),
    ]
    head.append("static void put(uint64_t bits) { fwrite(&bits, 8, 1, stdout); }")
    (tmp_path / "all.c").write_text("\n".join([*head, "int main(void) {", *lines, "}"]))
    run_tool("gcc", "-std=c99", "all.c", "-lm", folder=tmp_path)
    words = iter(np.frombuffer(subprocess.check_output([tmp_path / "a.out"]), np.uint64))
    wrong = []
    for kind, source, result, grid, wanted in expected:
        bits = np.fromiter(itertools.islice(words, len(wanted)), np.uint64).astype(f"u{result.bytes}")
        same = bits == wanted.view(bits.dtype)
        if result.is_float and kind not in ("bitcast", "select", "broadcast"):
            with np.errstate(all="ignore"):
                got, wanted = bits.view(result.numpy).astype(np.float64), wanted.astype(np.float64)
            same |= np.isnan(got) & np.isnan(wanted)
            same |= (got == wanted) & (kind in ("min", "max"))  # either zero
        if not same.all():
            i = same.argmin()
            wrong.append(
                f"{kind}{[x[i] for x in grid]} from {source} to {result}: {bits[i]:#x}, not {wanted[i]}"
            )
    assert wrong == [] and next(words, None) is None
