"""Records what one PyTorch operation does, by running it, or its decomposition, on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from tilec.torch_backend.elements import TYPES, conversion
from tilec.torch_backend.operations import Buffer, Map, Operation, Scalar, Unsupported, View
from tilec.torch_backend.sizes import Size, Sizes, is_symbolic, size_of

aten, prims = torch.ops.aten, torch.ops.prims

MOST_DIMENSIONS = 6  # the language allows 8, and a gather adds some

# Both go by an operator's overload, or by its packet for all of them. A rule takes the recorder, the fake
# result and the operator's arguments. A decomposition is written in PyTorch, and takes the arguments alone.
RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# A composite takes what a rule takes, but gives results of its own, in any layout.
COMPOSITES: dict[Any, Callable[..., Any]] = {}

# From a graph that an operator holds: its operations, the buffers of its tensor inputs, and its result.
InnerTranslator = Callable[[fx.GraphModule], tuple[list[Operation], list[Buffer], View]]

# These declare a view, but one that strides alone do not describe.
_OPAQUE_VIEWS = {
    prims.as_strided,
    aten._conj,
    aten._neg_view,
    aten.view.dtype,
    aten.lift_fresh,
}
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}


def rule(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: RULES.update(dict.fromkeys(operators, function)) or function


def composite(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: COMPOSITES.update(dict.fromkeys(operators, function)) or function


def decomposition(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: DECOMPOSITIONS.update(dict.fromkeys(operators, function)) or function


def _look_up(table: dict[Any, Callable[..., Any]], operator: Any) -> Callable[..., Any] | None:
    return table.get(operator) or table.get(getattr(operator, "overloadpacket", None))


def is_view(operator: Any) -> bool:
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    names = {operator, operator.overloadpacket}
    if not (operator.is_view or names & _UNDECLARED_VIEWS) or names & _OPAQUE_VIEWS:
        return False
    return not operator._can_decompose()  # as `reshape` and `to` can, which may copy


def is_known(operator: Any) -> bool:
    return is_view(operator) or any(
        _look_up(table, operator) for table in (RULES, DECOMPOSITIONS, COMPOSITES)
    )


def _hint(number: Any) -> int:
    return number.node.hint if is_symbolic(number) else number


def _may_overlap(tensor: torch.Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(map(_hint, tensor.stride()), map(_hint, tensor.shape))):
        if size != 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class Recorder(TorchDispatchMode):
    def __init__(self, symbols: set[Size], device_type: str, translate_inner: InnerTranslator) -> None:
        """`symbols` are those whose values the graph is given."""
        super().__init__()
        self.translate_inner = translate_inner
        self.undefined: set[Buffer] = set()  # those from `empty`
        self.is_inner = False  # whether it records a function of single elements, which can raise no error
        self._symbols, self._device_type = symbols, device_type
        self.operations: list[Operation] = []
        self.shared: dict[Hashable, Any] = {}  # what rules work out once for the whole graph
        self._views: dict[int, tuple[torch.Tensor, View]] = {}  # the tensor is held, to keep its id
        self._scalars: dict[int, Scalar] = {}
        self._device: torch.device | None = None
        self.origin = ""

    def begin(self, origin: str) -> None:
        self._views.clear()
        self._scalars.clear()
        self.origin, self._device = origin, None

    def add(self, operation: Operation) -> None:
        operation.origin = self.origin
        self.operations.append(operation)

    def bind(self, tensor: torch.Tensor, view: View) -> None:
        self._views[id(tensor)] = tensor, view

    def bind_scalar(self, tensor: torch.Tensor, symbol: Size) -> None:
        self._scalars[id(tensor)] = Scalar(symbol, torch.float64)

    def scalar(self, operand: Any) -> Scalar | None:
        """For an operand that is known only at run time, and reaches a kernel as a number."""
        if is_symbolic(operand):
            return Scalar(
                self.known(operand), torch.int64 if isinstance(operand, torch.SymInt) else torch.float64
            )
        return self._scalars.get(id(operand))

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views:
            self.describe(tensor)  # most often this has the reason
            raise Unsupported("an operand is not a plain tensor")
        self._stay_on(tensor.device)
        return self._views[id(tensor)][1]

    def broadcast(self, tensor: torch.Tensor, shape: Sizes) -> View:
        """A length other than 1 equals the shape's even if its formula differs, since PyTorch guards that."""
        view, pairs = self.view(tensor), zip(reversed(tensor.shape), reversed(shape))
        lengths = [size_of(own) if _hint(own) == 1 else wanted for own, wanted in pairs]
        return replace(view, shape=tuple(reversed(lengths))).broadcast_to(shape)

    def known(self, number: Any) -> Size:
        size = size_of(number)
        if not size.free_symbols <= self._symbols:
            raise Unsupported("a size depends on data")
        return size

    def describe(self, tensor: torch.Tensor) -> Buffer:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise Unsupported("a tensor is not plain and strided")
        if tensor.dtype not in TYPES:
            raise Unsupported(f"a tensor holds {tensor.dtype}")
        if tensor.device.type != self._device_type:
            raise Unsupported(f"a tensor is on {tensor.device.type}")
        if tensor.ndim > MOST_DIMENSIONS:
            raise Unsupported(f"a tensor has more than {MOST_DIMENSIONS} dimensions")
        shape, strides = (tuple(map(self.known, sizes)) for sizes in (tensor.shape, tensor.stride()))
        if any(not _hint(size) for size in tensor.shape):
            raise Unsupported("a tensor is empty")
        return Buffer(tensor.dtype, tensor.device, shape, strides)

    def new(self, tensor: torch.Tensor) -> Buffer:
        """The buffer for a result."""
        buffer = self.describe(tensor)
        if _may_overlap(tensor):
            raise Unsupported("elements of its result share memory")
        self._stay_on(tensor.device)
        self.bind(tensor, buffer.whole)
        return buffer

    def copy(self, source: View, result: torch.Tensor) -> None:
        buffer = self.new(result)
        reads, types = (source.broadcast_to(buffer.shape),), (source.buffer.dtype, buffer.dtype)
        self.add(Map(reads, (buffer,), conversion(*types), cost=len(set(types)) - 1))

    def _stay_on(self, device: torch.device) -> None:
        self._device = self._device or device
        if device != self._device:
            raise Unsupported("its tensors are on several devices")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.record(func, args, kwargs or {})

    def record(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any = None) -> Any:
        """Gives the fake result, which is now bound to a view. The caller may have it already."""
        if operator in COMPOSITES:
            promised = operator(*args, **kwargs) if result is None else result
            return COMPOSITES[operator](self, promised, *args, **kwargs)
        if operator.namespace == "prim":  # questions such as `device`
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            raise Unsupported(f"it needs {operator}, which works in place")
        if handle := _look_up(RULES, operator) or (_alias if is_view(operator) else None):
            result = operator(*args, **kwargs) if result is None else result
            # Decompositions return empty tensors for results that do not apply.
            if not isinstance(result, torch.Tensor) or _hint(result.numel()) != 0:
                handle(self, result, *args, **kwargs)
            return result
        with self:
            decompose = _look_up(DECOMPOSITIONS, operator) or operator.decompose
            result = decompose(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported(f"it needs {operator}")
        return result


def _alias(recorder: Recorder, result: Any, source: torch.Tensor, *_: Any, **__: Any) -> None:
    view = recorder.view(source)
    for part in [result] if isinstance(result, torch.Tensor) else result:
        if _hint(part.numel()) != 0:
            described = recorder.describe(part)
            offset = recorder.known(part.storage_offset() - source.storage_offset())
            recorder.bind(part, View(view.buffer, described.shape, described.strides, view.offset + offset))


@rule(aten.as_strided.default)
def _as_strided(
    recorder: Recorder, result: Any, source: torch.Tensor, _: Any, __: Any, offset: Any = None
) -> None:
    if offset is not None:
        raise Unsupported("its offset counts from the start of a storage, which no guard fixes")
    _alias(recorder, result, source)
