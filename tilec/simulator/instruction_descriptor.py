"""The instruction descriptor of `tcgen05.mma`, which gives the MMA's types and shape."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tilec.simulator.faults import Fault
from tilec.simulator.matrices import refuse_reserved_bits

_FP8 = {0: "e4m3", 1: "e5m2"}
# For each kind, the operand types by their codes. The 6- and 4-bit types of `f8f6f4` are not modelled.
KINDS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": _FP8,
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": _FP8,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
# For each block-scaled kind, how many scales a row may have in one product.
SCALES_PER_ROW = {"mxf8f6f4": (1,), "mxf4": (2,), "mxf4nvf4": (2, 4)}
_RESULTS = {
    "f16": {0: "f16", 1: "f32"},
    "tf32": {1: "f32"},
    "f8f6f4": {0: "f16", 1: "f32"},
    "i8": {2: "s32"},
}

# Each field's lowest bit and width. Every other bit must be 0, those for sparsity and `.ws` included.
_OPERAND_FIELDS = {"a_type": (7, 3), "b_type": (10, 3), "n": (17, 6)}
_NEGATE_FIELDS = {"negate_a": (13, 1), "negate_b": (14, 1)}
_TRANSPOSE_FIELDS = {"transpose_a": (15, 1), "transpose_b": (16, 1)}
_PLAIN_FIELDS = _OPERAND_FIELDS | _TRANSPOSE_FIELDS | {"d_type": (4, 2), "m": (24, 5)}
_SCALE_FIELDS = {"b_scale_byte": (4, 2), "scale_type": (23, 1), "m": (27, 2), "a_scale_byte": (29, 2)}
_FP4_FIELDS = _OPERAND_FIELDS | _NEGATE_FIELDS | _SCALE_FIELDS | {"b_type": (10, 2)}
_FIELDS = {
    **dict.fromkeys(("f16", "tf32", "f8f6f4"), _PLAIN_FIELDS | _NEGATE_FIELDS),
    "i8": _PLAIN_FIELDS | {"saturate": (3, 1)},
    "mxf8f6f4": _OPERAND_FIELDS | _NEGATE_FIELDS | _TRANSPOSE_FIELDS | _SCALE_FIELDS,
    **dict.fromkeys(("mxf4", "mxf4nvf4"), _FP4_FIELDS),
}


@dataclass(frozen=True)
class Factor:
    """A, or B taken as a matrix [n, k]."""

    type: str
    rows: int
    is_negated: bool = False
    is_transposed: bool = False
    scale_byte: int = 0  # where its scales start in a cell of tensor memory


@dataclass(frozen=True)
class InstructionDescriptor:
    a: Factor
    b: Factor
    d_type: str = "f32"
    saturates: bool = False
    scale_type: str | None = None


@functools.lru_cache(maxsize=1024)
def decode_descriptor(descriptor: int, kind: str, scales_per_row: int = 0) -> InstructionDescriptor:
    what, layout = f"the .kind::{kind} instruction descriptor", _FIELDS[kind]
    refuse_reserved_bits(descriptor, sum((1 << width) - 1 << low for low, width in layout.values()), what)
    fields = {name: descriptor >> low & (1 << width) - 1 for name, (low, width) in layout.items()}

    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise Fault(f"invalid descriptor: {what} {descriptor:#x} {problem}")

    def type_of(matrix: str, types: dict[int, str]) -> str:
        code, known = fields[f"{matrix}_type"], ", ".join(f"{code} ({name})" for code, name in types.items())
        require(code in types, f"gives {matrix.upper()} the type {code}, where the simulator knows {known}")
        return types[code]

    def factor(matrix: str, rows: int) -> Factor:
        negate, transpose = (bool(fields.get(f"{name}_{matrix}")) for name in ("negate", "transpose"))
        scale_byte = fields.get(f"{matrix}_scale_byte", 0)
        require(
            scale_byte % (scales_per_row or 1) == 0,
            f"starts the {scales_per_row} scales of {matrix.upper()} at byte {scale_byte} of a cell",
        )
        return Factor(type_of(matrix, KINDS[kind]), rows, negate, transpose, scale_byte)

    m, n = fields["m"] << (7 if scales_per_row else 4), fields["n"] << 3
    a, b = factor("a", m), factor("b", n)
    require(m in (64, 128), f"has M = {m}, where one block can have 128, or 64 without scales")
    has_wide_step = (kind == "i8" and n > 32) or (b.is_transposed and kind not in ("f16", "tf32"))
    step = 16 if has_wide_step else 8
    require(0 < n <= 256 and n % step == 0, f"has N = {n}, which must be a multiple of {step} up to 256")
    if scales_per_row:
        scale_type = "ue8m0" if fields["scale_type"] else "ue4m3"
        require(scale_type == "ue8m0" or scales_per_row == 4, "has ue4m3 scales, which need blocks of 16")
        return InstructionDescriptor(a, b, scale_type=scale_type)
    d_type = type_of("d", _RESULTS[kind])
    require(
        kind != "f16" or (a.type == b.type and d_type in ("f32", a.type)),
        f"multiplies {a.type} by {b.type} into {d_type}",
    )
    return InstructionDescriptor(a, b, d_type, saturates=bool(fields.get("saturate")))
