"""How long the caches should keep what an access moves. Public. A hint never changes an answer."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Operation

from tilec.dialects.kinds import Eviction
from tilec.dialects.syntax import check
from tilec.dialects.traits import ReadsTensor, WritesTensor

L1, L2 = "l1", "l2"  # the attributes, each an Eviction


def set_cache_hints(
    access: Operation, *, l1: Eviction | str | None = None, l2: Eviction | str | None = None
) -> None:
    """On a load or a store. TMA and `cp.async` do not go by L1's, and L2 has no `no_allocate`."""
    access.attributes |= {level: StringAttr(str(x)) for level, x in ((L1, l1), (L2, l2)) if x is not None}


def cache_hints_of(access: Operation) -> Mapping[str, StringAttr]:
    return {level: x for level in (L1, L2) if isinstance(x := access.attributes.get(level), StringAttr)}


def inherited_hints(old: Operation, new: Operation) -> Mapping[str, Attribute]:
    """Those of an access, if the new operation does the same to the same tensor."""
    is_alike = all(old.has_trait(trait) == new.has_trait(trait) for trait in (ReadsTensor, WritesTensor))
    return cache_hints_of(old) if is_alike and getattr(old, "base", None) in new.operands else {}


def verify_cache_hints(access: Operation) -> None:
    for level in (level for level in (L1, L2) if level in access.attributes):
        known = [kind for kind in Eviction if level == L1 or kind is not Eviction.NO_ALLOCATE]
        check(
            access.attributes[level] in list(map(StringAttr, known)),
            f"`{level}` is one of {', '.join(known)}",
        )
        check(
            access.has_trait(ReadsTensor) != access.has_trait(WritesTensor),
            "only loads and stores take cache hints",
        )
