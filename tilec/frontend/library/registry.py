"""The table of built-in names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from tilec import dtypes
from tilec.frontend.lowering.values import Builtin, Value

BuildT = TypeVar("BuildT", bound=Callable[..., Value])

BUILTINS: dict[str, Value] = {**dtypes.BY_NAME, "inf": math.inf, "nan": math.nan, "pi": math.pi}
PRELUDE_ONLY: dict[str, Value] = {}  # the names that start with `_`


def register(name: str, build: Callable[..., Value], takes_elements: bool = False) -> None:
    """`build` takes the Emitter first. Its other parameters are the ones that programs see."""
    (PRELUDE_ONLY if name.startswith("_") else BUILTINS)[name] = Builtin(name, build, takes_elements)


def builtin(build: BuildT) -> BuildT:
    """Registers a function under its own name, less a trailing `_`."""
    register(build.__name__.removesuffix("_"), build)
    return build
