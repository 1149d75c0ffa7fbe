"""From the graph back to IR. A node is computed where first needed, and sums over one level share a loop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Block, Region, SSAValue

from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import Axis, value_type
from tilec.gradients import building as b
from tilec.gradients.costs import HEAVY
from tilec.gradients.emitting import emit
from tilec.gradients.graph import (
    Buffer,
    Level,
    Node,
    Recurrence,
    Task,
    Write,
    inputs_of,
    make,
    reachable,
    within,
)
from tilec.gradients.ordering import steps_of
from tilec.gradients.positions import is_at_most, trips

_IDENTITIES = {"add": 0.0, "max": -math.inf, "min": math.inf}
_SHORT_ROW = 256  # bytes; a few tiles of such rows fit every GPU's shared memory


def _has_short_rows(task: Task) -> bool:
    products = (x for x in reachable(write.value for write in task.writes) if x.kind == "dot")
    sides = ((e, x.dtype) for product in products for x in product.operands for e in x.extents)
    return all(e * dtype.bytes <= _SHORT_ROW for e, dtype in sides if isinstance(e, int))


@dataclass
class Kernel:
    """What all blocks of one kernel share."""

    tensors: dict[Buffer, SSAValue]
    axis_names: set[str] = field(default_factory=set)
    fixes_sizes: bool = False  # of a rare stage's tiles, so small that no spill has it compiled again

    def new_axis(self, level: Level) -> Axis:
        source = level.source
        names = (f"{source.name.rstrip('0123456789')}{n}" for n in itertools.count(2))
        name = next(x for x in itertools.chain([source.name], names) if x not in self.axis_names)
        self.axis_names.add(name)
        return Axis(name, level.fixed_size if source.is_pinned or self.fixes_sizes else source.size)


@dataclass(eq=False)
class Writer:
    """For one block: a level's body, or a side of a branch. `roots` are what it is to compute."""

    kernel: Kernel
    builder: Builder
    parent: Writer | None = None
    level: Level | None = None
    is_loop: bool = False
    roots: Sequence[Node] = ()
    values: dict[Node, SSAValue] = field(default_factory=dict)
    axes: dict[Level, Axis] = field(default_factory=dict)

    def _inner(self, block: Block, level: Level | None = None, is_loop: bool = False) -> Writer:
        return Writer(self.kernel, self.builder.inside(block), self, level, is_loop, axes=dict(self.axes))

    def type_of(self, node: Node) -> Attribute:
        return value_type(node.dtype, [self.axes[e] if isinstance(e, Level) else e for e in node.extents])

    def _found(self, node: Node) -> SSAValue | None:
        writer = self
        while node not in writer.values and writer.parent and writer.level not in node.levels:
            writer = writer.parent
        return writer.values.get(node)

    def _home(self, node: Node) -> Writer:
        """Costly work leaves the loops that do not change it."""
        home = writer = self
        while writer.parent and writer.level not in node.levels and (writer.is_loop or writer.level is None):
            home, writer = writer.parent if writer.is_loop else home, writer.parent
        return home

    def value(self, node: Node) -> SSAValue:
        if (found := self._found(node)) is not None:
            return found
        home = self._home(node) if node.kind in HEAVY else self
        if node.kind in ("loop", "final"):
            home._loop(_level_of(node), [node], ())
        elif node.kind == "item":
            home = self._home(node)
            if self._found(node.operands[0]) is None:
                home.value(node.operands[0])
            whole = self.value(node.operands[0]).owner
            assert not isinstance(whole, Block)
            home._name(node, whole.results[node.detail])
        else:
            if node.kind == "index":  # the tile must exist whole, so it is made only once
                self._home(node.operands[-1]).value(node.operands[-1])
            operands = [home.value(x) for x in node.operands]
            home.builder.location = node.location
            home._name(node, emit(node, operands, home.type_of(node), home.builder, self.kernel.tensors))
        return home.values[node]

    def _name(self, node: Node, value: SSAValue) -> None:
        self.values[node] = value
        if node.name and SSAValue.is_valid_name(node.name):
            value.name_hint = value.name_hint or node.name

    def _values(self, nodes: Sequence[Node]) -> list[SSAValue]:
        """Under a branch, if the same condition spares all of them some costly work."""
        choices = [x for x in nodes if x.kind == "select" and not x.operands[0].extents]
        sides = [x.operands[1:] for x in choices]
        is_skip = all(any(not side.operands for side in pair) for pair in sides)
        work = (x for x in reachable((x for pair in sides for x in pair), lambda x: self._found(x) is None))
        if len(choices) < len(nodes) or len({x.operands[0] for x in choices}) != 1 or not is_skip:
            return [self.value(x) for x in nodes]
        if not any(x.kind in ("dot", "loop", "final") and self._found(x) is None for x in work):
            return [self.value(x) for x in nodes]
        condition, blocks = self.value(choices[0].operands[0]), (Block(), Block())
        for block, wanted in zip(blocks, zip(*sides)):
            side = self._inner(block)
            side.roots = wanted
            own = [b.broadcast(x, node.extents) for x, node in zip(wanted, nodes)]
            side.builder.add(scf.YieldOp(*side._values(own)))
        types = [self.type_of(x) for x in nodes]
        then, otherwise = map(Region, blocks)
        return list(self.builder.add(scf.IfOp(condition, types, then, otherwise)).results)

    def stages(self, tasks: Sequence[Task], label: str) -> None:
        def test(task: Task) -> Node | None:
            return task.when.operands[0] if task.when and task.when.kind == "not" else task.when

        for condition, group in itertools.groupby(tasks, test):
            sides = (self, self) if condition is None else (self._inner(Block()), self._inner(Block()))
            for task in group:
                sides[task.when is not condition]._stage(task, label)
            if condition:
                for side in sides:
                    side.builder.add(scf.YieldOp())
                then, *others = (Region(x.builder.block) for x in sides)
                self.builder.add(scf.IfOp(self.value(condition), [], then, others[0] if others else None))

    def _stage(self, task: Task, label: str) -> None:
        self.builder.location = task.writes[0].location
        self.kernel.fixes_sizes = task.is_rare and _has_short_rows(task)
        writer = self._inner(self.builder.add(tile.StageOp(label)).body.block)
        outer = (item for own in self._chain() for item in own.values.items())
        writer.parent, writer.values = None, {x: y for x, y in outer if x.kind == "argument"}
        for level in task.grid:
            axis, _, count = writer._trips(level, from_zero=True)
            block = writer.builder.add(tile.GridOp(count)).body.block
            writer = writer._inner(block, level)
            writer._enter(level, axis, block.args[0], is_from_zero=True)
        writer.roots = [node for write in task.writes for node in write.nodes]
        if any(write.scope != task.grid for write in task.writes) or not (steps := steps_of(task.writes)):
            writer._writes(task.writes, len(task.grid))
            return
        for step in steps:
            if isinstance(step, Write):
                writer.write(step, writer.value(b.broadcast(step.value, step.access.extents)))
            else:
                writer.value(step)

    def _trips(self, level: Level, from_zero: bool) -> tuple[Axis | None, SSAValue, SSAValue]:
        """Its axis, and the ends of its counter."""
        low, high, zero = self.value(level.low), self.value(level.high), b.constant(0)
        if level.is_tiles:
            axis = self.kernel.new_axis(level)
            return axis, self.value(zero), self.builder.add(tile.CountOp(low, high, axis)).result
        if not from_zero:
            return None, low, high
        count = b.sub(level.high, level.low)
        return (
            None,
            self.value(zero),
            self.value(count if is_at_most(0, trips(level)) else b.apply("max", count, 0)),
        )

    def _enter(self, level: Level, axis: Axis | None, counter: SSAValue, is_from_zero: bool) -> None:
        name = level.source.name
        if axis:
            self.axes[level] = axis
            cut = self.builder.add(tile.RangeOp(self.value(level.low), self.value(level.high), counter, axis))
            self.values |= {level.number: counter, level.start: cut.start, level.stop: cut.stop}
            counter.name_hint, cut.start.name_hint, cut.stop.name_hint = (
                axis.name,
                f"{axis.name}_start",
                f"{axis.name}_stop",
            )
            return
        if is_from_zero and level.low.number != 0:
            counter = self.builder.map("add", self.value(level.low), counter)
        self.values[level.start], counter.name_hint = counter, name

    def _writes(self, writes: Sequence[Write], depth: int) -> None:
        def loop_of(write: Write) -> tuple[Level | None, bool]:
            level = write.scope[depth] if len(write.scope) > depth else None
            return level, level is not None and any(x.descends for x in _recurrences(level, write.nodes))

        for (level, _), group in itertools.groupby(writes, loop_of):
            own = list(group)
            if level:
                self._loop(level, [], own, depth + 1)
                continue
            values = self._values([b.broadcast(write.value, write.access.extents) for write in own])
            for write, value in zip(own, values):
                self.write(write, value)

    def write(self, write: Write, value: SSAValue | None = None) -> None:
        value = value or self.value(write.value)
        access, tensor = write.access, self.kernel.tensors[write.buffer]
        indices = [tile.Index(self.value(x.start), self.value(x.step), x.axis) for x in access.indices]
        mask = None if access.mask.number == 1 else self.value(access.mask)
        self.builder.location = write.location
        if write.kind.startswith("atomic_"):
            self.builder.add(tile.AtomicOp(write.kind.removeprefix("atomic_"), tensor, indices, value, mask))
            return
        if write.kind == "add":
            old = tile.LoadOp(tensor, indices, self.value(b.constant(0, write.buffer.dtype)), value.type)
            value = self.builder.map("add", self.builder.add(old).result, value)
        self.builder.add(tile.StoreOp(tensor, indices, value, mask))

    def _is_missing(self, node: Node) -> bool:
        return self._found(node) is None

    def _companions(self, level: Level, needed: Sequence[Node], has_writes: bool) -> list[Node]:
        """The block's other sums over the level that can run in the same loop."""
        open_levels = {x.level for x in self._chain()}
        direction = {loop.descends for loop in _recurrences(level, needed)} or (
            {False} if has_writes else set()
        )
        found: list[Node] = []
        for node in reachable(self.roots, self._is_missing):
            if _is_over(level, node) and node.levels <= open_levels and self._is_missing(node):
                own = {loop.descends for loop in _recurrences(level, _body(node))}
                before = reachable(inputs_of(node), self._is_missing)
                is_ready = not any(_is_over(level, x) and self._is_missing(x) for x in before)
                if is_ready and len(direction | own) <= 1:
                    direction |= own
                    found.append(node)
        return found

    def _chain(self) -> Iterable[Writer]:
        writer: Writer | None = self
        while writer:
            yield writer
            writer = writer.parent

    def _loop(self, level: Level, wanted: Sequence[Node], writes: Sequence[Write], depth: int = 0) -> None:
        needed = [*(x for node in wanted for x in _body(node)), *(x for write in writes for x in write.nodes)]
        open_levels = {x.level for x in self._chain()}
        for node in reachable(needed, self._is_missing):  # the earlier loops over the same level
            if _is_over(level, node) and node.levels <= open_levels:
                self.value(node)
        results = list(dict.fromkeys([*wanted, *self._companions(level, needed, bool(writes))]))
        needed += [x for node in results for x in _body(node)]
        carried = [x for x in within(level, needed) if x.kind == "carried" and x.detail[0].level is level]
        sums = [x for x in results if x.kind == "loop"]
        totals = [make("total", (), x, x.dtype, x.extents, x.levels | level.levels) for x in sums]
        variables = carried + totals
        initial = [x.detail[0].initial[x.detail[1]] for x in carried]
        initial += [
            x.operands[1] if x.operands[1:] else b.constant(_IDENTITIES[x.detail[1]], x.dtype) for x in sums
        ]
        following = [x.detail[0].following[x.detail[1]] for x in carried]
        following += [_updated(total, x.operands[0], x.detail[1], level) for total, x in zip(totals, sums)]
        initial, following = (
            [b.broadcast(x, v.extents) for x, v in zip(own, variables)] for own in (initial, following)
        )
        loops = _recurrences(level, carried)
        condition = next((loop.condition for loop in loops if loop.condition), None)
        descends = any(loop.descends for loop in loops)

        entering = [self.value(x) for x in initial]
        block = Block(arg_types=[i64, *(x.type for x in entering)])
        body = self._inner(block, level, is_loop=True)
        body.roots = [*following, *(x for write in writes for x in write.nodes)]
        for variable, argument in zip(variables, block.args[1:]):
            variable.name = variable.name or (variable.detail.name if variable.kind == "total" else None)
            body._name(variable, argument)
        if condition:
            finals = self._while(body, level, condition, variables, entering, following)
        else:
            axis, low, high = self._trips(level, from_zero=descends)
            counter = block.args[0]
            if descends:
                counter = body.builder.map("sub", body.builder.map("sub", high, 1), counter)
            body._enter(level, axis, counter, is_from_zero=descends)
            # Atomics come last, so that what they add is not held beside the sums' operands.
            are_atomics = all(x.kind == "atomic_add" and len(x.scope) == depth for x in writes)
            body._writes(() if are_atomics else writes, depth)
            updated = body._values(following)
            body._writes(writes if are_atomics else (), depth)
            body.builder.add(scf.YieldOp(*updated))
            finals = self.builder.add(
                scf.ForOp(low, high, self.value(b.constant(1)), entering, block)
            ).results
        for node, value in zip([*(x.detail[0].final(x.detail[1]) for x in carried), *sums], finals):
            self._name(node, value)

    def _while(
        self,
        body: Writer,
        level: Level,
        condition: Node,
        variables: Sequence[Node],
        entering: Sequence[SSAValue],
        following: Sequence[Node],
    ) -> Sequence[SSAValue]:
        after = body.builder.block
        before = Block(arg_types=after.arg_types)
        test = self._inner(before, level, is_loop=True)
        test.roots, test.values = [condition], dict(zip([level.start, *variables], before.args))
        test.builder.add(scf.ConditionOp(test.value(condition), *before.args))
        body.values[level.start] = after.args[0]
        body.builder.add(scf.YieldOp(body.value(b.add(level.start, 1)), *body._values(following)))
        operands = [self.value(b.constant(0)), *entering]
        return self.builder.add(
            scf.WhileOp(operands, after.arg_types, Region(before), Region(after))
        ).results[1:]


