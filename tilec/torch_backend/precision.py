"""Chooses among the forms of an elementwise operation, by what reads its result.

Inside a chain of arithmetic on 16-bit floats, rounding each step costs time and accuracy, so it is left out.
Before a step function such as `floor` or `==`, every bit counts: there, all is as in eager PyTorch, however
many operations and kernels lie between.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tilec.torch_backend.operations import Buffer, Foreign, Map, Operation, Reduce

# Their gradients compute the operand again, and look for the elements that equal the result.
_EXTREMES = {"amax", "amin", "max", "min", "argmax", "argmin", "linalg_vector_norm"}
# Steps that PyTorch runs, and that give only floats. Any other shows by the integers that it gives.
_FOREIGN_STEPS = re.compile(
    r"floor|ceil|round|trunc|frac|fmod|remainder|div\.\w+_mode|sign|heaviside|hist|median|quantize|(?<!soft)max"
)


def choose_precision(operations: Sequence[Operation]) -> None:
    # Nodes stand for the results of PyTorch's that have no buffer, such as tuples.
    before_a_step: set[Buffer | fx.Node] = set()
    readers: defaultdict[Buffer, set[Operation]] = defaultdict(set)
    for operation in reversed(operations):
        node = operation.node if isinstance(operation, Foreign) else None
        if node in before_a_step or not before_a_step.isdisjoint(operation.results) or _is_step(operation):
            before_a_step.update(view.buffer for view in operation.reads)
            before_a_step.update(node.all_input_nodes if node else ())
            if isinstance(operation, Map):
                operation.formula = operation.exact or operation.formula
        elif isinstance(operation, Map) and _is_inside_a_chain(operation.result, readers[operation.result]):
            operation.formula = operation.unrounded or operation.formula
        for view in operation.reads:
            readers[view.buffer].add(operation)


def _is_step(operation: Operation) -> bool:
    if isinstance(operation, Foreign):
        return _is_foreign_step(operation.node)
    if operation.origin in ("sort", "topk"):
        return True
    if isinstance(operation, Reduce):
        return operation.function in ("max", "min") and operation.origin in _EXTREMES
    return isinstance(operation, Map) and (operation.is_step or not operation.result.dtype.is_floating_point)


def _is_foreign_step(node: fx.Node) -> bool:
    if not isinstance(operator := node.target, torch._ops.OpOverload):
        return isinstance(operator, torch._ops.HigherOrderOperator)  # its graphs may hold any
    results = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    is_whole = any(not (x.is_floating_point() or x.is_complex()) for x in results)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags  # as dropout is, with its mask
    return (is_whole and not is_random) or bool(_FOREIGN_STEPS.search(operator.name()))


def _is_inside_a_chain(buffer: Buffer, readers: set[Operation]) -> bool:
    """Several readers must see one value, as Kahan's summation shows. A mere copy may have several."""
    return len(readers) == 1 and all(
        isinstance(reader, Reduce)
        or (isinstance(reader, Map) and (reader.unrounded or reader.result.dtype != buffer.dtype))
        for reader in readers
    )
