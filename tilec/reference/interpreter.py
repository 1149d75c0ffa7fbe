"""Runs the tile dialect. Each operation is read once, into a function that does its work on `values`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from tilec.dialects import sm, tile
from tilec.dialects.queries import kernels_in, ops_in
from tilec.dialects.syntax import place_of
from tilec.dialects.traits import WritesTensor
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of, is_scalar, tensor_of
from tilec.errors import ArgumentError, Error, ExecutionError
from tilec.reference.computations import BlockRunner, Step, computation
from tilec.reference.elementwise import typed
from tilec.reference.memory import Memory
from tilec.reference.messages import failed_assertion, print_line
from tilec.reference.selection import Box, Scattered, Selection, Shape, is_box

_MULTIPROCESSORS = 3  # for scheduled grids: so few that a persistent block's loop goes round


def written_by(root: Operation) -> set[SSAValue]:
    return {op.base for op in ops_in(root, tile.Access) if op.has_trait(WritesTensor)}


class Interpreter:
    def __init__(self, module: ModuleOp, tile_size: Callable[[Axis], int]) -> None:
        self.function = next(kernels_in(module))
        self.tile_size = tile_size
        self.values: dict[SSAValue, Any] = {}
        self.symbols: dict[str, int] = {}
        self.lengths: dict[Axis, int] = {}  # of each axis's current range
        self.iteration = 0  # of the current stage, from 1
        self.skips_stages = False
        self.queries = {"multiprocessors": _MULTIPROCESSORS}

    def bind(self, arguments: Sequence[Any]) -> Iterator[tuple[str, SSAValue, Any]]:
        """Each argument with its name and its parameter. Scalars get their types, and sizes become known."""
        names = tile.argument_names(self.function)
        for name, parameter, given in zip(names, self.function.args, arguments, strict=True):
            if is_scalar(parameter) and dtype_of(parameter).is_integer:
                self.symbols[name] = int(given)
            yield name, parameter, typed(given, dtype_of(parameter)) if is_scalar(parameter) else given

    def run(self, arguments: Sequence[Any], unwritten: Collection[str]) -> None:
        values = [
            given if is_scalar(parameter) else Memory(name, given, is_written=name not in unwritten)
            for name, parameter, given in self.bind(arguments)
        ]
        body = self.runner_of(self.function.body.block)
        with np.errstate(all="ignore"):
            for self.skips_stages in (True, False):
                body(*values)
        try:
            for memory in values:
                if isinstance(memory, Memory):
                    memory.check_complete()
        except ExecutionError as error:
            error.place = place_of(self.function)
            raise

    def runner_of(self, block: Block) -> BlockRunner:
        ops = list(block.ops)
        yielded = tuple(ops.pop().operands) if ops and ops[-1].has_trait(IsTerminator) else ()
        steps = [(op, self._step(op), tuple(op.operands), op.results) for op in ops]
        values, parameters = self.values, block.args

        def run(*arguments: Any) -> list[Any]:
            values.update(zip(parameters, arguments))
            for op, step, operands, results in steps:
                try:
                    values.update(zip(results, step(*[values[x] for x in operands]) or ()))
                except Error as error:
                    error.place = error.place or place_of(op)
                    raise
                except MemoryError:
                    raise ExecutionError("this needs more memory than there is", place_of(op)) from None
            return [values[x] for x in yielded]

        return run

    def shape_of(self, value: SSAValue) -> Callable[[], Shape]:
        extents = extents_of(value)

        def shape() -> Shape:
            return tuple(
                e
                if isinstance(e, int)
                else self.lengths[e]
                if isinstance(e, Axis)
                else max(e.evaluate(self.symbols), 0)
                for e in extents
            )

        return shape

    @functools.singledispatchmethod
    def _step(self, op: Operation) -> Step:
        return computation(op, self)

    # Memory

    def _selector(self, op: tile.Access) -> Callable[[Shape], Selection]:
        """From the shape of the base to the elements that `op` touches now."""
        values, tile_shape = self.values, self.shape_of(op.tile)
        indices, lengths, mask = op.indices, tuple(op.lengths), op.mask
        may_be_box = mask is None and not isinstance(op, tile.AtomicOp)
        origin = [(np.int64(0), np.int64(0), -1)]  # a Memory of rank 0 has one axis

        def select(base: Shape) -> Selection:
            shape = tile_shape()
            positions = [(values[start], values[step], axis) for start, step, axis in indices] or origin
            valid = tuple(max(int(values[length]), 0) for length in lengths)
            if may_be_box and is_box(shape, positions):
                return Box(base, shape, positions, valid or shape)
            return Scattered(base, shape, positions, valid, None if mask is None else values[mask])

        return select

    @_step.register
    def _load(self, op: tile.LoadOp) -> Step:
        select = self._selector(op)
        if isinstance(op.base.type, TensorType):
            # While stages are skipped, a load between them has nothing to read.
            return lambda base, *rest: [
                rest[-1]
                if self.skips_stages
                else base.load(select(base.array.shape), rest[-1], self.iteration)
            ]
        return lambda base, *rest: [select(base.shape).read(base, rest[-1])]

    @_step.register
    def _store(self, op: tile.StoreOp) -> Step:
        select = self._selector(op)
        return lambda base, *rest: base.store(select(base.array.shape), rest[-1], self.iteration)

    @_step.register
    def _atomic(self, op: tile.AtomicOp) -> Step:
        select, kind, is_used = self._selector(op), op.kind.data, op.result.first_use is not None

        def step(*operands: Any) -> list[Any]:
            base, expected = self.values[op.base], op.expected and self.values[op.expected]
            selection = select(base.array.shape)
            return [base.atomic(kind, selection, operands[-1], expected, self.iteration, is_used)]

        return step

    @_step.register
    def _temp(self, op: tile.TempOp) -> Step:
        tensor = tensor_of(op.result)
        is_zeroed = any(isinstance(use.operation, tile.MessageOp) for use in op.result.uses)  # by the host
        is_zeroed = is_zeroed or op.mailbox is not None

        def step() -> list[Memory]:
            shape = [max(size.evaluate(self.symbols), 0) for size in tensor.shape]
            try:
                return [Memory(op.label.data, np.zeros(shape, tensor.dtype.numpy), is_zeroed)]
            except ValueError:  # past what NumPy can address
                raise MemoryError from None

        return step

    # Ranges and control

    def _size_of(self, op: tile.CountOp | tile.RangeOp) -> int:
        axis, stage = op.axis.data, op.parent_op()
        while stage is not None and not isinstance(stage, tile.StageOp):
            stage = stage.parent_op()
        chosen = stage.sizes.data if stage is not None and stage.sizes is not None else {}
        return axis.size or chosen.get(axis) or self.tile_size(axis)

    @_step.register
    def _count(self, op: tile.CountOp) -> Step:
        size = self._size_of(op)
        return lambda low, high: [np.int64(max(-((int(low) - int(high)) // size), 0))]

    @_step.register
    def _range(self, op: tile.RangeOp) -> Step:
        axis, size = op.axis.data, self._size_of(op)

        def step(low: Any, high: Any, number: Any) -> list[Any]:
            start = int(low) + int(number) * size
            stop = min(start + size, int(high))
            self.lengths[axis] = max(stop - start, 0)
            return [np.int64(start), np.int64(stop)]

        return step

    @_step.register
    def _stage(self, op: tile.StageOp) -> Step:
        body, written = self.runner_of(op.body.block), written_by(op)

        def step(blocks: Any = op.cluster_size) -> None:
            """After `schedule-grid` the body runs once for each block, and races are between blocks."""
            if self.skips_stages:
                return
            for tensor in written:
                self.values[tensor].watch()
            self.queries["blocks"] = int(blocks) // op.blocks_as_one
            for block in range(int(blocks) // op.cluster_size):
                self.queries["block"], self.queries["rank"] = divmod(block, op.multicast_size)
                self.iteration = block + 1
                body()
            for tensor in written:
                self.values[tensor].stop_watching()

        return step

    @_step.register
    def _query(self, op: sm.QueryOp) -> Step:
        return lambda: [np.int64(self.queries[op.what.data])]

    @_step.register
    def _grid(self, op: tile.GridOp) -> Step:
        body = self.runner_of(op.body.block)

        def step(count: Any) -> None:
            for number in range(int(count)):
                self.iteration += 1
                body(np.int64(number))

        return step

    @_step.register
    def _for(self, op: scf.ForOp) -> Step:
        body = self.runner_of(op.body.block)

        def step(low: Any, high: Any, stride: Any, *carried: Any) -> Sequence[Any]:
            for number in range(int(low), int(high), int(stride)):
                carried = tuple(body(low.dtype.type(number), *carried))
            return carried

        return step

    @_step.register
    def _while(self, op: scf.WhileOp) -> Step:
        before, after = self.runner_of(op.before_region.block), self.runner_of(op.after_region.block)

        def step(*carried: Any) -> Sequence[Any]:
            proceeds, *passed = before(*carried)
            while proceeds:
                proceeds, *passed = before(*after(*passed))
            return passed

        return step

    @_step.register
    def _if(self, op: scf.IfOp) -> Step:
        then = self.runner_of(op.true_region.block)
        otherwise = self.runner_of(op.false_region.block) if op.false_region.blocks else list
        return lambda condition: then() if condition else otherwise()

    # Messages

    @_step.register
    def _check(self, op: tile.RequireOp | tile.AssertOp) -> Step:
        def step(holds: Any) -> None:
            if not holds and isinstance(op, tile.RequireOp):
                raise ArgumentError(op.message.data)
            if not holds:
                raise failed_assertion(op.message.data)

        return step

    @_step.register
    def _print(self, op: tile.PrintOp) -> Step:
        return lambda *values: print_line(op.format.data, values)

    @_step.register
    def _message(self, op: tile.MessageOp) -> Step:
        return lambda report: None
