"""Common subexpression elimination (CSE).

xDSL's own `cse` cannot know that a load is pure where its stage does not write the tensor.
"""

from __future__ import annotations

from collections.abc import Hashable, MutableMapping

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from tilec.analysis.dataflow import is_pure
from tilec.dialects import sm
from tilec.dialects.types import TileType

Available = MutableMapping[Hashable, Operation]  # the operations that dominate the one at hand


def merge_if_available(op: Operation, available: Available, written: set[SSAValue]) -> bool:
    """Replaces an operation by an equal one that is available, or else makes it available itself."""
    # `assign-layouts` copies cheap tiles on purpose, to keep their lives short.
    laid_out = any(isinstance(type, TileType) and type.data.layout for type in op.result_types)
    if laid_out or op.regions or not is_pure(op, written) or isinstance(op, sm.Allocation):
        return False
    key = (op.name, *op.operands, *op.properties.items(), *op.attributes.items(), *op.result_types)
    # A frozenset remembers its hash, which nested scopes would each work out again.
    if (first := available.setdefault(frozenset([key]), op)) is not op:
        Rewriter.replace_op(op, [], first.results)
    return first is not op
