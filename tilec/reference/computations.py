"""The interpreter's steps that only compute: they touch no memory, and steer nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.syntax import place_of
from tilec.dialects.tile.inline_ptx import MEANINGS, OPERATION
from tilec.dialects.types import dtype_of, extents_of, shape_of
from tilec.errors import ExecutionError
from tilec.reference import collectives
from tilec.reference.elementwise import map_function, typed
from tilec.reference.selection import Shape

Step = Callable[..., Sequence[Any] | None]  # from an operation's operands to its results
BlockRunner = Callable[..., list[Any]]  # from a block's arguments to its terminator's operands


class Machine(Protocol):
    def shape_of(self, value: SSAValue) -> Callable[[], Shape]: ...
    def runner_of(self, block: Block) -> BlockRunner: ...


@functools.singledispatch
def computation(op: Operation, machine: Machine) -> Step:
    raise ExecutionError(f"`ref` cannot run {op.name}", place_of(op))


# Values


@computation.register
def _constant(op: tile.ConstantOp, machine: Machine) -> Step:
    scalar, shape = typed(op.number, dtype_of(op.result)), machine.shape_of(op.result)
    return (lambda: [np.broadcast_to(scalar, shape())]) if extents_of(op.result) else lambda: [scalar]


@computation.register
def _iota(op: tile.IotaOp, machine: Machine) -> Step:
    shape, dtype = machine.shape_of(op.result), dtype_of(op.result).numpy
    return lambda: [np.arange(shape()[op.axis.data]).astype(dtype).reshape(shape())]


@computation.register
def _map(op: tile.MapOp, machine: Machine) -> Step:
    kind = op.kind.data
    function = (
        _meaning_of(op) if kind == "asm" else map_function(kind, dtype_of(op.of[-1]), dtype_of(op.result))
    )
    sources = op.of[-1:] if kind == "ptx" else op.of
    if any(extents_of(x) == extents_of(op.result) for x in sources):
        return lambda *operands: [function(*operands)]
    shape = machine.shape_of(op.result)
    return lambda *operands: [np.broadcast_to(function(*operands), shape())]


def has_meaning(op: Operation) -> bool:
    """Inline PTX loses its own in `expand-functions`. A plugin's operation keeps one."""
    return not isinstance(op, tile.MapOp) or op.kind.data != "asm" or _operation_of(op) in MEANINGS


def _operation_of(op: Operation) -> str:
    name = op.attributes.get(OPERATION)
    return name.data if isinstance(name, StringAttr) else ""


def _meaning_of(op: tile.MapOp) -> Callable[..., Any]:
    if not has_meaning(op):
        raise ExecutionError("`ref` cannot run inline PTX that has no meaning", place_of(op))
    meaning, dtype = MEANINGS[_operation_of(op)], dtype_of(op.result)
    return lambda *operands: typed(meaning(*operands), dtype)


@computation.register
def _view(op: tile.ViewOp, machine: Machine) -> Step:
    order = [axis for axis in op.axes.data if axis >= 0]
    order += [axis for axis in range(len(extents_of(op.source))) if axis not in order]
    shape = machine.shape_of(op.result)
    return lambda x: [x.transpose(order).reshape(shape())]


@computation.register
def _assume(op: tile.AssumeOp, machine: Machine) -> Step:
    low, high, divisor = op.low.data, op.high.data, op.divisor.data

    def step(x: Any) -> list[Any]:
        if not all(low <= n <= high and n % divisor == 0 for n in np.ravel(x).tolist()):
            raise ExecutionError(f"{x} was assumed to be a multiple of {divisor} in [{low}, {high}]")
        return [x]

    return step


# Along an axis


@computation.register
def _dot(op: tile.DotOp, machine: Machine) -> Step:
    dtype = dtype_of(op.result)
    if not op.scales:
        return lambda a, b, *addend: [sum(addend, collectives.dot(a, b, dtype))]

    def scaled(a: np.ndarray, b: np.ndarray, *rest: np.ndarray) -> list[Any]:
        *addend, a_scale, b_scale = rest
        a, b = (collectives.unpacked(a), collectives.unpacked(b.T).T) if op.holds_pairs else (a, b)
        return [sum(addend, collectives.scaled_dot(a, a_scale, b, b_scale))]

    return scaled


@computation.register
def _reduce(op: tile.ReduceOp, machine: Machine) -> Step:
    kind, axis = op.kind.data, op.axis.data
    identity = tile.identity_of(kind, dtype_of(op.source))
    return lambda x: [collectives.reduce(kind, x, axis, identity)]


def _combine(block: Block, machine: Machine) -> collectives.Combine:
    """The block is written for scalars, but its maps work as well on whole arrays."""
    run = machine.runner_of(block)
    return lambda earlier, later: [np.broadcast_to(x, later[0].shape) for x in run(*earlier, *later)]


@computation.register
def _fold(op: tile.FoldOp, machine: Machine) -> Step:
    combine, count = _combine(op.combine.block, machine), len(op.sources)
    return lambda *operands: collectives.fold(combine, operands[:count], operands[count:], op.axis.data)


@computation.register
def _scan(op: tile.ScanOp, machine: Machine) -> Step:
    combine = _combine(op.combine.block, machine)
    return lambda *sources: collectives.scan(combine, sources, op.axis.data, bool(op.reverse.data))


@computation.register
def _sort(op: tile.SortOp, machine: Machine) -> Step:
    return lambda x: collectives.sort(x, dtype_of(op.source), op.axis.data, bool(op.descending.data))


@computation.register
def _tally(op: tile.TallyOp, machine: Machine) -> Step:
    return lambda digits: collectives.tally(digits, shape_of(op.counts)[1])


@computation.register
def _permute(op: tile.PermuteOp, machine: Machine) -> Step:
    return lambda x, places: [x[np.argsort(places)]]


# Packed elements and regroupings


@computation.register
def _repack(op: tile.RepackOp, machine: Machine) -> Step:
    source, result = dtype_of(op.source), dtype_of(op.result)

    def repack(values: np.ndarray) -> list[np.ndarray]:
        stored = np.ascontiguousarray(values).view(np.uint8)
        if source.bits == 4:
            stored = np.ascontiguousarray(stored[..., 0::2] | stored[..., 1::2] << 4)
        return [(collectives.unpacked(stored) if result.bits == 4 else stored).view(result.numpy)]

    return repack


@computation.register
def _repeat(op: tile.RepeatOp, machine: Machine) -> Step:
    return lambda x: [np.repeat(x, op.times.data, op.axis.data)]


@computation.register
def _reshape(op: tile.ReshapeOp, machine: Machine) -> Step:
    shape = machine.shape_of(op.result)
    return lambda x: [x.reshape(shape())]


@computation.register
def _scaled_dot(op: tile.ScaledDotOp, machine: Machine) -> Step:
    return lambda *operands: [collectives.scaled_dot(*operands)]
