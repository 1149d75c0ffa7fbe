"""What a kernel takes, as plain data: the frontend writes it and the runtime binds arguments to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tilec.abi.sizes import Size
from tilec.dtypes import DType
from tilec.errors import Place

# The value of a compile-time parameter or a `tune` constant. A string names a type or a `fn`.
Constant = bool | int | float | str
Access = Literal["in", "out", "inout"]


@dataclass(frozen=True)
class DeclaredParameter:
    """A parameter as written, with compile-time parameters still symbols."""

    name: str
    access: Access
    type_name: str | None  # a type or a type parameter; None for a type that is computed, like `wide(T)`
    shape: tuple[Size | None, ...] | None  # None for a scalar; an entry is None where it is no polynomial
    is_optional: bool = False  # then a compile-time parameter of the same name says whether it is given


@dataclass(frozen=True)
class Declaration:
    """What is known of a kernel before its compile-time parameters have values."""

    name: str
    doc: str
    place: Place
    constants: Mapping[str, Constant]  # the compile-time parameters, with their defaults
    tunables: tuple[str, ...]  # the `tune` constants, those of the kernels that it calls too
    parameters: tuple[DeclaredParameter, ...]

    @property
    def optional(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.is_optional]


@dataclass(frozen=True)
class TensorParameter:
    name: str
    access: Access
    dtype: DType
    shape: tuple[Size, ...]
    place: Place


@dataclass(frozen=True)
class ScalarParameter:
    name: str
    dtype: DType
    default: bool | int | float | None
    place: Place


@dataclass(frozen=True)
class Signature:
    """A kernel with its constants fixed. Its function takes `parameters`, then `sizes` as i64."""

    name: str
    parameters: tuple[TensorParameter | ScalarParameter, ...]
    sizes: tuple[str, ...]
    extent_symbols: frozenset[str]  # the sizes and scalars that the extent of some tile mentions
    tunables: Mapping[str, tuple[Constant, ...]]  # the values that tuning may try
    example: Mapping[str, Any]  # numbers, and nested lists for tensors
    constants: Mapping[str, Constant]  # all compile-time parameters; a default may depend on earlier ones
    token_symbols: frozenset[str] = frozenset()  # they count the rows of a temp that a product takes

    @property
    def argument_names(self) -> list[str]:
        return [*(parameter.name for parameter in self.parameters), *self.sizes]


@dataclass(frozen=True)
class Derivation:
    """The two kernels that give a kernel's gradients."""

    forward: Signature
    backward: Signature
    saved: tuple[str, ...]  # the forward kernel's last outputs, which are only for the backward one
    output_gradients: Mapping[str, str]  # the backward kernel's name for the gradient of each output
    input_gradients: Mapping[str, str]  # and for that of each input, in the order in which it returns them
    read_early: tuple[str, ...]  # outputs that a call may not pass, since their first contents are not kept
    added_spans: tuple[Size | None, ...]  # each sum's mean length, of those that `unordered` gave to atomics
    digest: str  # of the forward kernel's IR


def identifier(name: str) -> str:
    """A user's name in the letters that PTX and C take. Callers add to it, to keep clear of keywords."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):x}", name)
