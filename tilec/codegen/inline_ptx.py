"""Users' own instructions, once for each element."""

from __future__ import annotations

import re
from collections.abc import Sequence

from xdsl.ir import Operation

from tilec.codegen.assembly import Assembly, RegisterClass
from tilec.codegen.elements import Element, bits_type, class_of, in_register, register
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.syntax import place_of
from tilec.dialects.tile import inline_ptx
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType
from tilec.errors import CompileError

_CLASSES: dict[int, RegisterClass] = {1: "p", 16: "h", 32: "r", 64: "d"}


def run_text(asm: Assembly, op: tile.MapOp, elements: Sequence[Element]) -> Element:
    """The text gets copies of its operands, which it may overwrite."""
    snippet, result = op.snippet, dtype_of(op.result)
    names = {name: asm.new(_CLASSES[bits]) for name, bits in snippet.registers.items()}
    for number, (operand, element) in enumerate(zip(op.of, elements), 1):
        names[f"${number}"] = _copy(asm, register(asm, element, dtype_of(operand)), dtype_of(operand))
    names["$0"] = asm.new("h" if result.bits == 16 else class_of(result))
    for guard, opcode, operands in snippet.instructions:
        asm.emit(
            opcode, inline_ptx.renamed(operands, names), guard=guard and inline_ptx.renamed(guard, names)
        )
    return in_register(
        asm.fresh("r", "cvt.u32.u16", names["$0"]) if result.bits == 16 else names["$0"], result
    )


def _copy(asm: Assembly, source: str, dtype: DType) -> str:
    if dtype.bits == 16:
        return asm.fresh("h", "cvt.u16.u32", source)
    return asm.fresh(class_of(dtype), f"mov.{bits_type(dtype)}", source)


def blame(log: str, lowered: Operation) -> CompileError | None:
    """The user's error, if ptxas has refused an instruction of theirs. The log quotes the lines."""
    for message, opcode in re.findall(r"line \d+; \w+ *: (.*)\n +(?:@\S+ )?(\S+)", log):
        for op in ops_in(lowered, tile.MapOp):
            if op.is_inline_ptx and any(own.opcode == opcode for own in op.snippet.instructions):
                types = ", ".join(f"${i} is {dtype_of(x)}" for i, x in enumerate((op.result, *op.of)))
                return CompileError(f"ptxas refuses `{opcode}`: {message}", place_of(op), types)
    return None
