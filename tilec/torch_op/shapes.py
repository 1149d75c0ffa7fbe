"""What a call returns, from tensors whose lengths may be PyTorch's symbolic integers.

The solver only does arithmetic, so symbols pass through it. Checking the call is left to the real one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilec.abi.signature import Signature
from tilec.api.compile_cache import Instance, KernelCache
from tilec.dtypes import DType
from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import scalars_of, solve_sizes, tensors_of
from tilec.runtime.binding.constants import choose_constants
from tilec.runtime.binding.solving import Equation, solve
from tilec.runtime.frameworks import NUMPY, Array
from tilec.runtime.frameworks.base import element_type
from tilec.runtime.frameworks.strided import Strided

_FIXING = {"SymInt": int, "SymFloat": float, "SymBool": bool}


def _fixed(value: Any) -> Any:
    """The value of a symbol. PyTorch traces again when it changes."""
    fix = _FIXING.get(type(value).__name__)
    return fix(value) if fix else value


def instance_for(kernel_cache: KernelCache, named: Mapping[str, Any]) -> Instance:
    declaration = kernel_cache.declaration
    arrays = {
        p.name: Array(Strided(element_type(p.name, t.dtype), tuple(t.shape), ()), 0, True, NUMPY, None)
        for p in declaration.parameters
        if p.shape is not None and (t := named.get(p.name)) is not None
    }
    settings = {
        name: _fixed(named[name]) for name in (*declaration.constants, *declaration.tunables) if name in named
    }
    chosen = choose_constants(declaration, {**named, **settings}, arrays)
    return kernel_cache.instance({name: _fixed(value) for name, value in chosen.items()})


def sizes_for(kernel_cache: KernelCache, signature: Signature, named: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes, and the integer scalars."""
    known = {name: named[name] for name in signature.sizes if name in named}
    for scalar in scalars_of(signature):
        if scalar.dtype.is_integer and (value := named.get(scalar.name, scalar.default)) is not None:
            known[scalar.name] = value
    given = [tensor for tensor in tensors_of(signature) if tensor.name in named]
    equations = [
        Equation(tensor.name, axis, dimension, length)
        for tensor in given
        for axis, (dimension, length) in enumerate(zip(tensor.shape, named[tensor.name].shape))
    ]
    solve(equations, known, signature.sizes)
    if missing := [name for name in signature.sizes if name not in known]:
        solve_sizes(signature, {tensor.name: tuple(named[tensor.name].shape) for tensor in given}, known)
        raise ArgumentError(
            f"the size {missing[0]} does not follow from the arguments",
            kernel_cache.declaration.place,
            f"pass it by keyword: {missing[0]}=...",
        )
    return known


def output_types(kernel_cache: KernelCache, named: Mapping[str, Any]) -> list[tuple[list[Any], DType]]:
    """The shape and type of each `out` tensor."""
    signature = instance_for(kernel_cache, named).signature
    known = sizes_for(kernel_cache, signature, named)
    return [
        ([dimension.evaluate(known) for dimension in tensor.shape], tensor.dtype)
        for tensor in tensors_of(signature)
        if tensor.access == "out"
    ]
