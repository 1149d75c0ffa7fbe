"""What goes wrong inside an instruction, before it is known which instruction that is."""

from __future__ import annotations

from tilec.errors import ExecutionError
from tilec.simulator.syntax import Instruction


class Fault(Exception):
    """Raised anywhere below an instruction; whoever runs or decodes it adds the place."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def at(self, instruction: Instruction, context: str) -> ExecutionError:
        message = f"{self.message}\n  in {context}, at {instruction.quoted()}"
        return ExecutionError(message, instruction.place, self.hint)
