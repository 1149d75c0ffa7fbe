"""Tells PyTorch's autograd of the writes of a plain call, and of a call that has no derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.abi.signature import Signature, TensorParameter
from tilec.errors import ArgumentError, Error, explained


class Autograd:
    """For one kind of call. `tensors` has the position and the parameter of each array that is PyTorch's."""

    def __init__(
        self, torch: Any, signature: Signature, tensors: Sequence[tuple[int, TensorParameter]], passed: int
    ) -> None:
        """Positions from `passed` on are those of new outputs."""
        self._torch, self._signature = torch, signature
        self._given = [(position, tensor) for position, tensor in tensors if position < passed]
        self._written = [(position, tensor) for position, tensor in tensors if tensor.access != "in"]
        # These are for fast calls too, which do the usual case themselves.
        self.overwritten = [position for position, _ in self._written if position < passed]
        self.increment_version = torch._C._increment_version  # of each of some tensors
        self.is_grad_enabled, self.forward_mode = torch.is_grad_enabled, torch.autograd.forward_ad
        self.dispatch_modes = torch._C._len_torch_dispatch_stack  # a tracer is one

    def requiring_grad(self, arrays: Sequence[Any]) -> list[Any]:
        return [arrays[position] for position, _ in self._given if arrays[position].requires_grad]

    def before_run(self, arrays: Sequence[Any], underived: Exception | None) -> None:
        """Before, so that a refusal leaves memory as it was. `underived` is why it has no derivative."""
        refuse_tracing(self._torch)
        if self.forward_mode._current_level >= 0:
            refuse_tangents(self._torch, self._signature, {t.name: arrays[i] for i, t in self._given})
        if underived is not None:
            self._join_graph(arrays, underived)
        self.increment_version([arrays[position] for position in self.overwritten])

    def _join_graph(self, arrays: Sequence[Any], reason: Exception) -> None:
        sources, call = self.requiring_grad(arrays), f"a plain call of `{self._signature.name}`"
        hint = "call the kernel under `torch.no_grad()`, or pass a clone"
        for position, tensor in self._written:
            array = arrays[position]
            if any(each is not None and each.is_leaf and each.requires_grad for each in (array, array._base)):
                raise ArgumentError(
                    f"`{tensor.name}` is written in place, but is or views a leaf that requires grad",
                    tensor.place,
                    hint,
                )
        # A node for each, since PyTorch lets a function that writes a view return nothing else.
        for position, tensor in self._written:
            if tensor.dtype.is_float:
                try:
                    without_derivative(self._torch, arrays[position], call, tensor, reason, sources)
                except RuntimeError as error:  # such as for one of the views that `unbind` gives
                    raise ArgumentError(
                        f"PyTorch does not let `{tensor.name}` be written in place: {error}",
                        tensor.place,
                        hint,
                    ) from None


def refuse_tracing(torch: Any) -> None:
    """A trace would hold the allocation of the outputs, and not the kernel that fills them."""
    private = torch._C
    if private._is_tracing() or private._get_dispatch_mode(private._TorchDispatchModeKey.PROXY) is not None:
        raise ArgumentError(
            "PyTorch is tracing, and cannot record a plain call of a kernel",
            hint="call what `kernel.as_torch_op()` gives",
        )


def refuse_tangents(torch: Any, signature: Signature, given: Mapping[str, Any]) -> None:
    forward_mode = torch.autograd.forward_ad
    if forward_mode._current_level < 0 or all(
        getattr(p, "access", "in") == "in" for p in signature.parameters
    ):
        return
    for tensor in signature.parameters:
        array = given.get(tensor.name)
        if isinstance(array, torch.Tensor) and forward_mode.unpack_dual(array).tangent is not None:
            raise ArgumentError(
                f"`{tensor.name}` has a tangent, but `{signature.name}` has no forward-mode derivative",
                tensor.place,
                "wrap the kernel in a `torch.autograd.Function` that has a `jvp`",
            )


def without_derivative(
    torch: Any, written: Any, call: str, tensor: TensorParameter, reason: Exception, sources: Sequence[Any]
) -> None:
    """Makes a gradient that reaches `written` an error. `call` is the subject of its message."""
    problem = f"`{tensor.name}` gets a gradient, but {call} has no derivative"
    _node_type(torch).apply(written, functools.partial(explained, problem, tensor.place, reason), *sources)


@functools.cache
def _node_type(torch: Any) -> Any:
    class TilecKernel(torch.autograd.Function):
        """Stands in the graph where a kernel wrote, so that no gradient is dropped there unnoticed."""

        @staticmethod
        def forward(ctx: Any, written: Any, error: Callable[[], Error], *sources: Any) -> Any:
            ctx.mark_dirty(written)
            ctx.set_materialize_grads(False)
            ctx.error, ctx.input_count = error, 2 + len(sources)
            return written

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[None, ...]:
            if gradient is None:
                return (None,) * ctx.input_count
            raise ctx.error()

    return TilecKernel
