"""Passes that go wrong, each in its own way. Tests load this file as a plugin too."""

from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass

from tilec.dialects import sm, tile
from tilec.passes.rewriting import erase, ops_in, replace


def products_in(module):
    return [op for op in ops_in(module, tile.MapOp) if op.kind.data == "mul" and "f32" in str(op.result.type)]


class Idle(ModulePass):
    name = "idle"

    def apply(self, ctx, op):
        pass


class Miscompute(ModulePass):
    name = "miscompute"

    def apply(self, ctx, op):
        for product in products_in(op):
            product.kind = StringAttr("add")


class Crash(ModulePass):
    name = "crash"

    def apply(self, ctx, op):
        return ops_in(op, tile.DotOp)[0]


class UseEarly(ModulePass):
    name = "use-early"

    def apply(self, ctx, op):
        (store,) = ops_in(op, tile.StoreOp)
        product = products_in(op)[-1]
        product.detach()
        store.parent.insert_op_after(product, store)


class LoseRange(ModulePass):
    name = "lose-range"

    def apply(self, ctx, op):
        (range,) = ops_in(op, tile.RangeOp)
        replace(range, [range.low, range.high])


class Mistype(ModulePass):
    name = "mistype"

    def apply(self, ctx, op):
        products_in(op)[0].kind = StringAttr("shl")


class Unmask(ModulePass):
    """Lets a reduction see the padding."""

    name = "unmask"

    def apply(self, ctx, op):
        for reduction in ops_in(op, tile.ReduceOp):
            reduction.operands[0] = tile.operands_of(reduction.source, "select")[1]


class Forget(ModulePass):
    """Leaves valid IR that a later pass does not expect."""

    name = "forget"

    def apply(self, ctx, op):
        tile.stages_in(op)[0].padded = None


class DropBarriers(ModulePass):
    name = "drop-barriers"

    def apply(self, ctx, op):
        for barrier in ops_in(op, sm.BarrierOp):
            erase(barrier)
