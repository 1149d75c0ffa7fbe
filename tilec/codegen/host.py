"""A kernel's body, outside its stages, as a launch plan."""

from __future__ import annotations

import itertools

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from tilec.abi import plan
from tilec.abi.signature import identifier
from tilec.abi.sizes import Size
from tilec.analysis.dataflow import terminator_of
from tilec.codegen.entries import PtxModule
from tilec.dialects import sm, tile
from tilec.dialects.queries import ops_in
from tilec.dialects.syntax import place_of
from tilec.dialects.tile.structure import MAILBOX_ROW
from tilec.dialects.types import dtype_of, tensor_of
from tilec.errors import CompileError


def plan_of(kernel: func.FuncOp, ptx: PtxModule) -> tuple[plan.Step, ...]:
    """Adds an entry to `ptx` for each stage, in the order of `tile.stages_in`."""
    planner = _Planner(kernel, ptx)
    steps = planner.steps(kernel.body.block)
    if messages := ops_in(kernel, tile.MessageOp):
        steps.append(plan.Report(planner.name(messages[0].report), tuple(map(_message, messages))))
    return tuple(steps)


def _message(op: tile.MessageOp) -> plan.Message:
    return plan.Message(op.text.data, tuple(zip(op.types.data.split(), op.ranks.data)), place_of(op))


class _Planner:
    def __init__(self, kernel: func.FuncOp, ptx: PtxModule) -> None:
        self.ptx = ptx
        self.names: dict[SSAValue, str] = dict(zip(kernel.args, tile.argument_names(kernel)))
        self.numbers = itertools.count()
        name, stages = identifier(kernel.sym_name.data), tile.stages_in(kernel)
        # The prefix keeps clear of PTX's own words, and `$` of every other kernel's name.
        self.prefix = f"tile_{name}"
        self.entries = {s: self.prefix + f"${i}" * (len(stages) > 1) for i, s in enumerate(stages)}

    def name(self, value: SSAValue) -> str:
        if value not in self.names:
            self.names[value] = self._new_name()
        return self.names[value]

    def _new_name(self) -> str:
        return f"${next(self.numbers)}"

    def _operand(self, value: SSAValue) -> plan.Operand:
        number = tile.constant_of(value)
        return self.name(value) if number is None else number

    def steps(self, block: Block) -> list[plan.Step]:
        return [step for op in block.ops for step in self._steps_of(op)]

    def _steps_of(self, op: Operation) -> list[plan.Step]:
        match op:
            case tile.ConstantOp() | tile.MessageOp() | scf.YieldOp() | func.ReturnOp():
                return []
            case tile.AssumeOp() if tile.constant_of(op.source) is None:
                self.names[op.result] = self.name(op.source)
                return []
            case sm.QueryOp():
                self.names[op.result] = plan.MULTIPROCESSORS
                return []
            case tile.MapOp() if not op.is_inline_ptx:
                types = dtype_of(op.result).name, dtype_of(op.of[-1]).name
                operands = tuple(map(self._operand, op.of))
                return [plan.Assign(self.name(op.result), op.kind.data, *types, operands)]
            case tile.RequireOp():
                return [plan.Require(self._operand(op.condition), op.message.data, place_of(op))]
            case tile.TempOp():
                steps: list[plan.Step] = []
                shape = tuple(self._size(size, steps) for size in tensor_of(op.result).shape)
                steps.append(plan.Temp(self.name(op.result), dtype_of(op.result).name, shape))
                if op.mailbox:
                    rows = self._size(
                        Size.call("floordiv", tensor_of(op.result).shape[0], MAILBOX_ROW), steps
                    )
                    steps.append(self._clearing(op, rows, 2 * MAILBOX_ROW))
                return steps
            case sm.WorkspaceOp():
                rows, words = self._operand(op.rows), op.words.data
                temp = plan.Temp(self.name(op.result), "u32", (rows, words))
                return [temp, self._clearing(op, rows, words)] if op.zeroed else [temp]
            case tile.StageOp():
                assert op.blocks is not None, "schedule-grid has not run"
                return [self.ptx.add(self.entries[op], op, self._operand(op.blocks), self.name)]
            case scf.IfOp():
                sides = [self._ending_in(x.block, op.results) if x.blocks else () for x in op.regions]
                return [plan.Branch(self._operand(op.cond), *sides)]
            case scf.ForOp():
                body = op.body.block
                counter, *variables = body.args
                self.names |= {variable: self.name(result) for variable, result in zip(variables, op.res)}
                first = self._copies(op.res, op.iter_args)
                limits = map(self._operand, (op.lb, op.ub, op.step))
                return [*first, plan.Loop(self.name(counter), *limits, body=self._ending_in(body, op.res))]
        message = f"{op.name} outside a grid is not lowered to PTX yet"
        raise CompileError(message, place_of(op), hint="it runs on the `ref` backend")

    def _clearing(self, op: Operation, rows: plan.Operand, words: int) -> plan.Launch:
        name = self.name(op.results[0])
        return self.ptx.add_clearing(f"{self.prefix}$clear{name}", op, rows, words, plan.Address(name))

    def _ending_in(self, block: Block, results: tuple[SSAValue, ...]) -> tuple[plan.Step, ...]:
        return (*self.steps(block), *self._copies(results, tuple(terminator_of(block).operands)))

    def _copies(self, targets: tuple[SSAValue, ...], sources: tuple[SSAValue, ...]) -> list[plan.Step]:
        """By way of new variables, since a source may be another's target."""
        saves, moves = [], []
        for target, source in zip(targets, sources):
            saved, dtype = self._new_name(), dtype_of(target).name
            saves.append(plan.Assign(saved, "broadcast", dtype, dtype, (self._operand(source),)))
            moves.append(plan.Assign(self.name(target), "broadcast", dtype, dtype, (saved,)))
        return [*saves, *moves]

    def _size(self, size: Size, steps: list[plan.Step]) -> plan.Operand:
        def assign(kind: str, left: plan.Operand, right: plan.Operand) -> str:
            steps.append(plan.Assign(name := self._new_name(), kind, "i64", "i64", (left, right)))
            return name

        return size.fold(lambda leaf: leaf, assign)
