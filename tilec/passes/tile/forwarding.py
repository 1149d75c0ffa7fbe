"""Within one iteration, gives a load the tile that a store has just put in its place.

    tile.store %t, %rounded starts(%m, %n)
    %x = tile.load %t starts(%m, %n)            ─►      %y = tile.map exp(%rounded)
    %y = tile.map exp(%x)

A store that is overwritten unread goes. So does one to a temp, once no stage loads that temp.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from tilec.analysis.dataflow import terminator_of
from tilec.analysis.formulas import Formulas
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import erase, ops_in, replace
from tilec.passes.tile.fusion.nests import Cut, Nest, innermost_block, lies_inside

# While `fuse-stages` runs: the attribute of a cast or a `mul` whose rounding a forwarded store stood for.
ROUNDED = "rounded"

# For each tensor: a place, an unmasked store there, and the masked ones that followed it.
_Known = dict[SSAValue, tuple[list[Cut], list[tile.StoreOp]]]


def forward_stores(stage: tile.StageOp, formulas: Formulas) -> None:
    nest = Nest(stage, formulas)
    known: _Known = {}
    for op in list(innermost_block(stage).ops):
        accesses = ops_in(op, tile.Access) if op.regions or isinstance(op, tile.Access) else []
        if isinstance(op, tile.StoreOp):
            cuts = nest.cuts(op)
            place, stores = known.pop(op.base, (None, []))
            if cuts is not None and op.mask is None and lies_inside(cuts, op.base):
                for overwritten in stores if place == cuts else ():
                    erase(overwritten)
                known[op.base] = cuts, [op]
            elif cuts is not None and place == cuts:
                known[op.base] = cuts, [*stores, op]
            continue
        if isinstance(op, scf.ForOp) and _carry_an_update(op, accesses, known, nest):
            return forward_stores(stage, formulas)
        for access in accesses:
            if access.base in known and not (
                isinstance(access, tile.LoadOp) and nest.cuts(access) == known[access.base][0]
            ):
                del known[access.base]
        for load in accesses:
            if isinstance(load, tile.LoadOp) and load.base in known:
                forward(known[load.base][1], load)


def _carry_an_update(loop: scf.ForOp, accesses: list[tile.Access], known: _Known, nest: Nest) -> bool:
    """A tile that each trip loads and stores, as in `t[m, n] += x`, goes round the loop in registers."""
    body = loop.body.block
    for tensor, (place, (first, *masked)) in known.items():
        own = [op for op in accesses if op.base is tensor]
        if masked or [type(op) for op in own] != [tile.LoadOp, tile.StoreOp]:
            continue
        load, store = own
        alike = (op.mask is None and op.parent is body and op.axes == first.axes for op in own)
        if all(alike) and all(nest.cuts(op) == place and op.tile.type == first.value.type for op in own):
            carried, end = body.insert_arg(first.value.type, len(body.args)), terminator_of(body)
            replace(load, [carried])
            end.operands = [*end.operands, store.value]
            erase(store)
            initial, builder = [*loop.iter_args, first.value], Builder.before(loop)
            longer = builder.add(
                scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(loop.body))
            )
            builder.add(tile.StoreOp(tensor, first.indices, longer.res[-1]))
            replace(loop, longer.res[:-1])
            return True
    return False


def forward(stores: list[tile.StoreOp], load: tile.LoadOp) -> None:
    builder = Builder.before(load)

    def as_loaded(store: tile.StoreOp, value: SSAValue) -> SSAValue:
        source_of = dict(zip(load.axes.data, store.axes.data))
        axes = [source_of.get(axis, -1) for axis in range(len(extents_of(load.result)))]
        return builder.view(builder.broadcast(value, extents_of(store.value)), axes)

    value = as_loaded(stores[0], stores[0].value)
    for store in stores:
        if store.mask is not None:
            value = builder.map("select", as_loaded(store, store.mask), as_loaded(store, store.value), value)
        _mark_rounding(store.value, isinstance(load.base.owner, tile.TempOp))
    replace(load, [value if load.mask is None else builder.map("select", load.mask, value, load.value)])


def _mark_rounding(value: SSAValue, is_temp: bool) -> None:
    op = value.owner
    kind = op.kind.data if isinstance(op, tile.MapOp) else None
    if isinstance(op, tile.ViewOp | tile.MapOp) and kind in (None, "broadcast", "neg"):
        _mark_rounding(op.operands[0], is_temp and kind != "neg")
    elif (
        isinstance(op, tile.MapOp)
        and dtype_of(value).is_float
        and (kind == "mul" or (kind == "cast" and is_temp))
    ):
        op.attributes[ROUNDED] = UnitAttr()


def settle_roundings(root: Operation) -> None:
    """Removes the marks. ptxas would merge `a * b` into a later sum unrounded, but not `fma(a, b, -0)`."""
    for op in ops_in(root, tile.MapOp):
        if op.attributes.pop(ROUNDED, None) is not None and op.kind.data == "mul" and _is_added(op.result):
            replace(op, [Builder.before(op).map("fma", *op.of, -0.0)])


def _is_added(value: SSAValue) -> bool:
    for user in (use.operation for use in value.uses):
        kind = user.kind.data if isinstance(user, tile.MapOp | tile.ReduceOp) else None
        passes_on = isinstance(user, tile.ViewOp) or kind in ("broadcast", "neg")
        if kind in ("add", "sub") or (passes_on and _is_added(user.results[0])):
            return True
    return False
