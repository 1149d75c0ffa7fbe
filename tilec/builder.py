"""Builds one kernel's IR and binaries on demand, each once."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilec.errors import CompileError, Error
from tilec.plan import Compiled
from tilec.signature import Constant, Signature
from tilec.variant import Variant

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilec.frontend import Program
    from tilec.passes.pipeline import Pipeline

# The compiler is pure Python, so threads would gain little by compiling at once, and could do it twice.
_BUILDING = threading.RLock()


@dataclass(frozen=True)
class Instance:
    """A kernel with its compile-time parameters fixed. Nobody changes `module`."""

    module: ModuleOp
    signature: Signature
    constants: Mapping[str, Constant] = field(default_factory=dict)  # those that were set or read off
    _binaries: dict[Hashable, Compiled] = field(default_factory=dict, repr=False)

    def compiled(self, variant: Variant, pipeline: Pipeline | None) -> Compiled:
        from tilec.compiler import compile_kernel

        with _BUILDING:
            if (variant, pipeline) not in self._binaries:
                self._binaries[variant, pipeline] = compile_kernel(self.module, variant, pipeline)
            return self._binaries[variant, pipeline]

    def adopt(self, variant: Variant, compiled: Compiled) -> None:
        """Takes what another process compiled with the default pipeline."""
        self._binaries[variant, None] = compiled


class Builder:
    def __init__(self, program: Program, name: str) -> None:
        self.program = program
        self.declaration = program.declarations[name]
        self._instances: dict[str, Instance] = {}

    def instance(self, constants: Mapping[str, Constant]) -> Instance:
        key = repr(sorted(constants.items()))  # tells 1 from 1.0 and True
        with _BUILDING:
            if key not in self._instances:
                self._instances[key] = self._build(constants)
            return self._instances[key]

    def _build(self, constants: Mapping[str, Constant]) -> Instance:
        try:
            return Instance(*self.program.build(self.declaration.name, constants), dict(constants))
        except CompileError as error:
            # The source may be right for its defaults, and these were perhaps read off the arrays unnoticed.
            if constants:
                error.message += (
                    f" (with {', '.join(f'{name} = {value}' for name, value in constants.items())})"
                )
            raise

    def quote_source(self, error: Error) -> None:
        """Gives the error the line that it points at."""
        if error.place and error.source_line is None:
            lines = self.program.sources.get(error.place.file, "").split("\n")
            if 0 < error.place.line <= len(lines):
                error.source_line = lines[error.place.line - 1].rstrip() or None
