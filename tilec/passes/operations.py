"""Public. A plugin's own elementwise operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import maker
from tilec.dialects.tile.inline_ptx import MEANINGS, OPERATION, TEXT
from tilec.dtypes import DType


@dataclass(frozen=True)
class ElementwiseOperation:
    """An operation with its PTX, as the language's `ptx` takes it, and its meaning on NumPy arrays.

    In the IR it is a `tile.map asm`, so every built-in pass knows how to treat it. `ref` finds the meaning by
    `name`, under which it is known from now on.
    """

    name: str
    ptx: str
    meaning: Callable[..., Any]
    result: DType | None = None  # by default, the type of the last operand

    def __post_init__(self) -> None:
        MEANINGS[self.name] = self.meaning

    def __call__(self, builder: Builder, *operands: SSAValue) -> SSAValue:
        """Adds one. The operands broadcast."""
        result = builder.map("asm", *operands, dtype=self.result)
        maker(result, tile.MapOp).attributes |= {TEXT: StringAttr(self.ptx), OPERATION: StringAttr(self.name)}
        return result

    def matches(self, op: Operation) -> bool:
        """Whether an operation is one of these."""
        return op.attributes.get(OPERATION) == StringAttr(self.name)
