"""Stops a kernel that stores a NaN, and names the line."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.dialects import build, tile, types
from tilec.passes.rewriting import ops_in


class TrapNan(ModulePass):
    name = "trap-nan"
    after = "specialize"  # its place in the pipeline; that pass drops the asserts that it meets

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for store in ops_in(op, tile.StoreOp):
            b = build.Builder.before(store)  # what it adds gets the store's line
            x = b.cast(store.value, types.dtype_of(store.value).wide)
            is_nan = b.map("ne", x, x)
            found = b.cast(is_nan if store.mask is None else b.map("and", is_nan, store.mask), dtypes.i32)
            for axis in range(len(types.extents_of(found))):
                found = b.add(tile.ReduceOp("max", found, axis)).result
            b.add(tile.AssertOp(b.map("eq", b.view(found, []), 0), "this stores a NaN"))
