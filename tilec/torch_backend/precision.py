"""Chooses among the forms of an elementwise operation, by what reads its result.

Inside a chain of arithmetic on 16-bit floats, rounding each step costs time and accuracy, so it is left out.
Before a step function such as `floor` or `==`, every bit counts: there, all is as in eager PyTorch, even
division, whose quick form on a GPU is off by an ulp or two and would make `floor(6 / 3)` 1.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilec.torch_backend.operations import Buffer, Map, Operation, Reduce

# Their gradients compute the operand again, and look for the elements that equal the result.
_EXTREMES = {"amax", "amin", "max", "min", "argmax", "argmin", "linalg_vector_norm"}


def choose_precision(operations: Sequence[Operation]) -> None:
    before_a_step: set[Buffer] = set()
    readers: defaultdict[Buffer, set[Operation]] = defaultdict(set)
    for operation in reversed(operations):
        if isinstance(operation, Map) and (operation.is_step or operation.result in before_a_step):
            operation.expression = operation.exact_expression or operation.expression
            before_a_step.update(view.buffer for view in operation.reads)
        elif isinstance(operation, Map) and _is_inside_a_chain(operation.result, readers[operation.result]):
            operation.expression = operation.unrounded_expression or operation.expression
        elif isinstance(operation, Reduce) and operation.origin in _EXTREMES:
            before_a_step.add(operation.reads[0].buffer)
        for view in operation.reads:
            readers[view.buffer].add(operation)


def _is_inside_a_chain(buffer: Buffer, readers: set[Operation]) -> bool:
    """Several readers must see one value, as Kahan's summation shows. A mere copy may have several."""
    return len(readers) == 1 and all(
        isinstance(reader, Reduce)
        or (isinstance(reader, Map) and (reader.unrounded_expression or reader.result.dtype != buffer.dtype))
        for reader in readers
    )
