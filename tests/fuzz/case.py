"""A generated program with its inputs and options, as plain data."""

import math
from dataclasses import dataclass, field

import numpy as np

import tilec
from tests.fuzz.configs import RandomConfigs
from tests.fuzz.floats import Floats
from tilec import dtypes
from tilec.passes.order import OPTIONAL
from tilec.passes.sm.pipeline_loops import PipelineLoops
from tilec.passes.tile.split_products import SplitProducts

SMALL = 4  # the magnitude of "small" data, which every type holds exactly
_SCALES = {"scales": [0.5, 1, 2], "signed scales": [0.5, 1, 2, 0, -1, -0.5]}
_SENTINEL = 0x5A
_MARGIN = 256  # bytes on either side of a view


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # "small", "special" (with NaN and infinities), "wild", "scales", "signed scales", elements, a recipe
    data: str | tuple[int, ...] | Floats
    order: tuple[int, ...]  # the axes in memory, outermost first
    steps: tuple[int, ...]  # for each axis, what multiplies its dense stride; 0 and negative too
    row_bytes: int = 1  # rows are padded to a multiple of this
    shift: int = 0  # elements between a 256-byte boundary and the view
    valid: tuple[tuple[int, int], ...] = ()  # for each axis; what lies beyond is poisoned too
    tolerance: tuple[float, float] = (0, 0)  # relative and absolute

    def allocate(self, seed):
        """A poisoned buffer, and the view of it that the kernel gets."""
        dtype = dtypes.BY_NAME[self.dtype]
        strides, reach = [0] * len(self.shape), dtype.bytes
        for axis in reversed(self.order):
            strides[axis] = reach * self.steps[axis]
            reach *= max(1, abs(self.steps[axis]) * self.shape[axis])
            reach = -(-reach // self.row_bytes) * self.row_bytes
        memory = np.empty(reach + 4 * _MARGIN, np.uint8)
        skip = -memory.ctypes.data % _MARGIN
        buffer = memory[skip : skip + reach + 3 * _MARGIN].view(dtype.numpy)
        buffer[...] = np.nan if dtype.is_float else _SENTINEL
        backwards = sum(-stride * max(n - 1, 0) for stride, n in zip(strides, self.shape) if stride < 0)
        offset = _MARGIN + self.shift * dtype.bytes + backwards
        view = np.ndarray(self.shape, dtype.numpy, buffer.view(np.uint8), offset, strides)
        inside = (*(slice(*span) for span in self.valid), ...)
        view[inside] = self._elements(dtype, seed)[inside]
        return buffer, view

    def _elements(self, dtype, seed):
        if isinstance(self.data, Floats):
            return self.data.elements(dtype, self.shape, seed)
        rng = np.random.default_rng([seed, *self.name.encode()])
        if isinstance(self.data, tuple):
            return np.array(self.data, dtype.numpy).reshape(self.shape)
        if self.data in _SCALES:
            return rng.choice(_SCALES[self.data], self.shape).astype(dtype.numpy)
        if dtype is dtypes.bool_:
            return np.asarray(rng.random(self.shape) < 0.6)
        small = rng.integers(0 if dtype.kind == "unsigned" else 1 - SMALL, SMALL + 1, self.shape)
        with np.errstate(all="ignore"):
            choices = [np.asarray(small).astype(dtype.numpy)]
            if self.data == "small" or (self.data == "special" and not dtype.is_float):
                return choices[0]
            if self.data == "special":
                odd = rng.choice([np.nan, np.inf, -np.inf, -0.0], self.shape)
                rare = rng.random(self.shape) < 2 / max(8, math.prod(self.shape))
                return np.where(rare, odd, small).astype(dtype.numpy)
            bits = rng.integers(0, 256, (*self.shape, dtype.bytes), np.uint8)
            choices.append(bits.view(dtype.numpy)[..., 0])
            choices.append(np.asarray(rng.choice(_edges(dtype), self.shape)))
            if dtype.is_float:
                choices.append(np.asarray(rng.integers(-2400, 2400, self.shape) / 8).astype(dtype.numpy))
        which = rng.integers(0, len(choices), (1, *self.shape))
        return np.take_along_axis(np.stack(choices), which, 0)[0, ...]


def _edges(dtype):
    if dtype.is_float:
        numbers = [np.nan, np.inf, -np.inf, -0.0, 0.5, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 65520, 464]
        return np.array(numbers).astype(dtype.numpy)
    low, high = dtype.limits
    return np.array([low, low + 1, high, high // 2 + 1, max(low, -1), 0, 31, 32, 63, 64], dtype.numpy)


def passes_left_out(dice, percent):
    return tuple(name for name in OPTIONAL if dice.chance(percent))


@dataclass(frozen=True)
class Case:
    source: str
    tensors: tuple[Tensor, ...]
    numbers: dict  # sizes and scalars
    seed: int  # of the data, and of the simulator's order of warps and its errors
    target: str
    slots: int | None  # the depth of rings, where it is not the default
    without: tuple[str, ...]  # optional passes
    is_exact: bool = True  # otherwise results are held to the bounds of `measure`
    is_forced: bool = False  # whether its GEMMs get random configurations
    always_splits: bool = False  # its products of f32, however small
    is_derived: bool = False  # whether its gradients are checked, in place of its results
    tunables: dict = field(default_factory=dict)  # in place of the compiler's own

    def pipeline(self):
        pipeline = tilec.Pipeline.default(self.target)
        if self.slots is not None:
            steps = (
                PipelineLoops(slots=self.slots) if isinstance(step, PipelineLoops) else step
                for step in pipeline.passes
            )
            pipeline = tilec.Pipeline(tuple(steps))
        if self.always_splits:
            steps = (SplitProducts(True) if isinstance(x, SplitProducts) else x for x in pipeline.passes)
            pipeline = tilec.Pipeline(tuple(steps))
        if self.is_forced:
            pipeline = pipeline.insert_before("choose-config", RandomConfigs(self.seed))
        return tilec.Pipeline(tuple(step for step in pipeline.passes if step.name not in self.without))

    def __str__(self):
        lines = [f"# {self.target}, slots={self.slots}, without={list(self.without)}", f"# {self.numbers}"]
        lines += [f"# random configurations, from seed {self.seed}"] * self.is_forced
        lines += ["# split-products{always=true}"] * self.always_splits
        lines += [f"# {self.tunables}"] * bool(self.tunables)
        for tensor in self.tensors:
            if self.source.count(f"{tensor.name}[") > 0:
                view = tensor.allocate(self.seed)[1]
                where = f"strides {view.strides}, shifted {tensor.shift}"
                lines.append(f"# {tensor.name}: {list(tensor.shape)}, {where}, {tensor.data}")
        return "\n".join([*lines, self.source])
