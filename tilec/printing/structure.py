"""From blocks of operations to statements: grids, loops, branches, and the fns of scans."""

from __future__ import annotations

import contextlib
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from tilec.analysis.dataflow import has_effect, terminator_of, written_tensors
from tilec.dialects import tile
from tilec.dialects.queries import ops_in, values_in
from tilec.dialects.types import Axis, TensorType, dtype_of, extents_of, is_scalar, tensor_of
from tilec.printing import accesses, expressions, terms
from tilec.printing import statements as st
from tilec.printing.fills import filled_by
from tilec.printing.statements import Carried, Statement
from tilec.printing.terms import Term, binary, call, literal, text
from tilec.printing.values import Range, Values, unprintable

_ANY_SIZE = 64  # for ranges whose size is free, where the language can only count those of a stated one


class Fn(NamedTuple):
    name: Term
    parameters: Sequence[Term]
    body: list[Statement]


class Structure:
    """`body` is the kernel's; `fills` has the value of each `out` tensor that starts filled."""

    def __init__(self, kernel: func.FuncOp, outputs: Sequence[str]) -> None:
        self.values = values = Values(kernel)
        self.fns: list[Fn] = []
        self.fills: dict[SSAValue, Term] = {}
        self._written: set[SSAValue] = set()
        self._temps: dict[SSAValue, st.Temp] = {}
        self._fillable: set[SSAValue] = set()
        self._axis_names = {op.axis.data.name for op in ops_in(kernel, tile.RangeOp)}
        self._tile_names = {x.name_hint for x in values_in(kernel) if not isinstance(x.type, TensorType)}
        for name, argument in zip(tile.argument_names(kernel), kernel.args):
            values.variable(argument).name = name
            self._fillable.update([argument] * (name in outputs))
        self._counted = {x for op in kernel.walk() if (x := self._range_counted_by(op))}
        self._sized = {op.axis.data for op in ops_in(kernel, tile.RangeOp) if op not in self._counted}
        self._sized |= {
            op.axis.data
            for op in ops_in(kernel, tile.CountOp)
            if not all(self._range_counted_by(use.operation) for use in op.result.uses)
        }
        self.body = self._block(list(kernel.body.block.ops))

    def _range_counted_by(self, op: Operation) -> tile.RangeOp | None:
        """The range that a grid axis or a loop runs through."""
        if isinstance(op, scf.ForOp) and (tile.constant_of(op.lb), tile.constant_of(op.step)) == (0, 1):
            count = op.ub
        elif isinstance(op, tile.GridOp):
            count = op.count
        else:
            return None
        size, counter = self.values.polynomials, op.body.block.args[0]
        for span in op.body.block.ops:
            if isinstance(span, tile.RangeOp) and isinstance(of := count.owner, tile.CountOp):
                is_same = (span.axis, size(span.low), size(span.high)) == (
                    of.axis,
                    size(of.low),
                    size(of.high),
                )
                if is_same and span.number is counter:
                    return span
        return None

    @contextlib.contextmanager
    def _into(self, body: list[Statement] | None) -> Iterator[None]:
        outer, self.values.body = self.values.body, body
        try:
            yield
        finally:
            self.values.body = outer

    def _block(self, ops: Sequence[Operation], targets: Sequence[Carried] = ()) -> list[Statement]:
        body: list[Statement] = []
        with self._into(body):
            for position, op in enumerate(ops):
                if isinstance(op, tile.RangeOp) and op not in self._counted:
                    sequence, variable = self._one_range(op), self._enter_range(op)
                    rest = self._block(ops[position + 1 :], targets)
                    body.append(st.Once(reads=[sequence], makes=[variable], bodies=[rest]))
                    break
                if isinstance(op, scf.YieldOp):
                    body.append(st.Yield(targets, reads=list(map(self.values.alone, op.operands))))
                elif not op.has_trait(IsTerminator) and (statement := self._operation(op)):
                    body.append(statement)
        return body

    def _operation(self, op: Operation) -> Statement | None:
        """An operation that only computes needs no statement of its own."""
        values = self.values
        match op:
            case tile.StageOp():
                return self._stage(op)
            case scf.ForOp():
                return self._for(op)
            case scf.WhileOp():
                return self._while(op)
            case scf.IfOp():
                return self._if(op)
            case tile.ScanOp() | tile.FoldOp():
                return self._combining(op)
            case tile.StoreOp() | tile.AtomicOp():
                return accesses.written(values, op)
            case tile.TempOp() if not op.mailbox:
                variable, label = values.variable(op.result), op.label.data
                variable.hint = f"all_{label}" if label in self._tile_names else label
                self._temps[op.result] = st.Temp(reads=[tensor_type(op.result)], makes=[variable])
                self._fillable.add(op.result)
                return self._temps[op.result]
            case tile.RequireOp() | tile.AssertOp():
                keyword = "require " if isinstance(op, tile.RequireOp) else "assert "
                return st.Line(
                    reads=[text(keyword, values.alone(op.condition), ", ", terms.string(op.message.data))]
                )
            case tile.PrintOp():
                return st.Line(reads=[call("print", *self._printed(op))])
            case tile.LoadOp():
                values.define(op.result, accesses.loaded(values, op, op.base in self._written))
            case tile.SortOp():
                for result, function in ((op.values, "sort"), (op.positions, "argsort")):
                    values.define(result, expressions.sorted_by(values, op, function))
            case tile.CountOp():
                values.define(op.result, expressions.count_of(values, op, op.axis.data.size or _ANY_SIZE))
            case tile.RangeOp():
                pass
            case tile.ConstantOp() if is_scalar(op.result):
                pass
            case _ if len(op.results) != 1:
                raise unprintable(op, f"`{op.name}`")
            case _:
                values.define(op.results[0], expressions.meaning_of(values, op))
        return None

    def _printed(self, op: tile.PrintOp) -> Iterator[Term]:
        operands = iter(op.values)
        for words, field, _, _ in string.Formatter().parse(op.format.data):
            if words := words.strip(" "):
                yield terms.string(words)
            if field is not None:
                yield self.values.exact(next(operands))

    # Ranges

    def _size(self, axis: Axis) -> int | None:
        return axis.size or (_ANY_SIZE if axis in self._sized else None)

    def _enter_range(self, op: tile.RangeOp) -> Term:
        name, values = op.axis.data.name, self.values
        stem = name.rstrip("0123456789")  # the frontend numbers axes to keep them apart
        variable = Term(hint=stem if stem in self._axis_names else name)
        values.ranges[op.axis.data] = Range(variable, op)
        values.bind(op.start, terms.postfix(variable, ".start"))
        values.bind(op.stop, terms.postfix(variable, ".stop"))
        return variable

    def _one_range(self, op: tile.RangeOp) -> Term:
        values, size = self.values, literal(self._size(op.axis.data) or _ANY_SIZE)
        start = binary("*", values.position(op.number), size)
        if tile.constant_of(op.low) != 0:
            start = binary("+", values.position(op.low), start)
        stop = call("minimum", binary("+", start, size), values.position(op.high))
        return call("tiles", start, stop, size=size)

    def _counting(self, op: tile.GridOp | scf.ForOp) -> tuple[Term, Term]:
        """The variable of a grid axis or a loop, and what it runs through."""
        values, counter = self.values, op.body.block.args[0]
        if span := self._range_counted_by(op):
            count = op.operands[isinstance(op, scf.ForOp)]
            assert isinstance(count.owner, tile.CountOp)
            ends = [count.owner.low] * (tile.constant_of(span.low) != 0) + [count.owner.high]
            sequence = call("tiles", *map(values.position, ends), size=self._size(span.axis.data))
            variable = self._enter_range(span)
            values.bind(counter, terms.postfix(variable, ".number"))
            return variable, sequence
        bounds = [op.count] if isinstance(op, tile.GridOp) else [op.lb, op.ub, op.step]
        if len(bounds) == 3 and tile.constant_of(bounds[2]) == 1:
            bounds = bounds[tile.constant_of(bounds[0]) == 0 : 2]
        if len(bounds) == 1 and (sides := tile.operands_of(bounds[0], "max")):
            bounds = [sides[0]] if tile.constant_of(sides[1]) == 0 else bounds
        return values.variable(counter, "i"), call("range", *map(values.position, bounds))

    # Control

    def _stage(self, op: tile.StageOp) -> Statement | None:
        self._written, fillable = written_tensors(op), self._fillable
        self._fillable = fillable - {x for inner in op.walk() for x in inner.operands}
        if (store := filled_by(op, self.values.polynomials)) and store.base in fillable:
            temp = self._temps.get(store.base)
            if op.parent is (store.base.owner if temp is None else store.base.owner.parent):
                fill = self.values.spreading(store.value)
                if temp is None:
                    self.fills[store.base] = fill
                else:
                    temp.reads = [*temp.reads, fill]
                return None
        head: list[Operation] = []
        axes: list[tuple[Term, Term]] = []
        ops = list(op.body.block.ops)
        with self._into(None):
            while ops and isinstance(grid := ops[-1], tile.GridOp):
                for before in ops[:-1]:
                    if isinstance(before, tile.RangeOp) and before not in self._counted:
                        sequence = self._one_range(before)
                        axes.append((self._enter_range(before), sequence))
                    elif not _fits_a_head(before) or self._operation(before):
                        raise unprintable(before, f"`{before.name}` between the axes of a grid")
                    else:
                        head.append(before)
                axes.append(self._counting(grid))
                ops = list(grid.body.block.ops)
        body = self._block([*head, *ops])
        if op.hints:
            body.insert(0, st.Line(reads=[text(f"hint {op.hints.data}")]))
        return st.Grid(makes=[x for x, _ in axes], reads=[x for _, x in axes], bodies=[body])

    def _carried(
        self, starts: Sequence[SSAValue], inside: Sequence[SSAValue], op: Operation
    ) -> list[Carried]:
        values = self.values
        return [
            Carried(values.alone(start), values.variable(argument), values.variable(result))
            for start, argument, result in zip(starts, inside, op.results)
        ]

    def _for(self, op: scf.ForOp) -> Statement:
        block = op.body.block
        variable, sequence = self._counting(op)
        carried = self._carried(op.iter_args, block.args[1:], op)
        body = self._block(list(block.ops), carried)
        return st.For(reads=[sequence, *_starts(carried)], makes=[variable], bodies=[body], carried=carried)

    def _while(self, op: scf.WhileOp) -> Statement:
        values, before, after = self.values, op.before_region.block, op.after_region.block
        (*head, end), carried = before.ops, self._carried(op.operands, before.args, op)
        if tuple(end.operands[1:]) != tuple(before.args):
            raise unprintable(op, "a `while` whose condition changes its variables")
        for argument, variable in zip(after.args, carried):
            values.bind(argument, variable.inside)
            variable.inside.hint = variable.inside.hint or argument.name_hint
        if all(map(_fits_a_head, head)) and all(
            x.has_one_use() or isinstance(x.owner, tile.ConstantOp) for o in head for x in o.results
        ):
            with self._into(None):
                for inner in head:
                    self._operation(inner)
            body: list[Statement] = [st.Test(reads=[values.alone(end.operands[0])])]
        else:
            body = self._block(head)
            leaving = text("if not ", terms.Child(values.alone(end.operands[0]), terms.COMPARISON), ": break")
            body.append(st.Line(reads=[leaving, *(variable.inside for variable in carried)]))
        body += self._block(list(after.ops), carried)
        return st.While(reads=_starts(carried), bodies=[body], carried=carried)

    def _if(self, op: scf.IfOp) -> Statement:
        values, blocks = self.values, [region.block for region in op.regions if region.blocks]
        # What is assigned in a loop, even of one trip, must have a value before it.
        needs_start = any(isinstance(inner, tile.RangeOp) for block in blocks for inner in block.ops)
        starts = [values.filled(0, dtype_of(x), extents_of(x)) if needs_start else None for x in op.results]
        carried = [
            Carried(start, Term(type=x.type), values.variable(x)) for start, x in zip(starts, op.results)
        ]
        bodies = [self._block(list(block.ops), carried) for block in blocks]
        return st.If(reads=[values.alone(op.cond), *_starts(carried)], bodies=bodies, carried=carried)

    def _combining(self, op: tile.ScanOp | tile.FoldOp) -> Statement | None:
        values, count, is_scan = self.values, len(op.sources), isinstance(op, tile.ScanOp)
        axis = op.axis.data if len(extents_of(op.sources[0])) > 1 else None
        reverse = (isinstance(op, tile.ScanOp) and bool(op.reverse.data)) or None
        if is_scan and _only_adds(op.combine.block):
            term = call("cumsum", expressions.widening(values, op.sources[0]), axis=axis, reverse=reverse)
        else:
            arguments = self._fn(op.combine.block), _as_one(list(map(values.exact, op.sources)))
            if isinstance(op, tile.ScanOp):
                term = call("scan", *arguments, axis=axis, reverse=reverse)
            else:
                empty = _as_one(list(map(values.spreading, op.empty)))
                term = call("reduce", *arguments, axis=axis, keepdims=True, init=empty)
        if count == 1:
            return values.define(op.results[0], term)
        return st.Line(reads=[term], makes=list(map(values.variable, op.results)))

    def _fn(self, block: Block) -> Term:
        values, count = self.values, len(block.args) // 2
        if any(
            x.owner is not block and x.owner.parent is not block and tile.constant_of(x) is None
            for op in block.ops
            for x in op.operands
        ):
            raise unprintable(terminator_of(block), "a combining function that uses a value from outside")
        parameters = [Term(hint="earlier"), Term(hint="later")]
        for i, argument in enumerate(block.args):
            side = parameters[i // count]
            values.bind(argument, side if count == 1 else terms.postfix(side, f"[{i % count}]"))
        body = self._block(list(block.ops))
        body.append(
            st.Line(
                reads=[text("return ", terms.joined(map(values.spreading, terminator_of(block).operands)))]
            )
        )
        self.fns.append(Fn(Term(), parameters, body))
        return self.fns[-1].name


def tensor_type(tensor: SSAValue) -> Term:
    dimensions = terms.listed(map(terms.size_term, tensor_of(tensor).shape))
    return text(terms.BuiltIn(dtype_of(tensor).name), dimensions)


def _starts(carried: Sequence[Carried]) -> list[Term]:
    return [variable.start for variable in carried if variable.start is not None]


def _fits_a_head(op: Operation) -> bool:
    """Whether it can be part of one expression."""
    return isinstance(op, tile.RangeOp) or not (op.regions or has_effect(op))


def _as_one(items: Sequence[Term]) -> Term:
    return items[0] if len(items) == 1 else text("(", terms.joined(items), ")")


def _only_adds(block: Block) -> bool:
    results = terminator_of(block).operands
    return len(results) == 1 and tuple(tile.operands_of(results[0], "add")) == tuple(block.args)
