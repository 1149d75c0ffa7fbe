"""The text of a `tile.map ptx` or `asm`: straight-line instructions on one element's registers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

TEXT = "text"  # the attribute that holds it
OPERATION = "operation"  # that of an `asm` which a plugin defines: its key in MEANINGS
MEANINGS: dict[str, Callable[..., Any]] = {}  # functions on NumPy arrays, for `ref`

_NAME = r"%?[A-Za-z_]\w*"
_DECLARATION = re.compile(rf"\.reg\s+\.(?:pred|(?:[busf]|bf)(16|32|64)(x2)?)\s+({_NAME}(?:\s*,\s*{_NAME})*)")
_INSTRUCTION = re.compile(r"(?:@(!?[$%]?\w+)\s+)?([a-z][\w.:]*)\s+([-+\w$%.,|!{}\s]+)")
_WORD = re.compile(rf"\d[\w.]*|\$\w*|{_NAME}|%")
# The compiler repeats, drops and moves an elementwise operation, and runs it on padding too.
_NOT_ELEMENTWISE = re.compile(
    r"bra|brx|call|ret|exit|trap|brkpt|bar|barrier|shfl|vote|match|redux|elect|activemask|movmatrix|mma|wmma|"
    r"wgmma|tcgen05|setmaxnreg|fence|membar|griddepcontrol|nanosleep|ldu?|st|atom|red|cp|alloca|stack\w+"
)


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: str


class Snippet(NamedTuple):
    registers: Mapping[str, int]  # those that it declares, with their bits; 1 for a predicate
    instructions: tuple[Instruction, ...]


@functools.lru_cache(maxsize=256)
def parse(text: str, operands: int) -> Snippet:
    """`$0` is the result, and the operands count from `$1`. Raises ValueError."""
    if not text.isascii():
        raise ValueError("PTX is ASCII")
    *statements, rest = _without_outer_braces(re.sub(r"//.*", "", text).strip()).split(";")
    if rest.strip():
        raise ValueError(f"`{rest.strip()}` does not end in `;`")
    registers: dict[str, int] = {}
    instructions: list[Instruction] = []
    used: set[str] = set()
    for statement in (" ".join(statement.split()) for statement in statements):
        if declared := _DECLARATION.fullmatch(statement):
            bits = int(declared[1] or 1) * (2 if declared[2] else 1)
            if bits > 64:
                raise ValueError(f"`{statement}` declares more than 64 bits")
            registers |= dict.fromkeys(re.findall(_NAME, declared[3]), bits)
            continue
        if _NOT_ELEMENTWISE.fullmatch(opcode := re.sub(r"^@\S+ |[. ].*", "", statement)):
            raise ValueError(
                f"`{opcode}` is not elementwise: the text cannot branch, or reach memory or other threads"
            )
        found = _INSTRUCTION.fullmatch(statement)
        if not found or not re.fullmatch(r"[^{}]*(?:\{[^{}]*\}[^{}]*)*", found[3]):
            raise ValueError(
                f"`{statement}` is neither an instruction nor a `.reg` of 16, 32 or 64 bits or `.pred`"
            )
        known = {"_", *registers, *(f"${i}" for i in range(operands + 1))}
        for word in _WORD.findall(f"{found[1] or ''} {found[3]}"):
            if word not in known and not word[0].isdigit():
                names = ", ".join(f"${i}" for i in range(operands + 1))
                raise ValueError(f"`{word}` is not declared by a `.reg`, and is none of {names}")
            used.add(word)
        instructions.append(Instruction(*found.groups()))
    if "$0" not in used:
        raise ValueError("the text does not set `$0`, the result")
    return Snippet(registers, tuple(instructions))


def _without_outer_braces(text: str) -> str:
    return text[1:-1] if text.startswith("{") and text.endswith("}") else text


def renamed(operands: str, registers: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: registers.get(word[0], word[0]), operands)
