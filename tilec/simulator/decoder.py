"""What an instruction's definition sees of it: modifiers to take, and operands to bind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tilec.simulator.faults import Fault
from tilec.simulator.operands import Operands, integer_literal
from tilec.simulator.program import Action
from tilec.simulator.syntax import Instruction, Operand


class Decoder:
    """A modifier that the definition does not take is an error, so nothing is ignored by accident."""

    def __init__(self, instruction: Instruction, binder: Operands, modifiers: Sequence[str]) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.binder = binder
        self.reader, self.writer, self.address = binder.reader, binder.writer, binder.address
        self.architecture = binder.entry.architecture
        self.modifiers = list(modifiers)
        self.together = 1  # see `Step`
        self.shared_access_bytes = 16  # lowered by an instruction that accesses less at a time

    def option(self, choices: Collection[str]) -> str | None:
        """Takes the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, choices: Collection[str]) -> str:
        taken = self.option(choices)
        if taken is None:
            wanted = ", ".join(f".{name}" for name in choices)
            raise Fault(f"unknown form of `{self.opcode}`: the simulator expects one of {wanted}")
        return taken

    def expect(self, *names: str) -> None:
        for name in names:
            self.choice((name,))

    def flag(self, name: str) -> bool:
        return self.option((name,)) is not None

    def ignore(self, choices: Collection[str]) -> None:
        """Takes the modifiers that make no difference here, such as cache hints."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def require(self, is_available: bool, targets: str) -> None:
        if not is_available:
            raise Fault(f"this instruction needs {targets}, and the target is {self.architecture.name}")

    def require_hopper(self) -> None:
        self.require(self.architecture.capability >= 90, "sm_90")

    def require_fp8(self) -> None:
        self.require(self.architecture.capability >= 89, "sm_89")

    def operands(self, least: int, most: int | None = None) -> tuple[Operand, ...]:
        operands = self.instruction.operands
        if not least <= len(operands) <= (most or least):
            wanted = f"{least} to {most}" if most else least
            raise Fault(f"this form of `{self.opcode}` takes {wanted} operands, not {len(operands)}")
        return operands

    def vector(self, operand: Operand, length: int) -> tuple[str, ...]:
        elements = (operand,) if isinstance(operand, str) else operand
        if not isinstance(elements, tuple) or len(elements) != length:
            raise Fault(f"an operand must be a vector of {length}")
        return elements

    def pair(self, operand: Operand) -> tuple[str, str]:
        """The two destinations of `a|b`; the second is the sink if it is left out."""
        first, _, second = self.vector(operand, 1)[0].partition("|")
        return first, second or "_"

    def integer(self, operand: Operand) -> int:
        value = integer_literal(operand)
        if value is None:
            raise Fault(f"`{operand}` stands where an integer literal must")
        return value

    def elementwise(
        self, function: Callable[..., np.ndarray], result: np.dtype, *sources: np.dtype
    ) -> Action:
        """The action of `op d, a, b, ...` that sets d to a function of the others."""
        destination, *operands = self.operands(1 + len(sources))
        write = self.writer(destination, result)
        reads = [self.reader(operand, dtype) for operand, dtype in zip(operands, sources)]
        # Most instructions come through here, and these two are measurably quicker than the general form.
        if len(reads) == 1:
            (a,) = reads
            return lambda group, lanes: write(group, lanes, function(a(group)))
        if len(reads) == 2:
            a, b = reads
            return lambda group, lanes: write(group, lanes, function(a(group), b(group)))
        return lambda group, lanes: write(group, lanes, function(*[read(group) for read in reads]))


Definition = Callable[[Decoder], Action]


# By opcode, with any leading modifiers that name the instruction: `cp.async.bulk`.
DEFINITIONS: dict[str, Definition] = {}
ON_FLOATS: dict[str, Definition] = {}  # these come first for an instruction that names a floating-point type


def define(*names: str, table: dict[str, Definition] = DEFINITIONS) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        table.update(dict.fromkeys(names, definition))
        return definition

    return register


def nothing(group: object, lanes: np.ndarray) -> None:
    """The action of an instruction that only affects speed."""
