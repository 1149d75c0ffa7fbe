"""Gives XLA's operation for a call the derived kernels as its rule for `jax.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilec.errors import ArgumentError, Error, explained
from tilec.runtime.binding.arguments import Binding, tensors_of
from tilec.runtime.gradients import Derive, Names, Pair, narrowed


def _wide_integers(jax: Any, pair: Pair) -> dict[str, Any]:
    """Those that JAX would narrow, such as a top-k's saved positions. It keeps them as halves."""
    types = {x.name: x.dtype.numpy for x in tensors_of(pair.derivation.forward) if x.dtype.is_integer}
    return {name: x for name, x in types.items() if jax.dtypes.canonicalize_dtype(x) != x}


def _room_for(jax: Any, wide: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    if not wide:
        return contextlib.nullcontext()
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def differentiable(jax: Any, operation: Callable[..., Any], binding: Binding, derive: Derive) -> Any:
    """`operation` takes the given tensors. The result gives the written ones, but not the workspace."""
    given, written = list(binding.given), binding.written
    tensors = {tensor.name: tensor for tensor in tensors_of(binding.signature)}

    def pair_for(needing: Names) -> Pair:
        for name in needing:
            if tensors[name].access == "out":
                message = f"`{name}` was passed to be written, and its first contents need a gradient"
                raise ArgumentError(message, tensors[name].place, "pass it through `jax.lax.stop_gradient`")
        wrt = tuple(name for name in tensors if name in needing and tensors[name].access == "in")
        return derive(wrt, None).for_passed(
            [tensors[name] for name in given if tensors[name].access == "out"]
        )

    @jax.custom_vjp
    def call(*arrays: Any) -> Sequence[Any]:
        return list(operation(*arrays)[: len(written)])

    def forward(*primals: Any) -> tuple[Sequence[Any], Any]:
        arrays = {name: primal.value for name, primal in zip(given, primals)}
        # Residuals must be arrays, but the keys of a dictionary pass too.
        needing = {name: None for name, primal in zip(given, primals) if primal.perturbed}
        try:
            pair = pair_for(tuple(needing))
        except Error:  # only a gradient that arrives is one
            return call(*arrays.values()), (needing, {})
        with _room_for(jax, wide := _wide_integers(jax, pair)):
            arrays |= pair.run_forward({**arrays, **binding.values})
            kept = {name: arrays[name] for name in pair.kept}
            kept |= {x: jax.lax.bitcast_convert_type(kept[x], np.uint32) for x in wide if x in kept}
        return [arrays[name] for name in written], (needing, kept)

    def backward(residuals: tuple[Mapping[str, None], Mapping[str, Any]], cotangents: Sequence[Any]) -> Any:
        needing, kept = residuals
        is_zero = jax.custom_derivatives.SymbolicZero
        gradients = {
            name: x
            for name, x in zip(written, cotangents)
            if tensors[name].dtype.is_float and not isinstance(x, is_zero)
        }
        if not gradients:
            return (None,) * len(given)
        try:
            pair = narrowed(pair_for(tuple(needing)), derive, gradients)
        except Error as error:
            problem = f"JAX is differentiating `{binding.signature.name}`, which has no derivative"
            raise explained(problem, tensors[next(iter(gradients))].place, error) from None
        for name, x in zip(written, cotangents):
            if name in pair.derivation.output_gradients and name not in gradients:
                gradients[name] = jax.numpy.zeros(x.shape, x.dtype)
        arrays = {name: kept[name] for name in pair.kept}
        with _room_for(jax, wide := _wide_integers(jax, pair)):
            arrays |= {x: jax.lax.bitcast_convert_type(kept[x], wide[x]) for x in wide if x in arrays}
            found = pair.run_backward({**arrays, **binding.values}, gradients)
        return tuple(map(found.get, given))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call
