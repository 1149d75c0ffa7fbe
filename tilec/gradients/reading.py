"""From a kernel's IR to its stages' writes, with a graph for what they write.

Branches become `select`s and masks, and loops become sums or recurrences. Nothing is lost by that, since
`writing.py` makes a branch again of a `select` with much work on one side.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from tilec import dtypes
from tilec.analysis.dataflow import defined_inside, terminator_of
from tilec.dialects import tile
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of, tensor_of
from tilec.gradients import building as b
from tilec.gradients import loops, memory, operations, positions
from tilec.gradients.graph import (
    Access,
    Buffer,
    Extent,
    Index,
    Level,
    Node,
    Recurrence,
    Scope,
    Source,
    Write,
    current,
    level_of,
    make,
    reachable,
    refusal,
)
from tilec.gradients.memory import Version

_MOST_UNROLLED = 64  # trips of a loop around stages
_TILE_ELEMENTS = 16384  # that a block holds with ease
_USUAL_LENGTH = 256  # of a whole axis


class Origin(NamedTuple):
    """Where the forward kernel has a value."""

    value: SSAValue
    scope: Scope
    is_guarded: bool


@dataclass
class Stage:
    grid: Scope = ()
    versions: dict[SSAValue, Version] = field(default_factory=dict)  # those that it makes
    origins: dict[Node, Origin] = field(default_factory=dict)
    guards: dict[Node, Node] = field(default_factory=dict)  # under which all places with a value are
    carried_extents: set[Extent] = field(default_factory=set)  # which therefore fit on the chip
    reads: list[tuple[Operation, SSAValue, Access, Scope]] = field(default_factory=list)

    @property
    def writes(self) -> list[Write]:
        return [write for version in self.versions.values() for write in version.writes]


@dataclass
class Forward:
    """A kernel as a graph."""

    kernel: func.FuncOp
    stages: list[Stage] = field(default_factory=list)
    inputs: dict[SSAValue, Version] = field(default_factory=dict)
    latest: dict[SSAValue, Version] = field(default_factory=dict)
    requirements: list[tuple[Node, str]] = field(default_factory=list)
    counters: dict[Source, SSAValue | tile.RangeOp] = field(default_factory=dict)
    opaque: dict[Node, Origin | None] = field(default_factory=dict)  # None where it cannot be saved
    read_early: set[SSAValue] = field(default_factory=set)  # tensors, perhaps before anything wrote them


def read(kernel: func.FuncOp, inputs: Sequence[str], sizes: Sequence[str]) -> Forward:
    opaque: set[Operation] = set()
    while True:
        try:
            return _Reader(kernel, inputs, sizes, opaque).forward
        except memory.Opaque as found:
            opaque.add(found.load)


class _Cell(NamedTuple):
    """Elements that a loop loads and stores in every trip, as a variable of that loop."""

    access: Access
    value: Node


class _Reader:
    def __init__(
        self, kernel: func.FuncOp, inputs: Sequence[str], sizes: Sequence[str], opaque: set[Operation]
    ) -> None:
        self.forward, self.opaque = Forward(kernel), opaque
        self.values: dict[SSAValue, Node] = {}
        self.axes: dict[Axis, Level] = {}
        self.names: dict[SSAValue, str] = {}
        self.cells: dict[SSAValue, _Cell] = {}
        self.stage = Stage()
        self.scope: Scope = ()
        self.guard = b.truth()
        self.is_repeated = False  # the same IR is read more than once, so nothing in it can be saved
        for name, argument in zip(tile.argument_names(kernel), kernel.args):
            self.names[argument] = name
            if not isinstance(argument.type, TensorType):
                self.values[argument] = make("argument", (), (name, name in sizes), dtype_of(argument))
                positions.symbol(self.values[argument])
            elif name in inputs:
                version = Version(argument, self._new_buffer(argument))
                self.forward.inputs[argument] = self.forward.latest[argument] = version
        self._block(kernel.body.block)

    @contextlib.contextmanager
    def _with(self, **settings: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        yield
        vars(self).update(before)

    def _new_buffer(self, tensor: SSAValue) -> Buffer:
        return Buffer(self.names[tensor], dtype_of(tensor), tensor_of(tensor).shape)

    def _extents(self, value: SSAValue) -> tuple[Extent, ...]:
        return tuple(self.axes[e] if isinstance(e, Axis) else e for e in extents_of(value))

    def _block(self, block: Block) -> list[Node]:
        """Gives what it yields."""
        for op in block.ops:
            if op.has_trait(IsTerminator):
                return [self.values[x] for x in op.operands]
            self._operation(op)
        return []

    def _operation(self, op: Operation) -> None:
        current().location = op.location
        for value, node in zip(op.results, self._results(op)):
            self.values[value] = node
            if node.kind != "constant" or node.extents:
                node.name = node.name or value.name_hint
            self._note_origin(node, value)
            for level in (extent for extent in node.extents if isinstance(extent, Level)):
                _fit(level, node.extents)

    def _note_origin(self, node: Node, value: SSAValue) -> None:
        """The first place that has it. One in a branch serves only if no other branch has it too."""
        origins, first = self.stage.origins, self.stage.guards.setdefault(node, self.guard)
        if first.number != 1 and first not in reachable([self.guard], lambda x: x.kind == "and"):
            origins.pop(node, None)
            self.stage.guards[node] = b.truth(False)
        elif self.guard is first and not self.is_repeated:
            origins.setdefault(node, Origin(value, self.scope, self.guard.number != 1))

    def _results(self, op: Operation) -> Sequence[Node]:
        match op:
            case tile.StageOp():
                self._stage(op)
            case tile.GridOp():
                level = self._level(op.body.block, b.constant(0), op.count, is_grid=True)
                self.scope = self.stage.grid = (*self.scope, level)
                self._block(op.body.block)
            case tile.TempOp():
                self.names[op.result] = op.label.data
                self.forward.latest.pop(op.result, None)
            case tile.RequireOp():
                holds = b.apply("or", b.apply("not", self.guard), self.values[op.condition])
                positions.note_requirement(holds)
                if not holds.levels:
                    self.forward.requirements.append((holds, op.message.data))
            case tile.RangeOp():
                return self.axes[op.axis.data].start, self.axes[op.axis.data].stop
            case tile.CountOp() | tile.AssertOp() | tile.PrintOp():
                pass
            case scf.IfOp():
                return self._branch(op)
            case scf.ForOp():
                return self._around_stages(op) if tile.stages_in(op) else self._for(op)
            case scf.WhileOp():
                return self._while(op)
            case tile.Access() if isinstance(op.base.type, TensorType):
                return self._access(op)
            case _:
                operands = [self.values[x] for x in op.operands]
                return operations.results_of(op, operands, [self._extents(x) for x in op.results])
        return ()

    def _stage(self, op: tile.StageOp) -> None:
        with self._with(stage=Stage(), scope=()):
            self._block(op.body.block)
            self.forward.stages.append(self.stage)
            self.forward.latest |= self.stage.versions

    def _branch(self, op: scf.IfOp) -> list[Node]:
        condition, sides = self.values[op.cond], list[list[Node]]()
        for region, taken in zip(op.regions, (condition, b.apply("not", condition))):
            with self._with(guard=b.all_of([self.guard, taken])):
                sides.append(self._block(region.block) if region.blocks else [])
        current().location = op.location
        return [b.select(condition, *pair) for pair in zip(*sides)]

    def _level(self, body: Block, low: Node, limit: SSAValue, is_grid: bool = False) -> Level:
        counter = body.args[0]
        if isinstance(count := limit.owner, tile.CountOp):
            axis = count.axis.data
            cut = next(op for op in body.ops if isinstance(op, tile.RangeOp) and op.axis.data == axis)
            if cut.number is not counter:
                raise refusal("the gradient of a loop that takes its tiles in another order is not built")
            source = Source(axis.name, True, axis.size, is_grid)
            level = self.axes[axis] = level_of(source, self.values[count.low], self.values[count.high])
            self.forward.counters[source] = cut
            self.values[counter] = level.number
            return level
        high = self.values[limit]
        if high.kind == "max" and low.number == high.operands[1].number == 0:
            high = high.operands[0]
        level = level_of(Source(counter.name_hint or "i", False, is_grid=is_grid), low, high)
        self.forward.counters[level.source] = counter
        self.values[counter] = level.start
        return level

    def _around_stages(self, op: scf.ForOp) -> list[Node]:
        low, high, step = (self.values[x].number for x in (op.lb, op.ub, op.step))
        if low is None or high is None or step is None or high - low > _MOST_UNROLLED * step:
            message = (
                f"for a gradient, a loop around grids needs a constant count of at most {_MOST_UNROLLED}"
            )
            raise refusal(message, "make the count a compile-time parameter, or loop in Python")
        values = [self.values[x] for x in op.iter_args]
        with self._with(is_repeated=True):
            for counter in range(int(low), int(high), int(step)):
                self.values |= zip(op.body.block.args, [b.constant(counter), *values])
                values = self._block(op.body.block)
        return values

    def _for(self, op: scf.ForOp) -> list[Node]:
        if self.values[op.step].number != 1:
            raise refusal("the gradient of an `scf.for` is built only for a step of 1")
        level = self._level(op.body.block, self.values[op.lb], op.ub)
        return self._trips(op, level, op.body.block, op.body.block.args[1:], op.iter_args)[1]

    def _while(self, op: scf.WhileOp) -> list[Node]:
        """A first loop counts the trips, and a second, over that range, has the results and the writes."""
        test, body = op.before_region.block, op.after_region.block
        is_plain = list(terminator_of(test).operands[1:]) == list(test.args)
        if not is_plain or any(isinstance(x, tile.StoreOp | tile.AtomicOp) for x in test.walk()):
            raise refusal("the gradient of a `while` whose condition writes is not built")
        endless = level_of(Source("trip", False), b.constant(0), make("endless", (), None, dtypes.i64))
        before, cells = {tensor: len(v.writes) for tensor, v in self.stage.versions.items()}, dict(self.cells)
        with self._with(is_repeated=True, cells=cells):
            counting, _ = self._trips(op, endless, body, body.args, op.arguments, test)
        self.stage.versions = {tensor: self.stage.versions[tensor] for tensor in before}
        for tensor, count in before.items():
            del self.stage.versions[tensor].writes[count:]
        level = level_of(Source("trip", False), b.constant(0), counting.final(len(counting.carried) - 1))
        with self._with(is_repeated=True):
            return self._trips(op, level, body, body.args, op.arguments)[1]

    def _trips(
        self,
        op: Operation,
        level: Level,
        body: Block,
        variables: Sequence[SSAValue],
        entering: Sequence[SSAValue],
        test: Block | None = None,
    ) -> tuple[Recurrence, list[Node]]:
        new_cells = self._new_cells(op)
        self.cells |= new_cells
        initial = [*(self.values[x] for x in entering), *(cell.value for cell in self.cells.values())]
        initial += [b.constant(0)] * bool(test)
        loop = Recurrence(level, self.scope, [(x.dtype, x.extents) for x in initial], descends=False)
        loop.initial, loop.guard = initial, self.guard
        self.stage.carried_extents |= {extent for x in initial for extent in x.extents}
        for variable, carried, first, last in zip(
            variables, loop.carried, initial, terminator_of(body).operands
        ):
            carried.name = variable.name_hint
            self.values[variable] = self._counted(op, level, variable, first, last) or carried
        self._set_cells(loop.carried[len(variables) :])
        with self._with(scope=(*self.scope, level)):
            if test:
                self.values |= zip(test.args, [self.values[x] for x in variables])
                loop.condition = b.all_of([self.guard, self._block(test)[0]])
            following = [*self._block(body), *(cell.value for cell in self.cells.values())]
        loop.following = following + [b.add(x, 1) for x in loop.carried[len(following) :]]
        current().location = op.location
        if test:
            return loop, []
        results = loops.results_of(loop)
        self._set_cells(results[len(variables) :])
        for tensor in new_cells:
            cell = self.cells.pop(tensor)
            self._write("store", tensor, cell.access._replace(mask=self.guard), cell.value)
        return loop, results

    def _counted(
        self, op: Operation, level: Level, variable: SSAValue, first: Node, last: SSAValue
    ) -> Node | None:
        """An integer that grows by the same amount in each trip, from the loop's own counter."""
        terms = list(tile.operands_of(last, "add"))
        if first.dtype is not dtypes.i64 or first.extents or variable not in terms:
            return None
        step = self._outside(terms[terms[0] is variable], op)
        trips = level.number if level.is_tiles else b.sub(level.start, level.low)
        return step and b.add(first, b.mul(trips, step))

    def _outside(self, value: SSAValue, loop: Operation) -> Node | None:
        """A value in a loop that is still to be read, if no trip changes it."""
        if not defined_inside(value, loop):
            return self.values[value]
        op = value.owner
        if not isinstance(op, Operation) or not op.has_trait(Elementwise):
            return None
        if not self._is_outside(value, loop) or not all(self._outside(x, loop) for x in op.operands):
            return None
        self._operation(op)
        return self.values[value]

    def _is_outside(self, value: SSAValue, loop: Operation) -> bool:
        """Of its extents."""
        return all(self.axes.get(e) in self.scope for e in extents_of(value) if isinstance(e, Axis))

    def _new_cells(self, loop: Operation) -> dict[SSAValue, _Cell]:
        accesses: dict[SSAValue, list[tile.Access]] = {}
        for op in loop.walk():
            if (
                isinstance(op, tile.Access)
                and isinstance(op.base.type, TensorType)
                and op.base not in self.cells
            ):
                accesses.setdefault(op.base, []).append(op)
        cells: dict[SSAValue, _Cell] = {}
        for tensor, ops in accesses.items():
            if {type(op) for op in ops} != {tile.LoadOp, tile.StoreOp} or not self.opaque.isdisjoint(ops):
                continue
            if not all(self._is_outside(op.tile, loop) for op in ops):
                continue
            if not all(self._outside(x, loop) for op in ops for x in (*op.starts, *op.steps)):
                continue
            first, *others = (self._elements(op) for op in ops)
            if all(other == first for other in others) and not any(x.start.extents for x in first.indices):
                value = self._load(ops[0], tensor, first, b.constant(0, dtype_of(tensor)))
                cells |= {tensor: _Cell(first, value)} if value else {}
        return cells

    def _set_cells(self, values: Sequence[Node]) -> None:
        self.cells = {tensor: cell._replace(value=x) for (tensor, cell), x in zip(self.cells.items(), values)}

    def _elements(self, op: tile.Access) -> Access:
        indices = (Index(self.values[x.start], self.values[x.step], x.axis) for x in op.indices)
        return b.elements(indices, self._extents(op.tile))

    def _access(self, op: tile.Access) -> list[Node]:
        mask = b.truth() if op.mask is None else self.values[op.mask]
        access, value, cell = (
            self._elements(op)._replace(mask=mask),
            self.values[op.value],
            self.cells.get(op.base),
        )
        if isinstance(op, tile.LoadOp):
            if cell:
                return [b.select(positions.inside(access, tensor_of(op.base).shape), cell.value, value)]
            return [self._load(op, op.base, access, value) or self._opaque(op, access)]
        access = access._replace(mask=b.all_of([self.guard, mask]))
        if cell:
            self.cells[op.base] = cell._replace(value=b.select(access.mask, value, cell.value))
        elif isinstance(op, tile.AtomicOp):
            self._write(f"atomic_{op.kind.data}", op.base, access, value)
            return [self._opaque(op, access)] if op.result.uses else []
        else:
            self._write("store", op.base, access, value)
        return []

    def _load(self, op: Operation, tensor: SSAValue, access: Access, fill: Node) -> Node | None:
        if op in self.opaque:
            return None
        self.stage.reads.append((op, tensor, access, self.scope))
        writes = self.stage.versions[tensor].writes if tensor in self.stage.versions else []
        version, seen = (
            self.forward.latest.get(tensor),
            (memory.seen_from(x, access, self.scope) for x in writes),
        )
        is_filled = version is not None and any(map(memory.replaces_all, version.history))
        if not is_filled and not any(x and x[0].number == 1 for x in seen):
            self.forward.read_early.add(tensor)
        return memory.loaded(version, writes, access, self.scope, fill)

    def _opaque(self, op: tile.Access, access: Access) -> Node:
        levels = frozenset(self.scope)
        node = make("opaque", (), (op, next(current().counter)), dtype_of(op.tile), access.extents, levels)
        origin = Origin(op.tile, self.scope, self.guard.number != 1)
        self.forward.opaque[node] = None if self.is_repeated else origin
        return node

    def _write(self, kind: str, tensor: SSAValue, access: Access, value: Node) -> None:
        if tensor not in self.stage.versions:
            previous = self.forward.latest.get(tensor)
            self.stage.versions[tensor] = Version(tensor, self._new_buffer(tensor), previous, self.stage.grid)
        version = self.stage.versions[tensor]
        write = Write(kind, version.buffer, self.scope, access, value, current().location)
        version.writes.append(write)
        for op, read, elements, scope in self.stage.reads:
            if read is not tensor or not any(level in self.scope for level in memory.loops_of(scope)):
                continue
            if not memory.never_meet(write, elements, scope) and not memory.seen_from(write, elements, scope):
                raise memory.Opaque(op)


def _fit(level: Level, extents: Sequence[Extent]) -> None:
    """Lowers the size that the level would be pinned to, so that such a tile fits."""
    ranges = sum(isinstance(extent, Level) and not extent.source.size for extent in extents)
    fixed = (
        e if isinstance(e, int) else (e.source.size or 1) if isinstance(e, Level) else _USUAL_LENGTH
        for e in extents
    )
    room = max(_TILE_ELEMENTS // (math.prod(fixed) or 1), 1)
    level.source.fitting_size = min(level.source.fitting_size, 1 << (room.bit_length() - 1) // max(ranges, 1))
