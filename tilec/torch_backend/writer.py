"""Collects a kernel's parameters while its stages write their text.

Names depend on nothing but the order of use, so that identical layers get identical text, and share a binary.
"""

from __future__ import annotations

import hashlib
import textwrap
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilec.torch_backend.elements import TYPE_NAMES
from tilec.torch_backend.operations import Buffer, Scalar, View
from tilec.torch_backend.sizes import Size

IN_RANGE = "in_range"  # the parameter that a gather clears when an index is out of range
_SIZE_NAMES = "MNKLPQRSUVW"
_MOST_ORIGINS = 4
_LINE_LENGTH = 110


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

    def write(self, writer: Writer) -> list[str]: ...


class Index(NamedTuple):
    text: str
    is_tile: bool = True  # whether the result has an axis for it


@dataclass(frozen=True)
class KernelText:
    name: str
    source: str
    inputs: dict[str, View]
    outputs: dict[str, View]
    numbers: dict[str, Size]  # sizes and scalars
    checks_indices: bool


def transposed(text: str, order: Sequence[int]) -> str:
    if list(order) == sorted(order):
        return text
    return f"{text}.T" if len(order) == 2 else f"transpose({text}, {tuple(order)})"


def _argsort(keys: Sequence[int]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


class Writer:
    def __init__(self, stages: Sequence[Stage], temps: Collection[Buffer]) -> None:
        self._stages, self._temps = stages, temps
        self._long = {size for stage in stages for size in stage.long_sizes}
        self.written = {view.buffer for stage in stages for view in stage.stores}
        self._tensors: dict[View, str] = {}
        self._sizes: dict[Size, str] = {}
        self._scalars: dict[Scalar, str] = {}
        self._uses: Counter[str] = Counter()
        self.checks_indices = False

    def variable(self, word: str) -> str:
        """Numbered, so that it hides no function."""
        self._uses[word] += 1
        return f"{word}_{self._uses[word]}"

    def size(self, size: Size) -> str:
        if size.is_Integer and size not in self._long:
            return str(size)
        count = len(self._sizes)
        return self._sizes.setdefault(size, _SIZE_NAMES[count : count + 1] or f"N{count}")

    def scalar(self, scalar: Scalar) -> str:
        if scalar not in self._scalars:
            self._scalars[scalar] = self.variable("number")
        return self._scalars[scalar]

    def tensor(self, view: View, role: str) -> str:
        if view not in self._tensors:
            role = "t" if view.buffer in self._temps else role
            count = sum(name.rstrip("0123456789") == role for name in self._tensors.values())
            self._tensors[view] = f"{role}{count + 1}" if count else role
        return self._tensors[view]

    def _subscript(self, view: View, indices: Sequence[Index], role: str) -> tuple[str, list[int]]:
        order = view.memory_order
        listed = ", ".join(indices[dim].text for dim in order) or "()"
        return f"{self.tensor(view.dims(order), role)}[{listed}]", [d for d in order if indices[d].is_tile]

    def load(self, view: View, indices: Sequence[Index], role: str) -> str:
        """A tile whose axes are in the view's order, whatever the order in memory."""
        text, axes = self._subscript(view, indices, role)
        return transposed(text, _argsort(axes))

    def store(self, view: View, indices: Sequence[Index], role: str, value: str) -> str:
        text, axes = self._subscript(view, indices, role)
        order = [sorted(axes).index(axis) for axis in axes]
        return f"{text} = {value if axes == sorted(axes) else transposed(f'({value})', order)}"

    def finish(self) -> KernelText:
        body = [line for stage in self._stages for line in stage.write(self)]
        temps, inputs, outputs = {}, {}, {}
        for view, name in self._tensors.items():
            kind = temps if view.buffer in self._temps else outputs if view.buffer in self.written else inputs
            kind[name] = view
        parameters = [
            *(self._declaration(*pair) for pair in inputs.items()),
            *(f"{name}: {TYPE_NAMES[scalar.dtype]}" for scalar, name in self._scalars.items()),
            *[f"inout {IN_RANGE}: i32[1]"] * self.checks_indices,
            *(f"out {self._declaration(*pair)}" for pair in outputs.items()),
        ]
        body = [*(f"temp {self._declaration(*pair)}" for pair in temps.items()), *body]
        # A size that no parameter's type mentions can only be an integer scalar.
        declared = {size for view in (*inputs.values(), *outputs.values()) for size in view.shape}
        parameters += [f"{name}: i64" for size, name in self._sizes.items() if size not in declared]
        numbers = {name: size for size, name in self._sizes.items() if size not in declared}
        numbers |= {name: scalar.value for scalar, name in self._scalars.items()}
        rest = f"({_wrapped(parameters)}):\n" + textwrap.indent("\n".join(body), "    ") + "\n"
        origins = list(dict.fromkeys(origin for stage in self._stages for origin in stage.origins))
        name = "_".join([*origins[:_MOST_ORIGINS], hashlib.sha256(rest.encode()).hexdigest()[:6]])
        return KernelText(name, f"kernel {name}{rest}", inputs, outputs, numbers, self.checks_indices)

    def _declaration(self, name: str, view: View) -> str:
        return f"{name}: {TYPE_NAMES[view.buffer.dtype]}[{', '.join(map(self.size, view.shape))}]"


def _wrapped(parameters: Sequence[str]) -> str:
    lines = [""]
    for parameter in parameters:
        if len(lines[-1]) + len(parameter) > _LINE_LENGTH - 6:
            lines.append("")
        lines[-1] += f" {parameter},"
    return "".join(f"\n   {line}" for line in lines) + "\n"
