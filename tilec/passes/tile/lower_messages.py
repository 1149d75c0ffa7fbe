"""Turns `print` and `assert` into atomics and stores on a report, which the host decodes after the call.

    tile.print values(%x) format="x is {}"      %at = tile.atomic %report[USED] += 2
                                         ─►     tile.store %report[LOG + %at] = the message's number
                                                tile.store %report[LOG + %at + 1] = the bits of %x

    tile.assert %c message="why"         ─►     scf.if not %c { tile.atomic %report[FAILURE] min= … }

`plan.Report` describes the words. A record that does not fit needs no test, since a store outside a tensor
is dropped. After a failed `assert` the kernel runs on, which is safe for the same reason; but the `assert`
may have been all that kept a `while` finite, so every `while` ends then.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.abi.plan import TEMP_ROW_ALIGNMENT, Report
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.dataflow import terminator_of
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import Axis, Extent, Tensor, TensorType, dtype_of, extents_of
from tilec.passes.rewriting import add_if, erase, kernels_in, ops_in


class LowerMessages(ModulePass):
    name = "lower-messages"
    needs = Form.DECODED
    leaves = Form.REPORTED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            if messages := [x for x in kernel.walk() if isinstance(x, tile.PrintOp | tile.AssertOp)]:
                _Reporter(kernel, messages).run()


class _Reporter:
    def __init__(self, kernel: func.FuncOp, messages: list[tile.PrintOp | tile.AssertOp]) -> None:
        self.kernel, self.messages, self.symbols = kernel, messages, tile.symbols_of(kernel)
        self.ranges = {op.axis.data: op for op in ops_in(kernel, tile.RangeOp)}
        words = Report.LOG + (Report.LOG_WORDS if ops_in(kernel, tile.PrintOp) else 0)
        type = TensorType(Tensor(dtypes.i64, (Size.of(words),), TensorClass(0, TEMP_ROW_ALIGNMENT)))
        self.host = Builder(kernel.body.block, kernel.body.block.first_op, kernel.location)
        self.report = self.host.add(tile.TempOp("report", type)).result

    def run(self) -> None:
        for loop in ops_in(self.kernel, scf.WhileOp) if ops_in(self.kernel, tile.AssertOp) else ():
            self._end_on_failure(loop)
        for number, op in enumerate(self.messages):
            if isinstance(op, tile.PrintOp):
                declared = tile.MessageOp(self.report, op.format.data, op.values)
                self._print(op, number)
            else:
                declared = tile.MessageOp(self.report, op.message.data, ())
                self._assert(op, number)
            self.host.add(declared).location = op.location
            erase(op)

    def _print(self, op: tile.PrintOp, number: int) -> None:
        builder = Builder.before(op)
        fields, words = [(builder.constant(0), builder.constant(number))], builder.constant(1)
        for value in op.values:
            lengths = [self._length(builder, extent) for extent in extents_of(value)]
            for length in lengths:
                fields.append((words, length))
                words = builder.map("add", words, 1)
            offsets, elements = words, builder.constant(1)
            for axis in reversed(range(len(lengths))):
                steps = builder.map("mul", builder.iota(extents_of(value), axis), elements)
                offsets = builder.map("add", offsets, steps)
                elements = builder.map("mul", elements, lengths[axis])
            fields.append((offsets, _bits_of(builder, value)))
            words = builder.map("add", words, elements)
        self._atomic(builder, "add", Report.PRINTS, builder.constant(1))
        start = builder.map("add", self._atomic(builder, "add", Report.USED, words), Report.LOG)
        for offsets, value in fields:
            index = tile.Index(builder.map("add", start, offsets), builder.constant(1))
            builder.add(tile.StoreOp(self.report, [index], value))

    def _assert(self, op: tile.AssertOp, number: int) -> None:
        builder = Builder.before(op)
        _, failed, held = add_if(builder, builder.map("not", op.condition))
        time = self._atomic(failed, "add", Report.USED, failed.constant(1))
        key = failed.map("add", failed.map("mul", time, len(self.messages)), number + Report.FAILURE_BASE)
        self._atomic(failed, "min", Report.FAILURE, key)
        failed.add(scf.YieldOp())
        held.add(scf.YieldOp())

    def _end_on_failure(self, loop: scf.WhileOp) -> None:
        end = terminator_of(loop.before_region.block)
        builder = Builder.before(end)
        failure = self._atomic(builder, "min", Report.FAILURE, builder.constant(0))
        end.operands[0] = builder.map("and", end.operands[0], builder.map("eq", failure, 0))

    def _atomic(self, builder: Builder, kind: str, word: int, value: SSAValue) -> SSAValue:
        index = tile.Index(builder.constant(word), builder.constant(1))
        return builder.add(tile.AtomicOp(kind, self.report, [index], value)).result

    def _length(self, builder: Builder, extent: Extent) -> SSAValue:
        if isinstance(extent, Axis):
            return builder.map("sub", self.ranges[extent].stop, self.ranges[extent].start)
        return builder.map("max", builder.size(extent, self.symbols), 0)


def _bits_of(builder: Builder, value: SSAValue) -> SSAValue:
    """As the low bits of an i64."""
    dtype = dtype_of(value)
    if dtype.is_float:
        value = builder.map("bitcast", value, dtype=dtypes.BY_NAME[f"u{8 * dtype.bytes}"])
    return builder.cast(value, dtypes.i64)
