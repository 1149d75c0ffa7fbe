"""Works a launch plan out for one call's sizes, into a flat list of launches that lack only addresses.

All of the plan is evaluated before anything is launched, so a failed `require` leaves memory as it was.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilec import dtypes
from tilec.abi import plan
from tilec.abi.plan import TENSOR_MAP_BYTES, MapShape
from tilec.abi.signature import ScalarParameter
from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.binding.dynamic_scalars import Varying
from tilec.runtime.binding.scalars import Number, evaluate, scalar_bytes
from tilec.runtime.binding.variants import normalized
from tilec.runtime.frameworks.strided import Strided, round_up

_MOST_BLOCKS = (1 << 31) - 1
_TEMP_ALIGNMENT = 256  # more than the plan promises: temps then share no cache line


@dataclass(frozen=True)
class Pending:
    """An argument that waits for the call: a tensor's address or its tensor map, or a varying scalar."""

    tensor: str  # or the scalar's variable
    map: MapShape | None = None


@dataclass(frozen=True)
class ReadyLaunch:
    launch: plan.Launch
    blocks: int
    arguments: tuple[bytes | Pending, ...]

    def pack(self, addresses: Mapping[str, int], encode_map: Callable[[int, MapShape], bytes]) -> list[bytes]:
        packed: list[bytes] = []
        for argument in self.arguments:
            if isinstance(argument, bytes):
                packed.append(argument)
            elif argument.map is None:
                packed.append(addresses[argument.tensor].to_bytes(8, "little"))
            else:
                packed.append(encode_map(addresses[argument.tensor], argument.map))
        return packed


@dataclass(frozen=True)
class Schedule:
    launches: tuple[ReadyLaunch, ...]
    temps: Mapping[str, tuple[int, int]]  # each one's offset in the workspace, and its bytes
    workspace_bytes: int
    report: plan.Report | None = None
    varying: Varying = field(default_factory=lambda: Varying(()))


def make_schedule(
    compiled: plan.Compiled, binding: Binding, multiprocessors: int, varying: Sequence[ScalarParameter] = ()
) -> Schedule:
    walk = _Walk(binding, multiprocessors, Varying(varying))
    walk.run(compiled.steps)
    temps = _share_workspace(walk.temp_bytes, _lifetimes(walk.launches, walk.report))
    end = max((offset + round_up(size, _TEMP_ALIGNMENT) for offset, size in temps.values()), default=0)
    return Schedule(tuple(walk.launches), temps, end, walk.report, walk.varying)


def _lifetimes(launches: Sequence[ReadyLaunch], report: plan.Report | None) -> dict[str, tuple[int, int]]:
    """Each tensor's first and last launch. One that overlaps the launch before waits before any access."""
    lifetimes: dict[str, tuple[int, int]] = {}
    for number, ready in enumerate(launches):
        for argument in ready.arguments:
            if isinstance(argument, Pending):
                lifetimes[argument.tensor] = lifetimes.get(argument.tensor, (number,))[0], number
    if report:
        lifetimes[report.tensor] = -1, len(launches)  # the host zeroes it before, and reads it after
    return lifetimes


def _share_workspace(
    sizes: Mapping[str, int], lifetimes: Mapping[str, tuple[int, int]]
) -> dict[str, tuple[int, int]]:
    """The largest temp first, each at the lowest offset that is free all its life. An unused one is empty."""
    placed: dict[str, tuple[int, int]] = {}
    for name in sorted(sizes.keys() & lifetimes.keys(), key=lambda name: (-sizes[name], name)):
        (first, last), offset = lifetimes[name], 0
        beside = [
            at for other, at in placed.items() if lifetimes[other][0] <= last and first <= lifetimes[other][1]
        ]
        for start, size in sorted(beside):
            if offset + sizes[name] > start:
                offset = max(offset, start + round_up(size, _TEMP_ALIGNMENT))
        placed[name] = offset, sizes[name]
    return {name: placed.get(name, (0, 0)) for name in sizes}