def _level_of(node: Node) -> Level:
    return node.detail[0] if node.kind == "loop" else node.detail[0].level


def _is_over(level: Level, node: Node) -> bool:
    return node.kind in ("loop", "final") and _level_of(node) is level


def _body(node: Node) -> Sequence[Node]:
    return node.operands if node.kind == "loop" else [node.detail[0].carried[node.detail[1]]]


def _recurrences(level: Level, roots: Sequence[Node]) -> set[Recurrence]:
    return {x.detail[0] for x in within(level, roots) if x.kind == "carried" and x.detail[0].level is level}


def _updated(total: Node, term: Node, kind: str, level: Level) -> Node:
    """The total runs on through inner loops and products, and is left alone in a trip that is skipped."""
    if term.kind == "select" and not term.operands[0].extents:
        condition, *sides = term.operands
        if any(side.number == _IDENTITIES[kind] for side in sides):
            updates = (
                total if x.number == _IDENTITIES[kind] else _updated(total, x, kind, level) for x in sides
            )
            return b.select(condition, *updates)
    if term.extents == total.extents and level in term.levels:
        if term.kind == "loop" and term.detail[1] == kind:
            return make(
                "loop",
                [term.operands[0], total],
                term.detail,
                term.dtype,
                term.extents,
                term.levels | total.levels,
            )
        if term.kind == kind == "add" and all(x.kind in ("dot", "loop", "add") for x in term.operands):
            return _updated(_updated(total, term.operands[0], kind, level), term.operands[1], kind, level)
    return b.apply(kind, total, term)
