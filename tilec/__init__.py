"""tilec: a compiler from NumPy-like tile programs to PTX. The names in `__all__` are public.

kernels = tilec.load("matmul.tile")
c = kernels.matmul(a, b)
"""

from __future__ import annotations

from tilec.system.interrupts import abort_while_starting

abort_while_starting()

# ruff: noqa: E402
from typing import TYPE_CHECKING, Any

from tilec.api.kernel import Kernel
from tilec.api.library import Kernels, from_ir, load, loads
from tilec.errors import ArgumentError, CompileError, DeviceError, Error, ExecutionError, TileWarning
from tilec.frontend.functions import Function

if TYPE_CHECKING:
    from tilec.passes.pipeline import Pipeline

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Error",
    "ExecutionError",
    "Function",
    "Kernel",
    "Kernels",
    "Pipeline",
    "TileWarning",
    "from_ir",
    "load",
    "loads",
]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext tilec` calls."""
    from tilec.notebook import register

    register(shell)


def __getattr__(name: str) -> Any:
    if name == "Pipeline":  # it needs xDSL, which is slow to import
        from tilec.passes.pipeline import Pipeline

        return Pipeline
    raise AttributeError(f"module 'tilec' has no attribute {name!r}")
