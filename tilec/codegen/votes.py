"""What the lanes of a warp decide together."""

from __future__ import annotations

import functools

from tilec import dtypes
from tilec.codegen.arithmetic import apply
from tilec.codegen.elements import register
from tilec.codegen.emitter import Emitter, emit
from tilec.dialects import sm


@emit.register
def _any_in_warp(op: sm.AnyInWarpOp, out: Emitter) -> None:
    asm, elements = out.asm, out[op.source].elements()
    own = functools.reduce(lambda a, b: apply(asm, "or", [a, b], dtypes.bool_), elements)
    out[op.result] = asm.fresh("p", "vote.sync.any.pred", register(asm, own, dtypes.bool_), -1)
