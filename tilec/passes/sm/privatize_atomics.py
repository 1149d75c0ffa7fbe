"""Sends atomics to a block's own copies of their target, in shared memory, and flushes those once.

    scf.for … {grid} {                               %own = sm.private_copies kind="add"
      tile.atomic %counts, … copies=32      ─►       scf.for … {grid} { sm.private_atomic %own, %counts, … }
    }                                                scf.for … { tile.atomic %counts, sm.join_copies %own }

`choose-config` has picked the atomics, and made the grid persistent. A flush skips what still holds the
identity, and so all that lies outside the tensor, whose copy has the largest shape of its class.
"""

from __future__ import annotations

import math

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.bounds import Bounds
from tilec.cost.private_atomics import largest_shape
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import dtype_of, value_type
from tilec.passes.rewriting import add_for, erase, kernels_in, ops_in
from tilec.passes.sm.assign_layouts import set_layout


class PrivatizeAtomics(ModulePass):
    name = "privatize-atomics"
    needs = Form.LAID_OUT.up_to(Form.EXCHANGED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            for stage in tile.stages_in(kernel):
                targets: dict[SSAValue, list[tile.AtomicOp]] = {}
                for atomic in (x for x in ops_in(stage, tile.AtomicOp) if x.copies):
                    targets.setdefault(atomic.base, []).append(atomic)
                for atomics in targets.values():
                    _privatize(stage, atomics, Bounds(kernel))


def _privatize(stage: tile.StageOp, atomics: list[tile.AtomicOp], bounds: Bounds) -> None:
    first, body = atomics[0], stage.body.block
    assert first.copies is not None
    shared = sm.Shared(dtype_of(first.base), (*largest_shape(first, bounds), first.copies.data))
    copies = Builder(body, body.first_op, first.location).add(sm.PrivateCopiesOp(first.kind.data, shared))
    _flush(Builder(body, None, first.location), copies, first.base, stage.warp_count * WARP)
    for atomic in atomics:
        Builder.before(atomic).add(sm.PrivateAtomicOp(copies.result, atomic))
        erase(atomic)


def _flush(builder: Builder, copies: sm.PrivateCopiesOp, tensor: SSAValue, threads: int) -> None:
    """An element to a thread at a time."""
    shared, layout = sm.shared_of(copies.result), Layout.of([[Digit(threads, 1)]])
    dtype, shape, count = shared.dtype, shared.shape[:-1], math.prod(shared.shape[:-1])
    _, body = add_for(builder, builder.constant(0), builder.constant(count), builder.constant(threads))
    own = body.iota([threads], 0)
    set_layout(own, layout)
    wanted = body.map("add", own, body.block.args[0])
    flat = body.map("min", wanted, count - 1)
    total = body.add(sm.JoinCopiesOp(copies.result, flat, value_type(dtype, [threads], layout))).result
    bits = dtypes.i32 if dtype.bits == 32 else dtypes.i64
    sides = (total, body.constant(copies.identity, dtype))
    is_touched = body.map("ne", *(body.map("bitcast", x, dtype=bits) if dtype.is_float else x for x in sides))
    indices = []
    for extent in reversed(shape):
        indices.insert(0, tile.Index(body.map("urem", flat, extent), body.constant(1)))
        flat = body.map("udiv", flat, extent)
    mask = body.map("and", is_touched, body.map("lt", wanted, count))
    body.add(tile.AtomicOp(copies.kind.data, tensor, indices, total, mask))
    body.add(scf.YieldOp())
