"""The way in for other compilers: kernels as tile-dialect IR, and a builder for it. `__all__` is public."""

from tilec.ir.builder import Grid, KernelBuilder
from tilec.ir.values import Range, Tensor, Value

__all__ = ["Grid", "KernelBuilder", "Range", "Tensor", "Value"]
