"""A kernel's parameters in PyTorch's schema language.

    (Tensor x, Tensor(a1!) total, float? eps=None, *, str? T=None, SymInt? N=None) -> (Tensor, Tensor)

What has a default in the kernel, or follows from the tensors, defaults to None and is then not passed on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilec import dtypes
from tilec.abi.signature import Constant, DeclaredParameter
from tilec.api.compile_cache import KernelCache
from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import scalars_of


class Schema:
    def __init__(self, kernel_cache: KernelCache) -> None:
        self.kernel_cache, declaration = kernel_cache, kernel_cache.declaration
        parameters, signature = declaration.parameters, kernel_cache.instance({}).signature
        self._positional = [p for p in parameters if p.access != "out"]
        self.positional = [p.name for p in self._positional]
        self.inputs = [p.name for p in self._positional if p.shape is not None]
        self.updated = [p.name for p in parameters if p.access == "inout"]
        self.outputs = [p.name for p in parameters if p.access == "out"]
        self._optional = {scalar.name for scalar in scalars_of(signature) if scalar.default is not None}
        self._optional.update(declaration.optional)
        constants = {name: x for name, x in declaration.constants.items() if name not in self._optional}
        self.keywords = {
            **{name: _constant_type(default) for name, default in constants.items()},
            **{name: _constant_type(values[0]) for name, values in signature.tunables.items()},
            **dict.fromkeys(signature.sizes, "SymInt"),
        }
        if set(self.inputs) <= self._optional or not (self.outputs or self.updated):
            raise ArgumentError(
                f"`{declaration.name}` cannot be an operator, which takes a tensor and writes one",
                declaration.place,
            )
        for name in (*self.positional, *self.keywords):
            if not name.isascii():
                raise ArgumentError(f"PyTorch takes only ASCII names, not `{name}`", declaration.place)

    def __str__(self) -> str:
        parts, is_optional = [], False
        for position, parameter in enumerate(self._positional):
            # PyTorch wants a default for all that follows one. `named` then tells what is missing.
            is_optional = is_optional or parameter.name in self._optional
            kind = _parameter_type(parameter, position)
            parts.append(f"{kind}? {parameter.name}=None" if is_optional else f"{kind} {parameter.name}")
        if self.keywords:
            parts += ["*", *(f"{kind}? {name}=None" for name, kind in self.keywords.items())]
        results = "Tensor" if len(self.outputs) == 1 else f"({', '.join(['Tensor'] * len(self.outputs))})"
        return f"({', '.join(parts)}) -> {results}"

    def named(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """An operator's arguments as the kernel's."""
        pairs = (*zip(self.positional, positional), *keywords.items())
        named = {name: value for name, value in pairs if value is not None}
        for name in self.positional:
            if name not in named and name not in self._optional:
                declaration = self.kernel_cache.declaration
                raise ArgumentError(f"`{declaration.name}` needs the argument `{name}`", declaration.place)
        return named


def _parameter_type(parameter: DeclaredParameter, position: int) -> str:
    if parameter.shape is not None:
        return f"Tensor(a{position}!)" if parameter.access == "inout" else "Tensor"
    if (dtype := dtypes.BY_NAME.get(parameter.type_name or "")) is None:
        return "Scalar"  # its type depends on the call
    return "float" if dtype.is_float else "SymInt" if dtype.is_integer else "bool"


def _constant_type(example: Constant) -> str:
    return "str" if isinstance(example, str) else "bool" if isinstance(example, bool) else "Scalar"
