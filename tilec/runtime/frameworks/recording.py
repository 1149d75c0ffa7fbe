"""A call in PyTorch's graph, with the derived backward kernel as its derivative."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tilec.abi.signature import Signature, TensorParameter
from tilec.errors import ArgumentError, CompileError, Error
from tilec.runtime.binding.arguments import Binding, tensors_of
from tilec.runtime.frameworks.autograd import refuse_tangents
from tilec.runtime.frameworks.pytorch import PyTorch
from tilec.runtime.gradients import Derive, Pair, narrowed, outputs_of


def needing_gradients(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The positions of PyTorch's tensors for which autograd would record a call now."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "autograd") or not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.requires_grad])


class Underived(Exception):
    """The call must run as it is. `reason` is for a gradient that reaches its results."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class Recording:
    """One kind of call: a signature, the tensors that are passed, and those that need gradients."""

    def __init__(
        self, signature: Signature, names: Sequence[str], needing: Sequence[str], derive: Derive
    ) -> None:
        self._torch: Any = sys.modules["torch"]
        self.signature, self.names, self.derive = signature, names, derive
        tensors = tensors_of(signature)
        self.passed = [t for t in tensors if t.access == "out" and t.name in names]
        self._count = len(outputs_of(signature))
        self._pair: Pair | Exception
        try:
            for tensor in self.passed:
                if tensor.name in needing:
                    raise _written(
                        tensor, "requires grad already", "let the call allocate it, then copy it in"
                    )
            wrt = tuple(t.name for t in tensors if t.name in needing and t.access == "in")
            self._pair = derive(wrt, None).for_passed(self.passed)
        except Exception as error:  # even a fault of ours must not stop a program that never asks
            self._pair = error.with_traceback(None)

    def __call__(self, tensors: Sequence[Any], numbers: Mapping[str, Any]) -> Any:
        """Gives what the kernel returns. `numbers` are all the scalars and sizes."""
        if isinstance(pair := self._pair, Exception):
            raise Underived(pair)
        for tensor in self.passed:
            array = tensors[self.names.index(tensor.name)]
            if not isinstance(array, self._torch.Tensor) or (
                array._base is not None and len(pair.results) > 1
            ):
                raise Underived(
                    _written(tensor, "is a view or no tensor of PyTorch's", "let the call allocate it")
                )
        try:
            results = _function_type(self._torch).apply(self, pair, numbers, *tensors)
        except (
            Error
        ) as error:  # the kernel itself will raise it again, if it is not the forward kernel's alone
            if isinstance(error, CompileError):
                self._pair = error
            raise Underived(error.with_traceback(None)) from None
        return results[0] if self._count == 1 else results[: self._count]


RecordedCall = Callable[[Sequence[Any]], Any]  # from all the arguments to what the kernel returns


def recorded_call(
    binding: Binding, names: Sequence[str], needing: Sequence[int], derive: Derive
) -> RecordedCall:
    """For a plain call, whose arguments have these names. It may raise Underived."""
    given, torch = list(binding.given), sys.modules["torch"]
    if not isinstance(binding.framework, PyTorch):
        derive = functools.partial(
            _refuse, ArgumentError(f"`{given[0]}` is not PyTorch's, so nor are the outputs")
        )
    # PyTorch takes a view that a function writes for its first tensor.
    given.sort(key=lambda name: name not in binding.written)
    recording = Recording(binding.signature, given, [names[i] for i in needing], derive)
    positions, numbers = [names.index(name) for name in given], binding.values

    def call(arguments: Sequence[Any]) -> Any:
        tensors = [arguments[position] for position in positions]
        refuse_tangents(torch, binding.signature, dict(zip(given, tensors)))
        return recording(tensors, numbers)

    return call


def _refuse(error: Error, *_: object) -> NoReturn:
    raise error


def _written(tensor: TensorParameter, problem: str, hint: str) -> Error:
    return ArgumentError(f"`{tensor.name}` was passed to be written, and {problem}", tensor.place, hint)


def _dense(torch: Any, gradient: Any) -> Any:
    """Some have no plain memory, and that of a sum repeats one element, which no fast load can fetch."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    if gradient.is_neg() or gradient._is_zerotensor():
        return gradient.clone()
    return gradient if gradient.is_contiguous() or 0 not in gradient.stride() else gradient.contiguous()


@functools.cache
def _function_type(torch: Any) -> Any:
    class TilecKernel(torch.autograd.Function):
        """The saved tensors are results too, so that a second derivative cannot pass them by."""

        @staticmethod
        def forward(ctx: Any, call: Recording, pair: Pair, numbers: Mapping[str, Any], *tensors: Any) -> Any:
            named = dict(zip(call.names, tensors))
            results = pair.run_forward({**named, **numbers})
            if call.passed:
                ctx.mark_dirty(*[named[tensor.name] for tensor in call.passed])
            named |= results
            kept = {name: named[name] for name in pair.kept}
            foreign = {name: kept.pop(name) for name in pair.kept if not isinstance(kept[name], torch.Tensor)}
            ctx.save_for_backward(*kept.values())
            ctx.set_materialize_grads(False)
            types = {name: (x.shape, x.dtype) for name, x in results.items()} if len(results) > 1 else {}
            ctx.state = call, pair, {**numbers, **foreign}, list(kept), types
            return tuple(results.values())

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
            call, pair, others, names, types = ctx.state
            arguments = dict(zip(names, ctx.saved_tensors), **others)
            gradients = {name: _dense(torch, x) for name, x in zip(pair.results, incoming) if x is not None}
            found = {}
            if any(name in gradients for name in pair.derivation.saved):
                found = _through_saved(torch, call, pair, arguments, gradients)
            elif gradients:
                used = narrowed(pair, call.derive, gradients)
                like = next(iter(gradients.values()))
                for name in used.derivation.output_gradients:
                    if name not in gradients:
                        gradients[name] = like.new_zeros(types[name][0], dtype=types[name][1])
                unread = () if used is pair else set(pair.kept).difference(used.kept)
                found = used.run_backward({k: x for k, x in arguments.items() if k not in unread}, gradients)
            return None, None, None, *map(found.get, call.names)

    return TilecKernel


def _through_saved(
    torch: Any, call: Recording, pair: Pair, arguments: Mapping[str, Any], gradients: Mapping[str, Any]
) -> dict[str, Any]:
    """For a second derivative: runs the forward kernel again, to differentiate it in all its results."""
    for tensor in tensors_of(call.signature):
        if tensor.access == "in" and tensor.name not in arguments:
            raise ArgumentError(
                f"the second derivative of `{call.signature.name}` needs `{tensor.name}`, which was not kept",
                tensor.place,
                "call the forward kernel of `kernel.grad()`, and pass its results to the backward one",
            )
    wrt, has_graph = list(pair.derivation.input_gradients), torch.is_grad_enabled()
    with torch.enable_grad():
        own = {name: arguments[name].view_as(arguments[name]) for name in wrt}  # one tensor may come twice
        results = pair.run_forward({k: own.get(k, x) for k, x in arguments.items() if k not in pair.results})
        outputs = [results[name] for name in gradients]
        found = torch.autograd.grad(
            outputs, list(own.values()), list(gradients.values()), create_graph=has_graph
        )
    return dict(zip(wrt, found))
