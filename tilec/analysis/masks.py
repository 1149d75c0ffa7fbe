"""The mask that keeps a tile's padding out of a reduction."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tilec.dialects import sm, tile
from tilec.dialects.types import dtype_of, is_tile


def masked_terms(op: Operation | None) -> Sequence[SSAValue]:
    """The mask, the terms and the identity, if they are selected for this reduction alone."""
    if (
        not isinstance(op, sm.WarpReduceOp)
        or not op.source.has_one_use()
        or op.source.owner.parent is not op.parent
    ):
        return ()
    choice, identity = (
        tile.operands_of(op.source, "select"),
        tile.identity_of(op.kind.data, dtype_of(op.source)),
    )
    return choice if choice and not is_tile(choice[2]) and tile.constant_of(choice[2]) == identity else ()
