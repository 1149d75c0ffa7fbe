"""Operators that make a tensor: copies, casts, constants and `arange`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilec.torch_backend.operations import Position, Unsupported
from tilec.torch_backend.recorder import RULES, Recorder, aten, prims, rule
from tilec.torch_backend.rules.elementwise import apply, fill


@rule(aten._to_copy, aten.clone, aten.lift_fresh_copy, prims.convert_element_type, prims.clone)
def _copy_of(recorder: Recorder, result: Tensor, x: Tensor, *_: Any, **options: Any) -> None:
    _refuse_pinning(options)
    recorder.copy(recorder.view(x), result)


@rule(aten.copy.default)
def _copy(recorder: Recorder, result: Tensor, _: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    recorder.copy(recorder.view(source), result)


def _refuse_pinning(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise Unsupported("it pins memory")


def _enter_constant(operators: Sequence[Any], value: Any) -> None:
    """`value` is the constant, or a function that finds it among the arguments."""

    def record(recorder: Recorder, result: Tensor, *args: Any, **options: Any) -> None:
        _refuse_pinning(options)
        number = value(args) if callable(value) else value
        fill(recorder, result, number)

    RULES.update(dict.fromkeys(operators, record))


_enter_constant([aten.zeros.default, aten.zero.default, aten.zeros_like, aten.new_zeros], 0)
_enter_constant([aten.ones.default, aten.ones_like, aten.new_ones], 1)
_enter_constant(
    [aten.full.default, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill], lambda args: args[-1]
)


@rule(aten.arange)
def _arange(recorder: Recorder, result: Tensor, *bounds: Any, **options: Any) -> None:
    start, _, step = [(0, *bounds, 1), (*bounds, 1), bounds][len(bounds) - 1]
    _refuse_pinning(options)
    if not all(isinstance(x, int | torch.SymInt) for x in bounds):
        raise Unsupported("its bounds are not whole")
    positions = torch.empty(result.shape, dtype=torch.int64, device=result.device)
    recorder.add(Position((), (recorder.new(positions),)))
    if all(isinstance(x, int) for x in (start, step)) and (start, step) == (0, 1):
        recorder.copy(recorder.view(positions), result)
    else:
        operands, types = (positions, start, step), [torch.int64] * 3
        apply(recorder, result, lambda _, i, start, step: start + step * i, operands, types, torch.int64)
