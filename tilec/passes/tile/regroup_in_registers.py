"""Turns each `tile.repack` into gathers."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.dialects import tile
from tilec.passes.rewriting import ops_in, replace
from tilec.passes.tile.gathers import repack_by_gathers


@dataclass(frozen=True)
class RegroupInRegisters(ModulePass):
    name = "regroup-in-registers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for repack in ops_in(op, tile.RepackOp):
            replace(repack, [repack_by_gathers(repack)])
