"""PTX as the parser leaves it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from tilec.errors import Place
from tilec.simulator.architectures import Architecture


@dataclass(frozen=True)
class Address:
    """`[base+offset]`, or `[base, {x, y}]` for a tensor map."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


# A name or a literal; a vector `{a, b}`; an address.
Operand = str | tuple[str, ...] | Address

_LONG_VECTOR = re.compile(r"\{([^,{}]+),(?:[^,{}]+,){7,}([^,{}]+)\}")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: str | None  # `%p` or `!%p`
    text: str
    ptx_line: int
    place: Place | None  # from the last `.loc`

    def quoted(self) -> str:
        text = _LONG_VECTOR.sub(r"{\1, ...,\2}", " ".join(self.text.split()))
        return f"PTX line {self.ptx_line}: `{text}`"

    def cited(self) -> str:
        """For a message whose own place is another instruction's."""
        return f"{self.quoted()} ({self.place})" if self.place else self.quoted()


@dataclass(frozen=True)
class Variable:
    """A parameter or a shared array; an `.extern` array has size 0."""

    name: str
    size: int
    alignment: int


@dataclass
class Entry:
    name: str
    architecture: Architecture
    parameters: list[Variable]
    shared: list[Variable]
    directives: dict[str, tuple[int, ...]]  # `.maxntid 128, 1, 1` is "maxntid": (128, 1, 1)
    register_bits: dict[str, int] = field(default_factory=dict)  # 1 for a predicate
    labels: dict[str, int] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
