"""Store-to-load forwarding: within one iteration, a load gets the tile that a store has just put there.

    tile.store %t, %rounded starts(%m, %n)              tile.store %t, %rounded starts(%m, %n)
    %x = tile.load %t starts(%m, %n)            ─►      %y = tile.map exp(%rounded)
    %y = tile.map exp(%x)

A store that is overwritten unread goes, and a masked store over a known tile becomes a plain one.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec.analysis.dataflow import terminator_of
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.types import dtype_of, extents_of
from tilec.passes.rewriting import erase, ops_in, replace
from tilec.passes.tile.fuse_stages.nests import Nest, lies_inside

# While `fuse-stages` runs: the attribute of a cast or a `mul` whose rounding a forwarded store stood for.
ROUNDED = "rounded"


def forward_stores(stage: tile.StageOp, polynomials: ScalarPolynomials) -> None:
    nest = Nest(stage, polynomials)
    latest: dict[SSAValue, tile.StoreOp] = {}  # for each tensor, an unmasked store that nothing has followed

    def is_known(access: tile.Access) -> bool:
        return access.base in latest and nest.cuts(access) == nest.cuts(latest[access.base])

    for op in list(nest.block.ops):
        if isinstance(op, tile.StoreOp):
            if is_known(op):
                _overwrite(latest[op.base], op)
            latest.pop(op.base, None)
            if op.mask is None and (cuts := nest.cuts(op)) is not None and lies_inside(cuts, op.base):
                latest[op.base] = op
            continue
        accesses = ops_in(op, tile.Access) if op.regions or isinstance(op, tile.Access) else []
        for tensor in dict.fromkeys(access.base for access in accesses if access.base in latest):
            own = [access for access in accesses if access.base is tensor]
            loads = [access for access in own if isinstance(access, tile.LoadOp)]
            are_known = all(map(is_known, own))
            if are_known and len(loads) == len(own):
                for load in loads:
                    forward(latest[tensor], load)
            elif are_known and isinstance(op, scf.ForOp) and _is_update(op, own):
                _carry(latest[tensor], op, *own)
                return forward_stores(stage, polynomials)
            else:
                del latest[tensor]


def forward(store: tile.StoreOp, load: tile.LoadOp) -> None:
    builder = Builder.before(load)
    value = builder.broadcast(_seen_by(load, store, builder), extents_of(load.result))
    _mark_rounding(store.value, is_temp=isinstance(load.base.owner, tile.TempOp))
    replace(load, [value if load.mask is None else builder.map("select", load.mask, value, load.value)])


def _seen_by(access: tile.Access, store: tile.Access, builder: Builder) -> SSAValue:
    """The stored tile, with the axes of another access to its place."""
    source_of = dict(zip(access.axes.data, store.axes.data))
    return builder.view(
        store.value, [source_of.get(axis, -1) for axis in range(len(extents_of(access.tile)))]
    )


def _overwrite(old: tile.StoreOp, new: tile.StoreOp) -> None:
    if new.mask is not None:
        builder = Builder.before(new)
        new.operands[len(new.operands) - 1] = builder.map(
            "select", new.mask, new.value, _seen_by(new, old, builder)
        )
        new.update(None, new.lengths)
    erase(old)


def _is_update(loop: scf.ForOp, accesses: list[tile.Access]) -> bool:
    """Whether each trip loads a tile and stores it again, as in `t[m, n] += x`."""
    is_plain = all(op.mask is None and op.parent is loop.body.block for op in accesses)
    return is_plain and [type(op) for op in accesses] == [tile.LoadOp, tile.StoreOp]


def _carry(first: tile.StoreOp, loop: scf.ForOp, load: tile.Access, store: tile.Access) -> None:
    """The tile goes round the loop in registers, and is stored after it."""
    body, builder = loop.body.block, Builder.before(loop)
    end, initial = terminator_of(body), [*loop.iter_args, _seen_by(load, first, builder)]
    end.operands = [*end.operands, _seen_by(load, store, Builder.before(store))]
    replace(load, [body.insert_arg(load.tile.type, len(body.args))])
    erase(store)
    longer = builder.add(scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(loop.body)))
    one = builder.constant(1)
    indices = [tile.Index(start, one, axis) for start, axis in zip(first.starts, load.axes.data)]
    builder.add(tile.StoreOp(first.base, indices, longer.res[-1]))
    replace(loop, longer.res[:-1])


def _mark_rounding(value: SSAValue, is_temp: bool) -> None:
    op = value.owner
    if not isinstance(op, tile.MapOp | tile.ViewOp) or not dtype_of(value).is_float:
        return
    kind = op.kind.data if isinstance(op, tile.MapOp) else "view"
    if kind in ("view", "broadcast", "neg"):
        _mark_rounding(op.operands[0], is_temp)
    elif kind == "mul" or (kind == "cast" and is_temp):
        op.attributes[ROUNDED] = UnitAttr()
