"""Variables."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from xdsl.ir import SSAValue

from tilec.dialects import tile
from tilec.dialects.types import TileType
from tilec.frontend.files import File
from tilec.frontend.lowering.values import Value


@dataclass(frozen=True)
class Unavailable:
    """Stands in for a variable that has no one value here. It is an error only if it is used."""

    message: str
    hint: str | None = None


@dataclass(frozen=True)
class Scope:
    """The variables of one kernel or fn. A branch or a loop body assigns into a layer of its own."""

    file: File
    kernel: str | None = None  # the kernel's name; None in a fn
    variables: ChainMap[str, Value | Unavailable] = field(default_factory=lambda: ChainMap())
    in_loop: bool = False
    passed_tunes: Mapping[str, Value] = field(default_factory=dict)  # fixed by the calling kernel

    def layer(self, is_loop: bool = False) -> Scope:
        return replace(self, variables=self.variables.new_child(), in_loop=self.in_loop or is_loop)

    @property
    def assigned(self) -> dict[str, Value | Unavailable]:
        """What the innermost layer holds."""
        return dict(self.variables.maps[0])

    def bind(self, name: str, value: Value | Unavailable) -> None:
        self.variables[name] = value
        if isinstance(value, SSAValue):
            name_value(value, name)


def name_value(value: SSAValue, name: str) -> None:
    """Names it in printed IR, if it has no name yet and MLIR can spell this one."""
    is_shared = isinstance(value.owner, tile.ConstantOp) and not isinstance(value.type, TileType)
    hint = name.lstrip("$_")
    if not is_shared and not value.name_hint and hint.isascii() and hint[:1].isalpha():
        value.name_hint = hint
