"""Gives an operator the derived gradients.

The forward kernel saves tensors that the operator's schema does not return. So where autograd records a
call, the operator stands aside for the derived pair, which a tracer sees as calls of one hidden operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tilec import dtypes
from tilec.abi.signature import Signature
from tilec.api.compile_cache import Instance
from tilec.api.derived import Pairs
from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import scalars_of, tensors_of
from tilec.runtime.call import returned_as_one
from tilec.runtime.frameworks.autograd import without_derivative
from tilec.runtime.frameworks.recording import Recording, Underived
from tilec.runtime.gradients import Names, Pair, outputs_of
from tilec.torch_op.schema import Schema
from tilec.torch_op.shapes import instance_for, sizes_for

# By a name that is the same in every process, since PyTorch's disk caches keep it.
_KERNELS: dict[str, tuple[Callable[..., Any], Signature]] = {}


def _layout(signature: Signature) -> tuple[list[str], list[str], list[str]]:
    """The names of the hidden operator's tensors, integers and floats."""
    scalars = scalars_of(signature)
    return (
        [tensor.name for tensor in tensors_of(signature) if tensor.access == "in"],
        [*signature.sizes, *(scalar.name for scalar in scalars if not scalar.dtype.is_float)],
        [scalar.name for scalar in scalars if scalar.dtype.is_float],
    )


@functools.cache
def _hidden_operator(torch: Any) -> Any:
    def real(kernel: str, *groups: Sequence[Any]) -> list[Any]:
        run, signature = _KERNELS[kernel]
        named = {name: x for names, group in zip(_layout(signature), groups) for name, x in zip(names, group)}
        named |= {s.name: bool(named[s.name]) for s in scalars_of(signature) if s.dtype is dtypes.bool_}
        results = run(**named)
        return list(results) if isinstance(results, tuple) else [results]

    def fake(
        kernel: str, tensors: Sequence[Any], integers: Sequence[Any], floats: Sequence[Any]
    ) -> list[Any]:
        signature = _KERNELS[kernel][1]
        known = dict(zip(_layout(signature)[1], integers))
        return [
            tensors[0].new_empty(
                [size.evaluate(known) for size in t.shape], dtype=getattr(torch, t.dtype.numpy.name)
            )
            for t in tensors_of(signature)
            if t.access == "out"
        ]

    def refuse(context: Any, gradients: Sequence[Any]) -> NoReturn:
        raise ArgumentError("an operator has no second derivative", hint="call the kernel itself")

    schema = "(str kernel, Tensor[] tensors, SymInt[] integers, float[] floats) -> Tensor[]"
    operator = torch.library.custom_op("tilec::derived", real, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    operator.register_autograd(refuse)
    return operator


def _as_operator(torch: Any, name: str, run: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    _KERNELS[name] = run, signature
    operator, layout = _hidden_operator(torch), _layout(signature)

    def call(**named: Any) -> Any:
        tensors, integers, floats = ([named[name] for name in names] for names in layout)
        return returned_as_one(operator(name, tensors, [+x for x in integers], floats))

    return call


class DerivedGradients:
    def __init__(self, torch: Any, operator: Any, name: str, schema: Schema, pairs: Pairs) -> None:
        self._torch, self._operator, self._name, self._schema, self._pairs = (
            torch,
            operator,
            name,
            schema,
            pairs,
        )
        self._recordings: dict[tuple[Instance, Names], Recording] = {}
        self._traceable: dict[tuple[Instance, Names, Names | None], Pair] = {}
        for key in ("AutogradCPU", "AutogradCUDA"):  # these go before PyTorch's own, for `Autograd`
            usual = torch.library.get_kernel(operator._opoverload, key)
            operator._lib.impl(
                name.partition("::")[2], functools.partial(self._call, usual), key, with_keyset=True
            )

    def _call(self, usual: Any, keys: Any, /, *positional: Any, **keywords: Any) -> Any:
        private = self._torch._C
        if not (private.is_grad_enabled() and private._any_requires_grad(*positional)):
            return self._below_autograd(keys, positional, keywords)
        # The operator itself refuses forward mode, and a formula from `register_autograd` wins.
        if self._torch.autograd.forward_ad._current_level >= 0 or self._operator._backward_fn is not None:
            return usual.call_boxed(keys, *positional, **keywords)
        named, kernel_cache = self._schema.named(positional, keywords), self._schema.kernel_cache
        instance = instance_for(kernel_cache, named)
        names = [name for name in self._schema.inputs if name in named]
        needing = tuple(name for name in names if named[name].requires_grad)
        if (instance, needing) not in self._recordings:
            derive = functools.partial(self._derive, instance)
            self._recordings[instance, needing] = Recording(instance.signature, names, needing, derive)
        numbers = {s.name: named.get(s.name, s.default) for s in scalars_of(instance.signature)}
        numbers |= sizes_for(kernel_cache, instance.signature, named)
        try:
            return self._recordings[instance, needing]([named[name] for name in names], numbers)
        except Underived as underived:
            results = self._below_autograd(keys, positional, keywords)
            self._refuse_gradients(instance.signature, named, results, underived.reason)
            return results

    def _below_autograd(self, keys: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        private = self._torch._C
        with private._AutoDispatchBelowAutograd():
            return self._operator._opoverload.redispatch(
                keys & private._after_autograd_keyset, *positional, **keywords
            )

    def _refuse_gradients(
        self, signature: Signature, named: Mapping[str, Any], results: Any, reason: Exception
    ) -> None:
        outputs = dict(
            zip(outputs_of(signature), results if isinstance(results, tuple | list) else [results])
        )
        sources = [x for x in named.values() if getattr(x, "requires_grad", False)]
        for tensor in tensors_of(signature):
            if tensor.name in outputs and tensor.dtype.is_float:
                without_derivative(
                    self._torch, outputs[tensor.name], f"`{signature.name}`", tensor, reason, sources
                )

    def _derive(self, instance: Instance, wrt: Names, of: Names | None) -> Pair:
        if (key := (instance, wrt, of)) not in self._traceable:
            pair = self._pairs.derive(instance, wrt, of)
            found, stem = pair.derivation, f"{self._name} {sorted(instance.constants.items())} {wrt} {of}"
            forward = _as_operator(self._torch, f"{stem} {found.digest} forward", pair.forward, found.forward)
            backward = _as_operator(
                self._torch, f"{stem} {found.digest} backward", pair.backward, found.backward
            )
            self._traceable[key] = Pair(found, forward, backward)
        return self._traceable[key]
