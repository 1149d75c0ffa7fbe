"""The built-in names. To add a function, write it in one of these modules under `@builtin`."""

from tilec.frontend.library import (
    basics,
    composites,
    elementwise,
    inline_ptx,
    memory,
    narrow,
    reductions,
    shapes,
)
from tilec.frontend.library.registry import BUILTINS, PRELUDE_ONLY

__all__ = [
    "BUILTINS",
    "PRELUDE_ONLY",
    "basics",
    "composites",
    "elementwise",
    "inline_ptx",
    "memory",
    "narrow",
    "reductions",
    "shapes",
]
