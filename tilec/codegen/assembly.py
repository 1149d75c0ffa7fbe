"""A list of PTX instructions, and the registers and labels that they use."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from tilec.errors import Place

RegisterClass = Literal["p", "h", "r", "d"]
Operand = str | int
Substitute = Callable[..., str]  # given an `Assembly` and an instruction's sources, makes its result
_DECLARATIONS: dict[RegisterClass, str] = {"p": "pred", "h": "b16", "r": "b32", "d": "b64"}


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    place: Place | None

    def __str__(self) -> str:
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{self.opcode} {', '.join(map(str, self.operands))}".rstrip() + ";"


def vector(operands: Iterable[Operand]) -> str:
    return "{" + ", ".join(map(str, operands)) + "}"


def address(base: str, offset: int = 0) -> str:
    return f"[{base}+{offset}]" if offset else f"[{base}]"


class Assembly:
    def __init__(self, substitutes: Mapping[str, Substitute] | None = None) -> None:
        self._substitutes = substitutes or {}  # for the instructions that the target lacks
        self.place: Place | None = None
        self._lines: list[Instruction | str] = []  # a string is a label
        self._counts: Counter[str] = Counter()
        self._computed: dict[tuple[Operand, ...], str] = {}
        self._at_entry: dict[tuple[Operand, ...], str] = {}
        self._fixed: set[str] = set()  # registers that are set at the entry and never change
        self._entry_length, self._hoists = 0, False

    def new(self, kind: RegisterClass) -> str:
        self._counts[kind] += 1
        return f"%{kind}{self._counts[kind]}"

    def emit(self, opcode: str, *operands: Operand, guard: str | None = None) -> None:
        self._lines.append(Instruction(opcode, operands, guard, self.place))

    def fresh(self, kind: RegisterClass, opcode: str, *operands: Operand) -> str:
        """An instruction whose result goes to a new register."""
        if opcode in self._substitutes:
            return self._substitutes[opcode](self, *operands)
        result = self.new(kind)
        self.emit(opcode, result, *operands)
        return result

    def value(self, kind: RegisterClass, opcode: str, *operands: Operand) -> str:
        """CSE: like `fresh`, but an earlier equal instruction serves, until `forget`."""
        key = (opcode, *operands)
        may_hoist = self._hoists and opcode not in self._substitutes
        if may_hoist and self._fixed.issuperset(re.findall(r"%\w+", " ".join(map(str, operands)))):
            if key not in self._at_entry:
                self._at_entry[key] = result = self.new(kind)
                self._lines.insert(self._entry_length, Instruction(opcode, (result, *operands), None, None))
                self._entry_length += 1
                self._fixed.add(result)
            return self._at_entry[key]
        if key not in self._computed:
            self._computed[key] = self.fresh(kind, opcode, *operands)
        return self._computed[key]

    def end_entry(self, *fixed: str) -> None:
        self._entry_length = len(self._lines)
        self._fixed.update(fixed)

    @contextlib.contextmanager
    def hoisting(self, wanted: bool) -> Iterator[None]:
        """LICM, which ptxas would not do: values that follow from the entry's registers are made there."""
        self._hoists = wanted
        yield
        self._hoists = False

    def forget(self) -> None:
        """Called when a register changes, or when earlier code may not have run."""
        self._computed.clear()

    def both(self, first: str | None, second: str | None) -> str | None:
        """The conjunction of two predicates, where None is true."""
        return self.value("p", "and.pred", first, second) if first and second else first or second

    def has_none_of(self, word: str, bits: int) -> str:
        return self.value("p", "setp.eq.u32", self.value("r", "and.b32", word, bits), 0)

    def bit_field(self, word: str, stride: int, size: int) -> str:
        """`word // stride % size`, for powers of two."""
        return self.value("r", "bfe.u32", word, stride.bit_length() - 1, size.bit_length() - 1)

    def halves(self, kind: RegisterClass, whole: str) -> tuple[str, str]:
        """The low and the high one, in new registers of this class."""
        pair = self.new(kind), self.new(kind)
        self.emit("mov.b32" if kind == "h" else "mov.b64", vector(pair), whole)
        return pair

    def half(self, word: str, which: int) -> str:
        """With CSE. ptxas reads either half of a register in place, where a shift would be an instruction."""
        if ("half", word, which) not in self._computed:
            self._computed["half", word, 0], self._computed["half", word, 1] = self.halves("h", word)
        return self._computed["half", word, which]

    def new_label(self, purpose: str) -> str:
        self._counts["label"] += 1
        return f"${purpose}_{self._counts['label']}"

    def mark(self, label: str) -> str:
        self._lines.append(label)
        self.forget()
        return label

    def text(self, files: dict[str, int]) -> str:
        """The body of an entry. `files` numbers the source files, and grows as they are met."""
        lines = [f"  .reg .{name} %{kind}<{self._counts[kind] + 1}>;" for kind, name in _DECLARATIONS.items()]
        current = None
        for line in self._lines:
            if isinstance(line, str):
                lines.append(f"{line}:")
                continue
            if line.place is not None and (line.place.file, line.place.line) != current:
                current = (line.place.file, line.place.line)
                number = files.setdefault(line.place.file, len(files) + 1)
                lines.append(f"  .loc {number} {line.place.line} {line.place.column}")
            lines.append(f"  {line}")
        return "\n".join(lines)