class _Walk:
    def __init__(self, binding: Binding, multiprocessors: int, varying: Varying) -> None:
        self.varying = varying
        self.variables: dict[str, Number] = {**binding.values, plan.MULTIPROCESSORS: multiprocessors}
        self.tensors = {name: normalized(array.strided) for name, array in binding.arrays.items()}
        self.temp_bytes: dict[str, int] = {}
        self.launches: list[ReadyLaunch] = []
        self.report: plan.Report | None = None

    def value(self, operand: plan.Operand) -> Number:
        return self.variables[operand] if isinstance(operand, str) else operand

    def integer(self, operand: plan.Operand) -> int:
        return int(self.value(operand))

    def run(self, steps: tuple[plan.Step, ...]) -> None:
        for step in steps:
            match step:
                case plan.Assign() if not self.varying.variables.isdisjoint(step.operands):
                    self.defer(step)
                case plan.Assign():
                    operands = [self.value(operand) for operand in step.operands]
                    source, result = dtypes.BY_NAME[step.source], dtypes.BY_NAME[step.dtype]
                    self.variables[step.target] = evaluate(step.kind, operands, source, result)
                case plan.Require():
                    if not self.value(step.condition):
                        raise ArgumentError(step.message, step.place)
                case plan.Temp():
                    self.add_temp(step)
                case plan.Report():
                    self.report = step
                case plan.Launch():
                    self.add_launch(step)
                case plan.Branch():
                    self.run(step.then if self.value(step.condition) else step.otherwise)
                case plan.Loop():
                    for position in range(*map(self.integer, (step.start, step.stop, step.step))):
                        self.variables[step.variable] = position
                        self.run(step.body)

    def defer(self, step: plan.Assign) -> None:
        operands = tuple(o if o in self.varying.variables else self.value(o) for o in step.operands)
        self.varying.steps.append(replace(step, operands=operands))
        self.varying.variables.add(step.target)

    def add_temp(self, temp: plan.Temp) -> None:
        shape = tuple(map(self.integer, temp.shape))
        if any(length < 0 for length in shape):
            raise ArgumentError(f"these sizes give a `temp` the shape {shape}")
        strided = Strided.row_major(dtypes.BY_NAME[temp.dtype].numpy, shape, plan.TEMP_ROW_ALIGNMENT)
        size = round_up(strided.span[1], plan.TEMP_ROW_ALIGNMENT)
        if size >= 1 << 56:
            raise ArgumentError(f"these sizes give a `temp` the shape {shape}, too large for any memory")
        self.tensors[temp.tensor] = strided
        # The trips of a loop run one after another, so they share one piece of memory.
        self.temp_bytes[temp.tensor] = max(size, self.temp_bytes.get(temp.tensor, 0))

    def add_launch(self, launch: plan.Launch) -> None:
        blocks = self.integer(launch.blocks)
        if blocks > _MOST_BLOCKS:
            raise ArgumentError(f"`{launch.name}` would need {blocks} blocks; a GPU launches {_MOST_BLOCKS}")
        if blocks > 0:
            self.launches.append(ReadyLaunch(launch, blocks, tuple(map(self.argument, launch.arguments))))

    def argument(self, argument: plan.Argument) -> bytes | Pending:
        if isinstance(argument, plan.Scalar):
            if isinstance(argument.value, str) and argument.value in self.varying.variables:
                self.varying.arguments[argument.value] = dtypes.BY_NAME[argument.dtype]
                return Pending(argument.value)
            return scalar_bytes(self.value(argument.value), dtypes.BY_NAME[argument.dtype])
        strided = self.tensors[argument.tensor]
        match argument:
            case plan.Address():
                return Pending(argument.tensor)
            case plan.Stride():
                return struct.pack("<q", strided.strides[argument.axis])
            case plan.TensorMap() if strided.is_empty:
                return bytes(TENSOR_MAP_BYTES)  # an empty temp: no map can describe it, and none is used
            case plan.TensorMap():
                return Pending(argument.tensor, self.map_shape(argument, strided))

    def map_shape(self, map: plan.TensorMap, strided: Strided) -> MapShape:
        shape = [strided.shape[axis] if axis >= 0 else 1 for axis in map.axes]
        strides = tuple(
            strided.strides[axis] if axis >= 0 else plan.TEMP_ROW_ALIGNMENT for axis in map.axes[1:]
        )
        bounding_box = []
        for axis, side in enumerate(map.sides, 1):
            last = side.lower + side.stride * (self.integer(side.count) - 1)
            # The upper corner counts from the axis's end, so the map leaves out what no tap reaches.
            shape[axis] = min(shape[axis], last + 1 + plan.IM2COL_REACH[len(map.sides)])
            bounding_box.append((side.lower, last + 1 - shape[axis], side.stride))
        facts = map.box, map.swizzle_bytes, map.rounds_to_tf32, tuple(bounding_box)
        return MapShape(strided.dtype.itemsize, tuple(shape), strides, *facts)
