"""Builds a kernel once for all the layers that have it, which is far quicker than to find their IR equal."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any

import sympy
import torch

from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.stages.gradient import Gradient
from tilec.torch_backend.stages.loop_nest import LoopNest
from tilec.torch_backend.writer import KernelCall, Stage, Writer


class Calls:
    def __init__(self, temps: Collection[Buffer], homes: Mapping[Buffer, Buffer]) -> None:
        self._temps, self._homes = temps, homes
        self._built: dict[Hashable, tuple[KernelCall, list[Buffer]]] = {}

    def of(self, stages: Sequence[Stage]) -> KernelCall:
        buffers: dict[Buffer, int] = {}
        if (key := self._structure(stages, buffers)) not in self._built:
            self._built[key] = self._build(stages), list(buffers)
        call, theirs = self._built[key]
        ours = dict(zip(theirs, buffers))

        def moved(views: dict[str, View]) -> dict[str, View]:
            return {name: dataclasses.replace(view, buffer=ours[view.buffer]) for name, view in views.items()}

        return dataclasses.replace(call, inputs=moved(call.inputs), outputs=moved(call.outputs))

    def _build(self, stages: Sequence[Stage]) -> KernelCall:
        first = stages[0]
        return (
            first.call() if isinstance(first, Gradient) else Writer(stages, self._temps, self._homes).finish()
        )

    def _structure(self, x: Any, buffers: dict[Buffer, int]) -> Hashable:
        """Equal for things that differ only in their buffers, which it numbers as it meets them."""
        if x is None or isinstance(x, sympy.Basic | torch.dtype | torch.device | str):
            return x
        if isinstance(x, int | float):
            return repr(x)  # 0, 0.0 and -0.0 are three numbers
        if isinstance(x, Buffer):
            if x in buffers:
                return Buffer, buffers[x]
            buffers[x] = len(buffers)
            parts = [*vars(x).values(), x in self._temps, self._homes.get(x)]
        elif isinstance(x, list | tuple | set):
            parts = list(x)
        elif isinstance(x, dict):
            parts = x.items()
        elif isinstance(x, FunctionType):
            parts = [id(x.__code__), x.__defaults__, *(cell.cell_contents for cell in x.__closure__ or ())]
        elif isinstance(x, LoopNest) or dataclasses.is_dataclass(x):
            parts = vars(x).values()
        else:
            return object, id(x)
        return type(x), *(self._structure(part, buffers) for part in parts)
