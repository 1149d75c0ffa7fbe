"""Scalars that may change from call to call at little cost, such as a seed or a learning rate.

They shape nothing and steer nothing on the host, so the same launches serve every value. Like addresses,
their bits reach the launches at each call, with those of whatever the plan computes from them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tilec import dtypes
from tilec.abi import plan
from tilec.abi.signature import ScalarParameter, Signature
from tilec.runtime.binding.arguments import scalars_of, tensors_of
from tilec.runtime.binding.scalars import Number, checked_scalar, evaluate, scalar_bytes


def varying_scalars(
    signature: Signature, steps: Sequence[plan.Step], passed: Collection[str]
) -> list[ScalarParameter]:
    scalars = [scalar for scalar in scalars_of(signature) if scalar.name in passed]
    if not scalars:
        return []
    needed = set(signature.extent_symbols)
    needed.update(*(dimension.symbols for tensor in tensors_of(signature) for dimension in tensor.shape))
    needed.update(_names_in(tuple(step for step in steps if not isinstance(step, plan.Assign))))
    for step in reversed(steps):
        if isinstance(step, plan.Assign) and step.target in needed:
            needed.update(_names_in(step.operands))
    return [scalar for scalar in scalars if scalar.name not in needed]


def _names_in(part: Any) -> Iterator[str]:
    """Every string but a launch's arguments. One that names no variable can only make a scalar stay fixed."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _names_in(item)
    elif dataclasses.is_dataclass(part) and not isinstance(part, plan.Argument):
        yield from _names_in(tuple(vars(part).values()))


class Varying:
    """The part of a schedule that is worked out again at each call. The walk of the plan fills it in."""

    def __init__(self, scalars: Sequence[ScalarParameter]) -> None:
        self.scalars = scalars
        self.variables = {scalar.name for scalar in scalars}
        self.steps: list[plan.Assign] = []  # their operands are these variables, and numbers
        self.arguments: dict[str, dtypes.DType] = {}  # the variables that launches take

    def bits(self, *given: object) -> tuple[int, ...]:
        """Those of `arguments`, from the values of `scalars`."""
        values: dict[str, Number] = {}
        for scalar, value in zip(self.scalars, given):
            values[scalar.name] = checked_scalar(scalar.name, value, scalar.dtype, scalar.place)
        for step in self.steps:
            operands = [values[operand] if isinstance(operand, str) else operand for operand in step.operands]
            source, result = dtypes.BY_NAME[step.source], dtypes.BY_NAME[step.dtype]
            values[step.target] = evaluate(step.kind, operands, source, result)
        return tuple(
            [
                int.from_bytes(scalar_bytes(values[name], dtype), "little")
                for name, dtype in self.arguments.items()
            ]
        )
