"""An access's cache hints, as what they add to its instructions."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Operation

from tilec.codegen.emitter import Emitter
from tilec.dialects.tile.cache_hints import L1, L2, cache_hints_of


class Caching(NamedTuple):
    l1: str  # the qualifiers, each empty or with its dot
    l2: str
    policy: tuple[str, ...]  # the last operand, if `l2` needs one

    @property
    def qualifiers(self) -> str:
        return self.l1 + self.l2


def caching_of(op: Operation, out: Emitter) -> Caching:
    hints = cache_hints_of(op)
    l1 = f".L1::{hints[L1].data}" if L1 in hints else ""
    if L2 not in hints or out.target.capability < (8, 0):
        return Caching(l1, "", ())
    policy = out.asm.value("d", f"createpolicy.fractional.L2::{hints[L2].data}.b64", "1.0")
    return Caching(l1, ".L2::cache_hint", (policy,))
