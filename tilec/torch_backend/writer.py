"""Collects a kernel's parameters while its stages build their IR.

Names depend on nothing but the order of use, so that identical layers get identical IR, and share a binary.
"""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr

from tilec import dtypes
from tilec.dialects import print_ir
from tilec.dialects.queries import kernels_in
from tilec.ir import KernelBuilder, Range, Tensor, Value
from tilec.ir.program import IrProgram
from tilec.printing import print_kernels
from tilec.torch_backend.elements import TYPES
from tilec.torch_backend.operations import Buffer, Scalar, View
from tilec.torch_backend.sizes import Size

IN_RANGE = "in_range"  # the parameter that a gather clears when an index is out of range
_SIZE_NAMES = "MNKLPQRSUVW"
_MOST_ORIGINS = 4

Index: TypeAlias = Range | Value | int | slice  # a Value is a scalar


class Stage(Protocol):
    """Its views are in memory order, as the kernel declares them."""

    @property
    def loads(self) -> Sequence[View]: ...
    @property
    def stores(self) -> Sequence[View]: ...
    @property
    def origins(self) -> Sequence[str]: ...
    @property
    def long_sizes(self) -> Collection[Size]:
        """Those that must be run-time sizes even if they are known, so that the compiler may stream them."""
        ...

    def write(self, writer: Writer) -> None: ...


@dataclass(frozen=True)
class KernelCall:
    name: str
    ir: str
    inputs: dict[str, View]
    outputs: dict[str, View]
    sizes: dict[str, Size]
    scalars: dict[str, Size]
    checks_indices: bool

    @property
    def device(self) -> torch.device:
        return next(iter(self.outputs.values())).buffer.device

    @property
    def source(self) -> str:
        return _printed(self.name, self.ir)


@functools.lru_cache(maxsize=4096)
def _printed(name: str, ir: str) -> str:
    return print_kernels([(*IrProgram(ir, f"<{name}>.mlir").build(name, {}), "")])


def with_digest(module: ModuleOp, stem: str) -> tuple[str, str]:
    """A name for its kernel that no other has, and its text under that name."""
    name = f"{stem}_{hashlib.sha256(print_ir(module).encode()).hexdigest()[:6]}"
    next(kernels_in(module)).sym_name = StringAttr(name)
    return name, print_ir(module)


def named(value: Value, name: str) -> Value:
    """For the source that reports show."""
    value.lowered.name_hint = name
    return value


def _transposed(value: Value, order: Sequence[int]) -> Value:
    return value if list(order) == sorted(order) else value.transpose(order)


def _argsort(keys: Sequence[int]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


class Writer:
    def __init__(
        self, stages: Sequence[Stage], temps: Collection[Buffer], homes: Mapping[Buffer, Buffer]
    ) -> None:
        """`homes` has the buffers that lie in the memory of another."""
        self._stages, self._temps, self._homes = stages, temps, homes
        self._long = {size for stage in stages for size in stage.long_sizes}
        self._written: set[Buffer] = set()
        read: set[Buffer] = set()
        for stage in stages:
            read |= {self._at_home(view).buffer for view in stage.loads} - self._written
            self._written |= {self._at_home(view).buffer for view in stage.stores}
        self._updated = read & self._written  # their old values are read
        origins = list(dict.fromkeys(origin for stage in stages for origin in stage.origins))
        self._stem = "_".join(origins[:_MOST_ORIGINS])
        self.k = KernelBuilder(self._stem)
        self._tensors: dict[View, tuple[str, Tensor]] = {}
        self._sizes: dict[Size, tuple[str, Value]] = {}
        self._scalars: dict[Scalar, tuple[str, Value]] = {}
        self._roles: Counter[str] = Counter()
        self._in_range: Tensor | None = None

    def _at_home(self, view: View) -> View:
        return replace(view, buffer=self._homes.get(view.buffer, view.buffer))

    def writes(self, view: View) -> bool:
        return self._at_home(view).buffer in self._written

    def _name(self, role: str) -> str:
        self._roles[role] += 1
        return f"{role}{self._roles[role]}" if self._roles[role] > 1 else role

    def size(self, size: Size) -> Value | int:
        if size.is_Integer and size not in self._long:
            return int(size)
        if size not in self._sizes:
            name = _SIZE_NAMES[len(self._sizes) : len(self._sizes) + 1] or f"N{len(self._sizes)}"
            self._sizes[size] = name, self.k.size(name)
        return self._sizes[size][1]

    def scalar(self, scalar: Scalar) -> Value:
        if scalar not in self._scalars:
            name = self._name("number")
            self._scalars[scalar] = name, self.k.scalar(name, TYPES[scalar.dtype])
        return self._scalars[scalar][1]

    def number(self, size: Size) -> Value:
        if size.is_Integer:
            return self.k.full([], int(size), dtypes.i64)
        return self.scalar(Scalar(size, torch.int64))

    def tensor(self, view: View, role: str) -> Tensor:
        if (view := self._at_home(view)) not in self._tensors:
            k, buffer, name = self.k, view.buffer, self._name(role)
            declare = k.inout if buffer in self._updated else k.output if buffer in self._written else k.input
            declare = k.temp if buffer in self._temps else declare
            self._tensors[view] = name, declare(name, TYPES[buffer.dtype], list(map(self.size, view.shape)))
        return self._tensors[view][1]

    def check_index(self, index: Value, length: Size) -> None:
        self._in_range = self._in_range or self.k.inout(IN_RANGE, dtypes.i32, [1])
        self._in_range.atomic("min", index * 0, 0, where=(index < 0) | (index >= self.size(length)))

    def _subscript(
        self, view: View, indices: Sequence[Index], role: str
    ) -> tuple[Tensor, tuple[Index, ...], list[int]]:
        order = view.memory_order
        axes = [dim for dim in order if isinstance(indices[dim], Range | slice)]
        return self.tensor(view.dims(order), role), tuple(indices[dim] for dim in order), axes

    def load(self, view: View, indices: Sequence[Index], role: str) -> Value:
        """A tile whose axes are in the view's order, whatever the order in memory."""
        tensor, subscript, axes = self._subscript(view, indices, role)
        return _transposed(tensor[subscript], _argsort(axes))

    def store(self, view: View, indices: Sequence[Index], role: str, value: Value) -> None:
        tensor, subscript, axes = self._subscript(view, indices, role)
        tensor[subscript] = _transposed(value, [sorted(axes).index(axis) for axis in axes])

    def finish(self) -> KernelCall:
        for view in (view for stage in self._stages for view in stage.stores if view.buffer in self._temps):
            self.tensor(view, "t")
        for stage in self._stages:
            stage.write(self)
        given = {name: view for view, (name, _) in self._tensors.items() if view.buffer not in self._temps}
        outputs = {name: view for name, view in given.items() if view.buffer in self._written}
        inputs = {name: view for name, view in given.items() if name not in outputs}
        sizes = {name: size for size, (name, _) in self._sizes.items()}
        scalars = {name: scalar.value for scalar, (name, _) in self._scalars.items()}
        name, ir = with_digest(self.k.module(), self._stem)
        return KernelCall(name, ir, inputs, outputs, sizes, scalars, self._in_range is not None)
